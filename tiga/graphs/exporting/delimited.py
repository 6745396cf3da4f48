"""Tables as delimited text: CSV, and the entries of a Matrix Market file."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.exporting.table import Cells, Table, TextCells, require_distinct
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.storage import shares
from tiga.storage.budgets import KiB, MiB
from tiga.storage.files.handles import NewFile
from tiga.storage.formats.gfg import Texts
from tiga.storage.memory.pool import address_of
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource

Progress = Callable[[int], object]
"""Called with the number of rows just written."""

_SOURCE = Path(__file__).with_suffix(".c")
_KINDS = ("int32", "int64", "uint64", "float32", "float64", "bool", "text")  # as in the C file
_LONGEST_NUMBER = 25  # with its delimiter
_SPARE = 64
_GROWTH = 8  # a batch's cells, their temporaries and their text, over `Table.batches`' bytes


def write_csv(file: NewFile, table: Table, escape: bool, progress: Progress) -> int:
    """Returns how many texts got a leading `'`, so that a spreadsheet does not run them."""
    names = list(_names(table))
    require_distinct(names)
    cells: list[Cells] = [TextCells(Texts.of([name.encode()])) for name in names]
    header, escaped = _formatted(cells, 1, ",", escape)
    file.write(header.data)
    return escaped + write_rows(file, table, ",", escape, progress)


def write_rows(
    file: NewFile, table: Table, delimiter: str, escape: bool, progress: Progress
) -> int:
    """Each thread formats a batch, and then all are written in order."""
    memory, escaped = current_scope().memory, 0
    room = shares.OUTPUT_BATCHES(memory.available())
    threads = max(min(thread_count(), room // (_GROWTH * 256 * KiB)), 1)
    nbytes = max(min(room // threads // _GROWTH, 2 * MiB), 1)
    batches = table.batches(nbytes)
    results: dict[int, tuple[Array, int]] = {}

    def format_batch(index: int, _: int) -> None:
        begin, end = spans[index]
        results[index] = _formatted(table.cells(begin, end), end - begin, delimiter, escape)

    with memory.reserve(threads * nbytes * _GROWTH, "writing text"):
        while spans := list(itertools.islice(batches, threads)):
            run_tasks(format_batch, len(spans), len(spans))
            for index in range(len(spans)):
                file.write(results[index][0].data)
                escaped += results.pop(index)[1]
            progress(spans[-1][1] - spans[0][0])
    return escaped


def _names(table: Table) -> Iterator[str]:
    """The numbers of a row of the field `f` are `f0`, `f1` and so on."""
    for each in table.columns:
        if isinstance(each.values, RowSource) and len(each.values.shape) > 1:
            yield from (f"{each.name}{index}" for index in range(each.values.row_size))
        else:
            yield each.name


def _formatted(
    cells: Sequence[Cells], count: int, delimiter: str, escape: bool
) -> tuple[Array, int]:
    columns, alive, longest = [], [], _SPARE
    for each in itertools.chain.from_iterable(map(_printable, cells)):
        arrays: list[Array | None]
        if isinstance(each, TextCells):
            kind, width, arrays = "text", 1, [each.texts.text, each.texts.offsets(), each.missing]
            longest += 2 * each.texts.text.size + 4 * count
        else:
            kind, width, arrays = each.dtype.name, each.size // count, [each, None, None]
            longest += _LONGEST_NUMBER * each.size
        alive.append(arrays)
        columns.append(
            [_KINDS.index(kind), width, *(0 if x is None else address_of(x) for x in arrays)]
        )
    text, escaped = np.empty(longest, np.uint8), np.zeros(1, np.int64)
    arguments = (
        len(columns),
        0,
        count,
        ord(delimiter),
        _powers_of_ten(),
        escaped if escape else None,
    )
    length = routine(_SOURCE, "format_rows")(np.array(columns, np.uint64), *arguments, text)
    return text[:length], int(escaped[0])


def _printable(cells: Cells) -> Iterator[Cells]:
    """The same values in the kinds that the C routine has."""
    if isinstance(cells, TextCells) or cells.dtype.name in _KINDS:
        yield cells
    elif cells.dtype.kind == "M":
        for times in cells.reshape(len(cells), -1).T:
            texts = times.astype("S30")
            characters = texts.view(np.uint8)
            packed = Texts(characters[characters != 0], np.strings.str_len(texts))
            yield TextCells(packed, np.isnat(times))
    elif cells.dtype.kind == "c":
        yield cells.view(cells.real.dtype)
    else:
        yield cells.astype(np.int64 if cells.dtype.kind in "iu" else np.float32)


@cache
def _powers_of_ten() -> Array:
    """The leading 128 bits of 10^-292 to 10^324, rounded up, as a high and a low word."""
    words = []
    for exponent in range(-292, 325):
        top, bottom = 10 ** max(exponent, 0), 10 ** max(-exponent, 0)
        shift = 127 - (exponent * 1741647 >> 19)  # less the power's binary exponent
        words.append(divmod(-(-(top << max(shift, 0)) // (bottom << max(-shift, 0))), 1 << 64))
    return np.array(words, np.uint64)
