"""Triangles, clustering coefficients and cores."""

import re

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tiga as tg
from tiga.algorithms import clustering, core_number, triangles

each_algorithm = pytest.mark.parametrize("algorithm", [triangles, clustering, core_number])


def skewed(nodes, count, seed):
    """With loops, duplicates, mutual edges, hubs and isolated nodes."""
    rng = np.random.default_rng(seed)
    ends = (rng.random((2, count)) ** 2.5 * (nodes - 5)).astype(np.int64)
    return *rng.permutation(nodes)[ends], nodes


def chain(nodes, reach=1):
    """Each node is joined to the next `reach`, in a random numbering."""
    order = np.random.default_rng(0).permutation(nodes)
    steps = range(1, reach + 1)
    return *np.concatenate([[order[:-step], order[step:]] for step in steps], axis=1), nodes


GRAPHS = {
    "no edges": (*np.zeros((2, 0), np.int64), 4),
    "one loop": (*np.zeros((2, 1), np.int64), 1),
    "small": skewed(30, 150, 0),
    "sparse": skewed(3000, 9000, 1),
    "dense": skewed(600, 40_000, 2),
    "band": chain(2000, 3),
    "wheel": (np.r_[1:9000, 2:9000], np.r_[[0] * 8999, 1:8999], 9000),
}


def expected(algorithm, src, dst, nodes):
    directed = nx.DiGraph((a, b) for a, b in zip(src.tolist(), dst.tolist(), strict=True) if a != b)
    directed.add_nodes_from(range(nodes))
    simple = nx.Graph(directed)
    if algorithm is not clustering:
        values = getattr(nx, algorithm.__name__)(simple)
        return [values[node] for node in range(nodes)]
    targets = {node: set(directed[node]) for node in directed}
    neighbours = (set(simple[node]) for node in range(nodes))
    return [
        sum(len(targets[other] & near) for other in near) / max(len(near) * (len(near) - 1), 1)
        for near in neighbours
    ]


def least_budget(algorithm, graph):
    refusal = pytest.raises(MemoryError, match=f"^{algorithm.__name__} needs")
    with refusal as error, tg.execution(memory={"ram": 1024}):
        algorithm(graph)
    return re.search(r"Give a budget of at least (\w+)$", str(error.value))[1]


def in_memory(src, dst, nodes):
    return tg.Graph.from_coo(src.copy(), dst.copy(), num_src=nodes, num_dst=nodes)


@each_algorithm
@pytest.mark.parametrize("name", GRAPHS)
def test_against_networkx_under_any_budget_and_on_any_threads(
    algorithm, name, tmp_path, monkeypatch
):
    right = expected(algorithm, *GRAPHS[name])
    tg.save(in_memory(*GRAPHS[name]), path := tmp_path / "g.gfg")
    for make in (lambda: tg.load(path), lambda: in_memory(*GRAPHS[name])):
        for threads, budget in [(2, least_budget(algorithm, make())), (1, "1GiB"), (4, "1GiB")]:
            monkeypatch.setenv("TIGA_NUM_THREADS", str(threads))
            graph = make()
            with tg.execution(memory={"ram": budget}):
                result = algorithm(graph)
                assert result.dtype == (tg.float64 if algorithm is clustering else tg.int64)
                assert_array_equal(result.realize().to_numpy(), right)


@each_algorithm
@pytest.mark.parametrize("simplified", [False, True])
def test_a_symmetric_store(algorithm, simplified, tmp_path):
    src, dst, nodes = GRAPHS["dense"]
    right = expected(algorithm, np.r_[src, dst], np.r_[dst, src], nodes)
    graph = in_memory(src, dst, nodes).to_undirected()
    tg.save(graph.simplify() if simplified else graph, path := tmp_path / "g.gfg")
    for budget in (least_budget(algorithm, tg.load(path)), "1GiB"):
        with tg.execution(memory={"ram": budget}):
            assert_array_equal(algorithm(tg.load(path)).to_numpy(), right)


def test_clustering_of_an_undirected_graph_is_networkx_s():
    karate = nx.karate_club_graph()
    graph = in_memory(*np.array(karate.edges).T, len(karate)).to_undirected()
    assert_allclose(clustering(graph).to_numpy(), list(nx.clustering(karate).values()), 1e-15)


def assert_published(graph, path):
    ids, values = np.loadtxt(path).T
    assert len(ids) == graph.num_dst
    assert_allclose(clustering(graph).to_numpy()[graph.rows_of(ids.astype(int))], values, 0, 1e-6)


def test_graphalytics(public_data, tmp_path):
    folder = public_data / "graphalytics"
    stem = folder / "example-directed"
    graph = tg.import_edges(f"{stem}.e", tmp_path / "directed.gfg", nodes=f"{stem}.v")
    assert_published(graph, f"{stem}-LCC")
    lists = map(str.split, (folder / "lcc" / "undir-input").read_text().splitlines())
    pairs = np.array([(node, other) for node, *others in lists for other in others], np.int64)
    graph = tg.import_edges([tuple(pairs.T)], tmp_path / "undirected.gfg", relabel=True)
    assert_published(graph, folder / "lcc" / "undir-output")


def test_the_published_triangles_of_wiki_vote(public_data, tmp_path):
    graph = tg.import_edges(public_data / "edgelists" / "wiki-Vote.txt", tmp_path / "g.gfg")
    assert triangles(graph).sum().item() == 3 * 608_389


@each_algorithm
@pytest.mark.parametrize(
    "make",
    [
        lambda: tg.Graph.dense(40),
        lambda: tg.Graph.triangular(40),
        lambda: tg.Graph.stencil((7, 9), periodic=True),
        lambda: tg.Graph.radius(np.random.default_rng(0).random((90, 2)), 0.2),
        lambda: tg.Graph.knn(np.random.default_rng(0).random((90, 2)), 5),
        lambda: tg.Graph.from_csr(np.int32([0, 2, 3, 3]), np.int32([1, 2, 2])),
        lambda: tg.Graph.from_csr(np.zeros(1, np.int64), np.zeros(0, np.int64)),
    ],
    ids=["dense", "triangular", "stencil", "radius", "knn", "int32", "no nodes"],
)
def test_other_kinds_of_graph(algorithm, make):
    graph = make()
    offsets, src = (each.to_numpy() for each in graph.resolve_csr())
    dst = np.arange(graph.num_dst).repeat(np.diff(offsets))
    assert_array_equal(algorithm(graph).to_numpy(), expected(algorithm, src, dst, graph.num_dst))


@each_algorithm
def test_what_is_refused(algorithm):
    with pytest.raises(ValueError, match="3 sources and 4 destinations"):
        algorithm(tg.Graph.dense(3, 4))
    with pytest.raises(TypeError, match=r"takes a tg\.Graph, not str"):
        algorithm("g.gfg")
    with pytest.raises(ValueError, match="at most 2147483647 nodes"):
        algorithm(tg.Graph.dense(2**31))
    with pytest.raises(ValueError, match="not valid CSR"):
        algorithm(tg.Graph.from_csr(np.array([0, 1, 2]), np.array([1, 2]), num_src=2))


@each_algorithm
def test_an_edit_of_the_callers_edges_is_seen(algorithm):
    columns = np.array([1, 2, 0])
    graph = tg.Graph.from_csr(np.arange(4), columns)
    before = algorithm(graph).tolist()
    columns[2] = 1
    assert algorithm(graph).tolist() == expected(algorithm, columns, np.arange(3), 3) != before


@each_algorithm
def test_a_later_run_sorts_nothing_and_an_interrupted_one_leaves_nothing(algorithm, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    tg.save(in_memory(*GRAPHS["dense"]), tmp_path / "g.gfg")
    graph = tg.load(tmp_path / "g.gfg")
    with tg.execution(memory={"ram": "300KiB"}) as scope:
        with pytest.raises(KeyboardInterrupt):
            algorithm(graph, progress=interrupt)
        assert scope.memory.available() == 300 << 10
        written = scope.traffic.bytes_written
        assert_array_equal(algorithm(graph).to_numpy(), expected(algorithm, *GRAPHS["dense"]))
        assert scope.traffic.bytes_written == written > 0


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("budget", ["2MiB", "1GiB"])
def test_cores_of_a_graph_whose_queues_are_long(threads, budget, monkeypatch):
    """A node is in the k-core if it survives the repeated removal of all with fewer than k."""
    monkeypatch.setenv("TIGA_NUM_THREADS", str(threads))
    src, dst = np.random.default_rng(0).integers(nodes := 60_000, size=(2, 200_000))
    links = sparse.coo_array((src != dst, (src, dst)), (nodes, nodes)).tocsr()
    links, right, is_in = (links + links.T).astype(int), np.zeros(nodes), np.ones(nodes, bool)
    while is_in.any():
        while (weak := is_in & (links @ is_in <= right.max())).any():
            is_in &= ~weak
        right += is_in
    with tg.execution(memory={"ram": budget}):
        assert_array_equal(core_number(in_memory(src, dst, nodes)).to_numpy(), right)


@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        (core_number, chain),
        (triangles, lambda nodes: (np.arange(nodes), np.zeros(nodes, int), nodes)),
    ],
    ids=["cores of a path", "triangles of a star"],
)
def test_the_hard_cases_read_in_proportion_to_their_size(algorithm, make, tmp_path):
    def cost(nodes):
        tg.save(in_memory(*make(nodes)), path := tmp_path / f"{nodes}.gfg")
        graph, steps = tg.load(path), []
        with tg.execution(memory={"ram": least_budget(algorithm, graph)}) as scope:
            result = algorithm(graph, progress=lambda: steps.append(1)).to_numpy()
        assert (result == (algorithm is core_number)).all()
        assert len(steps) < 500
        return scope.traffic.bytes_read

    assert cost(100_000) < 8 * cost(25_000)
