"""Gathering and scattering by a row of `edge_index`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tiga.pyg import attention, scattering
from tiga.pyg import expressions as ex
from tiga.pyg.dispatch import Rule, elements, first_axis, is_end, is_row, on_edges, rule
from tiga.pyg.tensors import Deferred, EdgeValue, refusal, tag_of


@rule("__getitem__")
def _subscript(x: Any, key: Any) -> Any:
    return _index_select(x, 0, first_axis(key))


@rule("index_select")
def _index_select(x: Any, dim: int, index: Any) -> Any:
    if not is_row(index):
        return None
    if dim not in (0, -x.ndim):  # an expression has the edges as its first axis
        return elements(x.movedim(dim, 0).index_select(0, index)).movedim(0, dim)
    later = attention.deferred_gather(x, index)
    return ex.gathered(index.edges, index.end, elements(x)) if later is None else later


rule("add __add__")(attention.with_epsilon)


@rule("view")
def _row_on_other_axis(x: Any, *shape: Any, **options: Any) -> Any:
    lengths = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
    if not is_row(x) or lengths[:1] != [1] or sorted(lengths) != [-1, *[1] * (len(lengths) - 1)]:
        return None
    return _spread(x, lengths.index(-1), [len(x) if n < 0 else n for n in lengths])


@rule("expand_as")
def _spread_as(x: Any, other: Any) -> Any:
    is_spread = tag_of(x)[0] == "spread" and x.ndim == other.ndim
    return _spread(x.tag[1], x.tag[2], other.shape) if is_spread else None


def _spread(row: EdgeValue, axis: int, shape: Sequence[int]) -> Deferred:
    """A row of `edge_index` along a later axis, which only a scatter can take."""

    def make() -> torch.Tensor:
        raise refusal("a row of edge_index on a later axis can only be the index of a scatter")

    return Deferred.of(("spread", row, axis), make, shape, row.dtype, row.device)


@rule("embedding")
def _embedding(index: Any, weight: Any, **options: Any) -> Any:
    is_plain = all(options.get(key) is None for key in ("padding_idx", "max_norm"))
    is_dense = not options.get("scale_grad_by_freq") and not options.get("sparse")
    return _index_select(weight, 0, index) if is_plain and is_dense else None


@rule("scatter_reduce")
def _scatter_reduce(
    x: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Any:
    if tag_of(index)[0] == "spread" and index.tag[2] == dim % x.ndim and index.shape == src.shape:
        x, src = x.movedim(dim, 0), src.movedim(dim, 0)
        index = _like(index.tag[1], src)
        return x.scatter_reduce(0, index, src, reduce, include_self=include_self).movedim(0, dim)
    if not is_end(index) or dim not in (0, -x.ndim):
        return None
    if not (index.shape == src.shape and src.shape[1:] == x.shape[1:] and src.dtype == x.dtype):
        return None
    return scattering.scattered(x, index, on_edges(index.edges, src), reduce, include_self)


@rule("scatter_add")
def _scatter_add(x: Any, dim: int, index: Any, src: Any) -> Any:
    return _scatter_reduce(x, dim, index, src, "sum")


@rule("index_add")
def _index_add(x: Any, dim: int, index: Any, source: Any, *, alpha: float = 1) -> Any:
    if not is_row(index) or len(source) != len(index):
        return None
    return _scatter_add(x, dim, _like(index, source), source if alpha == 1 else source * alpha)


def _like(row: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return row.view(-1, *[1] * (values.ndim - 1)).expand(values.shape)


def _in_place(each: Rule, x: Any, *args: Any, **kwargs: Any) -> Any:
    if (result := each(x, *args, **kwargs)) is None:
        return None
    return x.become(result) if isinstance(x, Deferred) else x.copy_(result)


rule("scatter_reduce_")(partial(_in_place, _scatter_reduce))
rule("scatter_add_")(partial(_in_place, _scatter_add))
rule("index_add_")(partial(_in_place, _index_add))


@rule("__setitem__")
def _assign(x: Any, key: Any, values: Any) -> Any:
    index = first_axis(key)
    if not is_row(index) or getattr(values, "shape", None) != (len(index), *x.shape[1:]):
        return None
    if not len(index):
        return x
    return _in_place(scattering.assigned, x, index, on_edges(index.edges, values))
