"""Cutting a relation into pages."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np

from tiga.compiler.kernel import BLOCK_EDGES
from tiga.dtypes import Array
from tiga.paging.topology.relations import Relation
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import spans
from tiga.storage.strided import page_bytes


@dataclass(frozen=True)
class Extent:
    """The rows and edges of a page. A row with too many edges is alone in several pages."""

    rows: range
    edges: range = range(0)
    offsets: Array | None = None  # the rows' bounds among all edges; valid until the next page
    edges_before: int = 0  # of a split row, in earlier pages
    suspend: bool = False
    is_kept: bool = False  # its rows are whole, and its offsets stay valid

    @property
    def resume(self) -> bool:
        return self.edges_before > 0

    def local_offsets(self, buffer: Array) -> Array:
        assert self.offsets is not None
        local = buffer[: len(self.offsets)]
        np.subtract(self.offsets, np.int64(self.edges.start), out=local)
        local[0], local[-1] = 0, len(self.edges)  # they differ only for a part of a row
        return local


def cut(relation: Relation, max_rows: int, max_edges: int, work: Workspace) -> Iterator[Extent]:
    """Pages of at most these sizes."""
    work.reserve(relation.offsets.read_scratch + max_rows)
    window = work.array(max_rows + 1, relation.offsets.dtype)
    return cut_through(window, relation, max_rows, max_edges)


def cut_through(
    window: Array,
    relation: Relation,
    max_rows: int,
    max_edges: int,
    reverse: bool = False,
    first_offsets: Array | None = None,
) -> Iterator[Extent]:
    """Pages of at most these sizes. With `reverse`, the parts of a row come last to first.

    Each offset is read once, and checked. The `first_offsets` need neither. `window` holds those of
    a page at least; a longer one is filled less often, and with whole checksum blocks.
    """
    front = window[:0] if first_offsets is None else first_offsets
    row, known, total = 0, window[:0], relation.num_dst + 1
    block = max(relation.offsets.grain // window.itemsize, 1)
    while row < relation.num_dst:
        wanted = min(max_rows + 1, total - row)
        if is_kept := row + wanted <= len(front):
            known = front[row : row + wanted]
        elif len(known) < wanted and (len(known) < 2 or known[-1] - known[0] <= max_edges):
            end = row + len(window)
            length = max(min(end - end % block, total) - row, wanted)
            window[: len(known)] = known
            relation.offsets.read(row + len(known), window[len(known) : length])
            known = window[:length]
            relation.check_offsets(known, row)
        first = int(known[0])
        limit = known.dtype.type(min(first + max_edges, int(known[-1])))
        count = int(known[:wanted].searchsorted(limit, "right")) - 1
        if count:
            rows, edges = range(row, row + count), range(first, known[count])
            yield Extent(rows, edges, known[: count + 1], is_kept=is_kept)
        else:
            count, edges = 1, range(first, known[1])
            for begin, end in spans(len(edges), max_edges - max_edges % BLOCK_EDGES):
                part = edges[len(edges) - end : len(edges) - begin] if reverse else edges[begin:end]
                yield Extent(range(row, row + 1), part, known[:2], begin, end < len(edges))
        row, known = row + count, known[count:]


def edge_chunks(relation: Relation) -> Generator[tuple[Array, Array]]:
    """The (source, destination) of all edges in order, in chunks that are valid until the next.

    A consumer may use a few temporary arrays of a chunk's size without reserving them.
    """
    memory = current_scope().memory
    with memory.workspace("reading the edges") as work:
        step = max(page_bytes(memory) // 48, BLOCK_EDGES)
        max_edges = min(step, relation.num_edges + BLOCK_EDGES)
        max_rows = min(step, relation.num_dst)
        work.reserve(relation.columns.read_scratch + 24 * (max_edges + max_rows))
        buffer = work.array(max_edges, relation.columns.dtype)
        offsets = work.array(max_rows + 1, np.int64)
        for page in cut(relation, max_rows, max_edges, work):
            columns = relation.columns.rows(page.edges.start, page.edges.stop, buffer)
            relation.check_columns(columns, page.edges.start)
            degrees = np.diff(page.local_offsets(offsets))
            yield columns, np.arange(page.rows.start, page.rows.stop).repeat(degrees)


def degree_chunks(relation: Relation) -> Generator[Array]:
    """The number of edges of each row, in chunks."""
    memory = current_scope().memory
    with memory.workspace("reading the degrees") as work:
        max_rows = min(max(page_bytes(memory) // 32, 1), relation.num_dst)
        work.reserve(24 * max_rows)
        for page in cut(relation, max_rows, relation.num_edges + BLOCK_EDGES, work):
            assert page.offsets is not None
            yield np.diff(page.offsets)
