"""Rearranging and choosing the elements of a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tiga.compiler.ir import TRACED_ROWS, RowMixingError
from tiga.compiler.ops import lookups, views
from tiga.dtypes import Shape, int64
from tiga.interop.calling import UnsupportedFormError
from tiga.interop.torch_functions.table import FUNCTIONS, alias, named
from tiga.tensors.creation import full
from tiga.tensors.functions import concat, where
from tiga.tensors.operands import integers
from tiga.tensors.selection import select
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import UntraceableError, traced_rows


def axis_of(x: Tensor, dim: int) -> int:
    return normalize_axis_index(dim, x.ndim)


def _length(x: Tensor, dim: int) -> int:
    """Of an axis that is to be cut, which the rows of a traced value cannot be."""
    if x.node.traced and x.shape[dim] == TRACED_ROWS:
        raise RowMixingError
    return x.shape[dim]


def _with_rows(x: Tensor, lengths: Sequence[Any]) -> Shape:
    """A shape for `x`, whose first length may be a plain number such as `len(x)`."""
    shape = integers(lengths)
    is_counted = x.node.traced and TRACED_ROWS not in shape and shape[:1] == (traced_rows(),)
    return (TRACED_ROWS, *shape[1:]) if is_counted else shape


@named("reshape", "view")
def reshape(x: Tensor, *lengths: Any, shape: Sequence[int] = ()) -> Tensor:
    if any(type(each).__name__ in ("dtype", "type") for each in lengths):
        raise UnsupportedFormError("view as another dtype is not supported")
    return x.reshape(_with_rows(x, lengths or [shape]))


@named("expand", "broadcast_to")
def expand(x: Tensor, *lengths: Any, size: Sequence[int] = ()) -> Tensor:
    return x.expand(_with_rows(x, lengths or [size]))


@named()
def squeeze(x: Tensor, dim: Any = None) -> Tensor:
    axes = range(x.ndim) if dim is None else normalize_axis_tuple(dim, x.ndim)
    return x.reshape([n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


@named()
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    if not x.ndim:
        return x.reshape(1)
    begin, end = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return x.reshape(*x.shape[:begin], math.prod(x.shape[begin:end]), *x.shape[end:])


@named()
def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis = axis_of(x, dim)
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


@named()
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    whole = _length(x, dim)
    first = start + whole * (start < 0)
    if not 0 <= first <= first + length <= whole:
        raise IndexError(f"{length} elements from {start} on are outside axis {dim} of a {x.node}")
    return wrap(views.slice_(x.node, axis_of(x, dim), range(first, first + length)))


@named()
def split(x: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    sizes, whole = split_size_or_sections, _length(x, dim)
    if isinstance(sizes, int):
        sizes = [min(sizes, whole - start) for start in range(0, whole, sizes)]
    if sum(sizes) != whole:
        raise ValueError(f"the sizes {list(sizes)} do not add up to axis {dim} of a {x.node}")
    starts = accumulate(sizes, initial=0)
    return tuple(narrow(x, dim, start, size) for size, start in zip(sizes, starts, strict=False))


@named()
def chunk(x: Tensor, chunks: int, dim: int = 0) -> Any:
    return split(x, -(-x.shape[dim] // chunks), dim)


@named()
def _unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(part.squeeze(dim) for part in split(x, 1, dim))


@named()
def flip(x: Tensor, *axes: Any, dims: Sequence[int] = ()) -> Tensor:
    return wrap(reduce(views.flip, normalize_axis_tuple(integers(axes or [dims]), x.ndim), x.node))


@named("movedim", "moveaxis")
def _movedim(x: Tensor, source: Any, destination: Any) -> Tensor:
    moved, places = (normalize_axis_tuple(axes, x.ndim) for axes in (source, destination))
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return x.permute(order)


@named()
def roll(x: Tensor, shifts: Any, dims: Any) -> Tensor:
    for shift, dim in zip(integers([shifts]), integers([dims]), strict=True):
        if length := _length(x, dim):
            x = concat(split(x, [length - shift % length, shift % length], dim)[::-1], dim)
    return x


def _repeated(x: Tensor, times: int, axis: int, interleave: bool) -> Tensor:
    if not isinstance(times, int):
        raise UnsupportedFormError("repeating takes one count for all elements")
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
        raise UnsupportedFormError("pad can only add a constant")
    for axis, widths in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - axis
        shapes = (views.with_length(x.node.shape, axis, width) for width in widths)
        before, after = (full(shape, value, dtype=x.dtype) for shape in shapes)
        x = concat([part for part in (before, x, after) if part.node.size], axis)
    return x


@named()
def _one_hot(x: Tensor, num_classes: int) -> Tensor:
    if x.node.dtype.kind != "i" or num_classes < 1:
        raise UnsupportedFormError("one_hot needs integers, and their number of classes")
    classes = wrap(lookups.in_range(x.node, num_classes, "one_hot: class"))
    return (classes.unsqueeze(-1) == wrap(views.positions(num_classes))).astype(int64)


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """The row of `table` for each element of `index`. One outside the table is an error."""
    if table.node.traced or index.node.dtype.kind != "i":
        raise UntraceableError("indexing needs a table that is no field, and integers")
    shape = index.node.shape + table.node.shape[1:]
    if not index.node.traced:
        return table.gather(index.reshape(-1)).reshape(shape)
    columns = _unbind(index.reshape(TRACED_ROWS, index.node.size // TRACED_ROWS), 1)
    rows = [table.gather(each).unsqueeze(1) for each in columns]
    return concat(rows, 1).reshape(shape)


def _from_either_end(index: Tensor, count: int) -> Tensor:
    if index.node.dtype.kind != "i":
        return index
    index = index.astype(int64)
    return where((index < 0) & (index >= -count), index + count, index)


def listed_axis(x: Tensor, key: Any) -> tuple[int, list[int]] | None:
    """For a key such as `[:, [2, 0]]`, which ends in a list: that list's axis, and the list."""
    if not isinstance(key, tuple) or len(key) < 2:
        return None
    *before, last = key
    if not all(part is ... or isinstance(part, slice) for part in before):
        return None
    if isinstance(last, Tensor) and not last.node.traced and last.ndim == 1:
        last = last.tolist()
    if not isinstance(last, list | tuple) or any(np.asarray(at).dtype.kind != "i" for at in last):
        return None
    return (x.ndim - 1 if ... in before else len(before)), list(last)


@named()
def _getitem(x: Tensor, key: Any) -> Tensor:
    if isinstance(key, Tensor):
        return look_up(x, _from_either_end(key, x.shape[0])) if key.node.traced else x[key]
    if listed := listed_axis(x, key):
        axis, chosen = listed
        x = wrap(select(x.node, (*key[:-1], slice(None))))
        return concat([narrow(x, axis, at, 1) for at in chosen] or [narrow(x, axis, 0, 0)], axis)
    return wrap(select(x.node, key))


FUNCTIONS |= {
    "dim": lambda x: x.ndim,
    "permute": lambda x, *axes, dims=(): x.permute(*axes or [dims]),
    "transpose": Tensor.transpose,
    "unsqueeze": Tensor.unsqueeze,
    "view_as": lambda x, other: x.reshape(other.shape),
    "expand_as": lambda x, other: x.broadcast_to(other.shape),
    "select": lambda x, dim, index: narrow(x, dim, index, 1).squeeze(dim),
    "cat": lambda tensors, dim=0: concat(tensors, dim),
    "stack": lambda tensors, dim=0: concat([each.unsqueeze(dim) for each in tensors], dim),
    "column_stack": lambda tensors: concat([x[:, None] if x.ndim < 2 else x for x in tensors], 1),
    "hstack": lambda tensors: concat(tensors, min(tensors[0].ndim - 1, 1)),
    "repeat_interleave": lambda x, repeats, dim: _repeated(x, repeats, axis_of(x, dim), True),
}
alias(reshape_as="view_as", concat="cat", concatenate="cat", swapaxes="transpose")
