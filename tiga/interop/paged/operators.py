"""Torch's operators on Tiga values, where the table of its functions has another form or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tiga.compiler.ops import views
from tiga.interop.calling import Function, UnsupportedFormError
from tiga.interop.paged import indexing
from tiga.interop.torch_functions import FUNCTIONS
from tiga.tensors.tensor import Tensor, wrap

_MOST_PRODUCTS = 128


def _to_copy(x: Tensor, *, dtype: Any = None) -> Tensor:
    return x.astype(dtype or x.dtype)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Torch lets an empty vector stand among tensors of any shape."""
    return FUNCTIONS["cat"]([x for x in tensors if x.shape != (0,)] or tensors, dim)


def _bmm(a: Tensor, b: Tensor) -> Any:
    """A few large matrices, such as one for each head, go to BLAS. Many small ones are rows."""
    count = a.shape[0]
    if count != b.shape[0]:
        raise RuntimeError(f"bmm cannot pair {count} matrices with {b.shape[0]}")
    if not 0 < count < min(max(*a.shape[1:], *b.shape[1:]), _MOST_PRODUCTS):
        return FUNCTIONS["bmm"](a, b)
    return FUNCTIONS["stack"]([a[n] @ b[n] for n in range(count)], 1).transpose(0, 1)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if dims:
        return FUNCTIONS["roll"](x, shifts, dims)
    return FUNCTIONS["roll"](x.reshape(x.node.size), shifts, [0]).reshape(x.shape)


def _slice_backward(
    gradient: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    whole = views.alias(views.constant(0, tuple(shape), gradient.node.dtype))
    part = views.slice_(whole, dim % len(shape), range(shape[dim])[start:end:step])
    return gradient if part is whole else wrap(views.slice_.gradient(part, gradient.node, 0))


def _select_backward(gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    index %= shape[dim]
    return _slice_backward(gradient.unsqueeze(dim), shape, dim, index, index + 1, 1)


def _of_scores(name: str) -> Function:
    def function(x: Tensor, dim: int, half_to_float: bool) -> Any:
        if not x.node.size or not x.ndim:
            raise UnsupportedFormError(f"{name} of a {x.node}")
        return FUNCTIONS[name](x, dim, "float32" if half_to_float else None)

    return function


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True) -> Any:
    if not x.ndim or not x.node.size:
        raise UnsupportedFormError(f"the order of a {x.node}")
    return x.topk(k, axis=dim, largest=largest)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
    return _topk(x, x.shape[dim] if x.ndim else 1, dim, descending)


def _new_empty_strided(x: Tensor, size: Sequence[int], stride: Any, **options: Any) -> Any:
    return FUNCTIONS["new_zeros"](x, size, **options)


OPERATORS: dict[str, Function] = {
    "_to_copy": _to_copy,
    "cat": _cat,
    "bmm": _bmm,
    "mv": lambda matrix, vector: (matrix @ vector[:, None])[:, 0],
    "topk": _topk,
    "sort": _sort,
    "roll": _roll,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "_softmax": _of_scores("softmax"),
    "_log_softmax": _of_scores("log_softmax"),
    "new_empty_strided": _new_empty_strided,
    "constant_pad_nd": lambda x, pad, value=0: FUNCTIONS["pad"](x, pad, "constant", value),
    "uniform_": lambda x, low=0.0, high=1.0: FUNCTIONS["rand_like"](x) * (high - low) + low,
    "normal_": lambda x, mean=0.0, std=1.0: FUNCTIONS["randn_like"](x) * std + mean,
    "bernoulli_": lambda x, p=0.5: FUNCTIONS["bernoulli"](x, p),
    **indexing.OPERATORS,
}
