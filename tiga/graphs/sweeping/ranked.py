"""The simple undirected graph with its nodes numbered by falling degree, as a cached layout."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping.adjacency import Adjacency, AdjacencyBuilder, in_edges
from tiga.graphs.sweeping.job import NodeJob
from tiga.graphs.sweeping.sweep import Sweep
from tiga.kernels.toolchain import routine
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology.building import is_in_memory, layout_room
from tiga.paging.topology.degrees import DegreeCounter
from tiga.paging.topology.relations import Derived
from tiga.progress import SHARE_ONLY, Advance, progress_bar
from tiga.storage import shares
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans

_SOURCE = Path(__file__).with_suffix(".c")
_CLASSES = 464  # as in ranked.c
_LONGEST_CALL = 1 << 24  # nodes


class Ranked(NamedTuple):
    """Row `r` of `edges` is the node of rank `r`, and lists ranks in rising order."""

    edges: Adjacency
    ranks: RowSource  # of each of the graph's rows
    degrees: RowSource  # the number of neighbours of each rank
    longest_row: int


_layouts = Derived[Ranked]()


def by_degree(graph: Graph, both_ways: bool) -> Ranked:
    """It takes one sort of the edges, and four bytes for each node meanwhile.

    Unless `both_ways`, an edge is only in the row of its later end, so that no row is longer than
    twice the root of the number of edges. An entry is then a uint32: twice the neighbour's rank,
    plus one if the graph has the edge in both directions.
    """
    return _layouts.of(graph.relation, lambda: _Builder(graph, both_ways).build(), both_ways)


class _Builder:
    def __init__(self, graph: Graph, both_ways: bool) -> None:
        self._graph, self._in_memory = graph, is_in_memory(graph.relation.columns)
        self._job = NodeJob(graph, "ordering the edges by degree", node_bytes=4, is_step=True)
        symmetric = bool(graph.attributes.symmetric)
        self._format = graph.num_dst.bit_length(), both_ways, symmetric
        self._most_keys = graph.relation.num_edges * (1 + both_ways) // (1 + symmetric)

    def build(self) -> Ranked:
        bar = progress_bar("sorting edges", total=2 * self._most_keys, bar_format=SHARE_ONLY)
        with self._job as job, bar as advance:
            room = shares.UNSORTED_EDGES(job.spare)
            with job.sweep(in_edges(self._graph), keep=False, room=room) as sweep:
                ranks, keys = self._ranks(sweep), job.array(np.int64, 2 * sweep.max_edges + 1)
                sorter = job.sorter(expected=self._most_keys, share=shares.LONE_SORT)
                for page in sweep:
                    count = routine(_SOURCE, "make_keys")(page.header, ranks, *self._format, keys)
                    sorter.add(keys[:count])
                    advance(count)
            kept_ranks, degrees = self._kept(ranks), ranks
            degrees[:] = 0
            edges, longest_row = self._merged(sorter, keys.view(np.int32), degrees, advance)
            return Ranked(edges, kept_ranks, self._kept(degrees), longest_row)

    def _ranks(self, sweep: Sweep) -> Array:
        """By the degrees as they are stored. Loops and duplicates make the order no less sound."""
        ranks, sizes = self._job.zeros(np.int32), np.zeros(_CLASSES, np.int64)
        for page in sweep:
            routine(_SOURCE, "count_ends")(page.header, ranks)
        parts = [ranks[begin:end] for begin, end in spans(len(ranks), _LONGEST_CALL)]
        for part in parts:
            routine(_SOURCE, "count_classes")(part, len(part), sizes)
        first_ranks = sizes.cumsum() - sizes
        for part in parts:
            routine(_SOURCE, "assign_ranks")(part, len(part), first_ranks)
        return ranks

    def _kept(self, array: Array) -> Block:
        """A copy, in the place where layouts lie."""
        room = layout_room(self._in_memory)
        block = Block.create(current_scope().memory, array.shape, array.dtype, room=room)
        block.write(0, array)
        return block

    def _merged(
        self, sorter: Sorter, entries: Array, degrees: Array, advance: Advance
    ) -> tuple[Adjacency, int]:
        builder, longest_row = AdjacencyBuilder(in_memory=self._in_memory), 0

        def add_rows(lengths: Array) -> None:
            nonlocal longest_row
            longest_row = max(longest_row, int(lengths.max()))
            builder.add_degrees(lengths)

        rows, pending = DegreeCounter(self._job.nodes, add_rows), np.array([-1, 0], np.int64)
        for keys in _pieces(sorter, len(entries)):
            count = routine(_SOURCE, "merge_keys")(keys, len(keys), *self._format, pending, entries)
            routine(_SOURCE, "count_neighbours")(keys, entries, count, self._format[1], degrees)
            rows.add(keys[:count])
            builder.add_edges(entries[:count])
            advance(len(keys))
        rows.finish()
        sorter.close()
        return builder.finish(), longest_row


def _pieces(sorter: Sorter, step: int) -> Iterator[Array]:
    """The sorted keys, and then a -1, which ends the last pair."""
    for (keys,) in sorter.sorted():
        yield from (keys[begin:end] for begin, end in spans(len(keys), step))
    yield np.array([-1], np.int64)
