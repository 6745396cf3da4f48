"""Writing the node ids of a store."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.storage.budgets import KiB
from tiga.storage.files.handles import FileRows, OpenFile
from tiga.storage.formats.gfg.dictionary import write_dictionary
from tiga.storage.formats.gfg.ids import BYTE, MAX_ID_BYTES, Strings
from tiga.storage.formats.gfg.manifest import (
    ID_DICTIONARY,
    ID_OFFSETS,
    ID_TEXT,
    INT64,
    INTEGER_IDS,
    Seal,
)
from tiga.storage.formats.gfg.members import MemberWriter, seal_existing
from tiga.storage.rows import RowSource, spans

_STEP = 1 << 14
_TEXT_STEP = 256 * KiB


def require_integers(values: Array, what: str) -> None:
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise TypeError(f"{what} are a vector of integers, not {values.dtype} {values.shape}")


class IntegerIdWriter:
    kind = "integer"

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._ids = MemberWriter(folder / INTEGER_IDS, INT64, files)
        self._last = -(2**63) - 1

    @property
    def count(self) -> int:
        return self._ids.count

    def add(self, ids: Array) -> None:
        require_integers(ids, "ids")
        for begin, end in spans(len(ids), _STEP):
            part = ids[begin:end]
            if int(part[0]) <= self._last or (part[1:] <= part[:-1]).any():
                raise ValueError("integer ids must be given in ascending order, each once")
            self._last = int(part[-1])
            if self._last >= 2**63:
                raise ValueError(f"id {self._last} does not fit in int64; store it as a string")
        self._ids.append(ids)

    def finish(self) -> dict[str, Seal]:
        return {INTEGER_IDS: self._ids.finish()}


class StringIdWriter:
    kind = "string"

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder, self._files = folder, files
        self._text = MemberWriter(folder / ID_TEXT, BYTE, files)
        self._offsets = MemberWriter(folder / ID_OFFSETS, INT64, files)
        self._offsets.append(np.zeros(1, INT64))
        self._last = b""

    @property
    def count(self) -> int:
        return self._offsets.count - 1

    def add(self, ids: Sequence[bytes]) -> None:
        for begin, end in spans(len(ids), _STEP):
            part = ids[begin:end]
            lengths = np.fromiter(map(len, part), INT64, len(part))
            for length in (lengths.min(), lengths.max()):
                if not 1 <= length <= MAX_ID_BYTES:
                    raise ValueError(f"an id has from 1 to {MAX_ID_BYTES} bytes, not {length}")
            if not all(map(operator.lt, [self._last, *part], part)):
                raise ValueError("string ids must be given in ascending order, each once")
            self._last = part[-1]
            self._offsets.append(np.cumsum(lengths) + self._text.count)
            for low, high in spans(len(part), _TEXT_STEP // int(lengths.max())):
                _require_utf8(part[low:high])
                self._text.append(np.frombuffer(b"".join(part[low:high]), BYTE))

    def finish(self) -> dict[str, Seal]:
        # Built from what was written, so that its bytes do not depend on how the calls were cut.
        strings = Strings(_read_back(self._offsets), _read_back(self._text), self._folder)
        write_dictionary(self._folder / ID_DICTIONARY, strings.batches())
        return {
            ID_OFFSETS: self._offsets.finish(),
            ID_TEXT: self._text.finish(),
            ID_DICTIONARY: seal_existing(self._folder / ID_DICTIONARY, self._files),
        }


def _require_utf8(ids: Sequence[bytes]) -> None:
    try:
        b"\n".join(ids).decode()
    except UnicodeDecodeError as error:
        nearby = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(f"ids must be UTF-8, and the one near {nearby!r} is not") from None


def _read_back(member: MemberWriter) -> RowSource:
    return FileRows(OpenFile(member.path), (member.count,), member.dtype, (_read_back, (member,)))
