"""Operators in terms of others, where Torch's own formula would take more passes, or has none.

A backward formula writes `x - mean` anew for each use. As one value it would be stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tiga.interop.paged.elements import compute

FORMULAS: dict[str, Callable[..., Any]] = {}
_NONE, _MEAN = 0, 1  # Torch's reductions of a loss


def _formula(function: Callable[..., Any]) -> Callable[..., Any]:
    FORMULAS[function.__name__] = function
    return function


def _wide(x: Tensor) -> Tensor:
    """In the dtype that Torch's kernels work in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _now(*tensors: Any) -> list[Tensor]:
    """Small paged tensors as ordinary ones, from one pass."""
    compute([x.elements.storage.value.node for x in tensors])
    return [x.whole() for x in tensors]


def _channels(x: Tensor) -> tuple[list[int], list[int], int]:
    """The axes that a batch norm reduces, the shape of a channel's values, and their number."""
    axes = [0, *range(2, x.ndim)]
    return axes, [-1] + [1] * (x.ndim - 2), x.numel() // max(x.shape[1], 1)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each channel."""
    axes, shape, count = _channels(x)
    if x.dtype == torch.float64:  # nothing is wider, so the squares are taken about the mean
        (mean,) = _now(x.mean(axes))
        return mean, _now((x - mean.view(shape)).square().sum(axes))[0] / count
    sums, squares = _now(x.double().sum(axes), x.double().square().sum(axes))
    mean = sums / count
    return mean, (squares / count - mean * mean).clamp(min=0)


@_formula
def native_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    _, shape, count = _channels(x)
    if training:
        mean, variance = _moments(x)
        unbiased = variance * (count / max(count - 1, 1))
        for running, new in (running_mean, mean), (running_var, unbiased):
            if running is not None:
                running.copy_(momentum * new + (1 - momentum) * running)
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = running_mean, running_var.double()
    wide = _wide(x)
    mean, scale = mean.to(wide.dtype), (variance + eps).rsqrt().to(wide.dtype)
    y = (wide - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
    y = (y if bias is None else y + bias.view(shape)).to(x.dtype)
    return (y, mean, scale) if training else (y, mean.new_empty(0), mean.new_empty(0))


@_formula
def native_batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    axes, shape, count = _channels(x)
    if not training:
        mean, scale = running_mean, (_wide(running_var) + eps).rsqrt()
    gradient, mean = _wide(gradient), mean.view(shape)
    of_bias, of_weight = gradient.sum(axes), (gradient * (_wide(x) - mean)).sum(axes) * scale
    if training:
        slope = (of_weight * scale / count).view(shape)
        gradient = gradient - (of_bias / count).view(shape) - (_wide(x) - mean) * slope
    of_x = gradient * (scale if weight is None else scale * weight).view(shape)
    dtype = x.dtype if weight is None else weight.dtype
    found = of_x.to(x.dtype), of_weight.to(dtype), of_bias.to(dtype)
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))


@_formula
def native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    axes = list(range(x.ndim - len(shape), x.ndim))
    if tuple(x.shape[x.ndim - len(shape) :]) != tuple(shape):
        raise RuntimeError(f"the last axes of {tuple(x.shape)} are not the normalized {shape}")
    mean = _wide(x).mean(axes, keepdim=True)
    centred = _wide(x) - mean
    scale = (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    y = centred * scale if weight is None else centred * scale * weight
    return (y if bias is None else y + bias).to(x.dtype), mean, scale


@_formula
def native_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rows: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grouped, (_, shape, _) = x.reshape(rows, groups, channels // groups * places), _channels(x)
    y, mean, scale = native_layer_norm(grouped, grouped.shape[2:], None, None, eps)
    y = y.view(x.shape) if weight is None else y.view(x.shape) * weight.view(shape)
    return (y if bias is None else y + bias.view(shape)).to(x.dtype), mean[..., 0], scale[..., 0]


def _chosen(x: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Where in each row its class is."""
    classes = torch.arange(x.shape[-1], device=x.device)
    return (target.unsqueeze(-1) == classes) & (target != ignore_index).unsqueeze(-1)


@_formula
def nll_loss_forward(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    if target.shape != x.shape[:-1] or target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(
            f"the target of a {tuple(x.shape)} input is int64 of shape {tuple(x.shape[:-1])}, "
            f"not {target.dtype} of shape {tuple(target.shape)}"
        )
    if target.numel():
        low, high = _now(
            *(f(target.where(target != ignore_index, 0)) for f in (torch.min, torch.max))
        )
        if low < 0 or high >= x.shape[-1]:
            raise IndexError(f"Target {int(low if low < 0 else high)} is out of bounds.")
    terms = _wide(x) if weight is None else _wide(x) * weight
    losses = -terms.where(_chosen(x, target, ignore_index), 0).sum(-1)
    if reduction == _NONE and x.ndim > 1:
        return losses.to(x.dtype), x.new_zeros(())
    if weight is None:
        weights = (target != ignore_index).sum().to(losses.dtype)
    else:
        weights = _wide(weight).where(_chosen(x, target, ignore_index), 0).sum()
    loss = losses.sum() / weights if reduction == _MEAN else losses.sum()
    return loss.to(x.dtype), weights.to(x.dtype)


@_formula
def nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    weights: Tensor,
) -> Tensor:
    each = -(gradient / weights if reduction == _MEAN else gradient).unsqueeze(-1)
    return (each if weight is None else each * weight).where(_chosen(x, target, ignore_index), 0)


@_formula
def threshold_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x <= threshold, 0, gradient)


@_formula
def hardshrink_backward(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, gradient)


FORMULAS["softshrink_backward"] = hardshrink_backward


@_formula
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """What dropout is on a GPU."""
    p = 0 if train is False else p
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


@_formula
def equal(x: Tensor, other: Tensor) -> bool:
    return x.shape == other.shape and bool((x == other).all())


@_formula
def allclose(x: Tensor, other: Tensor, *tolerances: Any) -> bool:
    return bool(torch.isclose(x, other, *tolerances).all())
