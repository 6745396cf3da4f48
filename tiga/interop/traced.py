"""The tensors that edge and node functions see, which also answer to Torch's method names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tiga.compiler.ir import TRACED_ROWS
from tiga.dtypes import Shape
from tiga.interop.torch_functions import FUNCTIONS, call, refusal
from tiga.tensors.functions import concat, where
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor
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


def _operator(name: str, swap: bool = False) -> Callable[..., Any]:
    return lambda self, other: call(name, (other, self) if swap else (self, other), {})


def _is_list_of_positions(key: object) -> bool:
    if isinstance(key, list | np.ndarray) or is_torch(key):
        return np.ndim(key) == 1 and np.asarray(key).dtype.kind == "i"
    return False


class _UnknownMethodError(UntraceableError, AttributeError):
    """So that `hasattr` can ask."""


class TracedTensor(Tensor):
    sum, mean, argmax = _either_style("sum"), _either_style("mean"), _either_style("argmax")
    max, min, squeeze = _either_style("max"), _either_style("min"), _either_style("squeeze")
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    real = property(lambda self: call("real", (self,), {}))
    imag = property(lambda self: call("imag", (self,), {}))
    mT = property(lambda self: self.transpose(-2, -1))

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
        trace = active_trace.get()
        device = trace.device if trace and self.node.traced else super().device
        if not _in_torch():
            return device
        import torch

        return torch.device(str(device))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return call("to", (self, *args), kwargs)

    def where(self, condition: Any, other: Any) -> Tensor:
        return where(condition, self, other)

    def __pos__(self) -> Tensor:
        return self

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, Tensor) and key.node.traced:
            return call("getitem", (self, key), {})  # type: ignore[no-any-return]
        if isinstance(key, tuple) and len(key) > 1 and _is_list_of_positions(key[-1]):
            *before, chosen = key
            if all(part is ... or isinstance(part, slice) for part in before):
                axis = -1 if ... in before else len(before)
                return concat([self[(*before, int(at), None)] for at in chosen], axis)
        return super().__getitem__(key)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = "eq" if ufunc is np.equal else ufunc.__name__
        return call(name if method == "__call__" else f"{name}.{method}", args, kwargs)

    def __len__(self) -> int:
        if self.node.traced:
            raise UntraceableError("len() and iteration go along the first axis")
        return super().__len__()

    def __setitem__(self, key: object, value: object) -> None:
        raise UntraceableError(
            "assigning to elements changes a tensor in place; use where or concat"
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in FUNCTIONS:
            raise _UnknownMethodError(refusal(name))
        return lambda *args, **kwargs: call(name, (self, *args), kwargs)
