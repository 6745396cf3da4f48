"""The fast path of the text reader: runs of ordinary lines, parsed in C."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import Ids
from tiga.graphs.importing.text.cells import SCANNER, Cells
from tiga.graphs.importing.text.dialect import Dialect, Selection
from tiga.kernels.toolchain import routine
from tiga.storage.formats.gfg.ids import MAX_ID_BYTES


class _Kind(IntEnum):
    IGNORED = 0
    INTEGER = 1
    ID = 2
    CELL = 3
    REAL = 4
    REAL_OR_EMPTY = 5


class Scanned(NamedTuple):
    """Consecutive lines of a block."""

    ids: tuple[Ids, ...]
    numbers: tuple[Array, ...]
    cells: Cells  # of shape (columns, rows)
    lines: int
    skipped: int  # how many of them are no part of a row
    end: int  # the position after them


class Scanner:
    """One for each thread. What `scan` returns is valid until the next call."""

    def __init__(self, dialect: Dialect, selection: Selection, block_bytes: int) -> None:
        self._dialect, self._selection = dialect, selection
        wanted = selection.ids + selection.numbers + selection.cells
        # A field usually takes two bytes or more, and a block has one line that began before it.
        self._outputs = np.empty((len(wanted), block_bytes // (2 * dialect.width) + 2), np.int64)
        self._is_able = dialect.keys is None and len(set(wanted)) == len(wanted)
        self._columns = {kind: self._kinds(kind) for kind in (_Kind.INTEGER, _Kind.ID)}
        self._header = np.frombuffer(dialect.header or b"", np.uint8)
        self._syntax = np.array(
            [
                *(ord(dialect.delimiter), ord(dialect.spelling.decimal), *dialect.comments),
                *(dialect.marked, dialect.width, MAX_ID_BYTES, len(self._header)),
            ],
            np.int64,
        )
        self._checked, self._is_utf8 = b"", True

    def scan(self, block: bytes, position: int = 0) -> Scanned | None:
        """The lines from `position` up to one that needs the general reader; None for no lines."""
        if not self._is_able or (self._selection.cells and not self._has_only_utf8(block)):
            return None
        found = self._scan(block, position, _Kind.INTEGER)
        if found.end < len(block) and not found.lines and self._has_only_utf8(block):
            found = self._scan(block, position, _Kind.ID)
        elif found.end < len(block) and self._selection.ids and self._has_only_utf8(block):
            # As text these lines may go on further, which keeps a block of mixed ids in one piece.
            end, found = found.end, self._scan(block, position, _Kind.ID)
            if found.end <= end:
                found = self._scan(block, position, _Kind.INTEGER)
        return found if found.lines else None

    def _has_only_utf8(self, block: bytes) -> bool:
        if block is not self._checked:
            self._checked, self._is_utf8 = block, True
            try:
                block.isascii() or block.decode()
            except UnicodeDecodeError:
                self._is_utf8 = False
        return self._is_utf8

    def _kinds(self, id_kind: _Kind) -> Array:
        """For each column, its kind and its output."""
        selection = self._selection
        real = _Kind.REAL_OR_EMPTY if selection.nan else _Kind.REAL
        wanted = [
            *((at, id_kind) for at in selection.ids),
            *((at, _Kind.INTEGER if selection.integral else real) for at in selection.numbers),
            *((at, _Kind.CELL) for at in selection.cells),
        ]
        columns = np.zeros((self._dialect.width, 2), np.int64)
        for output, (at, kind) in enumerate(wanted):
            columns[at] = kind, output
        return columns

    def _scan(self, block: bytes, position: int, id_kind: _Kind) -> Scanned:
        selection, text, outputs = self._selection, np.frombuffer(block, np.uint8), self._outputs
        counts = np.zeros(3, np.int64)
        rows = routine(SCANNER, "scan")(
            *(text, position, len(text), self._syntax, self._header),
            *(self._columns[id_kind], outputs, outputs.shape[1], counts),
        )

        def cells(spans: Array) -> Cells:
            pairs = np.ascontiguousarray(spans).view(np.int32).reshape(*spans.shape, 2)
            return Cells(text, pairs, self._dialect.spelling)

        ids, numbers = len(selection.ids), len(selection.ids + selection.numbers)
        return Scanned(
            tuple(cells(each) if id_kind == _Kind.ID else each for each in outputs[:ids, :rows]),
            tuple(outputs[ids:numbers, :rows].view(np.int64 if selection.integral else float)),
            cells(outputs[numbers:, :rows]),
            *counts.tolist(),
        )
