"""What a loader reads and holds, and that it gives everything back."""

import gc
import threading
from collections import deque

import numpy as np
import psutil
import pytest
import torch
from torch_geometric.data import HeteroData

import tiga as tg
import tiga.pyg
from tests.pyg.loaders.cases import plain
from tiga.graphs.sampling.results import Results
from tiga.paging.caching.row_cache import RowCache
from tiga.pyg import LinkNeighborLoader, NeighborLoader
from tiga.pyg.loaders.batches import BatchMaker
from tiga.storage.memory.jobs import Job

NODES, WIDTH, BUDGET = 1 << 16, 128, 4 << 20


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Its features are eight times the budget. The last node is a hub."""
    src, dst = np.random.default_rng(0).integers(NODES, size=(2, 8 * NODES))
    dst[: NODES // 2] = NODES - 1
    x = np.arange(NODES, dtype=np.float32)[:, None].repeat(WIDTH, 1)
    path = tmp_path_factory.mktemp("loaders") / "g.gfg"
    tg.save(tg.Graph.from_coo(src, dst), path, fields={"node": {"x": x}})
    return path


def loader_threads():
    return [each for each in threading.enumerate() if each.name.startswith("tiga-loader")]


def test_bytes_read_are_at_most_twelve_times_those_delivered(store):
    process, delivered = psutil.Process(), 0
    with tg.execution(memory={"ram": BUDGET}):
        data = tiga.pyg.load(store)
        loader = NeighborLoader(data, [5, 5], range(0, NODES, 32), batch_size=32, shuffle=True)
        next(iter(loader))
        before = process.io_counters().read_chars
        for batch in loader:
            assert (batch.x == batch.n_id[:, None]).all()
            delivered += batch.x.nbytes
    assert 0 < process.io_counters().read_chars - before <= 12 * delivered


@pytest.mark.parametrize("disk", [0, 2 * BUDGET, 100 * BUDGET])
def test_rounds_give_the_same_batches_within_any_disk_budget(store, disk):
    def epoch(**scope):
        torch.manual_seed(0)
        seeds = [*range(5000), NODES - 1, *range(5000, 40_000, 2)]
        with tg.execution(**scope) as scope:
            loader = NeighborLoader(
                tiga.pyg.load(store), [-1], seeds, batch_size=400, disjoint=True
            )
            parts = [(x.n_id, x.batch, x.e_id, x.edge_index, x.x[:, ::127].clone()) for x in loader]
        return parts, scope.memory_report()["peak_bytes"]["nvme"]

    (found, spilled), (expected, _) = epoch(memory={"ram": BUDGET, "nvme": disk}), epoch()
    assert all(map(torch.equal, sum(found, ()), sum(expected, ()))) and len(found) == len(expected)
    assert min(disk / 4, BUDGET / 2) <= spilled <= disk / 2


def test_a_model_may_take_the_memory_of_the_popular_rows(store):
    with tg.execution(memory={"ram": BUDGET}) as scope:
        loader = NeighborLoader(tiga.pyg.load(store), [-1], [*range(300)] * 6, batch_size=300)
        for number, batch in enumerate(loader):
            assert (batch.x == batch.n_id[:, None]).all()
            if number == 2:
                assert tg.ones(BUDGET // 2, dtype=tg.bool).realize()[-1].item()
        assert scope.memory.evictions


def test_rounds_leave_a_model_its_half_beside_small_features(tmp_path):
    fields = {"node": {"x": np.ones((4096, 16), np.float32)}}
    tg.save(tg.Graph.regular(4096, 256), tmp_path / "g.gfg", fields=fields)
    with tg.execution(memory={"ram": BUDGET}) as scope:
        for _ in NeighborLoader(tiga.pyg.load(tmp_path / "g.gfg"), [2], range(30), batch_size=9):
            with Job(scope, BUDGET):
                scope.memory.reserve(BUDGET * 7 // 16, "a model").release()
        assert scope.memory_report()["peak_bytes"]["nvme"]


def test_rounds_on_the_numpy_back_end(store, monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    with tg.execution(memory={"ram": BUDGET}) as scope:
        for batch in NeighborLoader(tiga.pyg.load(store), [2], [7] * 4):
            assert (batch.x == batch.n_id[:, None]).all()
    assert scope.memory_report()["peak_bytes"]["nvme"]


def test_rounds_end_when_the_disk_fills_up(store, monkeypatch):
    draw, drawn, seeds = BatchMaker.draw, [], []

    def counting(maker, orders, *rest):
        drawn.extend(orders)
        return draw(maker, orders, *rest)

    monkeypatch.setattr(BatchMaker, "draw", counting)
    with tg.execution(memory={"ram": BUDGET, "nvme": 4 * BUDGET}) as scope:
        for batch in NeighborLoader(tiga.pyg.load(store), [1], range(80)):
            seeds.append(int(batch.n_id[0]))
            if len(seeds) == 2:
                _filler = scope.memory.scratch_file("a model", scope.memory.disk.free)
    assert seeds == [*range(80)] and len(drawn) <= 2 * len(seeds)


def test_types_that_share_features_keep_the_popular_rows_of_both(store, monkeypatch):
    stored, data, told = tiga.pyg.load(store), HeteroData(), []
    data["a"].x = data["b"].x = stored.x
    data["a", "to", "b"].edge_index = stored.edge_index
    monkeypatch.setattr(RowCache, "expect", lambda _, rows, threads: told.append([*rows]))
    with tg.execution(memory={"ram": BUDGET}):
        _, batch = NeighborLoader(data, [2], ("b", [0, 1]))
    assert [np.concatenate(x).tolist() for x in told] == [[*batch["a"].n_id.tolist(), 1]]


def test_a_batch_may_be_collected_while_the_pool_is_searched(monkeypatch):
    results = Results()
    results.room = 3 << 20
    *idle, held = (results.array((size << 20,), np.uint8) for size in (1, 1, 1, 2))
    idle.clear()
    results.room, cycle = 0, [held]
    del held

    def collecting(indices):
        cycle.clear()
        return reversed(indices)

    monkeypatch.setattr("tiga.storage.memory.pool.reversed", collecting, raising=False)
    assert results.array((1 << 20,), np.uint8).nbytes == 1 << 20


def test_a_batch_that_is_larger_than_expected_and_than_the_budget(store):
    with tg.execution(memory={"ram": BUDGET}):
        seeds = [*range(20), NODES - 1, *range(20)]
        batches = list(NeighborLoader(tiga.pyg.load(store), [-1], seeds))
    assert [int(batch.n_id[0]) for batch in batches] == seeds
    assert batches[20].x.nbytes > BUDGET and (batches[20].x == batches[20].n_id[:, None]).all()


@pytest.mark.parametrize("ending", ["end", "break", "model", "transform"])
@pytest.mark.parametrize("last", [0, 27])
def test_any_ending_stops_the_threads_and_frees_the_buffers(store, ending, last):
    def transform(batch):
        assert loader_threads() and scope.memory_report()["live_bytes"]["ram"]
        if ending == "transform" and batch.n_id[0] == last:
            raise ZeroDivisionError
        return batch

    def train():
        for batch in loader:
            if ending == "break" and batch.n_id[0] == last:
                break
            if ending == "model" and batch.n_id[0] == last:
                raise ZeroDivisionError

    loader = NeighborLoader(
        tiga.pyg.load(store), [3], torch.arange(99), batch_size=9, transform=transform
    )
    with tg.execution(memory={"ram": BUDGET}) as scope:
        if ending in ("end", "break"):
            train()
        else:
            with pytest.raises(ZeroDivisionError) as _traceback_is_kept:
                train()
        assert not loader_threads() and not any(scope.memory_report()["live_bytes"].values())


def test_an_iterator_in_a_cycle_may_be_collected_by_its_own_worker(store, monkeypatch):
    is_reached, is_dropped, is_collected = (threading.Event() for _ in range(3))
    gather = BatchMaker.gather

    def collecting(maker, batches, caches):
        if batches[0].chosen[0] == 9:
            is_reached.set()
            is_dropped.wait()
            gc.collect()
            is_collected.set()
        return gather(maker, batches, caches)

    monkeypatch.setattr(BatchMaker, "gather", collecting)
    monkeypatch.setenv("TIGA_NUM_THREADS", "2")
    with tg.execution(memory={"ram": BUDGET, "nvme": 0}) as scope:
        cycle = [iter(NeighborLoader(tiga.pyg.load(store), [3], batch_size=9))]
        cycle.append(cycle)
        next(cycle[0])
        assert is_reached.wait(60)
        del cycle
        is_dropped.set()
        assert is_collected.wait(60)
        for thread in loader_threads():
            thread.join()
        assert not loader_threads() and scope.memory_report()["live_bytes"]["ram"] == 0


def test_links_that_are_larger_than_the_budget_need_no_eviction_policy(store):
    ends, data = tiga.pyg.load(store).edge_index.numpy(), tiga.pyg.load(store)
    with tg.execution(memory={"ram": "1MiB"}):
        batch = next(iter(LinkNeighborLoader(data, [1], batch_size=9)))
    assert (batch.n_id[batch.edge_label_index].numpy() == ends[:, :9]).all()


def test_features_on_disk_have_no_memory_to_share(store):
    with pytest.raises(TypeError, match="leave out share_memory_"):
        tiga.pyg.load(store).share_memory_("x")


def test_edge_attributes_are_never_sorted_back(tmp_path):
    tiga.pyg.save(plain(), tmp_path / "g.gfg")
    with tg.execution(memory={"ram": BUDGET}) as scope:
        data = tiga.pyg.load(tmp_path / "g.gfg")
        list(NeighborLoader(data, [2], batch_size=20))
    assert "sorting" not in scope.explain()


def test_damage_is_raised_in_the_loop(tmp_path):
    fields = {"node": {"x": np.ones((5000, 8), np.float32)}}
    tg.save(tg.Graph.regular(5000, 2), tmp_path / "g.gfg", fields=fields)
    with (tmp_path / "g.gfg" / "field_0.bin").open("r+b") as file:
        file.seek(150_000)
        file.write(b"damage")
    with pytest.raises(ValueError, match="fails its checksum"):
        list(NeighborLoader(tiga.pyg.load(tmp_path / "g.gfg"), [2], batch_size=500))
    assert not loader_threads()


def test_loaders_side_by_side_under_a_small_budget(store):
    with tg.execution(memory={"ram": "1MiB"}):
        data = tiga.pyg.load(store)
        loaders = [NeighborLoader(data, [3], range(i, 300, 3), batch_size=9) for i in range(3)]
        for batches in zip(*loaders, strict=True):
            assert all((batch.x == batch.n_id[:, None]).all() for batch in batches)


def test_integers_of_any_size_survive_a_round(store):
    data = tiga.pyg.load(store)
    data.large, data.negative = torch.arange(NODES) << 16, -torch.arange(NODES)
    data.flag = torch.arange(NODES) % 3 == 0
    with tg.execution(memory={"ram": BUDGET}) as scope:
        for batch in NeighborLoader(data, [2], range(0, NODES, 999), batch_size=9):
            assert batch.large.equal(batch.n_id << 16) and batch.negative.equal(-batch.n_id)
            assert batch.flag.equal(batch.n_id % 3 == 0)
    assert scope.memory_report()["peak_bytes"]["nvme"]


def test_batches_of_about_one_size_share_a_few_buffers():
    results, under_way, addresses = Results(), deque(maxlen=2), set()
    results.room = 2 << 20  # for one; the caller holds another, and waits for a third
    for size in np.random.default_rng(0).integers(15 << 17, 16 << 17, 50):
        array = results.array((size,), np.uint8)
        assert not any(np.shares_memory(array, each) for each in under_way)
        addresses.add(array.ctypes.data if array[0] else None)
        array[0] = 1
        under_way.append(array)
    assert len(addresses - {None}) == 3
