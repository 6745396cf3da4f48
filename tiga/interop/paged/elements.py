"""What a paged tensor has in place of memory, and the copies to and from ordinary tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tiga.borrowed import lend_torch, uninterrupted
from tiga.compiler.ir import Node
from tiga.compiler.ops import views
from tiga.compiler.ops.elementwise import BOOL, cast, where
from tiga.compiler.ops.indexing import gather
from tiga.dtypes import CPU, Device
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import has_value, record
from tiga.paging.routines.views import in_reading_order
from tiga.storage import shares
from tiga.storage.budgets import UNLIMITED, KiB
from tiga.storage.device.blocks import new_block
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.ledger import Reservation
from tiga.storage.memory.scope import ExecutionScope, current_scope
from tiga.storage.strided import copy_rows
from tiga.tensors.operands import source_leaf, torch_sink
from tiga.tensors.tensor import Tensor

View = Callable[[Node], Node]

_ALWAYS_SMALL = 4 * KiB
_MOST_DEFERRED_WRITES = 4  # or a running total, like an optimiser's, would keep all its terms


@contextmanager
def in_engine() -> Iterator[None]:
    """Paged tensors turn off subclasses' functions, but a device's arrays may need theirs."""
    with torch._C._EnableTorchFunction():
        yield


def held(node: Node) -> Tensor:
    """The tensor by which the engine knows that a value is still wanted, and worth keeping."""
    known = (reference := record(node).tensor) and reference()
    return known if type(known) is Tensor else Tensor(node)


@dataclass(eq=False)
class Storage:
    """What a tensor shares with its views. A write in place replaces `value`, so whatever was
    computed from the old one keeps it."""

    value: Tensor
    scope: ExecutionScope | None = None  # in which it was computed
    read_only_because: str = ""
    writes: int = 0  # since it was last computed


@dataclass(frozen=True, eq=False)
class Elements:
    storage: Storage
    path: tuple[View, ...] = ()  # from the storage's value to this one

    @property
    def node(self) -> Node:
        return self._seen_in(self.storage.value.node)

    def viewed(self, view: View) -> Elements:
        return Elements(self.storage, (*self.path, view))

    def write(self, new: Node) -> None:
        if reason := self.storage.read_only_because:
            raise RuntimeError(f"{reason}, so it cannot be changed in place; clone() it first")
        whole = views.alias(self.storage.value.node)
        view = self._seen_in(whole)
        while view is not whole:
            new, view = _parent_with(view, new), view.args[0]
        storage = self.storage
        storage.writes = 1 if has_value(storage.value.node) else storage.writes + 1
        storage.value, storage.scope = held(new), current_scope()
        if storage.writes > _MOST_DEFERRED_WRITES:
            compute([new])

    def _seen_in(self, node: Node) -> Node:
        for view in self.path:
            node = view(node)
        return node


def _parent_with(view: Node, new: Node) -> Node:
    """What `view` is a view of, with `new` in place of the elements that it shows."""
    parent = view.args[0]
    if view.op is views.broadcast:
        raise RuntimeError(
            "more than one element of the written-to tensor refers to a single memory location; "
            "clone() it first"
        )
    placed = view.op.gradient(view, new, 0)
    assert placed
    if view.op not in (views.slice_, gather):
        return placed
    if view.op is views.slice_ and view.attr[1].step == 1:
        axis, chosen = view.attr
        rest = range(chosen.start), range(chosen.stop, parent.shape[axis])
        before, after = (views.slice_(parent, axis, each) for each in rest)
        return views.concat([x for x in (before, new, after) if x.shape[axis]] or [new], axis)
    is_shown = view.op.gradient(view, views.constant(True, view.shape, BOOL), 0)
    assert is_shown
    return where(cast(is_shown, BOOL), cast(placed, parent.dtype), parent)


def budget() -> int:
    return current_scope().memory.ram.limit or UNLIMITED


def is_small(nbytes: int) -> bool:
    """Whether a value may be an ordinary tensor, which no budget counts."""
    return nbytes <= max(shares.ORDINARY_TENSOR(budget()), _ALWAYS_SMALL)


def without_repeats(node: Node, strides: Sequence[int]) -> Node:
    """With length 1 along each axis on which a tensor of these strides repeats itself."""
    for axis, stride in enumerate(strides):
        if not stride and node.shape[axis] > 1:
            node = views.slice_(node, axis, range(1))
    return node


@uninterrupted
@in_engine()
def copied(tensor: torch.Tensor, device: Device = CPU) -> Node:
    """The present values of an ordinary tensor, which may change before they are used."""
    shape, tensor = tuple(tensor.shape), tensor.detach()
    if 0 in tensor.stride():
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if is_small(tensor.nbytes):
        source = lend_torch(tensor.clone(memory_format=torch.contiguous_format))
    else:
        lent = lend_torch(tensor)
        with Job(current_scope(), lent.nbytes):
            source = block = new_block(lent.device, lent.shape, lent.dtype)
            copy_rows(in_reading_order(lent), block)
    return views.broadcast(source_leaf(source, device=device if device is not CPU else None), shape)


@in_engine()
def compute(nodes: Sequence[Node]) -> None:
    """All in one program, so that they share their passes. What does not fit goes to scratch."""
    if missing := [node for node in dict.fromkeys(nodes) if not has_value(node)]:
        with _room_for_libraries(missing[0]):
            realize(missing, hold=False)


def _room_for_libraries(root: Node) -> Reservation:
    memory = (record(root).scope or current_scope()).memory
    return memory.reserve(shares.LIBRARIES(memory.available()), "the buffers of BLAS")


@uninterrupted
@in_engine()
def read(node: Node, device: Device = CPU) -> torch.Tensor:
    """An ordinary tensor, which is the caller's."""
    scope = record(node).scope or current_scope()
    with scope.activated():
        if is_small(node.nbytes):
            compute([node])
        sink, tensor = torch_sink(node.shape, node.dtype, device, scope.memory)
        with _room_for_libraries(node):
            realize([node], {node: sink})
    return tensor
