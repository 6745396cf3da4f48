"""Inner products and norms. They are summed in double precision, and over all ranks of a graph."""

from __future__ import annotations

import math

import numpy as np

from tiga.dtypes import as_dtype, complex128, float64, int64
from tiga.graphs.graph import Graph
from tiga.tensors.functions import maximum, minimum, where
from tiga.tensors.tensor import Tensor

_HUGE_TERM = 2.0**900  # no sum of smaller ones overflows
_SHRINK = 2.0**-550  # for both factors of a huge term


def dot(a: Tensor, b: Tensor, *, graph: Graph | None = None) -> Tensor:
    """The sum of `conj(a) * b` over all elements, and over the ranks of a placed `graph`."""
    _check(a, b)
    dtype = (a * b).dtype
    if np.finfo(dtype.dtype).bits < 64:
        return wide_dot(a, b, graph).astype(dtype)
    a, b = a.astype(dtype).conj(), b.astype(dtype)
    fixed_a, fixed_b = a.detach(), b.detach()
    is_huge = (abs(a) * abs(b) > _HUGE_TERM) & (maximum(abs(a), abs(b)) < math.inf)
    shrunk = where(is_huge, fixed_a, 0) * _SHRINK * (fixed_b * _SHRINK)
    # In place of a huge term stands a zero with that term's derivatives.
    rest = where(is_huge, (a - fixed_a) * b + fixed_a * (b - fixed_b), a * b)
    return _total(rest, graph) + _total(where(is_huge, shrunk, 0), graph) / _SHRINK / _SHRINK


def vector_norm(x: Tensor, *, graph: Graph | None = None) -> Tensor:
    """The Euclidean length of all elements together. At zero its gradient is zero."""
    _check(x)
    unit, length = measure(x, graph)
    return (unit * length).astype(as_dtype(np.finfo(x.dtype.dtype).dtype))


def measure(x: Tensor, graph: Graph | None) -> tuple[Tensor, Tensor]:
    """A power of two near the largest element, and the length in that unit, both as float64.

    Dividing by the unit is exact, and leaves no square to overflow or underflow.
    """
    sizes = abs(x.detach())
    peak = (sizes.max() if x.node.size else sizes.sum()).astype(float64)
    if graph is not None:
        peak = graph.all_reduce(peak, "max")
    tiny = float(np.finfo(x.dtype.dtype).tiny)
    peak = minimum(maximum(peak, tiny), 1 / tiny)
    unit = 2.0 ** (peak.log() / math.log(2)).astype(int64).astype(float64)
    scaled = x * (1 / unit)
    square = wide_dot(scaled, scaled, graph).astype(float64)
    return unit, where(square == 0, 0, where(square == 0, 1, square).sqrt())


def wide_dot(a: Tensor, b: Tensor, graph: Graph | None) -> Tensor:
    """`dot` in double precision, for vectors whose products fit in it."""
    wide = complex128 if "c" in (a.node.dtype.kind, b.node.dtype.kind) else float64
    return _total(a.astype(wide).conj() * b.astype(wide), graph)


def _total(terms: Tensor, graph: Graph | None) -> Tensor:
    return terms.sum() if graph is None else graph.all_reduce(terms.sum())


def _check(*vectors: Tensor) -> None:
    for x in vectors:
        if not isinstance(x, Tensor) or x.node.dtype.kind not in "fc":
            found = x.node if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"a vector is a float or complex tg.Tensor, not a {found}")
        if x.shape != vectors[0].shape:
            raise ValueError(f"dot needs one shape, not {vectors[0].shape} and {x.shape}")
