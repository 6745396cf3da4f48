"""What a rank reads, sends and holds, against the model in docs/distributed.md."""

import json
import shutil

import numpy as np
import pytest
import scipy.sparse

import tiga as tg
from tests.distributed.support import Sum, Weighted, launch, on_ranks, owned

BUDGET = 64 << 20

JOB = f"""
import json, sys
import tiga as tg
from tests.distributed.support import Weighted, options_from_launch

options = options_from_launch("tcp")
with (
    tg.DistributedRuntime.from_provider("tcp", **options, timeout=200) as runtime,
    tg.execution(memory={{"ram": {BUDGET}}}, spill_dir=sys.argv[2]) as scope,
):
    graph = tg.load(sys.argv[1]).halo(tg.DeviceMesh("cpu", 2))
    result = Weighted()(graph, graph.fields("src"), {{}}, graph.fields("edge"))
    report = runtime.last_execution_trace | scope.memory_report()
    print(json.dumps(report | {{"total": graph.all_reduce(result.sum()).item()}}))
"""


def random_matrix(nodes, edges):
    random = np.random.default_rng(nodes)
    ends = random.integers(nodes, size=(2, edges))
    return scipy.sparse.csr_array((random.random(edges), ends), (nodes, nodes))


def ghost_counts(matrix, ranges):
    """Entry (r, o) is how many of rank o's nodes are ghosts of rank r."""
    needed = [np.unique(matrix[begin:end].indices) for begin, end in ranges]
    counts = np.array([[((b <= ids) & (ids < e)).sum() for b, e in ranges] for ids in needed])
    return counts - np.diag(counts.diagonal())


@pytest.mark.parametrize("balance", ["entities", "edges"])
def test_a_large_halo_spills_and_moves_in_bounded_messages(balance, tmp_path):
    matrix, width = random_matrix(20_000, 60_000), 8
    x = np.random.default_rng(0).random((20_000, width))
    fields = {"src": {"x": x}, "edge": {"w": matrix.data[:, None]}}
    tg.save(tg.Graph.from_csr(matrix.indptr, matrix.indices), tmp_path / "g.gfg", fields=fields)

    def run(runtime, mesh):
        budget = (512 << 10) << runtime.transport.rank
        placed = tg.load(tmp_path / "g.gfg").halo(mesh, partition=tg.ByDestination(0, balance))
        with tg.execution(memory={"ram": budget}, spill_dir=tmp_path) as scope:
            src = placed.fields("src", requires_grad=True)
            result = Weighted()(placed, src, {}, placed.fields("edge"))
            forward, before = runtime.last_execution_trace, runtime.traffic
            slope = tg.autograd.grad(result.sum(), src["x"])
            backward = runtime.traffic["bytes_sent"] - before["bytes_sent"]
            np.testing.assert_allclose(result, owned(placed, matrix @ x))
            np.testing.assert_allclose(slope, owned(placed, matrix.T @ np.ones_like(x)))
            assert scope.memory_report()["peak_bytes"]["ram"] <= budget
        return placed.owned_range(), forward, backward

    ranges, traces, backward = zip(*on_ranks(3, run), strict=True)
    model = ghost_counts(matrix, ranges) * width * x.itemsize
    assert [trace["bytes_received"] for trace in traces] == list(backward) == model.sum(1).tolist()
    assert [trace["bytes_sent"] for trace in traces] == model.sum(0).tolist()
    assert model.sum(1).min() > 512 << 10
    assert all(trace["bytes_sent"] / trace["messages_sent"] <= 64 << 10 for trace in traces)


def test_ghosts_are_numbered_in_several_sweeps_if_a_bitmap_of_all_ids_does_not_fit():
    sources = 3_000_000
    columns = np.random.default_rng(0).integers(sources, size=600)
    graph = tg.Graph.from_csr(np.arange(0, 601, 100), columns, num_src=sources)

    def run(runtime, mesh):
        placed = graph.halo(mesh)
        with tg.execution(memory={"ram": "256KiB"}):
            placed.local()
        return Sum()(placed, {"x": tg.arange(*placed.owned_range(role="src"))}, {}).to_numpy()

    np.testing.assert_array_equal(np.concatenate(on_ranks(2, run)), columns.reshape(6, -1).sum(1))


def test_the_plan_is_made_once_and_only_fields_that_are_read_travel():
    def run(runtime, mesh):
        placed, x, sent = tg.Graph.stencil((4, 10)).halo(mesh), tg.ones(20), []
        assert runtime.last_execution_trace is None
        for _ in range(3):
            Sum()(placed, {"x": x, "unused": tg.ones((20, 9))}, {})
            sent.append(runtime.traffic["bytes_sent"])
        return sent, runtime.last_execution_trace

    for sent, trace in on_ranks(2, run):
        assert sent == [80, 120, 160]  # ten int32 ids once, and ten floats a call
        assert (trace["schedule"], trace["measured_overlap_ms"]) == ("host-staged-serialized", 0)
        assert 0 < trace["exchange_ms"] < trace["total_ms"]


def test_each_rank_reads_its_share_and_keeps_the_rss_rule(tmp_path):
    def run(rows, columns):
        path, grid = tmp_path / f"{rows}.gfg", tg.Graph.stencil((rows, columns))
        x, w = tg.ones((grid.num_src, 4)), tg.ones((grid.num_edges, 4))
        tg.save(grid, path, fields={"src": {"x": x}, "edge": {"w": w}})
        runs = launch("tcp", 2, "-c", JOB, path, tmp_path)
        assert [code for code, _ in runs] == [0, 0], runs
        reports = [json.loads(output) for _, output in runs]
        assert [each["total"] for each in reports] == [grid.num_edges * 4] * 2
        assert [each["bytes_sent"] for each in reports] == [columns * 16] * 2
        share = tg.load(path).store.bytes_on_disk / 2
        shutil.rmtree(path)
        return reports, share, (8 * grid.num_dst + 4 * grid.num_edges) / 2

    (small, *_), (large, share, plan) = run(2, 2), run(2048, 1024)
    assert share > 1.9 * BUDGET
    for base, report in zip(small, large, strict=True):
        assert report["bytes_read"] == pytest.approx(share + plan, rel=0.15)
        assert report["peak_rss_bytes"] - base["peak_rss_bytes"] <= 1.1 * BUDGET
