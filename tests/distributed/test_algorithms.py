"""The ready-made jobs on placed graphs, against SciPy and NumPy. The ranks are threads."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse import csgraph

import tiga as tg
from tests.distributed.job import Heat
from tests.distributed.support import Sum, in_runtimes, on_ranks, owned

pytestmark = pytest.mark.usefixtures("oracle")

NODES = 60


@pytest.fixture(params=["scattered", "a rank without rows"])
def matrix(request):
    random = np.random.default_rng(1)
    dst, src = random.integers(NODES, size=(2, 55))
    if request.param != "scattered":
        dst[:35], src[:35] = NODES - 1, random.permutation(NODES)[:35]
    return scipy.sparse.csr_array((random.random(55) + 0.1, (dst, src)), (NODES, NODES))


def on_three_ranks(matrix, job):
    def run(runtime, mesh):
        graph = tg.Graph.from_csr(matrix.indptr, matrix.indices, num_src=NODES)
        return job(graph.halo(mesh, partition=tg.ByDestination(balance="edges"))).to_numpy()

    return np.concatenate(on_ranks(3, run))


@pytest.mark.parametrize("matrix", ["scattered"], indirect=True)  # the jobs have the other kind
def test_pagerank(matrix):
    links = (matrix != 0).toarray()
    degrees = links.sum(0)
    moves = np.where(degrees, links / np.maximum(degrees, 1), 1 / NODES)
    expected = np.linalg.solve(np.eye(NODES) - 0.3 * moves, np.full(NODES, 0.7 / NODES))
    ranks = on_three_ranks(matrix, lambda graph: tg.algorithms.pagerank(graph, damping=0.3))
    np.testing.assert_allclose(ranks, expected, 1e-4)


def test_components(matrix):
    labels = csgraph.connected_components(matrix, connection="weak")[1]
    smallest = np.unique(labels, return_index=True)[1][labels]
    found = on_three_ranks(matrix, tg.algorithms.connected_components)
    np.testing.assert_array_equal(found, smallest)


@pytest.mark.parametrize("name", ["triangles", "core_number"])
def test_algorithms_that_every_rank_runs_whole(matrix, name):
    matrix = matrix + matrix @ matrix
    simple = nx.Graph(matrix)
    simple.remove_edges_from(list(nx.selfloop_edges(simple)))
    found = on_three_ranks(matrix, getattr(tg.algorithms, name))
    assert dict(enumerate(found)) == getattr(nx, name)(simple)


def test_bfs_and_shortest_paths(matrix):
    all_hops = csgraph.dijkstra(matrix.T, unweighted=True)
    source = int(np.isfinite(all_hops).sum(1).argmax())
    hops = on_three_ranks(matrix, lambda graph: tg.algorithms.bfs(graph, source))
    np.testing.assert_array_equal(np.where(hops < NODES, hops, np.inf), all_hops[source])

    def paths(graph):
        return tg.algorithms.shortest_paths(graph, source, weight=owned(graph, matrix.data, "edge"))

    expected = csgraph.dijkstra(matrix.T, indices=source)
    np.testing.assert_allclose(on_three_ranks(matrix, paths), expected)


def test_one_negative_weight_is_an_error_on_every_rank():
    def run(runtime, mesh):
        weight = np.array([-1.0 if runtime.transport.rank else 1.0])
        tg.algorithms.shortest_paths(tg.Graph.regular(2, 1).halo(mesh), 0, weight=weight)

    assert all("one is -1.0" in str(error) for error in in_runtimes(2, run))


@pytest.mark.parametrize(("method", "shape"), [("cg", (2, 1)), ("bicgstab", (2, 2))])
def test_solvers_and_both_kinds_of_their_gradients(method, shape):
    grid = tg.Graph.stencil(shape)
    links = Sum()(grid, {"x": np.eye(grid.num_dst)}, {}).to_numpy()
    matrix, rhs = np.diag(1 + links.sum(1)) - links, np.sin(np.arange(grid.num_dst) + 1.0)
    solution = np.linalg.solve(matrix, rhs)

    def run(runtime, mesh):
        placed = grid.halo(mesh)
        b = tg.from_numpy(owned(placed, rhs), requires_grad=True)
        options = {"method": method, "graph": placed, "field": "x", "rtol": 1e-11}
        solved = tg.solvers.solve(Heat(), b, **options)
        assert bool(np.asarray(solved.converged))
        results = solved.solution, tg.solvers.linear_solve(Heat(), b, **options)
        return np.stack([*results, *(tg.autograd.grad((x * x).sum(), b) for x in results)])

    slope = np.linalg.solve(matrix, 2 * solution)
    found = np.concatenate(on_ranks(3, run), 1)
    np.testing.assert_allclose(found, [solution, solution, slope, slope], atol=1e-6)


def test_a_staged_function_and_a_composed_program():
    grid = tg.Graph.stencil((3, 3))
    x, layer = np.arange(9.0), Sum()
    twice = layer(grid, {"x": layer(grid, {"x": x}, {})}, {}).to_numpy()

    def run(runtime, mesh):
        placed = grid.halo(mesh)

        @tg.jit
        def staged(x):
            for _ in range(2):
                x = layer(placed, {"x": x}, {})
            return x

        @tg.program
        def composed(x):
            return layer(placed, {"x": layer(placed, {"x": x}, {})}, {})

        mine = tg.from_numpy(owned(placed, x))
        return [function(mine) for function in (staged, composed)]

    found = np.concatenate([np.stack(each) for each in on_ranks(2, run)], 1)
    np.testing.assert_array_equal(found, [twice, twice])


def test_strong_components(matrix):
    labels = csgraph.connected_components(matrix + matrix[::-1], connection="strong")[1]
    found = on_three_ranks(matrix + matrix[::-1], tg.algorithms.strongly_connected_components)
    np.testing.assert_array_equal(found, np.unique(labels, return_index=True)[1][labels])
