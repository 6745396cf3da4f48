"""The fast path of the text reader: blocks of ordinary lines, parsed in C."""

from __future__ import annotations

from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import Ids
from tiga.graphs.importing.dialect import Dialect
from tiga.graphs.importing.strings import Strings
from tiga.kernels.toolchain import routine
from tiga.storage.formats.gfg.ids import MAX_ID_BYTES

_SOURCE = Path(__file__).with_suffix(".c")


class _Kind(IntEnum):
    IGNORED = 0
    INTEGER = 1
    STRING = 2
    REAL = 3


class Scanned(NamedTuple):
    ids: tuple[Ids, ...]
    numbers: tuple[Array, ...]
    lines: int


class Scanner:
    """One for each thread. What `scan` returns is valid until the next call."""

    def __init__(self, dialect: Dialect, block_bytes: int) -> None:
        self._dialect = dialect
        # A field takes two bytes or more, and a block has one line that began before it.
        capacity = block_bytes // (2 * dialect.width) + 2
        self._cells = np.empty((len(dialect.ids + dialect.numbers), capacity), np.int64)

    def scan(self, block: bytes) -> Scanned | None:
        """None if the block needs the general reader."""
        if len({*self._dialect.ids, *self._dialect.numbers}) < len(self._cells):
            return None  # a column is wanted twice
        if found := self._scan(block, _Kind.INTEGER):
            return found
        if (header := self._dialect.header) is not None and header in block:
            return None
        try:
            block.decode()
        except UnicodeDecodeError:
            return None
        return self._scan(block, _Kind.STRING)

    def _scan(self, block: bytes, id_kind: _Kind) -> Scanned | None:
        dialect, text = self._dialect, np.frombuffer(block, np.uint8)
        number_kind = _Kind.INTEGER if dialect.integral else _Kind.REAL
        columns = np.full((dialect.width, 2), [_Kind.IGNORED, 0], np.int64)
        for output, column in enumerate(dialect.ids + dialect.numbers):
            columns[column] = id_kind if output < len(dialect.ids) else number_kind, output
        lines = np.zeros(1, np.int64)
        rows = routine(_SOURCE, "scan")(
            *(text, len(text), ord(dialect.delimiter), ord(dialect.decimal), MAX_ID_BYTES),
            *(columns, dialect.width, self._cells, self._cells.shape[1], lines),
        )
        if rows < 0:
            return None
        ids, numbers = np.split(self._cells[:, :rows], [len(dialect.ids)])
        return Scanned(
            tuple(
                Strings(text, each.view(np.int32).reshape(-1, 2))
                if id_kind == _Kind.STRING
                else each
                for each in ids
            ),
            tuple(each if dialect.integral else each.view(np.float64) for each in numbers),
            int(lines[0]),
        )
