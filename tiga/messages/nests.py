"""Values nested in tuples, lists and dicts, as functions return them and loops carry them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """The same structure with `function` applied to each leaf."""
    if isinstance(nest, dict):
        result = copy.copy(nest)
        result.update({key: mapped(function, each) for key, each in nest.items()})
        return result
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))([mapped(function, each) for each in nest])
    return function(nest)


def leaves(nest: Any) -> list[Any]:
    if isinstance(nest, dict):
        nest = list(nest.values())
    return [x for each in nest for x in leaves(each)] if isinstance(nest, tuple | list) else [nest]
