"""Arrays in scratch files, which are written once from start to end."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import Array, Shape
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import RowSource, spans

_LABEL = np.dtype([("length", np.int64), ("tag", np.int64), ("dtype", "S8")])
_LABELS_AT_ONCE = 64


class Tape:
    """Gives back the arrays as they were appended, each with its own length, dtype and tag.

    Labels are written in groups, each before its arrays, so an array costs one write and one read.
    """

    def __init__(self, file: ScratchFile, row_shape: Shape = ()) -> None:
        self._file, self._row_shape = file, row_shape
        self._labels = np.empty(_LABELS_AT_ONCE, _LABEL)  # of the last group, not yet written
        self._count = self._group = self._end = 0

    def append(self, rows: Array, tag: int = 0) -> None:
        if not (place := self._count % _LABELS_AT_ONCE):
            if self._count:
                self._file.write(self._group, self._labels.view(np.uint8))
            self._group, self._end = self._end, self._end + self._labels.nbytes
        code = "bfloat16" if rows.dtype.name == "bfloat16" else rows.dtype.str  # its `str` is V2
        self._labels[place] = len(rows), tag, code
        self._file.write(self._end, np.ascontiguousarray(rows))
        self._count, self._end = self._count + 1, self._end + rows.nbytes

    def __iter__(self) -> Iterator[Array]:
        return (rows for _, rows in self.tagged())

    def tagged(self) -> Iterator[tuple[int, Array]]:
        offset = 0
        for begin, end in spans(self._count, _LABELS_AT_ONCE):
            labels = self._labels.copy()
            if end < self._count:
                self._file.read(offset, labels.view(np.uint8))
            offset += labels.nbytes
            for length, tag, dtype in labels[: end - begin].tolist():
                rows = np.empty((length, *self._row_shape), dtype.decode())
                self._file.read(offset, rows)
                offset += rows.nbytes
                yield tag, rows

    def close(self) -> None:
        self._file.close()


class ScratchVector(RowSource):
    """One long vector, which can be read anywhere."""

    def __init__(self, file: ScratchFile, dtype: DTypeLike) -> None:
        self._file, self.dtype, self.shape = file, np.dtype(dtype), (0,)

    def __len__(self) -> int:
        return self.shape[0]

    def append(self, values: Array) -> None:
        self.write(len(self), values)

    def write(self, start: int, values: Array) -> None:
        self._file.write(start * self.dtype.itemsize, np.ascontiguousarray(values, self.dtype))
        self.shape = (self._file.size // self.dtype.itemsize,)

    def read(self, start: int, out: Array) -> None:
        self._file.read(start * self.dtype.itemsize, out)

    def close(self) -> None:
        self._file.close()
