"""Rearranging and choosing the elements of a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tiga.compiler.ops import views
from tiga.dtypes import DTYPES
from tiga.interop.torch_functions.table import FUNCTIONS, alias, named
from tiga.tensors.creation import full
from tiga.tensors.functions import concat, where
from tiga.tensors.operands import integers
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import UntraceableError

_LARGEST_TABLE = 64  # rows; each edge pays for all of them


@named()
def _squeeze(x: Tensor, dim: int | None = None) -> Tensor:
    return x if dim is not None and x.shape[dim] != 1 else Tensor.squeeze(x, dim)


@named()
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    begin, end, shape = start_dim % x.ndim, end_dim % x.ndim + 1, x.node.shape
    return x.reshape(*shape[:begin], math.prod(shape[begin:end]), *shape[end:])


@named()
def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return x.reshape(*x.shape[: dim % x.ndim], *sizes, *x.shape[dim % x.ndim + 1 :])


@named()
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    start += x.node.shape[dim] * (start < 0)
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, start + length))]


@named()
def split(x: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    sizes = split_size_or_sections
    if isinstance(sizes, int):
        sizes = [sizes] * -(-x.node.shape[dim] // sizes)
    return tuple(narrow(x, dim, sum(sizes[:i]), size) for i, size in enumerate(sizes))


@named()
def chunk(x: Tensor, chunks: int, dim: int = 0) -> Any:
    return split(x, -(-x.node.shape[dim] // chunks), dim)


@named()
def unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(Tensor.squeeze(part, dim) for part in split(x, 1, dim))


@named()
def _flip(x: Tensor, *axes: Any, dims: Sequence[int] = ()) -> Tensor:
    return wrap(reduce(views.flip, (dim % x.ndim for dim in integers(axes or [dims])), x.node))


@named()
def _movedim(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return x.permute(order)


@named()
def _roll(x: Tensor, shifts: int, dims: int) -> Tensor:
    length = x.node.shape[dims]
    return concat(split(x, [length - shifts % length, shifts % length], dims)[::-1], dims)


def _repeated(x: Tensor, times: int, axis: int, interleave: bool) -> Tensor:
    if times == 1:
        return x
    shape, new = x.node.shape, axis + interleave
    copies = x.unsqueeze(new).broadcast_to((*shape[:new], times, *shape[new:]))
    return copies.reshape(views.with_length(shape, axis, shape[axis] * times))


@named("repeat", "tile")
def _repeat(x: Tensor, *repeats: Any) -> Tensor:
    counts = integers(repeats)
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.node.shape)
    for axis, times in enumerate(counts, x.ndim - len(counts)):
        x = _repeated(x, times, axis, interleave=False)
    return x


@named()
def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    if mode != "constant" or min(pad) < 0:
        raise UntraceableError("pad can only add a constant")
    for axis, widths in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - axis
        shapes = (views.with_length(x.node.shape, axis, width) for width in widths)
        before, after = (full(shape, value, dtype=x.dtype) for shape in shapes)
        x = concat([part for part in (before, x, after) if part.node.size], axis)
    return x


def _is_each(index: Tensor, count: int) -> Tensor:
    return index.unsqueeze(-1) == wrap(views.positions(count))


@named("getitem")
def look_up(table: Tensor, index: Any) -> Tensor:
    """The rows of a small table, such as one for each type of edge. An unknown row is NaN.

    A kernel cannot follow an index of its own, so this is a sum over all rows.
    """
    is_index = isinstance(index, Tensor) and index.node.dtype.kind == "i"
    if table.node.traced or not is_index or table.node.dtype.kind not in "fc":
        raise UntraceableError("indexing needs a table of floats that is no field, and integers")
    count = table.node.shape[0]
    if count > _LARGEST_TABLE:
        raise UntraceableError(
            f"indexing takes a table of up to {_LARGEST_TABLE} rows, not {count}; "
            "look the rows up before the call and pass them as a field"
        )
    chosen = _is_each(where(index < 0, index + count, index), count)
    chosen = wrap(views.extend(chosen.node, index.ndim + table.ndim))
    rows = Tensor.sum(where(chosen, table, 0), index.ndim)
    return where(Tensor.max(chosen, index.ndim), rows, math.nan)


FUNCTIONS |= {
    "dim": lambda x: x.ndim,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "reshape": lambda x, *lengths, shape=(): Tensor.reshape(x, *lengths or [shape]),
    "permute": lambda x, *axes, dims=(): Tensor.permute(x, *axes or [dims]),
    "transpose": Tensor.transpose,
    "unsqueeze": Tensor.unsqueeze,
    "expand": Tensor.expand,
    "broadcast_to": Tensor.broadcast_to,
    "view_as": lambda x, other: x.reshape(other.shape),
    "expand_as": lambda x, other: x.broadcast_to(other.shape),
    "select": lambda x, dim, index: Tensor.squeeze(narrow(x, dim, index, 1), dim),
    "cat": lambda tensors, dim=0: concat(tensors, dim),
    "stack": lambda tensors, dim=0: concat([each.unsqueeze(dim) for each in tensors], dim),
    "column_stack": lambda tensors: concat([x[:, None] if x.ndim < 2 else x for x in tensors], 1),
    "hstack": lambda tensors: concat(tensors, min(tensors[0].ndim - 1, 1)),
    "repeat_interleave": lambda x, repeats, dim: _repeated(x, repeats, dim % x.ndim, True),
    "one_hot": lambda x, num_classes: _is_each(x, num_classes).astype(DTYPES["int64"]),
}
alias(view="reshape", reshape_as="view_as", concat="cat", concatenate="cat", swapaxes="transpose")
