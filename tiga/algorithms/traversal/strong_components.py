"""Strongly connected components: the giant one by two searches, then all others by Tarjan's.

Most large graphs have one component with most of the edges, and a small diameter. Searches
find it on all threads and read the edges in order, where a depth-first one reads at random.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from tiga.algorithms.checks import Progress, node_count
from tiga.borrowed import uninterrupted
from tiga.dtypes import Array, int64
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping import NodeJob, in_edges
from tiga.graphs.sweeping.searching import largest_hub, reach, reader_bytes
from tiga.kernels.toolchain import routine
from tiga.tensors.tensor import Tensor

_SOURCE = Path(__file__).with_suffix(".c")
_TOO_MANY_EDGES = -2
_DEEPEST_SEARCH = 24  # rounds; without out-edges, each may be a sweep


@uninterrupted
def strongly_connected_components(graph: Graph, *, progress: Progress = None) -> Tensor:
    """The smallest row of each row's component, in which every node has a path to every other."""
    node_count(graph, name := "strongly_connected_components")
    with NodeJob(graph, name, node_bytes=12, other_bytes=reader_bytes(graph)) as job:
        marks = job.zeros(np.int32)  # a row's label as ~label, once it has one
        if job.nodes:
            _label_the_giant(job, graph, marks, progress)
            _label_the_rest(job, graph, marks, progress)
        return job.result(np.invert(marks, out=marks)).astype(int64).checkpoint()


def _label_the_giant(job: NodeJob, graph: Graph, marks: Array, progress: Progress) -> None:
    """A hub's component is the nodes that reach it, and that it reaches."""
    search = partial(reach, graph, largest_hub(graph), _DEEPEST_SEARCH, progress)
    upstream, downstream = job.zeros(np.bool_), job.zeros(np.bool_)
    if search(upstream, backwards=True) and search(downstream):
        upstream &= downstream
        np.multiply(upstream, np.int32(~upstream.argmax()), out=marks)
    job.free(upstream, downstream)


def _label_the_rest(job: NodeJob, graph: Graph, marks: Array, progress: Progress) -> None:
    stacks, edges_done = job.array(np.int32), job.array(np.uint32)
    tarjan, search = routine(_SOURCE, "tarjan"), np.zeros(4, np.int64)
    reader = job.reader(in_edges(graph), threads=1)
    while status := tarjan(reader.cursors[0], search, job.nodes, marks, stacks, edges_done):
        reader.check(status)
        if status == _TOO_MANY_EDGES:
            raise ValueError("a node has 2**32 in-edges or more; simplify() drops duplicates")
        if progress:
            progress()
    reader.close()
    job.free(stacks, edges_done)
