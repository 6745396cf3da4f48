"""Values nested in tuples, lists and dicts, as functions take them and loops carry them.

Torch's `pytree` does the same, but takes longer than all else in a small operation.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

_CONTAINERS = tuple, list, dict


def mapped(function: Callable[[Any], Any], nest: Any, kind: type = object) -> Any:
    """The same structure, with `function` applied to each leaf of that kind."""
    if not isinstance(nest, _CONTAINERS):
        return function(nest) if isinstance(nest, kind) else nest
    if isinstance(nest, dict):
        result = copy.copy(nest)
        result.update({key: mapped(function, each, kind) for key, each in nest.items()})
        return result
    parts = [mapped(function, each, kind) for each in nest]
    if isinstance(nest, tuple) and all(map(operator.is_, parts, nest)):
        return nest  # a subclass may have a constructor of its own
    return getattr(nest, "_make", type(nest))(parts)


def leaves(nest: Any, kind: type = object) -> list[Any]:
    """The leaves of that kind, in order."""
    if not isinstance(nest, _CONTAINERS):
        return [nest] if isinstance(nest, kind) else []
    parts = nest.values() if isinstance(nest, dict) else nest
    return [x for each in parts for x in leaves(each, kind)]
