"""The values that edge and node functions see: they answer to Torch's methods, or to NumPy's."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tiga.compiler.ops.views import extend
from tiga.dtypes import Shape
from tiga.interop import dispatch
from tiga.interop.aliasing import Mutable
from tiga.interop.calling import names
from tiga.interop.dispatch import MisfitError, call_torch
from tiga.interop.row_count import real_shape
from tiga.interop.torch_functions import FUNCTIONS, refusal
from tiga.interop.torch_functions.shapes import listed_axis
from tiga.interop.torch_modes import refuse_foreign_backward
from tiga.tensors.operands import is_torch
from tiga.tensors.regions import is_staging
from tiga.tensors.tensor import Tensor, is_operand, wrap
from tiga.tensors.tracing import UntraceableError, active_trace

Method = Callable[..., Any]

TORCH_KEYWORDS = names("dim keepdim unbiased reverse")  # NumPy's methods have none of them


def _in_torch() -> bool:
    trace = active_trace.get()
    return trace is not None and trace.in_torch


def _torch_method(name: str) -> Method:
    return lambda *args, **kwargs: call_torch(name, args, kwargs)


def _either_style(name: str) -> Method:
    """A method that Torch and Tiga both have: Torch's, unless it can only be meant as ours."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        has_torchs_keywords = not kwargs.keys().isdisjoint(("dim", "keepdim", "dtype"))
        is_torchs = has_torchs_keywords or (_in_torch() and "axis" not in kwargs)
        if is_torchs and "reverse" not in kwargs:
            return call_torch(name, (self, *args), kwargs)
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


def _torch_operators(name: str) -> tuple[Method, Method]:
    """An operator and its reflection."""

    def method(a: Any, b: Any) -> Any:
        return call_torch(name, (a, b), {}) if is_operand(a) and is_operand(b) else NotImplemented

    return method, lambda self, other: method(other, self)


def _augmented(operator: str) -> Method:
    def method(self: TracedTensor, other: Any) -> Any:
        result = getattr(self, f"__{operator}__")(other)
        if result is NotImplemented or (is_staging() and not self.node.traced):
            return result  # a staged loop carries the name, and runs its body only once
        try:
            return dispatch.store(operator, self, result)
        except MisfitError:
            if self.node.traced and (_in_torch() or isinstance(self, TracedArray)):
                raise
            return result  # Tiga's own operators may give a name a larger value

    return method


class _UnknownMethodError(UntraceableError, AttributeError):
    """So that `hasattr` can ask."""


class TracedTensor(Mutable):
    """Tiga's methods, and Torch's."""

    sum, mean, argmax, max, min, cumsum = map(
        _either_style, ("sum", "mean", "argmax", "max", "min", "cumsum")
    )
    reshape, permute, transpose, squeeze, unsqueeze = map(
        _torch_method, ("reshape", "permute", "transpose", "squeeze", "unsqueeze")
    )
    expand, broadcast_to, detach, conj, matmul, to = map(
        _torch_method, ("expand", "broadcast_to", "detach", "conj", "matmul", "to")
    )
    __pos__, __invert__ = map(_torch_method, ("positive", "bitwise_not"))
    __pow__, __rpow__ = _torch_operators("pow")
    __mod__, __rmod__ = _torch_operators("remainder")
    __floordiv__, __rfloordiv__ = _torch_operators("floor_divide")
    __matmul__, __rmatmul__ = _torch_operators("matmul")
    __and__, __rand__ = _torch_operators("bitwise_and")
    __or__, __ror__ = _torch_operators("bitwise_or")
    __xor__, __rxor__ = _torch_operators("bitwise_xor")
    __iadd__, __isub__, __imul__, __itruediv__, __ifloordiv__, __imod__ = map(
        _augmented, ("add", "sub", "mul", "truediv", "floordiv", "mod")
    )
    __ipow__, __iand__, __ior__, __ixor__ = map(_augmented, ("pow", "and", "or", "xor"))
    real, imag, data = (property(_torch_method(name)) for name in ("real", "imag", "detach"))
    T = property(lambda self: self.permute(range(self.ndim)[::-1]))
    mT = property(lambda self: self.swapaxes(-2, -1))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        asker = sys._getframe(1)
        refuse_foreign_backward(self, asker)
        # Only this asker may be told so: Torch's C++ would go on to read the object as its own.
        torch = sys.modules["torch"] if _in_torch() else None
        return torch.Tensor if torch and asker.f_code is torch.is_tensor.__code__ else type(self)

    @property
    def shape(self) -> Shape:
        return real_shape(self._node)

    @property
    def nbytes(self) -> int:
        return self.numel() * self._node.dtype.itemsize

    @property
    def requires_grad(self) -> bool:
        return self.node.requires_grad

    @property
    def dtype(self) -> Any:
        if not _in_torch():
            return super().dtype
        return getattr(sys.modules["torch"], self._node.dtype.name)

    @property
    def device(self) -> Any:
        trace = active_trace.get()
        device = trace.device if trace and self._node.traced else super().device
        return sys.modules["torch"].device(str(device)) if _in_torch() else device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def cpu(self) -> Tensor:
        return self.to("cpu") if self._node.traced else super().cpu()

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) > 1:
            raise UntraceableError(refusal("gather along an axis"))
        return super().gather(*args, **kwargs)

    def topk(self, *args: Any, **kwargs: Any) -> Any:
        if self._node.traced:
            raise UntraceableError(refusal("topk"))
        return super().topk(*args, **kwargs)

    def where(self, condition: Any, other: Any) -> Any:
        return call_torch("where", (condition, self, other), {})

    def __getitem__(self, key: Any) -> Any:
        return dispatch.subscript(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, list | tuple):
            value = np.asarray(value)
        if isinstance(key, Tensor) and key.node.dtype.kind == "b" and np.ndim(value) == 0:
            self.masked_fill_(wrap(extend(key.node, self.ndim)), value)
        elif listed := listed_axis(self, _with_lists(key)):
            axis, chosen = listed
            values = self[key].copy_(value)
            for position, at in enumerate(chosen):
                self[(*key[:-1], at)] = values.select(axis, position)
        elif (view := self[key])._parent is self:
            view.copy_(value)
        else:
            raise UntraceableError("assigning by a tensor of indices is not supported; use where")

    def __getattr__(self, name: str) -> Method:
        if name.startswith("_") or name.removesuffix("_") not in FUNCTIONS:
            raise _UnknownMethodError(refusal(name))
        return lambda *args, **kwargs: call_torch(name, (self, *args), kwargs)


def _with_lists(key: Any) -> Any:
    """The key with a last part that is a Torch tensor or a NumPy array as a list."""
    if isinstance(key, tuple) and key and (is_torch(key[-1]) or isinstance(key[-1], np.ndarray)):
        return (*key[:-1], key[-1].tolist())
    return key


def is_numpys(value: Any) -> bool:
    """Whether NumPy's rules hold for an operation between `value` and a `TracedArray`."""
    return isinstance(value, TracedArray) or not (isinstance(value, Tensor) or is_torch(value))


def _numpy_operator(name: str, ufunc: np.ufunc, swap: bool = False) -> Method:
    def method(self: TracedArray, *other: Any) -> Any:
        if not all(map(is_numpys, other)):
            return getattr(TracedTensor, name)(self, *other)
        if name == "__pow__" and type(other[0]) is int and other[0] == 2:  # it differs for bools
            return dispatch.call_ufunc(np.square, (self,), {}, TracedArray)
        return dispatch.call_ufunc(
            ufunc, (*other, self) if swap else (self, *other), {}, TracedArray
        )

    return method


def _numpy_method(name: str) -> Method:
    def method(self: TracedArray, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.keys().isdisjoint(TORCH_KEYWORDS):
            return (getattr(TracedTensor, name, None) or _torch_method(name))(self, *args, **kwargs)
        return dispatch.call_numpy(name, (self, *args), kwargs, TracedArray)

    return method


class _Size(int):
    """NumPy's `size` is a number, and Torch's is a method."""

    of: TracedArray

    def __call__(self, dim: int | None = None) -> Any:
        return TracedTensor.size(self.of, dim)


class TracedArray(TracedTensor):
    """A NumPy field, or what NumPy's operations made of one. Where Torch differs, it is NumPy's."""

    __hash__ = TracedTensor.__hash__
    T = property(lambda self: self.transpose())
    real, imag = (property(_numpy_method(name)) for name in ("real", "imag"))

    @property
    def dtype(self) -> Any:
        return super().dtype if _in_torch() else self._node.dtype

    @property
    def size(self) -> _Size:
        size = _Size(self.numel())
        size.of = self
        return size

    def reshape(self, *shape: Any) -> Any:
        return dispatch.call_numpy(
            "reshape", (self, shape[0] if len(shape) == 1 else shape), {}, TracedArray
        )

    def transpose(self, *axes: Any) -> Any:
        if len(axes) == 2 < self.ndim:  # no order of all the axes, so Tiga's exchange of two
            return self.swapaxes(*axes)
        order = axes[0] if len(axes) == 1 else axes or None
        return dispatch.call_numpy("transpose", (self, order), {}, TracedArray)

    def conjugate(self) -> Any:
        return np.conjugate(self) if self._node.dtype.kind == "c" else self

    conj = conjugate

    def fill(self, value: Any) -> None:
        self.fill_(value)

    def __getitem__(self, key: Any) -> Any:
        return dispatch.subscript(self, key, TracedArray)


ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
OTHER_OPERATORS = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}
NUMPY_METHODS = names(
    """all any argmax argmin astype clip copy cumsum dot max mean min prod repeat round squeeze
    std sum swapaxes var"""
)

for _name, _ufunc in (ARITHMETIC | OTHER_OPERATORS).items():
    setattr(TracedArray, f"__{_name}__", _numpy_operator(f"__{_name}__", _ufunc))
for _name, _ufunc in ARITHMETIC.items():
    setattr(TracedArray, f"__r{_name}__", _numpy_operator(f"__r{_name}__", _ufunc, swap=True))
for _name in NUMPY_METHODS:
    setattr(TracedArray, _name, _numpy_method(_name))
