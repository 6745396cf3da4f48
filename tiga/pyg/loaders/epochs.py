"""One pass of a loader: its threads, its caches, and the batches that are under way."""

from __future__ import annotations

import copy
from collections.abc import Generator, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.utils import to_bidirectional

from tiga.dtypes import Array
from tiga.graphs.sampling.caches import Caches, result_array
from tiga.graphs.sampling.neighborhoods import Neighborhood
from tiga.paging.topology.relations import INT64
from tiga.pyg.loaders.fields import EDGES, INPUTS, NODES, POSITIONS, Field, Index, fields_of
from tiga.pyg.loaders.graphs import LoaderGraph, store_of
from tiga.pyg.loaders.prefetching import Group, Prefetcher, Turn
from tiga.storage import shares
from tiga.storage.budgets import KiB, MiB
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource

_WHAT = "preparing batches"
_MARGIN = 1.125  # of a batch over the largest so far
_SMALLEST_ESTIMATE = 32 * KiB
_GROUP_IN_MEMORY = 4 * MiB  # with no file to sweep, a group only spares small batches some calls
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
class _Batch:
    """Each stage fills in more of it."""

    number: int
    chosen: Array
    is_drawn: bool = False
    seeds: Seeds = field(init=False)
    neighborhood: Neighborhood = field(init=False)
    ends: dict[Hashable, Array] = field(default_factory=dict)
    indices: dict[Index, Array] = field(default_factory=dict)
    rows: dict[Field, Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for each in (self.ends, self.indices, self.rows) for x in each.values())


class _NoRoomError(Exception):
    """Batches that were drawn ahead turned out larger than their estimate."""


@dataclass
class _Allowance:
    room: int | None
    used: int = 0

    def charge(self, nbytes: int) -> None:
        self.used += nbytes
        if self.room is not None and self.used > self.room:
            raise _NoRoomError


class Epoch:
    """`key` fixes every draw."""

    _caches: Caches

    def __init__(self, data: Any, graph: LoaderGraph, inputs: Inputs, key: list[int]) -> None:
        self._data, self._graph, self._inputs, self._key = data, graph, inputs, key
        self._typed = graph.typed
        self._fields = [*fields_of(data, graph.edges), *inputs.fields()]
        self._narrow = [x for x in self._fields if x.source and x.source.row_bytes <= _NARROW_ROW]
        self._wide = [x for x in self._fields if x.source and x.source.row_bytes > _NARROW_ROW]
        self._sample_bytes: int | None = None  # to expect of a batch

    def batches(self, schedule: Iterable[Array], workers: int, depth: int) -> Generator[Any]:
        """Closing it stops the threads and frees the memory."""
        with current_scope().memory.workspace(_WHAT) as work:
            drawing, gathering = self._prefetchers(work, workers, depth)

            def expected(_: _Batch) -> int:
                return self._sample_bytes or drawing.room

            def drawn(batch: _Batch) -> _Batch:
                if not batch.is_drawn:
                    drawing.start(partial(self._draw, [batch], None)).result()
                return batch

            empty = (_Batch(number, chosen) for number, chosen in enumerate(schedule))
            ahead = work.enter_context(closing(drawing.map(self._draw_ahead, empty, expected)))
            whole = gathering.map(
                lambda group: self._gather(self._wide, group.items),
                map(drawn, ahead),
                lambda batch: batch.nbytes + _bytes_of(self._wide, batch),
            )
            yield from map(self._finished, work.enter_context(closing(whole)))

    def _prefetchers(self, work: Workspace, workers: int, depth: int) -> list[Prefetcher]:
        """One for drawing and one for gathering. They and the caches last as long as `work`."""
        scope = current_scope()
        work.callback(scope.drain)
        work.reserve(shares.KEPT_BY_MALLOC(scope.memory.available()))
        self._caches = caches = work.enter_context(closing(Caches(self._arrays(), work)))
        samples, batches = shares.SAMPLES(caches.spare), shares.BATCHES(caches.spare)
        work.reserve(samples + batches)
        workers = min(workers, caches.readers)

        @contextmanager
        def reading() -> Iterator[None]:
            """A model's large jobs wait for this one, and may then use the caches' room."""
            with Job(scope, samples // 8, _WHAT), scope.memory.workspace(_WHAT) as pins:
                caches.pin(pins, workers)
                yield

        turn = work.enter_context(closing(Turn(reading)))
        threads = work.enter_context(ThreadPoolExecutor(workers, "tiga-loader"))
        prefetcher = partial(Prefetcher, threads, turn, depth)
        if caches.paged:  # one large group of samples sweeps the graph less than two small ones
            return [prefetcher(samples, samples), prefetcher(batches, batches // 2)]
        return [prefetcher(room, min(room // 2, _GROUP_IN_MEMORY)) for room in (samples, batches)]

    def _arrays(self) -> list[RowSource]:
        samplers = [each.sampler for each in self._typed.edge_types.values()]
        return [
            *(array for sampler in samplers for array in sampler.arrays),
            *self._graph.orders.values(),
            *self._inputs.arrays,
            *(each.source for each in self._fields if each.source),
        ]

    # Drawing.

    def _draw_ahead(self, group: Group[_Batch]) -> list[_Batch]:
        """A group that outgrows its room is given up. Its batches are drawn as they are due."""
        try:
            self._draw(group.items, sum(group.sizes))
        except _NoRoomError:
            return [_Batch(each.number, each.chosen) for each in group.items]
        return group.items

    def _draw(self, batches: list[_Batch], room: int | None) -> None:
        """With their narrow fields, whose files are swept less often for these larger groups."""
        drawing, listing = _Allowance(room), _Allowance(room)
        for batch in batches:
            random = np.random.default_rng([*self._key, batch.number])
            batch.seeds = seeds = self._inputs.seeds(batch.chosen, random, self._caches)
            batch.neighborhood = Neighborhood(self._typed, seeds.nodes, random, seeds.moments)
        self._typed.expand([each.neighborhood for each in batches], self._caches, drawing.charge)
        for batch in batches:
            self._list_indices(batch)
            listing.charge(batch.nbytes + _bytes_of(self._narrow, batch))
        for name, order in self._graph.orders.items():
            numbers = self._rows(order, (POSITIONS, name), batches)
            for batch in reversed(batches):
                batch.indices[EDGES, name] = numbers.pop().astype(INT64, copy=False)
        self._gather(self._narrow, batches)
        for batch in batches:
            batch.is_drawn = True
        mean = max(drawing.used, listing.used) / len(batches)
        self._sample_bytes = max(self._sample_bytes or 0, int(_MARGIN * mean) + _SMALLEST_ESTIMATE)

    def _list_indices(self, batch: _Batch) -> None:
        found, indices = batch.neighborhood, batch.indices
        indices[INPUTS, None] = batch.chosen
        for kind in self._graph.sizes:
            indices[NODES, kind] = found.nodes(kind)
        for name in self._graph.edges:
            ends, positions = found.pop_edges(name)
            if self._graph.subgraph_type is SubgraphType.bidirectional:
                ends, positions = _mirrored(ends, positions)
            batch.ends[name] = ends
            indices[EDGES, name] = indices[POSITIONS, name] = positions

    # Gathering.

    def _gather(self, fields: list[Field], batches: list[_Batch]) -> list[_Batch]:
        for each in fields:
            assert each.source is not None
            gathered = self._rows(each.source, each.source_index, batches)
            for batch, rows in zip(batches, gathered, strict=True):
                batch.rows[each] = rows
        return batches

    def _rows(self, source: RowSource, index: Index, batches: list[_Batch]) -> list[Array]:
        """Those of several batches, for which a file is swept once."""
        indices = [batch.indices[index] for batch in batches]
        rows = [result_array((len(each), *source.shape[1:]), source.dtype) for each in indices]
        self._caches[source].take_all(indices, rows)
        return rows

    # Handing over, on the caller's thread.

    def _finished(self, batch: _Batch) -> Any:
        out, of_inputs = copy.copy(self._data), {}
        for each in self._fields:
            (role, kind), rows = each.index, batch.rows.get(each)
            if role == INPUTS:
                of_inputs[each.name] = each.selected(each.value, batch.chosen, rows)
            elif each.name in (store := store_of(out, kind)):
                store[each.name] = each.selected(store[each.name], batch.indices[each.index], rows)
        self._add_structure(out, batch)
        self._inputs.describe(out, batch.chosen, batch.seeds, of_inputs)
        return out

    def _add_structure(self, out: Any, batch: _Batch) -> None:
        found, has_hops = batch.neighborhood, self._graph.subgraph_type is SubgraphType.directional
        for kind in self._graph.sizes:
            store, nodes = store_of(out, kind), torch.from_numpy(batch.indices[NODES, kind])
            if "num_nodes" in store:
                store.num_nodes = len(nodes)
            if "n_id" not in store:
                store.n_id = nodes
            if self._graph.disjoint:
                store.batch = torch.from_numpy(found.owners(kind))
            elif kind is None:
                store.batch = None
            store.num_sampled_nodes = found.node_counts[kind] if has_hops else None
        for name in self._graph.edges:
            store = store_of(out, name)
            store.edge_index = torch.from_numpy(batch.ends[name]).to(store.edge_index.device)
            if "e_id" not in store:
                store.e_id = torch.from_numpy(batch.indices[EDGES, name])
            store.num_sampled_edges = found.edge_counts[name] if has_hops else None


def _mirrored(ends: Array, positions: Array) -> tuple[Array, Array]:
    """Each pair once each way, in PyG's own order."""
    (row, col), edges = torch.from_numpy(ends), torch.from_numpy(positions)
    row, col, edges = to_bidirectional(row, col, row, col, edges, edges)
    return torch.stack([row, col]).numpy(), edges.numpy()


def _bytes_of(fields: list[Field], batch: _Batch) -> int:
    return sum(len(batch.indices[x.index]) * x.source.row_bytes for x in fields if x.source)
