"""Columns of UTF-8 texts, end to end with their offsets: string ids and categories."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.storage.budgets import KiB
from tiga.storage.files.handles import damaged
from tiga.storage.rows import RowSource, spans

BYTE = np.dtype(np.uint8)
WINDOW = 1 << 14
"""Rows that are read at once: one checksum block of int64."""

_TEXT_WINDOW = 256 * KiB


@dataclass(frozen=True)
class Texts:
    """A batch of texts in memory: their bytes end to end, and the length of each."""

    text: Array
    lengths: Array

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> Texts:
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        return cls(np.frombuffer(b"".join(texts), BYTE), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, mask: Array) -> Texts:
        return Texts(self.text[mask.repeat(self.lengths)], self.lengths[mask])

    def offsets(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

    def pieces(self) -> Iterator[Texts]:
        """The same texts in batches of a bounded count and size."""
        first = 0
        for begin, end in spans(len(self), WINDOW):
            offsets = first + Texts(self.text, self.lengths[begin:end]).offsets()
            first = int(offsets[-1])
            for low, high in runs(offsets[:-1] // _TEXT_WINDOW):
                text = self.text[offsets[low] : offsets[high]]
                yield Texts(text, self.lengths[begin + low : begin + high])

    def tolist(self) -> list[bytes]:
        if len(self) and self.text.all():  # a zero byte can part them, which is far faster
            return np.insert(self.text, self.offsets()[1:-1], 0).tobytes().split(b"\0")
        text = self.text.tobytes()
        return [text[low:high] for low, high in itertools.pairwise(self.offsets().tolist())]

    def decoded(self) -> list[str]:
        return [each.decode() for each in self.tolist()]

    def is_utf8(self) -> bool:
        if not self.text.size or self.text.max() < 0x80:
            return True
        try:
            str(self.text.data, "utf-8")
        except UnicodeDecodeError:
            return False
        first_bytes = self.text[self.offsets()[:-1][self.lengths > 0]]
        return not (first_bytes >> 6 == 2).any()  # no text starts in the middle of a character


class TextColumn:
    """Text `i` is `text[offsets[i]:offsets[i + 1]]`. `name` is for errors."""

    def __init__(self, offsets: RowSource, text: RowSource, name: Path | str) -> None:
        self.offsets, self.text, self._name = offsets, text, name

    def __len__(self) -> int:
        return self.offsets.size - 1

    def lengths(self, begin: int, end: int) -> Array:
        return np.diff(self._bounds(begin, end))

    def rows(self, begin: int, end: int) -> Texts:
        """Texts `begin` to `end`, however long they are."""
        return self._between(self._bounds(begin, end))

    def batches(self, begin: int = 0, end: int | None = None) -> Iterator[Texts]:
        """Texts `begin` to `end`, a few hundred KiB at a time."""
        for low, high in spans((len(self) if end is None else end) - begin, WINDOW):
            yield from self.select(np.arange(begin + low, begin + high))

    def select(self, rows: Array) -> Iterator[Texts]:
        """The texts of strictly ascending rows, a few hundred KiB at a time."""
        for begin, end in runs(rows // WINDOW):
            first, near = int(rows[begin]), rows[begin:end] - rows[begin]
            offsets = self._bounds(first, first + int(near[-1]) + 1)
            for low, high in runs(offsets[near] // _TEXT_WINDOW):
                texts = self._between(offsets[near[low] : near[high - 1] + 2])
                if len(texts) > high - low:
                    texts = texts[np.isin(np.arange(len(texts)), near[low:high] - near[low])]
                yield texts

    def take(self, rows: Array) -> Array:
        """An object array of `str`, in the shape of `rows`."""
        distinct, places = np.unique(rows.astype(np.int64), return_inverse=True)
        texts = itertools.chain.from_iterable(map(Texts.decoded, self.select(distinct)))
        return np.fromiter(texts, object, len(distinct))[places.reshape(-1)].reshape(rows.shape)

    def find(self, keys: Sequence[bytes], begin: int, end: int) -> Iterator[int | None]:
        """The row of each of the ascending `keys`, in ascending texts `begin` to `end`."""
        if keys and end - begin > 64:
            middle = (begin + end) // 2
            cut = bisect.bisect_left(keys, next(self.batches(middle, middle + 1)).tolist()[0])
            yield from self.find(keys[:cut], begin, middle)
            yield from self.find(keys[cut:], middle, end)
        elif keys:
            texts = (each for batch in self.batches(begin, end) for each in batch.tolist())
            yield from map({text: row for row, text in enumerate(texts, begin)}.get, keys)

    def _bounds(self, begin: int, end: int) -> Array:
        offsets = self.offsets.rows(begin, end + 1)
        if offsets[0] < 0 or offsets[-1] > self.text.size or (offsets[1:] < offsets[:-1]).any():
            raise damaged(self._name, f"its offsets are invalid after row {begin}")
        return offsets

    def _between(self, bounds: Array) -> Texts:
        texts = Texts(self.text.rows(int(bounds[0]), int(bounds[-1])), np.diff(bounds))
        if not texts.is_utf8():
            raise damaged(self._name, f"a text after byte {bounds[0]} is not UTF-8")
        return texts


def runs(labels: Array) -> Iterator[tuple[int, int]]:
    """The (begin, end) of each run of equal labels."""
    cuts = (np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist()
    return itertools.pairwise([0, *cuts, len(labels)] if len(labels) else [])
