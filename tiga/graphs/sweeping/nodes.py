"""The nodes of a graph whose sources are its destinations, and which of them this process has."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from tiga.graphs.graph import Graph

if TYPE_CHECKING:
    from tiga.graphs.placed import PlacedGraph


def node_count(graph: Graph, algorithm: str) -> int:
    if not isinstance(graph, Graph):
        package = type(graph).__module__.partition(".")[0]  # other libraries have a Graph too
        name = f"{package}.{type(graph).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"{algorithm} takes a tg.Graph, not {name}; tg.import_edges makes a store, and "
            "tg.load opens one"
        )
    if graph.num_src != graph.num_dst:
        raise ValueError(
            f"{algorithm} needs one set of nodes, but the graph has {graph.num_src} sources "
            f"and {graph.num_dst} destinations"
        )
    return graph.num_dst


def owned_range(graph: Graph, role: str = "dst") -> range:
    """The rows, or with `"edge"` the edges, of this process: all, unless the graph is placed."""
    if graph.is_distributed:
        return range(*cast("PlacedGraph", graph).owned_range(role=role))
    return range(graph.relation.num_edges if role == "edge" else graph.num_dst)
