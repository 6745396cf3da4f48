"""Weakly connected components, from one pass over the edges."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from tiga.algorithms.checks import Progress, node_count, own_rows, total
from tiga.borrowed import uninterrupted
from tiga.graphs.graph import Graph
from tiga.tensors.functions import minimum
from tiga.tensors.tensor import Tensor, wrap

if TYPE_CHECKING:
    from tiga.graphs.placed import PlacedGraph


@uninterrupted
def connected_components(graph: Graph, *, progress: Progress = None) -> Tensor:
    """The smallest row of each row's component. Edge directions do not matter."""
    node_count(graph, "connected_components")
    if graph.is_distributed:
        return _across_ranks(cast("PlacedGraph", graph), progress)
    return _roots(graph, progress)


def _roots(graph: Graph, progress: Progress) -> Tensor:
    parent = graph.spanning_forest()
    if progress:
        progress()
    while True:  # each round halves the depth of the trees
        grandparent = parent.gather(parent)
        if not (grandparent != parent).sum().item():
            return parent
        parent = grandparent


def _across_ranks(graph: PlacedGraph, progress: Progress) -> Tensor:
    """Each rank finds the components of its own edges. Their labels then spread through ghosts."""
    local = graph.local()
    root, label = _roots(local, progress), own_rows(graph, "connected_components")
    while True:
        labels = wrap(local.with_ghosts(label.node, "label"))
        least = labels.segment_min(root, len(root)).gather(root)
        elsewhere = wrap(local.least_of_ghosts(least.node))
        old, label = label, minimum(least[: local.num_src], elsewhere).checkpoint()
        if not total(graph, label < old).item():
            return label
