"""Torch's scatters by a row of `edge_index`, which is where a layer's messages become a kernel."""

from __future__ import annotations

from functools import partial

import torch

from tiga.dtypes import as_dtype
from tiga.messages import reducers
from tiga.pyg import attention
from tiga.pyg.edges import TARGET
from tiga.pyg.expressions import gathered, in_torch, native_device, own, reduced
from tiga.pyg.tensors import EdgeValue, refusal, tag_of
from tiga.tensors.creation import arange


def degree(index: EdgeValue, count: int, dtype: torch.dtype) -> torch.Tensor:
    edges = index.edges if index.end == TARGET else index.edges.reversed()
    device = native_device(index.device)
    return in_torch(edges.in_degree(count).astype(as_dtype(dtype)).to(device))


def scattered(
    start: torch.Tensor, index: EdgeValue, messages: EdgeValue, reduce: str, include_self: bool
) -> torch.Tensor:
    """`start.scatter_reduce(0, index, messages, reduce, include_self=include_self)`."""
    assert index.end is not None
    end, count, tag = index.end, len(start), tag_of(start)
    fill = tag[1] if tag[0] == "filled" else None
    if fill == 0 and (reduce == "sum" or not include_self):
        run = partial(
            scattered, start.new_zeros(start.shape), index, reduce=reduce, include_self=include_self
        )
        if (later := attention.deferred_scatter(reduce, messages, end, count, run)) is not None:
            return later
    if reduce == "sum" and (include_self or fill == 0):
        total = _sum(index, messages, count)
        return total if fill == 0 else start + total
    if reduce == "prod" and (include_self or fill == 1):
        product = reduced(reducers.prod(), [messages], end, count)
        return product if fill == 1 else start * product
    if include_self or not (fill == 0 or (tag[0] != "filled" and _is_zero(start))):
        raise refusal(f"scatter_reduce with {reduce!r} must start from zeros, and not include them")
    if reduce == "mean":
        return reduced(reducers.mean(empty=0), [messages], end, count)
    return _extreme(index, messages, count, reduce)


def _sum(index: EdgeValue, messages: EdgeValue, count: int) -> torch.Tensor:
    assert index.end is not None
    if messages.tag == ("filled", 1) and messages.ndim == 1:
        return degree(index, count, messages.dtype)
    if pair := attention.scores_and_values(messages, index.end):
        return reduced(reducers.online_softmax(), pair, index.end, count)
    return reduced(reducers.sum(), [messages], index.end, count).to(messages.dtype)


def _is_zero(start: torch.Tensor) -> bool:
    return not start.requires_grad and not start.any()


def _extreme(index: EdgeValue, messages: EdgeValue, count: int, reduce: str) -> torch.Tensor:
    assert index.end is not None
    end = index.end
    reducer = {"amax": reducers.max, "amin": reducers.min}[reduce](empty=0)
    result = reduced(reducer, [messages], end, count)
    if not result.requires_grad or not (zeros := int((result == 0).sum())):
        return result
    if zeros == int((degree(index, count, torch.int64) == 0).sum()) * (result.numel() // count):
        return result  # they are all in rows without edges
    # Where the result is 0, Torch counts the 0 that it started from among the ties.
    with torch.no_grad():
        ties = reduced(reducers.sum(), [(messages == 0).to(messages.dtype)], end, count)  # type: ignore[list-item]
        share = torch.where(result == 0, ties / (ties + 1), 1)
    return result * share


def assigned(start: torch.Tensor, index: EdgeValue, values: EdgeValue) -> torch.Tensor:
    """`start` after `start[index] = values`: the last value wins, and all get its gradient."""
    assert index.end is not None
    edges, end, count = index.edges, index.end, len(start)
    place = own(
        edges,
        arange(edges.count, device="cpu") if edges.order is None else edges.order,
        index.device,
    )
    last = reduced(reducers.max(empty=-1), [place], end, count)
    column = (-1, *[1] * (start.ndim - 1))
    is_last = (place == gathered(edges, end, last)).view(column)
    shares = torch.where(is_last, values, values - values.detach())
    total = reduced(reducers.sum(), [shares], end, count)  # type: ignore[list-item]
    return torch.where((last >= 0).view(column), total, start)
