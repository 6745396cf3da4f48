"""The edges that a sweep reads: a graph's in-edges or out-edges, or an algorithm's own."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.arguments import edge_weights
from tiga.graphs.graph import Graph
from tiga.graphs.reshaping.streams import finished
from tiga.paging.topology.relations import INT32, INT64, Relation
from tiga.paging.traversal.edge_reader import Edges
from tiga.paging.traversal.out_edges import OutEdges
from tiga.storage.memory.blocks import Spool
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource


class Adjacency(NamedTuple):
    """Each row's neighbours, with a weight for each or with none."""

    relation: Relation
    weights: RowSource | None = None


def in_edges(graph: Graph, weight: Any = None) -> Adjacency:
    """Each node's sources. `weight` is an edge field's name or an array."""
    relation = graph.relation
    if weight is None:
        return Adjacency(relation)
    return Adjacency(relation, edge_weights(relation, graph.attributes, weight))


def out_edges(graph: Graph, weight: Any = None) -> Adjacency:
    """Each node's destinations: from the store, a sort, or a symmetric graph's own relation."""
    relation, weights = in_edges(graph, weight)
    edges = Edges(relation, [weights] if weights else [])
    found = OutEdges(edges, bool(graph.attributes.symmetric)).get()
    return Adjacency(found.relation, *found.fields)


class AdjacencyBuilder:
    """Takes the rows of a square adjacency in order. Their number need not be known.

    The result is in scratch files, unless it is small, or `in_memory` and there is room.
    """

    def __init__(self, weighted: bool = False, in_memory: bool = False) -> None:
        memory, self._in_memory = current_scope().memory, in_memory
        self._offsets, self._columns = Spool(memory, INT64), Spool(memory, INT32)
        self._weights = Spool(memory, np.dtype(np.float64)) if weighted else None
        self._offsets.append(np.zeros(1, INT64))
        self._counted = 0

    def add_degrees(self, degrees: Array) -> None:
        if len(degrees):
            ends = np.cumsum(degrees, dtype=np.int64)
            ends += self._counted
            self._offsets.append(ends)
            self._counted = int(ends[-1])

    def add_edges(self, columns: Array, weights: Array | None = None) -> None:
        self._columns.append(columns)
        if self._weights is not None:
            assert weights is not None
            self._weights.append(weights)

    def finish(self) -> Adjacency:
        assert self._counted == self._columns.count
        offsets, columns = (finished(x, self._in_memory) for x in (self._offsets, self._columns))
        relation = Relation(offsets.size - 1, offsets, columns, trusted=True)
        weights = finished(self._weights, self._in_memory) if self._weights else None
        return Adjacency(relation, weights)
