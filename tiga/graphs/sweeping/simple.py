"""The simple undirected graph, as a layout that a relation keeps."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping.adjacency import Adjacency, AdjacencyBuilder, in_edges, out_edges
from tiga.graphs.sweeping.job import NodeJob
from tiga.graphs.sweeping.page import Page
from tiga.kernels.toolchain import routine
from tiga.paging.topology.building import is_in_memory
from tiga.paging.topology.relations import INT32, INT64, Derived

_SOURCE = Path(__file__).with_suffix(".c")
_layouts, _is_simple = Derived[Adjacency](), Derived[bool]()


def simple_undirected(graph: Graph) -> Adjacency:
    """Each node's neighbours in either direction, once each and without itself, in no order.

    A symmetric graph without loops or duplicates is that already, and is not copied.
    """
    relation = graph.relation
    if not (layout := _layouts.get(relation)):
        sides = [in_edges(graph), out_edges(graph)]
        if sides[1].relation is relation:
            if _is_simple.of(relation, lambda: _will_do(graph, sides[0])):
                return sides[0]
            del sides[1]
        _layouts.put(relation, layout := _built(graph, sides))
    return layout


def _will_do(graph: Graph, edges: Adjacency) -> bool:
    """Whether they have the layout's types, and neither loops nor duplicates."""
    if (edges.relation.offsets.dtype, edges.relation.columns.dtype) != (INT64, INT32):
        return False
    with closing(_distinct(graph, edges)) as pages:
        return all(len(columns) == page.num_edges for page, _, columns in pages)


def _built(graph: Graph, sides: list[Adjacency]) -> Adjacency:
    builder, earlier = AdjacencyBuilder(in_memory=is_in_memory(graph.relation.columns)), 0
    with closing(_distinct(graph, *sides)) as pages:
        for page, degrees, columns in pages:
            builder.add_edges(columns)
            degrees[0] += earlier
            earlier = int(degrees[0]) if page.suspends else 0
            builder.add_degrees(degrees[:0] if page.suspends else degrees)
    return builder.finish()


def _distinct(graph: Graph, *sides: Adjacency) -> Generator[tuple[Page, Array, Array]]:
    """Each page, with the number of new neighbours in each of its rows, and those neighbours."""
    mark_bytes = graph.num_dst // 8 + 1
    with NodeJob(graph, "simplifying the graph", thread_bytes=mark_bytes, is_step=True) as job:
        marks = job.zeros(np.uint8, (job.threads, mark_bytes))
        sweep = job.sweep(*sides, keep=False)
        degrees = job.array(np.int64, (2, sweep.max_rows))[0]  # and room for a builder's sums
        found = job.array(np.int32, sweep.max_edges)
        for page in sweep:
            page.run(routine(_SOURCE, "list_distinct"), marks, mark_bytes, degrees, found)
            count = routine(_SOURCE, "close_gaps")(page.header, degrees, found)
            yield page, degrees[: len(page.rows)], found[:count]
