"""Reshaping, against pandas, NetworkX and SciPy, in memory and under a tiny budget."""

import pickle
from collections import Counter

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

import tiga as tg
from tests.graphs.tables import KINDS, assert_edges, frame_of, random_edges, write
from tests.tensors.support import Place
from tiga.graphs.reshaping import pairs

NODES = 60
EDGES = random_edges(NODES)
IDS = [f"né{row:03}" + "x" * (row % 7) for row in range(NODES)]
X = np.arange(NODES * 2.0).reshape(NODES, 2)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write(tmp_path_factory.mktemp("reshaping") / "g.gfg", EDGES, IDS, {"x": X})


@pytest.fixture(params=["1GiB", "192KiB"])
def graph(request, stored, tmp_path):
    with tg.execution(memory={"ram": request.param}, spill_dir=tmp_path):
        yield stored


def from_pairs(src, dst, **fields):
    count = max(*src, *dst) + 1
    graph = tg.Graph.from_coo(np.array(src), np.array(dst), num_src=count, num_dst=count)
    order = graph.edge_order.to_numpy()
    return graph.with_fields(edge={name: np.asarray(x)[order] for name, x in fields.items()})


def test_an_edge_mask(graph):
    heavy = graph.subgraph(edges=graph.fields("edge")["weight"] > 0.7)
    assert_edges(heavy, EDGES[EDGES.weight > 0.7])
    assert heavy.ids_of(range(NODES)).tolist() == IDS
    assert heavy.categories("kind").tolist() == KINDS
    assert_array_equal(heavy.fields("node")["x"], X)


@pytest.mark.parametrize("with_edges", [False, True])
def test_a_node_mask(graph, with_edges, tmp_path):
    nodes, edges = np.arange(NODES) % 3 > 0, (EDGES["count"] > 0) | (not with_edges)
    part = graph.subgraph(nodes, torch.tensor(edges.to_numpy()) if with_edges else None)
    expected, rows = EDGES[nodes[EDGES.source] & nodes[EDGES.target] & edges], nodes.cumsum() - 1
    expected = expected.assign(source=rows[expected.source], target=rows[expected.target])
    tg.save(part, tmp_path / "part.gfg")
    for each in (part, tg.load(tmp_path / "part.gfg"), pickle.loads(pickle.dumps(part))):
        assert_edges(each, expected)
        assert_array_equal(each.ids_of(range(40)), np.array(IDS, object)[nodes])
        assert_array_equal(each.rows_of(np.array(IDS, object)[nodes]), range(40))
        assert_array_equal(each.fields("node")["x"], X[nodes])
        assert each.categories("kind").tolist() == KINDS
        with pytest.raises(KeyError, match="has no node"):
            each.rows_of([IDS[0]])


@pytest.mark.parametrize("combine", ["sum", "min", "max", "first"])
def test_simplify(graph, combine):
    def merged(values):
        return values.iloc[0] if combine == "first" else getattr(values.to_numpy(), combine)()

    rules = {"weight": merged, "count": merged, "kind": "first"}
    expected = EDGES.groupby(["target", "source"], as_index=False).agg(rules)[EDGES.columns]
    expected = expected.astype(EDGES.dtypes)
    assert_edges(graph.simplify(combine, loops=True), expected)
    assert_edges(graph.simplify(combine), expected[expected.source != expected.target])


def test_to_undirected(graph):
    given = Counter(EDGES.fillna(-5).itertuples(index=False, name=None))
    expected = given | Counter({(dst, src, *rest): n for (src, dst, *rest), n in given.items()})
    both = graph.to_undirected()
    assert both.attributes.symmetric
    for each in (both, both.to_undirected()):
        assert Counter(frame_of(each).fillna(-5).itertuples(index=False, name=None)) == expected


def test_an_undirected_edge_stands_where_it_was_first_listed():
    src, dst = np.array([[0, 2, 1, 1, 0, 3], [1, 1, 1, 0, 1, 1]])
    weights = np.array([0.0, 2, 3, -0.0, 5, 6])
    (chunk,) = (
        np.array(each).T.tolist()
        for each in pairs.undirected([[src, dst, weights]], [((), weights.dtype)], 4)
    )
    into_1 = [[0, 1, 0], [2, 1, 2], [1, 1, 3], [0, 1, 5], [3, 1, 6]]
    assert chunk == [[1, 0, 0], [1, 0, 5], *into_1, [1, 2, 2], [1, 3, 6]]


def test_with_self_loops(graph):
    lacking = np.setdiff1d(range(NODES), EDGES.source[EDGES.source == EDGES.target])
    loops = pd.DataFrame({"source": lacking, "target": lacking, "weight": 0.25, "count": 1})
    expected = pd.concat([EDGES, loops.assign(kind=-1)]).sort_values("target", kind="stable")
    assert_edges(graph.with_self_loops({"weight": 0.25}), expected.astype(EDGES.dtypes))


@pytest.mark.parametrize("nodes", [NODES, 2**40])
def test_pairs_of_any_size_and_their_census(graph, nodes):
    src, dst = (EDGES[end].to_numpy() * (nodes // NODES) for end in ("source", "target"))
    peer = nx.MultiDiGraph(zip(src.tolist(), dst.tolist(), strict=True))
    loops, simple = nx.number_of_selfloops(peer), nx.DiGraph(peer)
    assert pairs.census([[src, dst]], nodes, nodes) == (loops, len(src) - simple.size(), False)
    both = pairs.undirected([[src, dst]], [], nodes)
    merged = np.hstack([np.array(x) for x in pairs.simple(both, [], nodes, nodes, [], True)])
    assert sorted(map(tuple, merged.T.tolist())) == sorted(
        simple.to_undirected().to_directed().edges
    )
    assert pairs.census([merged], nodes, nodes)[1:] == (0, True)
    assert not pairs.census([merged, merged[:, merged[0] != merged[1]][:, :1]], nodes, nodes)[2]


def test_implicit_and_geometric_graphs():
    lower, nodes = tg.Graph.triangular(5), [True, False, True, True, False]
    assert_array_equal(lower.to_undirected().to_scipy().toarray(), np.ones((5, 5)))
    assert_array_equal(lower.simplify().to_scipy().toarray(), np.tri(5, k=-1))
    assert_array_equal(lower.subgraph(nodes).to_scipy().toarray(), np.tri(3))
    assert lower.subgraph(nodes).subgraph([False, True, True]).ids_of([0, 1]).tolist() == [2, 3]
    assert tg.Graph.dense(2, 3).simplify().num_edges == 6
    near = tg.Graph.radius(np.arange(4.0)[:, None], 1).with_self_loops()
    assert_array_equal(near.to_scipy().toarray(), abs(np.arange(4) - np.arange(4)[:, None]) <= 1)


def test_nothing_left_is_still_a_graph(stored, tmp_path):
    empty = stored.subgraph(np.zeros(NODES, bool))
    empty = empty.simplify().to_undirected().with_self_loops().subgraph([], []).transpose()
    tg.save(empty, tmp_path / "g.gfg")
    loaded = tg.load(tmp_path / "g.gfg")
    assert (loaded.num_dst, loaded.num_edges, loaded.store.ids.kind) == (0, 0, "string")


def test_a_result_runs_algorithms_and_can_be_placed(stored):
    simple = stored.simplify()
    peer = nx.from_scipy_sparse_array(simple.to_scipy().T, create_using=nx.DiGraph)
    ranks = tg.algorithms.pagerank(simple).to_numpy()
    np.testing.assert_allclose(ranks, list(nx.pagerank(peer, tol=1e-10).values()), atol=1e-5)
    placed = stored.halo(tg.DeviceMesh("cpu", 2)).simplify()
    assert placed.is_distributed and placed.num_edges == simple.num_edges
    with pytest.raises(ValueError, match="does not know the order"):
        simple.edge_order  # noqa: B018


def test_results_and_failures_leave_no_memory_and_no_scratch(stored, tmp_path):
    huge = np.full(len(EDGES), 2**30, np.int32)
    with Place(tmp_path, 192 << 10).scope("error"):
        stored.subgraph(np.arange(NODES) > 5).with_self_loops().to_undirected().simplify()
        with pytest.raises(ValueError, match="does not fit"):
            stored.with_fields(edge={"huge": huge}).simplify()
        tg.export_edges(stored, tmp_path / "edges.csv")


def test_gradients_reach_the_fields_of_a_result(stored):
    class Weighted(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return src.x * edge.weight[:, None]

    part = stored.subgraph(edges=EDGES.weight > 0).simplify()
    nodes, edges = (part.fields(role, requires_grad=True) for role in ("node", "edge"))
    out = Weighted()(graph=part, ndata=nodes, edge={"weight": edges["weight"]})
    by_x, by_weight = tg.autograd.grad(out.sum(), [nodes["x"], edges["weight"]])
    matrix = part.to_scipy("weight")
    np.testing.assert_allclose(out, matrix @ X)
    np.testing.assert_allclose(by_x.to_numpy()[:, 0], matrix.sum(0))
    np.testing.assert_allclose(by_weight, X.sum(1)[matrix.indices])


def test_with_fields_copies_replaces_and_removes(stored):
    values = np.ones(len(EDGES), np.int32)
    changed = stored.with_fields(edge={"kind": values, "count": None}, dst={"y": tg.arange(NODES)})
    values[:] = 2
    assert_edges(changed, EDGES.drop(columns="count").assign(kind=np.int32(1)))
    assert changed.transpose().fields("src")["y"].tolist() == list(range(NODES))
    assert not changed.attributes.categories
    assert_edges(stored, EDGES)


def test_sums_are_exact_or_refused():
    src, dst = [0, 0, 0], [1, 1, 1]
    graph = from_pairs(src, dst, a=[2**62, 2**62, -(2**62) - 1], b=np.float16([6e4, 6e4, -6e4]))
    assert [x.tolist() for x in graph.simplify().fields("edge").values()] == [[2**62 - 1], [6e4]]
    for values in (np.int32([2**30] * 3), [2**62] * 3, [-(2**63), -1, 0]):
        with pytest.raises(ValueError, match="does not fit in int"):
            from_pairs(src, dst, a=values).simplify()


def test_times_are_not_added_up(tmp_path):
    edges = pd.DataFrame({"source": [0, 0], "target": [1, 1], "when": [5, 9]})
    graph = write(tmp_path / "g.gfg", edges, [3, 4])
    assert [graph.simplify(x).fields("edge")["when"].item() for x in ("sum", "max")] == [5, 9]
    assert graph.with_self_loops().fields("edge")["when"].tolist() == [-(2**63), 5, 9, -(2**63)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g.subgraph(np.arange(NODES)), TypeError, "mask of bool"),
        (lambda g: g.subgraph(edges=np.ones(NODES, bool)), ValueError, "has 3000 edges"),
        (lambda g: g.simplify("mean"), ValueError, "not 'mean'"),
        (lambda g: g.simplify({"wieght": "max"}), KeyError, "it has 'weight'"),
        (lambda g: g.simplify({"kind": "sum"}), ValueError, "holds texts"),
        (lambda g: g.with_self_loops(0.5), ValueError, "'count' cannot hold"),
        (lambda g: g.with_self_loops("a"), TypeError, "fill of 'weight'"),
        (lambda g: g.with_fields(edges={"w": np.ones(3000)}), ValueError, "a role is"),
        (lambda _: tg.Graph.dense(2, 3).to_undirected(), ValueError, "one set of nodes"),
        (lambda _: tg.Graph.dense(2, 3).with_self_loops(), ValueError, "one set of nodes"),
        (lambda _: tg.Graph.dense(2, 3).subgraph([True] * 3), ValueError, "one set of nodes"),
    ],
)
def test_bad_arguments(stored, call, error, message):
    with pytest.raises(error, match=message):
        call(stored)


@pytest.mark.parametrize("nodes", [None, [True, True]])
def test_an_invalid_graph_is_refused(nodes):
    graph = tg.Graph.from_csr(np.array([0, 1, 2]), np.array([0, 5]), num_src=2)
    with pytest.raises(ValueError, match="not valid CSR"):
        graph.subgraph(nodes)
