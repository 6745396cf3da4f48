"""Label propagation against its definition and Graphalytics; Louvain against NetworkX."""

import re
from collections import Counter
from functools import partial

import networkx as nx
import numpy as np
import pytest

import tiga as tg
from tests.distributed.support import on_ranks
from tiga.algorithms import label_propagation, louvain
from tiga.algorithms.communities.louvain import find_communities


def messy_edges(nodes, count, hub=0):
    """With loops, duplicates, isolated nodes and some locality; `hub` more edges touch row 5."""
    random = np.random.default_rng(nodes)
    src = random.integers(nodes - 3, size=count)
    dst = (src + random.geometric(0.1, count) - 1) % (nodes - 3)
    spokes, centre = random.integers(nodes - 3, size=(2, hub // 2)), np.full(hub // 2, 5)
    src, dst = np.r_[src, spokes[0], centre, src[:9]], np.r_[dst, centre, spokes[1], dst[:9]]
    return src, dst, random.exponential(size=len(src)) * (src % 11 != 0)


def stored(edges, nodes, folder, **options):
    src, dst, weights = edges
    chunks = [(src, dst, {"weight": weights})]
    return tg.import_edges(chunks, folder / "g.gfg", num_nodes=nodes, **options)


def least_budget(algorithm, graph):
    with tg.execution(memory={"ram": "16KiB"}), pytest.raises(MemoryError) as caught:
        algorithm(graph, progress=pytest.fail)
    return re.search(r"at least (\w+)", str(caught.value))[1]


def propagated(src, dst, nodes, rounds):
    labels = list(range(nodes))
    for _ in range(rounds):
        votes = [Counter() for _ in labels]
        for a, b in zip(src.tolist(), dst.tolist(), strict=True):
            votes[a][labels[b]] += 1
            votes[b][labels[a]] += 1
        labels = [
            min(seen, key=lambda label, seen=seen: (-seen[label], label), default=own)
            for seen, own in zip(votes, labels, strict=True)
        ]
    return labels


@pytest.mark.parametrize(("nodes", "count", "hub"), [(30, 50, 0), (3000, 9000, 20_000)])
def test_propagation_follows_its_definition(nodes, count, hub, tmp_path, monkeypatch):
    src, dst, _ = edges = messy_edges(nodes, count, hub)
    path, expected = stored(edges, nodes, tmp_path).store.path, propagated(src, dst, nodes, 3)
    for budget, threads in [(least_budget(label_propagation, tg.load(path)), 1), ("64MiB", 3)]:
        monkeypatch.setenv("TIGA_NUM_THREADS", str(threads))
        with tg.execution(memory={"ram": budget}):
            labels = label_propagation(tg.load(path), iterations=3)
            assert (labels.dtype, labels.tolist()) == (tg.int64, expected)


def test_propagation_on_a_symmetric_store(tmp_path):
    graph = stored(messy_edges(200, 900), 200, tmp_path, undirected=True)
    edges = graph.to_scipy().tocoo()
    assert label_propagation(graph).tolist() == propagated(edges.col, edges.row, 200, 10)


def test_propagation_stops_once_nothing_changes():
    calls = []
    clique = tg.Graph.dense(4)
    labels = label_propagation(clique, iterations=10**9, progress=lambda: calls.append(1))
    assert (labels.tolist(), len(calls)) == ([0] * 4, 2)
    assert label_propagation(clique, iterations=0).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("directed", [True, False])
def test_graphalytics(directed, public_data, tmp_path):
    folder, path = public_data / "graphalytics", tmp_path / "g.gfg"
    if directed:
        stem, rounds = folder / "example-directed", 2
        graph = tg.import_edges(f"{stem}.e", path, nodes=f"{stem}.v")
        published = folder / "example-directed-CDLP"
    else:
        graph = tg.import_edges(folder / "cdlp/undir-input", path, format="adjacency")
        published, rounds = folder / "cdlp/undir-output", 5
    ids, labels = np.loadtxt(published, np.int64).T
    ours = graph.ids_of(label_propagation(graph, iterations=rounds).to_numpy())
    assert ours[graph.rows_of(ids)].tolist() == labels.tolist()


def assert_as_good_as_networkx(graph, peer, weight=None, resolution=1.0):
    labels, claimed = find_communities(graph, weight, resolution, 0, None)
    groups = nx.utils.groups(dict(enumerate(labels.tolist())))
    assert all(label == min(rows) for label, rows in groups.items())
    theirs = nx.community.louvain_communities(peer, weight, resolution, seed=0)
    ours, best = (
        nx.community.modularity(peer, each, weight, resolution)
        for each in (groups.values(), theirs)
    )
    assert ours == pytest.approx(claimed, abs=1e-12)
    assert ours >= best - 0.02 * abs(best) - 1e-12


@pytest.mark.parametrize(
    "peer",
    [
        nx.path_graph(2),
        nx.cycle_graph(30),
        nx.star_graph(40),
        nx.complete_graph(6),
        nx.grid_2d_graph(8, 9),
        nx.grid_2d_graph(40, 40),
        nx.ring_of_cliques(130, 8),
        nx.gnm_random_graph(50, 110, seed=1),
        nx.karate_club_graph(),
    ],
    ids=str,
)
def test_louvain_on_familiar_graphs(peer, tmp_path):
    peer = nx.convert_node_labels_to_integers(peer)
    graph = tg.import_edges(peer, tmp_path / "g.gfg")
    assert_as_good_as_networkx(graph, peer, "weight" if nx.is_weighted(peer) else None)


@pytest.mark.parametrize(
    ("weight", "resolution", "undirected"),
    [(None, 1, False), ("weight", 1, False), ("weight", 3, True), (None, 0, True)],
)
def test_louvain_sees_the_simple_undirected_graph(weight, resolution, undirected, tmp_path):
    src, dst, weights = edges = messy_edges(150, 600)
    peer = nx.empty_graph(150)
    for a, b, each in zip(src.tolist(), dst.tolist(), weights, strict=True):
        if a != b:
            peer.add_edge(a, b, weight=each + peer.get_edge_data(a, b, {}).get("weight", 0))
    graph = stored(edges, 150, tmp_path, undirected=undirected)
    if undirected and weight:  # a pair's two edges with equal fields were not doubled
        peer = nx.from_scipy_sparse_array(graph.simplify().to_scipy("weight"))
    assert_as_good_as_networkx(graph, peer, weight, resolution)


def test_louvain_on_wiki_vote(public_data, tmp_path):
    """Single runs of plain Louvain give from 0.416 to 0.427 here."""
    graph = tg.import_edges(public_data / "edgelists/wiki-Vote.txt", tmp_path / "g.gfg")
    assert min(find_communities(graph, seed=seed)[1] for seed in range(3)) > 0.42


def test_neighbours_in_one_batch_do_not_keep_swapping(monkeypatch):
    monkeypatch.setattr("tiga.algorithms.communities.louvain._WORK_OF_TRIES", 0)
    sweeps = []
    modularity = find_communities(tg.Graph.stencil((150, 150)), progress=lambda: sweeps.append(1))[
        1
    ]
    assert modularity > 0.92 and len(sweeps) < 45


def test_a_symmetric_graph_whose_weights_are_not(tmp_path):
    graph = tg.import_edges(nx.cycle_graph(4), tmp_path / "g.gfg")
    edges = graph.to_scipy().tocoo()
    weights = np.where((edges.row + edges.col == 3) & (edges.row > edges.col), 9.0, 1.0)
    labels, modularity = find_communities(graph, weights, 1.0, 0, None)
    assert (labels.tolist(), modularity) == ([0, 1, 1, 0], pytest.approx(20 / 24 - 1 / 2))


@pytest.mark.parametrize("weight", [None, "weight"])
def test_louvain_depends_on_the_seed_alone(weight, tmp_path, monkeypatch):
    monkeypatch.setattr("tiga.algorithms.communities.moves._FEWEST_SHARED", 100)
    monkeypatch.setattr("tiga.algorithms.communities.louvain._WORK_OF_TRIES", 0)
    path = stored(messy_edges(5000, 20_000, hub=12_000), 5000, tmp_path).store.path

    def labels(budget, threads, seed=1):
        monkeypatch.setenv("TIGA_NUM_THREADS", str(threads))
        with tg.execution(memory={"ram": budget}):
            return louvain(tg.load(path), weight=weight, seed=seed).tolist()

    least = least_budget(louvain, tg.load(path))
    assert labels("64MiB", 1) == labels("64MiB", 4) == labels(least, 2) != labels("64MiB", 1, 2)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_scale_of_weights_does_not_matter(scale):
    ring = tg.Graph.from_coo(np.array([5, 0, 1, 2, 3, 4]), np.arange(6))
    assert louvain(ring, weight=np.array([9, 1.0] * 3) * scale).tolist() == [0, 1, 1, 3, 3, 0]


@pytest.mark.parametrize("algorithm", [label_propagation, louvain])
@pytest.mark.parametrize("nodes", [0, 3])
def test_graphs_without_edges(algorithm, nodes):
    graph = tg.Graph.from_csr(np.zeros(nodes + 1, np.int64), np.zeros(0, np.int64))
    assert algorithm(graph).tolist() == list(range(nodes))


def test_the_weight_of_loops_does_not_matter(tmp_path):
    graph = tg.import_edges(nx.karate_club_graph(), tmp_path / "g.gfg").with_self_loops()
    edges = graph.to_scipy().tocoo()
    light, heavy = (np.where(edges.row == edges.col, loop, 0.1) for loop in (0, 1e308))
    assert louvain(graph, weight=light).tolist() == louvain(graph, weight=heavy).tolist()


def test_weights_that_are_all_zero():
    assert louvain(tg.Graph.dense(3), weight=np.zeros(9)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("algorithm", "weighted"), [(label_propagation, False), (louvain, True)])
def test_each_rank_gets_its_rows(algorithm, weighted, tmp_path):
    graph = stored(messy_edges(30, 50), 30, tmp_path)
    options = {"weight": "weight"} if weighted else {}
    parts = on_ranks(2, lambda _, mesh: algorithm(graph.halo(mesh), **options).to_numpy())
    assert np.concatenate(parts).tolist() == algorithm(graph, **options).tolist()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda g: label_propagation(g, iterations=-1), "iterations must be an integer"),
        (lambda g: louvain(g, resolution=-1), "resolution"),
        (lambda g: louvain(g, resolution=np.nan), "resolution"),
        (lambda g: louvain(g, seed=0.5), "seed must be an integer"),
        (lambda g: louvain(g, weight="cost"), "no edge field 'cost'"),
        (lambda g: louvain(g, weight=-np.ones(8)), "negative"),
        (lambda g: louvain(g, weight=np.full(8, np.inf)), "finite"),
        (lambda g: louvain(g, weight=np.full(8, 1e308)), "scale them"),
        (lambda g: louvain(g, weight=np.ones(3)), "one for each edge"),
        (lambda g: louvain(tg.Graph.dense(2, 3)), "one set of nodes"),
    ],
)
def test_bad_arguments(run, message):
    with pytest.raises(ValueError, match=message):
        run(tg.Graph.regular(4, 2))


def test_the_named_budget_is_enough_for_weights_that_are_in_a_file(tmp_path):
    on_disk = stored(messy_edges(300, 9000), 300, tmp_path)
    graph = tg.Graph.from_csr(*(each.to_numpy() for each in on_disk.resolve_csr()), num_src=300)
    run = partial(louvain, weight=on_disk.fields("edge")["weight"])
    expected = louvain(on_disk, weight="weight").tolist()
    with tg.execution(memory={"ram": least_budget(run, graph)}):
        assert run(graph).tolist() == expected
