"""What `torch.nn` modules call: activations, normalisations and linear maps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tiga.interop.torch_functions.elementwise import clamp, erf, expm1, log1p
from tiga.interop.torch_functions.reductions import amax, logsumexp, mean, sum_
from tiga.interop.torch_functions.shapes import chunk, look_up
from tiga.interop.torch_functions.table import FUNCTIONS, alias, named, refusal
from tiga.tensors.functions import where
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import UntraceableError


@named()
def _hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@named()
def _elu(x: Tensor, alpha: float = 1.0, inplace: bool = False) -> Any:
    return where(x > 0, x, alpha * expm1(clamp(x, max=0)))


@named()
def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Any:
    smooth = log1p(clamp(x * beta, max=threshold).exp()) / beta
    return where(x * beta > threshold, x, smooth)


@named()
def _gelu(x: Tensor, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


@named()
def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and p:
        raise UntraceableError(refusal("dropout"))
    return x


@named()
def _softmax(x: Tensor, dim: int, _stacklevel: int = 3, dtype: Any = None) -> Any:
    x = x.astype(dtype or x.dtype)
    weights = (x - amax(x, dim, True).detach()).exp()
    return weights / sum_(weights, dim, True)


@named()
def _log_softmax(x: Tensor, dim: int, _stacklevel: int = 3, dtype: Any = None) -> Any:
    x = x.astype(dtype or x.dtype)
    return x - logsumexp(x, dim, True)


@named()
def _rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Any:
    eps = np.finfo(x.node.dtype).eps if eps is None else eps
    x = x * (mean(x * x, range(-len(normalized_shape), 0), True) + eps) ** -0.5
    return x if weight is None else x * weight


@named()
def _layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    centred = x - mean(x, range(-len(normalized_shape), 0), True)
    x = _rms_norm(centred, normalized_shape, weight, eps)
    return x if bias is None else x + bias


def _scaled_by_channel(x: Tensor, weight: Any, bias: Any) -> Tensor:
    x = x if weight is None else x * _by_channel(weight, x)
    return x if bias is None else x + _by_channel(bias, x)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 2))


@named()
def _batch_norm(
    x: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        raise UntraceableError(
            "batch_norm in training mixes values along the first axis; use LayerNorm"
        )
    x = (x - _by_channel(running_mean, x)) / _by_channel(running_var + eps, x).sqrt()
    return _scaled_by_channel(x, weight, bias)


@named()
def _group_norm(
    x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    groups = x.reshape(x.shape[0], num_groups, -1)
    normalized = _layer_norm(groups, groups.shape[2:], eps=eps)
    return _scaled_by_channel(normalized.reshape(x.shape), weight, bias)


@named()
def _linear(x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    return x @ weight.T if bias is None else x @ weight.T + bias


@named()
def _bilinear(x1: Tensor, x2: Tensor, weight: Tensor, bias: Any = None) -> Any:
    result = sum_(x1[..., None, :, None] * weight * x2[..., None, None, :], (-2, -1))
    return result if bias is None else result + bias


@named()
def _gru_cell(
    x: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    given, held = chunk(_linear(x, w_ih, b_ih), 3, -1), chunk(_linear(hx, w_hh, b_hh), 3, -1)
    reset, keep = ((given[gate] + held[gate]).sigmoid() for gate in range(2))
    return (1 - keep) * (given[2] + reset * held[2]).tanh() + keep * hx


@named()
def _embedding(
    x: Tensor,
    weight: Tensor,
    *,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if scale_grad_by_freq:
        raise UntraceableError("embedding cannot scale its gradient by frequency")
    return look_up(weight, x)


FUNCTIONS |= {
    # Tensors are immutable, so `inplace` changes nothing but the result.
    "relu": lambda x, inplace=False: x.relu(),
    "relu6": lambda x, inplace=False: _hardtanh(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "prelu": lambda x, weight: where(x > 0, x, x * _by_channel(weight, x)),
    "selu": lambda x, inplace=False: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "celu": lambda x, alpha=1.0, inplace=False: alpha * _elu(x / alpha),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "mish": lambda x, inplace=False: x * _softplus(x).tanh(),
    "softsign": lambda x: x / (1 + abs(x)),
    "log_sigmoid": lambda x: -_softplus(-x),
    "hardsigmoid": lambda x, inplace=False: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x, inplace=False: x * _hardtanh(x + 3, 0, 6) / 6,
    "tanhshrink": lambda x: x - x.tanh(),
    "softshrink": lambda x, lambd=0.5: x - clamp(x, -lambd, lambd),
    "hardshrink": lambda x, lambd=0.5: where(abs(x) <= lambd, 0, x),
    "threshold": lambda x, threshold, value, inplace=False: where(x <= threshold, value, x),
    "glu": lambda x, dim=-1: chunk(x, 2, dim)[0] * chunk(x, 2, dim)[1].sigmoid(),
    "softmin": lambda x, *args, **kwargs: _softmax(-x, *args, **kwargs),
}
alias(_threshold="threshold")
