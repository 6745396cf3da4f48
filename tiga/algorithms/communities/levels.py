"""The graphs that Louvain works on: the user's, and coarser ones whose nodes are communities."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tiga.algorithms.weights import SAFE_SUM, checked_weights
from tiga.dtypes import Array
from tiga.graphs.arguments import elements
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping import (
    Adjacency,
    EdgeSum,
    NodeJob,
    Sweep,
    in_edges,
    out_edges,
    simple_undirected,
)
from tiga.kernels.toolchain import routine
from tiga.progress import progress_bar
from tiga.storage import shares
from tiga.tensors.tensor import Tensor

_SOURCE = Path(__file__).with_suffix(".c")


@dataclass(frozen=True)
class Level:
    """An undirected graph in which each row lists all its edges, in one adjacency or in two.

    A partition of it is an int32 tensor with each row's community, a number below `nodes`.
    """

    graph: Graph  # the user's
    sides: list[Adjacency]
    total: float = 0.0  # of all rows' weights, which is the same at every level
    has_loops: bool = False  # a community's holds the weight inside it; the user's do not count

    @property
    def nodes(self) -> int:
        return self.sides[0].relation.num_dst

    @property
    def edges(self) -> int:
        return sum(side.relation.num_edges for side in self.sides)

    @property
    def header(self) -> Array:
        """A `level_t`."""
        ceiling = self.total and math.ldexp(1, math.frexp(self.total)[1])
        return np.array([self.total, ceiling, self.has_loops], np.float64)

    def job(self) -> NodeJob:
        return NodeJob(self.graph, "louvain", is_step=True)

    def load(self, job: NodeJob, partition: Tensor) -> Array:
        rows = elements(partition, "the partition")
        community = job.array(np.int32, self.nodes)
        rows.read(0, community)
        return community

    def add_totals(self, sweep: Sweep, community: Array, totals: Array) -> None:
        """Add each row's weight to its community's total."""
        for page in sweep:
            routine(_SOURCE, "add_totals")(page.header, self.header, community, totals)

    def modularity(self, partition: Tensor, resolution: float) -> float:
        with self.job() as job:
            community, totals = self.load(job, partition), job.zeros(np.float64, self.nodes)
            inside = np.zeros(1)
            for page in job.sweep(*self.sides, keep=False):
                routine(_SOURCE, "add_totals")(page.header, self.header, community, totals)
                routine(_SOURCE, "add_inside")(page.header, self.header, community, inside)
            totals /= self.total
            return float(inside[0] / self.total - resolution * np.square(totals, totals).sum())

    def contract(self, partition: Tensor) -> tuple[Level, Tensor]:
        """The graph of the communities, which are labelled by their first rows, and each row's."""
        with self.job() as job:
            community = self.load(job, partition)
            count = routine(_SOURCE, "renumber")(community, self.nodes)
            edges = self._edges_between(job, community, count)
            return Level(self.graph, [edges], self.total, has_loops=True), job.tensor(community)

    def _edges_between(self, job: NodeJob, community: Array, count: int) -> Adjacency:
        sweep = job.sweep(*self.sides, keep=False, room=shares.CONTRACTED_PAGES(job.spare))
        keys, weights = (job.array(each, sweep.max_edges) for each in (np.int64, np.float64))
        list_pairs = routine(_SOURCE, "list_pairs")
        with (
            EdgeSum(count, shares.CONTRACTING_SORT(job.spare), "louvain", self.edges) as pairs,
            progress_bar("merging communities", unit=" edges", unit_scale=True) as advance,
        ):
            for page in sweep:
                listed = list_pairs(page.header, self.header, community, pairs.shift, keys, weights)
                pairs.add(keys[:listed], weights[:listed])
                advance(page.num_edges)
            return pairs.finish(keys.view(np.int32), advance)


def first_level(graph: Graph, weight: Any) -> Level:
    """The simple undirected graph. A pair's weight is the sum over its edges in both directions."""
    if weight is None:
        edges = simple_undirected(graph)
        return Level(graph, [edges], edges.relation.num_edges)
    weights = checked_weights(graph, weight, "louvain", whole=True)
    inward = in_edges(graph, weights)
    outward = out_edges(graph, weight if isinstance(weight, str) else weights)
    level = Level(graph, [inward] if outward.relation is inward.relation else [inward, outward])
    with level.job() as job:
        together, total = job.zeros(np.int32), np.zeros(1)
        level.add_totals(job.sweep(*level.sides, keep=False), together, total)
    if total[0] and not 1 / SAFE_SUM <= total[0] <= SAFE_SUM:
        raise ValueError(f"the weights add up to {total[0]:g}; scale them towards 1")
    return replace(level, total=float(total[0]))
