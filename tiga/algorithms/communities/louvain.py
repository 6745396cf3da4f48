"""Communities of high modularity, by the Louvain method with refinement on the way back."""

from __future__ import annotations

import math
from random import Random
from typing import Any

from tiga.algorithms.checks import Progress, node_count
from tiga.algorithms.communities.levels import Level, first_level
from tiga.algorithms.communities.moves import LocalMoving, moving_bytes
from tiga.borrowed import uninterrupted
from tiga.dtypes import int32, int64
from tiga.graphs.arguments import count
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping import NodeJob
from tiga.tensors.creation import arange
from tiga.tensors.tensor import Tensor

# On a small graph one unlucky merge costs percents of the modularity, and care costs little time.
_WORK_OF_TRIES, _MOST_TRIES = 1 << 20, 8  # the nodes and edges of all tries together
_TOLERANCE, _TOLERANCE_IF_SMALL = 5e-3, 1e-4


def louvain(
    graph: Graph,
    *,
    weight: Any = None,
    resolution: float = 1.0,
    seed: int = 0,
    progress: Progress = None,
) -> Tensor:
    """The smallest row of each row's community, in the simple undirected graph.

    `weight` is an edge field's name or an array; a pair of nodes weighs as much as all its edges.
    A higher `resolution` gives smaller communities. The result depends on `seed`, but not on the
    threads or the budget.
    """
    return find_communities(graph, weight, resolution, seed, progress)[0]


@uninterrupted
def find_communities(
    graph: Graph,
    weight: Any = None,
    resolution: float = 1.0,
    seed: int = 0,
    progress: Progress = None,
) -> tuple[Tensor, float]:
    """The labels, and their modularity."""
    nodes, random = node_count(graph, "louvain"), Random(count(seed, "seed"))
    if not 0 <= resolution < math.inf:
        raise ValueError(f"resolution must be a finite number of at least 0, not {resolution!r}")
    weighted = weight is not None
    with NodeJob(graph, "louvain", other_bytes=moving_bytes(nodes), weighted=weighted) as job:
        level = first_level(graph, weight)
        if not level.total:
            return job.result(level.load(job, arange(nodes, dtype=int32))).astype(int64), 0.0
        tries = min(_WORK_OF_TRIES // (nodes + level.edges), _MOST_TRIES)
        tolerance, found = _TOLERANCE_IF_SMALL if tries > 1 else _TOLERANCE, []
        for _ in range(tries or 1):
            partition = _partition(level, LocalMoving(resolution, tolerance, random, progress))
            found.append((level.modularity(partition, resolution), partition))
        modularity, best = max(found, key=lambda each: each[0])
        return job.result(level.load(job, best)).astype(int64), modularity


def _partition(level: Level, moving: LocalMoving) -> Tensor:
    finer: list[tuple[Level, Tensor]] = []
    partition, communities = moving.cluster(level)
    while communities < level.nodes:
        coarser, members = level.contract(partition)
        finer.append((level, members))
        level = coarser
        partition, communities = moving.cluster(level)
    while finer:  # a node that was merged early may by now belong elsewhere
        level, members = finer.pop()
        partition = moving.refine(level, partition.gather(members))
    return partition
