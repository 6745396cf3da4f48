"""Running one function of a table: on plain tensors, whatever the caller's values are."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tiga import nests
from tiga.compiler.ir import Node, RowMixingError
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor, as_node, wrap
from tiga.tensors.tracing import UntraceableError, active_trace

Function = Callable[..., Any]


class UnsupportedFormError(UntraceableError):
    """A function is known, but not with these arguments."""


class _Plain(Tensor):
    """A value inside a function, which no user holds."""

    def __init__(self, node: Node) -> None:
        self._node = node


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray) or is_torch(value):
        return _Plain(as_node(value))
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def apply(
    name: str,
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    make: Callable[[Node], Tensor] = wrap,
) -> Any:
    """`function(*args, **kwargs)`, with each tensor of its result made by `make`."""
    args, kwargs = list(map(_plain, args)), {key: _plain(x) for key, x in kwargs.items()}
    if trace := active_trace.get():
        outer, trace.as_tensor = trace.as_tensor, _Plain
    try:
        result = function(*args, **kwargs)
    except RowMixingError as error:  # it names one of our operations, which the user never wrote
        raise RowMixingError(f"{name} mixes values along the first axis") from error
    except TypeError as error:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as cause:
            raise UnsupportedFormError(f"this form of {name} is not supported: {cause}") from error
        raise
    finally:
        if trace:
            trace.as_tensor = outer
    return nests.mapped(lambda x: make(x.node) if type(x) is _Plain else x, result, Tensor)
