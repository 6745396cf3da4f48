"""Building the expressions of edge values, and running them as kernels."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from tiga.borrowed import check_intact, uninterrupted
from tiga.compiler.ir import TRACED_ROWS, Node, ordered, substitute
from tiga.compiler.kernel import DST, EDGE, SRC
from tiga.compiler.ops import indexing, views
from tiga.compiler.rowwise import each_row, placeholder
from tiga.dtypes import CPU, Device, as_dtype
from tiga.interop import paged
from tiga.interop.paged.elements import is_small
from tiga.interop.traced import TracedTensor
from tiga.messages.edges import map_edges
from tiga.messages.passing import MessagePassing
from tiga.messages.reducers import Reducer
from tiga.paging.execution.records import value_of
from tiga.pyg.edges import SOURCE, TARGET, Edges
from tiga.pyg.tensors import Deferred, EdgeValue, refusal
from tiga.storage.memory.scope import current_scope
from tiga.tensors.creation import arange, check_device, full
from tiga.tensors.functions import maximum
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor, as_node, wrap
from tiga.tensors.tracing import Trace

paging_on: ContextVar[Device | None] = ContextVar("paging_on", default=None)
"""Where the running layer's paged tensors are computed, if it has any."""

_ROLES = SRC, DST
_OPPOSITE = {SRC: DST, DST: SRC, EDGE: EDGE}


@dataclass(frozen=True, eq=False)
class _Field:
    """What a placeholder stands for. Without `values`, it is the numbers of the nodes."""

    role: str
    values: torch.Tensor | Tensor | None
    version: int = 0
    index: Tensor | None = None  # the row of `values` for each edge, if they are in another order


_fields: weakref.WeakKeyDictionary[Node, _Field] = weakref.WeakKeyDictionary()
_parameters: weakref.WeakKeyDictionary[Node, torch.Tensor] = weakref.WeakKeyDictionary()


def version(values: object) -> int:
    """How often Torch has seen them change in place."""
    if not isinstance(values, torch.Tensor) or isinstance(values, Deferred):
        return 0
    return 0 if values.is_inference() else values._version


def native_device(device: torch.device) -> Device:
    return paging_on.get() or check_device(str(device))


@uninterrupted
def computed(function: Callable[..., Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """A native function of Torch tensors, with their gradients, and paged if it does not fit."""
    trace = Trace()
    result = function(*(wrap(trace.capture(each)) for each in tensors))
    return paged.results([result.node], list(trace.captured.values()), current_scope())[0]


def in_torch(value: torch.Tensor | Tensor) -> torch.Tensor:
    """Beside paged tensors a value is paged too, since an ordinary one is outside the budget."""
    if isinstance(value, torch.Tensor):
        return value
    device = paging_on.get()
    if device is None or (device is CPU and is_small(value.nbytes)):
        return computed(lambda: value)
    return value.as_torch()


# Building.


def _leaf(
    edges: Edges, field: _Field, device: torch.device, wanted: bool | None = None
) -> EdgeValue:
    values = field.values
    if values is None:
        node = placeholder((), as_dtype(torch.int64).dtype, field.role)
    else:
        wanted = torch.is_grad_enabled() and (values.requires_grad if wanted is None else wanted)
        node = placeholder(values.shape[1:], as_dtype(values.dtype).dtype, field.role, wanted)
    _fields[node] = replace(field, version=version(values))
    return EdgeValue.of(edges, TracedTensor(node), device)


def end_of(edges: Edges, end: int, device: torch.device) -> EdgeValue:
    """`edge_index[end]`."""
    value = _leaf(edges, _Field(_ROLES[end], None), device)
    value.tag = "end", end
    return value


def gathered(edges: Edges, end: int, rows: torch.Tensor, wanted: bool | None = None) -> EdgeValue:
    """`rows[edge_index[end]]`. For deferred rows, `wanted` says if they will take a gradient."""
    return _leaf(edges, _Field(_ROLES[end], rows), rows.device, wanted)


def given(edges: Edges, rows: torch.Tensor) -> EdgeValue:
    """A tensor that has a row for each edge, in the caller's order."""
    if (known := sorted_rows(edges, rows)) is not None:
        return own(edges, known, rows.device)
    return _leaf(edges, _Field(EDGE, rows, index=edges.order), rows.device)


def own(edges: Edges, rows: Tensor, device: torch.device) -> EdgeValue:
    """A native tensor that has a row for each edge, in the order of `edges` themselves."""
    return _leaf(edges, _Field(EDGE, rows), device)


def note_sorted(rows: torch.Tensor, edges: Edges, in_own_order: Tensor) -> None:
    """Kernels over `edges` may read `in_own_order` for `rows`, until those are changed."""
    rows._sorted_by_tiga = in_own_order, version(rows), edges  # type: ignore[attr-defined]


def sorted_rows(edges: Edges, rows: Any) -> Tensor | None:
    """What `note_sorted` was told of them, if that still holds."""
    known = getattr(rows, "_sorted_by_tiga", None)
    holds = known and known[1:] == (version(rows), edges) and not rows.requires_grad
    return known[0] if known and holds else None


def constant(edges: Edges, fill: Any, like: torch.Tensor) -> EdgeValue:
    shape, dtype = (TRACED_ROWS, *like.shape[1:]), as_dtype(like.dtype).dtype
    with Trace(in_torch=True).running("a constant", edges.count):
        traced = TracedTensor(views.constant(fill, shape, dtype))
    return EdgeValue.of(edges, traced, like.device)


def traced_call(edges: Edges, device: torch.device, call: Callable[[], Any], name: str) -> Any:
    """The result of a call on traced values. The Torch tensors that it uses are parameters."""
    trace = Trace(in_torch=True, device=native_device(device))
    with trace.running(name, edges.count):
        result = call()
    _parameters.update({leaf: tensor for tensor, leaf in trace.captured.values()})
    return result


def moved(value: EdgeValue, edges: Edges, *, reverses: bool = False) -> EdgeValue:
    """The same expression on a set that was derived from its own."""
    if edges is value.edges:
        return value
    value.check_history()
    nodes = ordered([value.traced.node])
    if any(node.op is each_row for node in nodes):  # random draws go by an edge's place in its set
        return moved(given(value.edges, materialized(value)), edges, reverses=reverses)
    fresh = {}
    for old in filter(_fields.__contains__, nodes):
        field = _fields[old]
        if field.role == EDGE:
            origin = maximum(edges.origin, 0)
            field = replace(
                field, index=origin if field.index is None else field.index.gather(origin)
            )
        elif reverses:
            field = replace(field, role=_OPPOSITE[field.role])
        fresh[old] = placeholder(old.shape[1:], old.dtype, field.role, old.requires_grad)
        _fields[fresh[old]] = field
    (node,) = substitute([value.traced.node], fresh)
    result = EdgeValue.of(edges, TracedTensor(node), value.device)
    if value.end is not None:
        result.tag = "end", value.end ^ reverses
    return result


# Running.


class _Call:
    """The graph, the fields and the edge function that compute some values of the same edges."""

    def __init__(self, values: Sequence[EdgeValue], num_dst: int | None = None) -> None:
        for value in values:
            value.check_history()
        self._roots = [value.traced.node for value in values]
        leaves = [node for node in ordered(self._roots) if not node.args]
        self._parameters = {node: _parameters[node] for node in leaves if node in _parameters}
        for node in self._parameters:
            check_intact(value_of(node))
        fields = {node: _fields[node] for node in leaves if node in _fields}
        edges, device = values[0].edges, native_device(values[0].device)
        counts = {SRC: edges.relation.num_src, DST: edges.relation.num_dst}
        counts |= {x.role: x.values.shape[0] for x in fields.values() if x.values is not None}
        counts |= {} if num_dst is None else {DST: num_dst}
        self.graph = edges.graph(counts[SRC], counts[DST], device)
        self.fields: dict[str, Any] = {SRC: {}, DST: {}, EDGE: {}}
        self._names: dict[Node, tuple[str, str]] = {}
        seen: dict[tuple[str, int, int], str] = {}
        for node, field in fields.items():
            key, named = (field.role, id(field.values), id(field.index)), self.fields[field.role]
            if key not in seen:
                seen[key] = f"field{len(seen)}"
                named[seen[key]] = _rows(field, edges, counts.get(field.role, 0), device)
            self._names[node] = field.role, seen[key]

    def edge(self, src: Any, dst: Any, edge: Any) -> list[Tensor]:
        by_role = {SRC: src, DST: dst, EDGE: edge}
        real = {node: by_role[role][name].node for node, (role, name) in self._names.items()}
        real |= {node: as_node(tensor) for node, tensor in self._parameters.items()}
        real = {old: new if old.requires_grad else views.detach(new) for old, new in real.items()}
        return list(map(wrap, substitute(self._roots, real)))


def _rows(field: _Field, edges: Edges, count: int, device: Device) -> Any:
    values, index = field.values, field.index
    if values is None:
        return arange(count, device=device)
    if version(values) != field.version:
        raise refusal(
            "a tensor was changed in place after its rows were taken for the edges, but before "
            "they were aggregated; change a clone of it"
        )
    if isinstance(values, Deferred):
        values = values.made()
    if isinstance(values, Tensor):
        return (values if index is None else values.gather(index)).to(device)
    if index is not None:
        return computed(lambda rows: rows.gather(index.to(device)), values)
    if field.role == EDGE or len(values) == count:
        return values
    edges.check_nodes(_ROLES.index(field.role), len(values))  # so the last rows are not used
    lacking = max(count - len(values), 0)
    return computed(lambda rows: wrap(views.pad(rows.node, 0, 0, lacking))[:count], values)


class _Aggregate(MessagePassing):
    def __init__(self, reducer: Reducer, call: _Call) -> None:
        self.reducer, self._call = reducer, call

    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        return self.reducer(*self._call.edge(src, dst, edge))


def reduced(reducer: Reducer, messages: Sequence[EdgeValue], end: int, count: int) -> torch.Tensor:
    """The messages reduced for each of the `count` nodes at that end of the edges."""
    if end == SOURCE:
        edges = messages[0].edges.reversed()
        return reduced(reducer, [moved(x, edges, reverses=True) for x in messages], TARGET, count)
    call = _Call(messages, count)
    return in_torch(_Aggregate(reducer, call)(call.graph, **call.fields))


def in_own_order(value: EdgeValue) -> torch.Tensor:
    call = _Call([value])
    return in_torch(map_edges(lambda *roles: call.edge(*roles)[0], call.graph, **call.fields))


def materialized(value: EdgeValue) -> torch.Tensor:
    """The elements, in the caller's order."""
    field, edges = _fields.get(value.traced.node), value.edges
    is_as_given = field and field.role == EDGE and field.index is edges.order
    if field and is_as_given and is_torch(field.values) and version(field.values) == field.version:
        return field.values
    rows = in_own_order(value)
    return rows if edges.order is None else computed(lambda x: in_given_order(edges, x), rows)


def in_given_order(edges: Edges, rows: Tensor) -> Tensor:
    if edges.order is None:
        return rows
    inverse = indexing.segment_sum(
        arange(edges.count, device=CPU).node, edges.order.node, edges.count
    )
    index = wrap(inverse)  # `to` would sort now, and a loader never needs it
    return rows.gather(index if rows.device is CPU else index.to(rows.device))


def filled(
    shape: Sequence[int], fill: Any, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return in_torch(full(shape, fill, dtype=as_dtype(dtype), device=native_device(device)))
