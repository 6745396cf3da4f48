"""Pages that each go to one thread give what shared pages give."""

import gc
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import tiga as tg
from tests.paging.support import tune
from tests.robustness.programs import Weighted
from tiga.kernels import threads
from tiga.kernels.c import runner
from tiga.paging.passes import loop_cache
from tiga.paging.passes.drivers.page_order import PageOrder

NODES = 2000


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setenv("TIGA_NUM_THREADS", "3")
    tune(smallest_own_page=0, work_per_own_page=20_000)


@pytest.fixture(scope="module")
def matrix():
    """With empty rows, and two neighbouring rows that no page can hold."""
    random = np.random.default_rng(0)
    degrees = random.integers(0, 30, NODES)
    degrees[700:702] = 9000
    columns = random.integers(NODES, size=degrees.sum())
    weights = random.random(len(columns))
    return csr_array((weights, columns, np.r_[0, degrees.cumsum()]), (NODES, NODES))


@pytest.fixture
def graph(matrix, tmp_path):
    whole = tg.Graph.from_csr(matrix.indptr, matrix.indices)
    tg.save(whole, tmp_path / "g.gfg", fields={"edge": {"w": matrix.data}})
    return tg.load(tmp_path / "g.gfg")


@pytest.fixture(scope="module")
def x():
    return np.random.default_rng(1).random(NODES)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("paging", [{}, {"prefetch": False, "page_rows": 1500}])
def test_a_loop_on_kept_offsets_has_the_bits_of_single_calls(
    matrix, graph, x, dtype, paging, monkeypatch
):
    monkeypatch.setattr(loop_cache, "index_dtype", lambda _: np.dtype(dtype))
    monkeypatch.setattr(runner, "_WORK_PER_THREAD", 100)

    def step(x):
        return Weighted()(graph, {"x": x}, {}, graph.fields("edge"), **paging)

    start = expected = tg.from_numpy(x)
    for _ in range(4):
        x, expected = matrix @ x, step(expected).realize()
    assert_allclose(expected.to_numpy(), x, 1e-12)
    with tg.execution(memory={"ram": "64MiB"}):
        found = tg.repeat(start, step, iterations=4).to_numpy()
    assert_array_equal(found, expected.to_numpy())


def test_results_and_totals_are_right_and_the_same_each_time(matrix, graph, x):
    program, totals = Weighted(), set()
    for _ in range(5):
        result = program(graph, {"x": x}, {}, graph.fields("edge"))
        totals.add(result.sum().item())
        assert_allclose(result.to_numpy(), matrix @ x, 1e-12)
    assert "4 side by side, 2 rows split" in program.explain()
    assert list(totals) == [pytest.approx((matrix @ x).sum(), 1e-12)]


def test_a_file_gets_its_pages_in_order(matrix, graph, x, tmp_path):
    program = Weighted()
    program(graph, {"x": x}, {}, graph.fields("edge")).save(tmp_path / "y.npy")
    assert "side by side" in program.explain()
    assert_allclose(np.load(tmp_path / "y.npy"), matrix @ x, 1e-12)


def test_a_scan_and_its_gradients_have_the_bits_of_shared_pages(graph, x):
    class Decay(tg.Reducer):
        def identity(self):
            return 0.0

        def combine(self, left, right):
            return 0.5 * left + right

    def run(prefetch):
        program, weights = Weighted(), graph.fields("edge", requires_grad=True)
        program.reducer, source = Decay(), tg.tensor(x, requires_grad=True)
        result = program(graph, {"x": source}, {}, weights, prefetch=prefetch)
        gradient = tg.autograd.grad(result.sum(), weights["w"])
        return result.to_numpy(), gradient.to_numpy(), program.explain().count("side by side")

    (*ours, beside), (*shared, none) = run(True), run(False)
    assert beside > 1
    assert not none
    for pair in zip(ours, shared, strict=True):
        assert_array_equal(*pair)


def test_damage_that_any_thread_finds_is_raised_and_frees_the_pages(graph, x, tmp_path):
    with (tmp_path / "g.gfg" / "field_0.bin").open("r+b") as file:
        file.seek(300_000)
        file.write(b"damage")
    with tg.execution(memory={"ram": "8MiB"}) as scope:
        with pytest.raises(ValueError, match="fails its checksum"):
            Weighted()(graph, {"x": x}, {}, graph.fields("edge")).realize()
        gc.collect()
        assert scope.memory_report()["live_bytes"]["ram"] == 0


def test_a_pass_leaves_no_cycle_that_holds_its_result(graph, x):
    gc.disable()
    try:
        with tg.execution(memory={"ram": "8MiB"}) as scope:
            Weighted()(graph, {"x": x}, {}, graph.fields("edge")).realize()
            assert scope.memory_report()["live_bytes"]["ram"] == 0
    finally:
        gc.enable()


def test_the_totals_of_all_threads_count_against_the_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_NUM_THREADS", "8")
    tune(work_per_own_page=1 << 26)
    np.save(tmp_path / "x.npy", np.ones((200, 1 << 14), np.float32))
    with tg.execution(memory={"ram": "24MiB"}):
        x = tg.open_array(tmp_path / "x.npy")
        assert_array_equal(x.sum(0) + (x * x).sum(0) + (x * x * x).sum(0), 600)


def test_a_kernel_too_costly_for_a_block_of_edges_shares_its_pages(matrix, graph, x):
    tune(work_per_own_page=1000)
    assert_allclose(Weighted()(graph, {"x": x}, {}, graph.fields("edge")), matrix @ x, 1e-12)


def run_in_order(count, work, *sizes):
    turns, items = PageOrder(), iter(range(1, count + 1))
    turns.run(lambda slot: next(items, None), lambda _, *at: work(turns, *at), *sizes)


def test_spare_threads_join_when_the_others_wait():
    seen = set()
    run_in_order(30, lambda _, turn, slot: (seen.add(slot), time.sleep(0.01)), 3, 1)
    assert seen == {0, 1, 2}


def test_ctrl_c_before_the_caller_has_a_page_stops_the_helpers(monkeypatch):
    pool, done = threads.pool("kernel", 2), []

    def submit(*arguments):
        if done.append("submitted") or len(done) > 1:
            raise KeyboardInterrupt
        return pool.submit(*arguments)

    monkeypatch.setattr(threads, "pool", lambda *_: SimpleNamespace(submit=submit))
    with pytest.raises(KeyboardInterrupt):
        run_in_order(3000, lambda *_: (time.sleep(0.01), done.append("turn")), 3, 3)
    assert done.count("turn") < 3000


def test_an_error_releases_the_pages_that_wait_for_it():
    is_waiting, finished = threading.Event(), []

    def work(turns, turn, slot):
        if turn == 0:
            assert is_waiting.wait(30)
            raise KeyError(turn)
        is_waiting.set()
        turns.wait_for(turn - 1)
        finished.append(turn)

    with pytest.raises(KeyError):
        run_in_order(9, work, 3, 3)
    assert not finished


def test_a_busy_pool_keeps_nothing_of_an_abandoned_errand():
    pool, release = threads.pool("test", 1), threading.Event()
    first, data = threads.Errand(pool, release.wait), np.ones(1)
    queued, reference = threads.Errand(pool, data.sum), weakref.ref(data)
    threads.outlast([queued])
    del data
    is_freed = reference() is None
    release.set()
    assert is_freed and first.result()
