"""Arrays in scratch files, which are written once from start to end."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import Array, Shape
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import RowSource

_LABEL = np.dtype([("length", np.int64), ("tag", np.int64), ("dtype", "S8")])


class Tape:
    """Gives back the arrays as they were appended, each with its own length, dtype and tag."""

    def __init__(self, file: ScratchFile, row_shape: Shape = ()) -> None:
        self._file, self._row_shape = file, row_shape

    def append(self, rows: Array, tag: int = 0) -> None:
        self._file.append(np.array([(len(rows), tag, rows.dtype.str)], _LABEL))
        self._file.append(np.ascontiguousarray(rows).reshape(-1).view(np.uint8))

    def __iter__(self) -> Iterator[Array]:
        return (rows for _, rows in self.tagged())

    def tagged(self) -> Iterator[tuple[int, Array]]:
        offset, label = 0, np.empty(1, _LABEL)
        while offset < self._file.size:
            self._file.read(offset, label)
            length, tag, dtype = label[0]
            rows = np.empty((length, *self._row_shape), dtype.decode())
            self._file.read(offset + label.nbytes, rows.reshape(-1).view(np.uint8))
            offset += label.nbytes + rows.nbytes
            yield int(tag), rows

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
