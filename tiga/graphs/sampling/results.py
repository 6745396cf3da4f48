"""The arrays of batches. A fresh one costs a page fault for every 4 KiB, so memory is reused."""

from __future__ import annotations

from numpy.typing import DTypeLike

from tiga.dtypes import Array, Shape
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.pool import Pool

_EXCESS = 1 / 4  # of a buffer over its array; that part is seldom touched, and so takes no RAM


class Results:
    """Idle memory and arrays in use together stay within `room`, which the owner has reserved.

    Two more arrays are the caller's own: the one that it holds, and the one that it waits for.
    """

    def __init__(self) -> None:
        self.room = self._largest = 0
        self._pool = Pool(_EXCESS)
        self.close = self._pool.close

    def array(self, shape: Shape, dtype: DTypeLike) -> Array:
        array = self._pool.lend(shape, dtype, self._recycle)
        self._largest = max(self._largest, array.nbytes)
        with lock:
            self._pool.shrink_to(self._idle_room())
        return array

    def _recycle(self, raw: Array) -> None:
        """It never removes a buffer: the garbage collector may call it in a search of the pool."""
        if self._pool.nbytes + raw.nbytes <= self._idle_room():
            self._pool.give(raw)

    def _idle_room(self) -> int:
        return self.room + int(2 * self._largest * (1 + _EXCESS)) - self._pool.lent
