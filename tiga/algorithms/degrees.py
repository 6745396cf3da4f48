"""Degrees, by count or by weight."""

from __future__ import annotations

from typing import Any

from tiga.algorithms.checks import Progress, computed, node_count
from tiga.algorithms.weights import checked_weights
from tiga.borrowed import uninterrupted
from tiga.dtypes import float64
from tiga.graphs.graph import Graph
from tiga.messages.passing import MessagePassing
from tiga.tensors.tensor import Tensor

DIRECTIONS = ("in", "out", "both")


class Weigh(MessagePassing):
    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        return edge.weight.astype(float64)


@uninterrupted
def degree(
    graph: Graph, *, direction: str | None = None, weight: Any = None, progress: Progress = None
) -> Tensor:
    """The number of each node's edges as int64, or the sum of their `weight` as float64.

    `direction` is `"in"`, `"out"` or `"both"`. The default is both, but for a graph that is known
    to be symmetric, where that would count each undirected edge twice.
    """
    node_count(graph, "degree")
    if direction is None:
        direction = "in" if graph.attributes.symmetric else "both"
    if direction not in DIRECTIONS:
        raise ValueError(f"direction is 'in', 'out' or 'both', not {direction!r}")
    weights = None if weight is None else checked_weights(graph, weight, "degree")
    parts: list[Tensor] = []
    if direction != "out":
        parts.append(
            graph.in_degree() if weights is None else Weigh()(graph, {}, {}, {"weight": weights})
        )
    if direction != "in":
        parts.append(graph.out_degree(weights))
    degrees = computed(sum(parts[1:], parts[0]))
    if progress:
        progress()
    return degrees
