"""Strongly connected components: the giant one by two searches, then all others by Tarjan's.

Most large graphs have one component with most of the edges, and a small diameter. Searches
find it on all threads and read the edges in order, where a depth-first one reads at random.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tiga.algorithms.checks import Progress
from tiga.borrowed import uninterrupted
from tiga.dtypes import Array, int64
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping import NodeJob
from tiga.graphs.sweeping.searching import largest_hub, random_access, reach
from tiga.kernels.toolchain import routine
from tiga.tensors.tensor import Tensor

_SOURCE = Path(__file__).with_suffix(".c")
_DEEPEST_SEARCH = 24  # rounds; without out-edges, each may be a sweep


@uninterrupted
def strongly_connected_components(graph: Graph, *, progress: Progress = None) -> Tensor:
    """The smallest row of each row's component, in which every node has a path to every other."""
    with NodeJob(graph, "strongly_connected_components", node_bytes=12) as job:
        marks = job.zeros(np.int32)  # a row's label as ~label, once it has one
        if job.nodes:
            _label_the_giant(job, graph, marks, progress)
            _label_the_rest(job, graph, marks, progress)
        return job.result(np.invert(marks, out=marks)).astype(int64).checkpoint()


def _label_the_giant(job: NodeJob, graph: Graph, marks: Array, progress: Progress) -> None:
    """A hub's component is the nodes that reach it, and that it reaches."""
    hub = largest_hub(graph)
    upstream, downstream = job.zeros(np.bool_), job.zeros(np.bool_)
    if reach(graph, hub, upstream, _DEEPEST_SEARCH, progress, backwards=True) and reach(
        graph, hub, downstream, _DEEPEST_SEARCH, progress
    ):
        upstream &= downstream
        np.multiply(upstream, np.int32(~upstream.argmax()), out=marks)
    job.free(upstream, downstream)


def _label_the_rest(job: NodeJob, graph: Graph, marks: Array, progress: Progress) -> None:
    stacks, edges_done = job.array(np.int32), job.array(np.uint32)
    search = np.zeros(4, np.int64)
    with random_access(graph, job.spare) as run:
        while run(routine(_SOURCE, "tarjan"), search, job.nodes, marks, stacks, edges_done):
            if progress:
                progress()
    job.free(stacks, edges_done)
