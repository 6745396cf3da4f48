"""A call as IR: traced now or, if its functions are pure, copied from an earlier trace."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tiga.compiler.ir import Node, Nodes, argument_like, ordered
from tiga.compiler.message import Counts, Pass, Traversal
from tiga.compiler.ops.views import checkpoint
from tiga.compiler.printing import outline
from tiga.messages import purity
from tiga.messages.binding import Binding
from tiga.messages.capture import Captured, Inputs, capture
from tiga.messages.reducers import Reducer
from tiga.paging.execution.records import has_value
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor, as_node
from tiga.tensors.tracing import Trace


class Template(NamedTuple):
    """A trace over stand-ins for the fields and the graph, so that it holds no data."""

    fields: Nodes
    nodes: list[Node]  # all that is built on them, arguments first
    captured: Captured
    outline: list[Node]

    def on(self, fields: Sequence[Node], traversal: Traversal, observer: object) -> Captured:
        real = dict(zip(self.fields, fields, strict=True))
        roots, is_tuple, main = self.captured
        for node in self.nodes:
            attr = Pass(node.attr.kernel, traversal, observer) if node is main else node.attr
            args = tuple(map(real.__getitem__, node.args))
            real[node] = Node(node.op, args, node.shape, node.dtype, attr, node.device)
        return Captured(tuple(map(real.__getitem__, roots)), is_tuple, real[main])


_MOST_TEMPLATES = 256
_templates: dict[Hashable, Template | None] = {}


def traced_call(
    binding: Binding, trace: Trace, traversal: Traversal, observer: object
) -> tuple[Captured, list[Node], Template | None]:
    """Also a copy of the expression that can be kept for printing, and its template, if any."""
    inputs, fields = dict[str, dict[str, Node]](), list[Node]()
    for role, named in binding.fields.items():
        inputs[role] = {}
        for name, x in named.items():
            node = (
                x.node if isinstance(x, Tensor) else trace.capture(x) if is_torch(x) else as_node(x)
            )
            inputs[role][name] = node
            fields.append(node)
    if (key := _key(binding, fields, trace, traversal)) and key not in _templates:
        if len(_templates) >= _MOST_TEMPLATES:
            _templates.clear()
        _templates[key] = _template(binding, inputs, trace, traversal)
    if (template := _templates.get(key)) is None:
        captured = capture(binding, inputs, trace, traversal, observer)
        return captured, _outline(captured, fields), None
    return template.on(fields, traversal, observer), template.outline, template


def functions_key(binding: Binding) -> Hashable | None:
    """All that the trace depends on besides the graph and the fields, if that can be told."""
    reducer = binding.reducer
    if (
        binding.with_ghosts
        or binding.graph.geometry
        or type(reducer).__module__ != Reducer.__module__
    ):
        return None
    settings = vars(reducer).copy()
    settings.pop("parts", None)  # they follow from the rest
    parts = [
        purity.all_that_it_reads(binding.edge_function, 3, reducer),
        purity.all_that_it_reads(binding.node_function, 1, reducer),
        purity.as_key(
            [*settings.values(), *binding.edge_params.values(), *binding.node_params.values()]
        ),
    ]
    if None in parts:
        return None
    parts += type(reducer), *map(tuple, (settings, binding.edge_params, binding.node_params))
    if torch := sys.modules.get("torch"):
        parts.append(torch.get_default_dtype())
    return tuple(parts)


def _key(binding: Binding, fields: list[Node], trace: Trace, traversal: Traversal) -> Hashable:
    """All that the trace depends on, or None if that cannot be told."""
    if (functions := functions_key(binding)) is None:
        return None
    relation, device = traversal.relation, traversal.device
    parts = [functions, relation.num_src, relation.num_dst, relation.num_edges, *traversal[1:-1]]
    parts += device.type, device.index, trace.in_torch, *trace.modes
    for named in binding.fields.values():
        parts += tuple(named), tuple(map(type, named.values()))
    for x in fields:
        parts += x.shape, x.dtype, x.requires_grad, fields.index(x), x.device is None
    return tuple(parts)


def _template(
    binding: Binding, inputs: Inputs, trace: Trace, traversal: Traversal
) -> Template | None:
    """None if the functions make arrays of their own, which belong to one call's budget.

    Also if products moved to the nodes, since those may take further passes over the graph.
    """
    fields = [x for named in inputs.values() for x in named.values()]
    stand_ins = {x: argument_like(x, x.requires_grad) for x in fields}
    inputs = {role: {n: stand_ins[x] for n, x in named.items()} for role, named in inputs.items()}
    bare = traversal.over(Counts.of(traversal.relation), traversal.paging)
    captured, given = capture(binding, inputs, trace, bare, None), set(stand_ins.values())
    nodes = [x for x in ordered([captured.message, *captured.roots]) if x not in given]
    if any(has_value(x) or x.op is checkpoint for x in nodes):
        return None
    fields = [stand_ins[x] for x in fields]
    return Template(tuple(fields), nodes, captured, _outline(captured, fields))


def _outline(captured: Captured, fields: list[Node]) -> list[Node]:
    """From the kernel's inputs on, and with the products that were moved to the nodes."""
    given = {*fields, *(x for x in captured.message.args if x.op is not checkpoint)}
    return outline(captured.roots, lambda node: node in given or has_value(node))
