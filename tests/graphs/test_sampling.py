"""`Graph.sample_neighbors`, against the graph's own arrays and exact probabilities."""

import itertools
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import chisquare

import tiga as tg

NODES = 500


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """It has a hub, empty rows, and weights of which a third are 0."""
    random = np.random.default_rng(0)
    src, dst = random.integers(NODES - 20, size=(2, 9000))
    dst[::2] = 7
    fields = {"w": random.integers(3, size=len(src)).astype(np.float32)}
    path = tmp_path_factory.mktemp("sampling") / "g.gfg"
    return tg.import_edges([(src, dst, fields)], path, num_nodes=NODES, progress=False)


def check(graph, rows, fanout, replace=False, weight=None):
    offsets, sources, positions = graph.sample_neighbors(
        rows, fanout, replace=replace, weight=weight, seed=1
    )
    row_ptr, col_idx = map(np.asarray, graph.resolve_csr())
    assert offsets.dtype == sources.dtype == positions.dtype == np.int64
    assert offsets[0] == 0 and offsets[-1] == len(positions)
    assert_array_equal(sources, col_idx[positions])
    is_possible = np.ones(len(col_idx), bool)
    if weight is not None and fanout >= 0:
        is_possible = np.asarray(graph.fields("edge")[weight]) > 0
    for row, drawn in zip(rows, np.split(positions, offsets[1:-1]), strict=True):
        possible = {e for e in range(row_ptr[row], row_ptr[row + 1]) if is_possible[e]}
        assert set(drawn) <= possible
        if fanout >= 0 and replace:
            assert len(drawn) == fanout * bool(possible)
        else:
            assert len(set(drawn)) == len(drawn) == min(len(possible), fanout % 10**9)


@pytest.mark.parametrize("fanout", [-1, 0, 1, 9, 700, 5000])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("weight", [None, "w"])
def test_edges_exist_and_are_counted(stored, fanout, replace, weight):
    check(stored, [*range(0, NODES, 7), 7, NODES - 1], fanout, replace, weight)


POINTS = np.random.default_rng(0).random((40, 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tg.Graph.from_csr(np.int32([0, 3, 3, 4]), np.int32([0, 1, 2, 3])),
        lambda: tg.Graph.from_coo(np.arange(12), np.arange(12) % 3).transpose().transpose(),
        lambda: tg.Graph.from_coo(np.arange(0), np.arange(0), num_src=1, num_dst=3),
        lambda: tg.Graph.dense(50, 3),
        lambda: tg.Graph.triangular(30),
        lambda: tg.Graph.stencil((4, 5)).with_self_loops(),
        lambda: tg.Graph.knn(POINTS, 5),
        lambda: tg.Graph.radius(POINTS, 0.3),
    ],
)
def test_every_kind_of_graph(make):
    graph = make()
    for fanout in (2, -1):
        check(graph, np.arange(graph.num_dst)[::-1], fanout)


def test_a_hub_costs_its_fanout():
    hubs = tg.Graph.dense(10**12, 1000)
    offsets, sources, positions = hubs.sample_neighbors(np.arange(1000), 3)
    assert_array_equal(offsets, np.arange(1001) * 3)
    assert_array_equal(np.arange(1000).repeat(3) * 10**12 + sources, positions)


def test_a_weighted_hub_is_read_once(tmp_path):
    count = 400_000
    chunk = np.arange(count), np.zeros(count, int), {"w": np.ones(count)}
    graph = tg.import_edges([chunk], tmp_path / "g.gfg", progress=False)
    with tg.execution(memory={"ram": "2MiB"}) as scope:
        graph.sample_neighbors([0], 2, weight="w")
        before = scope.memory_report()["bytes_read"]
        graph.sample_neighbors([0], 2, weight="w")
        assert before > 8 * count > 8 * (scope.memory_report()["bytes_read"] - before)


def one_row(degree, before):
    """Row 1, whose edges start at `before`."""
    return tg.Graph.from_csr(np.array([0, before, before + degree]), np.arange(before + degree))


@pytest.mark.parametrize("replace", [False, True])
def test_each_choice_is_as_likely_as_any_other(replace):
    _, sources, _ = one_row(7, 3).sample_neighbors([1] * 40_000, 3, replace=replace, seed=0)
    choices = Counter(map(tuple if replace else frozenset, sources.reshape(-1, 3).tolist()))
    assert len(choices) == (7**3 if replace else 35)
    assert chisquare(list(choices.values())).pvalue > 0.001


def test_draws_are_uniform_in_a_hub_and_across_seeds():
    graph = one_row(1000, 0)
    drawn = [graph.sample_neighbors([1], 200, seed=seed)[1] for seed in range(100)]
    assert chisquare(np.bincount(np.concatenate(drawn))).pvalue > 0.001


@pytest.mark.parametrize("replace", [False, True])
def test_weighted_draws_have_the_exact_probabilities(replace):
    """The row lies across branches of three levels, and its neighbours have weight too."""
    chances = {250: 1, 255: 2, 256: 3, 300: 1, 600: 5, 849: 2}
    weight = np.zeros(850)
    weight[:250], weight[list(chances)] = 9, list(chances.values())
    _, sources, _ = one_row(600, 250).sample_neighbors(
        [1] * 30_000, 2, replace=replace, weight=weight, seed=0
    )
    seen, total = Counter(map(tuple, sources.reshape(-1, 2).tolist())), sum(chances.values())
    pairs = [(a, b) for a, b in itertools.product(chances, chances) if replace or a != b]
    expected = [
        30_000 * chances[a] / total * chances[b] / (total - chances[a] * (not replace))
        for a, b in pairs
    ]
    assert chisquare([seen[pair] for pair in pairs], expected).pvalue > 0.001


def test_small_weights_keep_their_chances_beside_a_huge_one():
    weight = np.array([1e-30, 1e200, 3e-30])
    _, sources, _ = one_row(3, 0).sample_neighbors([1] * 8000, 2, weight=weight, seed=0)
    assert set(sources[::2]) == {1}
    assert chisquare(np.bincount(sources[1::2])[::2], [2000, 6000]).pvalue > 0.001


def test_changed_weights_are_noticed():
    graph, weight = one_row(2, 0), np.array([1.0, 0.0])
    assert graph.sample_neighbors([1], 1, weight=weight)[1] == [0]
    weight[:] = 0, 1
    assert graph.sample_neighbors([1], 1, weight=weight)[1] == [1]
    for source in (0, 1):
        named = graph.with_fields(edge={"w": np.arange(2) == source})
        assert named.sample_neighbors([1], 1, weight="w")[1] == [source]


@pytest.mark.parametrize("weight", [None, "w"])
def test_a_seed_gives_the_same_on_any_threads_and_budget(stored, weight, monkeypatch):
    rows, results = np.arange(20_000) % NODES, []
    for threads, budget in ((1, "1GiB"), (3, "1GiB"), (2, "256KiB")):
        monkeypatch.setenv("TIGA_NUM_THREADS", str(threads))
        with tg.execution(memory={"ram": budget}):
            graph = tg.load(stored.store.path)
            results.append(np.concatenate(graph.sample_neighbors(rows, 4, weight=weight, seed=5)))
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])
    assert not np.array_equal(*(stored.sample_neighbors([7], 20)[2] for _ in range(2)))


@pytest.mark.parametrize("rows", [[], range(3), (2, 1), tg.tensor([2]), np.uint8([9])])
def test_rows_of_any_kind(stored, rows):
    found = stored.sample_neighbors(rows, 2, seed=0)
    expected = stored.sample_neighbors(np.asarray(rows).astype(int), 2, seed=0)
    assert len(found[0]) == len(rows) + 1
    assert_array_equal(np.concatenate(found), np.concatenate(expected))


def test_torch_values():
    import torch

    graph = tg.Graph.from_coo(torch.tensor([1, 2]), torch.tensor([0, 0]))
    weight = torch.tensor([0.0, 1.0], requires_grad=True)
    assert graph.sample_neighbors(torch.tensor([0]), 2, weight=weight)[1].tolist() == [2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rows": [2]}, IndexError, "rows has 2, outside the graph's 2 rows"),
        ({"rows": [-1]}, IndexError, "rows has -1"),
        ({"rows": [0.5]}, TypeError, "must be integers"),
        ({"rows": [True, False]}, TypeError, "flatnonzero"),
        ({"rows": [[1]]}, ValueError, "one axis"),
        ({"fanout": -2}, ValueError, "-1 for all"),
        ({"fanout": 1.5}, TypeError, "fanout must be an integer"),
        ({"fanout": 10**30, "replace": True}, MemoryError, "lower the fanout"),
        ({"seed": "a"}, ValueError, "seed"),
        ({"weight": "w"}, KeyError, "no edge field 'w'"),
        ({"weight": np.ones(3)}, ValueError, "one row for each edge"),
        ({"weight": np.ones(2, np.complex64)}, TypeError, "real"),
        *(({"weight": np.array([1, x])}, ValueError, f"value {x}") for x in (-1, np.nan, np.inf)),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        one_row(2, 0).sample_neighbors(**{"rows": [1], "fanout": 1} | arguments)


@pytest.mark.parametrize(
    ("row_ptr", "col_idx"),
    [([0, 2, 1, 2], [0, 1]), ([0, 1, 9, 2], [0, 1]), ([0, 0, 2], [0, 5]), ([0, 0, 2], [-1, 0])],
)
def test_invalid_arrays_are_not_followed(row_ptr, col_idx):
    graph = tg.Graph.from_csr(np.array(row_ptr), np.array(col_idx), num_src=2)
    with pytest.raises(ValueError, match="not valid CSR"):
        graph.sample_neighbors([1], 5)
