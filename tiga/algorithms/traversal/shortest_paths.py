"""Shortest paths from one node, by delta-stepping with buckets of the engine's choice."""

from __future__ import annotations

import math
from typing import Any

from tiga.algorithms.checks import Progress, checked_row, own_rows, total
from tiga.algorithms.weights import checked_weights
from tiga.borrowed import uninterrupted
from tiga.dtypes import float64
from tiga.graphs.graph import Graph
from tiga.messages.passing import MessagePassing
from tiga.messages.traversing import traverse
from tiga.tensors.creation import full
from tiga.tensors.functions import where
from tiga.tensors.tensor import Tensor

_FAR = 1e291  # no finite weight carries a shorter distance past the largest float64


def relax(src: Any, dst: Any, edge: Any) -> Any:
    return src.value + edge.weight.astype(float64)


@uninterrupted
def shortest_paths(
    graph: Graph, source: int, *, weight: Any = "weight", progress: Progress = None
) -> Tensor:
    """The least total weight of a path from row `source`, as float64; infinity if there is none.

    `weight` names a stored edge field, or is an array in the graph's edge order; on a placed
    graph, with the owned edges.
    """
    rows, source = own_rows(graph, "shortest_paths"), checked_row(graph, source)
    edge = {"weight": checked_weights(graph, weight, "shortest_paths", allow_infinite=True)}
    start = where(rows == source, 0, full((), math.inf, dtype=float64))
    distance = traverse(
        relax, graph, start, source, order="best-first", edge=edge, progress=progress
    )
    _check_overflow(graph, distance, edge)
    return distance


class Overflows(MessagePassing):
    """Counts the paths to a node that is infinitely far, although their parts are finite."""

    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        is_path = (src.distance < math.inf) & (edge.weight < math.inf)
        return where(is_path & (dst.distance == math.inf), 1, 0)


def _check_overflow(graph: Graph, distance: Tensor, edge: dict[str, Tensor]) -> None:
    """A distance that overflows would read as unreachable."""
    if total(graph, (distance > _FAR) & (distance < math.inf)).item():
        lost = Overflows()(graph=graph, ndata={"distance": distance}, edge=edge)
        if total(graph, lost).item():
            raise OverflowError("a shortest path is too long for float64; scale the weights down")
