"""Distances from one node. Each pass over the edges extends all paths by one edge."""

from __future__ import annotations

import math
from typing import Any

from tiga.algorithms.checks import Progress, checked_row, own_rows, total
from tiga.borrowed import uninterrupted
from tiga.dtypes import float64
from tiga.graphs.graph import Graph
from tiga.messages import reducers
from tiga.messages.passing import MessagePassing
from tiga.tensors.creation import adopt, full
from tiga.tensors.functions import minimum, where
from tiga.tensors.tensor import Tensor

UNREACHABLE = 2**63 - 1
_FAR = 1e291  # no finite weight carries a shorter distance past the largest float64


class Expand(MessagePassing):
    reducer = reducers.max()

    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        return src.reached

    def node(self, dst: Any, aggregate: Any, level: int) -> Any:  # type: ignore[override]
        return where(aggregate, minimum(dst.hops, level), dst.hops)


class Relax(MessagePassing):
    reducer = reducers.min()

    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        return src.distance + edge.weight

    def node(self, dst: Any, aggregate: Any) -> Any:
        return minimum(dst.distance, aggregate)


class Overflows(MessagePassing):
    """Counts the paths to a node that is infinitely far, although their parts are finite."""

    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        is_path = (src.distance < math.inf) & (edge.weight < math.inf)
        return where(is_path & (dst.distance == math.inf), 1, 0)


@uninterrupted
def bfs(graph: Graph, source: int, *, progress: Progress = None) -> Tensor:
    """The fewest edges on a path from row `source`; the largest int64 if there is none."""
    rows, expand, level = own_rows(graph, "bfs"), Expand(), 0
    hops = where(rows == checked_row(graph, source), 0, UNREACHABLE)
    while total(graph, hops == level).item():
        level += 1
        hops = expand(graph=graph, src={"reached": hops < level}, dst={"hops": hops}, level=level)
        if progress:
            progress()
    return hops


@uninterrupted
def shortest_paths(
    graph: Graph, source: int, *, weight: Any = "weight", progress: Progress = None
) -> Tensor:
    """The least total weight of a path from row `source`, as float64; infinity if there is none.

    `weight` names a stored edge field, or is an array in the graph's edge order; on a placed
    graph, with the owned edges.
    """
    rows, weights, relax = own_rows(graph, "shortest_paths"), _weights(graph, weight), Relax()
    unreached = full((), math.inf, dtype=float64)
    distance = where(rows == checked_row(graph, source), 0, unreached)
    improved = True
    while improved:
        old = distance
        distance = relax(graph=graph, ndata={"distance": old}, edge={"weight": weights})
        improved = total(graph, distance < old).item()
        if progress:
            progress()
    _check_overflow(graph, distance, weights)
    return distance


def _check_overflow(graph: Graph, distance: Tensor, weights: Tensor) -> None:
    """A distance that overflows would read as unreachable."""
    if total(graph, (distance > _FAR) & (distance < math.inf)).item():
        lost = Overflows()(graph=graph, ndata={"distance": distance}, edge={"weight": weights})
        if total(graph, lost).item():
            raise OverflowError("a shortest path is too long for float64; scale the weights down")


def _weights(graph: Graph, weight: Any) -> Tensor:
    if isinstance(weight, str):
        if weight not in graph.attributes.fields["edge"]:
            raise ValueError(
                f"the graph has no edge field {weight!r}; import it from a file with weights, "
                "or use bfs to count hops"
            )
        weight = graph.fields("edge")[weight]
    weights = adopt(weight, "weight")
    if weights.ndim != 1 or weights.node.dtype.kind == "c":
        raise ValueError(f"shortest paths need one real weight for each edge, not a {weights.node}")
    least_here = weights.min() if len(weights) else full((), 0, dtype=weights.dtype)
    if not (lowest := graph.all_reduce(least_here, "min").item()) >= 0:
        raise ValueError(f"shortest paths need weights that are not negative, but one is {lowest}")
    return weights
