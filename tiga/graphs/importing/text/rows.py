"""From lines of a known dialect to arrays: by the scanner where it can, else row by row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, cycle, islice
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import INT64_RANGE, Ids, Locate, refuse_any, shown
from tiga.graphs.importing.overlap import ahead
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.text.cells import Cells
from tiga.graphs.importing.text.dialect import (
    BadLine,
    Dialect,
    OpenQuote,
    Selection,
    checked_cell,
    checked_id,
)
from tiga.graphs.importing.text.lines import LINE, MAX_LINE_BYTES, Lines, Start, count_lines
from tiga.graphs.importing.text.scanner import Scanned, Scanner
from tiga.kernels.threads import run_tasks

SKIPPED = "blank or comment line"
_FIELDS_AT_ONCE = 1 << 9  # by the general reader, before the scanner gets another try


class Rows(NamedTuple):
    ids: tuple[Ids, ...]
    numbers: tuple[Array, ...]
    cells: Cells  # of shape (columns, rows)
    locate: Locate
    first: int  # the number of the first line that they were read from
    skipped: int  # how many of those lines were no rows

    @property
    def size(self) -> int:
        return self.cells.shape[1]


def read_rows(
    lines: Lines, start: Start, dialect: Dialect, selection: Selection, skipped: Counter[str]
) -> Iterator[Rows]:
    """The rows from `start` on."""
    general, number = GeneralReader(lines.name, dialect, selection), start.number
    begun = b""  # a row whose quoted field goes on in the next block
    batches = _scanned_batches(lines, start, dialect, selection)
    with ahead(batches) if lines.is_file else nullcontext(batches) as scanned:
        for scanner, block, found in chain.from_iterable(scanned):
            if len(begun) > MAX_LINE_BYTES:
                general.parse(begun, 0, number, is_last=True)
            if not block:
                raise lines.too_long(number)
            if begun:  # so the scanner started in the middle of a row
                block, begun, found = begun + block, b"", None
            position = 0
            while position < len(block):
                if not (found := found or general.parse(block, position, number)).lines:
                    begun = block[position:]
                    break
                locate = partial(general.locate, block, position, number)
                rows = Rows(found.ids, found.numbers, found.cells, locate, number, found.skipped)
                if rows.size:
                    yield rows
                skipped[SKIPPED] += found.skipped
                position, number = found.end, number + found.lines
                found = scanner.scan(block, position) if position < len(block) else None
    if begun:
        general.parse(begun, 0, number, is_last=True)


def _scanned_batches(
    lines: Lines, start: Start, dialect: Dialect, selection: Selection
) -> Iterator[list[tuple[Scanner, bytes, Scanned | None]]]:
    """A block for each thread. Two teams of scanners take turns, so a batch outlasts the next."""
    new = partial(Scanner, dialect, selection, lines.block_bytes)
    teams = cycle([[new() for _ in range(lines.threads)] for _ in range(2)])
    blocks = lines.blocks(start.offset)
    while batch := list(islice(blocks, lines.threads)):
        yield _scan_each(next(teams), batch)


def _scan_each(
    scanners: list[Scanner], blocks: list[bytes]
) -> list[tuple[Scanner, bytes, Scanned | None]]:
    results: list[Scanned | None] = [None] * len(blocks)

    def scan(index: int, _: int) -> None:
        results[index] = scanners[index].scan(blocks[index])

    run_tasks(scan, len(blocks), len(scanners))
    return list(zip(scanners, blocks, results, strict=False))


class GeneralReader:
    """Reads any row, or says what is wrong with it."""

    def __init__(self, name: str, dialect: Dialect, selection: Selection) -> None:
        self._name, self._dialect, self._selection = name, dialect, selection

    def parse(self, block: bytes, position: int, first: int, is_last: bool = False) -> Scanned:
        """Some lines from `position` on; none if the block ends within the first row."""
        selection, spelling = self._selection, self._dialect.spelling
        ids: list[list[bytes]] = [[] for _ in selection.ids]
        numbers: list[list[float]] = [[] for _ in selection.numbers]
        cells: list[list[bytes]] = [[] for _ in selection.cells]
        number, rows, skipped = first, 0, 0
        most = max(_FIELDS_AT_ONCE // max(len(ids + cells), 1), 1)
        try:
            for fields, lines, end in islice(self._records(block, position), most):
                if fields is not None:
                    for texts, at in zip(ids, selection.ids, strict=True):
                        texts.append(checked_id(fields[at]))
                    for values, at in zip(numbers, selection.numbers, strict=True):
                        values.append(selection.number(fields[at], spelling))
                    for texts, at in zip(cells, selection.cells, strict=True):
                        texts.append(checked_cell(fields[at]))
                rows, skipped = rows + (fields is not None), skipped + (fields is None)
                number, position = number + lines, end
        except BadLine as cause:
            if is_last or not isinstance(cause, OpenQuote):
                raise ValueError(f"{self._name}, line {number}: {cause}") from None
        all_cells = Cells.of_fields([each for texts in cells for each in texts], spelling)
        return Scanned(
            tuple(Cells.of_fields(each, spelling) for each in ids),
            tuple(np.array(each, np.int64 if selection.integral else float) for each in numbers),
            all_cells.reshape(len(cells), rows),
            *(number - first, skipped, position),
        )

    def locate(self, block: bytes, position: int, number: int, row: int) -> str:
        for fields, lines, _ in self._records(block, position):
            if fields is not None and (row := row - 1) < 0:
                break
            number += lines
        return f"{self._name}, line {number}"

    def _records(self, block: bytes, at: int) -> Iterator[tuple[list[bytes] | None, int, int]]:
        """The fields of each row or None for a skipped line, its count of lines, and its end."""
        dialect = self._dialect
        while line := LINE.match(block, at):
            if dialect.is_skipped(line[1], self._selection.numbers):
                yield None, 1, (at := line.end())
                continue
            fields, end = dialect.fields(block, at)
            if len(fields) != dialect.width:
                raise BadLine(
                    f"{shown(line[1])} has {len(fields)} field{'s' * (len(fields) != 1)} where "
                    f"{dialect.width} should be; correct it, or put '# ' before it"
                )
            yield fields, 1 if end == line.end() else count_lines(block, at, end), (at := end)


def row_numbers(ids: Ids, locate: Locate, advice: str) -> Array:
    """`ids`, which have to be int64."""
    if isinstance(ids, Strings):
        cells = ids if isinstance(ids, Cells) else Cells(ids.text, ids.spans)
        if (values := cells.whole_numbers()) is None:
            at = min(cells.first_not_whole(), len(cells) - 1)
            raise ValueError(f"{locate(at)}: {shown(cells.item(at))} is not a row number; {advice}")
    else:
        values = ids
    if values.dtype.kind == "u":
        refuse_any(
            values > INT64_RANGE[-1], locate, lambda i: f"{values[i]} is not a row number; {advice}"
        )
    return values.astype(np.int64, copy=False)
