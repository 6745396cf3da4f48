"""Triangles through each node, and the clustering coefficient that follows from them.

Each edge points to its end of higher degree, which keeps all lists short. One block of lists is in
memory at a time, and the lists of all later nodes stream past it.
"""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path

import numpy as np

from tiga.algorithms.checks import Progress, node_count
from tiga.borrowed import uninterrupted
from tiga.dtypes import Array
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping import NodeJob, Ranked, by_degree
from tiga.kernels.toolchain import routine
from tiga.storage import shares
from tiga.tensors.tensor import Tensor

_SOURCE = Path(__file__).with_suffix(".c")
_NODES_PER_HUB = 16
_LONGEST_SPAN = 1 << 26  # steps that a thread may take before it looks at the clock


@uninterrupted
def triangles(graph: Graph, *, progress: Progress = None) -> Tensor:
    """The number of triangles through each node, as int64.

    Directions, loops and duplicate edges do not matter.
    """
    with _job(graph, "triangles") as job:
        ranked = by_degree(graph, both_ways=False)
        counts = job.zeros(np.int64)
        _count(job, ranked, counts, False, progress)
        return job.result(counts, ranked.ranks)


@uninterrupted
def clustering(graph: Graph, *, progress: Progress = None) -> Tensor:
    """The share of the ordered pairs of each node's neighbours that have an edge, as float64.

    This is Graphalytics' LCC. A neighbour is another node with an edge in either direction, and a
    node with fewer than two gets 0. Duplicate edges count once.
    """
    with _job(graph, "clustering") as job:
        ranked = by_degree(graph, both_ways=False)
        coefficients = job.zeros(np.float64)
        _count(job, ranked, counts := coefficients.view(np.int64), True, progress)
        for place, degrees in job.chunks(ranked.degrees):
            coefficients[place] = counts[place] / np.maximum(degrees * (degrees - 1.0), 1)
        return job.result(coefficients, ranked.ranks)


def _job(graph: Graph, algorithm: str) -> NodeJob:
    nodes = node_count(graph, algorithm)
    list_bytes = 4 * min(2 * math.isqrt(graph.relation.num_edges) + 2, nodes)
    thread_bytes = nodes + 8 * (nodes // _NODES_PER_HUB)
    return NodeJob(graph, algorithm, 8, thread_bytes, other_bytes=2 * list_bytes)


def _count(job: NodeJob, ranked: Ranked, counts: Array, directed: bool, progress: Progress) -> None:
    """Count the edges between the neighbours of each rank; with `directed`, each way apart."""
    nodes, hubs, longest = job.nodes, job.nodes // _NODES_PER_HUB, ranked.longest_row
    hub_counts = job.zeros(np.int64, (job.threads, hubs))
    marks = job.zeros(np.uint8, (job.threads, nodes))
    state = directed, counts, hub_counts, hubs, marks, nodes
    count, step = routine(_SOURCE, "count_triangles"), _LONGEST_SPAN // (longest + 1) ** 2

    sweep = partial(job.sweep, ranked.edges, longest_row=longest, keep=False)
    with (
        sweep(share=shares.BLOCK_OF_LISTS, ahead=False) as blocks,
        sweep(share=shares.LATER_LISTS) as pages,
    ):
        for block in blocks:
            block.run(count, block.header, *state, step=step, progress=progress)
            for page, rows in pages.from_row(block.rows.stop):
                page.run(count, block.header, *state, rows=rows, step=step, progress=progress)

    for own in hub_counts:
        counts[:hubs] += own
    job.free(hub_counts, marks)
