"""The readers of adjacency lists, which have a line for each node: NetworkX's, and METIS's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tiga.graphs.importing.chunks import (
    EDGE_BYTES,
    WEIGHT,
    Chunk,
    Locate,
    Origin,
    as_weights,
    shown,
)
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.dimacs import numbered_nodes, within
from tiga.graphs.importing.readers.tables import direction_line
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.text.cells import Cells, Spelling
from tiga.graphs.importing.text.dialect import BadLine, checked_id
from tiga.graphs.importing.text.lines import BOM, Lines, Start
from tiga.graphs.importing.text.rows import SKIPPED, row_numbers

Record = tuple[int, bytes, bytes, bytes]  # a line's number, a source, a target, and a weight


def read_adjacency(lines: Lines, request: Request, job: Job) -> Iterator[Chunk]:
    request.refuse_table_options(lines.name)
    directed, direction = direction_line(request, None)
    reading = "edges", "from the first node of each line to the others"
    job.account.read(Path(lines.name).name, [("format", "an adjacency list"), reading, direction])
    origin = Origin(lines.name, labelled=True, typed=False, directed=directed)
    spelling = Spelling.of(b".", False, request.missing)

    def records() -> Iterator[Record]:
        for number, line in lines.numbered(Start()):
            words = line.removeprefix(BOM).split()
            if not words or words[0].startswith((b"#", b"%")):
                job.account.skipped[SKIPPED] += 1
                continue
            try:
                source, *targets = map(checked_id, words)
            except BadLine as cause:
                raise ValueError(f"{lines.name}, line {number}: {cause}") from None
            yield from ((number, source, target, b"") for target in targets or [b""])

    for (sources, targets, _), locate in _batches(records(), spelling, lines.name, job):
        alone = targets.lengths == 0
        yield Chunk((sources, targets), {}, origin, locate).where(~alone)
        yield Chunk((sources,), {}, origin, locate, "node").where(alone)


def read_metis(lines: Lines, request: Request, job: Job) -> Iterator[Chunk]:
    """Line k after the counts lists the neighbours of node k, so a blank line is a node too."""
    request.refuse_table_options(lines.name)
    top = next(iter(lines.head.unmarked), None)
    words = top.text.split() if top else []
    if not (top and 2 <= len(words) <= 4 and all(w.isdigit() and len(w) < 19 for w in words)):
        raise ValueError(f"{lines.name} does not start as a METIS file does, with 'NODES EDGES'")
    nodes, edges, code, per_node = [*map(int, words), *[0, 1][len(words) - 2 :]]
    has_weights, leading = code % 10, code // 100 + code // 10 % 10 * per_node
    reading = [
        ("format", "METIS"),
        ("weight", "the number after each neighbour" if has_weights else "none"),
        ("direction", "undirected (it lists each edge both ways)"),
        *[("left out", "the sizes and weights of the nodes")] * bool(leading),
    ]
    job.account.read(Path(lines.name).name, reading)
    origin = Origin(lines.name, labelled=True, typed=False)

    def records() -> Iterator[Record]:
        node = 0
        for number, line in lines.numbered(Start.after(top)):
            if line.lstrip().startswith(b"%"):
                continue
            node, words = node + 1, line.split()[leading:]
            if has_weights and len(words) % 2:
                raise ValueError(f"{lines.name}, line {number}: a neighbour has no weight")
            weights = words[1::2] if has_weights else [b"1"] * len(words)
            pairs = zip(words[:: 1 + has_weights], weights, strict=True)
            yield from ((number, b"%d" % node, *pair) for pair in pairs)

    seen = 0
    for columns, locate in _batches(records(), Spelling(), lines.name, job):
        *ends, weights = (row_numbers(each, locate, "METIS has whole numbers") for each in columns)
        fields = {WEIGHT: as_weights(weights, request.weight_dtype, locate)} if has_weights else {}
        yield Chunk(tuple(within(each, nodes, locate) for each in ends), fields, origin, locate)
        seen += len(weights)
    if seen != 2 * edges:
        raise ValueError(
            f"{lines.name} lists {seen} neighbours, and as a METIS file that starts with "
            f"{shown(top.text)} it should list {2 * edges}; pass format='edges' if it is none"
        )
    yield from numbered_nodes(nodes, origin, job)


def _batches(
    records: Iterable[Record], spelling: Spelling, name: str, job: Job
) -> Iterator[tuple[list[Cells], Locate]]:
    def finished(batch: list[Record]) -> tuple[list[Cells], Locate]:
        numbers, *columns = zip(*batch, strict=True)
        places = np.array(numbers)
        cells = [Cells.of_fields(each, spelling) for each in columns]
        return cells, lambda row: f"{name}, line {places[row]}"

    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += 4 * (EDGE_BYTES + len(record[1]) + len(record[2]))
        if size >= job.chunk_bytes:
            yield finished(batch)
            batch, size = [], 0
    if batch:
        yield finished(batch)
