"""The reader of Matrix Market files. Entry (i, j) is an edge from j to i."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import (
    WEIGHT,
    Chunk,
    Origin,
    as_weights,
    refuse_any,
    shown,
)
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.tables import direction_line
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing.formats import BANNER
from tiga.graphs.importing.text.dialect import BLANKS, Dialect, Selection
from tiga.graphs.importing.text.lines import Lines, Start
from tiga.graphs.importing.text.rows import Rows, read_rows, row_numbers

_NUMBERS_IN_A_VALUE = {
    "pattern": 0,
    "integer": 1,
    "unsigned-integer": 1,
    "real": 1,
    "double": 1,
    "complex": 2,
}
_MIRRORS: dict[str, Callable[[Array], Array] | None] = {
    "general": None,
    "symmetric": np.asarray,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}


def entries_line(request: Request) -> tuple[str, str]:
    if request.reverse:
        return "edges", "entry (i, j) is an edge from i to j, as in SciPy's csgraph"
    return "edges", "entry (i, j) is an edge from j to i, so a weighted sum of sources is A @ x"


@dataclass(frozen=True)
class _Header:
    dense: bool
    field: str
    symmetry: str
    rows: int
    columns: int
    entries: int
    start: Start


def read_matrix_market(lines: Lines, request: Request, job: Job) -> Iterator[Chunk]:
    request.refuse_table_options(lines.name)
    header = _read_header(lines)
    dtype = request.weight_dtype
    if header.field == "complex":
        dtype = np.result_type(dtype, np.complex64)
    indices = 0 if header.dense else 2
    width = indices + _NUMBERS_IN_A_VALUE[header.field]
    numbers = tuple(range(indices, width))
    selection = Selection(tuple(range(indices)), numbers, integral=dtype.kind == "i")
    mirror, is_symmetric = _MIRRORS[header.symmetry], header.symmetry == "symmetric"
    directed, direction = direction_line(request, None)
    if mirror:
        direction = "direction", f"each entry stands for its mirror too (it says {header.symmetry})"
    lines_of_account = [
        ("format", f"Matrix Market, {header.field}"),
        entries_line(request),
        direction,
    ]
    job.account.read(Path(lines.name).name, lines_of_account)
    origin = Origin(
        lines.name,
        labelled=False,
        counts=(header.columns, header.rows),
        directed=directed or is_symmetric,
        symmetric=bool(mirror),
    )

    def finished(chunk: Chunk) -> Chunk:
        chunk = _with_mirrors(chunk, mirror) if mirror else chunk
        weights = as_weights(np.asarray(chunk.fields[WEIGHT]), dtype, chunk.locate)
        return replace(chunk, fields={WEIGHT: weights})

    yield Chunk((np.empty(0, np.int64),) * 2, {WEIGHT: np.empty(0, dtype)}, origin, str)
    seen, dialect = 0, Dialect(BLANKS, width)
    for rows in read_rows(lines, header.start, dialect, selection, job.account.skipped):
        count = rows.size
        if seen + count > header.entries:
            raise ValueError(
                f"{rows.locate(header.entries - seen)}: the header declares {header.entries} "
                "entries, and this is one more; correct the header"
            )
        i, j = _dense_indices(header, seen, count) if header.dense else _indices(header, rows)
        chunk = Chunk((j, i), {WEIGHT: _values(rows, count)}, origin, rows.locate)
        yield from map(finished, chunk.pieces(job.chunk_bytes // 2))
        seen += count
    if seen < header.entries:
        raise ValueError(
            f"{lines.name} has {seen} entries, and its header declares {header.entries}; "
            "the file may be truncated"
        )


def _with_mirrors(chunk: Chunk, mirror: Callable[[Array], Array]) -> Chunk:
    """Each entry and then, unless it is on the diagonal, its mirror."""
    src, dst, values = map(np.asarray, (*chunk.ids, chunk.fields[WEIGHT]))
    places = np.flatnonzero(np.column_stack([np.ones(len(src), bool), src != dst]))

    def paired(forward: Array, backward: Array) -> Array:
        return np.column_stack([forward, backward]).take(places)

    return replace(
        chunk,
        ids=(paired(src, dst), paired(dst, src)),
        fields={WEIGHT: paired(values, mirror(values))},
        locate=lambda index: chunk.locate(places[index] // 2),
    )


def _read_header(lines: Lines) -> _Header:
    line = lines.head.lines[0].text if lines.head.lines else b""
    banner = BANNER.match(line)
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

    size = (lines.head.unmarked or lines.head.lines[-1:])[0]
    place, words = f"{lines.name}, line {size.number}", size.text.split()
    wanted = ["rows", "columns"] if dense else ["rows", "columns", "entries"]
    if len(words) != len(wanted) or not all(each.isdigit() and len(each) < 19 for each in words):
        raise ValueError(f"{place}: the size should be here, as '{' '.join(wanted)}'")
    rows, columns, *declared = map(int, words)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"{place}: a {symmetry} matrix is square, not {rows} by {columns}")
    side = rows - (symmetry == "skew-symmetric")
    implied = rows * columns if symmetry == "general" else side * (side + 1) // 2
    entries = implied if dense else declared[0]
    return _Header(dense, field, symmetry, rows, columns, entries, Start.after(size))


def _indices(header: _Header, rows: Rows) -> tuple[Array, Array]:
    i, j = (row_numbers(each, rows.locate, "write it as a whole number") for each in rows.ids)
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
