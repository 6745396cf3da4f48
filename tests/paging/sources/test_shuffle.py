"""The shuffle under real budgets, and what it and column panels leave on disk."""

import numpy as np
import pytest

import tiga as tg
from tests.messages.support import BLOCKS, PANELS, SHUFFLE, plan_of, program
from tests.paging.sources.support import (
    BUDGET,
    DEGREE,
    NODES,
    SCATTERED,
    WIDTH,
    graph_of,
    matrix_of,
)
from tests.paging.support import tune
from tests.paging.test_passes import FailingRows
from tiga.paging.passes import segments
from tiga.storage.memory.blocks import Block
from tiga.tensors.creation import from_source


def file_sizes(folder):
    return [path.stat().st_size for path in folder.rglob("[0-9]*") if path.is_file()]


def summed(matrix, features, folder, **budgets):
    """Checks the result, and gives the layer and the scope's report."""
    layer, graph = program(lambda src, dst, edge: src.x), graph_of(matrix)
    with tg.execution(memory={"ram": BUDGET, **budgets}, spill_dir=folder / "spill") as scope:
        layer(graph, {"x": tg.open_array(features)}, {}).save(folder / "y.npy")
    assert np.array_equal(np.load(folder / "y.npy"), matrix @ np.load(features))
    return layer, scope.memory_report()


@pytest.mark.parametrize("plan", [SHUFFLE, PANELS])
def test_scratch_is_counted_and_removed(plan, features, tmp_path):
    tune(strategy=plan, widest_panel=2)
    layer, report = summed(SCATTERED, features, tmp_path)
    (most,) = [x.estimate for x in layer.diagnostics if "scratch for the source" in x.message]
    assert plan_of(layer) == plan
    assert most / 2 <= report["peak_bytes"]["nvme"] <= most
    assert report["live_bytes"]["nvme"] == 0
    assert not file_sizes(tmp_path / "spill")


@pytest.mark.parametrize("plan", [SHUFFLE, PANELS])
def test_a_plan_whose_scratch_does_not_fit_is_passed_over(plan, features, tmp_path):
    tune(strategy=plan, widest_panel=2)
    layer, report = summed(SCATTERED, features, tmp_path, nvme="1MiB")
    assert (plan_of(layer), report["peak_bytes"]["nvme"]) == (BLOCKS, 0)


@pytest.mark.parametrize("plan", [SHUFFLE, PANELS])
def test_a_failed_read_leaves_no_scratch(plan, tmp_path):
    tune(strategy=plan, widest_panel=1)
    layer, x = program(lambda src, dst, edge: src.x), from_source(FailingRows((NODES, 4)))
    with tg.execution(memory={"ram": BUDGET}, eviction="lru", spill_dir=tmp_path) as scope:
        with pytest.raises(OSError, match="the disk is gone") as error:
            layer(graph_of(SCATTERED), {"x": x}, {}).realize()
        del error
        assert sum(scope.memory_report()["live_bytes"].values()) == 0


def test_panels_make_way_for_the_result_as_they_are_joined(features, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_SHORTEST_SEGMENT", 1000)
    tune(strategy=PANELS)
    layer = program(lambda src, dst, edge: src.x, node=lambda dst, total: -total)
    graph = graph_of(SCATTERED)
    monkeypatch.setenv("TIGA_NUM_THREADS", "1")
    budget = {"memory": {"ram": BUDGET}, "eviction": "lru", "spill_dir": tmp_path}
    with tg.execution(**budget) as scope:
        found, peak = layer(graph, {"x": tg.open_array(features)}, {}, prefetch=False), [0]
        write = Block.write

        def watched(block, start, values):
            write(block, start, values)
            peak[0] = max(peak[0], sum(file_sizes(tmp_path))) if block.shape[1:] else 0

        monkeypatch.setattr(Block, "write", watched)
        found.realize()
    assert np.array_equal(found, -SCATTERED @ np.load(features))
    assert found.nbytes <= peak[0] < 1.2 * found.nbytes
    assert scope.memory_report()["live_bytes"]["nvme"] == found.nbytes


def test_a_source_that_a_page_repeats_is_moved_once(features, tmp_path):
    tune(strategy=SHUFFLE)
    hubs = matrix_of(SCATTERED.indices % 20 * 1999)
    _, report = summed(hubs, features, tmp_path)
    assert report["peak_bytes"]["nvme"] < NODES * DEGREE * WIDTH * 4 / 20


def test_a_column_out_of_range_is_found_before_it_is_followed(features, tmp_path):
    tune(strategy=SHUFFLE)
    columns = SCATTERED.indices.copy()
    columns[123_456] = NODES
    np.save(tmp_path / "columns.npy", columns)
    layer = program(lambda src, dst, edge: src.x)
    with pytest.raises(ValueError, match="not valid CSR"):
        stored = tg.open_array(tmp_path / "columns.npy")
        graph = tg.Graph.from_csr(SCATTERED.indptr, stored, num_src=NODES, validate="basic")
        layer(graph, {"x": tg.open_array(features)}, {}).realize()


def test_short_pages_read_a_store_s_blocks_once_in_each_walk(features, tmp_path):
    tune(strategy=SHUFFLE, most_page_edges=8192)
    tg.save(graph_of(SCATTERED), tmp_path / "g.gfg")
    layer, graph = program(lambda src, dst, edge: src.x), tg.load(tmp_path / "g.gfg")
    with tg.execution(memory={"ram": "16MiB"}, eviction="lru", spill_dir=tmp_path) as scope:
        found = layer(graph, {"x": tg.open_array(features)}, {}).realize()
        (_, report), measured = layer.last_variant.observer.reports[0], scope.memory_report()
    assert np.array_equal(found, SCATTERED @ np.load(features))
    assert measured["bytes_read"] - report.bytes_read < 2 << 20  # the planner's samples
