"""Scattered rows of every kind of source, against NumPy's indexing."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.storage.stores import flip_bit, write_store
from tests.storage.test_row_sources import SOURCES, VALUES, npy
from tiga.kernels.threads import run_tasks
from tiga.kernels.toolchain import routine
from tiga.paging.caching.lines import CacheMemory
from tiga.paging.caching.row_cache import RowCache
from tiga.storage.budgets import KiB, MiB
from tiga.storage.files.handles import opened
from tiga.storage.formats.arrays import array_writer
from tiga.storage.formats.gfg import Store
from tiga.storage.formats.snapshots import open_snapshot
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope, ram_budget
from tiga.storage.rows import Formula, InMemory, Window

VISITING = Path(__file__).with_name("visiting.c")


def in_store(folder, values):
    path = write_store(folder / "g.gfg", [0] * (len(values) + 1), [], fields={("dst", "x"): values})
    return Store(path).fields["dst"]["x"]


def in_snapshot(folder, values):
    with array_writer(folder / "x", values.shape, values.dtype) as sink:
        sink.write(0, values)
    return open_snapshot(folder / "x")


def spilled(folder, values):
    block = Block.on_disk(current_scope().memory, values.shape, values.dtype)
    block.write(0, values)
    return block


FILES = [in_store, in_snapshot, npy, spilled]


def random_values(rng, rows, width, dtype):
    return rng.integers(0, 127, (rows, width), np.uint8).astype(dtype)


def visit(cache, starts, length, threads):
    """The rows that cursors show from each start on."""
    source = cache.source
    parts = np.array_split(starts, 4 * threads)
    outs = [np.empty((len(part) * length, *source.shape[1:]), source.dtype) for part in parts]
    with cache.cursors(threads) as cursors:
        copy = routine(VISITING, "copy_runs")
        run_tasks(
            lambda i, thread: copy(cursors[thread], parts[i], len(parts[i]), length, outs[i]),
            len(parts),
            threads,
        )
    return np.concatenate(outs)


def check_random_use(source, values, rng, room, threads, count):
    cache, rows = RowCache(source, room), len(values)
    for _ in range(3):
        index = (rng.random(rng.integers(count)) ** rng.choice([1, 4]) * rows).astype("i4")
        assert_array_equal(cache.take(index, threads=threads), values[index], strict=True)
        length = rng.integers(1, min(rows, 700) + 1)
        starts = rng.integers(rows - length + 1, size=max(count // length, 1))
        expected = values[(starts[:, None] + np.arange(length)).ravel()]
        assert_array_equal(visit(cache, starts, length, threads), expected)


def bytes_read_by(work):
    before = current_scope().traffic.bytes_read
    work()
    return current_scope().traffic.bytes_read - before


@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_source(kind, tmp_path):
    source, rng = SOURCES[kind](tmp_path), np.random.default_rng(0)
    for shape, room in ((VALUES.shape, 100 * KiB), ((VALUES.size,), MiB)):
        check_random_use(source.reshape(shape), VALUES.reshape(shape), rng, room, 2, 300)


@pytest.mark.parametrize("seed", range(32))
def test_any_shape_budget_and_threads(seed, tmp_path):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["u1", "f2", "i4", "i8", "c16"]))
    width = rng.choice([1, 1, 3, 16, 100, 128, 1500])
    values = random_values(
        rng, int(rng.uniform(0.2, 1) * MiB) // width // dtype.itemsize, width, dtype
    )
    source, skipped = FILES[seed % 4](tmp_path, values), int(rng.choice([0, 1, 7]))
    source = Window(source, values[skipped:].shape, skipped * int(width))
    budget = int(rng.choice([128 * KiB, MiB, 16 * MiB]))
    with ram_budget(budget) as scope:
        room = int(rng.choice([0, 300, 20 * KiB, 300 * KiB, budget]))
        threads = rng.integers(1, 2 + 4 * (budget > 128 * KiB))
        count = min(20_000 if budget > MiB else 2000, 2 * len(values))
        check_random_use(source, values[skipped:], rng, room, int(threads), count)
    assert scope.memory.ram.used == 0


@pytest.mark.parametrize("make", FILES)
def test_the_python_back_end_takes_rows_without_c(make, tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    monkeypatch.delattr("tiga.paging.caching.row_cache.routine")
    rng = np.random.default_rng(0)
    values = random_values(rng, 30_000, 3, "i4")
    source = make(tmp_path, values)
    with ram_budget(256 * KiB):
        for count in (1, 10, 5000):
            index = rng.integers(len(values), size=count, dtype="i4")
            assert_array_equal(RowCache(source, KiB).take(index), values[index], strict=True)


def test_a_source_that_another_thread_restores_as_a_take_begins(tmp_path, monkeypatch):
    values = random_values(np.random.default_rng(0), 5000, 16, "i4")
    memory, stored = current_scope().memory, in_store(tmp_path, values)
    block, lines = Block(memory, values.shape, values.dtype, stored=stored), CacheMemory.lines
    monkeypatch.setattr(CacheMemory, "lines", lambda *args: (lines(*args), block.restore())[0])
    index = np.array([4000, 7, 2000])
    assert_array_equal(RowCache(block, 100 * KiB).take(index), values[index])


def test_threads_that_fight_for_a_few_slots(tmp_path):
    rng = np.random.default_rng(0)
    values = random_values(rng, 64, 64, "i8")
    cache = RowCache(npy(tmp_path, values), 3000)
    indices = rng.integers(64, size=(8, 20_000))
    with ThreadPoolExecutor(4) as pool:
        for index, found in zip(indices, pool.map(cache.take, indices), strict=True):
            assert np.array_equal(found, values[index])


@pytest.mark.parametrize("shape", [(0, 3), (5, 0)])
def test_a_source_with_no_bytes(shape, tmp_path):
    index = np.arange(shape[0])
    assert RowCache(npy(tmp_path, np.zeros(shape)), MiB).take(index).shape == shape


@pytest.mark.parametrize("dtype", ["i4", "i8"])
@pytest.mark.parametrize("make", [npy, lambda _, values: InMemory(values)])
def test_rows_outside_are_refused(make, dtype, tmp_path):
    cache = RowCache(make(tmp_path, np.arange(10, 20, dtype=dtype)), MiB)
    with cache.cursors(1) as cursors:
        found = [routine(VISITING, "integer")(cursors[0], row) for row in (-1, 0, 9, 10, 2**62)]
    assert found == [-1, 10, 19, -1, -1]
    for row in (-1, 10):
        with pytest.raises(IndexError, match=f"index {row} is outside"):
            cache.take(np.array([3, row]))


def test_a_formula_far_larger_than_any_memory():
    cache = RowCache(Formula(2**59, np.dtype("i8"), lambda at: at ^ 5), 64 * KiB)
    index = np.random.default_rng(0).integers(2**59, size=50)
    assert_array_equal(cache.take(index), index ^ 5)
    assert_array_equal(visit(cache, index, 1, 2), index ^ 5)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    values = random_values(np.random.default_rng(0), 8192, 128, "f4")
    return in_store(tmp_path_factory.mktemp("features"), values), values


def test_the_rows_most_used_stay_and_a_sweep_does_not_push_them_out(features):
    source, rng = features[0], np.random.default_rng(0)
    cache, hot = RowCache(source, source.nbytes // 8), rng.choice(8192, 400, replace=False)
    for _ in range(12):
        cache.take(np.concatenate([hot, rng.integers(8192, size=400)]))
    cache.take(np.arange(8192))
    assert bytes_read_by(lambda: cache.take(hot)) < 40 * 2 * KiB


def test_a_miss_reads_little_more_than_its_row(features):
    cache, rng = RowCache(features[0], 0), np.random.default_rng(0)
    cache.take(np.array([0]))
    for count in (10, 300, 1000):
        index = rng.integers(8192, size=count)
        assert bytes_read_by(lambda: cache.take(index)) <= 12 * count * 512  # noqa: B023


def test_one_sweep_serves_many_batches(features):
    source, values = features
    indices = np.random.default_rng(0).integers(8192, size=(20, 900))
    outs = np.empty((20, 900, 128), "f4")
    read = bytes_read_by(lambda: RowCache(source, 0).take_all(list(indices), list(outs)))
    assert_array_equal(outs, values[indices])
    assert read < 1.02 * source.nbytes


@pytest.mark.parametrize(
    ("make", "buffer"), [(in_store, None), (in_store, 8 * KiB), (in_snapshot, None)]
)
def test_a_large_block_is_read_whole_only_once(make, buffer, tmp_path):
    cache = RowCache(make(tmp_path, np.arange(2**18, dtype="i4")), 128 * KiB, buffer)
    starts = np.random.default_rng(0).integers(2**18, size=200)
    assert bytes_read_by(lambda: visit(cache, starts, 1, 1)) < MiB + 200 * 4 * KiB


def test_it_gives_its_memory_to_other_work_and_starts_again(features):
    source, values = features
    index = np.arange(0, 8192, 16)
    with ram_budget(MiB) as scope:
        cache = RowCache(source, 768 * KiB)
        cache.take(index)
        assert scope.memory.ram.used > 700 * KiB
        assert bytes_read_by(lambda: cache.take(index)) == 0
        with scope.memory.reserve(900 * KiB, "other work"):
            assert scope.memory.disk.used == 0
            assert_array_equal(cache.take(index), values[index])
        with scope.memory.workspace("a loader") as work:
            cache.pin(work, 1)
            assert scope.memory.available() == MiB - scope.memory.ram.used < MiB
        cache.close()
        assert scope.memory.ram.used == 0


@pytest.mark.parametrize("room", [0, 64 * KiB])
@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize(("make", "width"), [(in_store, 1), (in_store, 64), (in_snapshot, 64)])
def test_damage_is_found_and_named(make, width, was_read, room, tmp_path):
    values = np.arange(2**17, dtype="i8").reshape(-1, width)
    source = make(tmp_path, values)
    cache, row, path = RowCache(source, room), len(values) // 2 + 9, source.data.file.path
    if was_read:  # so that the checksums of its block's sectors are known
        cache.take(np.array([row + 8 * KiB // source.row_bytes]))
    flip_bit(path, source.data.origin + row * source.row_bytes)
    for use in (cache.take, lambda index: visit(cache, index, 1, 2)):
        with pytest.raises(ValueError, match=f"{path} is damaged: block"):
            use(np.array([1, row]))
        assert_array_equal(use(np.array([2, 1])), values[[2, 1]])
    os.truncate(path, 5000)
    with pytest.raises(ValueError, match=f"{path} is truncated"):
        cache.take(np.array([len(values) - 1]))


@pytest.mark.parametrize("damaged", [100, 30_000])
def test_damage_beside_a_small_buffer_is_never_taken_for_good(damaged, tmp_path):
    source = in_store(tmp_path, np.arange(2**16, dtype="i4"))
    flip_bit(source.data.file.path, 4 * damaged)
    cache = RowCache(source, 64 * KiB, read_buffer=8 * KiB)
    for row in (15_000, damaged):
        with pytest.raises(ValueError, match="damaged: block 0"):
            cache.take(np.array([row]))


def test_a_damaged_table_of_checksums_is_found(tmp_path):
    source = in_store(tmp_path, np.ones((100, 64)))
    flip_bit(source.data.table.path, 100)
    with pytest.raises(ValueError, match="xxh3"):
        RowCache(source, 0).take(np.array([0]))


def test_a_file_without_checksums_must_not_change(tmp_path):
    cache = RowCache(npy(tmp_path, np.ones((100, 64))), MiB)
    cache.take(np.array([1]))
    flip_bit(tmp_path / "x.npy", 9000)
    for row in (1, 50):
        with pytest.raises(ValueError, match=r"x\.npy has changed"):
            cache.take(np.array([row]))


def test_an_error_of_the_system_names_the_file(tmp_path):
    source = npy(tmp_path, np.ones((100, 64)))
    with opened(tmp_path, os.O_RDONLY) as unreadable:
        os.dup2(unreadable, source.data.descriptor)
    source.data.require_unchanged = lambda: None
    with pytest.raises(OSError, match=r"x\.npy"):
        RowCache(source, MiB).take(np.array([1]))


def test_ctrl_c_passes_through_c_and_frees_the_buffers():
    def interrupted(at):
        raise KeyboardInterrupt

    with ram_budget(MiB) as scope:
        cache = RowCache(Formula(10**6, np.dtype("i8"), interrupted), 0)
        with pytest.raises(KeyboardInterrupt):
            visit(cache, np.arange(9), 1, 2)
        assert scope.memory.available() == MiB


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="it cannot drop a file's pages")
@pytest.mark.parametrize("count", [50, 3000], ids=["scattered", "streamed"])
def test_a_file_that_the_system_has_dropped(features, count):
    source, values = features
    os.posix_fadvise(source.data.file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    index, out = np.random.default_rng(0).integers(8192, size=count), np.empty((count, 128), "f4")
    assert bytes_read_by(lambda: RowCache(source, MiB).take(index, out)) < 12 * out.nbytes
    assert_array_equal(out, values[index])


def test_rows_that_are_taken_one_by_one_fill_every_slot(tmp_path):
    cache = RowCache(npy(tmp_path, np.ones((500, 128))), 68 * KiB)
    for row in range(60):
        cache.take(np.array([row]))
    assert bytes_read_by(lambda: cache.take(np.arange(60))) == 0
