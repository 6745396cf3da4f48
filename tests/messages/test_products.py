"""Layers in edge functions: on the nodes, behind a sum, and on blocks of edges."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import tiga as tg
from tests.messages.support import PLANS, TanhCell, assert_same, normal, program, take_plan
from tests.paging.support import tune

NODES, EDGES, WIDTH = 43, 1300, 32  # the last three nodes have no edges
SOURCES, TARGETS = torch.from_numpy(np.random.default_rng(0).integers(NODES - 3, size=(2, EDGES)))
TARGETS[:300], SOURCES[280:420] = 4, 9  # a long row in each direction, and many equal edges
GRAPH = tg.Graph.from_coo(SOURCES, TARGETS, num_src=NODES, num_dst=NODES)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def mlp(*widths, activation=nn.ReLU, dtype=torch.float32):
    torch.manual_seed(0)
    layers = [(nn.Linear(*pair), activation()) for pair in pairwise(widths)]
    return nn.Sequential(*[each for pair in layers for each in pair][:-1]).to(dtype)


def features(dtype=torch.float32):
    return normal(NODES, WIDTH, dtype=dtype)


def edge_conv(module, reducer):
    return program(lambda src, dst, edge: module(torch.cat([dst.x, src.x - dst.x], -1)), reducer)


def native_edge_conv(w1, b1, w2, b2, reducer):
    def edge(src, dst, edge):
        return (tg.concat([dst.x, src.x - dst.x], 1) @ w1.T + b1).relu() @ w2.T + b2

    return program(edge, reducer)


def products_by_pass(layer):
    """How many products each pass of the latest call had on its edges."""
    reports = layer.last_variant.observer.reports
    return [len(report.plan.workload.kernel.products) for _, report in reports]


def outcome(layer, module, x, call="__call__", graph=GRAPH, **options):
    result = getattr(layer, call)(graph, ndata={"x": x}, **options)
    cotangent = normal(*result.shape, seed=5).detach().to(result.dtype)
    return result, *torch.autograd.grad(result, [x, *module.parameters()], cotangent)


@pytest.mark.parametrize(
    ("reducer", "products"),
    [(tg.max(empty=0), [1, 2, 2]), (tg.mean(empty=0), [0, 0, 0])],
    ids=["max", "mean"],
)
def test_only_what_must_stays_on_the_edges(reducer, products):
    module, x = mlp(2 * WIDTH, 19, 70), features()
    layer = edge_conv(module, reducer)
    actual = outcome(layer, module, x)
    torch.testing.assert_close(actual, outcome(layer, module, x, "reference"), **CLOSE)
    assert products_by_pass(layer) == products
    assert "gf_tensor.matmul" in layer.ir()


def test_nothing_moves_to_nodes_that_outnumber_the_edges():
    module = mlp(WIDTH, 19)
    layer = program(lambda src, dst, edge: module(src.x))
    graph = tg.Graph.from_coo(SOURCES[-30:], TARGETS[-30:], num_src=NODES, num_dst=NODES)
    call = {"graph": graph, "ndata": {"x": features()}}
    torch.testing.assert_close(layer(**call), layer.reference(**call))
    assert products_by_pass(layer) == [1]


@pytest.mark.parametrize("sizes", [(5000, 50), (50, 2500)], ids=["sources", "destinations"])
def test_nothing_moves_to_nodes_where_it_could_not_be_stored(sizes):
    ends = [torch.arange(12_000) % size for size in sizes]
    graph = tg.Graph.from_coo(*ends, num_src=sizes[0], num_dst=sizes[1])
    module, (x, y) = mlp(64, 64), (normal(n, 64, dtype=torch.float32).detach() for n in sizes)
    layer = program(
        lambda src, dst, edge: module(src.x).sin() if len(x) > len(y) else module(src.x * dst.y),
        node=lambda dst, total: total.amax(1),
    )
    call = {"graph": graph, "src": {"x": x}, "dst": {"y": y}}
    for disk, products in (("64MiB", [0]), (0, [1])):
        with tg.execution(memory={"ram": "1MiB", "nvme": disk}), torch.no_grad():
            torch.testing.assert_close(layer(**call), layer.reference(**call), **CLOSE)
        assert products_by_pass(layer) == products


def test_differences_keep_their_digits():
    """Far from the origin, the products of the two endpoints agree in all of float32's."""
    module, exact = mlp(WIDTH, 19, 70), mlp(WIDTH, 19, 70, dtype=torch.float64)
    x = (features() + 1e6).detach().requires_grad_()
    layers = [
        program(lambda src, dst, edge, each=each: each(src.x - dst.x)) for each in (module, exact)
    ]
    expected = outcome(layers[1], exact, x.double(), "reference")
    actual = outcome(layers[0], module, x)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3, check_dtype=False)
    assert products_by_pass(layers[0]) == [0, 0, 0]


def test_a_node_without_edges_may_hold_anything():
    module, x = (
        nn.Sequential(nn.LayerNorm(WIDTH), mlp(WIDTH, 24, 19, activation=nn.Tanh)),
        features(),
    )
    x.data[-3:] = torch.tensor([math.nan, math.inf, 0])[:, None]
    layer = program(lambda src, dst, edge: module(src.x / src.x.norm(dim=1, keepdim=True)).sin())
    actual = outcome(layer, module, x)
    torch.testing.assert_close(actual, outcome(layer, module, x, "reference"), **CLOSE)
    assert products_by_pass(layer) == [0, 0]


@pytest.mark.parametrize("where", ["x", "weight"])
def test_an_infinity_reaches_the_elements_that_it_does_in_torch(where):
    module, x = mlp(2 * WIDTH, 19, 70), features()
    {"x": x, "weight": module[2].weight}[where].data[7, 3] = math.inf
    layer = edge_conv(module, tg.mean(empty=0))
    actual, expected = (each(GRAPH, ndata={"x": x}) for each in (layer, layer.reference))
    assert torch.equal(actual.isfinite(), expected.isfinite())
    assert not actual.isfinite().all()
    assert not actual[-3:].any()


def test_zeros_are_not_skipped_beside_an_infinity():
    weight, e = normal(19, 70, dtype=torch.float32), normal(EDGES, 19, dtype=torch.float32)
    e.data *= e.data > 1.5
    weight.data[2, 5], e.data[11, 0] = math.inf, math.inf
    actual = tg.map_edges(lambda src, dst, edge: edge.e @ weight, GRAPH, edge={"e": e})
    for result in (actual, e @ weight):
        result.backward((normal(EDGES, 70) > 1.5).float())
        gradients, e.grad, weight.grad = (e.grad, weight.grad), None, None
        if result is actual:
            ours = actual, *gradients
    torch.testing.assert_close(ours, (result, *gradients), equal_nan=True, **CLOSE)


def test_factors_and_further_terms_move_with_a_product_behind_the_sum():
    first, second, norm = mlp(WIDTH, 33), mlp(33, WIDTH), nn.BatchNorm1d(WIDTH).eval()
    norm.running_mean += 1

    def edge(src, dst, edge):
        return (norm(second(first(src.x * dst.x))) * edge.w[:, None] - src.x) / 3

    x, w = features(), normal(EDGES, seed=1, dtype=torch.float32)
    layer, call = program(edge), {"graph": GRAPH, "ndata": {"x": x}, "edge": {"w": w}}
    learned = [p for each in (first, second, norm) for p in each.parameters()]
    assert_same(layer(**call), layer.reference(**call), [x, w, *learned], rtol=1e-4, atol=1e-3)
    assert not any(products_by_pass(layer))


@pytest.mark.parametrize("stop", ["detach", "no_grad"])
def test_the_weights_of_a_frozen_layers_messages_keep_their_gradient(stop, monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    module, gain = mlp(WIDTH, 33), normal(33, seed=2, dtype=torch.float32)

    def edge(src, dst, edge):
        with torch.set_grad_enabled(stop == "detach"):
            y = module(src.x * dst.x) * gain * edge.w[:, None]
        return (y.detach() if stop == "detach" else y) * edge.w[:, None] + gain

    x, w = features(), normal(EDGES, seed=1, dtype=torch.float32)
    layer, inputs = program(edge), [w, gain, x, *module.parameters()]
    actual, expected = (
        torch.autograd.grad(
            call(GRAPH, ndata={"x": x}, edge={"w": w}).sum(), inputs, materialize_grads=True
        )
        for call in (layer, layer.reference)
    )
    torch.testing.assert_close(actual, expected, **CLOSE)
    assert not any(products_by_pass(layer))


def test_a_sum_does_not_overflow_before_its_product():
    module, x = mlp(WIDTH, 70), torch.full((NODES, WIDTH), 1e19)
    module[0].weight.data *= 1e-6
    layer = program(lambda src, dst, edge: module(src.x * dst.x))
    actual, expected = (each(GRAPH, ndata={"x": x}) for each in (layer, layer.reference))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    assert products_by_pass(layer) == [0]


@pytest.mark.parametrize("reducer", [tg.online_softmax(), TanhCell()], ids=["softmax", "in order"])
def test_a_deep_mlp_with_edge_features_in_double_precision(reducer):
    module = mlp(2 * WIDTH + 5, 13, 33, 7, activation=nn.SiLU, dtype=torch.float64)

    def edge(src, dst, edge):
        y = module(torch.cat([src.x, edge.e, dst.x], -1))
        return y if isinstance(reducer, TanhCell) else reducer(y[:, 0], y[:, 1:])

    x, e = features(torch.float64), normal(EDGES, 5, seed=1)
    layer, call = program(edge, reducer), {"graph": GRAPH, "ndata": {"x": x}, "edge": {"e": e}}
    assert_same(layer(**call, page_rows=7), layer.reference(**call), [x, e, *module.parameters()])


def test_several_vectors_for_each_edge_of_a_band():
    module, x = mlp(16, 9, dtype=torch.float64), normal(150, 3, 16)
    layer = program(lambda src, dst, edge: module(src.x * dst.x).tanh() + module(dst.x))
    call = {"graph": tg.Graph.triangular(150), "ndata": {"x": x}}
    assert_same(layer(**call), layer.reference(**call), [x, *module.parameters()])
    assert products_by_pass(layer)[0] == 2


def test_second_derivatives():
    module, x = (
        mlp(2 * WIDTH, 12, 11, activation=nn.Tanh, dtype=torch.float64),
        features(torch.float64),
    )
    layer, inputs = edge_conv(module, tg.max(empty=0)), [x, module[0].weight, module[2].weight]

    def penalty(call):
        found = torch.autograd.grad(
            call(GRAPH, ndata={"x": x}).square().sum(), inputs, create_graph=True
        )
        return sum(each.square().sum() for each in found)

    assert_same(penalty(layer), penalty(layer.reference), inputs)


@pytest.mark.parametrize("plan", PLANS[1:])
def test_every_plan_finds_the_edges_that_a_max_chose(plan):
    module, x = mlp(2 * WIDTH, 19, 70), features()
    layer = edge_conv(module, tg.max(empty=0))
    expected = outcome(layer, module, x, "reference")
    take_plan(plan)
    torch.testing.assert_close(outcome(layer, module, x), expected, **CLOSE)


def test_a_block_of_edges_spans_the_rows_of_a_cached_tile():
    tune(cache_bytes=1024, cache_block=512, scatter_sample=64, shortest_tile_read=1000)
    ends = torch.from_numpy(np.random.default_rng(0).integers(3000, size=(2, 20_000)))
    graph, module = tg.Graph.from_coo(*ends, num_src=3000, num_dst=3000), mlp(2, 64, 2).double()
    graph.expect_passes(16)
    layer = program(lambda src, dst, edge: module(src.x * dst.x).sin())
    call = {"graph": graph, "ndata": {"x": normal(3000, 2)}}
    with torch.no_grad():
        torch.testing.assert_close(layer(**call), layer.reference(**call))
    assert (layer.last_variant.lowering, products_by_pass(layer)) == ("tile", [2])


def test_deterministic_calls_have_the_same_bits_on_any_threads_and_pages(monkeypatch):
    module, x = mlp(2 * WIDTH, 19, 70), features()
    layer, outcomes = edge_conv(module, tg.max(empty=0, deterministic=True)), []
    monkeypatch.setattr("tiga.kernels.c.runner._WORK_PER_THREAD", 1)
    for threads, rows in [(1, None), (3, None), (2, 1), (1, 5)]:
        monkeypatch.setenv("TIGA_NUM_THREADS", str(threads))
        outcomes.append(outcome(layer, module, x, page_rows=rows))
    torch.testing.assert_close(outcomes[0], outcome(layer, module, x, "reference"), **CLOSE)
    torch.testing.assert_close(outcomes[1:], outcomes[:1] * 3, rtol=0, atol=0)


def test_native_tensors_under_a_budget_and_in_the_oracle(tmp_path, monkeypatch):
    module, x = mlp(2 * WIDTH, 19, 70), features()
    expected = outcome(edge_conv(module, tg.max(empty=0)), module, x, "reference")
    for backend, budget in (("native", "256KiB"), ("python", "64MiB")):
        monkeypatch.setenv("TIGA_TENSOR_BACKEND", backend)
        with tg.execution(memory={"ram": budget}, eviction="lru", spill_dir=tmp_path):
            given = [
                tg.tensor(p.detach().numpy(), requires_grad=True) for p in (x, *module.parameters())
            ]
            result = native_edge_conv(*given[1:], tg.max(empty=0))(GRAPH, ndata={"x": given[0]})
            loss = (result * tg.tensor(normal(NODES, 70, seed=5).detach().float().numpy())).sum()
            found = [result, *tg.autograd.grad(loss, given, checkpoint="recompute")]
            actual = [torch.tensor(each.to_numpy()) for each in found]
        torch.testing.assert_close(actual, list(expected), **CLOSE)
