"""From what users pass to nodes: scalars, NumPy arrays and Torch tensors, none of them copied."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from tiga.compiler.ir import Node, leaf
from tiga.dtypes import CPU, Array, Device, DeviceArray, NumpyDType, Shape, as_dtype
from tiga.storage.device.accelerator import usable_device
from tiga.storage.device.blocks import OnDevice, placed
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.rows import InMemory, RowSource
from tiga.storage.strided import Strided, borrowed

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import torch


def is_torch(value: object) -> TypeGuard[torch.Tensor]:
    """Without importing Torch: if nobody has, no value is one of its tensors."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Watched(RowSource):
    """Memory of a Torch tensor, which can be read only while that tensor is unchanged."""

    def __init__(self, tensor: torch.Tensor, *memory: Any) -> None:
        super().__init__(*memory)
        self._tensor, self._version = tensor, None if tensor.is_inference() else tensor._version

    def _check(self) -> None:
        if self._version is not None and self._tensor._version != self._version:
            raise RuntimeError(
                f"a Torch tensor of shape {tuple(self._tensor.shape)} was changed in place after "
                "Tiga took it, and its old values are still needed; pass a clone"
            )

    def pin(self) -> AbstractContextManager[Array | None]:
        self._check()
        return super().pin()

    def pin_on(self, device: Device) -> AbstractContextManager[DeviceArray | None]:
        self._check()
        return super().pin_on(device)

    def read(self, start: int, out: Array) -> None:
        self._check()
        super().read(start, out)  # type: ignore[safe-super]


class TorchMemory(_Watched, InMemory):
    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, (self.array,)


class TorchDeviceMemory(_Watched, OnDevice):
    pass


def torch_source(tensor: torch.Tensor) -> RowSource:
    import torch

    if tensor.layout != torch.strided:
        raise TypeError(f"Tiga takes dense Torch tensors, not {tensor.layout}")
    as_dtype(tensor.dtype)
    plain = array = tensor.detach()
    if plain.is_conj() or plain.is_neg():
        array = plain.resolve_conj().resolve_neg()
    if tensor.is_cpu:
        return borrowed(array.numpy(), partial(TorchMemory, plain))
    device = usable_device(tensor.device)
    if array.is_contiguous():
        return TorchDeviceMemory(plain, array, device)
    shape, strides = tuple(array.shape), array.stride()
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return Strided(
        TorchDeviceMemory(plain, array.as_strided((span,), (1,)), device), shape, strides
    )


def torch_sink(
    shape: Shape, dtype: NumpyDType, device: Device, memory: BufferManager
) -> tuple[InMemory | OnDevice, torch.Tensor]:
    """A tensor for the caller to keep, outside the budget, and the sink that fills it."""
    import torch

    if device is CPU:
        array = memory.lend(shape, dtype)
        return InMemory(array), torch.from_numpy(array)
    tensor = memory.on(device).allocate(shape, dtype, "a Torch result")
    return OnDevice(tensor, device), tensor


def source_leaf(
    source: RowSource, requires_grad: bool = False, device: Device | None = None
) -> Node:
    """As in Torch, a CPU value without axes may be used on any device."""
    as_dtype(source.dtype)
    if requires_grad and source.dtype.kind not in "fc":
        raise TypeError(f"only float and complex values can require a gradient, not {source.dtype}")
    if device is not None:
        source = placed(source, device)
    device = device or source.device
    place = device if source.shape or device is not CPU else None
    return leaf(source.shape, source.dtype, source, bool(requires_grad), place)


def parts_of(value: Any) -> Sequence[Any]:
    """The values in a tuple or list, or `value` alone."""
    return value if isinstance(value, tuple | list) else [value]


def integers(values: Sequence[Any]) -> Shape:
    """Lengths or axes, given one by one or as one sequence."""
    if len(values) == 1 and isinstance(values[0], Sequence | np.ndarray):
        values = list(values[0])
    return tuple(int(operator.index(value)) for value in values)


def as_shape(shape: int | Sequence[int]) -> Shape:
    lengths = integers([shape])
    if min(lengths, default=0) < 0:
        raise ValueError(f"a shape has no negative lengths, but this is {lengths}")
    return lengths
