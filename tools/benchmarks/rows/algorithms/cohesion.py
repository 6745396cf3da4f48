"""Triangles, clustering and cores. The peers get the simple undirected graph, ready in RAM.

Each row has the fastest peer on two threads. For triangles that is igraph on uniform graphs, just
ahead of NetworKit, and NetworKit on R-MAT. For cores it is NetworKit. SciPy has neither.
"""

from functools import partial

import numpy as np

import tiga as tg
from benchmarks.rows.algorithms import peers
from benchmarks.rows.algorithms.common import Algorithm, undirected_store

TRIANGLES = Algorithm("triangles", tg.algorithms.triangles)
CLUSTERING = Algorithm("clustering", tg.algorithms.clustering)
CORES = Algorithm("cores", tg.algorithms.core_number)
ALGORITHMS = [TRIANGLES, CLUSTERING, CORES]


def networkit_clustering(workload):
    from networkit.centrality import LocalClusteringCoefficient

    graph = peers.networkit_graph(workload.nodes, *peers.simple_edges(workload))
    return lambda: LocalClusteringCoefficient(graph, turbo=True).run().scores


def igraph_clustering(workload):
    graph = peers.igraph_graph(workload.nodes, *peers.simple_edges(workload))
    return lambda: graph.transitivity_local_undirected(mode="zero").copy


def triangles_from(clustering_of, workload):
    """Neither peer has a faster count for each node. The conversion is not timed."""
    degrees = np.bincount(np.concatenate(peers.simple_edges(workload)), minlength=workload.nodes)
    clustering = clustering_of(workload)

    def run():
        scores = clustering()
        return lambda: np.array(scores()) * (degrees * (degrees - 1) // 2)

    return run


def networkit_cores(workload):
    """Its parallel peeling reads all nodes at each level, so on R-MAT its serial one is faster."""
    from networkit.centrality import CoreDecomposition

    graph = peers.networkit_graph(workload.nodes, *peers.simple_edges(workload))
    is_serial = workload.kind == "rmat"
    return lambda: CoreDecomposition(graph, enforceBucketQueueAlgorithm=is_serial).run().scores


def _triangle_rows(kind, peer_name, peer):
    """The peers' coefficient is the undirected one, so ours is of an undirected store."""
    options = {"scale": 19, "edges": 1 << 23, "kinds": (kind,)}
    undirected = Algorithm(CLUSTERING.name, CLUSTERING.call, undirected_store)
    return [
        TRIANGLES.row(peer_name, partial(triangles_from, peer), **options),
        undirected.row(peer_name, peer, **options),
    ]


ROWS = [
    *_triangle_rows("uniform", "igraph", igraph_clustering),
    *_triangle_rows("rmat", "NetworKit", networkit_clustering),
    CORES.row("NetworKit", networkit_cores),
    *(algorithm.quarter_row() for algorithm in ALGORITHMS),
]
