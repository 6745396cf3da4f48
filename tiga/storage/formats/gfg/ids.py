"""Node ids: the user's name for each row. Row numbers follow the ids' ascending order."""

from __future__ import annotations

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tiga.dtypes import Array
from tiga.storage.budgets import KiB
from tiga.storage.files.handles import damaged
from tiga.storage.formats.gfg.dictionary import KEY_BYTES, Dictionary
from tiga.storage.formats.gfg.manifest import ID_DICTIONARY, ID_OFFSETS, ID_TEXT, INT64, INTEGER_IDS
from tiga.storage.formats.gfg.members import Members
from tiga.storage.rows import RowSource, spans

MAX_ID_BYTES = 64 * KiB
BYTE = np.dtype(np.uint8)

_WINDOW = 1 << 14  # rows read at once: one checksum block of int64
_TEXT_WINDOW = 512 * KiB
_BATCH = 1 << 16  # queries sorted at once
_INT64_RANGE = range(-(2**63), 2**63)


class NodeIds(ABC):
    """Both ways between rows and ids. Results have the shape of the argument."""

    kind: Literal["integer", "string"]

    def __init__(self, members: Members) -> None:
        self._path, self._count = members.path, members.manifest.num_dst

    def ids_of(self, rows: ArrayLike) -> Array:
        """An int64 array, or an object array of `str`."""
        rows = np.asarray(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise IndexError(f"rows are integers from 0 to {self._count - 1}, not {rows.dtype}")
        for row in (rows.min(), rows.max()) if rows.size else ():
            if not 0 <= row < self._count:
                raise IndexError(f"row {row} is outside the graph's {self._count} rows")
        ids = np.empty(rows.size, np.int64 if self.kind == "integer" else object)
        for begin, end in spans(rows.size, _BATCH):
            distinct, places = np.unique(rows.flat[begin:end].astype(np.int64), return_inverse=True)
            groups = np.split(distinct, np.flatnonzero(np.diff(distinct // _WINDOW)) + 1)
            ids[begin:end] = np.concatenate([self._ids_of_nearby(each) for each in groups])[places]
        return ids.reshape(rows.shape)

    def rows_of(self, ids: ArrayLike) -> Array:
        # Left to itself, NumPy would turn a list with a large integer into floats.
        ids = ids if isinstance(ids, np.ndarray) else np.asarray(ids, object)
        rows = np.empty(ids.size, np.int64)
        for begin, end in spans(ids.size, _BATCH):
            rows[begin:end] = self._rows_of_batch(ids.flat[begin:end])
        return rows.reshape(ids.shape)

    @abstractmethod
    def verify(self) -> None:
        """Check that the ids ascend, and that each leads back to its row."""

    @abstractmethod
    def _ids_of_nearby(self, rows: Array) -> Array:
        """`rows` ascend and lie in one window."""

    @abstractmethod
    def _rows_of_batch(self, ids: Array) -> Array: ...

    def _unknown(self, value: object) -> KeyError:
        return KeyError(f"{self._path} has no node {value!r:.200}; its ids are {self.kind}s")


class IntegerIds(NodeIds):
    kind = "integer"

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self._ids = members.rows(INTEGER_IDS, (self._count,), INT64)

    def verify(self) -> None:
        for begin, end in spans(self._count, _BATCH):
            ids = self._ids.rows(max(begin - 1, 0), end)
            if (ids[1:] <= ids[:-1]).any():
                raise damaged(self._path / INTEGER_IDS, f"ids do not ascend after row {begin}")

    def _ids_of_nearby(self, rows: Array) -> Array:
        ids: Array = self._ids.rows(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]
        return ids

    def _rows_of_batch(self, ids: Array) -> Array:
        if ids.dtype.kind != "i":
            for each in ids.tolist():
                if not isinstance(each, Integral) or int(each) not in _INT64_RANGE:
                    raise self._unknown(each)
        wanted, places = np.unique(ids.astype(np.int64), return_inverse=True)
        rows = np.empty(len(wanted), np.int64)
        self._search(wanted, rows, 0, -(-self._count // _WINDOW))
        return rows[places]

    def _search(self, wanted: Array, rows: Array, first: int, last: int) -> None:
        """A binary search of windows `first` to `last`, for all of the sorted `wanted` at once."""
        if not len(wanted):
            return
        if last - first > 1:
            middle = (first + last) // 2
            pivot = self._ids.rows(middle * _WINDOW, middle * _WINDOW + 1)[0]
            cut = np.searchsorted(wanted, pivot)
            self._search(wanted[:cut], rows[:cut], first, middle)
            self._search(wanted[cut:], rows[cut:], middle, last)
            return
        ids = self._ids.rows(first * _WINDOW, min(last * _WINDOW, self._count))
        places = np.searchsorted(ids, wanted)
        if (missing := places == np.searchsorted(ids, wanted, "right")).any():
            raise self._unknown(int(wanted[missing][0]))
        rows[:] = first * _WINDOW + places


class Strings:
    """Byte strings laid end to end in `text`, the i-th from `offsets[i]` to `offsets[i + 1]`."""

    def __init__(self, offsets: RowSource, text: RowSource, path: Path) -> None:
        self._offsets, self._text, self._path = offsets, text, path

    def __len__(self) -> int:
        return self._offsets.size - 1

    def __getitem__(self, row: int) -> bytes:
        return next(self.nearby(np.array([row])))[0]

    def batches(self) -> Iterator[list[bytes]]:
        for begin, end in spans(len(self), _WINDOW):
            yield from self.nearby(np.arange(begin, end))

    def nearby(self, rows: Array) -> Iterator[list[bytes]]:
        """The strings of ascending rows from one window, a bounded amount of text at a time."""
        offsets = self._offsets.rows(int(rows[0]), int(rows[-1]) + 2)
        lengths = np.diff(offsets)
        inside = offsets.min() >= 0 and offsets.max() <= self._text.size
        if not inside or lengths.min() < 1 or lengths.max() > MAX_ID_BYTES:
            raise damaged(self._path / ID_OFFSETS, f"offsets are invalid after row {rows[0]}")
        starts, ends = offsets[rows - rows[0]], offsets[rows - rows[0] + 1]
        cuts = np.flatnonzero(np.diff(starts // _TEXT_WINDOW)) + 1
        for lows, highs in zip(np.split(starts, cuts), np.split(ends, cuts), strict=True):
            base = int(lows[0])
            text = self._text.rows(base, int(highs[-1])).tobytes()
            bounds = zip((lows - base).tolist(), (highs - base).tolist(), strict=True)
            yield [text[low:high] for low, high in bounds]


class StringIds(NodeIds):
    kind = "string"

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        offsets = members.rows(ID_OFFSETS, (self._count + 1,), INT64)
        text = members.rows(ID_TEXT, (members.files[ID_TEXT].size,), BYTE)
        self._strings = Strings(offsets, text, self._path)
        self._dictionary = Dictionary(members)

    def verify(self) -> None:
        row, previous, first_with_key = 0, b"", 0
        for ids in self._strings.batches():
            self._decode(ids)
            for each, found in zip(ids, self._dictionary.first_rows(ids), strict=True):
                if each <= previous:
                    raise damaged(self._path / ID_TEXT, f"ids do not ascend at row {row}")
                if each[:KEY_BYTES] != previous[:KEY_BYTES]:
                    first_with_key = row
                if found != first_with_key:
                    raise damaged(self._path / ID_DICTIONARY, f"it is wrong about row {row}")
                row, previous = row + 1, each

    def _ids_of_nearby(self, rows: Array) -> Array:
        ids = itertools.chain.from_iterable(map(self._decode, self._strings.nearby(rows)))
        return np.fromiter(ids, object, len(rows))

    def _rows_of_batch(self, ids: Array) -> Array:
        for each in ids:
            if not isinstance(each, str):
                raise self._unknown(each)
        keys = [each.encode(errors="surrogatepass") for each in ids.tolist()]
        distinct = sorted(set(keys))
        firsts = self._dictionary.first_rows(distinct)
        rows = {key: self._row(key, first) for key, first in zip(distinct, firsts, strict=True)}
        return np.array([rows[key] for key in keys], np.int64)

    def _row(self, key: bytes, first: int | None) -> int:
        if first is not None:
            if len(key) < KEY_BYTES or self._strings[first] == key:
                return first
            reach = 2  # few ids share so long a prefix, so look close by first
            while first + reach < self._count and self._strings[first + reach] < key:
                reach *= 2
            row = bisect.bisect_left(self._strings, key, first, min(first + reach, self._count))
            if row < self._count and self._strings[row] == key:
                return row
        raise self._unknown(key.decode(errors="surrogatepass"))

    def _decode(self, ids: list[bytes]) -> list[str]:
        try:
            return [each.decode() for each in ids]
        except UnicodeDecodeError as error:
            raise damaged(self._path / ID_TEXT, f"{error.object!r:.60} is not UTF-8") from None
