"""The steps of Torch's autograd between ordinary tensors and paged ones.

A backward pass over paged tensors only builds an expression. The gradients that must become
ordinary are noted as they arrive, and read when Torch has nothing else left to do. So one program
computes them all, and no pass runs twice for two of them.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import torch

from tiga.compiler.ir import Node
from tiga.compiler.ops.views import constant, full_like
from tiga.interop.paged.elements import Storage, compute, copied
from tiga.interop.paged.tensor import PagedTensor, device_of, scope_for
from tiga.storage.memory.scope import current_scope
from tiga.tensors.tensor import Tensor


class _Backward:
    """The gradients that one backward pass has yet to compute. Only Torch's engine holds it."""

    _running: ClassVar[weakref.WeakValueDictionary[int, _Backward]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.in_transit: list[Storage] = []  # on their way to ordinary tensors
        self.leaves: list[PagedTensor] = []

    @classmethod
    def current(cls) -> _Backward:
        if (found := cls._running.get(task := torch._C._current_graph_task_id())) is None:
            found = cls._running[task] = cls()
            torch.autograd.Variable._execution_engine.queue_callback(found.finish)
        return found

    def finish(self) -> None:
        gradients = [x.grad for x in self.leaves if isinstance(x.grad, PagedTensor)]
        storages = [*self.in_transit, *(x.elements.storage for x in gradients)]
        compute([each.value.node for each in storages])
        self.in_transit.clear()
        self.leaves.clear()

    def __del__(self) -> None:
        """After an error Torch keeps its waiting steps until the next pass, with their scratch."""
        for storage in self.in_transit:
            storage.value = Tensor(full_like(storage.value.node, 0))


def to_paged(
    tensor: torch.Tensor, others: Sequence[PagedTensor], value: Node | None = None
) -> PagedTensor:
    """An ordinary tensor as a paged one: its `value`, or else a copy. Its gradient is ordinary."""
    value = value or copied(tensor, device_of(others))
    paged: PagedTensor = _Page.apply(tensor, value, others[0].device)  # type: ignore[no-untyped-call]
    if step := paged.grad_fn:
        step._set_sequence_nr(0)  # type: ignore[attr-defined]  # Torch runs the highest first
        paged = _Note.apply(paged)  # type: ignore[no-untyped-call]
    return paged


def to_ordinary(tensors: Sequence[PagedTensor]) -> list[torch.Tensor]:
    """Ordinary copies, computed together, whose gradients are paged again."""
    compute([x.elements.storage.value.node for x in tensors])
    return [_Read.apply(x) for x in tensors]  # type: ignore[no-untyped-call]


def watch_leaf(leaf: PagedTensor) -> None:
    """Have its `grad` computed with the others. Left lazy, it would keep all their scratch."""
    if not vars(leaf).get("_is_watched"):
        vars(leaf)["_is_watched"] = True
        leaf.register_post_accumulate_grad_hook(_note_accumulated)  # type: ignore[no-untyped-call]


def _note_accumulated(leaf: PagedTensor) -> None:
    _Backward.current().leaves.append(leaf)


class _Page(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, value: Node, device: torch.device) -> PagedTensor:
        ctx.device = tensor.device
        ctx.set_materialize_grads(False)
        return PagedTensor.of(value, device, current_scope())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _Backward.current().finish()
        if isinstance(gradient, PagedTensor):
            gradient = _Read.apply(gradient)  # type: ignore[no-untyped-call]
        return None if gradient is None else gradient.to(ctx.device), None, None


class _Note(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: PagedTensor) -> PagedTensor:
        ctx.set_materialize_grads(False)
        return PagedTensor.of(tensor.elements.node, tensor.device, scope_for([tensor]))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if isinstance(gradient, PagedTensor):
            with torch._C.DisableTorchFunctionSubclass():
                gradient = own = cast(PagedTensor, gradient.clone())
            _Backward.current().in_transit.append(own.elements.storage)
        return gradient


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: PagedTensor) -> torch.Tensor:
        ctx.like = empty_beside(tensor)
        ctx.set_materialize_grads(False)
        return tensor.whole()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return as_paged_gradient(gradient, ctx.like)


def empty_beside(tensor: PagedTensor) -> PagedTensor:
    """What remembers a tensor's devices and scope, and keeps none of its values alive."""
    node = tensor.elements.storage.value.node
    empty = Node(constant, (), (0,), node.dtype, 0, node.device)
    return PagedTensor.of(empty, tensor.device, scope_for([tensor]))


def as_paged_gradient(gradient: torch.Tensor | None, like: PagedTensor) -> PagedTensor | None:
    if gradient is None or isinstance(gradient, PagedTensor):
        return gradient
    with scope_for([like]).activated():
        return to_paged(gradient.to_dense(), [like])
