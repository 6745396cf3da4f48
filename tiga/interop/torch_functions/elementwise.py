"""Arithmetic, comparisons, casts and constants."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tiga.compiler.ops import elementwise as ew
from tiga.dtypes import DTYPES, as_dtype
from tiga.interop.torch_functions.table import FUNCTIONS, Function, alias, named
from tiga.storage.device.accelerator import usable_device
from tiga.tensors.creation import full
from tiga.tensors.functions import maximum, minimum, where
from tiga.tensors.operands import integers
from tiga.tensors.tensor import Tensor, as_operand, wrap


def _unary(op: ew.Elementwise) -> Function:
    return lambda x: wrap(op(as_operand(x)))


for _op in (
    *(ew.neg, ew.abs_, ew.sign, ew.exp, ew.expm1, ew.log, ew.log1p, ew.sqrt, ew.tanh),
    *(ew.sigmoid, ew.sin, ew.cos, ew.erf),
):
    FUNCTIONS[_op.name] = _unary(_op)
for _name, _dtype in {
    **{"float": "float32", "double": "float64", "half": "float16"},
    **{"long": "int64", "int": "int32", "bool": "bool"},
}.items():
    FUNCTIONS[_name] = partial(Tensor.astype, dtype=DTYPES[_dtype])

expm1, log1p, erf = FUNCTIONS["expm1"], FUNCTIONS["log1p"], FUNCTIONS["erf"]


@named("clamp", "clip")
def clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def root(x: Tensor, degree: float = 2) -> Tensor:
    """With a gradient of zero at zero, as Torch's norms have."""
    return where(x == 0, 0, where(x == 0, 1, x) ** (1 / degree))


@named()
def _floor(x: Tensor) -> Tensor:
    return x if x.node.dtype.kind in "bi" else wrap(ew.floor(x.node))


@named()
def _trunc(x: Tensor) -> Tensor:
    return where(x < 0, -_floor(-x), _floor(x))


@named()
def _round(x: Tensor) -> Tensor:
    """Halves go to the even neighbour."""
    below = _floor(x)
    goes_up = (x - below > 0.5) | ((x - below == 0.5) & (_floor(below / 2) * 2 != below))
    return where(goes_up, below + 1, below)


@named()
def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / other
    dtype = as_dtype(ew.common_dtype([as_operand(x), as_operand(other)]))
    if dtype.dtype.kind == "f":
        return FUNCTIONS[rounding_mode](x / other)
    # The IR has no integer division; doubles give the same up to 2**53.
    return FUNCTIONS[rounding_mode](full((), 1, dtype=DTYPES["float64"]) * x / other).astype(dtype)


@named()
def _atan2(x: Any, other: Any) -> Tensor:
    return wrap(ew.atan2(as_operand(x), as_operand(other)))


@named()
def _logaddexp(x: Tensor, other: Tensor) -> Any:
    gap = abs(where(x == other, 0, x) - where(x == other, 0, other))  # equal infinities have none
    return maximum(x, other) + log1p((-gap).exp())


@named()
def _nan_to_num(x: Tensor, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    if x.node.dtype.kind in "bi":
        return x
    largest = float(np.finfo(x.node.dtype).max)
    x = where(x == math.inf, largest if posinf is None else posinf, x)
    x = where(x == -math.inf, -largest if neginf is None else neginf, x)
    return where(x != x, nan, x)


@named("to", "type")
def _to(
    x: Tensor, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False
) -> Tensor:
    for target in (*targets, dtype, device):
        if isinstance(target, str) or type(target).__name__.lower() == "device":
            usable_device(target)
        elif target is not None:
            x = x.astype(as_dtype(target.dtype if isinstance(target, Tensor) else target))
    return x


@named()
def _real(x: Tensor) -> Tensor:
    return wrap(ew.cast(x.node, ew.real_dtype(x.node.dtype)))


@named()
def _new_full(
    x: Tensor, size: Sequence[int], fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Tensor:
    return full(integers([size]), fill_value, dtype=dtype or x.dtype)


FUNCTIONS |= {
    "add": lambda x, other, *, alpha=1: x + (other if alpha == 1 else alpha * other),
    "sub": lambda x, other, *, alpha=1: x - (other if alpha == 1 else alpha * other),
    "mul": lambda x, other: x * other,
    "floor_divide": partial(_div, rounding_mode="floor"),
    "remainder": lambda x, other: x - other * _div(x, other, rounding_mode="floor"),
    "fmod": lambda x, other: x - other * _div(x, other, rounding_mode="trunc"),
    "pow": lambda x, exponent: x**exponent,
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 * tensor2,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: x**-0.5,
    "hypot": lambda x, other: (x * x + other * other).sqrt(),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "logit": lambda x: (x / (1 - x)).log(),
    "erfc": lambda x: 1 - erf(x),
    "tan": lambda x: x.sin() / x.cos(),
    "atan": lambda x: _atan2(x, 1),
    "asin": lambda x: _atan2(x, ((1 - x) * (1 + x)).sqrt()),
    "acos": lambda x: _atan2(((1 - x) * (1 + x)).sqrt(), x),
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "ceil": lambda x: -_floor(-x),
    "conj": Tensor.conj,
    "imag": lambda x: _real(x * -1j),
    "maximum": lambda x, other: maximum(x, other),
    "minimum": lambda x, other: minimum(x, other),
    "clamp_min": lambda x, min: clamp(x, min=min),
    "clamp_max": lambda x, max: clamp(x, max=max),
    "where": lambda condition, x, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, value, x).astype(x.dtype),
    "lt": lambda x, other: x < other,
    "le": lambda x, other: x <= other,
    "gt": lambda x, other: x > other,
    "ge": lambda x, other: x >= other,
    "eq": lambda x, other: x == other,
    "ne": lambda x, other: x != other,
    "and": operator.and_,
    "or": operator.or_,
    "logical_and": lambda x, other: (x != 0) & (other != 0),
    "logical_or": lambda x, other: (x != 0) | (other != 0),
    "logical_xor": lambda x, other: (x != 0) != (other != 0),
    "logical_not": lambda x: x == 0,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "is_floating_point": lambda x: x.node.dtype.kind == "f",
    "type_as": lambda x, other: x.astype(other.dtype),
    "clone": lambda x: x,
    "detach": Tensor.detach,
    "full_like": lambda x, fill_value, **options: _new_full(x, x.shape, fill_value, **options),
    "zeros_like": lambda x, **options: _new_full(x, x.shape, 0, **options),
    "ones_like": lambda x, **options: _new_full(x, x.shape, 1, **options),
    "new_zeros": lambda x, *size, **options: _new_full(x, integers(size), 0, **options),
    "new_ones": lambda x, *size, **options: _new_full(x, integers(size), 1, **options),
}
alias(multiply="mul", subtract="sub", negative="neg", absolute="abs", power="pow", expit="sigmoid")
alias(divide="div", true_divide="div", floordiv="floor_divide", contiguous="clone")
alias(arctan2="atan2", arctan="atan", arcsin="asin", arccos="acos")
alias(less="lt", less_equal="le", greater="gt", greater_equal="ge", not_equal="ne")
