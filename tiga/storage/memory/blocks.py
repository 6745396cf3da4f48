"""Blocks: values that the buffer manager keeps, in RAM or on disk as the budget allows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.storage.budgets import MiB
from tiga.storage.memory.buffers import Buffer, BufferManager
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import InMemory, RowSource, Window

TOO_LARGE_TO_HOLD = 'Raise it, pass eviction="lru", or stream the result with .save()'


class Block(RowSource):
    """A value that is written once and then read; a row source and a sink.

    A `held` block is a user's value, which leaves RAM only under the LRU policy or on request.
    Any other is the engine's own and may always go to disk.
    """

    def __init__(
        self,
        manager: BufferManager,
        shape: Shape,
        dtype: NumpyDType,
        *,
        held: bool = False,
        stored: RowSource | None = None,
    ) -> None:
        self.manager, self.shape, self.dtype, self.held = manager, shape, dtype, held
        self.stored = stored  # a user's file that has the same contents
        self.spilled_on_request = False
        self._buffer: Buffer | None = None
        self._file: ScratchFile | None = None
        self._pins = 0
        if stored is not None:
            self.read_scratch, self.grain = stored.read_scratch, stored.grain

    @classmethod
    def create(
        cls,
        manager: BufferManager,
        shape: Shape,
        dtype: NumpyDType,
        *,
        held: bool = False,
        room: int | None = None,
    ) -> Block:
        """An unwritten block: in RAM if it takes at most `room`, by default half of what is free.

        A held block that may not be evicted has to be in RAM, and raises MemoryError otherwise.
        """
        block = cls(manager, shape, dtype, held=held)
        available = manager.available()
        if held and not manager.lru:
            if block.nbytes > available:
                raise manager.ram.shortage(block.nbytes, "the result", TOO_LARGE_TO_HOLD)
        elif block.nbytes > max(available // 2 if room is None else room, 0):
            return cls.on_disk(manager, shape, dtype, held=held)
        block._buffer = Buffer(manager, shape, dtype, "the result")
        manager.touch(block)
        return block

    @classmethod
    def on_disk(
        cls, manager: BufferManager, shape: Shape, dtype: NumpyDType, *, held: bool = False
    ) -> Block:
        block = cls(manager, shape, dtype, held=held)
        block._file = manager.scratch_file("spilling a value", block.nbytes)
        return block

    def __del__(self) -> None:
        self.manager.forget(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a reference to the user's file if there is one, else as its elements."""
        return (Window, (self.stored, self.shape)) if self.stored else (InMemory, (self.whole(),))

    @property
    def resident(self) -> bool:
        return self._buffer is not None

    @property
    def has_spill_file(self) -> bool:
        return self._file is not None

    @property
    def evictable(self) -> bool:
        if self._pins or self._buffer is None:
            return False
        return self.manager.lru or not self.held or self.stored is not None

    @contextmanager
    def pin(self) -> Iterator[Array | None]:
        with lock:
            buffer = self._buffer
            if buffer is not None:
                self._pins += 1
                self.manager.touch(self)
        if buffer is None:
            yield None
            return
        try:
            yield buffer.array
        finally:
            with lock:
                self._pins -= 1
                if self.evictable:
                    self.manager.touch(self)

    def read(self, start: int, out: Array) -> None:
        with self._located() as place:
            if isinstance(place, ScratchFile):
                place.read(start * self.dtype.itemsize, out)
            elif isinstance(place, RowSource):
                place.read(start, out)
            else:
                out[...] = place.reshape(-1)[start : start + out.size].reshape(out.shape)

    def write(self, start: int, values: Array) -> None:
        with self._located() as place:
            if isinstance(place, ScratchFile):
                place.write(start * self.dtype.itemsize, np.ascontiguousarray(values, self.dtype))
            else:
                assert isinstance(place, np.ndarray)
                place.reshape(-1)[start : start + values.size].reshape(values.shape)[...] = values
                self._file = None

    def evict(self) -> None:
        """Give up the RAM, first writing the contents out unless a file already has them."""
        with lock:
            if (buffer := self._buffer) is None:
                return
            if self._file is None and self.stored is None:
                file = self.manager.scratch_file("spilling a value", self.nbytes)
                try:
                    file.write(0, buffer.array)
                except BaseException:
                    file.close()
                    raise
                self._file = file
            self._buffer = None
            self.manager.forget(self)
            if not self._pins:  # else the last pin drops it
                buffer.release()

    spill = evict  # from RAM, the next tier is disk

    def restore(self) -> None:
        """Bring the contents back into RAM. After an eviction the file stays, as a clean copy."""
        with lock:
            if self._buffer is not None:
                return
            buffer = Buffer(self.manager, self.shape, self.dtype, "restoring a value")
            try:
                with self.manager.reserve(self.read_scratch, "restoring a value"):
                    self.read(0, buffer.array)
            except BaseException:
                buffer.release()
                raise
            self._buffer = buffer
            self.manager.touch(self)
            self.manager.restores += self._file is not None
            if self.spilled_on_request:
                self._file, self.spilled_on_request = None, False

    def drop_spare_copy(self) -> None:
        if self._buffer is not None:
            self._file = None

    @contextmanager
    def _located(self) -> Iterator[Array | ScratchFile | RowSource]:
        """Where the contents are, kept there for the caller whatever other threads do."""
        while True:
            with lock:
                elsewhere = None if self.resident else self._file or self.stored
            if elsewhere is not None:
                yield elsewhere
                return
            with self.pin() as array:
                if array is not None:
                    yield array
                    return


class Spool:
    """Collects rows whose number is not known beforehand. All but a few go straight to disk."""

    def __init__(self, manager: BufferManager, dtype: NumpyDType, row_shape: Shape = ()) -> None:
        self._manager, self._dtype, self._row_shape = manager, dtype, row_shape
        self._file: ScratchFile | None = None
        self._early: list[Array] = []
        self._room = min(MiB, manager.available() // 32)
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
