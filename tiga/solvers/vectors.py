"""Inner products and norms. They are summed in double precision, and over all ranks of a graph."""

from __future__ import annotations

from tiga.compiler.ops.elementwise import common_dtype, real_dtype
from tiga.dtypes import as_dtype, complex128, float64
from tiga.graphs.graph import Graph
from tiga.tensors.functions import where
from tiga.tensors.tensor import Tensor


def dot(a: Tensor, b: Tensor, *, graph: Graph | None = None) -> Tensor:
    """The sum of `conj(a) * b` over all elements, and over the ranks of a placed `graph`."""
    _check(a, b)
    return wide_dot(a, b, graph).astype(as_dtype(common_dtype([a.node, b.node])))


def vector_norm(x: Tensor, *, graph: Graph | None = None) -> Tensor:
    """The Euclidean length of all elements together. At zero its gradient is zero."""
    _check(x)
    square = wide_dot(x, x, graph).astype(float64)
    length = where(square == 0, 0, where(square == 0, 1, square).sqrt())
    return length.astype(as_dtype(real_dtype(x.node.dtype)))


def wide_dot(a: Tensor, b: Tensor, graph: Graph | None) -> Tensor:
    wide = complex128 if "c" in (a.node.dtype.kind, b.node.dtype.kind) else float64
    total = (a.astype(wide).conj() * b.astype(wide)).sum()
    return total if graph is None else graph.all_reduce(total)


def _check(*vectors: Tensor) -> None:
    for x in vectors:
        if not isinstance(x, Tensor) or x.node.dtype.kind not in "fc":
            found = x.node if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"a vector is a float or complex tg.Tensor, not a {found}")
        if x.shape != vectors[0].shape:
            raise ValueError(f"dot needs one shape, not {vectors[0].shape} and {x.shape}")
