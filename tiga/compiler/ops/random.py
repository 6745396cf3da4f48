"""Random values as a function of a key and of each element's position, so any page can draw them.

Element `i` gets output `i` of SplitMix64 (Steele, Lea and Flood, 2014) from the state `key`.
"""

from __future__ import annotations

import math

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.elementwise import FLOAT32, FLOAT64, INT64, Elementwise, add, cast, mul
from tiga.compiler.ops.functions import bitwise_and
from tiga.dtypes import Array, NumpyDType, finfo

_INT32 = np.dtype(np.int32)
_STEP = 0x9E3779B97F4A7C15  # from one state to the next


def _mixed(states: Array) -> Array:
    z = states.view(np.uint64)
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return np.asarray(z ^ z >> 31).view(INT64)


class SplitMix(Elementwise):
    def __call__(self, states: Node) -> Node:  # type: ignore[override]
        return super().__call__(cast(states, INT64))


splitmix = SplitMix("splitmix", _mixed, None, kinds="i")


def first_states(seed: int, width: int) -> Array:
    """The states of the first row. The key is the mixed seed, so that near seeds are far apart."""
    key = _mixed(np.array([(seed + _STEP) % 2**64], np.uint64)).view(np.uint64)
    return np.asarray(key + np.arange(1, width + 1, dtype=np.uint64) * _STEP).view(INT64)


def bits(rows: Node, first: Node) -> Node:
    """64 random bits for each element, from the number of its row and from `first_states`."""
    stride = (first.size * _STEP + 2**63) % 2**64 - 2**63
    return splitmix(add(mul(rows, stride), first))


def uniform(source: Node, dtype: NumpyDType) -> Node:
    """In [0, 1): the multiples of the spacing that `dtype` has just below 1."""
    digits = finfo(dtype).nmant + 1
    whole = bitwise_and(source if digits > 31 else cast(source, _INT32), (1 << digits) - 1)
    return cast(mul(cast(whole, FLOAT64 if digits > 31 else FLOAT32), 2.0**-digits), dtype)


def normal(source: Node, dtype: NumpyDType) -> Node:
    """By Box and Muller's method. The angle comes from mixing the same bits again."""
    real = FLOAT64 if dtype == FLOAT64 else FLOAT32
    radius = ew.sqrt(mul(ew.log(ew.sub(1, uniform(source, real))), -2))
    angle = mul(ew.sub(uniform(splitmix(source), real), 0.5), math.pi)
    return cast(mul(radius, ew.sin(angle) if real == FLOAT64 else _near_sine(angle)), dtype)


def _near_sine(x: Node) -> Node:
    """Taylor's series, to float32's precision within a right angle. Unlike `sin`, it vectorises."""
    square, series = mul(x, x), ew.conform(1, x.shape, x.dtype)
    for n in range(12, 0, -2):
        series = ew.sub(1, mul(mul(square, 1 / (n * (n + 1))), series))
    return mul(x, series)


def happens(source: Node, probability: float) -> Node:
    """True with that probability, to within 2**-32."""
    count = round(probability * 2**32)
    if count == 2**32:
        return ew.eq(source, source)
    return ew.lt(cast(source, _INT32), count - 2**31)
