import os

import numpy as np
import pytest

from tiga.paging.sorting.external import Sorter
from tiga.paging.topology.degrees import DegreeCounter
from tiga.storage.budgets import UNLIMITED, KiB, MiB
from tiga.storage.memory.buffers import BufferManager

INT64 = np.iinfo(np.int64)
POSITION = [((), np.dtype(np.int32))]

KEYS = {
    "uniform": lambda rng, n: rng.integers(0, 50_000, n).astype(np.int32),
    "all of int64": lambda rng, n: rng.integers(INT64.min, INT64.max, n, endpoint=True),
    "ends of int64": lambda rng, n: rng.choice([INT64.min, -1, 0, 1, INT64.max], n),
    "all equal": lambda rng, n: np.full(n, -7),
    "ascending": lambda rng, n: np.arange(n) // 3,
    "descending": lambda rng, n: -(np.arange(n) // 3),
    "half in order": lambda rng, n: np.where(np.arange(n) % 2, np.arange(n), rng.integers(0, n, n)),
    "power law": lambda rng, n: rng.zipf(1.2, n),
    "every magnitude": lambda rng, n: rng.integers(0, INT64.max, n) >> rng.integers(0, 63, n),
    "one outlier": lambda rng, n: np.append(rng.integers(0, 1000, n - 1), INT64.min),
}


def sort(memory, budget, keys, *payloads, pieces=7, expected=None):
    columns = [(each.shape[1:], each.dtype) for each in payloads]
    with Sorter(memory, budget, columns, "the test", expected) as sorter:
        for record in zip(*(np.array_split(a, pieces) for a in (keys, *payloads)), strict=True):
            sorter.add(*record)
        chunks = [[each.copy() for each in chunk] for chunk in sorter.sorted()]
    return [np.concatenate(column) for column in zip(*chunks, strict=True)]


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize(
    ("count", "budget"),
    [(1, UNLIMITED), (30_000, 64 * KiB), (400_000, UNLIMITED), (900_000, 16 * MiB)],
)
def test_is_a_stable_sort_within_its_budget(kind, count, budget, tmp_path):
    keys = KEYS[kind](np.random.default_rng(0), count)
    memory = BufferManager({"ram": budget}, spill_dir=tmp_path)
    found_keys, order = sort(memory, budget, keys, np.arange(count, dtype=np.int32))
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(found_keys, keys[order])
    assert found_keys.dtype == np.int64
    assert (memory.disk.peak == 0) == (budget == UNLIMITED)
    assert memory.ram.used == memory.disk.used == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("budget", [64 * KiB, UNLIMITED])
@pytest.mark.parametrize(
    "columns",
    [[], [((1000,), "f4")], [((), "?"), ((3,), "f2"), ((0,), "f4"), ((), "c16"), ((2, 2), "i8")]],
)
def test_carries_any_columns(columns, budget):
    rng = np.random.default_rng(1)
    keys = rng.integers(-50, 50, 700)
    payloads = [rng.integers(0, 3, (700, *shape)).astype(dtype) for shape, dtype in columns]
    found = sort(BufferManager({"ram": budget}), budget, keys, *payloads)
    order = np.argsort(keys, kind="stable")
    for column, given in zip(found, (keys, *payloads), strict=True):
        np.testing.assert_array_equal(column, given[order])


@pytest.mark.parametrize("expected", [None, 10, 1000])
def test_allocates_by_need(expected):
    memory = BufferManager({})
    (keys,) = sort(memory, UNLIMITED, np.arange(1000)[::-1], expected=expected)
    np.testing.assert_array_equal(keys, np.arange(1000))
    assert memory.ram.peak < 64 * KiB


def test_nothing_in_nothing_out():
    assert sort(BufferManager({}), MiB, np.arange(0)) == []


def test_hundreds_of_runs_hold_no_descriptors():
    keys = np.random.default_rng(2).integers(0, 500, 20_000)
    with Sorter(BufferManager({}), 2 * KiB, [], "the test") as sorter:
        before = len(os.listdir("/dev/fd"))  # noqa: PTH208
        sorter.add(keys)
        sorter._finish_writes()  # its writer has a file open until then
        assert len(os.listdir("/dev/fd")) <= before + 1  # noqa: PTH208
        found = np.concatenate([chunk.copy() for (chunk,) in sorter.sorted()])
    np.testing.assert_array_equal(found, np.sort(keys))


@pytest.mark.parametrize("disk", [100 * KiB, 620 * KiB], ids=["writing runs", "merging"])
def test_a_full_disk_gives_everything_back(disk, tmp_path):
    memory = BufferManager({"nvme": disk}, spill_dir=tmp_path)
    with pytest.raises(MemoryError, match="disk"):
        sort(memory, 64 * KiB, np.arange(50_000), np.arange(50_000, dtype=np.int32))
    assert memory.ram.used == memory.disk.used == 0
    assert not list(tmp_path.glob("*/*"))


def test_refuses_a_budget_below_a_few_rows():
    with pytest.raises(MemoryError, match=r"the test needs .* Raise the budget"):
        Sorter(BufferManager({}), KiB, [((1000,), np.dtype("f4"))], "the test")


def test_refuses_records_of_another_shape():
    with Sorter(BufferManager({}), MiB, POSITION, "the test") as sorter:  # noqa: SIM117
        with pytest.raises(ValueError, match="columns"):
            sorter.add(np.arange(3), np.arange(2))


@pytest.mark.parametrize("num_rows", [1, 1 << 14, 1_000_003])
def test_degrees_across_gaps_and_chunks(num_rows):
    rng = np.random.default_rng(3)
    keys = np.sort(rng.choice([*rng.integers(0, num_rows, 20), 0, num_rows // 2], 5000))
    emitted = []
    counter = DegreeCounter(num_rows, lambda degrees: emitted.append(degrees.copy()))
    for chunk in np.array_split(keys, 9):
        counter.add(chunk)
    counter.finish()
    np.testing.assert_array_equal(np.concatenate(emitted), np.bincount(keys, minlength=num_rows))
    assert max(map(len, emitted)) <= 1 << 14


@pytest.mark.parametrize("keys", [[-1], [2, 5]])
def test_degrees_refuse_a_row_that_does_not_exist(keys):
    with pytest.raises(ValueError, match="outside 5 rows"):
        DegreeCounter(5, lambda degrees: None).add(np.array(keys))


def test_input_that_is_half_in_order_is_merged_in_large_batches(tmp_path):
    def batches(kind):
        with Sorter(BufferManager({"ram": MiB}, spill_dir=tmp_path), MiB, [], "the test") as sorter:
            sorter.add(KEYS[kind](np.random.default_rng(0), 300_000))
            return sum(1 for _ in sorter.sorted())

    assert batches("half in order") < 4 * batches("uniform")
