"""The buffer manager: every byte that grows with the data is reserved here first."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import CPU, Array, Device, Shape
from tiga.storage import shares
from tiga.storage.budgets import UNLIMITED
from tiga.storage.memory.ledger import Ledger, Reservation, lock
from tiga.storage.memory.pool import SMALLEST_POOLED, Pool, fresh_bytes
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import InMemory, RowSink, RowSource

T = TypeVar("T")


class Tier:
    """Memory that kernels work in: its account, and the blocks in it that could make room."""

    device: Device = CPU
    host: BufferManager  # the RAM tier of the same scope

    def __init__(self, ledger: Ledger, lru: bool) -> None:
        self.ledger, self.lru = ledger, lru
        # Blocks enter themselves here, by id: all that are in the tier, least recently used
        # first, and the sizes of those that may be evicted.
        self.blocks: dict[int, weakref.ref[Any]] = {}
        self.idle: dict[int, int] = {}
        self.idle_bytes = 0

    def available(self) -> int:
        """The most that could be reserved now, if all that may be evicted were."""
        if self.ledger.limit is None:
            return UNLIMITED
        with lock:
            return self.ledger.limit - self.ledger.used + self.idle_bytes

    def workspace(self, what: str) -> Workspace:
        return Workspace(self, what)

    def reserve(self, nbytes: int, what: str) -> Reservation:
        """Room for memory that another library allocates. `what` names it in errors."""
        return Reservation(self.ledger, nbytes, what)

    def drop_expendable(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        for block in self._idle_blocks():
            if block.is_expendable and not is_enough():
                block.evict()

    def _evict_until(self, is_enough: Callable[[], bool]) -> None:
        self.drop_expendable(is_enough)
        for block in self._idle_blocks():
            if not is_enough():
                block.evict()
                self.host.evictions += 1

    def _idle_blocks(self) -> Iterator[Any]:
        for key, reference in list(self.blocks.items()):
            if key in self.idle and (block := reference()) is not None:
                yield block


class BufferManager(Tier):
    """Holds the budgets of one scope, and is its RAM tier. `lru` lets it evict users' values."""

    def __init__(
        self, limits: Mapping[str, int], *, lru: bool = True, spill_dir: Path | None = None
    ) -> None:
        self.limits, self.spill_dir = dict(limits), spill_dir
        self.ram = Ledger("RAM", limits.get("ram"), "Raise the budget")
        super().__init__(self.ram, lru)
        self.host = self
        self.pinned = Ledger(
            "pinned RAM", limits.get("host-pinned"), "Raise the host-pinned budget"
        )
        self.devices: dict[Device, Tier] = {}
        self.disk = Ledger("disk", limits.get("nvme"), "Raise the nvme budget, or free a tensor")
        self.ram.make_room = self._make_room_in_ram
        self.disk.make_room = self._make_room_on_disk
        self.pool = Pool()
        self.caches = weakref.WeakKeyDictionary[RowSource, Any]()  # what gathers keep of files
        self.evictions = 0
        self.restores = 0

    def scratch_file(self, what: str, nbytes: int = 0) -> ScratchFile:
        return ScratchFile(self.spill_dir, Reservation(self.disk, nbytes, what))

    def lend(self, shape: Shape, dtype: DTypeLike) -> Array:
        """An array for the caller to keep, outside the budget. Its memory returns to the pool."""
        return self.pool.lend(shape, dtype, self.recycle)

    def recycle(self, raw: Array) -> None:
        with lock:
            if self.ram.fits(self.pool.nbytes + raw.nbytes):
                self.pool.give(raw)

    def _make_room_in_ram(self, nbytes: int) -> None:
        ram = self.ram
        if ram.limit is None or ram.used + self.pool.nbytes + nbytes <= ram.limit:
            return
        if not ram.fits(nbytes) and nbytes <= self.available():
            self._evict_until(lambda: ram.fits(nbytes))
        self.pool.shrink_to(ram.limit - ram.used - nbytes)

    def _make_room_on_disk(self, nbytes: int) -> None:
        if not self.disk.fits(nbytes):
            for reference in list(self.blocks.values()):
                if (block := reference()) is not None:
                    block.drop_spare_copy()


class Buffer:
    """An uninitialized array and its reservation. Do not use `array` after `release`."""

    def __init__(self, manager: BufferManager, shape: Shape, dtype: DTypeLike, what: str) -> None:
        self._manager, self._charged = manager, 0
        self._raw: Array | None = None
        nbytes, ram = math.prod(shape) * np.dtype(dtype).itemsize, manager.ram
        with lock:
            raw = manager.pool.take(nbytes) if nbytes >= SMALLEST_POOLED else None
            ram.charge(nbytes, what)
            self._charged = nbytes
            if raw is None and manager.pool.nbytes:
                # Idle buffers of other sizes must not raise the high-water mark by much: malloc
                # may still hold memory that a library has freed.
                slack = shares.POOL_SLACK(ram.limit or UNLIMITED)
                manager.pool.shrink_to(ram.peak - ram.used + slack)
            self._raw = raw = fresh_bytes(nbytes) if raw is None else raw
        self.array: Array = raw.view(dtype).reshape(shape)

    def release(self) -> None:
        with lock:
            raw, charged, self._raw, self._charged = self._raw, self._charged, None, 0
            vars(self).pop("array", None)
            self._manager.ram.used -= charged
            if raw is not None and charged >= SMALLEST_POOLED:
                self._manager.recycle(raw)

    __del__ = release


class Workspace:
    """The buffers, reservations and pins of one job, all given back when the `with` ends."""

    def __init__(self, manager: Any, what: str) -> None:
        self.manager: BufferManager = manager
        self.what = what
        self._pins: list[AbstractContextManager[Any]] = []
        self._stack: ExitStack | None = None  # made on first use: a small pass only pins

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        stack, self._stack = self._stack, None
        try:
            while self._pins:
                self._pins.pop().__exit__(None, None, None)
        finally:
            if stack is not None:
                stack.__exit__(*exception)

    def enter_context(self, context: AbstractContextManager[T]) -> T:
        self._stack = self._stack or ExitStack()
        return self._stack.enter_context(context)

    def callback(self, function: Callable[..., object], *args: object) -> None:
        self._stack = self._stack or ExitStack()
        self._stack.callback(function, *args)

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

    def pin_all(self, stores: Iterable[RowSource | RowSink]) -> list[Array | None]:
        """Each one's memory, kept in place; None for one that is not in this tier."""
        arrays, device = [], self.manager.device
        for store in stores:
            if device is CPU and isinstance(store, InMemory):
                arrays.append(store.view())
                continue
            pinning: Any = store  # a block of this tier is its own pin
            if getattr(store, "tier", None) is not self.manager:
                pinning = store.pin() if device is CPU else self._pinning_on(device, store)
            arrays.append(pinning.__enter__())
            self._pins.append(pinning)
        return arrays

    def pin(self, store: RowSource | RowSink) -> Array | None:
        return self.pin_all([store])[0]

    def pin_leaving(self, store: RowSource | RowSink, free: int) -> Array | None:
        """Pin `store`, unless that would bring the available memory below `free`."""
        before, pins, array = self.manager.available(), len(self._pins), self.pin(store)
        if array is None or self.manager.available() < min(free, before):
            if len(self._pins) > pins:  # the caller's own memory needs no pin
                self._pins.pop().__exit__(None, None, None)
            return None
        return array

    def load(self, source: RowSource) -> Array:
        """All of `source` in memory: in place if it is resident, else as a reserved copy."""
        array = self.pin(source)
        if array is None:
            array = self.array(source.shape, source.dtype)
            with self.manager.reserve(source.read_scratch, self.what):
                source.read(0, array)
        return array

    def read(self, source: RowSource, start: int, out: Array) -> None:
        """Fill one of this workspace's arrays."""
        source.read(start, out)

    def write(self, sink: RowSink, start: int, values: Array) -> None:
        sink.write(start, values)

    def _pinning_on(self, device: Device, store: Any) -> AbstractContextManager[Any]:
        raise NotImplementedError
