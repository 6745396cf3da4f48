"""The planner's own choices, under real budgets and with fields in files."""

import gc
import json
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import (
    BLOCKS,
    COALESCED,
    PANELS,
    REDUCERS,
    RESIDENT,
    SHUFFLE,
    call_of,
    every_role,
    inputs_for,
    normal,
    plan_of,
    program,
)
from tests.paging.support import tune
from tiga.storage.rows import RowSource
from tiga.tensors.creation import from_source

SOURCES, ROWS, DEGREE = 80_000, 3000, 4
SMALL = {"ram": "1MiB"}  # the source field has 1.8 MiB
SITUATIONS = {
    RESIDENT: (SOURCES, {"ram": "8MiB"}),
    COALESCED: (20, SMALL),
    BLOCKS: (SOURCES, SMALL),
}


@pytest.fixture(autouse=True)
def with_unused_sources():
    """These graphs have few edges, to be quick."""
    tune(most_in_use=0)


def paged_graph(reach, folder):
    """Sources lie within `reach` rows of their destination. Row 0 is long, and the last empty."""
    generator = np.random.default_rng(0)
    dst = np.r_[np.zeros(500, np.int64), np.arange(ROWS - 9).repeat(DEGREE)]
    src = (dst + generator.integers(reach, size=len(dst))) % SOURCES
    tg.save(tg.Graph.from_coo(src, dst, num_src=SOURCES, num_dst=ROWS), folder / "graph.gfg")
    return tg.load(folder / "graph.gfg")


def on_disk(tensor, path):
    np.save(path, tensor.detach().numpy())
    return tg.open_array(path, requires_grad=True)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def in_use(run):
    return sum(run.memory_report()["live_bytes"].values())


@pytest.mark.parametrize("plan", SITUATIONS)
@pytest.mark.parametrize("name", ["sum", "softmax", "prod"])
def test_the_planner_takes_each_plan_where_it_suits(name, plan, tmp_path, no_collector):
    reach, memory = SITUATIONS[plan]
    graph, layer = paged_graph(reach, tmp_path), every_role(REDUCERS[name]())
    inputs, cotangent = inputs_for(graph), normal(ROWS, 3, seed=9).detach()
    expected = layer(**call_of(graph, *inputs))
    expected = [expected.detach(), *torch.autograd.grad(expected, inputs, cotangent)]
    graph = tg.load(tmp_path / "graph.gfg")  # without the transpose that is now cached
    with tg.execution(memory=memory) as run:
        files = [on_disk(x, tmp_path / f"{index}.npy") for index, x in enumerate(inputs)]
        result = layer(**call_of(graph, *files))
        gradients = tg.autograd.grad(result, files, grad_output=tg.from_torch(cotangent))
        actual = [each.to_torch(copy=True) for each in (result, *gradients)]
        assert plan_of(layer) == plan
        assert min(each.row_tile for each in layer.schedules) > 8
        del result, gradients, graph
        assert in_use(run) == 0
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("reducer", "why"),
    [(tg.sum(deterministic=True), "deterministic"), (REDUCERS["recurrence"](), "not associative")],
)
def test_a_reducer_that_rules_out_a_plan_names_a_budget_that_does(reducer, why, tmp_path):
    graph, layer = paged_graph(SOURCES, tmp_path), every_role(reducer)
    x, *others = inputs_for(graph)
    call = call_of(graph, on_disk(x, tmp_path / "x.npy"), *others)
    with tg.execution(memory=SMALL):
        layer(**call)
    warning = layer.diagnostics[0]
    assert (plan_of(layer), warning.disposition) == (SHUFFLE, "warning")
    assert f"the reducer is {why}" in warning.message
    budget = re.search(r"budget of (.*B) would", warning.suggested_action)[1]
    with tg.execution(memory={"ram": budget}):
        layer(**call)
    assert plan_of(layer) == RESIDENT


def test_a_reducer_that_rules_out_the_only_plan_is_an_error(tmp_path):
    graph, x = tg.Graph.regular(400, 3), on_disk(normal(400, 1100), tmp_path / "x.npy")

    def run(budget, edge=lambda src, dst, edge: src.x.flip(1), **options):
        layer = program(edge, tg.sum(**options))
        with tg.execution(memory={"ram": budget}):
            layer(graph=graph, src={"x": x}, dst={}).to_numpy()
        return plan_of(layer)

    assert run("512KiB") == BLOCKS
    assert run("512KiB", lambda src, dst, edge: src.x, deterministic=True) == PANELS
    with pytest.raises(MemoryError, match=r"deterministic.*the only plan that fits") as error:
        run("512KiB", deterministic=True)
    assert run(re.search(r"budget of (.*B)", str(error.value))[1], deterministic=True) == RESIDENT
    with pytest.raises(MemoryError, match="Raise the budget"):
        run("4KiB")


class FailingRows(RowSource):
    """Zeros, until a read goes beyond the first few pages."""

    def __init__(self, shape):
        self.shape, self.dtype, self.failed_on = shape, np.dtype(np.float64), []

    def read(self, start, out):
        if start + out.size > 5000:
            self.failed_on.append(threading.current_thread().name)
            raise OSError("the disk is gone")
        out[...] = 0


@pytest.mark.parametrize(("plan", "field"), [(RESIDENT, 2), (COALESCED, 0), (BLOCKS, 0)])
def test_an_error_in_a_reader_thread_reaches_the_caller(plan, field, tmp_path, no_collector):
    reach, memory = SITUATIONS[plan]
    graph, layer = paged_graph(reach, tmp_path), every_role(REDUCERS["sum"]())
    inputs = inputs_for(graph)
    rows = FailingRows(tuple(inputs[field].shape))
    inputs[field] = from_source(rows)
    with tg.execution(memory=memory) as run:
        with pytest.raises(OSError, match="the disk is gone"):
            layer(**call_of(graph, *inputs), page_rows=100)
        assert in_use(run) == 0
    assert rows.failed_on[0].startswith("tiga-reader")


@pytest.mark.parametrize("name", ["mean", "softmax", "recurrence"])
def test_a_torch_call_frees_everything_with_its_result(name, tmp_path, no_collector):
    graph, layer = paged_graph(20, tmp_path), every_role(REDUCERS[name]())
    inputs = inputs_for(graph)
    layer(**call_of(graph, *inputs)).sum().backward()  # the graph keeps its transpose
    with tg.execution() as run:
        result = layer(**call_of(graph, *inputs))
        result.sum().backward()
        assert run.memory_report()["peak_bytes"]["ram"] > 0
        del result
        assert in_use(run) == 0


def test_paging_options_come_from_the_call_the_scope_or_the_environment(monkeypatch, tmp_path):
    graph, layer = paged_graph(20, tmp_path), program(lambda src, dst, edge: src.x)

    def paging(**options):
        layer(graph=graph, src={"x": normal(SOURCES)}, dst={}, **options)
        return layer.schedules[0].row_tile, layer.schedules[0].pipeline_stages - 1

    monkeypatch.setenv("TIGA_PAGED_PAGE_ROWS", "300")
    monkeypatch.setenv("TIGA_PAGED_PREFETCH_DEPTH", "4")
    assert paging() == (300, 4)
    with tg.execution(page_rows=200, prefetch_depth=3):
        assert paging() == (200, 3)
        assert paging(page_rows=100, prefetch=False) == (100, 0)


def test_the_bytes_in_explain_are_the_bytes_that_are_read(tmp_path):
    graph, layer = paged_graph(SOURCES, tmp_path), program(lambda src, dst, edge: src.x)
    x = on_disk(normal(SOURCES, 3), tmp_path / "x.npy")
    with tg.execution() as run:
        layer(graph=graph, src={"x": x}, dst={}).realize()
    (moved,) = [each.estimate for each in layer.diagnostics if "bytes to move" in each.message]
    assert moved == pytest.approx(run.memory_report()["bytes_read"], rel=0.05)


LARGE_JOB = """
import json, sys
import tiga as tg

class Sum(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return src.x

folder, layer = sys.argv[1], Sum()
with tg.execution(memory={"ram": "64MiB"}, spill_dir=folder) as run:
    x = tg.open_array(f"{folder}/x.npy", requires_grad=True)
    result = layer(graph=tg.load(f"{folder}/graph.gfg"), src={"x": x}, dst={})
    result.save(f"{folder}/result.npy")
    cotangent = tg.open_array(f"{folder}/x.npy")
    tg.autograd.grad(result, x, grad_output=cotangent).save(f"{folder}/gradient.npy")
print(json.dumps([run.memory_report()["peak_rss_bytes"], layer.explain()]))
"""
PIECES = 512  # so that the test itself touches little fresh memory


def run_large_job(nodes, edges, folder):
    """Checks the job's results exactly, and gives its peak RSS and its plans."""
    generator, width = np.random.default_rng(0), 128
    src = generator.integers(nodes, size=edges, dtype=np.int32)
    offsets = np.r_[0, np.bincount(generator.integers(nodes, size=edges), minlength=nodes).cumsum()]
    folder.mkdir()
    tg.save(tg.Graph.from_csr(offsets, src, num_src=nodes), folder / "graph.gfg")
    # Whole numbers of rank one: float32 adds them exactly, and one vector predicts all columns.
    rows, columns = generator.integers(-99, 99, nodes), np.arange(1, width + 1, dtype=np.float32)
    with (folder / "x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (nodes, width)}
        np.lib.format.write_array_header_1_0(file, header)
        for piece in np.array_split(rows.astype(np.float32), PIECES):
            np.outer(piece, columns).tofile(file)
    try:
        job = subprocess.run([sys.executable, "-c", LARGE_JOB, folder], capture_output=True)
        assert job.returncode == 0, job.stderr.decode()
        dst = np.arange(nodes).repeat(np.diff(offsets))
        for name, sender, receiver in [("result", src, dst), ("gradient", dst, src)]:
            expected = np.bincount(receiver, rows[sender], nodes).astype(np.float32)
            pieces = (
                np.array_split(x, PIECES) for x in (np.load(folder / f"{name}.npy", "r"), expected)
            )
            assert all(
                np.array_equal(a, np.outer(b, columns)) for a, b in zip(*pieces, strict=True)
            )
    finally:
        for path in folder.rglob("*.*"):
            if path.is_file():
                path.unlink()
    return json.loads(job.stdout)


def test_features_eight_times_the_budget_keep_the_rss_rule(tmp_path):
    baseline, _ = run_large_job(10, 10, tmp_path / "small")
    peak, plans = run_large_job(2**20, 2**23, tmp_path / "large")
    print(f"{(peak - baseline) / 2**20:.1f} MiB above the baseline\n{plans}")
    assert f"forward: plan: {PANELS}" in plans
    assert f"backward: plan: {PANELS}" in plans
    assert peak - baseline <= 1.1 * 64 * 2**20
