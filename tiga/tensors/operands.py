"""From what users pass to nodes: scalars, NumPy arrays and Torch tensors, none of them copied."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from tiga.compiler.ir import Node, leaf
from tiga.dtypes import Array, Shape, as_dtype, usable_device
from tiga.storage.rows import InMemory, RowSource
from tiga.storage.strided import borrowed

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import torch


def is_torch(value: object) -> TypeGuard[torch.Tensor]:
    """Without importing Torch: if nobody has, no value is one of its tensors."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def torch_version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class TorchMemory(InMemory):
    """Memory of a Torch tensor, which can be read only while that tensor is unchanged."""

    def __init__(self, tensor: torch.Tensor, array: Array) -> None:
        super().__init__(array)
        self._tensor, self._version = tensor, torch_version(tensor)

    def _check(self) -> None:
        if torch_version(self._tensor) != self._version:
            raise RuntimeError(
                f"a Torch tensor of shape {tuple(self._tensor.shape)} was changed in place after "
                "Tiga took it, and its old values are still needed; pass a clone"
            )

    def pin(self) -> AbstractContextManager[Array | None]:
        self._check()
        return super().pin()

    def read(self, start: int, out: Array) -> None:
        self._check()
        super().read(start, out)

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, (self.array,)


def torch_source(tensor: torch.Tensor) -> RowSource:
    import torch

    if tensor.layout != torch.strided:
        raise TypeError(f"Tiga takes dense Torch tensors, not {tensor.layout}")
    as_dtype(tensor.dtype)
    usable_device(tensor.device)
    plain = tensor.detach()
    return borrowed(plain.resolve_conj().resolve_neg().numpy(), partial(TorchMemory, plain))


def source_leaf(source: RowSource, requires_grad: bool = False) -> Node:
    as_dtype(source.dtype)
    if requires_grad and source.dtype.kind not in "fc":
        raise TypeError(f"only float and complex values can require a gradient, not {source.dtype}")
    return leaf(source.shape, source.dtype, source, bool(requires_grad))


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
