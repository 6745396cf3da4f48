"""What a plan states is what its run counts, and what repeats is planned once."""

import asyncio
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

import tiga as tg
from tests.messages.support import PANELS, PLANS, SHUFFLE, plan_of, program
from tests.paging.support import tune
from tests.robustness.programs import Weighted
from tiga.paging.execution.realize import realize
from tiga.paging.passes import kernel_pass

PROGRAMS = [
    lambda: program(lambda src, dst, edge: src.x),
    lambda: program(lambda src, dst, edge: src.x * edge.w[:, None], tg.max(empty=0)),
    lambda: program(lambda src, dst, edge: src.x - dst.y, tg.mean(), lambda dst, m: m + dst.y),
    lambda: program(lambda src, dst, edge: edge.w, tg.sum(deterministic=True)),
]


def random_call(random, folder):
    """Each array is in memory or in a file. Some rows are empty, and some too long for a page."""
    nodes = int(random.choice([40, 3000, 30_000]))
    degrees = random.integers(0, random.choice([2, 12]), nodes)
    degrees[random.integers(nodes)] = random.choice([0, 20_000])
    reach = random.choice([20, nodes])
    columns = (
        np.arange(nodes).repeat(degrees) + random.integers(reach, size=degrees.sum())
    ) % nodes

    def somewhere(name, array):
        np.save(folder / f"{name}.npy", array)
        return tg.open_array(folder / f"{name}.npy") if random.random() < 0.7 else array

    offsets = somewhere("offsets", np.r_[0, degrees.cumsum()])
    graph = tg.Graph.from_csr(offsets, somewhere("columns", columns), num_src=nodes)
    x, y = (somewhere(name, random.random((nodes, 4))) for name in "xy")
    return graph, {"x": x}, {"y": y}, {"w": somewhere("w", random.random(len(columns)))}


def stated(layer):
    lines = [x.message for x in layer.diagnostics]
    return [line for line in lines if not line.startswith(("time", "backend"))]


def test_the_pages_buffers_and_bytes_of_a_plan_are_those_of_its_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_NUM_THREADS", "2")
    tune(smallest_own_page=0, work_per_own_page=100_000, most_in_use=0)
    seen = set()
    for seed in range(80):
        random = np.random.default_rng(seed)
        (folder := tmp_path / str(seed)).mkdir()
        call, layer = random_call(random, folder), PROGRAMS[seed % len(PROGRAMS)]()
        forced = [None, None, None, PANELS, SHUFFLE][seed % 5]  # these win only on larger graphs
        tune(strategy=None if isinstance(call[1]["x"], np.ndarray) else forced, widest_panel=2)
        memory = {"ram": int(random.choice([300_000, 900_000, 4_000_000, 60_000_000]))}
        with tg.execution(memory=memory, eviction="lru", spill_dir=folder) as scope:
            result = layer(*call)
            forecast = stated(layer)
            assert "not run yet" in layer.explain() and scope.traffic.bytes_written == 0
            scope.memory.ram.peak = scope.traffic.bytes_read = 0
            realize([result.node])
            assert stated(layer) == forecast, seed
        ((_, report),) = layer.last_variant.observer.reports
        plan, measured = report.plan, scope.memory_report()
        assert measured["bytes_written"] == report.bytes_written, seed
        if plan.workload.locality:  # the survey has read some columns, and taken memory for them
            assert 0 <= measured["bytes_read"] - report.bytes_read <= 4 * memory["ram"] // 14, seed
            assert (
                plan.nbytes <= measured["peak_bytes"]["ram"] <= max(plan.nbytes, memory["ram"] / 2)
            )
        else:
            assert measured["bytes_read"] == report.bytes_read, seed
            assert measured["peak_bytes"]["ram"] == plan.nbytes, seed
        seen |= {plan.strategy, plan.driver, bool(report.split_rows)}
    assert seen == {*PLANS, PANELS, "one page", "in turn", "side by side", True, False}


def test_a_torch_call_s_plan_can_be_printed_without_running_it(tmp_path):
    tg.save(tg.Graph.regular(50_000, 8), tmp_path / "g.gfg")
    layer, x = PROGRAMS[0](), torch.ones(50_000, 4)
    call = {"graph": tg.load(tmp_path / "g.gfg"), "src": {"x": x}, "dst": {}}
    with tg.execution(memory={"ram": "1MiB"}):
        text = layer.plan(**call)
        assert "not run yet" in text and "time:" not in text
        layer(**call)
    assert all(line in text for line in stated(layer))
    assert int(re.search(r"(\d+) pages", text)[1]) > 1


@pytest.mark.parametrize("order", "CF")
def test_a_result_too_large_to_hold_is_planned_as_saved_and_no_field_is_read(order, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((40_000, 32), order=order))
    layer, graph = PROGRAMS[0](), tg.Graph.regular(40_000, 2)
    with tg.execution(memory={"ram": "2MiB"}) as scope:
        result = layer(graph, {"x": tg.open_array(tmp_path / "x.npy")}, {})
        assert "9.8 MiB written" in layer.explain()
        assert scope.traffic.bytes_read < 1 << 20 and scope.traffic.bytes_written == 0
        result.save(tmp_path / "out.npy")
    assert (np.load(tmp_path / "out.npy") == 2).all()


def test_a_plan_is_no_call():
    layer = PROGRAMS[0]()
    layer(tg.Graph.regular(9, 2), {"x": np.ones(9)}, {}).realize()
    before = layer.explain()
    assert "not run yet" in layer.plan(tg.Graph.regular(5, 1), {"x": np.ones((5, 2))}, {})
    assert layer.explain() == before


def test_a_prepared_call_is_planned_again_when_its_field_leaves_memory(tmp_path):
    graph = tg.Graph.from_csr(np.arange(101) * 4, np.arange(400) * 250, num_src=100_000)
    with tg.execution(memory={"ram": "8MiB"}, spill_dir=tmp_path):
        x = (tg.ones((100_000, 8)) + tg.tensor(np.ones(8, np.float32))).realize()
        prepared = PROGRAMS[0]().prepare(graph, {"x": x}, {})
        prepared(), prepared(), x.spill()
        other = (tg.ones((100_000, 15)) + tg.tensor(np.ones(15, np.float32))).realize()
        assert (prepared().to_numpy() == 8).all() and other.shape


@pytest.fixture(scope="module")
def matrix():
    random, nodes = np.random.default_rng(0), 60_000
    columns, weights = random.integers(nodes, size=nodes * 8), random.random(nodes * 8) / 4
    return csr_array((weights, columns, np.arange(nodes + 1) * 8), (nodes, nodes))


@pytest.fixture
def stored(matrix, tmp_path):
    whole = tg.Graph.from_csr(matrix.indptr, matrix.indices)
    tg.save(whole, tmp_path / "g.gfg", fields={"edge": {"w": matrix.data}})
    return tg.load(tmp_path / "g.gfg")


@pytest.mark.parametrize("budget", ["64MiB", "4MiB", "700KiB"])
def test_a_loop_is_planned_twice_at_the_most(matrix, stored, budget, tmp_path, monkeypatch):
    plans, uncached, expected = [], kernel_pass._choose.__wrapped__, np.ones(matrix.shape[0])
    monkeypatch.setattr(kernel_pass, "_choose", lambda *x: plans.append(x) or uncached(*x))
    with tg.execution(memory={"ram": budget}, eviction="lru", spill_dir=tmp_path):
        start, layer, fields = tg.from_numpy(expected), Weighted(), stored.fields("edge")
        found = tg.repeat(start, lambda x: layer(stored, {"x": x}, {}, fields), iterations=100)
        found = found.to_numpy()
    for _ in range(100):
        expected = matrix @ expected
    np.testing.assert_allclose(found, expected, 1e-10)
    assert 1 <= len(plans) <= 2


def python_calls(function):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("array", [np.asarray, torch.from_numpy, tg.tensor])
def test_what_repeats_takes_few_python_calls(array):
    graph = tg.Graph.from_csr(np.arange(101) * 4, np.arange(400) % 100)
    layer, x, edge = Weighted(), array(np.ones(100)), {"w": array(np.ones(400))}

    def call():
        result = layer(graph, {"x": x}, {}, edge)
        return result if torch.is_tensor(result) else result.realize()

    def loop(steps):
        start = tg.ones(100, dtype=tg.float64)
        return tg.repeat(
            start, lambda x: layer(graph, {"x": x}, {}, edge), iterations=steps
        ).realize

    prepared = layer.prepare(graph, {"x": x}, {}, edge)
    call(), prepared(), loop(3)()
    assert python_calls(call) <= 300
    for _ in range(4):  # a Torch call is bound meanwhile
        call()
    assert python_calls(call) <= (150 if array is torch.from_numpy else 300)
    assert python_calls(prepared) <= 50
    assert python_calls(loop(110)) - python_calls(loop(10)) <= 50 * 100


def test_threads_that_join_a_scope_each_get_the_plan_that_one_alone_does(matrix, stored, tmp_path):
    np.save(tmp_path / "x.npy", x := np.random.default_rng(1).random((matrix.shape[0], 4)))
    is_together = threading.Barrier(6)

    def job(scope, together):
        with scope:
            if together:
                is_together.wait(30)
            layer = program(lambda src, dst, edge: src.x * edge.w[:, None])
            fields = {"x": tg.open_array(tmp_path / "x.npy")}, {}, stored.fields("edge")
            np.testing.assert_allclose(layer(stored, *fields).sum(0), (matrix @ x).sum(0))
            return plan_of(layer), layer.schedules[0].row_tile

    scope = tg.execution(memory={"ram": "1500KiB"}, eviction="lru", spill_dir=tmp_path)
    strategy, rows = job(scope, together=False)
    with ThreadPoolExecutor(6) as threads:
        for each in [threads.submit(job, scope, True) for _ in range(6)]:
            assert each.result() == (strategy, pytest.approx(rows, 0.02))
    assert 1000 << 10 < scope.memory_report()["peak_bytes"]["ram"] <= 1500 << 10


def test_prepared_and_plain_calls_take_turns():
    graph, x = tg.Graph.regular(100_000, 4), np.ones(100_000, np.float32)
    scope, totals = tg.execution(memory={"ram": "8MiB"}), []

    def job(is_prepared):
        with scope:
            layer = PROGRAMS[0]()
            call = layer.prepare(graph, {"x": x}, {}) if is_prepared else None
            results = (call() if call else layer(graph, {"x": x}, {}) for _ in range(50))
            totals.append(sum(each.to_numpy()[0] for each in results))

    threads = [threading.Thread(target=job, args=[n % 2], daemon=True) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert totals == [200] * 3


def test_tasks_can_share_a_scope():
    scope = tg.execution(memory={"ram": "8MiB"})

    async def job():
        with scope:
            await asyncio.sleep(0)
            return tg.ones(1000).cumsum(0).realize()

    async def both():
        return await asyncio.gather(job(), job())

    kept = asyncio.run(both())
    assert scope.memory_report()["live_bytes"]["ram"] == 4000 * len(kept)
