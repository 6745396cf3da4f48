"""BFS, shortest paths and strong components. At each, no peer is clearly faster than SciPy.

The main rows repeat a search of a store that keeps its transpose, so they find the edges in RAM
unless there is a budget. A `-first` row opens a store without one for each run, so that reading
it, and whatever the search has to build, is timed too.
"""

from dataclasses import replace
from functools import partial

import numpy as np

import tiga as tg
from benchmarks.rows.algorithms import peers
from benchmarks.rows.algorithms.common import Algorithm

SOURCE = 0  # a corner of the grid, and R-MAT's largest hub
GRID = {"kinds": ("grid",), "edges": 1 << 22}


def store(workload, weighted=False, both_directions=True):
    path = workload.path(f"{'-weighted' * weighted}{'-both' * both_directions}.gfg")
    if not path.exists():
        if workload.kind == "grid":
            side = round(0.977 * workload.nodes**0.5)  # a power of two would thrash the caches
            steps = [(-1, 0), (0, -1), (0, 1), (1, 0)]
            graph = tg.Graph.stencil((side, side), steps)
        else:
            graph = tg.load(workload.store())
        weights = {"weight": np.random.default_rng(0).random(graph.num_edges, np.float32)}
        fields = {"edge": weights if weighted else {}}
        if not path.exists():
            tg.save(graph, path, fields=fields, both_directions=both_directions)
    return path


def _matrix(workload, weighted=False):
    path = store(workload, weighted)
    offsets, sources = (
        np.fromfile(path / "row_ptr.bin", "<i8"),
        np.fromfile(path / "col_idx.bin", "<i4"),
    )
    nodes = len(offsets) - 1
    destinations = np.arange(nodes, dtype=np.int32).repeat(np.diff(offsets))
    weights = np.fromfile(path / "field_0.bin", "<f4") if weighted else None
    return peers.scipy_matrix(nodes, sources, destinations, weights)


def _comparable(distances):
    """With -1 where there is no path, so that a tolerance by their mean is a tight one."""
    distances = np.asarray(distances, np.float64)
    return np.where(distances < 2**62, distances, -1)


def comparable(contender, workload):
    run = contender(workload)
    return lambda: partial(_comparable, run())


def afresh(algorithm, workload):
    return lambda: algorithm.contender(workload)()


def scipy_bfs(workload):
    from scipy.sparse import csgraph

    def hops(order, parents):
        found = [np.inf] * len(parents)
        for row, parent in zip(order.tolist(), parents[order].tolist(), strict=True):
            found[row] = 0 if row == SOURCE else found[parent] + 1
        return _comparable(found)

    matrix = _matrix(workload)
    return lambda: partial(hops, *csgraph.breadth_first_order(matrix, SOURCE))


def scipy_dijkstra(workload):
    from scipy.sparse import csgraph

    matrix = _matrix(workload, weighted=True)
    return lambda: partial(_comparable, csgraph.dijkstra(matrix, indices=SOURCE))


def scipy_components(workload):
    from scipy.sparse import csgraph

    def smallest_rows(count, labels):
        return np.unique(labels, return_index=True)[1][labels]

    matrix = _matrix(workload)
    matrix.sum_duplicates()  # with them, SciPy's search may not end
    return lambda: partial(smallest_rows, *csgraph.connected_components(matrix, True, "strong"))


def rows(algorithm, peer, floor, goal, suffix="", **options):
    plain = replace(algorithm, store=partial(algorithm.store, both_directions=False))
    name = algorithm.name + suffix
    repeated = algorithm.row("SciPy", peer, floor, goal, name, **options)
    first = plain.row("SciPy", peer, None, None, f"{name}-first", **options)
    needs = partial(_both, algorithm, plain)
    return [
        replace(repeated, ours=partial(comparable, repeated.ours)),
        replace(first, ours=partial(comparable, partial(afresh, plain)), needs=needs),
    ]


def quarter_row(algorithm):
    row = algorithm.quarter_row()
    return replace(row, ours=partial(comparable, row.ours), peer=partial(comparable, row.peer))


def _both(algorithm, plain, workload):
    return algorithm.store(workload), plain.store(workload)


ALGORITHMS = BFS, SSSP, SCC = [
    Algorithm("bfs", partial(tg.algorithms.bfs, source=SOURCE), store),
    Algorithm(
        "sssp", partial(tg.algorithms.shortest_paths, source=SOURCE), partial(store, weighted=True)
    ),
    Algorithm("scc", tg.algorithms.strongly_connected_components, store),
]
ROWS = [
    *rows(BFS, scipy_bfs, 0.5, 1.5, "-grid", **GRID),
    *rows(SSSP, scipy_dijkstra, 0.5, 1.5, "-grid", **GRID),
    *rows(BFS, scipy_bfs, 2, 5),
    *rows(SSSP, scipy_dijkstra, 1.5, 3),
    *rows(SCC, scipy_components, 0.7, 1.5),
    *map(quarter_row, ALGORITHMS),
]
