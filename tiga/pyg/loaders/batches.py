"""Making batches: drawing them, gathering their wide fields, and building each `Data`."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.utils import to_bidirectional

from tiga.dtypes import Array
from tiga.graphs.sampling.caches import Caches
from tiga.graphs.sampling.neighborhoods import Neighborhood
from tiga.graphs.sampling.results import Results
from tiga.paging.topology.relations import INT64
from tiga.pyg.loaders.fields import EDGES, INPUTS, NODES, POSITIONS, Field, Index, fields_of
from tiga.pyg.loaders.graphs import LoaderGraph, store_of
from tiga.storage.budgets import KiB
from tiga.storage.rows import RowSource

_MARGIN = 1.125  # of a batch over the largest so far
_SMALLEST_ESTIMATE = 32 * KiB
_NARROW_ROW = 16  # bytes


class Seeds(NamedTuple):
    """Where a batch starts. `notes` are what `Inputs.describe` needs."""

    nodes: dict[Hashable, Array]
    moments: Array | None
    notes: dict[str, Any]


class Inputs(Protocol):
    """The nodes or links that a loader goes through."""

    count: int

    @property
    def identity(self) -> list[RowSource]:
        """The arrays by which they differ from other inputs."""

    @property
    def arrays(self) -> list[RowSource]:
        """Those that `seeds` reads."""

    def fields(self) -> list[Field]:
        """What has an entry for each input."""

    def seeds(self, chosen: Array, random: np.random.Generator, caches: Caches) -> Seeds: ...

    def describe(self, batch: Any, chosen: Array, seeds: Seeds, values: dict[str, Any]) -> None:
        """Give the batch the attributes of its inputs. `values` are those of `fields`."""


@dataclass
class Batch:
    """What has been drawn and gathered for it. It refers to no graph, so it can be spilled."""

    chosen: Array
    seeds: Seeds
    node_counts: dict[Hashable, list[int]]
    edge_counts: dict[Hashable, list[int]]
    owners: dict[Hashable, Array] = field(default_factory=dict)
    ends: dict[Hashable, Array] = field(default_factory=dict)
    indices: dict[Index, Array] = field(default_factory=dict)
    rows: dict[tuple[Index, str], Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        arrays = self.owners, self.ends, self.indices, self.rows
        return sum(x.nbytes for each in arrays for x in each.values())


class Order(NamedTuple):
    """A batch that is still to be drawn: its place in the epoch, and its inputs."""

    number: int
    chosen: Array


class NoRoomError(Exception):
    """Batches that were drawn ahead turned out larger than their estimate."""


@dataclass
class _Allowance:
    room: int | None
    used: int = 0

    def charge(self, nbytes: int) -> None:
        self.used += nbytes
        if self.room is not None and self.used > self.room:
            raise NoRoomError


class BatchMaker:
    """For one epoch. `key` fixes every draw, so a batch is the same whenever it is drawn."""

    def __init__(self, data: Any, graph: LoaderGraph, inputs: Inputs, key: list[int]) -> None:
        self._data, self._graph, self._inputs, self._key = data, graph, inputs, key
        self._typed = graph.typed
        self._fields = [*fields_of(data, graph.edges), *inputs.fields()]
        self._narrow = [x for x in self._fields if x.source and x.source.row_bytes <= _NARROW_ROW]
        self._wide = [x for x in self._fields if x.source and x.source.row_bytes > _NARROW_ROW]
        self.drawing_bytes: int | None = None  # to expect of a batch

    # Drawing.

    @property
    def drawn_from(self) -> list[RowSource]:
        samplers = [each.sampler for each in self._typed.edge_types.values()]
        return [
            *(array for sampler in samplers for array in sampler.arrays),
            *self._graph.orders.values(),
            *self._inputs.arrays,
            *(each.source for each in self._narrow if each.source),
        ]

    def draw(self, orders: list[Order], caches: Caches, room: int | None = None) -> list[Batch]:
        """With their narrow fields, whose files are swept less often for these larger groups."""
        drawing, listing = _Allowance(room), _Allowance(room)
        batches, neighborhoods = [], []
        for number, chosen in orders:
            random = np.random.default_rng([*self._key, number])
            seeds = self._inputs.seeds(chosen, random, caches)
            neighborhoods.append(x := Neighborhood(self._typed, seeds.nodes, random, seeds.moments))
            batches.append(Batch(chosen, seeds, x.node_counts, x.edge_counts))
        self._typed.expand(neighborhoods, caches, drawing.charge)
        for batch, found in zip(batches, neighborhoods, strict=True):
            self._list_indices(batch, found, caches.results)
            listing.charge(batch.nbytes + _bytes_of(self._narrow, batch))
        for name, order in self._graph.orders.items():
            numbers = _rows(order, (POSITIONS, name), batches, caches)
            for batch in reversed(batches):
                batch.indices[EDGES, name] = numbers.pop().astype(INT64, copy=False)
        _gather(self._narrow, batches, caches)
        mean = max(drawing.used, listing.used) / len(batches)
        self.drawing_bytes = max(self.drawing_bytes or 0, int(_MARGIN * mean) + _SMALLEST_ESTIMATE)
        return batches

    def _list_indices(self, batch: Batch, found: Neighborhood, results: Results) -> None:
        indices = batch.indices
        indices[INPUTS, None] = batch.chosen
        for kind in self._graph.sizes:
            indices[NODES, kind] = found.nodes(kind)
            if self._graph.disjoint:
                batch.owners[kind] = found.owners(kind)
        for name in self._graph.edges:
            ends, positions = found.pop_edges(name, results)
            if self._graph.subgraph_type is SubgraphType.bidirectional:
                ends, positions = _mirrored(ends, positions)
            batch.ends[name] = ends
            indices[EDGES, name] = indices[POSITIONS, name] = positions

    # Gathering.

    @property
    def gathered_from(self) -> list[RowSource]:
        return [each.source for each in self._wide if each.source]

    def wanted(self, batch: Batch) -> list[Array]:
        """The rows that it needs of each of `gathered_from`."""
        return [batch.indices[each.source_index] for each in self._wide]

    def whole_bytes(self, batch: Batch) -> int:
        """Its size once it is gathered."""
        return batch.nbytes + _bytes_of(self._wide, batch)

    def gather(self, batches: list[Batch], caches: Caches) -> list[Batch]:
        _gather(self._wide, batches, caches)
        return batches

    # Handing over, on the caller's thread.

    def finished(self, batch: Batch) -> Any:
        out, of_inputs = copy.copy(self._data), {}
        for each in self._fields:
            (role, kind), rows = each.index, batch.rows.get((each.index, each.name))
            if role == INPUTS:
                of_inputs[each.name] = each.selected(each.value, batch.chosen, rows)
            elif each.name in (store := store_of(out, kind)):
                store[each.name] = each.selected(store[each.name], batch.indices[each.index], rows)
        self._add_structure(out, batch)
        self._inputs.describe(out, batch.chosen, batch.seeds, of_inputs)
        return out

    def _add_structure(self, out: Any, batch: Batch) -> None:
        has_hops = self._graph.subgraph_type is SubgraphType.directional
        for kind in self._graph.sizes:
            store, nodes = store_of(out, kind), torch.from_numpy(batch.indices[NODES, kind])
            if "num_nodes" in store:
                store.num_nodes = len(nodes)
            if "n_id" not in store:
                store.n_id = nodes
            if self._graph.disjoint:
                store.batch = torch.from_numpy(batch.owners[kind])
            elif kind is None:
                store.batch = None
            store.num_sampled_nodes = batch.node_counts[kind] if has_hops else None
        for name in self._graph.edges:
            store = store_of(out, name)
            store.edge_index = torch.from_numpy(batch.ends[name]).to(store.edge_index.device)
            if "e_id" not in store:
                store.e_id = torch.from_numpy(batch.indices[EDGES, name])
            store.num_sampled_edges = batch.edge_counts[name] if has_hops else None


def _gather(fields: list[Field], batches: list[Batch], caches: Caches) -> None:
    for each in fields:
        assert each.source is not None
        gathered = _rows(each.source, each.source_index, batches, caches)
        for batch, rows in zip(batches, gathered, strict=True):
            batch.rows[each.index, each.name] = rows


def _rows(source: RowSource, index: Index, batches: list[Batch], caches: Caches) -> list[Array]:
    """Those of several batches, for which a file is swept once."""
    indices = [batch.indices[index] for batch in batches]
    rows = [caches.results.array((len(each), *source.shape[1:]), source.dtype) for each in indices]
    caches[source].take_all(indices, rows)
    return rows


def _mirrored(ends: Array, positions: Array) -> tuple[Array, Array]:
    """Each pair once each way, in PyG's own order."""
    (row, col), edges = torch.from_numpy(ends), torch.from_numpy(positions)
    row, col, edges = to_bidirectional(row, col, row, col, edges, edges)
    return torch.stack([row, col]).numpy(), edges.numpy()


def _bytes_of(fields: list[Field], batch: Batch) -> int:
    return sum(len(batch.indices[x.index]) * x.source.row_bytes for x in fields if x.source)
