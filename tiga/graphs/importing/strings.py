"""String ids in bulk, without a Python object for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.toolchain import routine

SOURCE = Path(__file__).with_suffix(".c")


@dataclass(frozen=True)
class Strings:
    """Byte strings. The i-th is `text[begin:end]`, where `begin, end = spans[i]`."""

    text: Array  # uint8
    spans: Array  # int32, of shape (n, 2)

    @classmethod
    def of(cls, items: Sequence[bytes]) -> Strings:
        lengths = np.fromiter(map(len, items), np.int32, len(items))
        return cls.packed(np.frombuffer(b"".join(items), np.uint8), lengths)

    @classmethod
    def packed(cls, text: Array, lengths: Array) -> Strings:
        """The strings that lie end to end in `text`."""
        ends = np.cumsum(lengths, dtype=np.int32)
        return cls(text, np.column_stack([ends - lengths.astype(np.int32), ends]))

    @classmethod
    def decimal(cls, integers: Array) -> Strings:
        padded = integers.astype("S20")
        starts = np.arange(len(padded), dtype=np.int32) * padded.itemsize
        ends = starts + np.strings.str_len(padded).astype(np.int32)
        return cls(padded.view(np.uint8), np.column_stack([starts, ends]))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: slice | Array) -> Strings:
        return Strings(self.text, self.spans[rows])

    def item(self, index: int) -> bytes:
        begin, end = self.spans[index]
        return self.text[begin:end].tobytes()

    def tolist(self) -> list[bytes]:
        text, ends = self.joined().tobytes(), np.cumsum(self.lengths).tolist()
        return [text[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]

    @property
    def lengths(self) -> Array:
        lengths: Array = self.spans[:, 1] - self.spans[:, 0]
        return lengths

    def joined(self) -> Array:
        text = np.empty(self.lengths.sum(), np.uint8)
        routine(SOURCE, "join")(self.text, self.spans, len(self), text)
        return text

    def pieces(self, nbytes: int, overhead: int) -> Iterator[Strings]:
        """Consecutive parts that cost about `nbytes`, at `overhead` bytes for each string."""
        step = max(nbytes // overhead, 1)
        for begin in range(0, len(self), step):
            part = self[begin : begin + step]
            cuts = np.flatnonzero(np.diff(np.cumsum(part.lengths + overhead) // nbytes)) + 1
            yield from (Strings(self.text, spans) for spans in np.split(part.spans, cuts))
