"""The memory behind a tensor: finding it, giving it another dtype, and writing it in place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np

from tiga.borrowed import count_write, following
from tiga.compiler.ir import ARGUMENT, Node, ordered
from tiga.compiler.message import Pass
from tiga.compiler.ops.views import constant, positions
from tiga.dtypes import CPU, Array, NumpyDType
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import has_value, value_of
from tiga.paging.topology.relations import Relation
from tiga.storage.budgets import KiB
from tiga.storage.device.blocks import DeviceBlock, OnDevice
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSink, RowSource, Window, spans
from tiga.storage.strided import Strided, span_buffer_bytes, underlying, view_at
from tiga.tensors.following import Borrowed
from tiga.tensors.operands import source_leaf
from tiga.tensors.tensor import Tensor, unfinished
from tiga.tensors.tracing import UntraceableError


class Reinterpreted(RowSource):
    """The bytes of `base` as elements of another dtype."""

    def __init__(self, base: RowSource, dtype: NumpyDType) -> None:
        self.base, self.dtype, self.shape = base, dtype, (base.nbytes // dtype.itemsize,)
        self.device, self.grain = base.device, base.grain
        self._step = max(1, min(self.nbytes, span_buffer_bytes()) // dtype.itemsize)
        self.read_scratch = base.read_scratch + self._step * dtype.itemsize

    @property
    def resident(self) -> bool:
        return self.base.resident

    @contextmanager
    def pin(self) -> Iterator[Array | None]:
        with self.base.pin() as array:
            mine = None if array is None else self._cut(array, 0, self.size)
            yield mine if mine is not None and mine.flags.aligned else None

    def read(self, start: int, out: Array) -> None:
        flat = out.reshape(-1, copy=False)
        for begin, end in spans(flat.size, self._step):
            flat[begin:end] = self._covering(start + begin, end - begin)[2]

    def write(self, start: int, values: Array) -> None:
        for begin, end in spans(values.size, self._step):
            first, theirs, mine = self._covering(start + begin, end - begin)
            mine[...] = values.reshape(-1)[begin:end]
            cast(RowSink, self.base).write(first, theirs)

    def _covering(self, start: int, count: int) -> tuple[int, Array, Array]:
        """Where these elements begin in `base`, a copy of its elements there, and ours in that."""
        width = self.base.dtype.itemsize
        first, skipped = divmod(start * self.dtype.itemsize, width)
        theirs = np.empty(-(-(skipped + count * self.dtype.itemsize) // width), self.base.dtype)
        self.base.read(first, theirs)
        return first, theirs, self._cut(theirs, skipped, count)

    def _cut(self, array: Array, skipped: int, count: int) -> Array:
        raw = array.reshape(-1).view(np.uint8)
        return raw[skipped : skipped + count * self.dtype.itemsize].view(self.dtype)


def _node(tensor: Tensor) -> Node:
    """A snapshot for each tile would hash a borrowed array again and again."""
    return tensor.latest if isinstance(tensor, Borrowed) else tensor.node


def elements(tensor: Tensor) -> Strided:
    """The tensor's value, in whichever tier it is."""
    if (node := _node(tensor)).traced:
        raise UntraceableError("a traced tensor has no memory for a view or a tile to refer to")
    realize([node])
    view = Strided.of(following(value_of(node)) if isinstance(tensor, Borrowed) else value_of(node))
    if isinstance(view.base, Window):
        return Strided(view.base.base, view.shape, view.strides, view.offset + view.base.offset)
    return view


def allocated(tensor: Tensor) -> Strided:
    """`elements`, where a formula such as `tg.zeros` first becomes memory."""
    root = tensor
    while root.of_formula:
        root = root.of_formula[0]
    if (node := _node(root)).op in (constant, positions):
        if not isinstance(value_of(node), Block | DeviceBlock):
            root.realize()
        # So that later expressions read the memory, and not the formula.
        Tensor.__init__(root, source_leaf(value_of(node), device=node.device))
        for reference in unfinished.valuerefs():  # oldest first, so a view before its own views
            if (view := reference()) is not None and view.of_formula:
                base, take, how = view.of_formula
                if not base.of_formula and base.node.op not in (constant, positions):
                    view.of_formula = None
                    Tensor.__init__(view, take(base.node, how))
    return elements(tensor)


def writable(tensor: Tensor) -> Strided:
    """`allocated`, once every value that depends on the present contents is computed."""
    if tensor.requires_grad:
        raise _read_only(tensor, "it requires a gradient")
    view = allocated(tensor)
    owner = underlying(view)
    if any(n > 1 and not step for n, step in zip(view.shape, view.strides, strict=True)):
        raise _read_only(tensor, "it is a broadcast, whose elements share their memory")
    if not hasattr(owner, "write") or not hasattr(view.base, "write"):
        raise _read_only(tensor, "it is a view that cannot be addressed, or of a file you opened")
    if isinstance(owner, InMemory) and not (owner.resident and owner.array.flags.writeable):
        raise _read_only(tensor, "its NumPy array is read-only, unaligned or byte-swapped")
    _realize_readers(owner)
    count_write(owner)
    owner.writes += 1
    if isinstance(owner, Block) and owner.stored is not None:  # the snapshot stays as it is
        owner.restore()
        owner.stored = None
    elif isinstance(owner, DeviceBlock) and not owner.is_evicted:
        owner.restore()
    return view


def overwrite(target: Strided, source: Strided) -> None:
    """Copy `source` to a writable view of the same shape."""
    with current_scope().memory.workspace("copying a tile") as work:
        if target.device is CPU and (array := work.pin(target.base)) is not None:
            if isinstance(owner := underlying(target), Block):
                owner.drop_spare_copy()
            work.reserve(source.read_scratch)
            _read(source, view_at(array, target.offset, target.shape, target.strides))
            return
        # One write for each run of consecutive elements.
        outer = sorted(range(len(target.shape)), key=lambda axis: -target.strides[axis])
        values, run = work.load(source.permuted(outer)), 1
        while outer and (target.strides[outer[-1]] == run or target.shape[outer[-1]] == 1):
            run *= target.shape[outer.pop()]
        for index in np.ndindex(values.shape[: len(outer)]):
            start = sum(at * target.strides[axis] for at, axis in zip(index, outer, strict=True))
            cast(RowSink, target.base).write(target.offset + start, values[(*index, ...)])


def _read(source: Strided, out: Array) -> None:
    """Long rows of a file are read one by one, and not with the gaps between them."""
    if (
        not source.base.resident
        and out.ndim > 1
        and (source.strides[-1], out.strides[-1]) == (1, out.itemsize)
        and source.strides[-2] > out.shape[-1] >= max(source.grain // 4, KiB) // out.itemsize
    ):
        for index in np.ndindex(out.shape[:-1]):
            source.base.read(source.offset_of((*index, 0)), out[index])
    else:
        source.read_box((0,) * out.ndim, out)


def _read_only(tensor: Tensor, cause: str) -> ValueError:
    return ValueError(
        f"this {tensor.node} cannot be written in place: {cause}. "
        "Write to a tensor from tg.empty, and save that if you need a file"
    )


def _overlaps(a: RowSource, b: RowSource) -> bool:
    if isinstance(a, InMemory) and isinstance(b, InMemory):  # an array may be wrapped twice
        return np.may_share_memory(a.array, b.array)
    if isinstance(a, OnDevice) and isinstance(b, OnDevice):
        return bool(a.array.untyped_storage().data_ptr() == b.array.untyped_storage().data_ptr())
    return a is b


def _sources(node: Node) -> Iterator[RowSource]:
    if has_value(node):
        yield value_of(node)
    if isinstance(node.attr, Pass) and isinstance(edges := node.attr.traversal.relation, Relation):
        yield from (edges.offsets, edges.columns)


def _realize_readers(owner: RowSource) -> None:
    for reference in unfinished.valuerefs():
        if (reader := reference()) is None or not reader.node.args:
            continue
        history = ordered([reader.node])
        if any(node.op is ARGUMENT for node in history):  # part of the body of a staged loop
            continue
        if any(_overlaps(underlying(read), owner) for node in history for read in _sources(node)):
            if reader.requires_grad:
                raise RuntimeError(
                    f"the gradient of a {reader.node} needs the values that this write would "
                    "replace; compute the gradient and delete that tensor first"
                )
            realize([reader.node])
