"""Conjugate gradients on the 7-point Laplacian of a cube, against SciPy with all in memory."""

from functools import partial

import numpy as np

import tiga as tg
from benchmarks.harness import Row
from benchmarks.rows.analytics import budget

STEPS = 30
SCALE = 23  # 203^3 unknowns


class Product(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return edge.weight * src.u


def side(workload):
    return round(workload.nodes ** (1 / 3))


def matrix(workload):
    from scipy import sparse

    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side(workload),) * 2)
    return sparse.kronsum(sparse.kronsum(line, line), line, format="csr")


def rhs(workload):
    return np.random.default_rng(0).random(side(workload) ** 3)


def in_memory(workload):
    a = matrix(workload)
    return tg.Graph.from_csr(a.indptr, a.indices), {"weight": a.data}


def store(workload):
    if not (path := workload.path(".gfg")).exists():
        graph, fields = in_memory(workload)
        tg.save(graph, path, fields={"edge": fields})
    return path


def steps(graph, fields, b):
    """They test for convergence, as SciPy's do, and never reach it."""
    options = {"graph": graph, "field": "u", "edge": fields, "rtol": 0, "max_iterations": STEPS}
    return tg.solvers.solve(Product(), b, **options).solution.realize()


def our_cg(workload):
    return partial(steps, *in_memory(workload), rhs(workload))


def our_paged_cg(workload):
    b = rhs(workload)

    def run():
        with budget(workload, "512MiB"):
            graph = tg.load(store(workload))
            return steps(graph, graph.fields("edge"), b)

    return run


def scipy_cg(workload):
    from scipy.sparse.linalg import cg

    a, b = matrix(workload), rhs(workload)
    return lambda: cg(a, b, rtol=0, maxiter=STEPS)[0]


def moved(workload):
    """The matrix and its offsets, and ten vectors read or written, in each step."""
    return STEPS * side(workload) ** 3 * (7 * 12 + 4 + 10 * 8)


row = partial(
    Row,
    peer_name="scipy.sparse.linalg.cg",
    peer=scipy_cg,
    scale=SCALE,
    edges=7 << SCALE,
    moved=moved,
    kinds=("cube",),
)
ROWS = [
    row("cg", ours=our_cg, floor=2, goal=2, needs=lambda workload: None),
    row("cg-paged", ours=our_paged_cg, floor=1, goal=1, needs=store),
]
