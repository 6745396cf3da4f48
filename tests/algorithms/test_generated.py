from functools import partial

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph

import tiga as tg
from tiga.algorithms import bfs, connected_components, pagerank, shortest_paths

UNREACHABLE = 2**63 - 1


def random_edges(nodes, count):
    return np.random.default_rng(count).integers(nodes, size=(2, count))


GRAPHS = {
    "no edges": (random_edges(1, 0), 6),
    "one loop": (np.zeros((2, 1), np.int64), 1),
    "isolated nodes": (random_edges(40, 70), 60),
    "loops and duplicates": (np.tile(random_edges(9, 25), 2), 9),
    "one huge row": (np.c_[random_edges(900, 1500), [np.arange(40_000) % 900, [5] * 40_000]], 900),
}


def expected_ranks(src, dst, nodes, iterations):
    matrix = sparse.csr_array((np.ones(len(src)), (dst, src)), (nodes, nodes))
    degree, rank = np.bincount(src, minlength=nodes), np.full(nodes, 1 / nodes)
    for _ in range(iterations):
        spread = matrix @ (rank / np.maximum(degree, 1)) + rank[degree == 0].sum() / nodes
        rank = 0.15 / nodes + 0.85 * spread
    return rank


def lightest(src, dst, weights, nodes):
    """SciPy adds duplicates, where a path takes the lightest."""
    order = np.argsort(weights)
    kept = order[np.unique((src * nodes + dst)[order], return_index=True)[1]]
    return sparse.csr_array((weights[kept], (src[kept], dst[kept])), (nodes, nodes))


def stored(src, dst, nodes, folder):
    """A paged graph with weights, and SciPy's matrix of it."""
    weights = np.random.default_rng(1).uniform(0.1, 1, len(src))
    graph = tg.Graph.from_coo(src.copy(), dst.copy(), num_src=nodes, num_dst=nodes)
    fields = {"edge": {"weight": weights[graph.edge_order.to_numpy()]}}
    tg.save(graph, folder / "graph.gfg", fields=fields)
    return tg.load(folder / "graph.gfg"), lightest(src, dst, weights, nodes)


def check(algorithm, graph, matrix, src, dst):
    if algorithm is pagerank:
        ranks = pagerank(graph, iterations=4, dtype=tg.float64).to_numpy()
        np.testing.assert_allclose(ranks, expected_ranks(src, dst, graph.num_dst, 4), rtol=1e-12)
    elif algorithm is connected_components:
        labels = csgraph.connected_components(matrix, directed=False)[1]
        smallest = np.unique(labels, return_index=True)[1]
        np.testing.assert_array_equal(connected_components(graph).to_numpy(), smallest[labels])
    elif algorithm is bfs:
        hops = csgraph.dijkstra(matrix, indices=0, unweighted=True)
        expected = [int(each) if each < np.inf else UNREACHABLE for each in hops]
        assert bfs(graph, 0).tolist() == expected
    else:
        distances = shortest_paths(graph, 0).to_numpy()
        np.testing.assert_allclose(distances, csgraph.dijkstra(matrix, indices=0), rtol=1e-12)


each_algorithm = pytest.mark.parametrize(
    "algorithm", [pagerank, connected_components, bfs, shortest_paths]
)


@each_algorithm
@pytest.mark.parametrize("name", GRAPHS)
def test_results_equal_scipy(name, algorithm, tmp_path):
    (src, dst), nodes = GRAPHS[name]
    graph, matrix = stored(src, dst, nodes, tmp_path)
    with tg.execution(memory={"ram": "512KiB"}):
        check(algorithm, graph, matrix, src, dst)


@each_algorithm
@pytest.mark.parametrize("eviction", ["error", "lru"])
def test_one_node_vector_may_exceed_the_budget(algorithm, eviction, tmp_path):
    nodes, budget = 150_000, 1 << 20
    src, dst = random_edges(nodes, 300_000)
    src[:2000] = 0  # a hub, so that paths are short, though their nodes lie all over
    src[2000:] = dst[src[2000:] % 2000]
    graph, matrix = stored(src, dst, nodes, tmp_path)
    with tg.execution(memory={"ram": budget}, eviction=eviction, spill_dir=tmp_path) as run:
        check(algorithm, graph, matrix, src, dst)
    assert run.memory_report()["peak_bytes"]["ram"] <= budget < 8 * nodes


def test_a_graph_without_nodes():
    graph = tg.Graph.from_coo(*random_edges(1, 0))
    assert pagerank(graph).tolist() == connected_components(graph).tolist() == []
    with pytest.raises(IndexError, match="source 0 is outside the graph's 0 rows"):
        bfs(graph, 0)


def test_components_of_a_shuffled_path_take_at_most_three_passes(tmp_path):
    path = np.random.default_rng(0).permutation(1_000_000)
    tg.save(tg.Graph.from_coo(path[:-1], path[1:], num_src=10**6, num_dst=10**6), tmp_path / "g")
    graph = tg.load(tmp_path / "g")
    one_pass = graph.relation.offsets.nbytes + graph.relation.columns.nbytes
    with tg.execution(memory={"ram": "64MiB"}) as run:
        assert not connected_components(graph).to_numpy().any()
    assert one_pass <= run.memory_report()["bytes_read"] <= 3 * one_pass


def test_components_of_a_shuffled_path_whose_labels_do_not_fit(tmp_path):
    path = np.random.default_rng(0).permutation(200_000)
    graph, _ = stored(path[:-1], path[1:], len(path), tmp_path)
    with tg.execution(memory={"ram": "1MiB"}):
        assert not connected_components(graph).to_numpy().any()


def test_pagerank_converges_or_warns():
    (src, dst), nodes = GRAPHS["isolated nodes"]
    graph = tg.Graph.from_coo(src, dst, num_src=nodes, num_dst=nodes)
    assert abs(pagerank(graph).to_numpy() - expected_ranks(src, dst, nodes, 200)).sum() < 1e-5
    with pytest.warns(RuntimeWarning, match="did not converge in 2 iterations") as caught:
        pagerank(graph, max_iterations=2)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("nodes", "options"),
    [(129, {}), (50, {"damping": 0.94}), (3001, {"damping": 0.5, "tolerance": 1e-10})],
)
def test_pagerank_converges_around_a_hub_as_in_double_precision(nodes, options):
    leaves, damping = np.arange(1, nodes), options.get("damping", 0.85)
    star = tg.Graph.from_coo(np.r_[leaves, 0 * leaves], np.r_[0 * leaves, leaves])
    hub, passes = (1 + damping * (nodes - 1)) / (nodes * (1 + damping)), {}
    for dtype in (tg.float32, tg.float64):
        calls = passes[dtype] = []
        ranks = pagerank(star, dtype=dtype, progress=partial(calls.append, 1), **options)
        assert ranks.dtype == dtype
        np.testing.assert_allclose(ranks, [hub] + [(1 - hub) / (nodes - 1)] * (nodes - 1), 3e-6)
    assert len(passes[tg.float32]) <= len(passes[tg.float64]) + 1


def test_distances_neither_round_nor_overflow_with_their_weights():
    path = tg.Graph.from_coo(np.array([0, 1]), np.array([1, 2]), num_src=4, num_dst=4)
    for weights in (np.float32([2**24, 1]), np.float32([2**127] * 2), np.array([1e308, 1e300])):
        first, second = weights.tolist()
        assert shortest_paths(path, 0, weight=weights).tolist() == [
            0,
            first,
            first + second,
            np.inf,
        ]
    with pytest.raises(OverflowError, match="too long for float64"):
        shortest_paths(path, 0, weight=np.array([1e308, 1e308]))


def test_many_passes_hold_no_more_memory_than_a_few(monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")  # so that each level is a pass

    def peak(nodes_on_path):
        steps = np.arange(nodes_on_path)
        graph = tg.Graph.from_coo(steps, steps + 1, num_src=20_000, num_dst=20_000)
        with tg.execution() as run:
            assert bfs(graph, 0).tolist()[nodes_on_path] == nodes_on_path
            shortest_paths(graph, 0, weight=np.ones(nodes_on_path)).realize()
        assert run.memory_report()["live_bytes"]["ram"] == 0
        return run.memory_report()["peak_bytes"]["ram"]

    assert peak(60) < 1.5 * peak(4)


@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.float32])
def test_weights_may_be_an_array(dtype):
    graph = tg.Graph.from_coo(np.array([0, 0, 1]), np.array([1, 2, 2]), num_src=4, num_dst=4)
    distances = shortest_paths(graph, 0, weight=np.array([0, 5, 2], dtype))
    assert distances.tolist() == [0, 0, 2, np.inf]


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (lambda g: shortest_paths(g, 0, weight=-np.ones(8)), ValueError, "one is -1"),
        (lambda g: shortest_paths(g, 0, weight=np.full(8, np.nan)), ValueError, "one is nan"),
        (lambda g: shortest_paths(g, 0, weight=np.ones(7)), ValueError, r"needs \(8,\)"),
        (lambda g: shortest_paths(g, 0), ValueError, "no edge field 'weight'"),
        (lambda g: bfs(g, 4), IndexError, "source 4 is outside"),
        (lambda g: bfs(g, "a"), TypeError, "rows_of"),
        (lambda g: pagerank(g, damping=2), ValueError, "damping"),
        (lambda g: pagerank(g, dtype=tg.int32), TypeError, "tg.float32 or tg.float64"),
        (lambda g: pagerank(tg.Graph.dense(2, 3)), ValueError, "2 sources and 3 destinations"),
        (lambda g: connected_components("g.gfg"), TypeError, "tg.Graph, not str"),
    ],
)
def test_bad_arguments(run, error, message):
    with pytest.raises(error, match=message):
        run(tg.Graph.regular(4, 2))
