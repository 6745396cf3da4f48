"""Label propagation and Louvain. The peer gets the simple undirected graph, ready in RAM.

NetworKit is the fastest at both. igraph does them on one thread, and SciPy neither.
"""

from functools import partial

import numpy as np

import tiga as tg
from benchmarks.harness import Measure, Row
from benchmarks.rows.algorithms import peers
from benchmarks.rows.algorithms.common import Algorithm, undirected_store

ROUNDS = 3  # after so many, NetworKit's has next to nothing left to do on these graphs

_propagate = partial(tg.algorithms.label_propagation, iterations=ROUNDS)
ALGORITHMS = [Algorithm("propagation", _propagate), Algorithm("louvain", tg.algorithms.louvain)]
PROPAGATION, LOUVAIN = (Algorithm(x.name, x.call, undirected_store) for x in ALGORITHMS)


def _graph(workload):
    return peers.networkit_graph(workload.nodes, *peers.simple_edges(workload))


def networkit_propagation(workload):
    """It updates labels in place, so it has no one answer. Tiga's is compared with NumPy's."""
    from networkit.community import PLP

    graph = _graph(workload)

    def run():
        PLP(graph, updateThreshold=0, maxIterations=ROUNDS).run()
        return partial(_propagated, workload)

    return run


def _propagated(workload):
    offsets = np.fromfile(undirected_store(workload) / "row_ptr.bin", "<i8")
    columns = np.fromfile(undirected_store(workload) / "col_idx.bin", "<i4")
    labels = np.arange(workload.nodes)
    rows, last = labels.repeat(np.diff(offsets)) << 32, 2**32 - 1
    for _ in range(ROUNDS):
        pairs, votes = np.unique(rows | labels[columns], return_counts=True)
        best = last - labels
        np.maximum.at(best, pairs >> 32, votes << 32 | last - (pairs & last))
        labels = last - (best & last)
    return labels


def tiga_louvain(workload):
    run = LOUVAIN.contender(workload)
    return lambda: partial(_note_modularity, workload, "tiga", run().to_numpy)


def networkit_louvain(workload):
    from networkit.community import PLM

    graph = _graph(workload)

    def run():
        partition = PLM(graph).run().getPartition()
        return partial(_note_modularity, workload, "peer", partition.getVector)

    return run


def _note_modularity(workload, side, fetch):
    """Two good partitions need not be alike, so `MODULARITY_LOST` compares them."""
    labels = np.asarray(fetch())
    ends = labels[np.stack(peers.simple_edges(workload))]
    expected = np.square(np.bincount(ends.ravel()) / ends.size).sum()
    np.save(workload.path(f"-modularity-{side}.npy"), (ends[0] == ends[1]).mean() - expected)
    return len(labels)


def _modularity_lost(outcome):
    ours, peer = (np.load(outcome.workload.path(f"-modularity-{x}.npy")) for x in ("tiga", "peer"))
    return float(100 * (1 - ours / peer))


MODULARITY_LOST = Measure("% less modularity", _modularity_lost, floor=2, goal=0)


def _louvain_row(kind, scale):
    sizes = scale, 16 << scale, 0.7, 1.5
    options = {"needs": undirected_store, "kinds": (kind,), "measure": MODULARITY_LOST}
    return Row("louvain", "NetworKit", tiga_louvain, networkit_louvain, *sizes, **options)


ROWS = [
    PROPAGATION.row("NetworKit", networkit_propagation, scale=19, edges=1 << 23),
    _louvain_row("rmat", 19),
    _louvain_row("uniform", 17),  # which has no communities to find, and takes the peer long
    PROPAGATION.quarter_row(),
    LOUVAIN.quarter_row(),
]
