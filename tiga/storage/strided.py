"""Strided views of row sources, and copies between layouts that keep both sides' runs long."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tiga.dtypes import Array, Device, DeviceArray, Shape
from tiga.storage import shares
from tiga.storage.budgets import KiB
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSink, RowSource, Window, front, pieces, spans

SMALLEST_GAP = 32 * KiB
"""Reading through a gap shorter than this is quicker than making another read."""


def span_buffer_bytes() -> int:
    """The size of a buffer for reads that cover more than they keep."""
    return shares.SPAN_BUFFER(current_scope().memory.available())


def page_bytes(memory: BufferManager) -> int:
    """The size of one buffer for work that streams through a few of them."""
    return shares.STREAM_BUFFER(memory.available())


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(length == 1 or stride == wanted for length, stride, wanted in expected)


class Strided(RowSource):
    """Element `index` is element `offset + index · strides` of `base`."""

    def __init__(self, base: RowSource, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.base, self.shape, self.strides, self.offset = base, shape, strides, offset
        self.dtype, self.grain, self.device = base.dtype, base.grain, base.device
        self._longest_span = max(1, min(base.nbytes, span_buffer_bytes()) // base.dtype.itemsize)
        in_place = isinstance(base, InMemory) and base.resident
        self.read_scratch = 0 if in_place else self._longest_span * base.dtype.itemsize
        self.read_scratch += base.read_scratch

    @classmethod
    def of(cls, source: RowSource) -> Strided:
        if isinstance(source, Strided):
            return source
        return cls(source, source.shape, contiguous_strides(source.shape))

    def permuted(self, order: Sequence[int]) -> RowSource:
        shape, strides = (
            tuple(each[axis] for axis in order) for each in (self.shape, self.strides)
        )
        return self._view(shape, strides, self.offset)

    def broadcast(self, shape: Shape) -> RowSource:
        strides = tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return self._view(shape, strides, self.offset)

    def sliced(self, axis: int, chosen: range) -> RowSource:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(chosen), strides[axis] * chosen.step
        offset = self.offset + chosen.start * self.strides[axis]
        return self._view(tuple(shape), tuple(strides), offset)

    def _view(self, shape: Shape, strides: Shape, offset: int) -> RowSource:
        if _is_contiguous(shape, strides):
            return Window(self.base, shape, offset)
        return Strided(self.base, shape, strides, offset)

    @property
    def is_scattered(self) -> bool:
        """Whether reading it from start to end would go over a file again and again."""
        steps = [abs(s) for n, s in zip(self.shape, self.strides, strict=True) if n > 1 and s]
        return not self.base.resident and steps != sorted(steps, reverse=True)

    @contextmanager
    def pin_on(self, device: Device) -> Iterator[DeviceArray | None]:
        with self.base.pin_on(device) as array:
            if array is None or not array.is_contiguous() or min(self.strides, default=0) < 0:
                yield None  # Torch has no negative strides
            else:
                yield device_view_at(array, self.offset, self.shape, self.strides)

    def read(self, start: int, out: Array) -> None:
        for box, piece in pieces(self.shape, start, out):
            self.read_box([part.start for part in box], piece)

    def read_box(self, corner: Sequence[int], out: Array) -> None:
        """Fill `out`, which may have any strides, with the elements from `corner` on."""
        if not out.size:
            return
        offset = self.offset_of(corner)
        with self.base.pin() as array:
            if array is None:
                self._read_spans(offset, out)
            else:
                out[...] = view_at(array, offset, out.shape, self.strides)

    def offset_of(self, corner: Sequence[int]) -> int:
        return self.offset + sum(at * step for at, step in zip(corner, self.strides, strict=True))

    def _read_spans(self, offset: int, out: Array) -> None:
        order = sorted(range(out.ndim), key=lambda axis: -self.strides[axis])
        run = out.transpose(order)
        is_one_run = _is_contiguous(run.shape, tuple(self.strides[axis] for axis in order))
        if is_one_run and run.flags.c_contiguous and run.dtype == self.dtype:
            self.base.read(offset, run)
            return
        reaches = [
            (length - 1) * step for length, step in zip(out.shape, self.strides, strict=True)
        ]
        span = 1 + sum(map(abs, reaches))
        if span > 1:
            axis = max(
                (a for a, reach in enumerate(reaches) if reach), key=lambda a: abs(self.strides[a])
            )
            gap = (abs(self.strides[axis]) - (span - abs(reaches[axis]))) * self.dtype.itemsize
            if span > self._longest_span or gap > max(SMALLEST_GAP, self.grain):
                half, before = out.shape[axis] // 2, (slice(None),) * axis
                self._read_spans(offset, out[*before, :half])
                self._read_spans(offset + half * self.strides[axis], out[*before, half:])
                return
        lowest = offset + sum(min(reach, 0) for reach in reaches)
        buffer = np.empty(span, self.dtype)
        self.base.read(lowest, buffer)
        out[...] = view_at(buffer, offset - lowest, out.shape, self.strides)


def underlying(source: RowSource) -> RowSource:
    """What `source` is a view of, or itself."""
    while (base := getattr(source, "base", None)) is not None:
        source = base
    return source


def nesting(source: RowSource) -> int:
    """How many strided views a read passes through. Each has a buffer of its own."""
    depth = 0
    while isinstance(source, Window | Strided):
        depth, source = depth + isinstance(source, Strided), source.base
    return depth


def view_at(array: Array, offset: int, shape: Shape, strides: Shape) -> Array:
    return as_strided(array.reshape(-1)[offset:], shape, [s * array.itemsize for s in strides])


def device_view_at(array: DeviceArray, offset: int, shape: Shape, strides: Shape) -> DeviceArray:
    return array.as_strided(shape, strides, array.storage_offset() + offset)


def _copied_on_device(source: RowSource, sink: RowSink, offset: int, shape: Shape) -> bool:
    """A GPU's sink takes a box of values without the host, if they are on that GPU too."""
    copy = getattr(sink, "copy_on_device", None)
    return copy is not None and bool(copy(source, offset, shape))


def borrowed(array: Array, wrap: Callable[[Array], RowSource] = InMemory) -> RowSource:
    """A source over the caller's array, which keeps its strides where later views can use them."""
    flags = array.flags
    if flags.c_contiguous or not flags.aligned or any(x % array.itemsize for x in array.strides):
        return wrap(array)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides, strict=True)]
    lowest = array[tuple(slice(None, None, -1 if reach < 0 else 1) for reach in reaches)]
    span = as_strided(lowest, (1 + sum(map(abs, reaches)),), (array.itemsize,))
    return Strided(wrap(span), array.shape, strides, -sum(min(reach, 0) for reach in reaches))


def boxes(shape: Shape, tile: Sequence[int]) -> Iterator[tuple[Shape, Shape]]:
    """The corner and extent of each tile, in C order."""
    for bounds in itertools.product(*map(spans, shape, tile)):
        yield tuple(begin for begin, _ in bounds), tuple(end - begin for begin, end in bounds)


def write_box(sink: RowSink, shape: Shape, corner: Sequence[int], values: Array) -> None:
    """Write contiguous `values` at `corner` of a sink that has `shape`."""
    strides = contiguous_strides(shape)
    offset = sum(at * stride for at, stride in zip(corner, strides, strict=True))
    with sink.pin() as array:
        if array is not None:
            view_at(array, offset, values.shape, strides)[...] = values
            return
    outer = max((axis for axis, n in enumerate(shape) if values.shape[axis] != n), default=0)
    for index in np.ndindex(values.shape[:outer]):
        sink.write(offset + sum(i * s for i, s in zip(index, strides, strict=False)), values[index])


def copy_rows(source: RowSource, sink: RowSink, start: int = 0) -> None:
    """Copy all elements, in order, to the sink's elements from `start` on."""
    if _copied_on_device(source, sink, start, source.shape):
        return
    memory = current_scope().memory
    with memory.workspace("copying a value") as work:
        work.reserve(source.read_scratch)
        if (target := work.pin_all([sink])[0]) is not None:
            source.read(0, target.reshape(-1)[start : start + source.size])
            return
        step = max(1, min(source.size, page_bytes(memory) // source.dtype.itemsize))
        buffer = work.array(step, source.dtype)
        for begin, end in spans(source.size, step):
            source.read(begin, buffer[: end - begin])
            sink.write(start + begin, buffer[: end - begin])


def copy_tiles(source: RowSource, sink: RowSink, shape: Shape, corner: Sequence[int]) -> None:
    """Copy to `corner` of a sink of `shape`, in tiles that are long in both layouts."""
    offset = sum(map(operator.mul, corner, contiguous_strides(shape)))
    if _copied_on_device(source, sink, offset, shape):
        return
    view, memory = Strided.of(source), current_scope().memory
    axes = range(len(shape))
    orders = sorted(axes, key=lambda axis: abs(view.strides[axis])), axes[::-1]
    tile, room = (
        [1] * len(shape),
        shares.TRANSPOSE_TILE(memory.available()) // source.dtype.itemsize,
    )
    for order in itertools.cycle(orders):
        axis = next((axis for axis in order if tile[axis] < source.shape[axis]), None)
        if axis is None or 2 * math.prod(tile) > room:
            break
        tile[axis] = min(2 * tile[axis], source.shape[axis])
    with memory.workspace("rearranging a value") as work:
        work.reserve(view.read_scratch)
        buffer = work.array(math.prod(tile), source.dtype)
        for origin, extent in boxes(source.shape, tile):
            view.read_box(origin, front(buffer, extent))
            target = [at + shift for at, shift in zip(origin, corner, strict=True)]
            write_box(sink, shape, target, front(buffer, extent))
