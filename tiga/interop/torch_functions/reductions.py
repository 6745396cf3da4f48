"""Reductions and products over the features of a row."""

from __future__ import annotations

import math
import operator
import string
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from tiga.compiler.ir import Node
from tiga.compiler.ops import reductions, statistics, views
from tiga.compiler.ops.elementwise import common_dtype
from tiga.dtypes import Shape, as_dtype, int64, uint8
from tiga.interop.calling import Function, UnsupportedFormError
from tiga.interop.torch_functions.elementwise import clamp, kind_of
from tiga.interop.torch_functions.shapes import axis_of, chunk, narrow
from tiga.interop.torch_functions.table import FUNCTIONS, named, rounded_once
from tiga.tensors.creation import full
from tiga.tensors.functions import concat, where
from tiga.tensors.operands import integers
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import UntraceableError


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def axes_of(x: Tensor, dim: Any) -> Shape:
    """In Torch, no axes means all of them."""
    chosen = () if dim is None or not x.ndim else integers([dim])
    return normalize_axis_tuple(chosen, x.ndim) or tuple(range(x.ndim))


def reduced(op: Function, x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    """`op(node, axes)`, which keeps the axes, as one of Torch's reductions."""
    axes = axes_of(x, dim)
    result = wrap(op(x.node, axes))
    return result if keepdim else result.reshape(reductions.without_axes(x.shape, axes))


def _truth(x: Tensor, result: Tensor) -> Tensor:
    """Torch's `any` and `all` of uint8 are uint8."""
    return result.astype(uint8) if x.node.dtype == uint8.dtype else result


def _reduction(op: Function) -> Function:
    def function(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        if dtype is None:
            return reduced(op, x, dim, keepdim)
        return reduced(op, x.astype(dtype), dim, keepdim).astype(dtype)

    return function


@rounded_once
def _product_of(x: Tensor, axes: Sequence[int]) -> Tensor:
    """By halves, so that a long axis takes few operations."""
    x = x.astype(int64) if kind_of(x) in "bi" else x
    for axis in axes:
        while (length := x.shape[axis]) != 1:
            if length % 2 or not length:
                one = full(views.with_length(x.shape, axis, 1), 1, dtype=x.dtype)
                x = concat([x, one], axis)
            else:
                x = narrow(x, axis, 0, length // 2) * narrow(x, axis, length // 2, length // 2)
    return x


def _product(x: Node, axes: Sequence[int]) -> Node:
    product: Tensor = _product_of(wrap(x), axes)
    return product.node


sum_, mean = _reduction(reductions.sum_), _reduction(statistics.mean)
amax, amin = _reduction(reductions.max_), _reduction(reductions.min_)


def _position(extreme: reductions.Reduce, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _position(extreme, x.reshape(x.node.size), 0).reshape((1,) * x.ndim * keepdim)
    first = partial(reductions.first_position, extreme=extreme, axis=axis_of(x, dim))
    return reduced(lambda node, _: first(node), x, dim, keepdim)


def _extremes(name: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return FUNCTIONS[f"{name}imum"](x, dim)
    if dim is None:
        return FUNCTIONS[f"a{name}"](x)
    # Unlike amax, this gives the whole gradient to the first of several ties.
    first, axis = FUNCTIONS[f"arg{name}"](x, dim, True), axis_of(x, dim)
    chosen = wrap(views.extend(views.positions(x.shape[axis]), x.ndim - axis)) == first
    values = sum_(where(chosen, x, 0), dim, keepdim).astype(x.dtype)
    return Extremes(values, first.reshape(values.shape))


@named("linalg_vector_norm")
def vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if isinstance(ord, str):
        raise UnsupportedFormError(f"the norm {ord!r} is not supported for this shape")
    return reduced(partial(statistics.norm, p=ord), x.astype(dtype or x.dtype), dim, keepdim)


@named()
def _norm(
    x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return vector_norm(x, 2 if p in (None, "fro") else p, dim, keepdim, dtype=dtype)


@named("linalg_matrix_norm")
def _matrix_norm(
    x: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord == "fro":
        return vector_norm(x, 2, dim, keepdim, dtype=dtype)
    if ord not in (1, -1, math.inf, -math.inf):
        raise UnsupportedFormError(f"the matrix norm {ord!r} needs singular values")
    rows, columns = axes = axes_of(x, dim)
    sums = vector_norm(x, 1, rows if abs(ord) == 1 else columns, True, dtype=dtype)
    return (amax if ord > 0 else amin)(sums, axes, keepdim)


@named()
def linalg_norm(
    x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord is None:
        return vector_norm(x, 2, dim, keepdim, dtype=dtype)
    if len(axes := axes_of(x, dim)) not in (1, 2):
        raise ValueError(f"the norm {ord!r} is taken over one axis or two, not {len(axes)}")
    return (vector_norm if len(axes) == 1 else _matrix_norm)(x, ord, axes, keepdim, dtype=dtype)


@named()
@rounded_once
def _normalize(x: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Any:
    scale = wrap(statistics.scale_for_squares(x.node, axes_of(x, dim))) if p else 1
    x = x * scale
    return x / clamp(vector_norm(x, p, dim, True), min=eps * scale)


@named()
@rounded_once
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    like = x1 * x2
    a, b = (x.astype(like.dtype).broadcast_to(like.shape) for x in (x1, x2))
    return sum_(_normalize(a, 2, dim, eps) * _normalize(b, 2, dim, eps), dim)


@named()
@rounded_once
def _linalg_vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Any:
    return sum_(x.conj() * y, dim)


@named()
@rounded_once
def _linalg_cross(x: Tensor, other: Tensor, *, dim: int = -1) -> Any:
    if (x.shape[dim], other.shape[dim]) != (3, 3):
        raise ValueError(f"cross needs vectors of length 3, not {x.shape} and {other.shape}")
    a, b = chunk(x, 3, dim), chunk(other, 3, dim)
    return concat([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], dim)


@named()
def _cross(x: Tensor, other: Tensor, dim: int | None = None) -> Any:
    """Without `dim` it takes the first axis of length 3, which for traced values is a feature's."""
    if dim is None:
        dim = x.shape.index(3) if 3 in x.shape else -1
    return _linalg_cross(x, other, dim=dim)


def _variance(
    as_deviation: bool,
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = unbiased if correction is None else correction
    op = partial(statistics.variance, correction=correction, as_deviation=as_deviation)
    return reduced(op, x, dim, keepdim)


@named()
@rounded_once
def _logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    x = x * 1.0 if kind_of(x) in "bi" else x
    top = amax(x, dim, True).detach()
    top = where(abs(top) < math.inf, top, 0)
    total = sum_((x - top).exp(), dim, keepdim).log()
    return total + top.reshape(total.shape)


@named()
def _cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return x.cumsum(dim) if dtype is None else x.astype(dtype).cumsum(dim).astype(dtype)


@named("matmul", "mm", "bmm", "mv", "dot")
def matmul(x: Tensor, other: Tensor) -> Tensor:
    is_plain = x.ndim == other.ndim == 2 and not other.node.traced
    return wrap((reductions.matmul if is_plain else reductions.contract)(x.node, other.node))


@named()
@rounded_once
def _addmm(x: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    product = alpha * matmul(mat1, mat2)
    return beta * x + product if beta else product


@named()
@rounded_once
def _einsum(equation: str, *operands: Any) -> Any:
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    # The axes that "..." stands for get letters of their own, aligned at the right.
    extra = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, tensors, strict=True)]
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(extra)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, extra, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        raise UntraceableError(f"einsum cannot repeat a letter in one operand: {equation!r}")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = result.replace("...", spare)
    letters = list(dict.fromkeys(result + "".join(terms)))
    aligned = [
        x.permute([term.index(c) for c in letters if c in term])[
            tuple(slice(None) if c in term else None for c in letters)
        ]
        for term, x in zip(terms, tensors, strict=True)
    ]
    total = Tensor.sum(reduce(operator.mul, aligned), range(len(result), len(letters)))
    return total.astype(as_dtype(common_dtype([x.node for x in tensors])))


FUNCTIONS |= {
    "sum": sum_,
    "mean": mean,
    "prod": _reduction(_product),
    "amax": amax,
    "amin": amin,
    "argmax": partial(_position, reductions.max_),
    "argmin": partial(_position, reductions.min_),
    "max": partial(_extremes, "max"),
    "min": partial(_extremes, "min"),
    "any": lambda x, dim=None, keepdim=False: _truth(x, sum_(x != 0, dim, keepdim) > 0),
    "all": lambda x, dim=None, keepdim=False: _truth(x, sum_(x == 0, dim, keepdim) == 0),
    "var": partial(_variance, False),
    "std": partial(_variance, True),
    "pairwise_distance": rounded_once(
        lambda x1, x2, p=2.0, eps=1e-6, keepdim=False: vector_norm(x1 - x2 + eps, p, -1, keepdim)
    ),
}
