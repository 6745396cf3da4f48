"""`LinkNeighborLoader`."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch_geometric.data import HeteroData
from torch_geometric.sampler import NegativeSampling

from tiga.dtypes import Array
from tiga.graphs.sampling.caches import Caches
from tiga.paging.topology.pages import edge_chunks
from tiga.paging.topology.relations import index_dtype
from tiga.pyg import expressions
from tiga.pyg.edges import Edges, stored
from tiga.pyg.loaders import indices
from tiga.pyg.loaders.base import Loader, check_options, subgraph_type_of
from tiga.pyg.loaders.batches import Seeds
from tiga.pyg.loaders.fields import Field, source_of
from tiga.pyg.loaders.graphs import LoaderGraph, ends_of, store_of
from tiga.pyg.loaders.negatives import Negatives
from tiga.pyg.tensors import EdgeHandle
from tiga.storage.memory.blocks import Spool
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, Window
from tiga.tensors.creation import from_source


class LinkNeighborLoader(Loader):
    """PyG's loader of that name: batches of links, with neighbours drawn around both their ends.

    The links are `edge_label_index`, by default all the edges. The other arguments are as for
    `NeighborLoader`.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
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
        check_options("LinkNeighborLoader", options)
        if (edge_label_time is None) != (time_attr is None):
            raise ValueError("sampling by time needs both edge_label_time and time_attr")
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
        if neg_sampling_ratio:
            neg_sampling = NegativeSampling("binary", neg_sampling_ratio)
        self.edge_label_index = edge_label_index
        self.neg_sampling = sampling = NegativeSampling.cast(neg_sampling)
        inputs = _Links(graph, edge_label_index, edge_label, edge_label_time, input_id, sampling)
        super().__init__(graph, inputs, transform, distributed, options)


class _Links:
    """The inputs of a `LinkNeighborLoader`."""

    def __init__(
        self, graph: LoaderGraph, links: Any, labels: Any, times: Any, ids: Any, sampling: Any
    ) -> None:
        self._graph, self._labels, self._ids, self._sampling = graph, labels, ids, sampling
        self._name, links = _with_type(graph, links)
        self._kinds = ends_of(self._name)
        self._links = _checked_links(links, [graph.sizes[kind] for kind in self._kinds])
        self.count = self._links.count if isinstance(self._links, Edges) else self._links[0].size
        indices.check_length(labels, self.count, "edge_label")
        indices.check_length(ids, self.count, "input_id")
        self._times = indices.times_of(times, self.count, "edge_label_time")
        self._is_triplet = sampling is not None and sampling.is_triplet()
        if self._is_triplet and labels is not None:
            raise ValueError("triplets have no edge_label; use dst_pos_index and dst_neg_index")
        # As in PyG, labels that start at 0 move up by one, so that 0 can mean a negative.
        has_labels = sampling is not None and labels is not None and self.count
        self._shifts_labels = bool(has_labels and labels.min() == 0)
        self._negatives = [self._negatives_at(end) for end in (0, 1)]

    def _negatives_at(self, end: int) -> Negatives | None:
        if self._sampling is None or (self._is_triplet and end == 0):
            return None
        kind, name = self._kinds[end], ("src_weight", "dst_weight")[end]
        weights, times = getattr(self._sampling, name), self._graph.node_times.get(kind)
        return Negatives(self._graph.sizes[kind], weights, name, times)

    @cached_property
    def _ends(self) -> list[RowSource]:
        return _ends_of_edges(self._links) if isinstance(self._links, Edges) else self._links

    @property
    def identity(self) -> list[RowSource]:
        links = self._links
        return [links.relation.offsets] if isinstance(links, Edges) else links

    @property
    def arrays(self) -> list[RowSource]:
        of_negatives = [array for each in self._negatives if each for array in each.arrays]
        return [*self._ends, *([self._times] if self._times else []), *of_negatives]

    def fields(self) -> list[Field]:
        return indices.input_fields(input_id=self._ids, edge_label=self._labels)

    def seeds(self, chosen: Array, random: np.random.Generator, caches: Caches) -> Seeds:
        """Negative `i` goes with positive `i % len(chosen)`, and has its time."""
        ends = [indices.integers(each, chosen, caches) for each in self._ends]
        moments = indices.integers(self._times, chosen, caches) if self._times else None

        def times(count: int) -> Array | None:
            return None if moments is None else np.resize(moments, count)

        for end, negatives in enumerate(self._negatives):
            if negatives:
                count = math.ceil(len(chosen) * self._sampling.amount)
                ends[end] = np.append(
                    ends[end], negatives.draw(count, times(count), random, caches)
                )
        nodes, places = self._numbered(ends)
        per_seed = None if moments is None else np.concatenate([times(len(x)) for x in ends])
        groups = np.concatenate([np.arange(len(x)) % max(len(chosen), 1) for x in ends])
        return Seeds(nodes, per_seed, {"places": places, "groups": groups})

    def _numbered(self, ends: list[Array]) -> tuple[dict[Hashable, Array], list[Array]]:
        """The seeds by type, and where among them each end is."""
        source, target = self._kinds
        lists = (
            {source: np.concatenate(ends)}
            if source == target
            else {source: ends[0], target: ends[1]}
        )
        nodes, places = {}, []
        for kind, each in lists.items():
            if self._graph.disjoint:
                nodes[kind], place = each, np.arange(len(each))
            else:
                nodes[kind], place = np.unique(each, return_inverse=True)
            places.append(place)
        return nodes, np.split(np.concatenate(places), [len(ends[0])])

    def describe(self, batch: Any, chosen: Array, seeds: Seeds, values: dict[str, Any]) -> None:
        store, count = store_of(batch, self._name), len(chosen)
        sources, targets = map(torch.from_numpy, seeds.notes["places"])
        times = None if seeds.moments is None else torch.from_numpy(seeds.moments[: len(sources)])
        store.input_id = values.get("input_id", torch.from_numpy(chosen))
        for nodes in batch.node_stores if self._graph.disjoint else ():
            nodes.batch = torch.from_numpy(seeds.notes["groups"])[nodes.batch]
        if not self._is_triplet:
            store.edge_label_index = torch.stack([sources, targets])
            store.edge_label = self._with_negatives(values.get("edge_label"), count, len(sources))
            store.edge_label_time = times
            return
        first, second = (store_of(batch, kind) for kind in self._kinds)
        first.src_index, second.dst_pos_index = sources, targets[:count]
        second.dst_neg_index = targets[count:].view(-1, count).t().contiguous().squeeze(-1)
        first.seed_time = second.seed_time = times
        store.edge_label_index = store.edge_label_time = None

    def _with_negatives(self, labels: Any, positives: int, total: int) -> Any:
        if self._sampling is None:
            return labels
        labels = torch.ones(positives) if labels is None else labels
        labels = labels + 1 if self._shifts_labels else labels
        return torch.cat([labels, labels.new_zeros(total - positives, *labels.shape[1:])])


def _with_type(graph: LoaderGraph, links: Any) -> tuple[Hashable, Any]:
    data = graph.data
    if not isinstance(data, HeteroData):
        return None, graph.edges[None] if links is None else links
    is_sequence = isinstance(links, list | tuple) and len(links) > 0
    if is_sequence and isinstance(links[0], str):
        links = links, None
    if not is_sequence or len(links) != 2 or not isinstance(links[0], list | tuple):
        raise ValueError("edge_label_index is an edge type, or a pair of one and its links")
    name = data._to_canonical(*links[0])
    is_known = name in graph.edges if links[1] is None else {*ends_of(name)} <= {*graph.sizes}
    if not is_known:
        raise ValueError(f"edge_label_index has the type {name}, which data does not have")
    return name, graph.edges[name] if links[1] is None else links[1]


def _checked_links(links: Any, sizes: list[int]) -> Edges | list[RowSource]:
    edges = links.edges if isinstance(links, EdgeHandle) else links
    if isinstance(edges, Edges):
        for end, size in enumerate(sizes):
            edges.check_nodes(end, size)
        return edges
    both = source_of(links, "edge_label_index")
    if len(both.shape) != 2 or both.shape[0] != 2:
        raise ValueError(f"edge_label_index must have shape (2, links), not {both.shape}")
    count = both.shape[1]
    return [
        indices.checked_nodes(Window(both, (count,), end * count), size, "edge_label_index")
        for end, size in enumerate(sizes)
    ]


def _ends_of_edges(edges: Edges) -> list[RowSource]:
    """The sources and the targets, in the caller's order."""
    relation, memory = edges.relation, current_scope().memory
    spools = [Spool(memory, index_dtype(count)) for count in (relation.num_src, relation.num_dst)]
    with closing(edge_chunks(relation)) as chunks:
        for ends in chunks:
            for spool, nodes in zip(spools, ends, strict=True):
                spool.append(nodes)
    return [stored(expressions.in_given_order(edges, from_source(x.finish()))) for x in spools]
