"""`map_edges`: an edge function without a reducer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tiga.borrowed import uninterrupted
from tiga.compiler.message import Traversal
from tiga.graphs.graph import Graph
from tiga.messages.binding import Named, bind
from tiga.messages.capture import capture_edges
from tiga.messages.passing import results_of
from tiga.messages.reducers import SumReducer
from tiga.paging.execution.records import record
from tiga.paging.passes.survey import paging_options
from tiga.storage.memory.scope import current_scope
from tiga.tensors.tracing import Trace


class EdgeMap:
    """What `bind` needs of a program."""

    reducer = SumReducer()

    def __init__(self, function: Callable[..., Any]) -> None:
        self.edge = function

    def node(self, dst: Any, aggregate: Any) -> None:
        """It takes none of the call's keywords."""


@uninterrupted
def map_edges(
    function: Callable[..., Any],
    graph: Graph,
    src: Named | None = None,
    dst: Named | None = None,
    edge: Named | None = None,
    ndata: Named | None = None,
    *,
    page_rows: int | None = None,
    prefetch: bool = True,
    prefetch_depth: int | None = None,
    **params: Any,
) -> Any:
    """`function(src, dst, edge)` for each edge, in the order of the graph's edge fields.

    It is traced like `MessagePassing.edge`, and may return a tuple. Only its results are written.
    They are Torch tensors if the call uses any, and otherwise lazy `tg.Tensor`s.
    """
    if not callable(function):
        raise TypeError(f"map_edges takes a function first, not a {type(function).__name__}")
    if ndata is None:
        src, dst = ({} if fields is None else fields for fields in (src, dst))
    binding = bind(EdgeMap(function), graph, src, dst, edge, ndata, params)
    paging = paging_options(page_rows, prefetch, prefetch_depth)
    trace = Trace(in_torch=binding.uses_torch, device=graph.device)
    captured = capture_edges(
        binding, trace, Traversal(binding.graph.relation, paging=paging, device=graph.device)
    )
    record(captured.message).scope = current_scope()
    return results_of(binding, captured, trace, graph)
