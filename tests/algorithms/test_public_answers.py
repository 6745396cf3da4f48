import numpy as np
import pytest

import tiga as tg
from tests.messages.support import program
from tiga.algorithms import bfs, connected_components, pagerank, shortest_paths


def answer(kind, graph, iterations):
    if kind == "pr":
        return pagerank(graph, iterations=iterations).to_numpy()
    if kind == "wcc":
        return graph.ids_of(connected_components(graph).to_numpy())
    return {"bfs": bfs, "sssp": shortest_paths}[kind](graph, graph.rows_of([1])[0]).to_numpy()


def assert_published(kind, graph, iterations, path):
    ids, values = zip(*map(str.split, path.read_text().splitlines()), strict=True)
    assert len(ids) == graph.num_dst
    ours = answer(kind, graph, iterations)[graph.rows_of(list(map(int, ids)))]
    if kind in ("bfs", "wcc"):
        assert ours.tolist() == list(map(int, values))
    else:
        np.testing.assert_allclose(ours, list(map(float, values)), rtol=1e-4)


@pytest.mark.parametrize("kind", ["pr", "bfs", "sssp", "wcc"])
def test_the_directed_graphalytics_example(kind, public_data, tmp_path):
    stem = public_data / "graphalytics" / "example-directed"
    graph = tg.import_edges(f"{stem}.e", tmp_path / "g.gfg", nodes=f"{stem}.v")
    assert_published(kind, graph, 2, stem.with_name(f"{stem.name}-{kind.upper()}"))


@pytest.mark.parametrize("kind", ["pr", "bfs", "sssp", "wcc"])
def test_the_undirected_graphalytics_graphs(kind, public_data, tmp_path):
    folder, path = public_data / "graphalytics" / kind, tmp_path / "g.gfg"
    if kind == "sssp":
        edges, nodes = folder / "undir-input.e", folder / "undir-input.v"
        graph = tg.import_edges(edges, path, nodes=nodes, undirected=True)
    else:
        lists = map(str.split, (folder / "undir-input").read_text().splitlines())
        pairs = np.array([(node, other) for node, *others in lists for other in others], np.int64)
        graph = tg.import_edges([tuple(pairs.T)], path, relabel=True)
    assert_published(kind, graph, 26, folder / "undir-output")


@pytest.mark.parametrize(
    ("name", "components", "largest", "top"),
    [
        (
            "wiki-Vote.txt",
            24,
            7066,
            {4037: 4607174, 15: 3679864, 6634: 3586852, 2625: 3283656, 2398: 2608635},
        ),
        ("foodweb-baydry.konect", 1, 128, {57: 116594869, 18: 104378739, 117: 35836685}),
    ],
)
def test_top_ranks_and_components(name, components, largest, top, public_data, tmp_path):
    graph = tg.import_edges(public_data / "edgelists" / name, tmp_path / "g.gfg")
    ranks, rows = pagerank(graph, tolerance=1e-11, dtype=tg.float64).topk(len(top))
    assert graph.ids_of(rows.to_numpy()).tolist() == list(top)
    np.testing.assert_allclose(ranks.to_numpy() * 1e9, list(top.values()), rtol=0, atol=1)
    sizes = np.unique(connected_components(graph).to_numpy(), return_counts=True)[1]
    assert (len(sizes), sizes.max()) == (components, largest)


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("1138_bus", 3.7993917872e7),
        ("west0067", 783.57936918),
        ("jagmesh7", 145128.66222),
        ("lp_afiro", 723.99715723),
    ],
)
def test_a_matrix_times_a_vector(name, norm, public_data, tmp_path):
    graph = tg.import_edges(public_data / "matrices" / f"{name}.mtx", tmp_path / "g.gfg")
    stored = graph.fields("edge")
    product = program(lambda src, dst, edge: edge.weight * src.x if stored else src.x)
    result = product(graph=graph, src={"x": np.arange(1.0, graph.num_src + 1)}, dst={}, edge=stored)
    assert np.linalg.norm(result.to_numpy()) == pytest.approx(norm, rel=1e-10)
