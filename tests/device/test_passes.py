"""Message passing on a device, by every plan, forward and backward, against eager Torch."""

import numpy as np
import pytest
import torch

import tiga as tg
from tests.device.support import assert_close, get, gradients, live, native, on_disk, put
from tests.messages.support import (
    BLOCKS,
    COALESCED,
    PANELS,
    PLANS,
    REDUCERS,
    RESIDENT,
    SHUFFLE,
    USED,
    call_of,
    every_role,
    graph_named,
    inputs_for,
    normal,
    plan_of,
    program,
    take_plan,
)
from tests.paging.support import tune

pytestmark = pytest.mark.usefixtures("card")

KiB = 1024


def expected_of(layer, graph):
    inputs, cotangent = inputs_for(graph), normal(graph.num_dst, 3, seed=9).detach()
    result = layer.reference(**call_of(graph, *inputs))
    return inputs, cotangent, [result, *torch.autograd.grad(result, inputs, cotangent)]


def natively(layer, graph, leaves, cotangent, **options):
    result = layer(**call_of(graph.to("cuda"), *leaves), **options)
    return [result, *tg.autograd.grad(result, leaves, grad_output=native(cotangent))]


@pytest.mark.parametrize(
    ("name", "plan"),
    [*(("sum", plan) for plan in PLANS), ("recurrence", RESIDENT), ("sum", USED)],
)
def test_every_plan_with_many_pages_and_split_rows(name, plan, monkeypatch):
    layer, graph = every_role(REDUCERS[name]()), graph_named("split row")
    inputs, cotangent, expected = expected_of(layer, graph)
    take_plan(plan)
    assert_close(natively(layer, graph, list(map(native, inputs)), cotangent), expected)
    assert plan_of(layer) == plan


def test_column_panels_pass_through_ram(card):
    layer, graph = every_role(REDUCERS["sum"]()), graph_named("split row")
    inputs, cotangent, expected = expected_of(layer, graph)
    take_plan(PANELS)
    with tg.execution() as scope:
        assert_close(natively(layer, graph, list(map(native, inputs)), cotangent), expected)
    assert plan_of(layer) == PANELS
    assert scope.memory_report()["bytes_written"] == 0


@pytest.mark.parametrize("edges", ["empty rows", "no edges", "no nodes", "rectangular"])
def test_torch_tensors_go_in_and_come_out_on_the_caller_s_stream(edges, card):
    layer, graph = every_role(REDUCERS["sum"]()), graph_named(edges)
    inputs, cotangent, expected = expected_of(layer, graph)
    graph = tg.Graph.from_csr(*map(put, graph.resolve_csr()), num_src=graph.num_src)
    leaves = list(map(put, inputs))
    with card.using(card.new_stream()):
        result = layer(**call_of(graph, *leaves))
        assert isinstance(result, torch.Tensor)
        assert_close([result, *gradients(result, leaves, put(cotangent))], expected)


def test_a_prepared_call_reads_new_values_into_the_same_result(card):
    x, graph = put(torch.tensor([1.0, 2.0, 3.0])), tg.Graph.regular(3, 3, device="cuda")
    submit = program(lambda src, dst, edge: src.x).prepare(graph=graph, src={"x": x}, dst={})
    assert get(result := submit()).tolist() == [6] * 3
    card.copy(x, np.ones(3, np.float32), wait=True)
    assert submit() is result
    assert get(result).tolist() == [3] * 3
    assert tg.from_torch(x)[:2].prepare()().tolist() == [1, 1]


SOURCES, ROWS = 20_000, 4000


def spread_graph(reach):
    dst = np.arange(ROWS).repeat(4)
    src = (dst + np.random.default_rng(0).integers(reach, size=len(dst))) % SOURCES
    return tg.Graph.from_coo(src, dst, num_src=SOURCES, num_dst=ROWS)


@pytest.mark.parametrize(
    ("plan", "reach", "budget"),
    [
        (RESIDENT, SOURCES, 640 * KiB),
        (COALESCED, 20, 400 * KiB),
        (BLOCKS, SOURCES, 400 * KiB),
        (PANELS, SOURCES, 400 * KiB),
        (SHUFFLE, SOURCES, 400 * KiB),
        (USED, SOURCES, 400 * KiB),
    ],
)
def test_the_planner_pages_from_disk_within_every_budget(plan, reach, budget, card, tmp_path):
    """The source field has 469 KiB, and so has its gradient, which streams back."""
    layer, graph = every_role(REDUCERS["sum"]()), spread_graph(reach)
    inputs, cotangent, expected = expected_of(layer, graph)
    budgets = {"device": budget, "host-pinned": 128 * KiB, "ram": 2048 * KiB}
    if plan in (PANELS, SHUFFLE, USED):  # by itself it takes them only for much larger sources
        tune(strategy=plan, widest_panel=1)
    with tg.execution(memory=budgets, eviction="lru", spill_dir=tmp_path) as scope:
        files = [on_disk(x, tmp_path / f"{index}.npy") for index, x in enumerate(inputs)]
        assert_close(natively(layer, graph, files, cotangent), expected)
    assert plan_of(layer) == plan
    peaks = scope.memory_report()["peak_bytes"]
    assert all(0 < peaks[tier] <= most for tier, most in budgets.items())
    assert getattr(card, "peak", 0) <= budget
    assert getattr(card, "pinned_peak", 0) <= budgets["host-pinned"]
    assert live(scope)["host-pinned"] == 0


def test_a_store_and_its_fields_open_on_the_device(tmp_path):
    pytest.importorskip("xxhash")
    layer, graph = every_role(REDUCERS["sum"]()), spread_graph(20)
    (x, y, w, scale), _, (expected, *_) = expected_of(layer, graph)
    tg.save(graph, tmp_path / "g.gfg", fields={"src": {"x": x}, "edge": {"w": w}})
    for memory in ({}, {"device": 256 * KiB}):
        with tg.execution(memory=memory, eviction="lru", spill_dir=tmp_path):
            stored = tg.load(tmp_path / "g.gfg", device="cuda")
            x, w = stored.fields("src")["x"], stored.fields("edge")["w"]
            assert_close([layer(**call_of(stored, x, native(y), w, native(scale)))], [expected])
    assert str(stored.transpose().fields("edge")["w"].device) == "cuda:0"


@pytest.mark.parametrize("options", [{}, {"page_rows": 7}, {"page_rows": 7, "prefetch": False}])
def test_a_triangular_graph_needs_no_columns(options):
    layer, graph = every_role(REDUCERS["sum"]()), tg.Graph.triangular(20)
    inputs, cotangent, expected = expected_of(layer, graph)
    assert_close(natively(layer, graph, list(map(native, inputs)), cotangent, **options), expected)
    assert layer.schedules[0].family != "csr"


def test_each_constructor_puts_its_graph_on_the_device():
    ends = put(torch.tensor([0, 1, 3]))
    ring = tg.Graph.regular(4, 2, device="cuda")
    with tg.execution(device="cuda"):
        in_scope = tg.Graph.dense(3), tg.Graph.triangular(3)
    graphs = {
        ring: [2] * 4,
        ring.transpose(): [2] * 4,
        tg.Graph.cat([ring, in_scope[0]]): [2] * 4 + [3] * 3,
        in_scope[1]: [1, 2, 3],
        tg.Graph.stencil([3], device="cuda"): [2, 3, 2],
        tg.Graph.from_coo(ends, ends): [1, 1, 0, 1],
        tg.Graph.cu_seqlens(ends): [1, 1, 2],
    }
    count = program(lambda src, dst, edge: 1.0)
    for graph, degrees in graphs.items():
        assert get(count(graph, {}, {})).tolist() == get(graph.in_degree()).tolist() == degrees
        assert {str(x.device) for x in (graph, graph.edge_order, *graph.resolve_csr())} == {
            "cuda:0"
        }


def test_neighbours_are_searched_for_positions_on_the_device():
    pytest.importorskip("scipy")
    pytest.importorskip("xxhash")
    points = put(normal(5, 2).detach())
    lengths = program(lambda src, dst, edge: edge.distance)
    expected = lengths(tg.Graph.radius(get(points), 1.5, periodic=[4, 4]), {}, {})
    assert_close([lengths(tg.Graph.radius(points, 1.5, periodic=[4, 4]), {}, {})], [expected])


def test_a_graph_and_its_fields_share_a_device():
    here, there = tg.Graph.regular(3, 1), tg.Graph.regular(3, 1, device="cuda")
    layer, ends = program(lambda src, dst, edge: src.x), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="'x' is on cpu, but the graph is on cuda:0"):
        layer(there, {"x": tg.tensor([1.0, 2.0, 3.0])}, {})
    with pytest.raises(ValueError, match="src is on cuda:0 but dst is on cpu"):
        tg.Graph.from_coo(put(ends), ends)
    with pytest.raises(ValueError, match="on one device, not cpu and cuda:0"):
        tg.Graph.cat([here, there])
    assert layer(there.to("cpu"), {"x": tg.tensor([1.0, 2.0, 3.0])}, {}).tolist() == [1, 2, 3]


@pytest.mark.parametrize("move", [put, lambda x: x], ids=["on the device", "on the host"])
@pytest.mark.parametrize("budget", [{}, {"device": 16 * KiB}])
def test_no_kernel_follows_a_bad_column(move, budget):
    offsets, columns = torch.arange(0, 4001, 1000), torch.zeros(4000, dtype=torch.int64)
    columns[3500] = 4
    graph = tg.Graph.from_csr(move(offsets), move(columns), num_src=4).to("cuda")
    with tg.execution(memory=budget) as scope, pytest.raises(ValueError, match="4 at edge 3500"):
        program(lambda src, dst, edge: src.x)(graph, {"x": put(torch.ones(4))}, {})
    assert live(scope)["host-pinned"] == 0
