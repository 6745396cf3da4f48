"""The reader of Matrix Market files. Entry (i, j) is an edge from j to i."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import (
    WEIGHT,
    Chunk,
    Origin,
    Request,
    as_weights,
    refuse_any,
    shown,
)
from tiga.graphs.importing.dialect import BLANKS, Dialect, is_content
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.lines import BOM, Lines
from tiga.graphs.importing.text import Rows, parse_rows, read_rows, row_numbers

_BANNER = re.compile(rb"\s*%+\s*MatrixMarket\s+(.*)", re.IGNORECASE)
_NUMBERS_IN_A_VALUE = {"pattern": 0, "integer": 1, "real": 1, "double": 1, "complex": 2}
_MIRRORS: dict[str, Callable[[Array], Array] | None] = {
    "general": None,
    "symmetric": np.asarray,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}


def is_banner(line: bytes | None) -> bool:
    return bool(line and _BANNER.match(line.removeprefix(BOM)))


@dataclass(frozen=True)
class _Header:
    dense: bool
    field: str
    symmetry: str
    rows: int
    columns: int
    entries: int


def read_matrix_market(lines: Lines, request: Request, job: Job) -> Iterator[Chunk]:
    request.refuse_table_options(lines.name)
    header = _read_header(lines)
    dtype = request.weight_dtype
    if header.field == "complex":
        dtype = np.result_type(dtype, np.complex64)
    indices = 0 if header.dense else 2
    width = indices + _NUMBERS_IN_A_VALUE[header.field]
    numbers = tuple(range(indices, width))
    dialect = Dialect(BLANKS, width, tuple(range(indices)), numbers, integral=dtype.kind == "i")
    origin = Origin(lines.name, labelled=False, counts=(header.columns, header.rows))
    mirror = _MIRRORS[header.symmetry]

    def finished(chunk: Chunk) -> Chunk:
        chunk = chunk.with_reverses(mirror) if mirror else chunk
        weights = as_weights(chunk.fields[WEIGHT], dtype, chunk.locate)
        return replace(chunk, fields={WEIGHT: weights})

    seen = 0
    for rows in chain([parse_rows(lines.name, dialect, [])], read_rows(lines, dialect)):
        count = len((*rows.ids, *rows.numbers)[0])
        if seen + count > header.entries:
            raise ValueError(
                f"{rows.locate(header.entries - seen)}: the header declares {header.entries} "
                "entries, and this is one more; correct the header"
            )
        i, j = _dense_indices(header, seen, count) if header.dense else _indices(header, rows)
        chunk = Chunk((j, i), {WEIGHT: _values(rows, count)}, origin, rows.locate)
        yield from map(finished, chunk.pieces(job.chunk_bytes // 2) if count else [chunk])
        seen += count
    if seen < header.entries:
        raise ValueError(
            f"{lines.name} has {seen} entries, and its header declares {header.entries}; "
            "the file may be truncated"
        )


def _read_header(lines: Lines) -> _Header:
    line = (lines.next_line() or b"").removeprefix(BOM)
    banner = _BANNER.match(line)
    match banner[1].decode(errors="replace").lower().split() if banner else None:
        case ["matrix", "coordinate" | "array" as layout, field, symmetry] if (
            field in _NUMBERS_IN_A_VALUE
            and symmetry in _MIRRORS
            and (layout, field) != ("array", "pattern")
        ):
            dense = layout == "array"
        case _:
            raise ValueError(
                f"{lines.name}, line 1: {shown(line)} is not a Matrix Market banner, such as "
                "'%%MatrixMarket matrix coordinate real general'"
            )

    while (size_line := lines.next_line()) is not None and not is_content(size_line):
        pass
    place, words = f"{lines.name}, line {lines.taken}", (size_line or b"").split()
    wanted = ["rows", "columns"] if dense else ["rows", "columns", "entries"]
    if len(words) != len(wanted) or not all(each.isdigit() and len(each) < 19 for each in words):
        raise ValueError(f"{place}: the size should be here, as '{' '.join(wanted)}'")
    rows, columns, *declared = map(int, words)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"{place}: a {symmetry} matrix is square, not {rows} by {columns}")
    side = rows - (symmetry == "skew-symmetric")
    implied = rows * columns if symmetry == "general" else side * (side + 1) // 2
    return _Header(dense, field, symmetry, rows, columns, implied if dense else declared[0])


def _indices(header: _Header, rows: Rows) -> tuple[Array, Array]:
    i, j = row_numbers(rows.ids, rows.locate, "write it as a plain whole number")
    refuse_any(
        (i < 1) | (i > header.rows) | (j < 1) | (j > header.columns),
        rows.locate,
        lambda at: (
            f"entry ({i[at]}, {j[at]}) is outside the {header.rows} by {header.columns} matrix, "
            "whose indices start at 1"
        ),
    )
    return i - 1, j - 1


def _dense_indices(header: _Header, first: int, count: int) -> tuple[Array, Array]:
    """Entries come column by column; with a symmetry, from the diagonal or just below it."""
    positions = np.arange(first, first + count)
    if header.symmetry == "general":
        j, i = np.divmod(positions, max(header.rows, 1))
        return i, j
    # Counted from the end, the columns have 1, 2, 3... entries.
    if header.entries >= 2**48:
        raise ValueError(f"a dense matrix of {header.rows} rows is too large; correct the header")
    from_end = header.entries - 1 - positions
    later_columns = (np.sqrt(8 * from_end + 1).astype(np.int64) - 1) // 2
    below = from_end - later_columns * (later_columns + 1) // 2
    last_column = header.columns - 1 - (header.symmetry == "skew-symmetric")
    return header.rows - 1 - below, last_column - later_columns


def _values(rows: Rows, count: int) -> Array:
    match rows.numbers:
        case [real]:
            return real
        case [real, imaginary]:
            return np.column_stack([real, imaginary]).view(np.complex128)[:, 0]
        case _:
            return np.ones(count)
