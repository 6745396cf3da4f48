"""A small function of Torch tensors whose forward and backward are each bound once, as regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tiga.borrowed import lend_torch, snapshot, uninterrupted
from tiga.compiler import autodiff
from tiga.compiler.ir import Node, Nodes, Region, argument_like, ordered
from tiga.compiler.ops.views import checkpoint
from tiga.dtypes import CPU
from tiga.paging.execution.interpreter import Run
from tiga.paging.execution.realize import bytes_in
from tiga.paging.execution.records import remember
from tiga.paging.execution.regions import BoundRegion
from tiga.paging.execution.replay import Replay
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import ExecutionScope
from tiga.storage.rows import InMemory, RowSource
from tiga.tensors.operands import source_leaf, torch_sink
from tiga.tensors.torch_bridge import differentiate
from tiga.torch_tools import refuse_transforms

Tensors = tuple[torch.Tensor, ...]
Build = Callable[[Sequence[Node], Any], Nodes]
"""The function as an expression of some inputs, whose passes are reported to an observer."""


class TorchRegions:
    """`inputs` stand for the tensors. Forward also returns the values that backward needs."""

    def __init__(self, build: Build, inputs: Sequence[Node], scope: ExecutionScope) -> None:
        self._build, self.inputs, self.scope = build, inputs, scope
        self.roots = roots = build(inputs, None)
        seeds = [(x, argument_like(x)) for x in roots if x.requires_grad]
        wanted = [x for x in inputs if x.requires_grad]
        # To compute a result again would read fields that the caller is free to change by then.
        found, _, _ = autodiff.gradients(seeds, wanted, "auto", has_value=roots.__contains__)
        gradients = {x: each for x, each in zip(wanted, found, strict=True) if each}
        needed = ordered(gradients.values(), lambda node: node.op is checkpoint)
        saved = [x for x in needed if x.op is checkpoint]
        self._saved = [x.args[0] for x in saved]
        self.forward = _Reusable(inputs, roots, self._saved, scope)
        arguments = [*inputs, *saved, *(cotangent for _, cotangent in seeds)]
        self.backward = _Reusable(arguments, [*gradients.values()], [], scope)
        self._requires_grad = bool(wanted)
        self.has_gradient = [x in gradients for x in inputs]
        # The derivative of a saved value, in a second backward, may read any input.
        self.is_needed_later = [x in needed or bool(saved) for x in inputs]

    def __call__(self, tensors: Sequence[torch.Tensor], observer: Any) -> Tensors:
        sources = list(map(lend_torch, tensors))
        if not self._requires_grad:
            return self.forward(sources, observer)[0]
        refuse_transforms()
        return _Function.apply((self, sources, observer), *tensors)  # type: ignore[no-untyped-call, no-any-return]

    def rebuilt(self, leaves: Sequence[Node], saved: Sequence[RowSource], observer: Any) -> Nodes:
        """One call as an expression, with the values that its forward saved."""
        roots = self._build(leaves, observer)
        twins = dict(zip(ordered(self.roots), ordered(roots), strict=True))
        for node, value in zip(self._saved, saved, strict=True):
            if node not in twins:  # a result of the pass that only the gradient reads
                twins[node] = node.with_args((twins[node.args[0]],))
            remember(twins[node], value)
        return roots


class _Reusable:
    """A region that any thread may run. Each takes a bound form of it, and puts it back."""

    def __init__(
        self,
        arguments: Sequence[Node],
        roots: Sequence[Node],
        saved: Sequence[Node],
        scope: ExecutionScope,
    ) -> None:
        self._region, self._scope = Region.around(arguments, [*roots, *saved]), scope
        self._roots, self._saved = roots, saved
        self._nbytes = bytes_in(ordered(self._region.results)) or 0
        self._idle: list[tuple[BoundRegion, Replay | None]] = []

    def __call__(self, arguments: list[RowSource], observer: Any) -> tuple[Tensors, list[Any]]:
        """The roots, and the saved values."""
        sinks, tensors, saved = list[Any](), [], []
        for root in self._roots:
            sink, tensor = torch_sink(root.shape, root.dtype, CPU, self._scope.memory)
            sinks.append(sink)
            tensors.append(tensor)
        for node in self._saved:
            saved.append(InMemory(np.empty(node.shape, node.dtype)))
        sinks += saved
        try:
            bound, replay = self._idle.pop()
        except IndexError:
            bound, replay = None, None
        if not (replay and replay(arguments + sinks, self._scope, observer)):
            with Job(self._scope, self._nbytes, "repeated call"):
                bound = bound or BoundRegion(self._region, Run("", ()))
                bound.run_once(arguments, sinks, observer)
            replay = Replay.of(bound)
        assert bound
        self._idle.append((bound, replay))
        return tuple(tensors), saved


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[TorchRegions, list[RowSource], Any], *tensors: torch.Tensor
    ) -> Tensors:
        regions, sources, observer = call
        kept = sources.copy()
        for place, is_needed in enumerate(regions.is_needed_later):
            if is_needed:
                kept[place] = snapshot(kept[place])
        results, saved = regions.forward(sources, observer)
        ctx.call = regions, observer, tensors, kept, saved
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @uninterrupted
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        regions, observer, tensors, kept, saved = ctx.call
        arguments = kept + saved
        is_plain = True in regions.has_gradient and not torch.is_grad_enabled()
        for root, cotangent in zip(regions.roots, cotangents, strict=True):
            if root.requires_grad:
                is_plain &= type(cotangent) is torch.Tensor and cotangent.layout is torch.strided
                arguments += [lend_torch(cotangent)] if is_plain and cotangent is not None else []
        if is_plain:
            found = iter(regions.backward(arguments, observer.backward)[0])
            return None, *(next(found) if has else None for has in regions.has_gradient)
        # The region is for a first derivative, from an ordinary cotangent for every result.
        leaves = [
            source_leaf(x, like.requires_grad) for x, like in zip(kept, regions.inputs, strict=True)
        ]
        captured = [
            (x, leaf) for x, leaf in zip(tensors, leaves, strict=True) if leaf.requires_grad
        ]
        roots = regions.rebuilt(leaves, saved, observer)
        gradients = iter(differentiate(roots, cotangents, captured, regions.scope))
        return None, *(next(gradients) if leaf.requires_grad else None for leaf in leaves)
