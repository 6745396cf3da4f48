"""Means, norms and variances that neither overflow nor underflow on the way to a result that fits.

Narrow floats are widened. Doubles cannot be, so extreme ones are scaled by a power of two, which
changes no digit. The reduced axes stay, with length 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.ops.elementwise import (
    FLOAT32,
    FLOAT64,
    abs_,
    cast,
    div,
    eq,
    lt,
    minimum,
    mul,
    ne,
    power,
    real_dtype,
    sub,
    where,
)
from tiga.compiler.ops.reductions import max_, min_, sum_, widest
from tiga.compiler.ops.views import concat, constant, detach, extend, reshape, slice_
from tiga.dtypes import NumpyDType, category

HEADROOM = 2.0**-40
"""A sum of values that were multiplied by this cannot overflow, even over a trillion of them."""

# By the size of a real element: past which power of two squares need scaling, and by which one.
_EXPONENTS = {4: (40, 88), 8: (400, 600)}


def _as_floats(x: Node) -> Node:
    return cast(x, FLOAT64) if category(x.dtype) in "bi" else x


def _widened(x: Node) -> Node:
    return cast(x, FLOAT32 if x.dtype == np.float16 else widest(x.dtype))


def _count(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _squared(x: Node) -> Node:
    size = abs_(x) if category(x.dtype) == "c" else x
    return mul(size, size)


def _is_widest(dtype: NumpyDType) -> bool:
    return bool(dtype == widest(dtype))


def is_finite(x: Node) -> Node:
    return eq(sub(x, x), 0)


def root(x: Node, degree: float = 2) -> Node:
    """With a gradient of zero at zero, as Torch's norms have."""
    is_zero = eq(x, 0)
    return where(is_zero, 0, power(where(is_zero, 1, x), 1 / degree))


def scale_for_squares(x: Node, axes: Sequence[int]) -> Node:
    """A power of two that keeps the squares of `x` in range along `axes`: 1 for ordinary values."""
    dtype = real_dtype(x.dtype)
    one = constant(1, (), dtype)
    if not x.size:
        return one
    limit, shift = _EXPONENTS[dtype.itemsize]
    largest = max_(abs_(detach(x)), axes)
    grown = where(minimum(lt(0, largest), lt(largest, 2.0**-limit)), 2.0**shift, one)
    return where(lt(2.0**limit, largest), 2.0**-shift, grown)


def mean(x: Node, axes: Sequence[int]) -> Node:
    floats, count = _as_floats(x), _count(x, axes)
    if category(x.dtype) in "bi" or not _is_widest(x.dtype):
        return cast(div(sum_(_widened(floats), axes), count), floats.dtype)
    # Side by side, so that one pass takes both sums and `x` need not be stored.
    column = extend(x, x.ndim + 1)
    sums = sum_(concat([column, mul(column, HEADROOM)], -1), [axis % x.ndim for axis in axes])
    plain, scaled = (
        reshape(slice_(sums, x.ndim, range(i, i + 1)), sums.shape[:-1]) for i in (0, 1)
    )
    return where(is_finite(plain), div(plain, count), div(scaled, count * HEADROOM))


def norm(x: Node, axes: Sequence[int], p: float = 2) -> Node:
    """The vector `p`-norm. Its gradient at the origin is zero."""
    x = _as_floats(x)
    dtype = real_dtype(x.dtype)
    if math.isinf(p):
        return (max_ if p > 0 else min_)(abs_(x), axes)
    if p in (0, 1):
        return sum_(abs_(x) if p else cast(ne(x, 0), dtype), axes)
    if p == 2 and not _is_widest(x.dtype):
        return cast(root(sum_(_squared(_widened(x)), axes)), dtype)
    if p == 2 or not x.size:
        scale = scale_for_squares(x, axes)
        return cast(div(root(sum_(_squared(mul(x, scale)), axes)), scale), dtype)
    sizes = abs_(_widened(x))
    unit = (max_ if p > 0 else min_)(detach(sizes), axes)
    unit = where(minimum(lt(0, unit), is_finite(unit)), unit, 1)
    is_zero = eq(sizes, 0)
    terms = power(div(where(is_zero, unit, sizes), unit), p)
    total = sum_(where(is_zero, 0 if p > 0 else math.inf, terms), axes)
    return cast(mul(root(total, p) if p > 0 else power(total, 1 / p), unit), dtype)


def variance(x: Node, axes: Sequence[int], correction: float, as_deviation: bool = False) -> Node:
    """The sum of squared deviations over the count less `correction`, or the root of that."""
    x, count = _as_floats(x), _count(x, axes)
    scale = scale_for_squares(x, axes) if _is_widest(x.dtype) else None
    values = mul(x, scale) if scale else _widened(x)
    centred = sub(values, div(sum_(values, axes), count))
    result = div(sum_(_squared(centred), axes), max(count - correction, 0))
    result = root(result) if as_deviation else result
    if scale:
        result = div(result, scale) if as_deviation else div(div(result, scale), scale)
    return cast(result, real_dtype(x.dtype))
