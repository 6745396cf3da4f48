"""Torch's operators that follow an index or a mask, as gathers and segment reductions of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tiga.compiler.ops import views
from tiga.compiler.ops.elementwise import INT64, common_shape
from tiga.dtypes import CPU, Shape, category, int64
from tiga.interop.calling import Function, UnsupportedFormError
from tiga.interop.paged.elements import compute
from tiga.interop.torch_functions import FUNCTIONS
from tiga.interop.torch_functions.elementwise import like
from tiga.paging.execution.realize import readable
from tiga.storage.memory.blocks import Spool
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import spans
from tiga.storage.strided import page_bytes
from tiga.tensors.functions import concat, maximum, minimum, where
from tiga.tensors.operands import source_leaf
from tiga.tensors.tensor import Tensor, wrap

Indices = Sequence[Tensor | None]

_WIDEST_CHOICE = 256  # columns, among which a row chooses by comparing with each
_BYTES_PER_FLAG = 1 + 2 * INT64.itemsize


# Indices.


def _positions(count: int) -> Tensor:
    return wrap(views.positions(count))


def _flat(x: Tensor) -> Tensor:
    return x.reshape(x.node.size)


def _extended(x: Tensor, ndim: int) -> Tensor:
    return wrap(views.extend(x.node, ndim))


def _moved(x: Tensor, source: Any, destination: Any) -> Tensor:
    moved: Tensor = FUNCTIONS["movedim"](x, source, destination)
    return moved


def _true_positions(mask: Tensor) -> Tensor:
    """Found now, since their number is a shape."""
    compute([flags := _flat(mask).node])
    source, scope = readable(flags), current_scope()
    step = max(1, page_bytes(scope.memory) // _BYTES_PER_FLAG)
    with Job(scope, source.nbytes):
        found = Spool(scope.memory, INT64)
        with scope.memory.reserve(step * _BYTES_PER_FLAG + source.read_scratch, "reading a mask"):
            for begin, end in spans(source.size, step):
                found.append(np.flatnonzero(source.rows(begin, end)) + begin)
        device = None if mask.device is CPU else mask.device
        return wrap(source_leaf(found.finish(), device=device))


def _checked(index: Tensor, length: int, from_end: bool = False) -> Tensor:
    """Checked now, so that the error comes from the line that is wrong."""
    if category(index.node.dtype) != "i":
        raise IndexError(f"an index is int32 or int64, not {index.node.dtype}")
    if not index.node.size:
        return index
    extremes = index.min(), index.max()
    compute([x.node for x in extremes])
    low, high = (x.item() for x in extremes)
    if low < -length * from_end or high >= length:
        bad = high if high >= length else low
        raise IndexError(f"index {bad} is out of bounds for a dimension with size {length}")
    return where(index < 0, index + length, index) if low < 0 else index


def _rows(x: Tensor, index: Tensor) -> Tensor:
    if x.shape[0] == 1:  # as when all nodes are one graph's
        return x.broadcast_to(index.shape + x.shape[1:])
    return x.gather(index)


def _reduced(x: Tensor, index: Tensor, count: int, how: str) -> Tensor:
    if count == 1 and x.shape[0]:
        result = getattr(x, how)(0, keepdims=True)
    else:
        result = getattr(x, f"segment_{how}")(index, count)
    return result.astype(x.dtype)  # type: ignore[no-any-return]


def _counts(index: Tensor, count: int) -> Tensor:
    return _reduced(wrap(views.constant(1, index.shape, INT64)), index, count, "sum")


def _merged(x: Tensor, index: Tensor, rows: Tensor, how: str | None, with_own: bool = True) -> Any:
    """`x` with each of `rows` put into the row that `index` names. By default the last stays."""
    count, rows = x.shape[0], rows.astype(x.dtype)
    if not index.node.size:
        return x
    if how is None:
        last = _reduced(_positions(index.shape[0]) + 1, index, count, "max")
        return where(_extended(last > 0, x.ndim), _rows(rows, maximum(last, 1) - 1), x)
    if how == "prod" or (how == "mean" and category(x.node.dtype) != "f"):
        raise UnsupportedFormError(f"a scatter by {how}")
    result = _reduced(rows, index, count, {"amax": "max", "amin": "min"}.get(how, "sum"))
    if with_own:
        result = {"amax": maximum, "amin": minimum}.get(how, Tensor.__add__)(result, x)
    if with_own and how != "mean":
        return result
    counts = _extended(_counts(index, count), x.ndim) + int(with_own)
    if how == "mean":
        result = result / maximum(counts, 1).astype(x.dtype)
    return where(counts > 0, result, x)


# By one index for an axis.


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _moved(_rows(_moved(x, dim, 0), _checked(_flat(index), x.shape[dim])), 0, dim)


def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: Any, *, include_self: bool = True
) -> Tensor:
    index, rows = _checked(_flat(index), x.shape[dim]), _moved(source, dim, 0)
    return _moved(_merged(_moved(x, dim, 0), index, rows, reduce, include_self), 0, dim)


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return _index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    index = _checked(_flat(index), x.shape[dim], from_end=True)
    is_named = _extended(_counts(index, x.shape[dim]) > 0, x.ndim - dim % x.ndim)
    return where(is_named, like(x, value), x)


def _embedding(weight: Tensor, index: Tensor, *options: Any) -> Tensor:
    return index_select(weight, 0, index).reshape(index.shape + weight.shape[1:])


def _embedding_backward(
    gradient: Tensor, index: Tensor, count: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    index = _flat(index)
    sums = _reduced(gradient.reshape(index.shape[0], gradient.shape[-1]), index, count, "sum")
    if scale_grad_by_freq:
        sums = sums / maximum(_counts(index, count), 1)[:, None]
    return where((_positions(count) == padding_idx)[:, None], 0, sums)


# By an index for each element.


def _one_for_each_row(index: Tensor, dim: int, shape: Shape) -> Tensor | None:
    """The vector that `index` repeats across all the other axes of `shape`, if it does."""
    node = (
        index.node.args[0] if index.node.op is views.broadcast and index.node.args else index.node
    )
    is_across = views.with_length(shape, dim, index.shape[dim]) == index.shape
    return (
        _flat(wrap(node))
        if is_across and node.size == node.shape[dim] == index.shape[dim]
        else None
    )


def _is_choice_in_row(index: Tensor, dim: int, shape: Shape) -> bool:
    is_last = 0 < dim == len(shape) - 1
    return is_last and index.shape == (*shape[:-1], 1) and shape[-1] <= _WIDEST_CHOICE


def _element_positions(index: Tensor, dim: int, shape: Shape) -> Tensor:
    if len(shape) != index.ndim or any(
        index.shape[axis] > length for axis, length in enumerate(shape) if axis != dim
    ):
        raise RuntimeError(f"an index of shape {index.shape} does not suit a tensor of {shape}")
    total = _checked(index, shape[dim]).astype(int64) * math.prod(shape[dim + 1 :])
    for axis in set(range(index.ndim)) - {dim}:
        steps = _positions(index.shape[axis]) * math.prod(shape[axis + 1 :])
        total = total + _extended(steps, index.ndim - axis)
    return _flat(total)


def _axis(x: Tensor, dim: int, index: Tensor) -> int:
    if not x.ndim or x.ndim != index.ndim or not -x.ndim <= dim < x.ndim:
        raise UnsupportedFormError("Torch has rules of its own for these")
    return dim % x.ndim


def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    dim = _axis(x, dim, index)
    if (vector := _one_for_each_row(index, dim, x.shape)) is not None:
        return index_select(x, dim, vector)
    if _is_choice_in_row(index, dim, x.shape):
        is_chosen = _checked(index, x.shape[dim]) == _positions(x.shape[dim])
        return where(is_chosen, x, 0).sum(dim, keepdims=True).astype(x.dtype)
    return _flat(x).gather(_element_positions(index, dim, x.shape)).reshape(index.shape)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Any, reduce: Any, *, include_self: bool = True
) -> Any:
    dim = _axis(x, dim, index)
    if isinstance(src, Tensor):
        src = src[tuple(map(slice, index.shape))]
    else:
        src = like(x, src).broadcast_to(index.shape)
    if src.shape != index.shape:
        raise RuntimeError(f"an index of shape {index.shape} is larger than its source")
    if (vector := _one_for_each_row(index, dim, x.shape)) is not None:
        return _index_reduce(x, dim, vector, src, reduce, include_self=include_self)
    if _is_choice_in_row(index, dim, x.shape) and reduce in (None, "sum") and include_self:
        is_chosen = _checked(index, x.shape[dim]) == _positions(x.shape[dim])
        return where(is_chosen, x + src if reduce else src, x).astype(x.dtype)
    places = _element_positions(index, dim, x.shape)
    return _merged(_flat(x), places, _flat(src), reduce, include_self).reshape(x.shape)


def _scatter(x: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Any:
    return _scatter_reduce(x, dim, index, src, {None: None, "add": "sum"}.get(reduce, "prod"))


# By subscripts.


class _Subscript:
    """`x[indices]` as rows of `table`, which is `x` with the indexed axes as its first one."""

    def __init__(self, x: Tensor, indices: Indices) -> None:
        self._x, self._axes = x, list[int]()
        self._parts: list[tuple[Tensor, Shape]] = []  # each index, and the lengths that it covers
        axis = 0
        for index in indices:
            covered = index.ndim if index is not None and _is_mask(index) else 1
            if axis + covered > x.ndim:
                raise IndexError(f"too many indices for a tensor of dimension {x.ndim}")
            if index is not None:
                lengths = x.shape[axis : axis + covered]
                if _is_mask(index) and index.shape != lengths:
                    raise IndexError(f"a mask of shape {index.shape} does not match {lengths}")
                self._parts.append((index, lengths))
                self._axes += range(axis, axis + covered)
            axis += covered
        if not self._axes:
            raise UnsupportedFormError("a mask without axes")
        count = len(self._axes)
        self._front = _moved(x, self._axes, range(count))
        self.table = self._front.reshape(
            math.prod(self._front.shape[:count]), *self._front.shape[count:]
        )
        # As in NumPy, the indices' own axes come first unless the indexed ones are adjacent.
        self.place = self._axes[0] if self._axes[-1] - self._axes[0] < count else 0

    @property
    def mask(self) -> Tensor | None:
        """Of the table's rows, if that is the only index."""
        (index, _), *others = self._parts
        return _flat(index != 0) if _is_mask(index) and not others else None

    def rows(self) -> Tensor:
        """In the shape that the indices broadcast to."""
        rows: Tensor | None = None
        for index, lengths in self._parts:
            count = math.prod(lengths)
            own = _true_positions(index) if _is_mask(index) else _checked(index, count, True)
            rows = own if rows is None else rows.astype(int64) * count + own
        assert rows is not None
        return rows

    def as_rows(self, values: Tensor, shape: Shape) -> Tensor:
        """Values for `x[indices]` as rows, given the `shape` of the indices."""
        rest, at = self.table.shape[1:], self.place
        full = (*rest[:at], *shape, *rest[at:])
        values = values.reshape(values.shape[max(values.ndim - len(full), 0) :]).broadcast_to(full)
        values = _moved(values, range(at, at + len(shape)), range(len(shape)))
        return values.reshape(math.prod(shape), *rest).astype(self._x.dtype)

    def restored(self, table: Tensor) -> Tensor:
        return _moved(table.reshape(self._front.shape), range(len(self._axes)), self._axes)


def _is_mask(index: Tensor) -> bool:
    return index.node.dtype.name in ("bool", "uint8")


def _index(x: Tensor, indices: Indices) -> Tensor:
    subscript = _Subscript(x, indices)
    rows, at = subscript.rows(), subscript.place
    if subscript.place and rows.ndim == 1 and 0 < rows.shape[0] <= 16 and len(indices) == at + 1:
        (index,) = (each for each in indices if each is not None)
        if index.ndim == 1:  # a few columns need no transpose
            return concat([x[(*[slice(None)] * at, slice(i, i + 1))] for i in rows.tolist()], at)
    chosen = _rows(subscript.table, _flat(rows)).reshape(rows.shape + subscript.table.shape[1:])
    return _moved(chosen, range(rows.ndim), range(at, at + rows.ndim))


def _index_put(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    subscript = _Subscript(x, indices)
    table, mask = subscript.table, subscript.mask
    if mask is None:
        rows = subscript.rows()
        values = subscript.as_rows(values, rows.shape)
        return subscript.restored(
            _merged(table, _flat(rows), values, "sum" if accumulate else None)
        )
    if values.node.size == 1:
        spread = values.reshape(()).astype(x.dtype)
    elif count := int(mask.sum()):  # in order, so one sweep spreads the rows, without a sort
        spread = _rows(subscript.as_rows(values, (count,)), maximum(mask.cumsum(0) - 1, 0))
    else:
        return x
    new = table + spread if accumulate else spread
    return subscript.restored(where(_extended(mask, table.ndim), new, table))


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = common_shape("masked_select", [x.node, mask.node])
    return _index(x.broadcast_to(shape), [mask.broadcast_to(shape)])


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = common_shape("masked_scatter", [x.node, mask.node])
    x, mask = x.broadcast_to(shape), mask.broadcast_to(shape)
    return _index_put(x, [mask], _flat(source)[: int(mask.sum())])


def _nonzero(x: Tensor) -> Tensor:
    if not x.ndim or not x.node.size:
        raise UnsupportedFormError("Torch has rules of its own for these")
    places, divide = _true_positions(x != 0)[:, None], FUNCTIONS["floor_divide"]
    steps = ((math.prod(x.shape[axis + 1 :]), length) for axis, length in enumerate(x.shape))
    return concat([FUNCTIONS["remainder"](divide(places, step), n) for step, n in steps], 1)


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is not None or not x.node.size:
        raise UnsupportedFormError("bincount with weights")
    count = max(int(x.max()) + 1, minlength)
    return _counts(_checked(x, count), count)


OPERATORS: dict[str, Function] = {
    "index": _index,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "index_select": index_select,
    "index_add": _index_add,
    "index_reduce": _index_reduce,
    "index_copy": partial(_index_reduce, reduce=None),
    "index_fill": _index_fill,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": partial(_scatter_reduce, reduce="sum"),
    "scatter_reduce": _scatter_reduce,
    "masked_select": _masked_select,
    "masked_scatter": _masked_scatter,
    "nonzero": _nonzero,
    "bincount": _bincount,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
}
