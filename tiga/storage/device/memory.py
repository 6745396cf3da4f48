"""The device tier of a buffer manager, and the pinned slots through which pages reach it."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import Array, Device, DeviceArray, NumpyDType, Shape, as_dtype
from tiga.storage.budgets import MiB, format_bytes
from tiga.storage.device.accelerator import Event, accelerator
from tiga.storage.memory.buffers import BufferManager, Tier, Workspace
from tiga.storage.memory.ledger import Ledger, Reservation, lock
from tiga.storage.rows import InMemory, RowSink, RowSource, spans

_HEADROOM = 512 * MiB  # for kernels' code, and for the libraries' own scratch
_MEASURE_EVERY = 0.25  # seconds; asking the driver takes longer than a small pass
_LARGEST_SLOT = 8 * MiB
_SMALLEST_SLOT = 16  # bytes: any one element
_DOWNLOADS_AT_ONCE = 2


class DeviceMemory(Tier):
    """One GPU's memory under one scope. With or without a budget, it plans for what is free."""

    def __init__(self, host: BufferManager, device: Device) -> None:
        advice = "Raise the device budget"
        super().__init__(Ledger(f"memory on {device}", host.limits.get("device"), advice))
        self.host, self.device, self.accelerator = host, device, accelerator(device)
        self._capacity, self._measured = 0, -math.inf

    def available(self) -> int:
        with lock:
            return self._ceiling() - self.ledger.used + self.idle_bytes

    def workspace(self, what: str) -> DeviceWorkspace:
        return DeviceWorkspace(self, what)

    def allocate(self, shape: Shape, dtype: NumpyDType, what: str) -> DeviceArray:
        """An uninitialized array, outside the budget unless the caller has reserved it."""
        array = self.accelerator.empty(shape, dtype)
        if array is None:
            with lock:
                self._measured = -math.inf
                self.host.evictions += self._evict_until(lambda: False)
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
            self._capacity, self._measured = room - min(room // 8, _HEADROOM), time.monotonic()
        limit = self.ledger.limit
        return self._capacity if limit is None else min(limit, self._capacity)

    def _make_room(self, nbytes: int) -> None:
        most = self._ceiling() - nbytes
        if most < self.ledger.used <= most + self.idle_bytes:
            self.host.evictions += self._evict_until(lambda: self.ledger.used <= most)


@dataclass
class _Slot:
    memory: Array
    busy_until: Event = None


class DeviceWorkspace(Workspace):
    """A job's arrays on a device. It queues copies on the calling thread's current stream."""

    manager: DeviceMemory  # type: ignore[assignment]

    def __init__(self, manager: DeviceMemory, what: str) -> None:
        super().__init__(manager, what)  # type: ignore[arg-type]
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

    def _pinning(self, store: RowSource | RowSink) -> Any:
        return contiguous_on(store, self.manager.device)

    def load(self, source: RowSource) -> DeviceArray:
        array = self.pin(source)
        if array is None:
            array = self.array(source.shape, source.dtype)
            self.prepare_copies(readers=1)
            with self.manager.host.reserve(source.read_scratch, self.what):
                self.read(source, 0, array)
        return array

    def prepare_copies(self, readers: int) -> None:
        if self._slots is not None:
            return
        memory, count = self.manager.host, 2 * readers + _DOWNLOADS_AT_ONCE
        pinned = memory.pinned
        room = min(memory.available() // 4, count * _LARGEST_SLOT)
        if pinned.limit is not None:
            room = min(room, pinned.limit - pinned.used)
        nbytes = 1 << max(room // count, _SMALLEST_SLOT).bit_length() - 1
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
        self.prepare_copies(readers=0)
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

    def sender(self, shape: Shape, dtype: DTypeLike) -> Callable[[Array], DeviceArray]:
        buffer = self.array(shape, dtype)

        def send(rows: Array) -> DeviceArray:
            self.read(InMemory(rows), 0, part := buffer[: len(rows)])
            return part

        return send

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
