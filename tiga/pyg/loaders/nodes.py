"""`NeighborLoader`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch_geometric.data import HeteroData

from tiga.dtypes import Array
from tiga.graphs.sampling.caches import Caches
from tiga.pyg.loaders import indices
from tiga.pyg.loaders.base import Loader, check_options, subgraph_type_of
from tiga.pyg.loaders.batches import Seeds
from tiga.pyg.loaders.fields import Field, source_of
from tiga.pyg.loaders.graphs import LoaderGraph, store_of
from tiga.storage.rows import RowSource


class NeighborLoader(Loader):
    """PyG's loader of that name: batches of `input_nodes`, with neighbours drawn for each hop.

    `data` may be ordinary, or what `load` gives. `options` are those of Torch's `DataLoader`.
    Ranks that all use a loader share its seeds; `distributed` says so, or not, without asking them.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        directed: bool = True,
        input_id: Any = None,
        distributed: bool | None = None,
        **options: Any,
    ) -> None:
        check_options("NeighborLoader", options)
        if input_time is not None and time_attr is None:
            raise ValueError("input_time needs a time_attr to be compared with")
        graph = LoaderGraph(
            data,
            num_neighbors,
            replace=bool(replace),
            subgraph_type=subgraph_type_of(subgraph_type, directed),
            disjoint=bool(disjoint),
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
        )
        self.input_nodes, self.input_time, self.input_id = input_nodes, input_time, input_id
        inputs = _Nodes(graph, input_nodes, input_time, input_id)
        super().__init__(graph, inputs, transform, distributed, options)


class _Nodes:
    """The inputs of a `NeighborLoader`. Without a list of them, input `i` is node `i`."""

    def __init__(self, graph: LoaderGraph, nodes: Any, times: Any, ids: Any) -> None:
        self._kind, nodes = _with_type(graph, nodes)
        self.count = graph.sizes[self._kind]
        self._nodes = None if nodes is None else source_of(nodes, "input_nodes")
        self._is_mask = self._nodes is not None and self._nodes.dtype == bool
        if self._nodes is not None:
            self._nodes = _listed(self._nodes, self.count)
            self.count = self._nodes.size
        indices.check_length(ids, self.count, "input_id")
        self._ids, self._times = ids, indices.times_of(times, self.count, "input_time")
        self._node_times = graph.node_times.get(self._kind)
        if graph.time_attr is not None and not (self._times or self._node_times):
            raise ValueError("the input nodes have no time of their own, so pass input_time")
        self.identity = [each for each in (self._nodes, self._times) if each]
        self.arrays = [each for each in (self._nodes, self._times or self._node_times) if each]

    def fields(self) -> list[Field]:
        return indices.input_fields(input_id=self._ids)

    def seeds(self, chosen: Array, random: np.random.Generator, caches: Caches) -> Seeds:
        nodes = indices.integers(self._nodes, chosen, caches) if self._nodes else chosen
        moments = None
        if self._times:
            moments = indices.integers(self._times, chosen, caches)
        elif self._node_times:
            moments = indices.integers(self._node_times, nodes, caches)
        return Seeds({self._kind: nodes}, moments, {})

    def describe(self, batch: Any, chosen: Array, seeds: Seeds, values: dict[str, Any]) -> None:
        store, numbers = store_of(batch, self._kind), seeds.nodes[self._kind]
        store.input_id = values.get(
            "input_id", torch.from_numpy(numbers if self._is_mask else chosen)
        )
        store.seed_time = torch.from_numpy(seeds.moments) if self._times else None
        store.batch_size = len(chosen)


def _with_type(graph: LoaderGraph, nodes: Any) -> tuple[Hashable, Any]:
    if not isinstance(graph.data, HeteroData):
        return None, nodes
    pair = (nodes, None) if isinstance(nodes, str) else nodes
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)
    if not is_pair or pair[0] not in graph.sizes:
        raise ValueError(
            f"input_nodes is one of the types {list(graph.sizes)}, or a pair of one and its nodes"
        )
    return pair[0], pair[1]


def _listed(nodes: RowSource, count: int) -> RowSource:
    if len(nodes.shape) != 1:
        raise ValueError(f"input_nodes must have one axis, but has shape {nodes.shape}")
    if nodes.dtype != bool:
        return indices.checked_nodes(nodes, count, "input_nodes")
    if nodes.size != count:
        raise ValueError(f"input_nodes is a mask of {nodes.size}, but there are {count} nodes")
    return indices.nodes_in(nodes)
