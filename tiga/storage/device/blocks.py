"""Values of a GPU: on it as the budget allows, else in RAM, else on disk."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, cast

import numpy as np

from tiga.dtypes import CPU, Array, Device, DeviceArray, NumpyDType, Shape, as_dtype
from tiga.storage.budgets import MiB
from tiga.storage.device.accelerator import accelerator
from tiga.storage.device.memory import DeviceMemory, contiguous_on
from tiga.storage.memory.blocks import TOO_LARGE_TO_HOLD, Block
from tiga.storage.memory.ledger import Reservation, lock
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSource, spans
from tiga.storage.strided import Strided, copy_rows

_CONVERSION_BYTES = MiB


class OnDevice(RowSource):
    """A contiguous device array that somebody else owns. The host waits to read or write it."""

    lent = True

    def __init__(self, array: DeviceArray, device: Device) -> None:
        self.array, self.device = array, device
        self.shape, self.dtype = tuple(array.shape), as_dtype(array.dtype).dtype

    def pin_on(self, device: Device) -> AbstractContextManager[DeviceArray | None]:
        return nullcontext(self.array if device == self.device else None)

    def read(self, start: int, out: Array) -> None:
        part = self.array.view(-1)[start : start + out.size]
        accelerator(self.device).copy(out.reshape(-1, copy=False), part, wait=True)

    def write(self, start: int, values: Array) -> None:
        part, copy = self.array.view(-1)[start : start + values.size], accelerator(self.device).copy
        # One element counts as contiguous even with a negative stride, which Torch refuses.
        if values.dtype == self.dtype and values.flags.carray and values.size > 1:
            copy(part, values.reshape(-1), wait=True)
            return
        for begin, end in spans(values.size, _CONVERSION_BYTES // self.dtype.itemsize):
            InMemory(values).read(begin, piece := np.empty(end - begin, self.dtype))
            copy(part[begin:end], piece, wait=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return placed, (InMemory(self.whole()), self.device)


class DeviceBlock(RowSource):
    """A `Block` with one more tier. `host` has the same contents in RAM or in a file, if any does.

    A `held` block is a user's value, which leaves the device only under the LRU policy, on
    request, or if the user has a copy of it.
    """

    def __init__(
        self,
        memory: DeviceMemory,
        shape: Shape,
        dtype: NumpyDType,
        *,
        held: bool = False,
        host: RowSource | None = None,
    ) -> None:
        self.memory, self.shape, self.dtype, self.held = memory, shape, dtype, held
        self.device, self.host = memory.device, host
        self.spilled_on_request = False
        self._there: tuple[OnDevice, Reservation] | None = None
        self._pins = 0
        self.is_evicted = False  # `host` is a block of its own
        if host is not None:
            self.read_scratch, self.grain = host.read_scratch, host.grain

    @classmethod
    def create(
        cls,
        memory: DeviceMemory,
        shape: Shape,
        dtype: NumpyDType,
        *,
        held: bool = False,
        room: int | None = None,
    ) -> DeviceBlock:
        """An unwritten block: on the device if it takes at most `room`, by default half of it."""
        block = cls(memory, shape, dtype, held=held)
        if held and not memory.host.lru:
            if not memory.ledger.fits(block.nbytes - memory.idle_bytes):
                raise memory.ledger.shortage(block.nbytes, "the result", TOO_LARGE_TO_HOLD)
        elif block.nbytes > max(memory.available() // 2 if room is None else room, 0):
            block.host, block.is_evicted = Block.create(memory.host, shape, dtype), True
            return block
        block._there = block._allocate("the result")
        memory.touch(block)
        return block

    @classmethod
    def on_disk(cls, memory: DeviceMemory, shape: Shape, dtype: NumpyDType) -> DeviceBlock:
        block = cls(memory, shape, dtype, held=True)
        block.host, block.is_evicted = Block.on_disk(memory.host, shape, dtype), True
        return block

    def __del__(self) -> None:
        self.memory.forget(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return placed, (self.host or InMemory(self.whole()), self.device)

    @property
    def on_device(self) -> bool:
        return self._there is not None

    @property
    def resident(self) -> bool:
        return self.host is not None and self.host.resident

    @property
    def evictable(self) -> bool:
        may_leave = self.memory.host.lru or not self.held or self.host is not None
        return self.on_device and may_leave and not self._pins

    def pin(self) -> AbstractContextManager[Array | None]:
        return nullcontext() if self.host is None else self.host.pin()

    @contextmanager
    def pin_on(self, device: Device) -> Iterator[DeviceArray | None]:
        with lock:
            there = self._there if device == self.device else None
            if there is not None:
                self._pins += 1
                self.memory.touch(self)
        if there is None:
            yield None
            return
        try:
            yield there[0].array
        finally:
            with lock:
                self._pins -= 1
                if self.evictable:
                    self.memory.touch(self)

    def read(self, start: int, out: Array) -> None:
        with lock:
            there, host = self._there, self.host
        source = host if there is None or self.resident else there[0]
        assert source is not None
        source.read(start, out)

    def write(self, start: int, values: Array) -> None:
        with self.pin_on(self.device) as array:
            if array is None:
                if not self.is_evicted:  # the user's copy stays as it is
                    self._copy_to(Block.create(self.memory.host, self.shape, self.dtype))
                cast(Block, self.host).write(start, values)
            else:
                OnDevice(array, self.device).write(start, values)
                self.host = None

    def evict(self) -> None:
        """Leave the device, for RAM if there is room and for disk if not."""
        with lock:
            if self._there is not None and self.host is None:
                self._copy_to(Block.create(self.memory.host, self.shape, self.dtype))
            self._there = None  # a pin keeps the array and its reservation until it ends
            self.memory.forget(self)

    def spill(self) -> None:
        """Leave the device and RAM too."""
        with lock:
            if self.is_evicted:
                cast(Block, self.host).evict()
            else:
                self._copy_to(Block.on_disk(self.memory.host, self.shape, self.dtype))
            self.evict()

    def restore(self) -> None:
        """Bring the contents back to the device. Tiga's own copy elsewhere is then dropped."""
        with lock:
            if self._there is not None:
                return
            assert self.host is not None
            there = self._allocate("restoring a value")
            try:
                copy_rows(self.host, there[0])
            except BaseException:
                there[1].release()
                raise
            self._there, self.spilled_on_request = there, False
            if self.is_evicted:
                self.host, self.is_evicted = None, False
                self.memory.host.restores += 1
            self.memory.touch(self)

    def warm(self, share: int) -> None:
        """Restore it if it takes no more than that part of what is available."""
        if not self.on_device and self.nbytes <= self.memory.available() // share:
            with suppress(MemoryError):  # it can be read where it is
                self.restore()

    def _allocate(self, what: str) -> tuple[OnDevice, Reservation]:
        array, reservation = self.memory.reserved_array(self.shape, self.dtype, what)
        return OnDevice(array, self.device), reservation

    def _copy_to(self, block: Block) -> None:
        source = self._there[0] if self._there else self.host
        assert source is not None
        copy_rows(source, block)
        self.host, self.is_evicted = block, True


def new_block(
    device: Device, shape: Shape, dtype: NumpyDType, held: bool = False, room: int | None = None
) -> Block | DeviceBlock:
    memory = current_scope().memory
    if device is CPU:
        return Block.create(memory, shape, dtype, held=held, room=room)
    return DeviceBlock.create(memory.on(device), shape, dtype, held=held, room=room)


def placed(source: RowSource, device: Device) -> RowSource:
    """`source` as a value of `device`. It is copied there when it is used, if there is room."""
    if device is CPU or source.device == device:
        return source
    memory = current_scope().memory.on(device)
    return DeviceBlock(memory, source.shape, source.dtype, held=True, host=source)


def is_on(source: RowSource, device: Device) -> bool:
    """Whether a kernel for `device` can use it where it is."""
    if device is CPU:
        return source.resident
    if isinstance(source, DeviceBlock):  # without the cost of a pin
        return source.on_device and source.device == device
    with contiguous_on(source, device) as array:
        return array is not None


def packed_on(source: RowSource, device: Device) -> RowSource:
    """`source`, or a copy that the device makes if it is a small enough view of values there."""
    if source.size == 1 and source.device is CPU:
        source = Strided(source, source.shape, (1,) * len(source.shape))  # it goes as a constant
    if not isinstance(source, Strided):
        return source
    memory = current_scope().memory.on(device)
    with source.pin_on(device) as array:
        if array is None or source.nbytes > memory.available() // 4:
            return source
        block = DeviceBlock.create(memory, source.shape, source.dtype)
        copy_rows(source, block)
        return block
