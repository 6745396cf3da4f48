"""Several hops around the seeds of mini-batches, in a graph that may have several types of node.

Batches go through each hop together, so that one sweep over the columns serves them all. Each has
its own random numbers, so it is the same in any company.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.sampling.caches import Caches
from tiga.graphs.sampling.results import Results
from tiga.graphs.sampling.sampler import ALL, KEYS, Sampler
from tiga.kernels.toolchain import routine
from tiga.paging.topology.relations import INT64
from tiga.storage.rows import spans

_SOURCE = Path(__file__).with_name("numbering.c")
_NONE = np.empty(0, INT64)
_ROW_BYTES, _EDGE_BYTES = 64, 24  # what a hop takes for each, with its temporaries
_MOST_NODES = (1 << 32) - 1  # of one type in a batch, which numbering.c has 32 bits for
_SCANNED_EDGES = 1 << 14  # at once, for an induced subgraph

Charge = Callable[[int], None]
"""Is told of bytes before they are allocated, and may raise."""


class EdgeType(NamedTuple):
    source: Hashable
    target: Hashable
    sampler: Sampler
    fanouts: Sequence[int]


class _Hop(NamedTuple):
    """The edges that a batch drew for its nodes from number `first` on."""

    first: int
    degrees: Array
    sources: Array
    positions: Array


class Neighborhood:
    """One batch: its nodes by type, seeds first, and the edges drawn between them.

    If it is `disjoint`, each seed has its own copy of a node, which is kept as
    `seed * count + node`. `moments` has the time of each seed.
    """

    def __init__(
        self,
        graph: TypedGraph,
        seeds: Mapping[Hashable, Array],
        random: np.random.Generator,
        moments: Array | None = None,
    ) -> None:
        self._graph, self.random, self.moments = graph, random, moments
        self._nodes, first = dict.fromkeys(graph.sizes, _NONE), 0
        for kind, nodes in seeds.items():
            owners = np.arange(first, first := first + len(nodes)) * graph.disjoint
            self._nodes[kind] = owners * graph.sizes[kind] + nodes
        self.node_counts = {kind: [len(nodes)] for kind, nodes in self._nodes.items()}
        self.edge_counts: dict[Hashable, list[int]] = {name: [] for name in graph.edge_types}
        self._hops: dict[Hashable, list[_Hop]] = {name: [] for name in graph.edge_types}

    def nodes(self, kind: Hashable, part: slice = slice(None)) -> Array:
        nodes = self._nodes[kind][part]
        return nodes % self._graph.sizes[kind] if self._graph.disjoint else nodes

    def owners(self, kind: Hashable, part: slice = slice(None)) -> Array:
        """The seed that each node of a disjoint batch belongs to."""
        return self._nodes[kind][part] // self._graph.sizes[kind]

    def pop_edges(self, name: Hashable, results: Results) -> tuple[Array, Array]:
        """The ends of the edges, as numbers in this batch, and their positions in the graph."""
        bounds = [0, *accumulate(self.edge_counts[name])]
        ends, positions = results.array((2, bounds[-1]), INT64), results.array((bounds[-1],), INT64)
        for hop, (begin, end) in zip(self._hops.pop(name), pairwise(bounds), strict=True):
            targets = np.arange(hop.first, hop.first + len(hop.degrees))
            ends[0, begin:end], ends[1, begin:end] = hop.sources, targets.repeat(hop.degrees)
            positions[begin:end] = hop.positions
        return ends, positions

    def frontier(self, kind: Hashable) -> slice:
        """The nodes that the last hop found."""
        counts = self.node_counts[kind]
        return slice(sum(counts[:-1]), sum(counts))

    def add(self, name: Hashable, degrees: Array, sources: Array, positions: Array) -> None:
        """The edges that were drawn for the frontier."""
        kind, target = self._graph.edge_types[name][:2]
        frontier, met = self.frontier(target), sources.astype(INT64)
        if self._graph.disjoint:
            met += self.owners(target, frontier).repeat(degrees) * self._graph.sizes[kind]
        self._nodes[kind] = _numbered(self._nodes[kind], met)
        self._hops[name].append(_Hop(frontier.start, degrees, met, positions))
        self.edge_counts[name].append(len(positions))

    def replace_edges(self, name: Hashable, edges: _Hop) -> None:
        self._hops[name], self.edge_counts[name] = [edges], [len(edges.positions)]

    def end_hop(self) -> None:
        for kind, counts in self.node_counts.items():
            counts.append(len(self._nodes[kind]) - sum(counts))


def _numbered(known: Array, met: Array) -> Array:
    """`known`, then the new nodes among `met`, each of which is replaced by its place there."""
    if (most := len(known) + len(met)) > _MOST_NODES:
        raise MemoryError(f"a batch would have {most} nodes; lower the batch size or the fanouts")
    bits = (most + most // 2 + 1).bit_length()
    nodes, table = np.empty(most, INT64), np.empty(1 << bits, np.uint32)
    nodes[: len(known)] = known
    count = routine(_SOURCE, "number")(nodes, len(known), met, len(met), table, bits)
    return nodes[:count].copy()


@dataclass(frozen=True)
class TypedGraph:
    """What batches are drawn from. `sizes` has the number of nodes of each type."""

    sizes: Mapping[Hashable, int]
    edge_types: Mapping[Hashable, EdgeType]
    disjoint: bool = False
    induced: bool = False  # a batch has all the edges between its nodes, not only those drawn

    def expand(self, batches: Sequence[Neighborhood], caches: Caches, charge: Charge) -> None:
        """Take every hop."""
        for fanouts in zip(*(each.fanouts for each in self.edge_types.values()), strict=True):
            for name, fanout in zip(self.edge_types, fanouts, strict=True):
                self._hop(name, fanout, batches, caches, charge)
            for batch in batches:
                batch.end_hop()
        for batch in batches if self.induced else ():
            for name, edge_type in self.edge_types.items():
                batch.replace_edges(name, _induced(batch, edge_type, caches, charge))

    def _hop(
        self,
        name: Hashable,
        fanout: int,
        batches: Sequence[Neighborhood],
        caches: Caches,
        charge: Charge,
    ) -> None:
        _, kind, sampler, _ = self.edge_types[name]
        frontiers = [each.nodes(kind, each.frontier(kind)) for each in batches]
        bounds = [0, *accumulate(map(len, frontiers))]
        charge(bounds[-1] * _ROW_BYTES)
        keys = [
            each.random.integers(KEYS) + np.arange(len(rows))
            for each, rows in zip(batches, frontiers, strict=True)
        ]
        moments = [
            each.moments[each.owners(kind, each.frontier(kind))]
            for each in batches
            if each.moments is not None
        ]
        ranges = sampler.ranges(
            caches, np.concatenate(frontiers), fanout, np.concatenate(moments) if moments else None
        )
        offsets = _offsets(sampler.counts(ranges, fanout))
        charge(int(offsets[-1]) * _EDGE_BYTES)
        draws = caches.results.array((int(offsets[-1]),), INT64)
        sampler.draw(caches, ranges, np.concatenate(keys), fanout, offsets, draws)
        positions = sampler.positions(caches, offsets, draws)
        sources = sampler.sources(caches, positions)
        for batch, (begin, end) in zip(batches, pairwise(bounds), strict=True):
            edges = slice(offsets[begin], offsets[end])
            batch.add(name, np.diff(offsets[begin : end + 1]), sources[edges], positions[edges])


def _offsets(counts: Array) -> Array:
    offsets = np.zeros(len(counts) + 1, INT64)
    counts.cumsum(out=offsets[1:])
    return offsets


def _induced(batch: Neighborhood, edge_type: EdgeType, caches: Caches, charge: Charge) -> _Hop:
    """All the edges between the batch's nodes. This reads every edge of each."""
    sampler, rows = edge_type.sampler, batch.nodes(edge_type.target)
    members, numbers = np.unique(batch.nodes(edge_type.source), return_index=True)
    charge((len(rows) + len(members)) * _ROW_BYTES)
    ranges = sampler.ranges(caches, rows, ALL)
    offsets = _offsets(sampler.counts(ranges, ALL))
    found = [(_NONE, _NONE, _NONE)]
    for begin, end in spans(int(offsets[-1]) if len(members) else 0, _SCANNED_EDGES):
        edges = np.arange(begin, end)
        targets = offsets.searchsorted(edges, "right") - 1
        positions = ranges[targets, 0] + edges - offsets[targets]
        sources = sampler.sources(caches, positions)
        places = members.searchsorted(sources).clip(max=len(members) - 1)
        kept = np.flatnonzero(members[places] == sources)
        charge(2 * len(kept) * _EDGE_BYTES)
        found.append((targets[kept], numbers[places[kept]], positions[kept]))
    targets, sources, positions = map(np.concatenate, zip(*found, strict=True))
    return _Hop(0, np.bincount(targets, minlength=len(rows)), sources, positions)
