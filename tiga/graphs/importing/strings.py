"""Strings in bulk, without a Python object for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from tiga.dtypes import Array, Shape
from tiga.kernels.toolchain import routine

MOST_WORDS = 255  # that `find` takes
_SOURCE = Path(__file__).with_suffix(".c")
_LONGEST_INTEGER = 20


@dataclass(frozen=True)
class Strings:
    """Byte strings. The i-th is `text[begin:end]`, where `begin, end = spans[i]`.

    A missing string is empty and begins at -1. A field may have several strings in each row;
    `flat` lines them up for the methods that work on each string.
    """

    text: Array  # uint8
    spans: Array  # int32, of shape (*shape, 2)

    @staticmethod
    def of(items: Sequence[bytes]) -> Strings:
        lengths = np.fromiter(map(len, items), np.int32, len(items))
        return Strings.packed(np.frombuffer(b"".join(items), np.uint8), lengths)

    @staticmethod
    def packed(text: Array, lengths: Array) -> Strings:
        """The strings that lie end to end in `text`."""
        spans = np.empty((len(lengths), 2), np.int32)
        routine(_SOURCE, "spans_of")(np.ascontiguousarray(lengths, np.int32), len(spans), spans)
        return Strings(text, spans)

    @staticmethod
    def decimal(integers: Array) -> Strings:
        """Those of an int64 or uint64 vector."""
        count = len(integers)
        text, spans = np.empty(count * _LONGEST_INTEGER, np.uint8), np.empty((count, 2), np.int32)
        routine(_SOURCE, "spell")(integers, count, integers.dtype.kind == "i", text, spans)
        return Strings(text, spans)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: slice | Array) -> Self:
        if isinstance(rows, slice):
            return replace(self, spans=np.ascontiguousarray(self.spans[rows]))
        places = np.flatnonzero(rows) if rows.dtype == bool else rows
        return replace(self, spans=self.spans.take(places, axis=0))

    @property
    def shape(self) -> Shape:
        return self.spans.shape[:-1]

    def reshape(self, *shape: int) -> Self:
        return replace(self, spans=self.spans.reshape(*shape, 2))

    @property
    def flat(self) -> Self:
        return self.reshape(self.spans.size // 2)

    def item(self, index: int) -> bytes:
        begin, end = self.spans[index]
        return self.text[begin:end].tobytes()

    def tolist(self) -> list[bytes]:
        text, ends = self.joined().tobytes(), np.cumsum(self.lengths).tolist()
        return [text[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]

    @cached_property
    def lengths(self) -> Array:
        lengths: Array = self.spans[..., 1] - self.spans[..., 0]
        return lengths

    @property
    def missing(self) -> Array:
        missing: Array = self.spans[..., 0] < 0
        return missing

    def without(self, missing: Array) -> Self:
        """The same, with those strings missing."""
        if not missing.any():
            return self
        return replace(self, spans=np.where(missing[..., None], np.int32(-1), self.spans))

    def joined(self, prefix: bytes = b"", out: Array | None = None) -> Array:
        """The bytes of all strings, each after `prefix`. `out` has just their size."""
        if out is None:
            out = np.empty(int(self.lengths.sum()) + len(self) * len(prefix), np.uint8)
        routine(_SOURCE, "join")(
            *(self.text, len(self.text), self.spans, len(self)),
            *(np.frombuffer(prefix, np.uint8), len(prefix), out, len(out)),
        )
        return out

    def prefixed(self, prefix: bytes) -> Strings:
        return Strings.packed(self.joined(prefix), self.lengths + len(prefix)) if prefix else self

    def find(self, words: tuple[bytes, ...]) -> Array:
        """For each string, which of `words` it is, counting from one; or else zero."""
        found, known = np.empty(len(self), np.uint8), _words(words)
        routine(_SOURCE, "find")(
            self.text, self.spans, len(self), known.text, known.spans, len(known), found
        )
        return found

    def pieces(self, nbytes: int, overhead: int) -> Iterator[Strings]:
        """Consecutive parts that cost about `nbytes`, at `overhead` bytes for each string."""
        step = max(nbytes // overhead, 1)
        for begin in range(0, len(self), step):
            part = self[begin : begin + step]
            cuts = np.flatnonzero(np.diff(np.cumsum(part.lengths + overhead) // nbytes)) + 1
            yield from (Strings(self.text, spans) for spans in np.split(part.spans, cuts))


_words = lru_cache(maxsize=16)(Strings.of)
