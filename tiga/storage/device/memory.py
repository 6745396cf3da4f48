"""The device tier of a buffer manager, and the pinned slots through which pages reach it."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import CPU, Array, Device, DeviceArray, NumpyDType, Shape, as_dtype
from tiga.storage import shares
from tiga.storage.budgets import MiB, format_bytes, power_of_two
from tiga.storage.device.accelerator import Event, accelerator
from tiga.storage.memory.buffers import BufferManager, Tier, Workspace
from tiga.storage.memory.ledger import Ledger, Reservation, lock
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSink, RowSource, spans

_MEASURE_EVERY = 0.25  # seconds; asking the driver takes longer than a small pass
_LARGEST_SLOT = 8 * MiB
_SMALLEST_SLOT = 16  # bytes: any one element
_DOWNLOADS_AT_ONCE = 2


class DeviceMemory(Tier):
    """One GPU's memory under one scope. With or without a budget, it plans for what is free."""

    def __init__(self, host: BufferManager, device: Device) -> None:
        limit, advice = host.limits.get("device"), "Raise the device budget"
        super().__init__(Ledger(f"memory on {device}", limit, advice), host.lru)
        self.host, self.device, self.accelerator = host, device, accelerator(device)
        self._capacity, self._measured = 0, -math.inf

    def available(self) -> int:
        with lock:
            return self._ceiling() - self.ledger.used + self.idle_bytes

    def workspace(self, what: str) -> DeviceWorkspace:
        return DeviceWorkspace(self, what)

    def reserve(self, nbytes: int, what: str) -> Reservation:
        with lock:
            self._make_room(nbytes)
            return super().reserve(nbytes, what)

    def allocate(self, shape: Shape, dtype: NumpyDType, what: str) -> DeviceArray:
        """An uninitialized array, outside the budget unless the caller has reserved it."""
        array = self.accelerator.empty(shape, dtype)
        if array is None:
            with lock:
                self._measured = -math.inf
                self._evict_until(lambda: False)
            array = self.accelerator.empty(shape, dtype)
        if array is None:
            nbytes, free = math.prod(shape) * dtype.itemsize, self.accelerator.free_bytes()
            raise MemoryError(
                f"{what} needs {format_bytes(nbytes)} on {self.device}, which has "
                f"{format_bytes(free)} free; Tiga holds {format_bytes(self.ledger.used)} there. "
                "Free some tensors, or set a device budget so that the work is paged"
            )
        return array

    def reserved_array(
        self, shape: Shape, dtype: NumpyDType, what: str
    ) -> tuple[DeviceArray, Reservation]:
        """One that the device refuses leaves no trace in the account, not even in its peak."""
        nbytes = math.prod(shape) * dtype.itemsize
        with lock:
            self._make_room(nbytes)
            if not self.ledger.fits(nbytes):
                raise self.ledger.shortage(nbytes, what)
            return self.allocate(shape, dtype, what), self.reserve(nbytes, what)

    def _ceiling(self) -> int:
        if time.monotonic() - self._measured > _MEASURE_EVERY:
            room = self.ledger.used + self.accelerator.free_bytes()
            self._capacity, self._measured = room - shares.DEVICE_HEADROOM(room), time.monotonic()
        limit = self.ledger.limit
        return self._capacity if limit is None else min(limit, self._capacity)

    def _make_room(self, nbytes: int) -> None:
        most = self._ceiling() - nbytes
        if most < self.ledger.used <= most + self.idle_bytes:
            self._evict_until(lambda: self.ledger.used <= most)


def device_tier(device: Device, memory: BufferManager | None = None) -> DeviceMemory:
    """A GPU's tier of `memory`, by default the current scope's. Each has the whole budget."""
    memory = memory or current_scope().memory
    with lock:
        if device not in memory.devices:
            memory.devices[device] = DeviceMemory(memory, device)
        return cast(DeviceMemory, memory.devices[device])


def tier_of(device: Device, memory: BufferManager) -> Tier:
    """The tier in which kernels for `device` work."""
    return memory if device is CPU else device_tier(device, memory)


class Staging(NamedTuple):
    """The pinned slots of one job."""

    slots: int
    slot_bytes: int

    @classmethod
    def within(cls, ram: int, pinned: int, readers: int) -> Staging:
        """For writing, and for reading on that many threads, with these bytes free in each tier."""
        slots = 2 * readers + _DOWNLOADS_AT_ONCE
        room = min(shares.STAGING(ram), pinned, slots * _LARGEST_SLOT)
        return cls(slots, power_of_two(max(room // slots, _SMALLEST_SLOT)))


@dataclass
class _Slot:
    memory: Array
    busy_until: Event = None


class DeviceWorkspace(Workspace):
    """A job's arrays on a device. It queues copies on the calling thread's current stream."""

    manager: DeviceMemory  # type: ignore[assignment]

    def __init__(self, manager: DeviceMemory, what: str) -> None:
        super().__init__(manager, what)
        self.accelerator = manager.accelerator
        self._host = self.enter_context(manager.host.workspace(what))
        self._slots: SimpleQueue[_Slot] | None = None
        self._arrays: list[DeviceArray] = []
        self.callback(self._arrays.clear)
        self.enter_context(self.accelerator.selected())

    @property
    def host(self) -> Workspace:
        return self._host

    def array(self, shape: int | Shape, dtype: DTypeLike) -> DeviceArray:
        shape = shape if isinstance(shape, tuple) else (shape,)
        array, reservation = self.manager.reserved_array(shape, np.dtype(dtype), self.what)
        self.callback(reservation.release)
        self._arrays.append(array)
        return array

    def reserve(self, nbytes: int) -> None:
        """Reading takes RAM, wherever the result goes."""
        self._host.reserve(nbytes)

    def _pinning_on(self, device: Device, store: RowSource | RowSink) -> Any:
        return contiguous_on(store, device)

    def load(self, source: RowSource) -> DeviceArray:
        array = self.pin(source)
        if array is None:
            array = self.array(source.shape, source.dtype)
            self.prepare_copies(self._staging(readers=1))
            with self.manager.host.reserve(source.read_scratch, self.what):
                self.read(source, 0, array)
        return array

    def _staging(self, readers: int) -> Staging:
        host = self.manager.host
        return Staging.within(host.available(), host.pinned.free, readers)

    def prepare_copies(self, staging: Staging) -> None:
        """Take the slots that `read` and `write` need, unless it has them."""
        if self._slots is not None:
            return
        (count, nbytes), pinned = staging, self.manager.host.pinned
        self.enter_context(Reservation(pinned, count * nbytes, f"copying {self.what}"))
        self._host.reserve(count * nbytes)  # pinned memory is RAM too
        slots = [_Slot(self.accelerator.pinned(nbytes)) for _ in range(count)]
        self.callback(self._give_back, slots)
        self._slots, self._slot_bytes = SimpleQueue(), nbytes
        for slot in slots:
            self._slots.put(slot)

    def read(self, source: RowSource, start: int, out: DeviceArray) -> None:
        """While one slot is on its way to the device, the next is being read."""
        assert self._slots is not None
        flat = out.view(-1)
        for begin, end in spans(len(flat), self._slot_bytes // source.dtype.itemsize):
            slot = self._idle_slot()
            try:
                piece = slot.memory.view(source.dtype)[: end - begin]
                source.read(start + begin, piece)
                self.accelerator.copy(flat[begin:end], piece)
                slot.busy_until = self.accelerator.record()
            finally:
                self._slots.put(slot)

    def write(self, sink: RowSink, start: int, values: DeviceArray) -> None:
        """While one slot is being written, the next is on its way from the device."""
        self.prepare_copies(self._staging(readers=0))
        assert self._slots is not None
        flat, dtype = values.view(-1), as_dtype(values.dtype).dtype
        coming: deque[tuple[_Slot, int, Array]] = deque()
        try:
            for begin, end in spans(len(flat), self._slot_bytes // dtype.itemsize):
                slot = self._idle_slot()
                piece = slot.memory.view(dtype)[: end - begin]
                coming.append((slot, start + begin, piece))
                self.accelerator.copy(piece, flat[begin:end])
                slot.busy_until = self.accelerator.record()
                while len(coming) >= (1 if end == len(flat) else _DOWNLOADS_AT_ONCE):
                    slot, position, piece = coming[0]
                    self.accelerator.wait(slot.busy_until)
                    sink.write(position, piece)
                    self._slots.put(coming.popleft()[0])
        finally:
            for slot, _, _ in coming:
                self._slots.put(slot)

    def _idle_slot(self) -> _Slot:
        slot = cast("SimpleQueue[_Slot]", self._slots).get()
        if slot.busy_until is not None:
            self.accelerator.wait(slot.busy_until)
        return slot

    def _give_back(self, slots: list[_Slot]) -> None:
        for slot in slots:
            if slot.busy_until is not None:
                self.accelerator.wait(slot.busy_until)
            del slot.memory


@contextmanager
def contiguous_on(store: RowSource | RowSink, device: Device) -> Iterator[DeviceArray | None]:
    with store.pin_on(device) if isinstance(store, RowSource) else nullcontext() as array:
        yield array if array is not None and array.is_contiguous() else None
