"""Blocks: values that the buffer manager keeps, in RAM or on disk as the budget allows."""

from __future__ import annotations

import math
import weakref
from abc import abstractmethod
from contextlib import AbstractContextManager, suppress
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.storage import shares
from tiga.storage.memory.buffers import Buffer, BufferManager, Tier
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import InMemory, RowSource, Window

TOO_LARGE_TO_HOLD = 'Raise it, pass eviction="lru", or stream the result with .save()'


class Allocation(Protocol):
    """Memory of a tier, which is given back when this is dropped."""

    array: Any


class BaseBlock(RowSource):
    """A value that is written once and then read, in its tier for as long as the budget allows.

    A `held` block is a user's value, which leaves only under the LRU policy, on request, or if
    `stored` has the same contents. Any other is the engine's own, and may always leave.
    `with block` keeps it in place, and gives its array, or None if it is not in the tier.
    """

    nbytes = 0
    is_in_tier = spilled_on_request = False
    is_expendable = False  # a copy in memory that nothing else wanted, and so the first to leave

    def __init__(
        self,
        tier: Tier,
        shape: Shape,
        dtype: NumpyDType,
        *,
        held: bool = False,
        stored: RowSource | None = None,
    ) -> None:
        self.tier, self.shape, self.dtype, self.device = tier, shape, dtype, tier.device
        self.held, self.stored, self.nbytes = held, stored, math.prod(shape) * dtype.itemsize
        self._memory: Allocation | None = None
        self._evicted_while_pinned: list[Allocation] = []
        self._pins = 0
        if stored is not None:
            self.read_scratch, self.grain = stored.read_scratch, stored.grain

    @abstractmethod
    def write(self, start: int, values: Array) -> None: ...

    @abstractmethod
    def evict(self) -> None:
        """Leave the tier, first writing the contents to the next one unless it has them."""

    @abstractmethod
    def spill(self) -> None:
        """Leave for the disk."""

    @abstractmethod
    def restore(self) -> None:
        """Come back into the tier."""

    def warm(self, share: shares.Share) -> None:
        """Restore it if it takes no more than that share of what is available."""
        if self._memory is None and self.nbytes <= share(self.tier.available()):
            with suppress(MemoryError):  # no disk for what would make room; it can be read in place
                self.restore()

    def hold(self) -> None:
        """Make it a user's value."""
        with self:
            self.held = True

    def __enter__(self) -> Any:
        with lock:
            self._pins += 1
            self.tier.idle_bytes -= self.tier.idle.pop(id(self), 0)
            return self._memory and self._memory.array

    def __exit__(self, *exception: object) -> None:
        tier, key = self.tier, id(self)
        with lock:
            self._pins, self.is_in_tier = self._pins - 1, self._memory is not None
            if self._pins:
                return
            self._evicted_while_pinned.clear()
            if self._memory is not None:
                tier.blocks.pop(key, None)  # to the end, as the most recently used
                tier.blocks[key] = weakref.ref(self)
                if tier.lru or not self.held or self.stored is not None:
                    tier.idle[key] = self.nbytes
                    tier.idle_bytes += self.nbytes

    def _drop_memory(self) -> None:
        with lock:
            if self._pins and self._memory:
                self._evicted_while_pinned.append(self._memory)
            self.tier.blocks.pop(id(self), None)
            self.tier.idle_bytes -= self.tier.idle.pop(id(self), 0)
            self._memory, self.is_in_tier = None, False

    __del__ = _drop_memory

    def _starts_in_tier(self, room: int | None) -> bool:
        """If it takes at most `room`. A held block that may not be evicted has no choice."""
        tier = self.tier
        if self.held and not tier.lru:
            if not tier.ledger.fits(self.nbytes - tier.idle_bytes):
                raise tier.ledger.shortage(self.nbytes, "the result", TOO_LARGE_TO_HOLD)
            return True
        return self.nbytes <= max(shares.RESULT(tier.available()) if room is None else room, 0)


class Block(BaseBlock):
    """A block in RAM, or else on disk. `stored` is a user's file."""

    tier: BufferManager
    _file: ScratchFile | Any = None  # or a row source that is also a sink, over several

    @classmethod
    def create(
        cls,
        tier: BufferManager,
        shape: Shape,
        dtype: NumpyDType,
        *,
        held: bool = False,
        room: int | None = None,
    ) -> Block:
        """An unwritten block: in RAM if it takes at most `room`, by default `shares.RESULT`."""
        block = cls(tier, shape, dtype, held=held)
        if not block._starts_in_tier(room):
            return cls.on_disk(tier, shape, dtype, held=held)
        with block:
            block._memory = Buffer(tier, shape, dtype, "the result")
        return block

    @classmethod
    def on_disk(
        cls, tier: BufferManager, shape: Shape, dtype: NumpyDType, *, held: bool = False
    ) -> Block:
        block = cls(tier, shape, dtype, held=held)
        block._file = tier.scratch_file("spilling a value", block.nbytes)
        return block

    @classmethod
    def over(cls, tier: BufferManager, scratch: RowSource, *, held: bool = False) -> Block:
        """A block on disk, whose contents are already in scratch of another layout."""
        block = cls(tier, scratch.shape, scratch.dtype, held=held)
        block._file, block.read_scratch, block.grain = scratch, scratch.read_scratch, scratch.grain
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a reference to the user's file if there is one, else as its elements."""
        return (Window, (self.stored, self.shape)) if self.stored else (InMemory, (self.whole(),))

    resident: bool = property(attrgetter("is_in_tier"))  # type: ignore[assignment]

    @property
    def has_spill_file(self) -> bool:
        return self._file is not None

    def pin(self) -> AbstractContextManager[Array | None]:
        return self

    def read(self, start: int, out: Array) -> None:
        with self:
            if isinstance(place := self.located(), ScratchFile):
                place.read(start * self.dtype.itemsize, out)
            elif isinstance(place, RowSource):
                place.read(start, out)
            else:
                out[...] = place.reshape(-1)[start : start + out.size].reshape(out.shape)

    def write(self, start: int, values: Array) -> None:
        with self:
            if isinstance(place := self.located(), ScratchFile):
                place.write(start * self.dtype.itemsize, np.ascontiguousarray(values, self.dtype))
            elif place is self._file:
                place.write(start, values)
            else:
                place.reshape(-1)[start : start + values.size].reshape(values.shape)[...] = values
                self._file = None

    def evict(self) -> None:
        with lock:
            if self._memory and self._file is None and self.stored is None:
                file = self.tier.scratch_file("spilling a value", self.nbytes)
                try:
                    file.write(0, self._memory.array)
                except BaseException:
                    file.close()
                    raise
                self._file = file
            self._drop_memory()

    spill = evict

    def restore(self) -> None:
        """After an eviction the file stays, as a clean copy."""
        with lock, self:
            if self._memory:
                return
            buffer = Buffer(self.tier, self.shape, self.dtype, "restoring a value")
            try:
                with self.tier.reserve(self.read_scratch, "restoring a value"):
                    self.read(0, buffer.array)
            except BaseException:
                buffer.release()
                raise
            self._memory = buffer
            self.tier.restores += self._file is not None
            if self.spilled_on_request:
                self._file, self.spilled_on_request = None, False

    def drop_spare_copy(self) -> None:
        if self._memory:
            self._file = None

    def located(self) -> Any:
        """Where the contents are: an array, which a pin keeps valid, or a file."""
        with lock:
            return self._memory.array if self._memory else self._file or self.stored


class Spool:
    """Collects rows whose number is not known beforehand. All but a few go straight to disk."""

    def __init__(self, manager: BufferManager, dtype: NumpyDType, row_shape: Shape = ()) -> None:
        self._manager, self._dtype, self._row_shape = manager, dtype, row_shape
        self._file: ScratchFile | None = None
        self._early: list[Array] = []
        self._room = shares.SPOOL(manager.available())
        self._reservation = manager.reserve(0, "collecting rows")
        self.count = 0

    def append(self, rows: Array) -> None:
        self.count += len(rows)
        nbytes = self.count * math.prod(self._row_shape) * self._dtype.itemsize
        if nbytes <= self._room:
            self._reservation.resize(nbytes)
            self._early.append(rows.astype(self._dtype))
            return
        self._file = self._file or self._manager.scratch_file("collecting rows")
        for each in (*self._early, rows):
            self._file.append(np.ascontiguousarray(each, self._dtype))
        self._early.clear()
        self._reservation.release()

    def finish(self) -> Block:
        shape = (self.count, *self._row_shape)
        if self._file is not None:
            block = Block(self._manager, shape, self._dtype)
            block._file = self._file
            return block
        block, start = Block.create(self._manager, shape, self._dtype), 0
        for rows in self._early:
            block.write(start, rows)
            start += rows.size
        self._early.clear()
        self._reservation.release()
        return block
