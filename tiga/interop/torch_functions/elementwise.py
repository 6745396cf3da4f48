"""Arithmetic, comparisons, casts and constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops import functions as fn
from tiga.compiler.ops import lookups, views
from tiga.compiler.ops.statistics import is_finite
from tiga.dtypes import DTYPES, as_dtype, category, finfo
from tiga.interop.calling import Function, UnsupportedFormError
from tiga.interop.torch_functions.table import FUNCTIONS, alias, named, rounded_once
from tiga.storage.device.accelerator import usable_device
from tiga.tensors.creation import full
from tiga.tensors.functions import maximum, where
from tiga.tensors.operands import as_shape, integers
from tiga.tensors.tensor import Tensor, as_operand, wrap


def unary(op: Callable[..., Node]) -> Function:
    return lambda x: wrap(op(as_operand(x)))


def binary(op: Callable[..., Node]) -> Function:
    return lambda x, other: wrap(op(as_operand(x), as_operand(other)))


def kind_of(x: Tensor) -> str:
    return category(x.node.dtype)


def _also_complex(op: ew.Elementwise, formula: Function) -> Function:
    return lambda x: formula(x) if kind_of(x) == "c" else wrap(op(x.node))


def _rounding(op: ew.Elementwise) -> Function:
    return lambda x: x if kind_of(x) in "bi" else wrap(op(x.node))


for _op in (
    *(ew.neg, ew.abs_, ew.exp, ew.expm1, ew.log, ew.log1p, ew.sqrt, ew.tanh, ew.sigmoid, ew.sin),
    *(ew.cos, ew.erf, fn.erfc, fn.asin, fn.acos, fn.atan, fn.asinh, fn.acosh, fn.atanh, fn.imag),
):
    FUNCTIONS[_op.name] = unary(_op)
for _op in (ew.atan2, fn.hypot, fn.copysign, fn.bitwise_and, fn.bitwise_or, fn.bitwise_xor):
    FUNCTIONS[_op.name] = binary(_op)
for _op in (ew.floor, fn.ceil, fn.trunc):
    FUNCTIONS[_op.name] = _rounding(_op)
for _name, _dtype in {
    **{"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"},
    **{"char": "int8", "byte": "uint8", "short": "int16"},
    **{"long": "int64", "int": "int32", "bool": "bool"},
}.items():
    FUNCTIONS[_name] = partial(Tensor.astype, dtype=DTYPES[_dtype])

expm1, log1p, erfc = FUNCTIONS["expm1"], FUNCTIONS["log1p"], FUNCTIONS["erfc"]


def like(x: Tensor, value: Any) -> Tensor:
    """A number or a tensor in the dtype of `x`, without a detour through another."""
    if isinstance(value, Tensor):
        return value.astype(x.dtype)
    return full((), value, dtype=x.dtype)


@named("clamp", "clip")
def clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    if min is not None:
        x = where((x < min) | (min != min), min, x)
    return x if max is None else where((x > max) | (max != max), max, x)


@named()
@rounded_once
def _round(x: Tensor, *, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    if kind_of(x) in "bi":
        if decimals < 0:
            raise UnsupportedFormError("round of integers takes no negative decimals")
        return x
    rint, unit = unary(fn.rint), 10.0 ** abs(decimals)
    result: Tensor = rint(x * unit) / unit if decimals > 0 else rint(x / unit) * unit
    return result


def _division(op: Callable[..., Node]) -> Function:
    def function(x: Any, other: Any) -> Tensor:
        dividend, divisor = as_operand(x), as_operand(other)
        if (dtype := ew.common_dtype([dividend, divisor])).kind in "iu":
            if isinstance(divisor, Node):
                divisor = lookups.nonzero(ew.cast(divisor, dtype))
            elif not divisor:
                raise ZeroDivisionError("integer division or remainder by zero")
        return wrap(op(dividend, divisor))

    return function


def _truncated(a: ew.Operand, b: ew.Operand) -> Node:
    return fn.trunc(ew.div(a, b)) if category(ew.common_dtype([a, b])) == "f" else fn.quotient(a, b)


_DIVISIONS = {
    None: binary(ew.div),
    "floor": rounded_once(_division(fn.floor_divide)),
    "trunc": _division(_truncated),
}


@named()
def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in _DIVISIONS:
        raise ValueError(f"rounding_mode is None, 'floor' or 'trunc', not {rounding_mode!r}")
    return _DIVISIONS[rounding_mode](x, other)


@named()
@rounded_once
def _logaddexp(x: Tensor, other: Tensor) -> Any:
    is_level = (x == other) & ~wrap(is_finite(x.node))  # equal infinities have no gap
    gap = abs(where(is_level, 0, x) - where(is_level, 0, other))
    return maximum(x, other) + log1p((-gap).exp())


@named()
@rounded_once
def _logit(x: Tensor, eps: float | None = None) -> Any:
    x = x * 1.0 if kind_of(x) in "bi" else x
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return (x / (1 - x)).log()


@named()
@rounded_once
def _lerp(x: Tensor, end: Tensor, weight: Any) -> Any:
    """From the nearer end, so that both are met exactly."""
    gap = end - x
    return where(abs(weight) < 0.5, x + weight * gap, end - gap * (1 - weight))


@named()
def _nan_to_num(x: Tensor, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    if kind_of(x) in "bi":
        return x
    if kind_of(x) == "c":
        raise UnsupportedFormError("nan_to_num of complex numbers is not supported")
    largest = float(finfo(x.node.dtype).max)
    result = where(x == math.inf, largest if posinf is None else posinf, x)
    result = where(x == -math.inf, -largest if neginf is None else neginf, result)
    return where(x != x, nan, result)


@named()
def _isinf(x: Tensor) -> Any:
    if kind_of(x) == "c":
        return _isinf(_real(x)) | _isinf(wrap(fn.imag(x.node)))
    return (x == math.inf) | (x == -math.inf)


@named("to", "type")
def _to(
    x: Tensor,
    *targets: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Tensor:
    for target in (*targets, dtype, device):
        if isinstance(target, str) or type(target).__name__.lower() == "device":
            place = usable_device(target)
            if not x.node.traced and x.node.device not in (None, place):
                x = wrap(views.transfer(x.node, place))
        elif target is not None:
            x = x.astype(as_dtype(target.dtype if isinstance(target, Tensor) else target))
    return wrap(views.alias(x.node)) if copy else x


@named()
def _real(x: Tensor) -> Tensor:
    return wrap(ew.cast(x.node, ew.real_dtype(x.node.dtype)))


@named()
def _full(size: Sequence[int], fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return full(as_shape(size), fill_value, dtype=dtype)


def _new_full(
    x: Tensor, size: Sequence[int], fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Tensor:
    return full(as_shape(size), fill_value, dtype=dtype or x.dtype)


def _fillers(name: str, value: float) -> dict[str, Function]:
    return {
        name: lambda *size, **options: _full(integers(size), value, **options),
        f"new_{name}": lambda x, *size, **options: _new_full(x, integers(size), value, **options),
        f"{name}_like": lambda x, **options: _new_full(x, x.shape, value, **options),
    }


def _times(other: Any, alpha: Any, x: Any) -> Any:
    """`alpha * other`, in the dtype of `x + other`."""
    if alpha == 1:
        return other
    dtype = as_dtype(ew.common_dtype([as_operand(x), as_operand(other)]))
    return full((), alpha, dtype=dtype) * (
        other.astype(dtype) if isinstance(other, Tensor) else other
    )


FUNCTIONS |= _fillers("zeros", 0.0) | _fillers("ones", 1.0) | _fillers("empty", 0.0)
FUNCTIONS |= {
    "add": rounded_once(lambda x, other, *, alpha=1: x + _times(other, alpha, x)),
    "sub": rounded_once(lambda x, other, *, alpha=1: x - _times(other, alpha, x)),
    "mul": binary(ew.mul),
    "floor_divide": _DIVISIONS["floor"],
    "remainder": _division(fn.remainder),
    "fmod": _division(fn.fmod),
    "pow": rounded_once(lambda x, exponent: x**exponent),
    "addcmul": rounded_once(lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 * tensor2),
    "addcdiv": rounded_once(lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 / tensor2),
    "positive": lambda x: x,
    "sign": lambda x: x if kind_of(x) == "b" else where(x != x, 0, wrap(ew.sign(x.node))),
    "square": lambda x: x**2,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": rounded_once(lambda x: x**-0.5),
    "exp2": _also_complex(fn.exp2, lambda z: (z * math.log(2)).exp()),
    "log2": _also_complex(fn.log2, lambda z: z.log() / math.log(2)),
    "log10": _also_complex(fn.log10, lambda z: z.log() / math.log(10)),
    "tan": _also_complex(fn.tan, lambda z: (z * 1j).tanh() * -1j),
    "sinh": _also_complex(fn.sinh, lambda z: (z * 1j).sin() * -1j),
    "cosh": _also_complex(fn.cosh, lambda z: (z * 1j).cos()),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "conj": Tensor.conj,
    "maximum": binary(ew.maximum),
    "minimum": binary(ew.minimum),
    "fmax": lambda x, other: where((x >= other) | (other != other), x, other),
    "fmin": lambda x, other: where((x <= other) | (other != other), x, other),
    "clamp_min": lambda x, min: clamp(x, min=min),
    "clamp_max": lambda x, max: clamp(x, max=max),
    "where": lambda condition, x, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, like(x, value), x),
    "lt": lambda x, other: x < other,
    "le": lambda x, other: x <= other,
    "gt": lambda x, other: x > other,
    "ge": lambda x, other: x >= other,
    "eq": lambda x, other: x == other,
    "ne": lambda x, other: x != other,
    "bitwise_not": lambda x: wrap(fn.bitwise_xor(x.node, (~np.zeros((), x.node.dtype)).item())),
    "logical_and": lambda x, other: (x != 0) & (other != 0),
    "logical_or": lambda x, other: (x != 0) | (other != 0),
    "logical_xor": lambda x, other: (x != 0) != (other != 0),
    "logical_not": lambda x: x == 0,
    "isnan": lambda x: x != x,
    "isfinite": lambda x: (x == x) & ~_isinf(x),
    "is_floating_point": lambda x: kind_of(x) == "f",
    "is_complex": lambda x: kind_of(x) == "c",
    "type_as": lambda x, other: x.astype(other.dtype),
    "clone": lambda x: x,
    "contiguous": lambda x: x,
    "detach": Tensor.detach,
    "copy": lambda x, src, non_blocking=False: like(x, src).broadcast_to(x.shape),
    "fill": lambda x, value: like(x, value).broadcast_to(x.shape),
    "zero": FUNCTIONS["zeros_like"],
    "new_full": _new_full,
    "full_like": lambda x, fill_value, **options: _new_full(x, x.shape, fill_value, **options),
}
alias(multiply="mul", subtract="sub", negative="neg", absolute="abs", expit="sigmoid")
alias(divide="div", true_divide="div", floordiv="floor_divide", fix="trunc")
alias(arctan2="atan2", arctan="atan", arcsin="asin", arccos="acos")
alias(arcsinh="asinh", arccosh="acosh", arctanh="atanh")
alias(less="lt", less_equal="le", greater="gt", greater_equal="ge", not_equal="ne")
