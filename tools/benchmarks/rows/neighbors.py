"""Radius and kNN graphs of points in 3-D, against the quickest way to the same CSR with SciPy."""

import os
from functools import partial

import numpy as np

import tiga as tg
from benchmarks.harness import Row

NEIGHBORS = 16
COPIES = 16  # of a repeated point in a radius graph, whose edges grow with the square of that


def points(workload, most_copies):
    random, count = np.random.default_rng(0), workload.nodes
    cloud = random.random((count, 3))
    if workload.kind == "clusters":  # 64 blobs, whose densities differ a thousandfold
        blob = random.integers(64, size=count)
        widths = np.geomspace(0.003, 0.03, 64)[blob, None]
        return random.random((64, 3))[blob] + widths * random.normal(size=(count, 3))
    if workload.kind == "outliers":
        far = random.choice(count, count // 1000 + 1, replace=False)
        cloud[far] = random.normal(size=(len(far), 3)) * np.geomspace(1e9, 10, len(far))[:, None]
    if workload.kind == "repeated":  # half of the points are copies
        cloud[: count // 2] = cloud[np.arange(count // 2) // most_copies]
        random.shuffle(cloud)
    return cloud


def cutoff(workload):
    """One that gives about NEIGHBORS edges a point."""
    even = (NEIGHBORS / workload.nodes * 3 / (4 * np.pi)) ** (1 / 3)
    return even * (0.075 if workload.kind == "clusters" else 1)


def tree_of(cloud):
    from scipy.spatial import cKDTree

    return cKDTree(cloud, balanced_tree=False)


def our_radius(workload):
    cloud = points(workload, COPIES)
    return lambda: tg.Graph.radius(cloud, cutoff(workload)).resolve_csr()


def scipy_radius(workload):
    """Listing each pair once, and mirroring them, beats `query_ball_point` on a few threads."""
    from scipy.sparse import csr_array

    cloud = points(workload, COPIES)

    def run():
        pairs = tree_of(cloud).query_pairs(cutoff(workload), output_type="ndarray")
        low, high = pairs.T.astype(np.int32)
        upper = csr_array((np.ones(len(low), np.int8), (low, high)), (len(cloud),) * 2)
        both = upper + upper.T
        return both.indptr, both.indices

    return run


def distances(cloud, columns):
    """SciPy breaks ties as it likes, so only these can be compared."""
    chosen = np.asarray(columns).reshape(len(cloud), -1)[:, [0, NEIGHBORS // 2, -1]]
    return np.log1p(1e3 * np.linalg.norm(cloud[chosen] - cloud[:, None], axis=-1))


def knn_points(workload):
    """SciPy takes quadratic time in the copies of a point, so they are limited."""
    return points(workload, 1 << 13)


def our_knn(workload):
    cloud = knn_points(workload)
    return lambda: partial(distances, cloud, tg.Graph.knn(cloud, NEIGHBORS).resolve_csr()[1])


def scipy_knn(workload):
    """Asking in the tree's own order is about twice as fast as in that of the points."""
    cloud, workers = knn_points(workload), int(os.environ["TIGA_NUM_THREADS"])

    def run():
        tree, columns = tree_of(cloud), np.empty((len(cloud), NEIGHBORS), np.int64)
        ranks = range(2, NEIGHBORS + 2)
        columns[tree.indices] = tree.query(cloud[tree.indices], ranks, workers=workers)[1]
        return partial(distances, cloud, columns)

    return run


ROWS = [
    Row(
        f"{name}-{size}{suffix}",
        "scipy cKDTree",
        ours,
        peer,
        scale=scale,
        floor=floor,
        goal=goal,
        needs=lambda workload: None,
        kinds=kinds,
    )
    for name, ours, peer in (("radius", our_radius, scipy_radius), ("knn", our_knn, scipy_knn))
    for size, scale in (("16k", 14), ("131k", 17), ("1M", 20))
    for suffix, kinds, floor, goal in (
        ("", ("cloud", "clusters"), 0.7, 2),
        ("-odd", ("outliers", "repeated"), 0.2, 1),
    )
]
