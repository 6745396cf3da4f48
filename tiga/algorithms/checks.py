"""What the algorithms ask of their arguments, and of a graph that may be placed."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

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


def computed(values: Tensor) -> Tensor:
    """Computed now, so that the caller's arrays may change. It goes to disk if it must."""
    values = values.checkpoint()
    values.sum().item()
    return values


def checked_row(graph: Graph, source: Any) -> int:
    """An integer, or an array of one, as `rows_of` and `argmax` give."""
    row = source.item() if getattr(source, "shape", None) in ((), (1,)) else source
    if isinstance(row, bool) or not isinstance(row, Integral):
        raise TypeError(
            f"source is a row number, not {source!r}; graph.rows_of gives the row of an id"
        )
    if not 0 <= int(row) < graph.num_dst:
        raise IndexError(f"source {row} is outside the graph's {graph.num_dst} rows")
    return int(row)
