"""Leaving out the sources that no edge comes from."""

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import (
    REDUCERS,
    RESIDENT,
    USED,
    assert_same,
    call_of,
    every_role,
    inputs_for,
    plan_of,
    program,
    take_plan,
)
from tests.paging.sources.support import DEGREE, NODES, WIDTH, graph_of, matrix_of
from tests.paging.support import tune
from tiga.paging.ranked_bitmap import RankedBitmap, word_count
from tiga.paging.topology import used_sources
from tiga.storage.rows import InMemory


def matrix_using(count):
    random = np.random.default_rng(count)
    columns = random.choice(random.permutation(NODES)[:count], NODES * DEGREE).astype(np.int32)
    return matrix_of(columns)


def summed(matrix, features, folder, graph=None, **budgets):
    layer = program(lambda src, dst, edge: src.x)
    graph = graph or graph_of(matrix)
    budgets = {"ram": "2MiB"} | budgets
    with tg.execution(memory=budgets, eviction="lru", spill_dir=folder) as scope:
        result = layer(graph, {"x": tg.open_array(features)}, {})
        forecast = layer.explain()
        assert scope.traffic.bytes_written == 0
        result.realize()
        report = scope.memory_report()
        assert f"plan: {plan_of(layer)}" in forecast
        assert np.array_equal(result, matrix @ np.load(features))
    assert report["peak_bytes"]["ram"] <= 2 << 20
    return layer, report


@pytest.mark.parametrize(("count", "has_panels"), [(5000, False), (20_000, True)])
def test_they_stay_in_memory_or_go_in_panels(count, has_panels, features, tmp_path):
    layer, report = summed(matrix := matrix_using(count), features, tmp_path)
    assert plan_of(layer) == USED
    assert f"{len(np.unique(matrix.indices))} of the {NODES} sources" in layer.explain()
    assert ("panels, each" in layer.explain()) is has_panels
    tune(most_in_use=0)
    _, otherwise = summed(matrix, features, tmp_path)
    assert report["bytes_read"] < otherwise["bytes_read"]


def test_nothing_is_left_out_if_most_are_used_or_the_disk_is_short(features, tmp_path):
    assert plan_of(summed(matrix_using(NODES), features, tmp_path)[0]) != USED
    layer, graph = program(lambda src, dst, edge: src.x), matrix_using(5000)
    with tg.execution(memory={"ram": "2MiB", "nvme": "1MiB"}, spill_dir=tmp_path):
        call = graph_of(graph)
        layer(call, {"x": tg.open_array(features)}, {}).save(tmp_path / "y.npy")
    assert plan_of(layer) != USED
    assert np.array_equal(np.load(tmp_path / "y.npy"), graph @ np.load(features))


def test_they_are_found_once_and_again_when_the_edges_change(features, tmp_path):
    matrix = matrix_using(5000)
    graph = graph_of(matrix)
    written = [summed(matrix, features, tmp_path, graph)[1]["bytes_written"] for _ in range(2)]
    assert written[1] == NODES * WIDTH * 4 < written[0]
    matrix.indices[:] = matrix_using(4000).indices
    assert plan_of(summed(matrix, features, tmp_path, graph)[0]) == USED


def test_a_column_out_of_range_is_found_before_it_is_marked(features, tmp_path):
    matrix, layer = matrix_using(5000), program(lambda src, dst, edge: src.x)
    matrix.indices[123_456] = 1 << 30
    np.save(tmp_path / "columns.npy", matrix.indices)
    with tg.execution(memory={"ram": "2MiB"}), pytest.raises(ValueError, match="not valid CSR"):
        columns = tg.open_array(tmp_path / "columns.npy")
        graph = tg.Graph.from_csr(matrix.indptr, columns, num_src=NODES, validate="basic")
        layer(graph, {"x": tg.open_array(features)}, {}).save(tmp_path / "y.npy")


@pytest.mark.parametrize("name", ["sum", "softmax", "recurrence"])
def test_results_and_gradients_have_the_bits_of_resident_sources(name):
    random = np.random.default_rng(0)
    src, dst = 3 * random.integers(10, size=420), 2 * random.integers(16, size=420)
    dst[:300] = 4
    graph = tg.Graph.from_coo(src, dst, num_src=30, num_dst=32)
    layer, inputs, found = every_role(REDUCERS[name]()), inputs_for(graph), []
    for plan in (RESIDENT, USED):
        take_plan(plan)
        result = layer(**call_of(graph, *inputs))
        found.append([result, *torch.autograd.grad(result, inputs, result.detach())])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert f"backward: plan: {USED}" in layer.explain() and plan_of(layer) == USED
    call = call_of(graph, *inputs)
    assert_same(layer(**call), layer.reference(**call), inputs)


@pytest.mark.parametrize("row_shape", [(), (3,), (5, 7), (9000,)])
@pytest.mark.parametrize("share", [0.01, 0.5, 1])
def test_any_range_of_the_used_rows(row_shape, share):
    random, count = np.random.default_rng(2), 600_000 // max(np.prod(row_shape, dtype=int), 6)
    source = random.random((count, *row_shape))
    rows = np.flatnonzero((random.random(count) < share) | (np.arange(count) == 7))
    used, expected = used_sources.UsedRows(InMemory(source), InMemory(rows)), source[rows].ravel()
    assert np.array_equal(used.whole(), source[rows])
    for begin, end in np.sort(random.integers(len(expected) + 1, size=(20, 2))).tolist():
        used.read(begin, out := np.empty(end - begin))
        assert np.array_equal(out, expected[begin:end])


def test_the_bitmap_numbers_its_members_in_order():
    values = np.random.default_rng(3).integers(-70, 900, 500)
    bitmap = RankedBitmap(np.zeros((word_count(970), 2), np.int64), lowest=-70)
    members, ranks = np.unique(values, return_inverse=True)
    assert bitmap.insert(values[:300]) + bitmap.insert(values[200:]) == len(members)
    bitmap.rank()
    listed = [part.copy() for part in bitmap.members(np.empty(130, np.int64))]
    assert np.array_equal(np.concatenate(listed), members)
    assert np.array_equal(bitmap.replace_by_ranks(values), ranks)


def test_their_columns_never_take_the_disk_that_the_result_needs(features, tmp_path):
    layer, _ = summed(matrix_using(5000), features, tmp_path, nvme=NODES * WIDTH * 4 + 400_000)
    assert plan_of(layer) != USED
