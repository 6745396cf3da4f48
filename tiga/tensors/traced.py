"""The tensors that edge and node functions see, which also answer to Torch's method names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tiga.compiler.ir import TRACED_ROWS
from tiga.dtypes import Shape
from tiga.tensors.tensor import Tensor
from tiga.tensors.torch_functions import call
from tiga.tensors.tracing import RowCount, UntraceableError, active_trace


def _in_torch() -> bool:
    trace = active_trace.get()
    return trace is not None and trace.in_torch


def _either_style(name: str) -> Callable[..., Any]:
    """A method that both libraries have: Torch's, unless the call can only be meant as ours."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_ours = (
            "axis" in kwargs
            or "reverse" in kwargs
            or not (_in_torch() or "dim" in kwargs or "keepdim" in kwargs)
        )
        if is_ours:
            return getattr(Tensor, name)(self, *args, **kwargs)
        return call(name, (self, *args), kwargs)

    return method


class TracedTensor(Tensor):
    sum, mean, argmax = _either_style("sum"), _either_style("mean"), _either_style("argmax")
    max, min, squeeze = _either_style("max"), _either_style("min"), _either_style("squeeze")

    @property
    def shape(self) -> Shape:
        shape = self.node.shape
        return (RowCount(TRACED_ROWS), *shape[1:]) if shape[:1] == (TRACED_ROWS,) else shape

    @property
    def dtype(self) -> Any:
        if not _in_torch():
            return super().dtype
        import torch

        return getattr(torch, self.node.dtype.name)

    @property
    def device(self) -> Any:
        if not _in_torch():
            return super().device
        import torch

        return torch.device(str(super().device))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return call("to", (self, *args), kwargs)

    def __len__(self) -> int:
        if self.node.traced:
            raise UntraceableError("len() and iteration go along the first axis")
        return super().__len__()

    def __setitem__(self, key: object, value: object) -> None:
        raise UntraceableError(
            "assigning to elements changes a tensor in place; use where or concat"
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: call(name, (self, *args), kwargs)
