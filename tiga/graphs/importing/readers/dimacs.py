"""The reader of DIMACS and PACE files: a line `p kind nodes edges`, and then the edges."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import (
    EDGE_BYTES,
    WEIGHT,
    Chunk,
    Locate,
    Origin,
    as_weights,
    refuse_any,
    shown,
)
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.tables import direction_line
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing.formats import PROBLEM
from tiga.graphs.importing.text.dialect import BLANKS, Dialect, Selection
from tiga.graphs.importing.text.lines import Lines, Start
from tiga.graphs.importing.text.rows import read_rows, row_numbers
from tiga.storage.rows import spans

_NO_EDGE = b"cn"  # what starts a comment, and a line about a node


def read_dimacs(lines: Lines, request: Request, job: Job) -> Iterator[Chunk]:
    request.refuse_table_options(lines.name)
    start, problem, first = _top(lines)
    if not (match := PROBLEM.fullmatch(problem)):
        raise ValueError(f"{lines.name} has no line such as 'p sp NODES EDGES' before its edges")
    nodes, declared = int(match[2]), int(match[3])
    tags = int(first[0].isalpha())  # `a` before an arc, and `e` or nothing before an edge
    if len(first) - tags not in (2, 3):
        raise ValueError(
            f"{lines.name}: {shown(b' '.join(first))} is not two nodes and perhaps a weight; "
            "convert the file to a table"
        )
    claim = None if first[0] == b"a" else shown(b"p " + match[1])
    directed, direction = direction_line(request, claim)
    numbers = tuple(range(tags + 2, len(first)))
    weight = "weight", "the last number of each line" if numbers else "none"
    job.account.read(Path(lines.name).name, [("format", "DIMACS or PACE"), weight, direction])
    origin = Origin(lines.name, labelled=True, typed=False, directed=directed)

    dialect = Dialect(BLANKS, len(first), comments=_NO_EDGE)
    selection = Selection((tags, tags + 1), numbers, integral=request.weight_dtype.kind == "i")
    seen = 0
    for rows in read_rows(lines, start, dialect, selection, job.account.skipped):
        ends = (row_numbers(each, rows.locate, "write it as a whole number") for each in rows.ids)
        weights = (as_weights(each, request.weight_dtype, rows.locate) for each in rows.numbers)
        ids = tuple(within(each, nodes, rows.locate) for each in ends)
        yield Chunk(ids, dict(zip([WEIGHT], weights, strict=False)), origin, rows.locate)
        seen += rows.size
    if seen != declared and not (claim and 2 * seen == declared):  # some count both directions
        raise ValueError(
            f"{lines.name} has {seen} edges, and declares {declared}; the file may be truncated"
        )
    yield from numbered_nodes(nodes, origin, job)


def _top(lines: Lines) -> tuple[Start, bytes, list[bytes]]:
    """Where the edges start, the problem line, and the words of the first edge."""
    rows = [line for line in lines.head.unmarked if line.text.lstrip()[:1] not in _NO_EDGE]
    if not rows:
        return Start(), b"", []
    return Start.after(rows[0]), rows[0].text, rows[1].text.split() if rows[1:] else [b"1", b"1"]


def within(ids: Array, nodes: int, locate: Locate) -> Array:
    refuse_any(
        (ids < 1) | (ids > nodes),
        locate,
        lambda at: f"the node {ids[at]} is not among those declared, 1 to {nodes}; correct it",
    )
    return ids


def numbered_nodes(count: int, origin: Origin, job: Job) -> Iterator[Chunk]:
    """The nodes 1 to `count`, so that those without edges are kept."""
    if count > job.most_rows:
        raise ValueError(f"{origin.name}: {job.too_many(count)}; correct its count of nodes")
    for begin, end in spans(count, job.chunk_bytes // EDGE_BYTES):
        yield Chunk((np.arange(begin + 1, end + 1),), {}, origin, lambda _: origin.name, "node")
