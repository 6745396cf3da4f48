"""`map_edges`: an edge function without a reducer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from tiga.borrowed import uninterrupted
from tiga.compiler.ir import Node, argument
from tiga.compiler.kernel import SRC, Kernel
from tiga.compiler.message import Traversal, message
from tiga.compiler.rowwise import traced_region
from tiga.graphs.graph import ROLES, Graph
from tiga.graphs.placed import LocalGraph
from tiga.messages.binding import Binding, Fields, Named, bind
from tiga.messages.capture import Captured, _per_row, _stand_in
from tiga.messages.passing import _results, _returns_torch
from tiga.messages.reducers import SumReducer
from tiga.paging.execution.records import record
from tiga.paging.passes.survey import paging_options
from tiga.storage.memory.scope import current_scope
from tiga.tensors.operands import parts_of
from tiga.tensors.tensor import Tensor, as_node
from tiga.tensors.tracing import Trace


class _EdgeMap:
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
    binding = bind(_EdgeMap(function), graph, src, dst, edge, ndata, params)
    paging = paging_options(page_rows, prefetch, prefetch_depth)
    trace = Trace(in_torch=binding.uses_torch, device=graph.device)
    captured = _capture(
        binding, trace, Traversal(binding.graph.relation, paging=paging, device=graph.device)
    )
    record(captured.message).scope = current_scope()
    with (binding.recorded or nullcontext)():
        results = _results(captured, trace, _returns_torch(binding, trace, captured), graph)
    return results if captured.is_tuple else results[0]


def _capture(binding: Binding, trace: Trace, traversal: Traversal) -> Captured:
    graph, placeholders = binding.graph, dict[Node, Node]()

    def stand_in(role: str, name: str, field: Any) -> Tensor:
        outer = as_node(field)
        if role == SRC and binding.with_ghosts:
            outer = binding.with_ghosts(outer, name)
        return _stand_in(outer, role, placeholders, isinstance(field, np.ndarray))

    whole = graph._whole.relation if isinstance(graph, LocalGraph) else traversal.relation
    with trace.running("the edge function", whole.num_edges):
        fields, geometry = (
            {role: {n: stand_in(role, n, x) for n, x in named.items()} for role, named in each}
            for each in (binding.fields.items(), graph.geometry.items())
        )
        trace.has_its_fields = True
        fields["edge"] |= graph.derived_edge_fields(geometry)
        given = (Fields(role, fields[role]) for role in ROLES)
        returned = binding.edge_function(*given, **binding.edge_params)
        results = [_per_row(each, "the function") for each in parts_of(returned)]
        if not results:
            raise TypeError("the function must return a tensor, or a tuple of at least one")
        region, values = traced_region(), dict[Node, Node]()
        for traced, outer in placeholders.items():
            region.bind(traced, inner := argument(traced.shape[1:], traced.dtype, traced.attr))
            values[inner] = outer
        outputs = region.translate(results)
    values |= {inner: outer for (outer, _), inner in region.inputs.items()}
    kernel = Kernel((), edge_outputs=outputs, launch_sizes=trace.launch_sizes)
    roots = message(kernel, values, traversal)
    return Captured(roots, isinstance(returned, tuple | list), roots[0].args[0])
