"""What `torch.nn` modules call: activations, normalisations and linear maps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import wraps
from typing import Any

from tiga.compiler.ops.statistics import scale_for_squares
from tiga.dtypes import finfo
from tiga.interop.calling import Function, UnsupportedFormError
from tiga.interop.torch_functions.elementwise import clamp, erfc, expm1, like, log1p
from tiga.interop.torch_functions.reductions import amax, matmul, sum_
from tiga.interop.torch_functions.shapes import chunk, look_up
from tiga.interop.torch_functions.table import FUNCTIONS, alias, named, rounded_once
from tiga.tensors.functions import maximum, minimum, where
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import UntraceableError


@named()
def _hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    low, high = like(x, min_val), like(x, max_val)
    return where(x <= low, low, where(x >= high, high, x))


@named()
@rounded_once
def _elu(x: Tensor, alpha: float = 1.0) -> Any:
    return where(x > 0, x, alpha * expm1(clamp(x, max=0)))


@named()
@rounded_once
def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return where(x * beta > threshold, x, -_log_sigmoid(-beta * x) / beta)


@named()
@rounded_once
def _log_sigmoid(x: Tensor) -> Any:
    is_low = x < 0  # unlike abs, this gives the right second derivative at zero
    return where(is_low, x, 0) - log1p(where(is_low, x, -x).exp())


@named()
@rounded_once
def _gelu(x: Tensor, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    if approximate != "none":
        raise ValueError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return 0.5 * x * erfc(x * -math.sqrt(0.5))


@named()
@rounded_once
def _leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Any:
    return where(x > 0, x, x * negative_slope)


@named()
@rounded_once
def _celu(x: Tensor, alpha: float = 1.0) -> Any:
    return where(x > 0, x, alpha * expm1(clamp(x, max=0) / alpha))


@named()
@rounded_once
def _softshrink(x: Tensor, lambd: float = 0.5) -> Any:
    return x - clamp(x, -lambd, lambd)


@named()
def _glu(x: Tensor, dim: int = -1) -> Any:
    if x.shape[dim] % 2:
        raise ValueError(f"glu needs an even length, but axis {dim} of a {x.node} is odd")
    value, gate = chunk(x, 2, dim)
    return rounded_once(lambda value, gate: value * gate.sigmoid())(value, gate)


def _of_scores(function: Function) -> Function:
    """Torch's softmax, from a function of the scores less their maximum, and of their axis."""

    @rounded_once
    def shifted(x: Tensor, dim: int) -> Any:
        return function(x - amax(x, dim, True).detach(), dim)

    def softmax(x: Tensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3) -> Any:
        implicit = 0 if x.ndim in (0, 1, 3) else 1
        return shifted(x.astype(dtype or x.dtype), implicit if dim is None else dim)

    return softmax


_softmax = _of_scores(lambda x, dim: (weights := x.exp()) / sum_(weights, dim, True))
_log_softmax = _of_scores(lambda x, dim: x - sum_(x.exp(), dim, True).log())


def _standardized(x: Tensor, shape: Sequence[int], eps: Any, centred: bool) -> Any:
    """`x` over the root of its mean square along its last axes, which have `shape`."""
    if x.shape[x.ndim - len(shape) :] != tuple(shape):
        raise ValueError(f"the last axes of a {x.node} are not the normalized {tuple(shape)}")
    axes, count = range(x.ndim - len(shape), x.ndim), math.prod(shape)
    scale = wrap(scale_for_squares(x.node, axes))
    if eps:  # it outweighs any square that underflows, and must itself stay above zero
        scale = minimum(scale, 1)
        eps = maximum(eps * scale * scale, min(eps, float(finfo(x.node.dtype).tiny)))
    x = x * scale
    if centred:
        x = x - sum_(x, axes, True) / count
    return x * (sum_(x * x, axes, True) / count + eps) ** -0.5


def _in_dtype_of_input(function: Function) -> Function:
    """A normalisation of float16 values may have float32 parameters."""
    wide = rounded_once(function)
    return wraps(function)(lambda x, *args, **kwargs: wide(x, *args, **kwargs).astype(x.dtype))


@named()
@_in_dtype_of_input
def _rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Any:
    eps = float(finfo(x.node.dtype).eps) if eps is None else eps
    x = _standardized(x, normalized_shape, eps, centred=False)
    return x if weight is None else x * weight


@named()
@_in_dtype_of_input
def _layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    x = _standardized(x, normalized_shape, eps, centred=True)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _scaled_by_channel(x: Tensor, weight: Any, bias: Any) -> Tensor:
    x = x if weight is None else x * _by_channel(weight, x)
    return x if bias is None else x + _by_channel(bias, x)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 2))


@named()
@_in_dtype_of_input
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
    if training or running_mean is None:
        raise UntraceableError(
            "batch_norm in training mixes values along the first axis; use LayerNorm"
        )
    x = (x - _by_channel(running_mean, x)) / _by_channel(running_var + eps, x).sqrt()
    return _scaled_by_channel(x, weight, bias)


@named()
@_in_dtype_of_input
def _group_norm(
    x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    groups = x.reshape(x.shape[0], num_groups, -1)
    normalized = _layer_norm(groups, groups.shape[2:], eps=eps)
    return _scaled_by_channel(normalized.reshape(x.shape), weight, bias)


@named()
@rounded_once
def _linear(x: Tensor, weight: Tensor, bias: Any = None) -> Any:
    return matmul(x, weight.T) if bias is None else matmul(x, weight.T) + bias


@named()
@rounded_once
def _bilinear(x1: Tensor, x2: Tensor, weight: Tensor, bias: Any = None) -> Any:
    terms = x1[..., None, :, None] * weight * x2[..., None, None, :]
    result = sum_(terms, (-2, -1)).astype(terms.dtype)
    return result if bias is None else result + bias


@named()
@rounded_once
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
    padding_idx: int | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if scale_grad_by_freq:
        raise UnsupportedFormError("embedding cannot scale its gradient by frequency")
    rows = look_up(weight, x)
    if padding_idx is None:
        return rows
    return where((x == padding_idx % weight.shape[0])[..., None], rows.detach(), rows)


_ACTIVATIONS: dict[str, Function] = {
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * _softplus(x).tanh(),
    "softsign": lambda x: x / (1 + abs(x)),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * (_hardtanh(x + 3, 0, 6) / 6),
    "tanhshrink": lambda x: x - x.tanh(),
}
FUNCTIONS |= {name: rounded_once(function) for name, function in _ACTIVATIONS.items()}
FUNCTIONS |= {
    "relu": Tensor.relu,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "prelu": lambda x, weight: where(x > 0, x, x * _by_channel(weight, x)),
    "hardshrink": lambda x, lambd=0.5: where(abs(x) <= lambd, 0, x),
    "threshold": lambda x, threshold, value: where(x <= like(x, threshold), like(x, value), x),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "softmin": lambda x, *args, **kwargs: _softmax(-x, *args, **kwargs),
}
alias(_threshold="threshold")
