"""Dropout and random values. Torch's generator seeds each call, but the numbers are Tiga's own."""

from __future__ import annotations

from typing import Any

from tiga.compiler.ops import random
from tiga.compiler.ops.elementwise import default_float
from tiga.dtypes import as_dtype, category
from tiga.interop.calling import Function
from tiga.interop.torch_functions.table import FUNCTIONS, named, rounded_once
from tiga.tensors.operands import integers
from tiga.tensors.random import rand, randn, random_bits
from tiga.tensors.tensor import Tensor, wrap


def _happens(like: Tensor, probability: float) -> Tensor:
    if not 0 <= probability <= 1:
        raise ValueError(f"a probability is between 0 and 1, not {probability}")
    return wrap(random.happens(random_bits(like.node.shape, None, like.device), probability))


@named()
def dropout(x: Tensor, p: float = 0.5, training: bool = True, *, train: bool = True) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout's probability is between 0 and 1, not {p}")
    if not (training and train and p):
        return x
    if category(x.node.dtype) not in "fc":
        raise TypeError(f"dropout is not defined for a {x.node}")
    kept, scale = _happens(x, 1 - p), 1 / (1 - p) if p < 1 else 0
    return rounded_once(lambda x: x * (kept.astype(x.dtype) * scale))(x)  # a NaN stays, as in Torch


@named()
def _bernoulli(x: Tensor, p: Any = None) -> Tensor:
    if isinstance(p, int | float):
        return _happens(x, p).astype(x.dtype)
    return (rand(x.node.shape, device=x.device) < (x if p is None else p)).astype(x.dtype)


def _of_shape(draw: Function) -> Function:
    def function(*size: Any, dtype: Any = None, device: Any = None) -> Any:
        return draw(integers(size), dtype=as_dtype(dtype or default_float.get()), device=device)

    return function


def _like(draw: Function) -> Function:
    return lambda x, *, dtype=None: draw(x.node.shape, dtype=dtype or x.dtype, device=x.device)


FUNCTIONS |= {"rand": _of_shape(rand), "randn": _of_shape(randn)}
FUNCTIONS |= {"rand_like": _like(rand), "randn_like": _like(randn)}
