"""Row sources and sinks: the one way in which data enters and leaves the engine.

Positions count elements in C order, not rows. A row range is then one multiplication away, and
the same source can be paged at any row width, even when one of its rows is larger than memory.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import numpy as np

from tiga.dtypes import CPU, Array, Device, DeviceArray, NumpyDType, Shape

Box = tuple[slice, ...]


class RowSource:  # no ABC, whose `isinstance` is several times slower
    """A read-only array, wherever it lives. Several threads may read it at once."""

    shape: Shape
    dtype: NumpyDType  # always in native byte order
    read_scratch: int = 0
    """Bytes that one `read` may allocate for itself. The caller reserves them."""
    grain: int = 0
    """Bytes that even the smallest read costs: a checksum block, a compressed chunk."""
    device: Device = CPU
    """Where expressions of it are computed. Its elements may be anywhere."""
    lent = False
    """Its memory is the caller's."""
    writes = 0
    """How often `tiga.language` has changed it in place."""

    @abstractmethod
    def read(self, start: int, out: Array) -> None:
        """Fill the contiguous array `out` with the elements from `start` on."""
        raise NotImplementedError(f"{type(self).__name__} needs a read method")

    @property
    def resident(self) -> bool:
        """Whether `pin` would give a view now."""
        return False

    def pin(self) -> AbstractContextManager[Array | None]:
        """The whole array, contiguous and kept in place, if that takes no copy; else None."""
        return nullcontext()

    def pin_on(self, device: Device) -> AbstractContextManager[DeviceArray | None]:
        """The whole array, with any strides and kept in place, if it is on that GPU; else None."""
        return nullcontext()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.row_size * self.dtype.itemsize

    def rows(self, begin: int, end: int, buffer: Array | None = None) -> Array:
        """A copy of rows `begin` to `end`: in the front of `buffer`, else in a new array."""
        if not 0 <= begin <= end <= self.shape[0]:
            raise IndexError(f"rows {begin} to {end} are outside the {self.shape[0]} rows")
        shape = (end - begin, *self.shape[1:])
        out = np.empty(shape, self.dtype) if buffer is None else front(buffer, shape)
        self.read(begin * self.row_size, out)
        return out

    def whole(self) -> Array:
        """A copy of everything, which belongs to the caller and to no budget."""
        out = np.empty(self.shape, self.dtype)
        self.read(0, out)
        return out

    def reshape(self, shape: Shape) -> RowSource:
        return self if shape == self.shape else Window(self, shape)


class RowSink(Protocol):
    """Takes a value piece by piece. Sinks that write users' files need the pieces in order."""

    def write(self, start: int, values: Array) -> None: ...

    def pin(self) -> AbstractContextManager[Array | None]:
        """The destination itself, if it is in memory and may be written in place; else None."""


class Appender:
    """Writes each array that it is called with after the one before."""

    def __init__(self, sink: RowSink) -> None:
        self._sink, self._written = sink, 0

    def __call__(self, values: Array) -> None:
        self._sink.write(self._written, values)
        self._written += values.size


class InMemory(RowSource):
    """An array that somebody else owns, with any strides. It is also a sink."""

    lent, resident = True, False

    def __init__(self, array: Array) -> None:
        self.array = array
        flags, is_native = array.flags, array.dtype.isnative
        self.shape = array.shape
        self.dtype = array.dtype if is_native else array.dtype.newbyteorder("=")
        self.resident = flags.c_contiguous and flags.aligned and is_native

    def pin(self) -> AbstractContextManager[Array | None]:
        return nullcontext(self.view())

    def view(self) -> Array | None:
        """What `pin` gives. Nothing can evict it, so there is nothing to give back."""
        return self.array if self.resident else None

    def read(self, start: int, out: Array) -> None:
        for box, piece in pieces(self.shape, start, out):
            piece[...] = self.array[box]

    def write(self, start: int, values: Array) -> None:
        self.array.reshape(-1, copy=False)[start : start + values.size] = values.reshape(-1)


class Window(RowSource):
    """Consecutive elements of another source, under a shape of their own."""

    def __init__(self, base: RowSource, shape: Shape, offset: int = 0) -> None:
        self.base: RowSource = base.base if isinstance(base, Window) else base
        self.offset: int = offset + (base.offset if isinstance(base, Window) else 0)
        self.shape, self.dtype, self.device = shape, base.dtype, base.device
        self.read_scratch, self.grain = base.read_scratch, base.grain

    @property
    def resident(self) -> bool:
        return self.base.resident

    @contextmanager
    def pin(self) -> Iterator[Array | None]:
        with self.base.pin() as array:
            if array is not None:
                array = array.reshape(-1)[self.offset : self.offset + self.size].reshape(self.shape)
            yield array

    @contextmanager
    def pin_on(self, device: Device) -> Iterator[DeviceArray | None]:
        with self.base.pin_on(device) as array:
            if array is None or not array.is_contiguous():
                yield None
            else:
                yield array.view(-1)[self.offset : self.offset + self.size].view(self.shape)

    def read(self, start: int, out: Array) -> None:
        self.base.read(self.offset + start, out)


class Formula(RowSource):
    """A vector whose elements are a function of their positions."""

    _STEP = 1 << 13
    _TEMPORARIES = 8

    def __init__(self, length: int, dtype: NumpyDType, at: Callable[[Array], Array]) -> None:
        self.shape, self.dtype, self._at = (length,), dtype, at
        self.read_scratch = min(length, self._STEP) * 8 * self._TEMPORARIES

    def read(self, start: int, out: Array) -> None:
        flat = out.reshape(-1, copy=False)
        for begin, end in spans(flat.size, self._STEP):
            flat[begin:end] = self._at(np.arange(start + begin, start + end))


def front(buffer: Array, shape: Shape) -> Array:
    """The first elements of a contiguous buffer, under `shape`."""
    return buffer.reshape(-1, copy=False)[: math.prod(shape)].reshape(shape)


def spans(total: int, step: int) -> Iterator[tuple[int, int]]:
    """`range(total)` cut into (begin, end) pairs of at most `step`."""
    return ((begin, min(begin + step, total)) for begin in range(0, total, step))


def pieces(shape: Shape, start: int, out: Array) -> Iterator[tuple[Box, Array]]:
    """Cover the elements that `out` asks for with boxes, each with the part of `out` it fills.

    A run of elements in C order is at most two boxes for each axis.
    """
    flat = out.reshape(-1, copy=False)
    if not shape:
        yield from [((), flat.reshape(()))] * flat.size
        return
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while flat.size:
        corner = [start // stride % length for stride, length in zip(strides, shape, strict=True)]
        axis = next(i for i, step in enumerate(strides) if start % step == 0 and step <= flat.size)
        count = min(flat.size // strides[axis], shape[axis] - corner[axis])
        extent = (1,) * axis + (count,) + shape[axis + 1 :]
        size = count * strides[axis]
        box = tuple(slice(at, at + length) for at, length in zip(corner, extent, strict=True))
        yield box, flat[:size].reshape(extent)
        start, flat = start + size, flat[size:]
