"""Writing the node ids and the categories of a store."""

from __future__ import annotations

import operator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.storage.formats.gfg.dictionary import write_dictionary
from tiga.storage.formats.gfg.ids import MAX_ID_BYTES
from tiga.storage.formats.gfg.manifest import (
    ID_DICTIONARY,
    ID_OFFSETS,
    ID_TEXT,
    INT64,
    INTEGER_IDS,
    Seal,
)
from tiga.storage.formats.gfg.members import MemberWriter, seal_existing
from tiga.storage.formats.gfg.texts import BYTE, WINDOW, TextColumn, Texts
from tiga.storage.rows import spans


def require_integers(values: Array, what: str) -> None:
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise TypeError(f"{what} are a vector of integers, not {values.dtype} {values.shape}")


class IntegerIdWriter:
    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._ids = MemberWriter(folder / INTEGER_IDS, INT64, files)
        self._least, self._last = 0, -(2**63) - 1

    @property
    def kind(self) -> str:
        return "unsigned" if self._last >= 2**63 else "integer"

    @property
    def count(self) -> int:
        return self._ids.count

    def add(self, ids: Array) -> None:
        require_integers(ids, "ids")
        for begin, end in spans(len(ids), WINDOW):
            part = ids[begin:end]
            if int(part[0]) <= self._last or (part[1:] <= part[:-1]).any():
                raise ValueError("integer ids must be given in ascending order, each once")
            self._least, self._last = min(self._least, int(part[0])), int(part[-1])
            if self._least < 0 and self._last >= 2**63:
                raise ValueError(
                    f"neither int64 nor uint64 holds both the ids {self._least} and {self._last}; "
                    "store them as strings"
                )
            self._ids.append(part.astype(INT64, copy=False))  # a uint64 keeps its bits

    def finish(self) -> dict[str, Seal]:
        return {INTEGER_IDS: self._ids.finish()}


class TextWriter:
    """The two members of a `TextColumn`."""

    def __init__(self, offsets: Path, text: Path, files: ExitStack) -> None:
        self.offsets = MemberWriter(offsets, INT64, files)
        self.text = MemberWriter(text, BYTE, files)
        self.offsets.append(np.zeros(1, INT64))

    @property
    def count(self) -> int:
        return self.offsets.count - 1

    def add(self, texts: Texts) -> None:
        for piece in texts.pieces():
            self._check(piece)
            self.offsets.append(np.cumsum(piece.lengths, dtype=INT64) + self.text.count)
            self.text.append(piece.text)

    def finish(self) -> dict[str, Seal]:
        return {each.path.name: each.finish() for each in (self.offsets, self.text)}

    def _check(self, texts: Texts) -> None:
        if not texts.is_utf8():
            bad = next(each for each in texts.tolist() if not Texts.of([each]).is_utf8())
            raise ValueError(f"ids and categories must be UTF-8, and {bad!r:.80} is not")


class StringIdWriter(TextWriter):
    kind = "string"

    def __init__(self, folder: Path, files: ExitStack) -> None:
        super().__init__(folder / ID_OFFSETS, folder / ID_TEXT, files)
        self._folder, self._files = folder, files
        self._last = b""

    def finish(self) -> dict[str, Seal]:
        # Built from what was written, so that its bytes do not depend on how the calls were cut.
        texts = TextColumn(self.offsets.read_back(), self.text.read_back(), self.text.path)
        write_dictionary(self._folder / ID_DICTIONARY, map(Texts.tolist, texts.batches()))
        dictionary = seal_existing(self._folder / ID_DICTIONARY, self._files)
        return super().finish() | {ID_DICTIONARY: dictionary}

    def _check(self, texts: Texts) -> None:
        for length in (texts.lengths.min(), texts.lengths.max()):
            if not 1 <= length <= MAX_ID_BYTES:
                raise ValueError(f"an id has from 1 to {MAX_ID_BYTES} bytes, not {length}")
        ids = texts.tolist()
        if not all(map(operator.lt, [self._last, *ids], ids)):
            raise ValueError("string ids must be given in ascending order, each once")
        self._last = ids[-1]
        super()._check(texts)
