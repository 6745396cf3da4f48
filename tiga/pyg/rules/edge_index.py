"""All that the handle knows: its rows, and choosing, reversing and adding edges."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tiga.pyg import expressions as ex
from tiga.pyg.dispatch import elements, first_axis, is_all, is_end, is_row, on_edges, rule
from tiga.pyg.edges import SOURCE, TARGET, Edges, stored
from tiga.pyg.tensors import EdgeHandle, EdgeValue, Symbolic, running_layer, tag_of
from tiga.tensors.creation import from_source, from_torch


@rule("__getitem__")
def _part_of_handle(x: Any, key: Any) -> Any:
    if not isinstance(x, EdgeHandle):
        return None
    key = first_axis(key)
    if isinstance(key, int):
        return ex.end_of(x.edges, (SOURCE, TARGET)[key], x.device)
    if isinstance(key, list) and key == [TARGET, SOURCE]:
        return x.flip(0)
    if not (isinstance(key, tuple) and len(key) == 2 and is_all(key[0])):
        return None
    if _is_mask(key[1], x.edges):
        return EdgeHandle.of(_selection(x.edges, key[1]), x.device)
    # A script picks links to train on in this way. A layer would go on to use them as a graph.
    is_choice = running_layer.get() is None and not isinstance(key[1], Symbolic | bool | None)
    return torch.stack([elements(row)[key[1]] for row in x]) if is_choice else None


@rule("unbind")
def _rows_of_handle(x: Any, dim: int = 0) -> Any:
    return (x[SOURCE], x[TARGET]) if isinstance(x, EdgeHandle) and dim in (0, -2) else None


@rule("__iter__")
def _iterate(x: Any) -> Any:
    return iter(x.unbind()) if isinstance(x, EdgeHandle) else None


@rule("flip")
def _flip(x: Any, dims: Any = None, *more: Any) -> Any:
    is_of_rows = isinstance(x, EdgeHandle) and not more and dims in (0, [0], (0,))
    return EdgeHandle.of(x.edges.reversed(), x.device) if is_of_rows else None


@rule("stack")
def _stack(rows: Sequence[Any], dim: int = 0, **options: Any) -> Any:
    if len(rows) != 2 or dim or options or not all(map(is_row, rows)):
        return None
    first, second = rows
    if first.edges is not second.edges or first.end == second.end:
        return None
    return EdgeHandle.of(
        first.edges if first.end == SOURCE else first.edges.reversed(), first.device
    )


@rule("clone contiguous detach long __deepcopy__")
def _same_handle(x: Any, *args: Any, **kwargs: Any) -> Any:
    return x if isinstance(x, EdgeHandle) else None  # it never changes


def _handle_on_device(method: str, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, EdgeHandle):
        return None
    like = getattr(torch.empty(0, dtype=x.dtype, device=x.device), method)(*args, **kwargs)
    return EdgeHandle.of(x.edges, like.device) if like.dtype == x.dtype else None


for _method in ("to", "cpu", "cuda"):
    rule(_method)(partial(_handle_on_device, _method))


@rule("max")
def _largest_node(x: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not (isinstance(x, EdgeHandle) or is_end(x)) or not x.edges.count:
        return None
    extent = max(x.edges.extent) if isinstance(x, EdgeHandle) else x.edges.extent[x.end]
    return torch.tensor(extent - 1, device=x.device)


@rule("min")
def _smallest_node(x: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not isinstance(x, EdgeHandle) or not x.edges.count:
        return None
    relation = x.edges.relation
    first_target = (from_source(relation.offsets) == 0).sum().item() - 1
    return torch.tensor(
        min(from_source(relation.columns).min().item(), first_target), device=x.device
    )


def _is_mask(key: object, edges: Edges) -> bool:
    return isinstance(key, torch.Tensor) and key.dtype == torch.bool and key.shape == (edges.count,)


def _selection(edges: Edges, mask: torch.Tensor) -> Edges:
    value = on_edges(edges, mask)
    if value.tag[0] == "loops":
        return edges.loops(value.tag[1])
    return edges.selected(stored(from_torch(ex.in_own_order(value)).to("cpu")))


@rule("__getitem__")
def _masked(x: Any, key: Any) -> Any:
    key = first_axis(key)
    owner = key if isinstance(key, EdgeValue) else x
    if not isinstance(owner, EdgeValue) or not _is_mask(key, owner.edges) or len(x) != len(key):
        return None
    result = ex.moved(value := on_edges(owner.edges, x), _selection(owner.edges, key))
    return result.clone() if result is value else result


@rule("cat concat")
def _with_loops(parts: Sequence[Any], dim: int = 0, **options: Any) -> Any:
    if len(parts) != 2 or options:
        return None
    first, new = parts
    if isinstance(first, EdgeHandle) and dim in (1, -1) and _are_loops(new):
        return EdgeHandle.of(first.edges.with_loops(new.shape[1]), first.device)
    if not isinstance(first, EdgeValue) or isinstance(new, EdgeValue) or first.end is not None:
        return None
    if dim not in (0, -first.ndim) or new.shape[1:] != first.shape[1:] or not first.edges.count:
        return None
    # PyG adds the values of the loops before the loops. On other edges this is still their `cat`.
    edges, column = first.edges.with_loops(len(new)), (-1, *[1] * (first.ndim - 1))
    is_new = ex.own(edges, edges.origin, first.device).view(column) < 0
    if tag_of(new)[0] == "filled":
        added = ex.constant(edges, new.tag[1], new)
    elif len(new) == edges.relation.num_dst:
        added = ex.gathered(edges, TARGET, elements(new))
    else:
        return None
    return torch.where(is_new, added, ex.moved(first, edges))


def _are_loops(x: torch.Tensor) -> bool:
    if tag_of(x)[0] == "range":
        return x.shape == (2, tag_of(x)[1])
    if isinstance(x, Symbolic) or x.ndim != 2 or len(x) != 2:
        return False
    return bool((x == torch.arange(x.shape[1], device=x.device)).all())
