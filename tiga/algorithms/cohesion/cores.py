"""Core numbers, by peeling: remove the nodes of least degree until none is left.

Each row is read once, when its node goes. If the rows do not fit in memory they are laid out by
degree, which is close to the order in which they go.
"""

from __future__ import annotations

import ctypes
from pathlib import Path

import numpy as np

from tiga.algorithms.checks import Progress, node_count
from tiga.borrowed import uninterrupted
from tiga.dtypes import Array, int64
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping import Adjacency, NodeJob, by_degree, simple_undirected
from tiga.kernels.threads import run_tasks
from tiga.kernels.toolchain import routine
from tiga.storage import shares
from tiga.storage.memory.pool import addresses_of
from tiga.storage.rows import spans
from tiga.tensors.tensor import Tensor

_SOURCE = Path(__file__).with_suffix(".c")
_GROUP = 64  # as in cores.c
_LONGEST_CALL = 1 << 24  # nodes or edges, so that Ctrl-C is heard
_SPAN = 1 << 16  # edges that are worth sharing among threads
_LONGEST_ROUND = 1 << 20  # nodes
_FEWEST_THREADS = 4  # for rows in memory; an atomic update costs as much as three plain ones


@uninterrupted
def core_number(graph: Graph, *, progress: Progress = None) -> Tensor:
    """For each node the largest k, as int64, such that it is in a subgraph of least degree k.

    Directions, loops and duplicate edges do not matter.
    """
    nodes = node_count(graph, "core_number")
    with NodeJob(graph, "core_number", node_bytes=8, other_bytes=nodes // _GROUP + 1) as job:
        most_edges = graph.relation.num_edges * (1 if graph.attributes.symmetric else 2)
        if 8 * nodes + 4 * most_edges <= shares.WHOLE_ROWS(job.spare):
            edges, ranks = simple_undirected(graph), None
        else:
            edges, ranks, *_ = by_degree(graph, both_ways=True)
        peeling = _Peeling(job, edges)
        while peeling.tail < nodes:
            peeling.begin_level()
            while peeling.head < peeling.tail < nodes:  # the last to go lower nobody
                peeling.remove_some()
                if progress:
                    progress()
        return job.result(peeling.finish(), ranks).astype(int64)


class _Peeling(ctypes.Structure):
    """`peeling_t` of cores.c, with the arrays that it points to."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("degrees", "queue", "nodes", "level", "head", "tail")
    )
    level: int
    head: int
    tail: int

    def __init__(self, job: NodeJob, edges: Adjacency) -> None:
        self._job, self._address = job, ctypes.addressof(self)
        self._degrees, self._queue = job.degrees(edges), job.array(np.int32)
        self._is_gone = job.zeros(np.uint8, job.nodes // _GROUP + 1)
        self._reader = job.reader(edges, job.threads)
        super().__init__(*addresses_of([self._degrees, self._queue]), job.nodes, -1)

    def begin_level(self) -> None:
        """Queue the nodes of the least degree that is left."""
        least = self.level + 1
        while self.head == self.tail:
            self.level = least
            least = min(
                routine(_SOURCE, "begin_level")(self._address, self._is_gone, *span)
                for span in spans(self.nodes, _LONGEST_CALL)
            )

    def remove_some(self) -> None:
        """A long queue is sorted and shared. A short one, as on a path, is followed in C."""
        reader, wide = self._reader, max(_SPAN // (self.level + 8), 2)  # a row has `level` or more
        if self.tail - self.head < wide:
            remove_few = routine(_SOURCE, "remove_few")
            reader.check(remove_few(self._address, reader.cursors[0], wide, _LONGEST_CALL))
            return
        first, self.head = self.head, min(self.tail, self.head + _LONGEST_ROUND)
        self._queue[first : self.head].sort()  # into the order of the rows
        parts = [(first + a, first + b) for a, b in spans(self.head - first, wide // 2)]
        is_worth_sharing = self._job.threads >= _FEWEST_THREADS or not reader.is_in_memory
        threads = self._job.threads if is_worth_sharing else 1
        statuses = [0] * len(parts)

        def remove(part: int, thread: int) -> None:
            arguments = reader.cursors[thread], *parts[part], threads > 1
            statuses[part] = routine(_SOURCE, "remove_nodes")(self._address, *arguments)

        run_tasks(remove, len(parts), threads)
        reader.check(min(statuses))

    def finish(self) -> Array:
        """The core numbers. All other memory goes back."""
        self._reader.close()
        self._job.free(self._queue, self._is_gone)
        del self._queue, self._is_gone
        return self._degrees
