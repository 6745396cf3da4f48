"""A workload's graph as SciPy, igraph and NetworKit hold it. The last two are the `bench` extra."""

import os

import numpy as np


def edges(workload):
    """The sources and destinations, in the store's order."""
    offsets, columns = workload.csr()
    return columns, np.arange(workload.nodes, dtype=np.int32).repeat(np.diff(offsets))


def simple_edges(workload):
    """Each pair of distinct neighbours once: the edges of the simple undirected graph."""
    path = workload.path("-simple.npy")
    if not path.exists():
        src, dst = edges(workload)
        keys = (np.maximum(src, dst).astype(np.int64) << 32 | np.minimum(src, dst))[src != dst]
        keys.sort()
        np.save(path, keys[np.r_[True, keys[1:] != keys[:-1]]].view(np.int32).reshape(-1, 2))
    return tuple(np.load(path).T)


def scipy_matrix(nodes, src, dst, weights=None):
    """Row `i` has the edges out of `i`, as `csgraph` wants. Duplicates stay apart."""
    from scipy import sparse

    order = np.argsort(src, kind="stable")
    offsets = np.r_[0, np.bincount(src, minlength=nodes).cumsum()].astype(np.int32)
    values = np.ones(len(src)) if weights is None else weights[order].astype(np.float64)
    return sparse.csr_array((values, dst[order], offsets), (nodes, nodes))


def networkit_graph(nodes, src, dst, weights=None, directed=False):
    import networkit

    networkit.setNumberOfThreads(int(os.environ["TIGA_NUM_THREADS"]))
    graph = networkit.Graph(nodes, weighted=weights is not None, directed=directed)
    ends = src.astype(np.uint64), dst.astype(np.uint64)
    graph.addEdges(ends if weights is None else (weights.astype(np.float64), ends))
    return graph


def igraph_graph(nodes, src, dst, directed=False):
    import igraph

    return igraph.Graph(nodes, np.stack([src, dst], 1), directed=directed)
