"""From lines of a known dialect to arrays: by the scanner where it can, else line by line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import Ids, Locate, shown
from tiga.graphs.importing.dialect import BadLine, Dialect, is_integer
from tiga.graphs.importing.lines import Lines, numbered_lines
from tiga.graphs.importing.scanner import Scanned, Scanner
from tiga.graphs.importing.strings import Strings
from tiga.kernels.threads import run_tasks

NumberedLine = tuple[int, bytes]
_Item = TypeVar("_Item")

_LINES_AT_ONCE = 1 << 10


class Rows(NamedTuple):
    ids: tuple[Ids, ...]
    numbers: tuple[Array, ...]
    locate: Locate


def read_rows(lines: Lines, dialect: Dialect) -> Iterator[Rows]:
    """All that is left of `lines`, a block at a time on each thread."""
    scanners = [Scanner(dialect, lines.block_bytes) for _ in range(lines.threads)]
    blocks, number = lines.blocks(), lines.taken + 1
    while batch := list(islice(blocks, len(scanners))):
        for block, scanned in zip(batch, _scan_each(scanners, batch), strict=True):
            if not block:
                raise lines.too_long(number)
            if scanned:
                locate = partial(_locate, lines.name, dialect, block, number)
                yield Rows(scanned.ids, scanned.numbers, locate)
                number += scanned.lines
                continue
            content = _content(dialect, block, number)
            while some := list(islice(content, _LINES_AT_ONCE)):
                yield parse_rows(lines.name, dialect, some)
            number += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")


def parse_rows(name: str, dialect: Dialect, content: Sequence[NumberedLine]) -> Rows:
    """Ids come as integers if all of them are written as such, and as strings otherwise."""
    ids: list[bytes] = []
    numbers: list[float] = []
    for number, line in content:
        try:
            line_ids, line_numbers = dialect.parse(line)
        except BadLine as cause:
            raise ValueError(f"{name}, line {number}: {cause}") from None
        ids += line_ids
        numbers += line_numbers
    integers = all(map(is_integer, ids))
    number_dtype = np.int64 if dialect.integral else np.float64
    return Rows(
        tuple(
            np.array([*map(int, each)], np.int64) if integers else Strings.of(each)
            for each in _dealt(ids, len(dialect.ids))
        ),
        tuple(np.array(each, number_dtype) for each in _dealt(numbers, len(dialect.numbers))),
        lambda row: f"{name}, line {content[row][0]}",
    )


def row_numbers(ids: Sequence[Ids], locate: Locate, advice: str) -> list[Array]:
    """`ids`, which have to be integers."""
    names = [each.tolist() for each in ids if isinstance(each, Strings)]
    for index, row in enumerate(zip(*names, strict=True)):
        for name in row:
            if not is_integer(name):
                raise ValueError(f"{locate(index)}: {shown(name)} is not a row number; {advice}")
    return [
        np.array([*map(int, each.tolist())], np.int64) if isinstance(each, Strings) else each
        for each in ids
    ]


def _dealt(items: list[_Item], columns: int) -> Iterable[list[_Item]]:
    return (items[column::columns] for column in range(columns))


def _scan_each(scanners: list[Scanner], blocks: list[bytes]) -> list[Scanned | None]:
    results: list[Scanned | None] = [None] * len(blocks)

    def scan(index: int, _: int) -> None:
        results[index] = scanners[index].scan(blocks[index])

    run_tasks(scan, len(blocks), len(scanners))
    return results


def _content(dialect: Dialect, block: bytes, first: int) -> Iterator[NumberedLine]:
    return (each for each in numbered_lines(block, first) if dialect.holds_a_row(each[1]))


def _locate(name: str, dialect: Dialect, block: bytes, first: int, row: int) -> str:
    number, _ = next(islice(_content(dialect, block, first), row, None))
    return f"{name}, line {number}"
