"""Scratch that can be given back piece by piece, while it is read for the last time."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.storage.budgets import MiB
from tiga.storage.memory.blocks import Block
from tiga.storage.rows import RowSource, spans

_MOST_SEGMENTS = 16
_SHORTEST_SEGMENT = 4 * MiB


class Segments(RowSource):
    """An array in several blocks, and a sink that takes pieces in any order.

    Once it `is_spent`, each element is read only once, and a block goes when all of it has been.
    What is written meanwhile then takes its place, on the disk and in the system's cache.
    """

    is_spent = False

    def __init__(
        self,
        shape: Shape,
        dtype: NumpyDType,
        new_block: Callable[[Shape, NumpyDType], Block],
        over: Segments | None = None,
    ) -> None:
        """It takes what blocks it can from `over`: a file is quicker to write over than to make."""
        self.shape, self.dtype, self._lock = shape, dtype, threading.Lock()
        least = max(math.ceil(self.size / _MOST_SEGMENTS), _SHORTEST_SEGMENT // dtype.itemsize)
        old = over._blocks if over and over.dtype == dtype and 4 * over._step >= least else {}
        self._step: int = over._step if over and old else least
        self._unread = [end - begin for begin, end in spans(self.size, self._step)]
        self._blocks: dict[int, Block] = {
            index: old[index] if index in old and old[index].size == n else new_block((n,), dtype)
            for index, n in enumerate(self._unread)
        }

    def write(self, start: int, values: Array) -> None:
        for index, skip, piece in self._pieces(start, values.reshape(-1)):
            self._blocks[index].write(skip, piece)

    def read(self, start: int, out: Array) -> None:
        for index, skip, piece in self._pieces(start, out.reshape(-1, copy=False)):
            (block := self._blocks[index]).read(skip, piece)
            if self.is_spent:
                with self._lock:
                    self._unread[index] -= len(piece)
                    if not self._unread[index]:
                        del self._blocks[index]
            del block  # its file is removed here, outside the lock

    def _pieces(self, start: int, flat: Array) -> Iterator[tuple[int, int, Array]]:
        while len(flat):
            index, skip = divmod(start, self._step)
            piece, flat = flat[: self._step - skip], flat[self._step - skip :]
            yield index, skip, piece
            start += len(piece)
