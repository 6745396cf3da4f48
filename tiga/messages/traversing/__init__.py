"""`traverse`: an edge function, applied again and again from the nodes whose values changed."""

from __future__ import annotations

from collections.abc import Callable, Set
from numbers import Integral
from typing import Any

import numpy as np

from tiga.borrowed import uninterrupted
from tiga.dtypes import Array, category
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping.nodes import node_count, owned_range
from tiga.kernels.c.sending import Order
from tiga.messages import reducers
from tiga.messages.binding import Named
from tiga.messages.traversing.by_frontier import by_frontier
from tiga.messages.traversing.by_passes import by_passes
from tiga.messages.traversing.request import Request
from tiga.tensors.creation import adopt
from tiga.tensors.tensor import Tensor


@uninterrupted
def traverse(
    function: Callable[..., Any],
    graph: Graph,
    values: Any,
    frontier: Any,
    *,
    reducer: reducers.Reducer | None = None,
    order: str = "rounds",
    rounds: int | None = None,
    ndata: Named | None = None,
    edge: Named | None = None,
    progress: Callable[[], object] | None = None,
) -> Tensor:
    """Spread `values` along the edges from `frontier`, which is a row, some rows or a mask.

    In each round, the frontier's nodes send `function(src, dst, edge)` along their out-edges,
    with their values as `src.value`. A node keeps a message that is better than its own value,
    by `tg.min()` (the default) or `tg.max()`, and is then in the next frontier.

    With `order="breadth-first"`, a node that has been in a frontier never changes again.
    `"best-first"` reaches the result of `"rounds"` with less work, provided that a better value
    never sends a worse message. The result has the dtype of `values`, and no gradient.
    """
    if not callable(function):
        raise TypeError(f"traverse takes a function first, not a {type(function).__name__}")
    node_count(graph, "traverse")
    request = Request(
        function,
        graph,
        _values(graph, values),
        _frontier(graph, frontier),
        _is_maximum(reducer),
        _order(order, rounds),
        rounds,
        _fields("ndata", ndata),
        _fields("edge", edge),
        progress,
    )
    result = by_frontier(request)
    return by_passes(request) if result is None else result


def _node_vector(graph: Graph, value: Any, name: str) -> Tensor:
    vector = adopt(value, name)
    if vector.shape != (shape := (len(owned_range(graph)),)):
        raise ValueError(f"{name} has shape {vector.shape}, but needs {shape}: one for each node")
    return vector.detach() if vector.device == graph.device else vector.detach().to(graph.device)


def _values(graph: Graph, values: Any) -> Tensor:
    vector = _node_vector(graph, values, "values")
    if category(vector.node.dtype) == "c":
        raise TypeError("complex values have no order, so none is better than another")
    return vector


def _frontier(graph: Graph, frontier: Any) -> Tensor | Array:
    frontier = list(frontier) if isinstance(frontier, Set) else frontier
    is_mask = str(getattr(frontier, "dtype", "")).endswith("bool")
    if not is_mask:
        frontier = np.asarray(adopt(frontier, "frontier") if hasattr(frontier, "to") else frontier)
    if is_mask or frontier.dtype == bool:
        return _node_vector(graph, frontier, "a frontier that is a mask")
    rows: Array = frontier.reshape(-1)
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(
            f"frontier has row numbers or is a mask of bool, but holds {rows.item(0)!r}; "
            "graph.rows_of gives the rows of ids"
        )
    for row in (rows.min(), rows.max()) if rows.size else ():
        if not 0 <= row < graph.num_dst:
            raise IndexError(f"row {row} of the frontier is outside the {graph.num_dst} rows")
    return rows.astype(np.int64, copy=False)


def _is_maximum(reducer: reducers.Reducer | None) -> bool:
    if reducer is None:
        return False
    extremes = reducers.MinReducer, reducers.MaxReducer
    if not isinstance(reducer, extremes) or reducer.empty is not None:
        raise TypeError("a traversal keeps the better of two values: pass tg.min() or tg.max()")
    return isinstance(reducer, reducers.MaxReducer)


def _order(name: str, rounds: int | None) -> Order:
    if name not in (names := [order.value for order in Order]):
        raise ValueError(f"order is one of {', '.join(map(repr, names))}, not {name!r}")
    if rounds is None:
        return Order(name)
    if isinstance(rounds, bool) or not isinstance(rounds, Integral) or rounds < 0:
        raise ValueError(f"rounds is None or an integer of 0 or more, not {rounds!r}")
    if Order(name) is Order.BEST_FIRST:
        raise ValueError('a best-first traversal has no fixed rounds; use order="rounds"')
    return Order(name)


def _fields(name: str, given: Named | None) -> Named:
    fields = {key: adopt(x, f"{name}[{key!r}]").detach() for key, x in dict(given or {}).items()}
    if name == "ndata" and "value" in fields:
        raise ValueError("src.value is the traversal's own; give your field another name")
    return fields
