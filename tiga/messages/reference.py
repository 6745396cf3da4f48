"""A call's meaning in eager Torch. It shares no code with the kernels, and holds every edge."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.reductions import identity_of
from tiga.dtypes import as_dtype
from tiga.messages import reducers
from tiga.messages.binding import Binding, Named
from tiga.messages.folding import packer
from tiga.tensors.tensor import Tensor


def _in_torch(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to_torch(copy=True)
    return torch.as_tensor(value) if isinstance(value, np.ndarray) else value


def _all_in_torch(named: Named) -> dict[str, Any]:
    return {name: _in_torch(value) for name, value in named.items()}


def evaluate(binding: Binding) -> Any:
    graph = binding.graph
    binding = replace(
        binding,
        edge_params=_all_in_torch(binding.edge_params),
        node_params=_all_in_torch(binding.node_params),
    )
    offsets, sources = (_in_torch(each).long() for each in graph.resolve_csr())
    rows = torch.repeat_interleave(
        torch.arange(graph.num_dst, device=offsets.device), offsets.diff()
    )
    places = {"src": sources, "dst": rows, "edge": slice(None)}

    def on_edges(fields: Mapping[str, Named]) -> dict[str, dict[str, Any]]:
        return {
            role: {name: _in_torch(value)[places[role]] for name, value in named.items()}
            for role, named in fields.items()
        }

    fields = on_edges(binding.fields)
    fields["edge"] |= graph.derived_edge_fields(on_edges(graph.geometry))
    messages = [torch.as_tensor(each, device=rows.device) for each in binding.messages(fields)]
    messages = [each if each.ndim else each.expand(len(rows)) for each in messages]
    wide = [each.float() if each.dtype == torch.float16 else each for each in messages]
    aggregate = _reduce(binding.reducer, wide, rows, offsets)
    if isinstance(aggregate, torch.Tensor) and all(x.dtype == torch.float16 for x in messages):
        aggregate = aggregate.half()
    return binding.finish(_all_in_torch(binding.fields["dst"]), aggregate)


def _along(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return x.reshape(*x.shape, *[1] * (like.ndim - x.ndim))


def _reduce(
    reducer: reducers.Reducer,
    messages: Sequence[torch.Tensor],
    rows: torch.Tensor,
    offsets: torch.Tensor,
) -> Any:
    x, degrees = messages[0], offsets.diff()

    def summed(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(degrees), *values.shape[1:]).index_add(0, rows, values)

    def extreme(name: str) -> torch.Tensor:
        start = x.new_full(
            (len(degrees), *x.shape[1:]),
            identity_of(getattr(ew, f"{name}imum"), as_dtype(x.dtype).dtype),
        )
        return start.scatter_reduce(0, _along(rows, x).expand_as(x), x, f"a{name}")

    if isinstance(reducer, reducers.SumReducer):
        return summed(x.long() if x.dtype == torch.bool else x) + reducer.start
    if isinstance(reducer, reducers.MeanReducer):
        total = summed(x if x.is_floating_point() or x.is_complex() else x.double())
        return (total / _along(degrees, x).clamp(min=1)).where(
            _along(degrees, x) > 0, reducer.empty
        )
    if isinstance(reducer, reducers.MinReducer | reducers.MaxReducer):
        result = extreme(reducer.name)
        return (
            result if reducer.empty is None else result.where(_along(degrees, x) > 0, reducer.empty)
        )
    if isinstance(reducer, reducers.OnlineSoftmaxReducer):
        top = extreme("max").detach().nan_to_num(neginf=0)
        weights = (x - top[rows]).exp()
        total = summed(weights)
        return summed(_along(weights / total.where(total != 0, 1)[rows], messages[1]) * messages[1])
    return _fold(reducer, messages, offsets)


def _fold(
    reducer: reducers.Reducer, messages: Sequence[torch.Tensor], offsets: torch.Tensor
) -> Any:
    """All rows at once, one position after another."""
    lifted, identity, degrees = reducer.lift(*messages), reducer.identity(), offsets.diff()
    is_tuple = isinstance(lifted, tuple | list)
    parts, starts = (lifted, identity) if is_tuple else ([lifted], [identity])
    like = next((x for x in parts if isinstance(x, torch.Tensor) and x.ndim), messages[0])
    parts = [
        x if isinstance(x, torch.Tensor) and x.ndim else torch.zeros_like(like) + x for x in parts
    ]
    state = [
        x.new_zeros(len(degrees), *x.shape[1:]) + _in_torch(s)
        for x, s in zip(parts, starts, strict=True)
    ]
    packed = packer(lifted)
    for position in range(int(degrees.max()) if len(degrees) else 0):
        (active,) = torch.nonzero(degrees > position, as_tuple=True)
        edges = offsets[active] + position
        new = reducer.combine(packed([x[active] for x in state]), packed([x[edges] for x in parts]))
        updates = zip(state, new if is_tuple else [new], strict=True)
        state = [old.to(x.dtype).index_copy(0, active, x) for old, x in updates]
    return reducer.finalize(packed(state))
