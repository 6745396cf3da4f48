"""A scratch file of arrays that are read back in the order written."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tiga.dtypes import Array, Shape
from tiga.storage.memory.scratch import ScratchFile

_LABEL = np.dtype([("length", np.int64), ("dtype", "S8")])


class Tape:
    def __init__(self, file: ScratchFile, row_shape: Shape = ()) -> None:
        self._file, self._row_shape = file, row_shape

    def append(self, rows: Array) -> None:
        self._file.append(np.array([(len(rows), rows.dtype.str)], _LABEL))
        self._file.append(np.ascontiguousarray(rows))

    def __iter__(self) -> Iterator[Array]:
        offset, label = 0, np.empty(1, _LABEL)
        while offset < self._file.size:
            self._file.read(offset, label)
            length, dtype = label[0]
            rows = np.empty((length, *self._row_shape), dtype.decode())
            self._file.read(offset + label.nbytes, rows)
            offset += label.nbytes + rows.nbytes
            yield rows

    def close(self) -> None:
        self._file.close()
