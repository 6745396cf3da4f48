"""Tracing a call: the user's edge function, reducer and node function become IR."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tiga.compiler.hoisting import Costs, Summed, has_products, summed_first, with_products_on_nodes
from tiga.compiler.ir import TRACED_ROWS, Node, Nodes, argument, ordered
from tiga.compiler.kernel import DST, EDGE, SRC, Fold, Kernel, LaunchSizes, Pruning
from tiga.compiler.message import Counts, Pass, Topology, Traversal, message
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.elementwise import FLOAT32
from tiga.compiler.ops.reductions import matmul, sum_
from tiga.compiler.rowwise import instantiate, placeholder, traced_region
from tiga.dtypes import HALVES, category
from tiga.graphs.graph import ROLES, Graph
from tiga.graphs.placed import LocalGraph
from tiga.interop.traced import TracedArray
from tiga.messages.binding import Binding, Fields, Named
from tiga.messages.folding import Lifted
from tiga.messages.kernel_cache import Made, cached_kernel
from tiga.messages.reducers import OnlineSoftmaxReducer, PlainReducer, Reducer
from tiga.paging.passes.survey import disk_room
from tiga.paging.topology.relations import runs
from tiga.storage import shares
from tiga.storage.budgets import UNLIMITED
from tiga.storage.memory.scope import current_scope
from tiga.tensors.operands import parts_of
from tiga.tensors.tensor import Tensor, as_node, is_operand, wrap
from tiga.tensors.tracing import Trace, UntraceableError


class Captured(NamedTuple):
    roots: Nodes
    is_tuple: bool
    message: Node


Inputs = Mapping[str, Mapping[str, Node]]
"""The nodes of a call's fields, by role and name."""


def capture(
    binding: Binding, inputs: Inputs, trace: Trace, traversal: Traversal, observer: object
) -> Captured:
    values, graph, reducer = trace.fields, binding.graph, binding.reducer._for_kernels()
    edges, nodes = _numbering(graph, traversal, "edge"), _numbering(graph, traversal, "dst")
    with trace.running("the edge function", *edges):
        sent = binding.messages(_edge_stand_ins(binding, inputs, trace))
        messages = [_per_row(each, "edge()") for each in sent]
    with trace.running(f"the reducer {reducer.name}", *edges):
        lifted, finished = Lifted.of(reducer, messages), None
        if has_products(lifted.nodes):
            lifted, finished = _with_fewer_products(lifted, values, graph, traversal)
        make = partial(_kernel, lifted, list(values), graph.num_dst, trace.launch_sizes)
        if isinstance(reducer, PlainReducer):  # the others have more functions to trace
            rest = lifted.reductions, lifted.counts_ties, trace.launch_sizes
            kernel, sources = cached_kernel(list(values), lifted.nodes, rest, make)
        else:
            kernel, sources = make()
    states = message.of(Pass(kernel, traversal, observer), [values.get(x, x) for x in sources])

    rows: dict[Node, Node] = {}
    with trace.running(f"the reducer {reducer.name}", *nodes):
        parts = [_stand_in(each, DST, rows) for each in states]
        if finished:
            parts = list(finished(each.node for each in parts))
        aggregate = _rounded(reducer.finalize(lifted.packed(parts)), reducer, messages)
    with trace.running("the node function", *nodes):
        if isinstance(aggregate, Tensor) and all(isinstance(x, TracedArray) for x in sent):
            aggregate = TracedArray(aggregate.node)
        dst = {
            name: _stand_in(inputs[DST][name], DST, rows, isinstance(field, np.ndarray))
            for name, field in binding.fields["dst"].items()
        }
        returned = binding.finish(dst, aggregate)
        results = [_per_row(each, "node()") for each in parts_of(returned)]
    roots = _on_rows(traversal, results, rows, graph.num_dst)
    return Captured(roots, isinstance(returned, tuple), states[0].args[0])


def capture_edges(binding: Binding, trace: Trace, traversal: Traversal) -> Captured:
    """The edge function alone, whose results are values for each edge."""
    with trace.running("the edge function", *_numbering(binding.graph, traversal, "edge")):
        fields = _edge_stand_ins(binding, {}, trace)
        given = (Fields(role, fields[role]) for role in ROLES)
        returned = binding.edge_function(*given, **binding.edge_params)
        results = [_per_row(each, "the function") for each in parts_of(returned)]
        if not results:
            raise TypeError("the function must return a tensor, or a tuple of at least one")
        if has_products(results):
            costs = _costs(binding.graph, traversal)
            results = [*_with_products_on_nodes(results, trace.fields, traversal, costs)]
        roots = _as_edge_values(results, trace.fields, traversal, None, trace.launch_sizes)
    return Captured(roots, isinstance(returned, tuple | list), roots[0].args[0])


def _with_fewer_products(
    lifted: Lifted, fields: dict[Node, Node], graph: Graph, traversal: Traversal
) -> tuple[Lifted, Callable[[Iterator[Node]], Iterator[Tensor]] | None]:
    """What is left for the edges and, if need be, what turns its states into those of `lifted`."""
    costs = _costs(graph, traversal)
    if not lifted.reductions:
        nodes = _with_products_on_nodes(lifted.nodes, fields, traversal, costs)
        new: dict[object, Node] = dict(zip(lifted.nodes, nodes, strict=True))
        return replace(lifted, parts=[new.get(part, part) for part in lifted.parts]), None
    folds = [
        (reduce, summed_first(part, costs) if reduce is sum_ else Summed([part]))
        for reduce, part in zip(lifted.reductions, lifted.nodes, strict=True)
    ]
    reductions, terms = zip(*((reduce, x) for reduce, its in folds for x in its.terms), strict=True)
    terms = _with_products_on_nodes(terms, fields, traversal, costs)
    extremes = [x for reduce, x in zip(reductions, terms, strict=True) if reduce is not sum_]
    counts_ties = has_products([x for x in extremes if x.requires_grad])  # a pass is dear then

    def finished(states: Iterator[Node]) -> Iterator[Tensor]:
        for reduce, its in folds:
            yield wrap(its.finish(states))
            if counts_ties and reduce is not sum_:
                next(states)

    return replace(lifted, parts=[*terms], reductions=reductions, counts_ties=counts_ties), finished


def _costs(graph: Graph, traversal: Traversal) -> Costs:
    """A deterministic call rounds alike under any budget, and all ranks take the same steps."""
    counts = Counts.of(_whole(graph, traversal))
    if traversal.deterministic or isinstance(graph, LocalGraph):
        return Costs(counts, UNLIMITED)
    room = max(shares.RESULT(current_scope().memory.available()), disk_room())
    return Costs(counts, shares.PRODUCT_ON_NODES(room))


def _with_products_on_nodes(
    roots: Sequence[Node], fields: dict[Node, Node], traversal: Traversal, costs: Costs
) -> Nodes:
    return with_products_on_nodes(roots, fields, traversal, costs, partial(_on_rows, traversal))


def _on_rows(
    traversal: Traversal, results: Sequence[Node], values: Mapping[Node, Node], count: int
) -> Nodes:
    """Traced `results` for `count` nodes, given the `values` of their placeholders."""
    if traversal.deterministic and _depends_on_paging(results):
        # The nodes become the edges of one row, which has a fixed order.
        in_order = traversal.over(runs(1, count), traversal.paging)
        return _as_edge_values(results, values, in_order, EDGE, LaunchSizes())
    return tuple(instantiate(result, values, count) for result in results)


def _whole(graph: Graph, traversal: Traversal) -> Topology:
    return graph._whole.relation if isinstance(graph, LocalGraph) else traversal.relation


def _numbering(graph: Graph, traversal: Traversal, role: str) -> tuple[int, range | None]:
    """How many edges or destinations there are and, on a placed graph, which this rank has.

    A function must mean the same on any number of ranks.
    """
    whole, owned = _whole(graph, traversal), None
    if isinstance(graph, LocalGraph):
        owned = range(*graph._placed.owned_range(role=role))
    return whole.num_edges if role == "edge" else whole.num_dst, owned


def _edge_stand_ins(binding: Binding, inputs: Inputs, trace: Trace) -> dict[str, dict[str, Tensor]]:
    """What the edge function sees of the fields, by role. They are entered in `trace.fields`."""

    def stand_ins(role: str, fields: Named, known: Mapping[str, Node]) -> dict[str, Tensor]:
        result = {}
        for name, field in fields.items():
            outer = known.get(name) or as_node(field)
            if role == SRC and binding.with_ghosts:
                outer = binding.with_ghosts(outer, name)
            result[name] = _stand_in(outer, role, trace.fields, isinstance(field, np.ndarray))
        return result

    fields = {role: stand_ins(role, x, inputs.get(role, {})) for role, x in binding.fields.items()}
    geometry = {role: stand_ins(role, x, {}) for role, x in binding.graph.geometry.items()}
    trace.has_its_fields = True
    fields["edge"] |= binding.graph.derived_edge_fields(geometry)
    return fields


def _stand_in(outer: Node, role: str, values: dict[Node, Node], in_numpy: bool = False) -> Tensor:
    """What a function sees of `outer`. Its placeholder is entered in `values`."""
    traced = placeholder(outer.shape[1:], outer.dtype, role, outer.requires_grad)
    values[traced] = outer
    return TracedArray(traced) if in_numpy else wrap(traced)


def _kernel(lifted: Lifted, placeholders: Sequence[Node], rows: int, sizes: LaunchSizes) -> Made:
    region, sources = traced_region(), dict[Node, Node]()
    for traced in placeholders:
        region.bind(traced, inner := argument(traced.shape[1:], traced.dtype, traced.attr))
        sources[inner] = traced
    folds = lifted.folds(region, rows)
    sources |= {inner: outer for (outer, _), inner in region.inputs.items()}
    pruning = _pruning(lifted.reducer, folds[0])
    kernel = Kernel((), folds=folds, pruning=pruning, launch_sizes=sizes)
    return message.closed(kernel, sources)


def _depends_on_paging(results: Sequence[Node]) -> bool:
    """BLAS, and the sum over rows in a parameter's gradient, round by how the rows are divided."""
    nodes = ordered(results, lambda node: not node.traced)
    return any(node.op is matmul if node.traced else node.requires_grad for node in nodes)


def _as_edge_values(
    results: Sequence[Node],
    fields: Mapping[Node, Node],
    edges: Traversal,
    role: str | None,
    sizes: LaunchSizes,
) -> Nodes:
    """Traced `results` for each edge. The placeholders in `fields` take `role`, or keep theirs."""
    region, values = traced_region(), dict[Node, Node]()
    for traced, outer in fields.items():
        region.bind(traced, inner := argument(outer.shape[1:], outer.dtype, role or traced.attr))
        values[inner] = outer
    kernel = Kernel((), edge_outputs=region.translate(results), launch_sizes=sizes)
    values |= {inner: outer for (outer, _), inner in region.inputs.items()}
    return message(kernel, values, edges)


def _per_row(value: Any, function: str) -> Node:
    if not is_operand(value):
        raise TypeError(f"{function} must return a tensor, not {type(value).__name__}")
    node = as_node(value)
    if not node.shape:
        return ew.conform(node, (TRACED_ROWS,), node.dtype)
    if node.shape[0] != TRACED_ROWS:
        raise UntraceableError(
            f"{function} returned a {node}, whose first axis is not that of its fields"
        )
    return node


def _rounded(aggregate: Any, reducer: Reducer, messages: Sequence[Node]) -> Any:
    """A result in the messages' own precision, where the state was wider."""
    floats = [each.dtype for each in messages if category(each.dtype) == "f"]
    if not floats or not isinstance(aggregate, Tensor):
        return aggregate
    dtype, node = max(floats, key=lambda each: each.itemsize), aggregate.node
    was_widened = isinstance(reducer, OnlineSoftmaxReducer) or (
        dtype.char in HALVES and node.dtype == FLOAT32
    )
    return wrap(ew.cast(node, dtype)) if was_widened else aggregate


def _pruning(reducer: object, fold: Fold) -> Pruning | None:
    if isinstance(reducer, OnlineSoftmaxReducer) and reducer.block_prune_threshold is not None:
        return Pruning(fold.messages[0], fold.state[0], reducer.block_prune_threshold)
    return None
