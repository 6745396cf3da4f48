"""BFS, shortest paths and strong components, against NetworkX and SciPy."""

from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.sparse import csgraph

import tiga as tg
from tests.messages.traversing.support import (
    ROOMY,
    TINY,
    page_small_graphs,
    random_edges,
    stored,
    within,
)
from tiga.algorithms import bfs, shortest_paths, strongly_connected_components
from tiga.paging.traversal.frontier_pass import FrontierPass

UNREACHABLE = 2**63 - 1


def smallest_rows(components, nodes):
    labels = np.empty(nodes, np.int64)
    for component in components:
        labels[list(component)] = min(component)
    return labels


def scipy_matrix(src, dst, nodes, weights=None):
    """Duplicates stay apart, so that a path takes the lightest."""
    order = np.argsort(src, kind="stable")
    offsets = np.r_[0, np.bincount(src, minlength=nodes).cumsum()]
    values = np.ones(len(src)) if weights is None else weights[order]
    return sparse.csr_array((values, dst[order], offsets), (nodes, nodes))


def assert_equals_scipy(graph, src, dst, weights):
    nodes = graph.num_dst
    matrix = scipy_matrix(src, dst, nodes, weights)
    assert_array_equal(shortest_paths(graph, 0), csgraph.dijkstra(matrix, indices=0))
    hops = bfs(graph, 0).to_numpy()
    expected = csgraph.dijkstra(matrix := scipy_matrix(src, dst, nodes), indices=0)
    assert_array_equal(np.where(hops == UNREACHABLE, np.inf, hops), expected)
    matrix.sum_duplicates()
    labels = csgraph.connected_components(matrix, connection="strong")[1]
    smallest = np.unique(labels, return_index=True)[1]
    assert_array_equal(strongly_connected_components(graph), smallest[labels])


@pytest.mark.parametrize("budget", [TINY, ROOMY])
@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_against_networkx(seed, budget, tmp_path):
    nodes = [1, 7, 64, 65, 200, 200, 500, 1000][seed]
    src, dst = random_edges(nodes, nodes * (2 + seed % 3) // (1 + seed % 2), seed)
    weights = np.random.default_rng(seed).integers(5, size=len(src)) / 3
    graph = stored(tmp_path, src, dst, nodes, both_directions=seed % 2, weight=weights)
    peer = nx.MultiDiGraph()
    peer.add_nodes_from(range(nodes))
    peer.add_weighted_edges_from(zip(src.tolist(), dst.tolist(), weights.tolist(), strict=True))
    source = int(np.bincount(src).argmax())
    hops = nx.single_source_shortest_path_length(peer, source)
    lengths = nx.single_source_dijkstra_path_length(peer, source)
    with within(budget):
        found = bfs(graph, source), shortest_paths(graph, source)
        assert found[0].tolist() == [hops.get(row, UNREACHABLE) for row in range(nodes)]
        assert found[1].tolist() == [lengths.get(row, np.inf) for row in range(nodes)]
        labels = strongly_connected_components(graph)
        assert_array_equal(labels, smallest_rows(nx.strongly_connected_components(peer), nodes))
    assert [x.dtype for x in (*found, labels)] == [tg.int64, tg.float64, tg.int64]


@pytest.mark.parametrize(
    ("budget", "threads", "both_directions"),
    [("2MiB", 3, False), ("2MiB", 3, True), (ROOMY, 1, False), (ROOMY, 5, True)],
)
def test_large_rounds_on_any_threads_and_budget(
    both_directions, budget, threads, tmp_path, monkeypatch
):
    page_small_graphs(monkeypatch, threads)
    src, dst = random_edges(nodes := 20_000, 200_000, 0)
    weights = np.random.default_rng(0).random(len(src))
    graph = stored(tmp_path, src, dst, nodes, both_directions, weight=weights)
    with within(budget) as run:
        for _ in range(2):  # the second may have out-edges that the first had not
            assert_equals_scipy(graph, src, dst, weights)
    assert budget == ROOMY or run.memory_report()["peak_bytes"]["ram"] <= 2 << 20


def grid_edges(side):
    rows = np.arange(side * side).reshape(side, side)
    a, b = (
        np.r_[rows[:-1].ravel(), rows[:, :-1].ravel()],
        np.r_[rows[1:].ravel(), rows[:, 1:].ravel()],
    )
    return np.r_[a, b], np.r_[b, a]


WEIGHTS = {
    "zero": lambda x: 0 * x,
    "subnormal": lambda x: x * 1e-310,
    "huge": lambda x: x * 1e300,
    "of every scale": lambda x: 10 ** (600 * x - 300),
    "some infinite": lambda x: np.where(x < 0.2, np.inf, x),
    "a few outliers": lambda x: np.where(x < 0.01, 1e30, x),
}


def work_of(search, monkeypatch):
    """The edges and rows that a best-first search went through."""
    passes, run = [], FrontierPass.run
    monkeypatch.setattr(FrontierPass, "run", lambda *x: passes.append(x[0]) or run(*x))
    search()
    state = passes[0]._search
    return 16 * (state.nodes + state.edges) - state.patience


@pytest.mark.parametrize("kind", WEIGHTS)
def test_no_weights_make_much_work(kind, tmp_path, monkeypatch):
    src, dst = grid_edges(100)
    weights = WEIGHTS[kind](np.random.default_rng(0).random(len(src)))
    graph = stored(tmp_path, src, dst, 10_000, both_directions=True, weight=weights)
    assert_equals_scipy(graph, src, dst, weights)
    assert work_of(lambda: shortest_paths(graph, 0), monkeypatch) < 18 * (len(src) + 10_000)


def test_a_graph_that_defeats_buckets_is_not_quadratic(tmp_path, monkeypatch):
    """Each step along a path shortens the way to all hubs, and each hub has many out-edges."""
    path, hubs, leaves = np.arange(3000), 3000 + np.arange(130), 3130 + np.arange(3000)
    src = np.r_[path[:-1], path.repeat(len(hubs)), hubs.repeat(len(leaves))]
    dst = np.r_[path[1:], np.tile(hubs, len(path)), np.tile(leaves, len(hubs))]
    to_hubs = (7000.0 - 2 * path).repeat(len(hubs))
    weights = np.r_[np.ones(len(path) - 1), to_hubs, np.full(len(hubs) * len(leaves), 1e6)]
    graph = stored(tmp_path, src, dst, 6130, both_directions=True, weight=weights)
    assert_equals_scipy(graph, src, dst, weights)
    assert 16 < work_of(lambda: shortest_paths(graph, 0), monkeypatch) / (len(src) + 6130) < 19


def test_a_long_path_returns_to_python_a_few_times(tmp_path):
    path = np.random.default_rng(0).permutation(nodes := 100_000)
    graph, calls = stored(tmp_path, path[:-1], path[1:], nodes, weight=np.ones(nodes - 1)), []
    for search in (bfs, shortest_paths):
        found = search(graph, path[0], progress=lambda: calls.append(1)).to_numpy()
        assert_array_equal(found[path], np.arange(nodes))
    assert 2 <= len(calls) < 1000


@pytest.mark.parametrize("cycle", [1, 2, 1000, 300_000])
def test_strong_components_of_a_long_chain_of_cycles(cycle, tmp_path):
    path = np.random.default_rng(0).permutation(300_000)
    src, dst = np.r_[path[:-1], path[cycle - 1 :: cycle]], np.r_[path[1:], path[::cycle]]
    labels = strongly_connected_components(tg.Graph.from_coo(src, dst)).to_numpy()
    assert_array_equal(labels[path], path.reshape(-1, cycle).min(1).repeat(cycle))


def test_strong_components_name_the_budget_that_they_need(tmp_path):
    graph = stored(tmp_path, *random_edges(50_000, 100_000, 0), 50_000)
    expected = strongly_connected_components(graph).to_numpy()
    with within("256KiB"), pytest.raises(MemoryError, match="at least") as error:
        strongly_connected_components(graph)
    with within(str(error.value).split()[-1]):
        assert_array_equal(strongly_connected_components(graph), expected)


def test_strong_components_of_no_nodes():
    graph = tg.Graph.from_coo(*np.zeros((2, 0), np.int64))
    assert strongly_connected_components(graph).tolist() == []


@pytest.mark.parametrize(
    ("name", "largest"), [("wiki-Vote.txt", 1300), ("foodweb-baydry.konect", 103)]
)
def test_the_published_strong_components(name, largest, public_data, tmp_path):
    graph = tg.import_edges(public_data / "edgelists" / name, tmp_path / "g.gfg")
    assert np.bincount(strongly_connected_components(graph).to_numpy()).max() == largest


POINTS = np.random.default_rng(0).random((300, 2))
KINDS = {
    "dense": lambda: tg.Graph.dense(70),
    "triangular": lambda: tg.Graph.triangular(70, index_dtype=tg.int32),
    "regular": lambda: tg.Graph.regular(90, 2),
    "stencil": lambda: tg.Graph.stencil((40, 3), [(-1, 0), (0, 1)], periodic=True),
    "radius": lambda: tg.Graph.radius(POINTS, 0.08),
    "knn": lambda: tg.Graph.knn(POINTS, 4),
    "undirected": lambda: tg.Graph.regular(90, 1).transpose().to_undirected(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_graph(kind):
    graph = KINDS[kind]()
    offsets, src = (np.asarray(x) for x in graph.resolve_csr())
    dst = np.arange(graph.num_dst).repeat(np.diff(offsets))
    weights = np.random.default_rng(0).random(len(src))
    expected = csgraph.dijkstra(scipy_matrix(src, dst, graph.num_dst, weights), indices=0)
    for _ in range(12):  # until it has its out-edges
        assert_array_equal(shortest_paths(graph, 0, weight=weights), expected)
    assert_array_equal(bfs(graph, 0).to_numpy() < UNREACHABLE, expected < np.inf)
    peer = nx.DiGraph(zip(src.tolist(), dst.tolist(), strict=True))
    peer.add_nodes_from(range(graph.num_dst))
    expected = smallest_rows(nx.strongly_connected_components(peer), graph.num_dst)
    assert_array_equal(strongly_connected_components(graph), expected)


@pytest.mark.parametrize("run", [lambda g: bfs(g, 0), strongly_connected_components])
@pytest.mark.parametrize(
    ("offsets", "columns"),
    [([0, 1, 2, 3], [1, 0, 7]), ([0, 1, 2, 3], [1, -1, 0]), ([0, 9, 2, 3], [1, 0, 0])],
)
def test_invalid_csr(offsets, columns, run):
    graph = tg.Graph.from_csr(np.array(offsets), np.array(columns), num_src=3)
    with pytest.raises(ValueError, match="not valid CSR"):
        run(graph)


def test_the_source_may_be_what_rows_of_or_argmax_gives(tmp_path):
    chunk = np.array(["ada", "bo"]), np.array(["bo", "cy"]), {"weight": np.ones(2)}
    graph = tg.import_edges([chunk], tmp_path / "g.gfg", relabel=True)
    busiest = tg.algorithms.degree(graph).argmax()
    for source in (graph.rows_of("bo"), graph.rows_of(["bo"]), busiest):
        assert bfs(graph, source).tolist()[1:] == [0, 1]
        assert shortest_paths(graph, source).tolist() == [np.inf, 0, 1]
    for source in (np.array([0, 1]), np.array(1.0), np.array(True)):
        with pytest.raises(TypeError, match="source is a row number"):
            bfs(graph, source)


def test_another_library_s_graph_is_named():
    with pytest.raises(TypeError, match=r"takes a tg\.Graph, not networkx\.Graph"):
        bfs(nx.path_graph(3), 0)


def test_a_graph_does_not_keep_every_file_of_weights_open(tmp_path):
    def open_files_after(numbers):
        for number in numbers:
            np.save(path := tmp_path / f"{number}.npy", np.full(99, number, np.float64))
            assert shortest_paths(graph, 0, weight=tg.open_array(path)).max().item() == 99 * number
        return len(list(Path("/dev/fd").iterdir()))

    graph = tg.Graph.from_coo(np.arange(99), np.arange(1, 100), num_src=100)
    before = open_files_after(range(5))
    assert open_files_after(range(5, 15)) <= before
