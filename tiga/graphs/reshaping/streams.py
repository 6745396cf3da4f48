"""A graph's edges with their fields, read in pages and collected into a new graph."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tiga.compiler.kernel import BLOCK_EDGES
from tiga.dtypes import Array
from tiga.graphs.attributes import Attributes
from tiga.paging.file_io import io_in_c
from tiga.paging.topology.building import is_in_memory
from tiga.paging.topology.degrees import DegreeCounter
from tiga.paging.topology.pages import Extent, cut
from tiga.paging.topology.relations import INT64, Relation, index_dtype
from tiga.storage import shares
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Formula, RowSource

_ROW_TEMPORARIES = 48
_EDGE_TEMPORARIES = 40


class Contents(NamedTuple):
    """What a graph is made of."""

    relation: Relation
    attributes: Attributes

    @property
    def edge_fields(self) -> list[RowSource]:
        return list(self.attributes.fields["edge"].values())


class EdgePage(NamedTuple):
    extent: Extent
    offsets: Array  # of its rows, counted from its first edge
    columns: Array
    values: list[Array]

    def destinations(self) -> Array:
        rows = self.extent.rows
        return np.arange(rows.start, rows.stop).repeat(np.diff(self.offsets))


def edge_pages(relation: Relation, per_edge: Sequence[RowSource]) -> Generator[EdgePage]:
    """Each is valid until the next. A consumer may make a few temporaries of a page's size."""
    memory, sources = current_scope().memory, [relation.columns, *per_edge]
    edge_bytes = _EDGE_TEMPORARIES + 3 * sum(each.row_bytes for each in sources)
    room = shares.EDGE_PAGE(memory.available())
    max_edges = min(max(room // edge_bytes, BLOCK_EDGES), relation.num_edges + BLOCK_EDGES)
    max_rows = min(max(room // 4 // _ROW_TEMPORARIES, 1), relation.num_dst)
    with memory.workspace("reading the edges") as work:
        buffers = [work.array(max_edges * each.row_size, each.dtype) for each in sources]
        offsets = work.array(max_rows + 1, INT64)
        work.reserve(
            max_edges * edge_bytes
            - sum(each.nbytes for each in buffers)
            + max_rows * _ROW_TEMPORARIES
            + max(each.read_scratch for each in sources)
        )
        for extent in cut(relation, max_rows, max_edges, work):
            begin, end = extent.edges.start, extent.edges.stop
            with io_in_c():
                read = [
                    each.rows(begin, end, to) for each, to in zip(sources, buffers, strict=True)
                ]
            relation.check_columns(read[0], begin)
            yield EdgePage(extent, extent.local_offsets(offsets), read[0], read[1:])


def edge_records(relation: Relation, per_edge: Sequence[RowSource]) -> Generator[list[Array]]:
    """Chunks of `[sources, destinations, *fields]`."""
    with closing(edge_pages(relation, per_edge)) as pages:
        for page in pages:
            yield [page.columns, page.destinations(), *page.values]


def finished(spool: Spool, in_memory: bool) -> Block:
    """What was collected. If it came from memory it goes back there, where there is room."""
    block = spool.finish()
    if in_memory and block.nbytes <= shares.RESULT(block.tier.available()):
        block.restore()
        block.drop_spare_copy()
    return block


class EdgeCollector:
    """Takes the edges of a graph that has the edge fields of `old`, in row order."""

    def __init__(self, old: Contents) -> None:
        memory, self._old = current_scope().memory, old
        self._offsets = Spool(memory, INT64)
        self._offsets.append(np.zeros(1, INT64))
        dtype = np.promote_types(old.relation.columns.dtype, index_dtype(old.relation.num_src))
        self._columns = Spool(memory, dtype)
        self._fields = [Spool(memory, each.dtype, each.shape[1:]) for each in old.edge_fields]
        self._counted = 0

    @property
    def count(self) -> int:
        return self._columns.count

    def end_rows(self, ends: Array) -> None:
        """The next rows end at these edges."""
        self._offsets.append(ends)

    def add_edges(self, columns: Array, values: Iterable[Array]) -> None:
        self._columns.append(columns)
        for spool, each in zip(self._fields, values, strict=True):
            spool.append(each)

    def add_records(self, chunks: Iterator[Sequence[Array]]) -> None:
        """All the edges, as chunks of `[sources, destinations, *fields]` grouped by destination."""
        degrees = DegreeCounter(self._old.relation.num_dst, self._add_degrees)
        for src, dst, *values in chunks:
            degrees.add(dst)
            self.add_edges(src, values)
        degrees.finish()

    def _add_degrees(self, degrees: Array) -> None:
        self.end_rows(self._counted + np.cumsum(degrees))
        self._counted += int(degrees.sum())

    def finish(self, num_src: int, operation: str, symmetric: bool | None) -> Contents:
        relation, old = self._old
        in_memory = is_in_memory(relation.columns) or isinstance(relation.columns, Formula)
        offsets, columns, *values = (
            finished(each, in_memory) for each in (self._offsets, self._columns, *self._fields)
        )
        fields = {**old.fields, "edge": dict(zip(old.fields["edge"], values, strict=True))}
        account = old.account
        if isinstance(account, dict):
            account = {"lines": [*account.get("lines", []), ["reshaped by", operation]]}
        return Contents(
            Relation(num_src, offsets, columns, trusted=True),
            replace(old, fields=fields, edge_order=None, symmetric=symmetric, account=account),
        )
