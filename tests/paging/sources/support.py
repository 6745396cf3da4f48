"""A scattered graph, and source fields several times the budget."""

import numpy as np
from scipy.sparse import csr_array

import tiga as tg

NODES, WIDTH, DEGREE = 40_000, 32, 4
BUDGET = 600_000  # the features have 4.9 MiB


def whole_features():
    """Whole numbers, which add exactly in any order."""
    return np.random.default_rng(1).integers(-99, 99, (NODES, WIDTH)).astype(np.float32)


def matrix_of(columns):
    offsets = np.arange(NODES + 1, dtype=columns.dtype) * DEGREE
    return csr_array((np.ones(len(columns), np.float32), columns, offsets), (NODES, NODES))


def graph_of(matrix):
    return tg.Graph.from_csr(matrix.indptr, matrix.indices, num_src=NODES)


SCATTERED = matrix_of(np.random.default_rng(0).integers(NODES, size=NODES * DEGREE))
