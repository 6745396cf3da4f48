"""Reductions and products over the features of a row."""

from __future__ import annotations

import math
import operator
import string
from functools import partial, reduce
from typing import Any, NamedTuple

from tiga.compiler.ops import views
from tiga.interop.torch_functions.elementwise import clamp, root
from tiga.interop.torch_functions.shapes import chunk, unbind
from tiga.interop.torch_functions.table import FUNCTIONS, Function, alias, named
from tiga.tensors.functions import concat, where
from tiga.tensors.operands import integers
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import UntraceableError


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _reduction(method: Function) -> Function:
    def function(
        x: Tensor,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
    ) -> Any:
        return method(x.astype(dtype) if dtype else x, dim, keepdims=keepdim)

    return function


sum_, mean = (_reduction(method) for method in (Tensor.sum, Tensor.mean))
amax, _amin, _argmax = (_reduction(method) for method in (Tensor.max, Tensor.min, Tensor.argmax))
FUNCTIONS |= {"sum": sum_, "mean": mean, "amax": amax, "amin": _amin, "argmax": _argmax}
FUNCTIONS["argmin"] = lambda x, dim=None, keepdim=False: _argmax(-x, dim, keepdim)


def _extremes(name: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return FUNCTIONS[f"{name}imum"](x, dim)
    if dim is None:
        return FUNCTIONS[f"a{name}"](x)
    # Unlike amax, this gives the whole gradient to the first of several ties.
    first, axis = FUNCTIONS[f"arg{name}"](x, dim, True), dim % x.ndim
    chosen = wrap(views.extend(views.positions(x.shape[axis]), x.ndim - axis)) == first
    values = sum_(where(chosen, x, 0), dim, keepdim).astype(x.dtype)
    return Extremes(values, first.reshape(values.shape))


@named()
def norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    p = 2 if p in (None, "fro") else p
    if p in (math.inf, -math.inf):
        return (amax if p > 0 else _amin)(abs(x), dim, keepdim)
    if p in (0, 1):
        return sum_(abs(x) if p else (x != 0).astype(x.dtype), dim, keepdim)
    return root(sum_(abs(x) ** p, dim, keepdim), p)


@named()
def _linalg_norm(x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    if ord not in (None, "fro") and dim is not None and len(integers([dim])) > 1:
        raise UntraceableError(f"linalg_norm of matrices takes only 'fro', not {ord!r}")
    return norm(x, ord, dim, keepdim)


@named()
def _normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    return x / clamp(norm(x, p, dim, True), min=eps)


@named()
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    return sum_(_normalize(x1, 2, dim, eps) * _normalize(x2, 2, dim, eps), dim)


@named()
def _linalg_vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Any:
    return sum_(x.conj() * y, dim)


@named("cross", "linalg_cross")
def _cross(x: Tensor, other: Tensor, dim: int = -1) -> Any:
    if (x.shape[dim], other.shape[dim]) != (3, 3):
        raise ValueError(f"cross needs vectors of length 3, not {x.shape} and {other.shape}")
    a, b = chunk(x, 3, dim), chunk(other, 3, dim)
    return concat([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], dim)


@named()
def _var(
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    squares = sum_(abs(x - mean(x, dim, True)) ** 2, dim, keepdim)
    return squares / (
        x.node.size // squares.node.size - (unbiased if correction is None else correction)
    )


@named()
def logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    top = amax(x, dim, True).detach()
    top = where(abs(top) < math.inf, top, 0)
    total = sum_((x - top).exp(), dim, keepdim).log()
    return total + top.reshape(total.shape)


@named()
def _prod(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    product = reduce(operator.mul, unbind(x, dim))
    return product.unsqueeze(dim) if keepdim else product


@named()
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
    return Tensor.sum(reduce(operator.mul, aligned), range(len(result), len(letters)))


FUNCTIONS |= {
    "max": partial(_extremes, "max"),
    "min": partial(_extremes, "min"),
    "any": lambda x, dim=None, keepdim=False: amax(x != 0, dim, keepdim),
    "all": lambda x, dim=None, keepdim=False: _amin(x != 0, dim, keepdim),
    "std": lambda *args, **kwargs: root(_var(*args, **kwargs)),
    "cumsum": Tensor.cumsum,
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: norm(x, ord, dim, keepdim),
    "pairwise_distance": lambda x1, x2, p=2.0, eps=1e-6, keepdim=False: norm(
        x1 - x2 + eps, p, -1, keepdim
    ),
    "matmul": Tensor.matmul,
    "addmm": lambda x, mat1, mat2, *, beta=1, alpha=1: beta * x + alpha * (mat1 @ mat2),
}
alias(mm="matmul", bmm="matmul", mv="matmul", dot="matmul")
