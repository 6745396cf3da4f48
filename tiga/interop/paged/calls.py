"""The results of a message-passing call for Torch: ordinary if they fit, and otherwise paged."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tiga.borrowed import check_intact, is_lent, uninterrupted
from tiga.compiler.autodiff import backpropagate
from tiga.compiler.ir import RESULT, Node, Region, argument_like, ordered, substitute
from tiga.compiler.ops import views
from tiga.dtypes import category
from tiga.interop.paged.crossing import as_paged_gradient, empty_beside, to_paged, watch_leaf
from tiga.interop.paged.elements import compute, copied, is_small
from tiga.interop.paged.tensor import PagedTensor, node_of, scope_for
from tiga.paging.execution.records import has_value, leaf, record, value_of
from tiga.paging.outputs import fit_the_caller
from tiga.storage.memory.scope import ExecutionScope
from tiga.storage.strided import underlying
from tiga.tensors.operands import torch_inputs_of
from tiga.tensors.torch_bridge import Captured, run
from tiga.tensors.values import scope_of
from tiga.torch_tools import refuse_recording, refuse_transforms


def results(
    roots: Sequence[Node], captured: Captured, scope: ExecutionScope
) -> tuple[torch.Tensor, ...]:
    """The roots as Torch tensors. `captured` has the call's Torch inputs, with their leaves."""
    for tensor, _ in captured:
        if type(tensor) is PagedTensor:
            return _paged(roots, captured, scope)
    if fit_the_caller(roots, scope.memory):
        return run(roots, captured, scope)
    paged = _paged(roots, captured, scope)
    compute([x.elements.node for x in paged])  # as any call on ordinary tensors is
    return paged


def program_results(roots: Sequence[Node], scope: ExecutionScope) -> tuple[torch.Tensor, ...]:
    """`results`, for a program's values, whose Torch inputs were taken earlier."""
    paged = [pair for pair in torch_inputs_of(roots) if type(pair[0]) is PagedTensor]
    return results(roots, paged, scope)


def as_torch(node: Node) -> torch.Tensor:
    """A paged tensor. Gradients reach the Torch inputs of a program, and nothing else."""
    scope = scope_of(node)
    if torch_inputs_of([node]):
        return _paged([node], (), scope)[0]
    is_computed = not has_value(node)
    node = views.detach(node) if node.requires_grad else node
    with scope.activated():
        return PagedTensor.of(node, scope=scope if is_computed else None)


@uninterrupted
def _paged(
    roots: Sequence[Node], captured: Captured, scope: ExecutionScope
) -> tuple[PagedTensor, ...]:
    refuse_recording()
    refuse_transforms()
    nodes = set(ordered(roots))
    inputs = {x: tensor for tensor, x in (*torch_inputs_of(roots), *captured) if x in nodes}
    scope = scope if scope.explicit else scope_for(x for x, _ in captured if type(x) is PagedTensor)
    with scope.activated(), torch._C.DisableTorchFunctionSubclass():
        values = {x: _lasting(x, tensor) for x, tensor in inputs.items()}
        like = empty_beside(PagedTensor.of(roots[0], _torch_device(captured), scope))
        wanted = {
            values[x]: _entered(t, values[x], like) for x, t in inputs.items() if x.requires_grad
        }
        return _apply(_rebuilt(roots, values), wanted, like)


def _torch_device(captured: Captured) -> torch.device | None:
    return next((tensor.device for tensor, _ in captured if tensor.ndim), None)


def _lasting(node: Node, tensor: torch.Tensor) -> Node:
    """The leaf of an input, without a gradient of Tiga's. A small ordinary tensor is copied."""
    check_intact(value_of(node))
    if is_lent(value_of(node)) and is_small(node.nbytes) and type(tensor) is not PagedTensor:
        return views.alias(copied(tensor))
    return leaf(value_of(node), node.device)


def _entered(tensor: torch.Tensor, value: Node, like: PagedTensor) -> PagedTensor:
    if not isinstance(tensor, PagedTensor):
        return to_paged(tensor, [like], value)
    if tensor.is_leaf:
        watch_leaf(tensor)
    return tensor


def _rebuilt(roots: Sequence[Node], values: Mapping[Node, Node]) -> list[Node]:
    """Over other leaves, and without Tiga's own history, which would keep all values alive."""

    def is_given(node: Node) -> bool:
        return node in values or not node.args or (has_value(node) and not node.requires_grad)

    rebuilt = dict(values)
    for node in ordered(roots, is_given):
        if is_given(node):
            rebuilt.setdefault(
                node, leaf(value_of(node), node.device) if node.requires_grad else node
            )
        else:
            args = tuple(map(rebuilt.__getitem__, node.args))
            rebuilt[node] = node if args == node.args else node.with_args(args)
    return [rebuilt[root] for root in roots]


def _apply(
    roots: Sequence[Node], inputs: Mapping[Node, PagedTensor], like: PagedTensor
) -> tuple[PagedTensor, ...]:
    return _Expression.apply(tuple(roots), tuple(inputs), like, *inputs.values())  # type: ignore[no-untyped-call, no-any-return]


class _Gradient:
    """The gradient of an expression, for cotangents that are yet to come.

    It is worked out before the expression runs, and refers only to the values that it needs, so
    that the others are freed.
    """

    def __init__(self, roots: Sequence[Node], inputs: Sequence[Node]) -> None:
        forward = set(ordered(roots, has_value))
        self._seeds = [argument_like(root) for root in roots]
        pairs = zip(roots, self._seeds, strict=True)
        found = backpropagate([pair for pair in pairs if category(pair[0].dtype) in "fc"], inputs)
        self.reaches = [each is not None for each in found]
        self._roots = [each for each in found if each is not None]
        nodes = ordered(self._roots, lambda x: x in inputs or has_value(x))
        _compute_with_their_pass([x for x in nodes if x.op is RESULT and x.args[0] in forward])
        # For a second derivative: a copy that never runs, and so never forgets its arguments.
        fixed = {x for x in nodes if x in inputs or has_value(x)}
        fixed |= {
            x
            for x in nodes
            if x.op is RESULT and x.args[0] in forward and category(x.dtype) in "bi"
        }
        self.reads = [x for x in ordered(self._roots, fixed.__contains__) if x in fixed]
        self._copy = Region.around([*self.reads, *self._seeds], self._roots)

    def of(self, cotangents: Sequence[Node], with_history: bool) -> Sequence[Node]:
        if with_history:
            return self._copy(*self.reads, *cotangents)
        return substitute(self._roots, dict(zip(self._seeds, cotangents, strict=True)))


def _compute_with_their_pass(states: Sequence[Node]) -> None:
    """A reducer's states that the gradient reads, such as the counts of a mean, are kept."""
    for bundle in {state.args[0] for state in states}:
        its = [weakref.ref(state) for state in states if state.args[0] is bundle]
        record(bundle).companions = lambda its=its: [x for each in its if (x := each())]


class _Expression(torch.autograd.Function):
    """Tiga's nodes as one step of Torch's autograd. Both directions are lazy."""

    @staticmethod
    def forward(
        ctx: Any,
        roots: Sequence[Node],
        inputs: Sequence[Node],
        like: PagedTensor,
        *tensors: PagedTensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        scope = scope_for([like])
        if any(ctx.needs_input_grad):
            gradient, ctx.like = _Gradient(roots, inputs), like
            ctx.forms = [(root.shape, root.dtype) for root in roots]
            read = [(x, t) for x, t in zip(inputs, tensors, strict=True) if x in gradient.reads]
            ctx.saved_inputs = [gradient.reads.index(x) for x, _ in read]
            ctx.gradient = gradient
            ctx.save_for_backward(*(t for _, t in read))
        results = tuple(PagedTensor.of(root, like.device, scope) for root in roots)
        if any(map(_borrows, ordered(roots, has_value))):  # the caller may change it afterwards
            compute(roots)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved, gradient, like = ctx.saved_tensors, ctx.gradient, ctx.like
        if gradient is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time; pass retain_graph=True"
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.gradient = None
        with scope_for([like]).activated(), torch._C.DisableTorchFunctionSubclass():
            given = [as_paged_gradient(each, like) for each in cotangents]
            seeds = [
                views.alias(views.constant(0, *form) if each is None else node_of(each))
                for each, form in zip(given, ctx.forms, strict=True)
            ]
            has_history = torch.is_grad_enabled()
            inputs = {gradient.reads[i]: x for i, x in zip(ctx.saved_inputs, saved, strict=True)}
            inputs |= {seed: x for seed, x in zip(seeds, given, strict=True) if x is not None}
            roots = gradient.of(seeds, has_history)
            if has_history and roots:
                found = iter(_apply(roots, inputs, like))
            else:
                found = (PagedTensor.of(x, like.device, scope_for([like])) for x in roots)
            return None, None, None, *[next(found) if each else None for each in gradient.reaches]


def _borrows(node: Node) -> bool:
    """Whether it is a snapshot of the caller's memory."""
    return has_value(node) and getattr(underlying(value_of(node)), "guard", None) is not None
