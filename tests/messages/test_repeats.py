"""A small Torch call that comes again and again is bound once, and means what it did at first."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import tiga as tg
from tests.messages.support import assert_matches_reference, graph_named, normal, program
from tiga.borrowed import ChangedError
from tiga.kernels.c import runner as c_runner
from tiga.messages import passing
from tiga.paging.passes.kernel_pass import KernelPass
from tiga.storage.memory.scope import current_scope

pytestmark = pytest.mark.usefixtures("oracle")


@pytest.fixture
def traces(monkeypatch):
    seen, trace = [], passing.traced_call
    monkeypatch.setattr(passing, "traced_call", lambda *x: seen.append(None) or trace(*x))
    return seen


def weighted(src, dst, edge):
    return src.x * edge.w[:, None]


def bound(layer, graph, x, w):
    def call(x, w):
        return layer(graph, {"x": x}, {}, {"w": w})

    for _ in range(3):
        call(x, w)
    return call


@pytest.mark.parametrize("name", ["split row", "no edges", "rectangular"])
@pytest.mark.parametrize("reducer", [tg.sum(), tg.mean(empty=0), tg.max(empty=0)])
def test_each_call_has_its_own_values_and_gradients(traces, name, reducer):
    graph, layer = graph_named(name), program(weighted, reducer, lambda dst, x: (x + dst.y).tanh())
    for seed in range(7):
        x, y = normal(graph.num_src, 3, seed=seed), normal(graph.num_dst, 3, seed=seed + 9)
        w = normal(graph.num_edges, seed=seed)
        x = x.t().contiguous().t() if seed == 5 else x
        fields = {"src": {"x": x}, "dst": {"y": y}, "edge": {"w": w}}
        assert_matches_reference(layer, [x, y, w], graph=graph, **fields)
    assert len(traces) == 3


def test_calls_that_overlap_and_results_that_are_changed():
    graph, layer = graph_named("split row"), program(weighted, tg.max(empty=0))
    inputs = [(normal(30, 2, seed=seed), normal(420, seed=seed)) for seed in range(4)]
    call = bound(layer, graph, *inputs[0])
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda pair: call(*pair), inputs))
    for (x, w), result in zip(inputs, results, strict=True):
        expected = layer.reference(graph, {"x": x}, {}, {"w": w}).mul(3).sum()
        assert_close(*(torch.autograd.grad(y, (x, w)) for y in (result.mul_(3).sum(), expected)))


def test_second_derivatives_and_results_without_a_cotangent():
    layer = program(weighted, node=lambda dst, total: (total.sin(), total * total))
    x, w = normal(3, 2), normal(6, seed=1)
    call = bound(layer, graph_named("duplicates"), x, w)
    assert torch.autograd.gradcheck(call, (x, w)) and torch.autograd.gradgradcheck(call, (x, w))


def test_one_tensor_in_two_roles_is_another_form():
    graph, layer = graph_named("duplicates"), program(lambda src, dst, edge: src.x * dst.x.exp())
    x, y = normal(3), normal(3, seed=1)
    for other in [x] * 5 + [y] * 5 + [y.detach()] * 5:
        inputs = [x, y] if other is y else [x]
        assert_matches_reference(layer, inputs, graph=graph, src={"x": x}, dst={"x": other})
    with torch.no_grad():
        assert not layer(graph, ndata={"x": x}).requires_grad


def test_a_field_that_backward_needs_must_not_change():
    x, w = normal(3, 2).clone(), torch.ones(6, dtype=torch.float64)
    call = bound(program(weighted), graph_named("duplicates"), x, w)
    result = call(x, w).sum()
    x.mul_(2)
    result.backward(retain_graph=True)
    w.numpy()[0] = 5
    with pytest.raises(ChangedError):
        result.backward()


def test_it_follows_the_edges_and_the_numbers_that_the_function_reads():
    class Scaled(tg.MessagePassing):
        scale = 1

        def edge(self, src, dst, edge):
            return self.scale * src.x

    columns, layer, x = torch.tensor([0, 1]), Scaled(), torch.tensor([1.0, 10.0])
    graph = tg.Graph.from_csr(torch.tensor([0, 1, 2]), columns)
    assert [layer(graph, {"x": x}, {}).tolist() for _ in range(5)] == [[1, 10]] * 5
    layer.scale = 2
    assert [layer(graph, {"x": x}, {}).tolist() for _ in range(5)] == [[2, 20]] * 5
    columns[0] = 1
    assert layer(graph, {"x": x}, {}).tolist() == [20, 20]


def test_explain_tells_of_the_latest_call_alone():
    layer, x, w = program(weighted), normal(3, 2), torch.ones(6, dtype=torch.float64)
    call = bound(layer, graph_named("duplicates"), x, w)
    for _ in range(3):
        call(x, w).sum().backward()
    assert [(way, x.pages) for way, x in layer.last_variant.observer.reports] == [
        ("forward", 1),
        ("backward", 1),
    ]
    assert "over the transpose" in layer.explain() and layer.cache_info["hits"] == 5


def test_it_keeps_neither_the_graph_nor_the_tensors():
    graph, x, w = graph_named("duplicates"), normal(3, 2), normal(6)
    call = bound(layer := program(weighted), graph, x, w)
    result = call(x, w)
    result.sum().backward()
    gone = [weakref.ref(each) for each in (graph.relation, x, w, result)]
    gc.disable()
    try:
        del graph, x, w, call, result
        assert layer.explain() and not any(each() is not None for each in gone)
    finally:
        gc.enable()


@pytest.mark.parametrize("reducer", [tg.sum(), tg.mean(empty=0)])
@pytest.mark.parametrize("how", ["plain", "create_graph", "unused result"])
def test_backward_reads_the_saved_values_and_not_the_fields_behind_them(traces, reducer, how):
    def node(dst, total):
        result = (total + dst.x).tanh()
        return (result, total) if how == "unused result" else (result,)

    graph, layer = graph_named("duplicates"), program(weighted, reducer, node)
    gradients, passes, fixed = [], [], {"w": normal(6).detach()}
    for _ in range(5):
        x = normal(3, 2).clone()
        loss = layer(graph, ndata={"x": x}, edge=fixed)[0].sum()
        x.data.zero_()
        gradients += torch.autograd.grad(loss, x, create_graph=how == "create_graph")
        passes.append([way for way, _ in layer.last_variant.observer.reports])
    assert_close(gradients, gradients[:1] * 5)
    assert passes == passes[:1] * 5 and len(traces) == 3


@pytest.fixture
def passes(monkeypatch):
    """Those that go the whole way from a step to its launch."""
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "native")
    seen, run = [], KernelPass.run
    monkeypatch.setattr(KernelPass, "run", lambda *x: seen.append(None) or run(*x))
    return seen


@pytest.mark.parametrize("name", ["split row", "no edges", "rectangular"])
def test_plain_launches_are_replayed_until_an_array_is_not_plain(passes, name):
    graph, layer, counts = graph_named(name), program(weighted), []
    for seed in range(8):
        x, w = normal(graph.num_src, 3, seed=seed), normal(graph.num_edges, seed=seed + 9)
        x = x.t().contiguous().t() if seed == 7 else x
        passes.clear()
        assert_matches_reference(layer, [x, w], graph=graph, src={"x": x}, dst={}, edge={"w": w})
        counts.append(len(passes))
        assert "forward: plan" in layer.explain()
    assert counts[3] and counts[7]
    assert counts[4:7] == [0] * 3 or not graph.num_edges


def test_a_replay_with_much_work_is_shared_among_threads(passes, monkeypatch):
    monkeypatch.setenv("TIGA_NUM_THREADS", "2")
    monkeypatch.setattr(c_runner, "_WORK_PER_THREAD", 64)
    graph, layer = graph_named("split row"), program(weighted)
    for seed in range(6):
        x, w = normal(30, 3, seed=seed), normal(420, seed=seed + 9)
        passes.clear()
        assert_matches_reference(layer, [x, w], graph=graph, src={"x": x}, dst={}, edge={"w": w})
    assert not passes


@pytest.mark.parametrize(
    ("spoil", "error", "said"),
    [
        (lambda x: x[1:], ValueError, "one row for each"),
        (lambda x: x.to("meta"), ValueError, "is on meta"),
        (lambda x: x.to_sparse(), TypeError, "dense"),
        (lambda x: x.tolist(), TypeError, "not list"),
    ],
)
def test_fields_are_still_checked_once_a_call_is_bound(spoil, error, said):
    x, w = normal(3, 2), normal(6)
    call = bound(program(weighted), graph_named("duplicates"), x, w)
    with pytest.raises(error, match=said):
        call(spoil(x), w)


def test_a_replay_reports_as_a_run_does_and_survives_eviction(passes):
    blocks = current_scope().memory.blocks
    others = [reference() for reference in list(blocks.values())]  # other tests need theirs in RAM
    graph, layer = graph_named("split row"), program(weighted)
    x, w, cotangent = normal(30, 2), normal(420).detach(), normal(32, 2, seed=1).detach()
    call, texts = bound(layer, graph, x, w), []
    expected = torch.autograd.grad(layer.reference(graph, {"x": x}, {}, {"w": w}), x, cotangent)
    for turn in range(4):
        passes.clear()
        assert_close(torch.autograd.grad(call(x, w), x, cotangent), expected)
        assert bool(passes) is (turn in (0, 3))
        lines = (each.message for each in layer.diagnostics)
        texts.append([line for line in lines if not line.startswith(("time", "backend"))])
        for reference in list(blocks.values()) if turn == 2 else ():
            if (block := reference()) and block not in others:
                block.evict()
    assert texts[0] == texts[1] == texts[2]
