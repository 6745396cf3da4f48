"""Weighted and personalised PageRank, against NetworkX."""

import itertools

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tiga as tg
from tests.distributed.support import on_ranks, owned
from tiga.algorithms import pagerank


def random_graph(nodes, edges):
    """With loops, duplicates, isolated nodes, and nodes whose edges all weigh nothing."""
    random = np.random.default_rng(nodes)
    src, dst = random.integers(nodes - 3, size=(2, edges))
    src, dst = np.r_[src, src[:9], 1], np.r_[dst, dst[:9], 1]
    order = np.argsort(dst, kind="stable")
    src, dst = src[order], dst[order]
    weights = random.exponential(size=len(src)) * (src % 7 != 0)
    preference = random.random(nodes) * (np.arange(nodes) % 3 == 0)
    peer = nx.MultiDiGraph()
    peer.add_nodes_from(range(nodes))
    peer.add_weighted_edges_from(zip(src.tolist(), dst.tolist(), weights, strict=True))
    return tg.Graph.from_coo(src, dst, num_src=nodes, num_dst=nodes), peer, weights, preference


def expected(peer, weight=None, preference=None, damping=0.85):
    chosen = None if preference is None else dict(enumerate(preference))
    return list(nx.pagerank(peer, damping, chosen, 500, 1e-14, weight=weight).values())


@pytest.mark.parametrize(
    ("weight", "personal"), [("weight", False), (None, True), ("weight", True)]
)
@pytest.mark.parametrize(("nodes", "budget"), [(40, "64MiB"), (30_000, "256KiB")])
def test_ranks_equal_networkx(nodes, budget, weight, personal, tmp_path):
    graph, peer, weights, preference = random_graph(nodes, nodes + 50)
    preference = preference if personal else None
    tg.save(graph, tmp_path / "g.gfg", fields={"edge": {"weight": weights}})
    with tg.execution(memory={"ram": budget}):
        stored = tg.load(tmp_path / "g.gfg")
        ranks = pagerank(stored, damping=0.3, weight=weight, personalization=preference)
        assert ranks.dtype == tg.float32
        assert abs(ranks.to_numpy() - expected(peer, weight, preference, 0.3)).sum() < 1e-6


@pytest.mark.parametrize("scale", [1e-250, 1e-40, 1e-13, 1e13, 1e40, 1e250])
def test_the_scale_of_weights_does_not_matter(scale):
    graph, peer, weights, preference = random_graph(40, 90)
    ranks = pagerank(graph, weight=weights * scale, personalization=preference * 1e308)
    assert_allclose(ranks, expected(peer, "weight", preference), atol=1e-6)


def test_personalization_by_id(tmp_path):
    ends = np.array(["ada", "bo", "cy", "cy"]), np.array(["bo", "cy", "ada", "di"])
    graph, chosen = tg.import_edges([ends], tmp_path / "g.gfg", relabel=True), {"cy": 3, "ada": 1}
    ranks = nx.pagerank(nx.DiGraph(zip(*ends, strict=True)), 0.85, chosen, tol=1e-9)
    assert_allclose(pagerank(graph, personalization=chosen), [*ranks.values()], atol=1e-6)


def test_on_three_ranks(monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    graph, peer, weights, _ = random_graph(40, 90)

    def run(runtime, mesh):
        placed = graph.halo(mesh)
        mine = owned(placed, weights, "edge")
        return pagerank(placed, damping=0.3, weight=mine, personalization={3: 1, 4: 1}).to_numpy()

    ranks = expected(peer, "weight", np.isin(range(40), [3, 4]), 0.3)
    assert_allclose(np.concatenate(on_ranks(3, run)), ranks, atol=1e-6)


def test_the_food_web(public_data, tmp_path):
    graph = tg.import_edges(public_data / "edgelists/foodweb-baydry.konect", tmp_path / "g.gfg")
    assert round(pagerank(graph, weight="weight").tolist()[graph.rows_of([57])[0]], 3) == 0.253


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": np.r_[np.ones(7), -2]}, ValueError, "negative or NaN weights, but one is -2"),
        ({"weight": np.r_[np.ones(7), np.nan]}, ValueError, "one is nan"),
        ({"weight": np.r_[np.ones(7), np.inf]}, ValueError, "finite weights"),
        ({"weight": np.full(8, 1e308)}, ValueError, "scale them"),
        ({"weight": np.full(8, 1e-320)}, ValueError, "scale them"),
        ({"weight": np.ones(7)}, ValueError, r"needs \(8,\): one for each edge"),
        ({"weight": np.ones(8, complex)}, ValueError, "real numbers"),
        ({"iterations": 2.5}, ValueError, "iterations must be an integer"),
        ({"personalization": {0, 1}}, TypeError, "dict.fromkeys"),
        ({"weight": "cost"}, ValueError, "no edge field 'cost'"),
        ({"personalization": [0.0] * 4}, ValueError, "zero for every node"),
        ({"personalization": {}}, ValueError, "zero for every node"),
        ({"personalization": [1, 1, 1, -1.0]}, ValueError, "one is -1"),
        ({"personalization": np.ones(5)}, ValueError, r"needs \(4,\): one for each node"),
        ({"personalization": {9: 1}}, KeyError, "no node 9"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        pagerank(tg.Graph.regular(4, 2), **options)


@pytest.mark.parametrize("direction", ["in", "out", "both"])
def test_weights_may_change_once_the_degrees_are_returned(direction):
    cycle, weights = tg.Graph.from_coo(np.array([1, 0]), np.array([0, 1])), np.full(2, 3.0)
    degrees = tg.algorithms.degree(cycle, direction=direction, weight=weights)
    weights[:] = 0
    assert degrees.tolist() == [6 if direction == "both" else 3] * 2


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64, bool])
def test_weights_out_of_a_node_add_up_in_the_order_of_the_edges(index, dtype):
    random = np.random.default_rng(0)
    columns, weights = random.integers(50, size=9000, dtype=index), random.normal(0, 9, 18000)
    weights = weights.astype(dtype)[::2]
    graph = tg.Graph.from_csr(np.arange(0, 9001, 3, dtype=index), columns, num_src=60)
    with tg.execution(memory={"ram": "512KiB"}):
        found = graph.out_degree(weights).to_numpy()
    np.testing.assert_array_equal(found, np.bincount(columns, weights, 60), strict=True)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"iterations": 0}, 0),
        ({"iterations": 4, "damping": 0}, 4),
        ({"tolerance": 5}, 1),
        ({"damping": 0}, 1),
    ],
)
def test_progress_is_called_once_for_each_step(options, steps):
    graph, calls = random_graph(40, 90)[0], []
    ranks = pagerank(graph, progress=lambda: calls.append(None), **options)
    assert len(calls) == steps
    assert_allclose(ranks.to_numpy().sum(), 1, rtol=1e-6)
    assert len(calls) == steps


def test_an_error_in_progress_ends_the_steps_and_frees_their_memory():
    graph = random_graph(40, 90)[0]
    with tg.execution(memory={"ram": "1MiB"}) as run:
        with pytest.raises(ZeroDivisionError):
            pagerank(graph, progress=lambda: 1 / 0)
        assert run.memory_report()["live_bytes"]["ram"] == 0


def test_random_draws_elsewhere_in_the_process_do_not_disturb_it(monkeypatch):
    graph, peer, _, _ = random_graph(40, 90)
    monkeypatch.setattr("random.getstate", itertools.count().__next__)
    assert_allclose(pagerank(graph), expected(peer), atol=1e-6)


def test_neighbours_of_positions_that_take_a_gradient():
    torch = pytest.importorskip("torch")
    positions = torch.rand(30, 2, generator=torch.Generator().manual_seed(0), requires_grad=True)
    near = (torch.cdist(positions, positions) <= 0.3).fill_diagonal_(False).numpy()
    ranks = pagerank(tg.Graph.radius(positions, 0.3))
    assert_allclose(ranks, expected(nx.from_numpy_array(near)), atol=1e-6)
