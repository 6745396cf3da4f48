"""The first length of a traced value, as the user's function sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tiga import nests
from tiga.compiler.ir import TRACED_ROWS, Node, row_axes
from tiga.compiler.rowwise import RowCount
from tiga.dtypes import Shape
from tiga.interop.calling import names
from tiga.interop.dispatch import call_torch
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import traced_rows

# Given the count in a shape, these would make a real tensor with a row for each edge.
_MAKERS = names(
    """broadcast_to empty expand full new_empty new_full new_ones new_zeros ones rand randint
    randn repeat tile zeros"""
)


class _Rows(RowCount):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_in_shape = function.__name__ in _MAKERS and traced_rows() is not None
        if is_in_shape or nests.leaves((args, kwargs), Tensor):
            return call_torch(function.__name__, args, kwargs)
        return function(*_numbers(args), **{key: _numbers(x) for key, x in kwargs.items()})


def _numbers(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_numbers, value))
    return int(value) if isinstance(value, RowCount) else value


def real_shape(node: Node) -> Shape:
    """The shape of `node`, with the number of edges or nodes in place of its stand-in."""
    rows, shape = traced_rows(), node.shape
    if not node.traced or rows is None or not (axes := row_axes(shape, TRACED_ROWS)):
        return shape
    return (*shape[: axes - 1], _Rows(rows), *shape[axes:])
