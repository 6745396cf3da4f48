"""Python's logic on conditions that are tensors. Plain Python values still short-circuit."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tiga.messages.programs import taken
from tiga.messages.staging.numbers import Number
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import UntraceableError

Condition = Tensor | bool


def truth(value: Any) -> Condition:
    if not isinstance(value, Tensor) and not is_torch(value):
        return bool(value)
    node = taken(value != 0 if isinstance(value, Number) else value)
    if node.shape or node.dtype.kind != "b":
        raise UntraceableError(f"a condition must be a bool tensor without axes, not a {node}")
    return Tensor(node)


def not_(value: Condition) -> Condition:
    return not value if isinstance(value, bool) else ~value


def all_(*parts: Callable[[], Condition]) -> Condition:
    result: Condition = True
    for part in parts:
        if (value := part()) is False:
            return False
        if value is not True:
            result = value if result is True else result & value
    return result


def any_(*parts: Callable[[], Condition]) -> Condition:
    return not_(all_(*(partial(_negated, part) for part in parts)))


def _negated(part: Callable[[], Condition]) -> Condition:
    return not_(part())
