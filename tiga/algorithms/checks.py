"""What the algorithms ask of their arguments, and of a graph that may be placed."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral

from tiga.graphs.graph import Graph
from tiga.graphs.sweeping.nodes import node_count as node_count
from tiga.graphs.sweeping.nodes import owned_range
from tiga.tensors.creation import arange
from tiga.tensors.tensor import Tensor

Progress = Callable[[], object] | None


def own_rows(graph: Graph, algorithm: str) -> Tensor:
    """The numbers of the rows that this process computes: all, unless the graph is placed."""
    node_count(graph, algorithm)
    owned = owned_range(graph)
    return arange(owned.start, owned.stop, device=graph.device)


def total(graph: Graph, values: Tensor) -> Tensor:
    """The sum over all rows, whichever ranks have them."""
    return graph.all_reduce(values.sum())


def checked_row(graph: Graph, source: object) -> int:
    if isinstance(source, bool) or not isinstance(source, Integral):
        raise TypeError(
            f"source is a row number, not {source!r}; graph.rows_of gives the row of an id"
        )
    if not 0 <= int(source) < graph.num_dst:
        raise IndexError(f"source {source} is outside the graph's {graph.num_dst} rows")
    return int(source)
