"""Tracing a call: the user's edge function, reducer and node function become IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiga.compiler.ir import TRACED_ROWS, Node, Nodes, argument, ordered, substitute
from tiga.compiler.kernel import DST, EDGE, SRC, STATE, Fold, Kernel, Merge, Pruning
from tiga.compiler.message import Traversal, message
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.elementwise import FLOAT32, Operand
from tiga.compiler.ops.reductions import matmul
from tiga.compiler.ops.views import full_like
from tiga.compiler.rowwise import Rowwise, instantiate, placeholder, traced_region
from tiga.dtypes import NumpyDType
from tiga.messages.binding import Binding, Named
from tiga.messages.reducers import OnlineSoftmaxReducer, PlainReducer, Reducer, packer
from tiga.paging.relations import runs
from tiga.tensors.operands import parts_of
from tiga.tensors.tensor import Tensor, as_node, as_operand, is_operand, wrap
from tiga.tensors.tracing import Trace, UntraceableError

Packer = Callable[[Sequence[Any]], Any]

_SHAPE_ROUNDS = 4  # for a state's shapes and dtypes to stop growing under `combine`


@dataclass(frozen=True)
class Captured:
    roots: Nodes
    is_tuple: bool
    message: Node


def capture(binding: Binding, trace: Trace, traversal: Traversal, observer: object) -> Captured:
    region, values = traced_region(), dict[Node, Node]()

    def stand_ins(role: str, fields: Named) -> dict[str, Tensor]:
        result = {}
        for name, field in fields.items():
            outer = as_node(field)
            if role == SRC and binding.with_ghosts:
                outer = binding.with_ghosts(outer, name)
            traced = placeholder(outer.shape[1:], outer.dtype, role)
            region.bind(traced, inner := argument(outer.shape[1:], outer.dtype, role))
            values[inner], result[name] = outer, wrap(traced)
        return result

    graph, reducer = binding.graph, binding.reducer
    with trace.running("the edge function"):
        fields = {role: stand_ins(role, named) for role, named in binding.fields.items()}
        geometry = {role: stand_ins(role, named) for role, named in graph.geometry.items()}
        trace.has_its_fields = True
        fields["edge"] |= graph.derived_edge_fields(geometry)
        messages = [_per_row(each, "edge()") for each in binding.messages(fields)]
    with trace.running(f"the reducer {reducer.name}"):
        folds, packed = reducer_folds(reducer, messages, region, graph.num_dst)
    values |= {inner: outer for (outer, _), inner in region.inputs.items()}
    kernel = Kernel(
        (), folds=folds, pruning=_pruning(reducer, folds[0]), launch_sizes=trace.launch_sizes
    )
    states = message(kernel, values, traversal, observer)

    rows: dict[Node, Node] = {}

    def on_rows(outer: Node) -> Tensor:
        rows[traced := placeholder(outer.shape[1:], outer.dtype, DST)] = outer
        return wrap(traced)

    with trace.running(f"the reducer {reducer.name}"):
        state = packed([on_rows(each) for each in states])
        aggregate = _rounded(reducer.finalize(state), reducer, messages)
    with trace.running("the node function"):
        dst = {name: on_rows(as_node(field)) for name, field in binding.fields["dst"].items()}
        returned = binding.finish(dst, aggregate)
        results = [_per_row(each, "node()") for each in parts_of(returned)]
    if traversal.deterministic and _depends_on_paging(results):
        in_order = replace(traversal, relation=runs(1, graph.num_dst))
        roots = _as_edge_values(results, rows, in_order)
    else:
        roots = tuple(instantiate(result, rows, graph.num_dst) for result in results)
    return Captured(roots, isinstance(returned, tuple), states[0].args[0])


def _depends_on_paging(results: Sequence[Node]) -> bool:
    """BLAS, and the sum over rows in a parameter's gradient, round by how the rows are divided."""
    nodes = ordered(results, lambda node: not node.traced)
    return any(node.op is matmul if node.traced else node.requires_grad for node in nodes)


def _as_edge_values(results: Sequence[Node], rows: dict[Node, Node], one_row: Traversal) -> Nodes:
    """The node function with the nodes as the edges of one row, which has a fixed order."""
    region, values = traced_region(), dict[Node, Node]()
    for traced, outer in rows.items():
        region.bind(traced, inner := argument(outer.shape[1:], outer.dtype, EDGE))
        values[inner] = outer
    kernel = Kernel((), edge_outputs=region.translate(results))
    values |= {inner: outer for (outer, _), inner in region.inputs.items()}
    return message(kernel, values, one_row)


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
    floats = [each.dtype for each in messages if each.dtype.kind == "f"]
    if not floats or not isinstance(aggregate, Tensor):
        return aggregate
    dtype, node = max(floats, key=lambda each: each.itemsize), aggregate.node
    was_widened = isinstance(reducer, OnlineSoftmaxReducer) or (
        dtype == "float16" and node.dtype == FLOAT32
    )
    return wrap(ew.cast(node, dtype)) if was_widened else aggregate


def reducer_folds(
    reducer: Reducer, messages: Sequence[Node], region: Rowwise, rows: int
) -> tuple[tuple[Fold, ...], Packer]:
    """The reducer's folds over one edge's `messages`, and what makes its state of their parts."""
    widened = [ew.cast(each, FLOAT32) if each.dtype == "float16" else each for each in messages]
    state = reducer.lift(*map(wrap, widened))
    lifted, packed = [as_operand(part) for part in parts_of(state)], packer(state)
    if not isinstance(reducer, PlainReducer):
        return (_general_fold(reducer, lifted, widened[0], packed, region, rows),), packed
    per_edge = region.translate(part for part in lifted if isinstance(part, Node))
    return tuple(map(Fold.of, reducer.parts, per_edge)), packed


def _general_fold(
    reducer: Reducer,
    lifted: Sequence[Operand],
    first_message: Node,
    packed: Packer,
    region: Rowwise,
    rows: int,
) -> Fold:
    identity = [as_operand(part) for part in parts_of(reducer.identity())]
    _check_arity(reducer, "identity", identity, lifted)
    if reducer.associative and any(map(_is_learned, identity)):
        raise TypeError(
            f"the identity of {reducer.name} requires a gradient, but an associative reducer "
            "starts each block of edges from it; set associative = False"
        )
    # A number, such as a count of 1, stands for that number at each element of the message.
    like = next((x for x in lifted if isinstance(x, Node) and x.traced), first_message)
    forms = [_form(part, start, like) for part, start in zip(lifted, identity, strict=True)]
    for _ in range(_SHAPE_ROUNDS):
        left, right = (
            [placeholder(shape[1:], dtype, STATE) for shape, dtype in forms] for _ in "lr"
        )
        sides = [packed([wrap(part) for part in side]) for side in (left, right)]
        combined = [as_operand(part) for part in parts_of(reducer.combine(*sides))]
        _check_arity(reducer, "combine", combined, lifted)
        grown = [_form(new, old, old) for new, old in zip(combined, left, strict=True)]
        if grown == forms:
            break
        forms = grown
    else:
        raise TypeError(f"combine() of {reducer.name} keeps changing the shape of the state")

    def per_row(parts: Sequence[Operand]) -> Nodes:
        return region.translate(ew.conform(x, *form) for x, form in zip(parts, forms, strict=True))

    state, other = (
        tuple(argument(x.shape[1:], x.dtype, STATE) for x in side) for side in (left, right)
    )
    for traced, inner in zip(left + right, state + other, strict=True):
        region.bind(traced, inner)
    merged, sent = per_row(combined), per_row(lifted)
    step = substitute(merged, dict(zip(other, sent, strict=True)))
    is_closed = set(region.inputs.values()).isdisjoint(ordered(merged))
    merge = Merge.widened(state, other, merged) if reducer.associative and is_closed else None
    initial = list(per_row(identity))
    for index, (part, like) in enumerate(zip(identity, state, strict=True)):
        if _is_learned(part):  # each row gets a copy, whose gradient is where the scan ends
            copies = ew.conform(part, (rows, *like.shape), like.dtype)
            initial[index] = region.inputs[copies, DST] = argument(like.shape, like.dtype, DST)
    if isinstance(reducer, OnlineSoftmaxReducer):
        # A finite start, so that masking scores with -inf never computes inf - inf.
        initial[0] = full_like(state[0], float(np.finfo(state[0].dtype).min))
        return Fold("softmax", state, tuple(initial), step, sent[::2], merge, commutative=True)
    return Fold("scan", state, tuple(initial), step, (), merge, bool(reducer.commutative))


def _is_learned(part: Operand) -> bool:
    return isinstance(part, Node) and part.requires_grad


def _form(value: Operand, start: Operand, like: Node) -> tuple[tuple[int, ...], NumpyDType]:
    """The shape and dtype of a part of the state."""
    has_rows = isinstance(value, Node) and value.shape[:1] == (TRACED_ROWS,)
    shape = ew.common_shape(
        "the reducer's state", [value, start] if has_rows else [value, start, like]
    )
    dtype = ew.common_dtype([value, start])
    if not isinstance(value, Node) and dtype.kind == like.dtype.kind == "f":
        dtype = ew.common_dtype([like, start])
    return shape, dtype


def _check_arity(
    reducer: Reducer, method: str, parts: Sequence[object], lifted: Sequence[object]
) -> None:
    if len(parts) != len(lifted):
        raise TypeError(
            f"{method}() of {reducer.name} gives a state of {len(parts)} values, "
            f"but lift() gives {len(lifted)}"
        )


def _pruning(reducer: Reducer, fold: Fold) -> Pruning | None:
    if isinstance(reducer, OnlineSoftmaxReducer) and reducer.block_prune_threshold is not None:
        return Pruning(fold.messages[0], fold.state[0], reducer.block_prune_threshold)
    return None
