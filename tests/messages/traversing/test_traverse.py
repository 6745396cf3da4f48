"""`tg.traverse`, against its definition in NumPy."""

import _thread
import threading
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tiga as tg
from tests.distributed.support import on_ranks
from tests.messages.traversing.support import (
    ROOMY,
    TINY,
    page_small_graphs,
    random_edges,
    stored,
    within,
)
from tiga.paging.topology.building import has_transpose

each_budget = pytest.mark.parametrize("budget", [TINY, ROOMY])


def by_definition(message, src, dst, values, rows, better, once=False, rounds=10**9):
    """`message` takes the senders' values and the numbers of the edges."""
    values, frontier = values.copy(), np.isin(np.arange(len(values)), rows)
    closed = frontier & once
    for _ in range(rounds):
        if not frontier.any():
            break
        old, (edges,) = values.copy(), np.nonzero(frontier[src] & ~closed[dst])
        better.at(values, dst[edges], message(old[src[edges]], edges))
        closed |= (frontier := values != old) & once
    return values


def spread(src, dst, edge):
    return src.value


def scrambled(src, dst, edge):
    """Not monotone, so any other schedule gives another result."""
    return (src.value * 7 + edge.code[:, 1] + dst.code) % 1000


@pytest.mark.parametrize("order", ["rounds", "breadth-first"])
@pytest.mark.parametrize(
    ("nodes", "degree", "budget", "both_directions"),
    [
        (300, 2, TINY, False),
        (300, 2, ROOMY, True),
        (9000, 12, "900KiB", True),
        (9000, 12, ROOMY, False),
    ],
)
def test_rounds_are_exact(order, nodes, degree, budget, both_directions, tmp_path, monkeypatch):
    page_small_graphs(monkeypatch, threads=3)
    src, dst = random_edges(nodes, degree * nodes, 1)
    random = np.random.default_rng(0)
    codes, own = (
        random.integers(99, size=(len(src), 3), dtype=np.int16),
        random.integers(9, size=nodes),
    )
    graph = stored(tmp_path, src, dst, nodes, both_directions, code=codes)
    start, rows = random.integers(800, 1000, nodes), src[:3]
    fields = {"edge": graph.fields("edge"), "ndata": {"code": own}}

    def message(values, edges):
        return (values * 7 + codes[edges, 1] + own[dst[edges]]) % 1000

    for rounds in (12, 12, 0, 1, 3):  # the later ones have out-edges
        with within(budget):
            found = tg.traverse(scrambled, graph, start, rows, order=order, rounds=rounds, **fields)
            once = order == "breadth-first"
            assert_array_equal(
                found, by_definition(message, src, dst, start, rows, np.minimum, once, rounds)
            )


@each_budget
@pytest.mark.parametrize("seeds", [[5, 5, 5], [3, 5, 4]], ids=["level", "labels"])
def test_breadth_first_leaves_better_values_and_the_callers_alone(seeds, budget, tmp_path):
    src, dst = random_edges(400, 1200, 2)
    graph, rows = stored(tmp_path, src, dst, 400, both_directions=True), np.unique(src)[:3]
    start = np.random.default_rng(0).choice(np.int16([1, 9, 9, 9]), 400)
    start[rows] = seeds
    lazy, mask = tg.from_numpy(start) + 0, np.isin(np.arange(400), rows)
    with within(budget):
        found = tg.traverse(spread, graph, lazy, mask, order="breadth-first")
    assert found.dtype == tg.int16
    assert_array_equal(
        found, by_definition(lambda x, _: x, src, dst, start, rows, np.minimum, True)
    )
    assert_array_equal(lazy, start)


@each_budget
def test_widest_paths_best_first_from_torch(budget):
    src, dst = random_edges(500, 2500, 3)
    src, dst = src[order := np.argsort(dst)], dst[order]
    graph = tg.Graph.from_coo(src, dst, num_src=500, num_dst=500)
    capacity = torch.rand(len(src), generator=torch.manual_seed(0), requires_grad=True)
    start = np.where(np.arange(500) == src[0], np.float32("inf"), 0)
    expected = by_definition(
        lambda x, edges: np.minimum(x, capacity.detach().numpy()[edges]),
        *(src, dst, start, src[0], np.maximum),
    )
    with within(budget):
        for _ in range(1 if budget == TINY else 8):
            found = tg.traverse(
                lambda src, dst, edge: torch.minimum(src.value, edge.capacity),
                *(graph, torch.from_numpy(start), torch.tensor(src[0])),
                **{"reducer": tg.max(), "order": "best-first", "edge": {"capacity": capacity}},
            )
            assert not found.requires_grad
            assert_array_equal(found, expected)


@each_budget
def test_only_edges_that_send_can_fail(budget):
    graph = tg.Graph.from_coo(np.array([0, 2]), np.array([1, 3]), num_src=4, num_dst=4)

    def divide(frontier):
        def function(src, dst, edge):
            return (6 // src.value.astype(tg.int64)).astype(tg.float64) * edge.w

        with within(budget):
            values, edge = np.array([2, 9, 0, 9.0]), {"w": weights}
            return tg.traverse(function, graph, values, frontier, edge=edge).tolist()

    weights = np.array([1, np.nan])
    assert divide(0) == [2, 3, 0, 9]
    weights = np.array([1.0, 1.0])
    with pytest.raises(ZeroDivisionError):
        divide(2)
    weights = np.array([np.nan, 1])
    with pytest.raises(ValueError, match="gave NaN"):
        divide(0)


def path_graph(nodes):
    return np.arange(nodes - 1), np.arange(1, nodes)


def test_a_few_hops_read_a_few_pages(tmp_path):
    src, dst = np.arange(2_000_000) // 20, np.arange(2_000_000) // 20 + 1
    graph = stored(tmp_path, src, dst, nodes := 100_001, both_directions=True)
    start = np.arange(nodes) == 50_000
    with tg.execution() as run:
        near = tg.traverse(spread, graph, start, 50_000, reducer=tg.max(), rounds=5)
    assert np.flatnonzero(near).tolist() == list(range(50_000, 50_006))
    assert 0 < run.memory_report()["bytes_read"] < graph.store.columns.nbytes / 10


@pytest.mark.parametrize("mirrored", [True, False])
def test_a_symmetric_graph_is_sorted_only_if_its_weights_are_not(mirrored):
    a, b = path_graph(200)
    graph = tg.Graph.from_coo(np.r_[a, b], np.r_[b, a])
    hops = tg.algorithms.bfs(graph, 199)
    assert hops.tolist() == list(range(200))[::-1]
    weights = np.r_[np.ones(199), np.full(199, 1 if mirrored else 2)][graph.edge_order.to_numpy()]
    distance = tg.algorithms.shortest_paths(graph, 199, weight=weights)
    assert_array_equal(distance, hops.to_numpy() * (1 if mirrored else 2))
    assert has_transpose(graph.relation, with_order=False) != mirrored


def test_weights_that_change_between_calls():
    graph, weights = tg.Graph.from_coo(*path_graph(100), num_src=100), np.ones(99)
    for factor in (1, 2, 2, 3, 4, 5, 6, 1):
        weights[:] = factor
        assert tg.algorithms.shortest_paths(graph, 0, weight=weights).tolist()[99] == 99 * factor


def test_stored_weights_are_reordered_once(tmp_path):
    graph = stored(tmp_path, *path_graph(300_000), 300_000, True, weight=np.ones(299_999))
    written = []
    for _ in range(2):
        with tg.execution() as run:
            assert tg.algorithms.shortest_paths(graph, 0).max().item() == 299_999
        written.append(run.memory_report()["bytes_written"])
    assert written == [8 * 299_999, 0]


def test_a_damaged_store_is_an_error(tmp_path):
    stored(tmp_path, *path_graph(1000), 1000, both_directions=True)
    with (tmp_path / "g.gfg" / "transpose_col_idx.bin").open("r+b") as file:
        file.write(b"\x05")
    with pytest.raises(ValueError, match="fails its checksum"):
        tg.algorithms.bfs(tg.load(tmp_path / "g.gfg"), 0)


def test_ctrl_c_ends_a_cycle_that_keeps_improving():
    timer = threading.Timer(0.05, _thread.interrupt_main)
    calls = []

    def progress():
        calls.append(time.process_time())
        if len(calls) == 1:
            timer.start()

    cycle = tg.Graph.from_coo(np.array([0, 1]), np.array([1, 0]))
    with tg.execution() as run, pytest.raises(KeyboardInterrupt):
        tg.traverse(lambda src, *_: src.value - 1, cycle, np.zeros(2), 0, progress=progress)
    assert np.diff(calls).max(initial=0) < 0.5
    assert run.memory_report()["live_bytes"]["ram"] == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"function": 3}, TypeError, "a function first"),
        ({"function": lambda src, *_: src.value / 2}, TypeError, "values of int64 cannot hold"),
        ({"function": lambda *_: 0.5}, TypeError, "values of int64 cannot hold"),
        ({"function": lambda *_: None}, TypeError, "must return a tensor"),
        ({"function": lambda src, *_: src.value[:, None]}, ValueError, "one number"),
        ({"function": lambda src, dst, edge: dst.value}, TypeError, "no dst field 'value'"),
        ({"graph": tg.Graph.dense(3, 4)}, ValueError, "3 sources and 4 destinations"),
        ({"values": np.zeros(3)}, ValueError, r"needs \(4,\)"),
        ({"values": np.zeros(4, np.complex64)}, TypeError, "no order"),
        ({"frontier": [0, 4]}, IndexError, "row 4 of the frontier"),
        ({"frontier": -1}, IndexError, "row -1 of the frontier"),
        ({"frontier": {0, 4}}, IndexError, "row 4 of the frontier"),
        ({"frontier": None}, TypeError, "holds None"),
        ({"frontier": ["a"]}, TypeError, "rows_of"),
        ({"frontier": [True, False]}, ValueError, r"mask has shape \(2,\)"),
        ({"reducer": tg.sum()}, TypeError, r"tg.min\(\) or tg.max\(\)"),
        ({"order": "dfs"}, ValueError, "'breadth-first'"),
        ({"rounds": -1}, ValueError, "0 or more"),
        ({"rounds": 2, "order": "best-first"}, ValueError, "no fixed rounds"),
        ({"ndata": {"value": np.zeros(4)}}, ValueError, "another name"),
        ({"edge": {"w": np.zeros(3)}}, ValueError, "edge field 'w'"),
    ],
)
@each_budget
def test_bad_arguments(changes, error, message, budget):
    call = {
        "function": spread,
        "graph": tg.Graph.regular(4, 2),
        "values": np.arange(4),
        "frontier": 0,
    }
    with within(budget), pytest.raises(error, match=message):
        tg.traverse(**call | changes)


@pytest.mark.parametrize("order", ["rounds", "breadth-first", "best-first"])
def test_on_three_ranks(order, monkeypatch):
    src, dst = random_edges(60, 90, 4)
    start, rows = np.arange(60.0)[::-1], [int(src[0]), int(src[1]), 59]
    once, whole = order == "breadth-first", tg.Graph.from_coo(src, dst, num_src=60, num_dst=60)
    expected = by_definition(lambda x, _: x, src, dst, start, rows, np.minimum, once)
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")

    def run(runtime, mesh):
        graph = whole.halo(mesh)
        own = start[slice(*graph.owned_range())]
        return tg.traverse(spread, graph, own, rows, order=order).to_numpy()

    assert_array_equal(np.concatenate(on_ranks(3, run)), expected)


@each_budget
def test_a_geometric_graphs_own_fields_and_a_table(budget):
    points = np.arange(50.0)[:, None] * [3, 4]
    graph, toll = tg.Graph.radius(points, 6), tg.from_numpy(np.array([0.0, 100.0]))

    def with_tolls(src, dst, edge):
        return src.value + edge.distance + toll[dst.zone]

    start, zone = np.r_[0, np.full(49, np.inf)], np.arange(50) // 48
    with within(budget):
        found = tg.traverse(with_tolls, graph, start, 0, ndata={"zone": zone}, order="best-first")
        assert_array_equal(found, 5 * np.arange(50) + 100 * zone.cumsum())
        with pytest.raises(IndexError, match="outside the range"):
            tg.traverse(with_tolls, graph, start, 0, ndata={"zone": zone * 2}, order="best-first")


def test_edges_that_were_read_whole_stay_until_the_room_is_needed(tmp_path):
    graph = stored(tmp_path, *path_graph(200_000), 200_000, both_directions=True)
    with tg.execution(memory={"ram": "8MiB"}) as run:

        def bytes_read_by_a_search():
            before = run.memory_report()["bytes_read"]
            assert tg.algorithms.bfs(graph, 0).max().item() == 199_999
            return run.memory_report()["bytes_read"] - before

        assert bytes_read_by_a_search() > graph.store.columns.nbytes
        assert bytes_read_by_a_search() == 0
        tg.empty(2_000_000)
        assert bytes_read_by_a_search() > graph.store.columns.nbytes
    assert run.memory_report()["live_bytes"]["ram"] == 0


def test_without_disk_for_the_out_edges_it_goes_on_pulling(tmp_path):
    src, dst = (ends.repeat(5000) for ends in path_graph(100))
    graph = stored(tmp_path, src, dst, 100)
    with tg.execution(memory={"ram": "64MiB", "nvme": "1KiB"}):
        assert tg.algorithms.bfs(graph, 0).tolist() == list(range(100))
    assert not has_transpose(graph.relation, with_order=False)
