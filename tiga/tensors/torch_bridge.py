"""Running an expression at once for Torch, with a backward that runs its native gradient."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tiga.borrowed import ChangedError, check_intact, uninterrupted
from tiga.compiler.ir import Node, ordered
from tiga.dtypes import CPU
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import has_value, record, remember, value_of
from tiga.storage.memory.scope import ExecutionScope
from tiga.storage.strided import underlying
from tiga.tensors.backward import gradients
from tiga.tensors.operands import torch_inputs_of, torch_sink, torch_source
from tiga.tensors.tracing import Trace
from tiga.torch_tools import refuse_transforms

Captured = Sequence[tuple[torch.Tensor, Node]]


@uninterrupted
def run(
    roots: Sequence[Node], captured: Captured, scope: ExecutionScope
) -> tuple[torch.Tensor, ...]:
    """The roots as Torch tensors. `captured` has the call's own Torch inputs, with their leaves."""
    if not torch.is_grad_enabled():
        return _computed(roots, scope)
    wanted = {leaf: tensor for tensor, leaf in captured if leaf.requires_grad}
    for tensor, leaf in torch_inputs_of(roots):
        if leaf.requires_grad and leaf not in wanted:
            check_intact(value_of(leaf))  # a change in place would have given it another history
            wanted[leaf] = tensor
    if not wanted:
        return _computed(roots, scope)
    refuse_transforms()
    return _Native.apply(tuple(roots), tuple(wanted), scope, *wanted.values())  # type: ignore[no-untyped-call, no-any-return]


def differentiate(
    roots: Sequence[Node],
    cotangents: Sequence[torch.Tensor | None],
    captured: Captured,
    scope: ExecutionScope,
) -> list[torch.Tensor | None]:
    """The gradient of each captured tensor, if it has one."""
    trace, pairs = Trace(), zip(roots, cotangents, strict=True)
    seeds = [(root, trace.capture(_dense(each))) for root, each in pairs if each is not None]
    found, _ = gradients(seeds, [leaf for _, leaf in captured])
    wanted = [each for each in found if each is not None]
    results = iter(run(wanted, [*captured, *trace.captured.values()], scope) if wanted else ())
    return [None if each is None else next(results) for each in found]


def _computed(roots: Sequence[Node], scope: ExecutionScope) -> tuple[torch.Tensor, ...]:
    places = {x: torch_sink(x.shape, x.dtype, x.device or CPU, scope.memory) for x in roots}
    for root in places:
        its = record(root)
        its.scope = its.scope or scope
    realize(list(places), {root: sink for root, (sink, _) in places.items()})
    results = [places[root][1] for root in roots]
    return tuple(x.clone() if roots.index(roots[i]) < i else x for i, x in enumerate(results))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _dense(cotangent: torch.Tensor) -> torch.Tensor:
    return cotangent if cotangent.layout is torch.strided else cotangent.to_dense()


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        roots: Sequence[Node],
        leaves: Sequence[Node],
        scope: ExecutionScope,
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        read = [underlying(value_of(x)) for x in ordered(roots) if has_value(x)]
        ctx.writes = [(weakref.ref(source), source.writes) for source in read]
        results = _computed(roots, scope)
        ctx.roots, ctx.scope, ctx.captured = roots, scope, list(zip(tensors, leaves, strict=True))
        ctx.results = [(torch_source(x), x.detach(), _version(x)) for x in results]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @uninterrupted
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if any((x := source()) and x.writes != count for source, count in ctx.writes):
            raise ChangedError(
                "a tile was stored into a tensor that this gradient needs; store it afterwards"
            )
        for root, (source, result, version) in zip(ctx.roots, ctx.results, strict=True):
            # A result that has been changed in place is computed again, if it is needed.
            if _version(result) == version and not has_value(root):
                remember(root, source)
        return None, None, None, *differentiate(ctx.roots, cotangents, ctx.captured, ctx.scope)
