"""A Tiga expression as one step of Torch's autograd, lazy in both directions."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tiga.compiler.autodiff import backpropagate
from tiga.compiler.ir import RESULT, Node, Region, argument_like, ordered, substitute
from tiga.compiler.ops import views
from tiga.dtypes import category
from tiga.interop.paged.crossing import as_paged_gradient
from tiga.interop.paged.elements import compute
from tiga.interop.paged.tensor import PagedTensor, node_of, scope_for
from tiga.paging.execution.records import has_value, record, value_of
from tiga.storage.strided import underlying


def as_one_step(
    roots: Sequence[Node], inputs: Mapping[Node, PagedTensor], like: PagedTensor
) -> tuple[PagedTensor, ...]:
    """The roots as paged tensors beside `like`. Their gradients go to the tensors of `inputs`."""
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
        states = [x for x in nodes if x.op is RESULT and x.args[0] in forward]
        _compute_with_their_pass(states)
        # For a second derivative: a copy that never runs, and so never forgets its arguments.
        fixed = {x for x in nodes if x in inputs or has_value(x)}
        fixed |= {x for x in states if category(x.dtype) in "bi"}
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
                found = iter(as_one_step(roots, inputs, like))
            else:
                found = (PagedTensor.of(x, like.device, scope_for([like])) for x in roots)
            return None, None, None, *[next(found) if each else None for each in gradient.reaches]


def _borrows(node: Node) -> bool:
    """Whether it is a snapshot of the caller's memory."""
    return has_value(node) and getattr(underlying(value_of(node)), "guard", None) is not None
