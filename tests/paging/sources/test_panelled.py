"""A result that stays in its column panels is like any other value on disk."""

import pickle
from functools import partial

import numpy as np
import pytest

import tiga as tg
from tests.messages.support import PANELS, plan_of, program
from tests.paging.sources.support import BUDGET, NODES, SCATTERED, WIDTH, graph_of, whole_features
from tests.paging.support import tune
from tiga.paging.passes.panelled import Panelled
from tiga.paging.passes.segments import Segments
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope

X = whole_features()
EXPECTED = SCATTERED @ X


def segments_of(array, over=None):
    new_block = partial(Block.on_disk, current_scope().memory)
    (segments := Segments(array.shape, array.dtype, new_block, over)).write(0, array)
    return segments


@pytest.mark.parametrize(
    ("shape", "axis", "cuts"),
    [
        ((30_000, 11), 1, [4, 8]),
        ((500, 3, 7), 2, [1, 6]),
        ((500, 3, 7), 1, [2]),
        ((5, 30_000), 1, [20_000]),
    ],
)
def test_any_range_is_read_and_written(shape, axis, cuts):
    random = np.random.default_rng(0)
    whole = random.random(shape)
    panelled = Panelled(list(map(segments_of, np.split(whole, cuts, axis))), shape, axis)
    for turn, (begin, end) in enumerate(
        np.sort(random.integers(whole.size, size=(30, 2))).tolist()
    ):
        end = end if turn % 3 else min(end, begin + turn)
        panelled.read(begin, out := np.empty(end - begin))
        assert np.array_equal(out, whole.ravel()[begin:end])
        whole.reshape(-1)[begin:end] = out = random.random(end - begin)
        panelled.write(begin, out)
    assert np.array_equal(panelled.whole(), whole)


@pytest.mark.parametrize("length", [100, 3_000_000, 3_300_000, 20_000_000])
def test_segments_take_over_what_suits_them(length):
    old = segments_of(np.zeros(3_000_000, np.float32))
    values = np.arange(length, dtype=np.float32)
    assert np.array_equal(segments_of(values, old).whole(), values)
    assert old.rows(5, 6) == (5 if length > 100 else 0)


@pytest.fixture
def scope(tmp_path):
    np.save(tmp_path / "x.npy", X)
    tune(strategy=PANELS)
    with tg.execution(memory={"ram": BUDGET}, eviction="lru", spill_dir=tmp_path) as scope:
        yield scope


def summed(x):
    result = (layer := program(lambda src, dst, edge: src.x))(graph_of(SCATTERED), {"x": x}, {})
    result.realize()
    assert plan_of(layer) == PANELS
    return result


def test_it_is_written_once_and_removed_with_its_tensor(scope, tmp_path):
    result = summed(tg.open_array(tmp_path / "x.npy"))
    report = scope.memory_report()
    assert report["bytes_written"] < X.nbytes + 1.5 * EXPECTED.nbytes
    assert report["live_bytes"]["nvme"] == EXPECTED.nbytes and "on disk" in repr(result)
    del result
    assert scope.memory_report()["live_bytes"]["nvme"] == 0


def test_a_disk_budget_need_hold_it_only_once(tmp_path):
    np.save(tmp_path / "x.npy", X)
    tune(strategy=PANELS)
    memory = {"ram": BUDGET, "nvme": int(1.75 * EXPECTED.nbytes)}
    with tg.execution(memory=memory, eviction="lru", spill_dir=tmp_path):
        assert np.array_equal(summed(tg.open_array(tmp_path / "x.npy")), EXPECTED)


def test_everything_reads_it(scope, tmp_path):
    result, index = summed(tg.open_array(tmp_path / "x.npy")), np.array([NODES - 1, 5, 20_001, 5])
    assert np.array_equal(summed(result), SCATTERED @ EXPECTED)
    tune(strategy=None)
    assert np.array_equal(result[tg.tensor(index)], EXPECTED[index])
    assert np.array_equal(result[7::1000, 3:20], EXPECTED[7::1000, 3:20])
    assert np.array_equal((result @ tg.ones((WIDTH, 2)))[:, 0], EXPECTED.sum(1))
    assert np.array_equal(pickle.loads(pickle.dumps(result)), EXPECTED)
    result.save(tmp_path / "y.npy")
    assert np.array_equal(np.load(tmp_path / "y.npy"), EXPECTED)
    assert scope.memory_report()["peak_bytes"]["ram"] <= BUDGET


def test_heads_and_edge_gradients_stay_in_panels_too(scope, tmp_path):
    np.save(tmp_path / "e.npy", np.ones((SCATTERED.nnz, 8, 4), np.float32))
    np.save(tmp_path / "x.npy", heads := X.reshape(NODES, 8, 4))
    x, e = (tg.open_array(tmp_path / f"{name}.npy", requires_grad=True) for name in "xe")
    layer = program(lambda src, dst, edge: src.x * edge.e)
    result = layer(graph_of(SCATTERED), {"x": x}, {}, {"e": e}).realize()
    assert np.array_equal(result, EXPECTED.reshape(heads.shape))
    assert np.array_equal(tg.autograd.grad(result.sum(), e).realize(), heads[SCATTERED.indices])


def test_one_kernel_reads_many(scope, tmp_path):
    results = [summed(tg.open_array(tmp_path / "x.npy")) for _ in range(12)]
    assert np.array_equal(sum(results).sum(1), 12 * EXPECTED.sum(1))
