"""Communities by label propagation, as Graphalytics defines it (CDLP)."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tiga.algorithms.checks import Progress, node_count
from tiga.algorithms.communities.progress import shown
from tiga.algorithms.communities.tally import tallies, tally_bytes
from tiga.borrowed import uninterrupted
from tiga.dtypes import int64
from tiga.graphs.arguments import count
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping import NodeJob, in_edges, out_edges
from tiga.kernels.toolchain import routine
from tiga.tensors.tensor import Tensor

ROUNDS = 10

_SOURCE = Path(__file__).with_suffix(".c")


def label_propagation(
    graph: Graph, *, iterations: int = ROUNDS, progress: Progress = None
) -> Tensor:
    """Each row's label after `iterations` rounds. At first a label is the row itself.

    In a round, all nodes at once take the label that most of their in-edges and out-edges lead
    to. Ties go to the smallest, and a node without edges keeps its label.
    """
    return propagate(graph, iterations, progress)[0]


@uninterrupted
def propagate(graph: Graph, iterations: int, progress: Progress) -> tuple[Tensor, bool]:
    """The labels, and whether the last round left all as they were."""
    nodes, changed = node_count(graph, "label_propagation"), True
    rounds = count(iterations, "iterations")
    with NodeJob(graph, "label_propagation", 8, other_bytes=tally_bytes(nodes, np.uint32)) as job:
        sides = [in_edges(graph)]
        if not graph.attributes.symmetric:  # or else out-edges would only double every count
            sides.append(out_edges(graph))
        labels, new = job.array(np.int32), job.array(np.int32)
        routine(_SOURCE, "number")(labels, nodes)
        counts, sweep = tallies(job, nodes, np.uint32), job.sweep(*sides, keep=rounds > 1)
        relabel = routine(_SOURCE, "relabel")
        for _ in range(rounds):
            pages = shown(sweep, nodes, "propagating labels")
            changed = sum(page.run(relabel, counts, labels, new) for page in pages) > 0
            labels, new = new, labels
            if progress:
                progress()
            if not changed:
                break
        return job.result(labels).astype(int64), not changed
