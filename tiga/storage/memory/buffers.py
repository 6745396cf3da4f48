"""The buffer manager: every byte that grows with the data is reserved here first."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import CPU, Array, Device, Shape
from tiga.storage.budgets import MiB
from tiga.storage.memory.ledger import Ledger, Reservation, lock
from tiga.storage.memory.pool import Pool, fresh_bytes
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import RowSink, RowSource

if TYPE_CHECKING:
    from tiga.storage.device.memory import DeviceMemory

UNLIMITED = 1 << 60
_POOL_SLACK = 64 * MiB
_SMALLEST_POOLED_LOAN = MiB  # malloc reuses smaller ones, at less cost


class Evictable(Protocol):
    @property
    def nbytes(self) -> int: ...

    @property
    def evictable(self) -> bool: ...

    def evict(self) -> None: ...


class Tier:
    """Memory that kernels work in: its account, and the blocks in it that could make room."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # Resident blocks, least recently used first. One that is deleted leaves by `forget`.
        self._blocks: dict[int, weakref.ref[Any]] = {}
        # The sizes of those that may be evicted, and their sum: there may be very many.
        self._idle: dict[int, int] = {}
        self.idle_bytes = 0

    def reserve(self, nbytes: int, what: str) -> Reservation:
        """Room for memory that another library allocates. `what` names it in errors."""
        return Reservation(self.ledger, nbytes, what)

    def touch(self, block: Evictable) -> None:
        """Note that a resident block was used, or that its `evictable` changed."""
        with lock:
            key = id(block)
            self._blocks.pop(key, None)
            self._blocks[key] = weakref.ref(block)
            self.idle_bytes -= self._idle.pop(key, 0)
            if block.evictable:
                nbytes = self._idle[key] = block.nbytes
                self.idle_bytes += nbytes

    def forget(self, block: Evictable) -> None:
        with lock:
            self._blocks.pop(id(block), None)
            self.idle_bytes -= self._idle.pop(id(block), 0)

    def _resident(self) -> list[Any]:
        return [block for each in list(self._blocks.values()) if (block := each()) is not None]

    def _evict_until(self, is_enough: Callable[[], bool]) -> int:
        """Returns how many blocks left."""
        count = 0
        for block in self._resident():
            if block.evictable and not is_enough():
                block.evict()
                count += 1
        return count


class BufferManager(Tier):
    """Holds the budgets of one scope, and is its RAM tier. `lru` lets it evict users' values."""

    def __init__(
        self, limits: Mapping[str, int], *, lru: bool = True, spill_dir: Path | None = None
    ) -> None:
        self.limits, self.lru, self.spill_dir = dict(limits), lru, spill_dir
        self.ram = Ledger("RAM", limits.get("ram"), "Raise the budget")
        super().__init__(self.ram)
        self.pinned = Ledger(
            "pinned RAM", limits.get("host-pinned"), "Raise the host-pinned budget"
        )
        self.devices: dict[Device, DeviceMemory] = {}
        self.disk = Ledger("disk", limits.get("nvme"), "Raise the nvme budget, or free a tensor")
        self.ram.make_room = self._make_room_in_ram
        self.disk.make_room = self._make_room_on_disk
        self.pool = Pool()
        self.evictions = 0
        self.restores = 0

    def on(self, device: Device) -> DeviceMemory:
        """The tier of a GPU. Each has the whole device budget."""
        from tiga.storage.device.memory import DeviceMemory

        with lock:
            if device not in self.devices:
                self.devices[device] = DeviceMemory(self, device)
            return self.devices[device]

    def of(self, device: Device) -> BufferManager | DeviceMemory:
        """The tier in which kernels for `device` work."""
        return self if device is CPU else self.on(device)

    def available(self) -> int:
        """The most RAM that could be reserved now, if all that may be evicted were."""
        if self.ram.limit is None:
            return UNLIMITED
        with lock:
            return self.ram.limit - self.ram.used + self.idle_bytes

    def workspace(self, what: str) -> Workspace:
        return Workspace(self, what)

    def scratch_file(self, what: str, nbytes: int = 0) -> ScratchFile:
        return ScratchFile(self.spill_dir, Reservation(self.disk, nbytes, what))

    def lend(self, shape: Shape, dtype: DTypeLike) -> Array:
        """An array for the caller to keep, outside the budget. Its memory returns to the pool."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes < _SMALLEST_POOLED_LOAN:
            return np.empty(shape, dtype)
        with lock:
            raw = self.pool.take(nbytes)
        raw = fresh_bytes(nbytes) if raw is None else raw
        owner = np.frombuffer(raw.data, dtype)  # every view of the result keeps this one alive
        weakref.finalize(owner, self.recycle, raw)
        return owner.reshape(shape)

    def recycle(self, raw: Array) -> None:
        with lock:
            if self.ram.fits(self.pool.nbytes + raw.nbytes):
                self.pool.give(raw)

    def _make_room_in_ram(self, nbytes: int) -> None:
        if not self.ram.fits(nbytes) and nbytes <= self.available():
            self.evictions += self._evict_until(lambda: self.ram.fits(nbytes))
        if self.ram.limit is not None:
            self.pool.shrink_to(self.ram.limit - self.ram.used - nbytes)

    def _make_room_on_disk(self, nbytes: int) -> None:
        if not self.disk.fits(nbytes):
            for block in self._resident():
                block.drop_spare_copy()


class Buffer:
    """An uninitialized array and its reservation. Do not use `array` after `release`."""

    def __init__(self, manager: BufferManager, shape: Shape, dtype: DTypeLike, what: str) -> None:
        self._manager = manager
        self._raw: Array | None = None
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        with lock:
            raw = manager.pool.take(nbytes)
            self._reservation = manager.reserve(nbytes, what)
            if raw is None:
                # Idle buffers of other sizes must not raise the high-water mark by much: malloc
                # may still hold memory that a library has freed.
                slack = min(_POOL_SLACK, (manager.ram.limit or UNLIMITED) // 8)
                manager.pool.shrink_to(manager.ram.peak - manager.ram.used + slack)
                raw = fresh_bytes(nbytes)
        self.array: Array = raw.view(dtype).reshape(shape)
        self._raw = raw  # last, since `release` may follow a Ctrl-C at any line

    def release(self) -> None:
        with lock:
            raw, self._raw = self._raw, None
            if raw is not None:
                del self.array
                self._reservation.release()
                self._manager.recycle(raw)

    __del__ = release


class Workspace(ExitStack):
    """The buffers, reservations and pins of one job, all given back when the `with` ends."""

    def __init__(self, manager: BufferManager, what: str) -> None:
        super().__init__()
        self.manager, self.what = manager, what

    @property
    def host(self) -> Workspace:
        """Where the same job takes RAM."""
        return self

    def array(self, shape: int | Shape, dtype: DTypeLike) -> Array:
        shape = shape if isinstance(shape, tuple) else (shape,)
        buffer = Buffer(self.manager, shape, dtype, self.what)
        self.callback(buffer.release)
        return buffer.array

    def reserve(self, nbytes: int) -> None:
        if nbytes:
            self.enter_context(self.manager.reserve(nbytes, self.what))

    def pin(self, source: RowSource | RowSink) -> Array | None:
        pinning = self._pinning(source)
        if isinstance(pinning, nullcontext):  # nothing to give back
            return cast("Array | None", pinning.enter_result)
        return self.enter_context(pinning)

    def pin_leaving(self, store: RowSource | RowSink, free: int) -> Array | None:
        """Pin `store`, unless that would bring the available memory below `free`."""
        before = self.manager.available()
        with ExitStack() as trial:
            array = trial.enter_context(self._pinning(store))
            if array is None or self.manager.available() < min(free, before):
                return None
            self.push(trial.pop_all())
            return array

    def load(self, source: RowSource) -> Array:
        """All of `source` in memory: in place if it is resident, else as a reserved copy."""
        array = self.pin(source)
        if array is None:
            array = self.array(source.shape, source.dtype)
            with self.manager.reserve(source.read_scratch, self.what):
                source.read(0, array)
        return array

    def prepare_copies(self, readers: int) -> None:
        """Take what `write`, and `read` on that many threads, need. RAM needs nothing."""

    def read(self, source: RowSource, start: int, out: Array) -> None:
        """Fill one of this workspace's arrays."""
        source.read(start, out)

    def write(self, sink: RowSink, start: int, values: Array) -> None:
        sink.write(start, values)

    def sender(self, shape: Shape, dtype: DTypeLike) -> Callable[[Array], Array]:
        """What brings rows from RAM to where kernels work, until it is called again."""
        return lambda rows: rows

    def _pinning(self, store: RowSource | RowSink) -> AbstractContextManager[Array | None]:
        return store.pin()
