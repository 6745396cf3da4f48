"""From what users pass to nodes: scalars, NumPy arrays and Torch tensors, none of them copied."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from tiga.borrowed import lend_torch, snapshot
from tiga.compiler.ir import TRACED_ROWS, Node, ordered
from tiga.compiler.ops.views import detach
from tiga.compiler.rowwise import RowCount
from tiga.dtypes import CPU, Device, NumpyDType, Shape, as_dtype, category
from tiga.paging.execution.records import leaf
from tiga.storage.device.blocks import OnDevice, placed
from tiga.storage.device.memory import device_tier
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.rows import InMemory, RowSource
from tiga.torch_tools import refuse_recording, torch_view

if TYPE_CHECKING:
    import torch


torch_inputs: weakref.WeakKeyDictionary[Node, torch.Tensor] = weakref.WeakKeyDictionary()
"""The Torch tensor behind each leaf of a program, whose gradient goes back to that tensor."""

staged_with_grad: ContextVar[bool | None] = ContextVar("staged_with_grad", default=None)
"""Whether a loop's body is being traced that started with Torch's gradients on."""


def torch_inputs_of(roots: Sequence[Node]) -> list[tuple[torch.Tensor, Node]]:
    """Those of `torch_inputs` that the roots depend on, by whatever route."""
    if not torch_inputs:
        return []
    return [(torch_inputs[x], x) for x in ordered(roots) if not x.args and x in torch_inputs]


def is_grad_on() -> bool | None:
    """Torch's mode, or None without Torch."""
    torch = sys.modules.get("torch")
    return None if torch is None else bool(torch.is_grad_enabled())


def under_grad_mode(node: Node) -> Node:
    """`node`, but under `torch.no_grad()` a constant if its gradient would go to Torch."""
    if staged_with_grad.get():  # where a carried value will come from is not known yet
        return node if is_grad_on() else detach(node)
    is_off = node.requires_grad and torch_inputs and not is_grad_on()
    if is_off and any(leaf.requires_grad for _, leaf in torch_inputs_of([node])):
        return detach(node)
    return node


def is_torch(value: object) -> TypeGuard[torch.Tensor]:
    """Without importing Torch: if nobody has, no value is one of its tensors."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_source(tensor: torch.Tensor) -> RowSource:
    as_source = getattr(tensor, "as_source", None)  # a paged tensor has no memory to lend
    return as_source() if as_source else snapshot(lend_torch(tensor))


def torch_sink(
    shape: Shape, dtype: NumpyDType, device: Device, memory: BufferManager
) -> tuple[InMemory | OnDevice, torch.Tensor]:
    """A tensor for the caller to keep, outside the budget, and the sink that fills it."""

    refuse_recording()
    if device is CPU:
        array = memory.lend(shape, dtype)
        return InMemory(array), torch_view(array)
    tensor = device_tier(device, memory).allocate(shape, dtype, "a Torch result")
    return OnDevice(tensor, device), tensor


def source_leaf(
    source: RowSource,
    requires_grad: bool = False,
    device: Device | None = None,
    origin: Node | None = None,
) -> Node:
    """As in Torch, a CPU value without axes may be used on any device."""
    as_dtype(source.dtype)
    if requires_grad and category(source.dtype) not in "fc":
        raise TypeError(f"only float and complex values can require a gradient, not {source.dtype}")
    if device is not None:
        source = placed(source, device)
    device = device or source.device
    place = device if source.shape or device is not CPU else None
    return leaf(source, place, bool(requires_grad), origin)


def parts_of(value: Any) -> Sequence[Any]:
    """The values in a tuple or list, or `value` alone."""
    return value if isinstance(value, tuple | list) else [value]


def integers(values: Sequence[Any]) -> Shape:
    """Lengths or axes, given one by one or as one sequence."""
    if len(values) == 1 and isinstance(values[0], Sequence | np.ndarray):
        values = list(values[0])
    return tuple(TRACED_ROWS if isinstance(x, RowCount) else int(operator.index(x)) for x in values)


def as_shape(shape: int | Sequence[int]) -> Shape:
    lengths = integers([shape])
    if min(lengths, default=0) < 0:
        raise ValueError(f"a shape has no negative lengths, but this is {lengths}")
    return lengths
