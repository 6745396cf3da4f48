import numpy as np
import scipy.sparse

import tiga as tg

N = 12
FREE = np.arange(N) % 4 != 0


class Product(tg.MessagePassing):
    """The sparse matrix of the edge values, plus `shift` times a diagonal one."""

    def edge(self, src, dst, edge):
        return edge.value * src.u

    def node(self, dst, total, shift=None):
        return total if shift is None else total + shift * dst.diagonal * dst.u


def random(shape, dtype=np.float64, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *np.atleast_1d(shape)))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def matrix(method, dtype=np.float64):
    """Sparse and dominated by its diagonal. It is Hermitian only for CG."""
    a = random((N, N), dtype, 1) * (random((N, N), seed=2) > 0.5) / 12
    a = a + a.conj().T if method == "cg" else a
    return (a + np.diag(np.linspace(1, 1.4, N))).astype(dtype)


def graph_of(a):
    a = scipy.sparse.csr_array(a)
    return tg.Graph.from_csr(a.indptr, a.indices, num_src=a.shape[1]), a.data


def operands(a):
    """The keywords that make `Product` multiply by `a`."""
    graph, values = graph_of(a)
    return {"graph": graph, "field": "u", "edge": {"value": values}}


def dense(a):
    a = tg.from_numpy(a) if isinstance(a, np.ndarray) else a
    return lambda v: (a * v).sum(1)


def keep_free(v):
    return tg.where(FREE, v, 0)
