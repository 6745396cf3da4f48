"""Triangles, clustering and cores. The peers get the simple undirected graph, ready in RAM.

NetworKit is the fastest at each. igraph does all three on one thread, and SciPy none.
"""

import numpy as np

import tiga as tg
from benchmarks.rows.algorithms import peers
from benchmarks.rows.algorithms.common import Algorithm, undirected_store

TRIANGLES = Algorithm("triangles", tg.algorithms.triangles)
CLUSTERING = Algorithm("clustering", tg.algorithms.clustering)
CORES = Algorithm("cores", tg.algorithms.core_number)
ALGORITHMS = [TRIANGLES, CLUSTERING, CORES]
UNDIRECTED_CLUSTERING = Algorithm("clustering", CLUSTERING.call, undirected_store)  # all peers have


def _graph(workload):
    return peers.networkit_graph(workload.nodes, *peers.simple_edges(workload))


def networkit_clustering(workload):
    from networkit.centrality import LocalClusteringCoefficient

    graph = _graph(workload)
    return lambda: LocalClusteringCoefficient(graph, turbo=True).run().scores


def networkit_triangles(workload):
    """From the coefficients, which is faster than its counts for each edge."""
    degrees = np.bincount(np.concatenate(peers.simple_edges(workload)), minlength=workload.nodes)
    clustering = networkit_clustering(workload)

    def run():
        scores = clustering()
        return lambda: np.array(scores()) * (degrees * (degrees - 1) // 2)

    return run


def networkit_cores(workload):
    """Its parallel peeling reads all nodes at each level, so on R-MAT its serial one is faster."""
    from networkit.centrality import CoreDecomposition

    graph, is_serial = _graph(workload), workload.kind == "rmat"
    return lambda: CoreDecomposition(graph, enforceBucketQueueAlgorithm=is_serial).run().scores


SIZE = {"scale": 19, "edges": 1 << 23}
ROWS = [
    TRIANGLES.row("NetworKit", networkit_triangles, **SIZE),
    UNDIRECTED_CLUSTERING.row("NetworKit", networkit_clustering, **SIZE),
    CORES.row("NetworKit", networkit_cores),
    *(algorithm.quarter_row() for algorithm in ALGORITHMS),
]
