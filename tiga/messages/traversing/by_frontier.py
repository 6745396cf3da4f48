"""A traversal as the engine's frontier pass, which keeps the values in RAM."""

from __future__ import annotations

from tiga.compiler.message import Traversal
from tiga.dtypes import CPU, HALVES
from tiga.kernels.backends import chosen_backend
from tiga.kernels.c.runner import CRunner
from tiga.kernels.c.sending import Rule
from tiga.messages.binding import bind
from tiga.messages.capture import capture_edges
from tiga.messages.edges import EdgeMap
from tiga.messages.traversing.request import Request
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import value_of
from tiga.paging.routines.views import in_reading_order
from tiga.paging.traversal.frontier_pass import FrontierPass
from tiga.storage.budgets import UNLIMITED
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource
from tiga.tensors.creation import from_source
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import Trace


def by_frontier(request: Request) -> Tensor | None:
    """None unless the work is for this process's C back end, and the nodes fit in the budget."""
    graph, values, scope = request.graph, request.values.node, current_scope()
    if graph.is_distributed or graph.device is not CPU or chosen_backend() is not CRunner:
        return None
    if values.dtype.char in HALVES or not values.size:
        return None
    with Job(scope, values.nbytes + graph.relation.columns.nbytes, "traversal"):
        frontier_pass = _traced(request)
        if values.nbytes + frontier_pass.least_bytes > scope.memory.available():
            return None
        frontier = request.frontier
        start = _source(frontier) if isinstance(frontier, Tensor) else frontier
        result = Block.create(scope.memory, values.shape, values.dtype, room=UNLIMITED)
        with result as array:
            realize([values], {values: result})
            frontier_pass.run(array, start, request.rounds, request.progress)
    return from_source(result)


def _traced(request: Request) -> FrontierPass:
    graph, value = request.graph, request.values.detach()  # a node that no field can be
    src, dst = {**request.ndata, "value": value}, request.ndata
    binding = bind(EdgeMap(request.message), graph, src, dst, request.edge, None, {})
    traced = capture_edges(binding, Trace(), Traversal(graph.relation)).message
    kernel = traced.attr.kernel
    outer = dict(zip(kernel.inputs, traced.args, strict=True))
    own = next((inner for inner, node in outer.items() if node is value.node), None)
    inputs = {inner: _source(wrap(node)) for inner, node in outer.items() if inner is not own}
    rule = Rule(kernel, own, request.is_maximum, request.order)
    return FrontierPass(graph.relation, rule, inputs, bool(graph.attributes.symmetric))


def _source(tensor: Tensor) -> RowSource:
    realize([tensor.node], hold=False)
    return in_reading_order(value_of(tensor.node))
