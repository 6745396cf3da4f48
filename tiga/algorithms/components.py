"""Weakly connected components, from one pass over the edges."""

from __future__ import annotations

from tiga.algorithms.checks import Progress, node_count
from tiga.graphs.graph import Graph
from tiga.tensors.tensor import Tensor


def connected_components(graph: Graph, *, progress: Progress = None) -> Tensor:
    """The smallest row of each row's component. Edge directions do not matter."""
    node_count(graph, "connected_components")
    parent = graph.spanning_forest()
    if progress:
        progress()
    while True:  # each round halves the depth of the trees
        grandparent = parent.gather(parent)
        if not (grandparent != parent).sum().item():
            return parent
        parent = grandparent
