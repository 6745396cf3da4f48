"""Node ids: the user's name for each row. Row numbers follow the ids' ascending order."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tiga.dtypes import Array, NumpyDType
from tiga.storage.budgets import KiB
from tiga.storage.files.handles import damaged
from tiga.storage.formats.gfg.dictionary import KEY_BYTES, Dictionary
from tiga.storage.formats.gfg.manifest import ID_DICTIONARY, ID_TEXT, INTEGER_IDS
from tiga.storage.formats.gfg.texts import WINDOW, TextColumn, Texts, runs
from tiga.storage.rows import RowSource, spans

MAX_ID_BYTES = 64 * KiB

IdBatch = Array | Texts

_BATCH = 1 << 16  # queries sorted at once
_BATCH_BYTES = 2048 * KiB


class NodeIds(ABC):
    """Both ways between rows and ids. Results have the shape of the argument."""

    kind: Literal["integer", "string"]

    def __init__(self, count: int, dtype: NumpyDType, owner: Path | str) -> None:
        self.count, self.dtype, self._owner = count, dtype, owner

    def ids_of(self, rows: ArrayLike) -> Array:
        """An array of `dtype`: int64, uint64, or objects that are `str`."""
        rows = np.asarray(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise IndexError(f"rows are integers from 0 to {self.count - 1}, not {rows.dtype}")
        for row in (rows.min(), rows.max()) if rows.size else ():
            if not 0 <= row < self.count:
                raise IndexError(f"row {row} is outside the graph's {self.count} rows")
        ids = np.empty(rows.size, self.dtype)
        for begin, end in spans(rows.size, _BATCH):
            ids[begin:end] = self._ids_of_batch(rows.flat[begin:end].astype(np.int64))
        return ids.reshape(rows.shape)

    def rows_of(self, ids: ArrayLike) -> Array:
        # Left to itself, NumPy would turn a list with a large integer into floats.
        ids = ids if isinstance(ids, np.ndarray) else np.asarray(ids, object)
        rows = np.empty(ids.size, np.int64)
        for begin, end in spans(ids.size, _BATCH):
            rows[begin:end] = self._rows_of_batch(ids.flat[begin:end])
        return rows.reshape(ids.shape)

    @abstractmethod
    def batches(self) -> Iterator[IdBatch]:
        """All ids in row order, a few hundred KiB at a time."""

    @abstractmethod
    def verify(self) -> None:
        """Check that the ids ascend, and that each leads back to its row."""

    @abstractmethod
    def _ids_of_batch(self, rows: Array) -> Array: ...

    @abstractmethod
    def _rows_of_batch(self, ids: Array) -> Array: ...

    def _unknown(self, value: object) -> KeyError:
        return KeyError(f"{self._owner} has no node {value!r:.200}; its ids are {self.kind}s")


class IntegerIds(NodeIds):
    kind = "integer"

    def __init__(self, values: RowSource, owner: Path | str) -> None:
        super().__init__(values.size, values.dtype, owner)
        self.values = values

    def batches(self) -> Iterator[Array]:
        return (self.values.rows(*span) for span in spans(self.count, WINDOW))

    def verify(self) -> None:
        for begin, end in spans(self.count, _BATCH):
            ids = self.values.rows(max(begin - 1, 0), end)
            if (ids[1:] <= ids[:-1]).any():
                fault = f"ids do not ascend after row {begin}"
                raise damaged(Path(self._owner, INTEGER_IDS), fault)

    def _ids_of_batch(self, rows: Array) -> Array:
        distinct, places = np.unique(rows, return_inverse=True)
        groups = (distinct[begin:end] for begin, end in runs(distinct // WINDOW))
        found = [self.values.rows(int(g[0]), int(g[-1]) + 1)[g - g[0]] for g in groups]
        ids: Array = np.concatenate(found)[places]
        return ids

    def _rows_of_batch(self, ids: Array) -> Array:
        if ids.dtype.kind != self.dtype.kind:
            limits = np.iinfo(self.dtype)
            for each in ids.tolist():
                if not isinstance(each, Integral) or not limits.min <= int(each) <= limits.max:
                    raise self._unknown(each)
        wanted, places = np.unique(ids.astype(self.dtype), return_inverse=True)
        rows = np.empty(len(wanted), np.int64)
        self._search(wanted, rows, 0, -(-self.count // WINDOW))
        return rows[places]

    def _search(self, wanted: Array, rows: Array, first: int, last: int) -> None:
        """A binary search of windows `first` to `last`, for all of the sorted `wanted` at once."""
        if not len(wanted):
            return
        if last - first > 1:
            middle = (first + last) // 2
            pivot = self.values.rows(middle * WINDOW, middle * WINDOW + 1)[0]
            cut = np.searchsorted(wanted, pivot)
            self._search(wanted[:cut], rows[:cut], first, middle)
            self._search(wanted[cut:], rows[cut:], middle, last)
            return
        ids = self.values.rows(first * WINDOW, min(last * WINDOW, self.count))
        places = np.searchsorted(ids, wanted)
        if (missing := places == np.searchsorted(ids, wanted, "right")).any():
            raise self._unknown(int(wanted[missing][0]))
        rows[:] = first * WINDOW + places


class StringIds(NodeIds):
    """Without a `dictionary`, a row is found by a binary search of the texts."""

    kind = "string"

    def __init__(
        self, texts: TextColumn, owner: Path | str, dictionary: Dictionary | None = None
    ) -> None:
        super().__init__(len(texts), np.dtype(object), owner)
        self.texts, self._dictionary = texts, dictionary

    def batches(self) -> Iterator[Texts]:
        return self.texts.batches()

    def verify(self) -> None:
        row, previous, first_with_key = 0, b"", 0
        for ids in map(Texts.tolist, self.batches()):
            firsts = self._dictionary.first_rows(ids) if self._dictionary else []
            for each, found in itertools.zip_longest(ids, firsts):
                if each <= previous:
                    raise damaged(Path(self._owner, ID_TEXT), f"ids do not ascend at row {row}")
                if each[:KEY_BYTES] != previous[:KEY_BYTES]:
                    first_with_key = row
                if self._dictionary and found != first_with_key:
                    raise damaged(Path(self._owner, ID_DICTIONARY), f"it is wrong about row {row}")
                row, previous = row + 1, each

    def _ids_of_batch(self, rows: Array) -> Array:
        return self.texts.take(rows)

    def _rows_of_batch(self, ids: Array) -> Array:
        for each in ids:
            if not isinstance(each, str):
                raise self._unknown(each)
        sizes = np.cumsum(np.fromiter(map(len, ids), np.int64, len(ids)))
        return np.concatenate([self._rows(ids[a:b]) for a, b in runs(sizes // _BATCH_BYTES)])

    def _rows(self, ids: Array) -> Array:
        keys = [each.encode(errors="surrogatepass") for each in ids.tolist()]
        distinct = sorted(set(keys))
        rows: dict[bytes, int | None] = {}
        if self._dictionary:
            short = [key for key in distinct if len(key) < KEY_BYTES]
            rows.update(zip(short, self._dictionary.first_rows(short), strict=True))
        others = [key for key in distinct if key not in rows]
        rows.update(zip(others, self.texts.find(others, 0, self.count), strict=True))
        for key, row in rows.items():
            if row is None:
                raise self._unknown(key.decode(errors="surrogatepass"))
        return np.array([rows[key] for key in keys], np.int64)
