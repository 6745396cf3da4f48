"""A `Data`'s attributes as row sources, and their rows for a batch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tiga.borrowed import lend_numpy, lend_torch
from tiga.dtypes import Array, as_dtype
from tiga.graphs import arguments
from tiga.interop.paged.tensor import PagedTensor
from tiga.pyg import expressions
from tiga.pyg.dispatch import elements
from tiga.pyg.edges import Edges, stored
from tiga.pyg.tensors import EdgeValue
from tiga.storage.rows import RowSource
from tiga.torch_tools import torch_view

NODES, EDGES, POSITIONS, INPUTS = "nodes", "edges", "positions", "inputs"

Index = tuple[str, Hashable]
"""One of those four words, and a type of node or edge. Edges are numbered as the caller has them,
and positions as the graph does."""


def source_of(value: Any, name: str) -> RowSource:
    """The elements of a list, an array or any tensor. Those in the caller's RAM are not copied."""
    if isinstance(value, torch.Tensor):
        value = elements(value)
        if not isinstance(value, PagedTensor):
            return lend_torch(value.detach().cpu().contiguous())
    elif isinstance(value, np.ndarray | Sequence):
        return lend_numpy(np.asarray(value, order="C"))
    return arguments.elements(value, name)


@dataclass(frozen=True, eq=False)
class Field:
    """An attribute with an entry for each node, edge or input, along `axis`."""

    name: str
    value: Any
    state: object
    axis: int
    index: Index
    source: RowSource | None  # None if threads cannot gather it
    source_index: Index

    @classmethod
    def of(
        cls, name: str, value: Any, axis: int, index: Index, edges: Edges | None = None
    ) -> Field:
        plain = elements(value) if isinstance(value, torch.Tensor) else value
        source, source_index = None, index
        if _can_be_gathered(plain) and axis % plain.ndim == 0:
            if edges and (rows := expressions.sorted_rows(edges, plain)) is not None:
                source, source_index = stored(rows), (POSITIONS, index[1])
            else:
                source = source_of(plain, name)
        return cls(name, value, _state(value), axis, index, source, source_index)

    def selected(self, value: Any, index: Array, gathered: Array | None) -> Any:
        """The batch's entries of `value`, which the caller may have changed since `gathered`."""
        if gathered is not None and value is self.value and _state(value) == self.state:
            rows = torch_view(gathered)
            return rows.to(value.device) if isinstance(value, torch.Tensor) else rows
        if isinstance(value, list | tuple):
            return [value[each] for each in index.tolist()]
        if isinstance(value, np.ndarray):
            chosen = value.take(index, self.axis)
            return torch.from_numpy(chosen) if chosen.dtype.kind in "biufc" else chosen
        if not isinstance(value, torch.Tensor):
            return value[torch.from_numpy(index)]
        rows = elements(value).index_select(self.axis, torch.from_numpy(index).to(value.device))
        return rows.whole() if isinstance(rows, PagedTensor) and not rows.requires_grad else rows


def _state(value: Any) -> object:
    """What a change in place changes."""
    return value.traced.node if isinstance(value, EdgeValue) else expressions.version(value)


def _can_be_gathered(value: Any) -> bool:
    """Torch itself selects from a GPU, a sparse tensor, or one that takes a gradient."""
    if isinstance(value, np.ndarray):
        is_plain = value.flags.c_contiguous
    elif isinstance(value, PagedTensor):
        is_plain = not value.requires_grad
    elif type(value) in (torch.Tensor, torch.nn.Parameter):
        is_dense = value.layout == torch.strided and value.is_contiguous()
        is_plain = is_dense and value.is_cpu and not value.requires_grad
    else:
        return False
    try:
        as_dtype(value.dtype)
    except TypeError:
        return False
    return is_plain


def fields_of(data: Any, edges: dict[Hashable, Edges]) -> Iterator[Field]:
    """PyG's own rules say which attributes belong to nodes, and which to edges."""
    for store in data.node_stores:
        for name, value in store.items():
            if store.is_node_attr(name):
                yield Field.of(
                    name, value, data.__cat_dim__(name, value, store), (NODES, store._key)
                )
    for store in data.edge_stores:
        for name, value in store.items():
            if name != "edge_index" and store.is_edge_attr(name):
                axis = data.__cat_dim__(name, value, store)
                yield Field.of(name, value, axis, (EDGES, store._key), edges[store._key])
