"""Runs a kernel in Triton's interpreter, on the host's memory, whatever `TRITON_INTERPRET` is."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder
from triton.runtime.jit import JITFunction

from tiga.dtypes import Array

_SAME_IN_NUMPY = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2
expm1 fmod hypot log log10 log1p log2 pow rint sin sinh tan tanh trunc"""


class Interpreted:
    def __init__(self, function: Any, signature: Mapping[str, str]) -> None:
        namespace = dict(function.fn.__globals__)
        for name, value in namespace.items():
            if isinstance(value, JITFunction):
                namespace[name] = FunctionType(value.fn.__code__, namespace)
        namespace |= _STAND_INS
        self._function, self._signature = InterpretedFunction(namespace["kernel"]), signature

    def __call__(self, programs: int, arguments: Mapping[str, float]) -> None:
        values = [_scalar(arguments[name], kind) for name, kind in self._signature.items()]
        with np.errstate(all="ignore"), patch.object(interpreter_builder, "create_dot", _dot):
            self._function[programs,](*values)


def _scalar(value: float, kind: str) -> Any:
    dtype = tl.str_to_ty(kind, None)
    holder = np.uint64 if dtype.is_ptr() else np.int64 if dtype.is_int() else np.float64
    return tl.tensor(TensorHandle(np.array([value], holder), dtype), dtype)


def _dot(left: Any, right: Any, start: Any, *precision: object) -> Any:
    """Term by term, as on a GPU. BLAS would round a row by its place in the tile."""
    total = start.data.copy()
    for column, row in zip(left.data.T, right.data, strict=True):
        total += np.outer(column, row)
    return TensorHandle(total, start.dtype.scalar)


def _tensor(values: Array, like: Any) -> Any:
    data = np.atleast_1d(values).astype(like.handle.data.dtype)
    kind = tl.block_type(like.dtype, list(values.shape)) if values.shape else like.dtype
    return tl.tensor(TensorHandle(data, like.dtype), kind)


def _elementwise(function: Callable[..., Array], *args: Any) -> Any:
    return _tensor(function(*(arg.handle.data for arg in args)), args[0])


def _reduction(ufunc: np.ufunc, x: Any, axis: int | None) -> Any:
    return _tensor(ufunc.reduce(x.handle.data, axis), x)


# The interpreter has no libdevice. It is quick only at Triton's own reductions, whose maximum and
# minimum ignore NaN; for any other it would make a call for each element.
_STAND_INS = {
    "libdevice": SimpleNamespace(
        **{name: partial(_elementwise, getattr(np, name)) for name in _SAME_IN_NUMPY.split()},
        erf=partial(_elementwise, np.vectorize(math.erf)),
        erfc=partial(_elementwise, np.vectorize(math.erfc)),
    ),
    "plus": tl.standard._sum_combine,
    "max_over": partial(_reduction, np.maximum),
    "min_over": partial(_reduction, np.minimum),
}
