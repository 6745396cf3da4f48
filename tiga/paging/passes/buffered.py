"""Short reads in order, from a source for which even the shortest costs a whole block."""

from __future__ import annotations

import threading

from tiga.dtypes import Array
from tiga.storage.rows import RowSource


class Buffered(RowSource):
    """A vector that is read in aligned pieces as long as `buffer`, which keeps the latest."""

    def __init__(self, source: RowSource, buffer: Array) -> None:
        self.shape, self.dtype, self.read_scratch = source.shape, source.dtype, source.read_scratch
        self._source, self._buffer, self._lock = source, buffer, threading.Lock()
        self._piece: int | None = None

    def read(self, start: int, out: Array) -> None:
        length = len(self._buffer)
        with self._lock:
            while len(out):
                piece, skip = divmod(start, length)
                if piece != self._piece:
                    self._piece = None  # in case the read fails
                    self._source.rows(
                        start - skip, min(start - skip + length, self.size), self._buffer
                    )
                    self._piece = piece
                count = min(len(out), length - skip)
                out[:count] = self._buffer[skip : skip + count]
                start, out = start + count, out[count:]
