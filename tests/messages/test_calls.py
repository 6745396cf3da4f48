"""Torch, native and mixed calls, and what a program tells about them."""

import copy

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import (
    REDUCERS,
    assert_matches_reference,
    assert_same,
    call_of,
    every_role,
    graph_named,
    inputs_for,
    normal,
    program,
)
from tiga.compiler.ir import TRACED_ROWS

GRAPH = graph_named("empty rows")


def native(tensor):
    return tg.tensor(tensor.tolist(), dtype=tg.float64, requires_grad=True)


@pytest.mark.parametrize("name", ["mean", "softmax", "recurrence"])
def test_native_layers_are_lazy_and_have_torchs_gradients(name):
    layer, inputs = every_role(REDUCERS[name]()), inputs_for(GRAPH)

    def loss(x, *others):
        return layer(**call_of(GRAPH, layer(**call_of(GRAPH, x, *others)), *others)).sum()

    natives = list(map(native, inputs))
    result = loss(*natives)
    assert isinstance(result, tg.Tensor)
    assert result.execution is None
    actual = [each.to_torch(copy=True) for each in (result, *tg.autograd.grad(result, natives))]
    expected = loss(*inputs)
    torch.testing.assert_close(actual, [expected, *torch.autograd.grad(expected, inputs)])


def test_torch_tensors_mix_with_features_on_disk(tmp_path):
    layer, (x, *others) = every_role(tg.sum(identity=2)), inputs_for(GRAPH)
    np.save(tmp_path / "x.npy", x.detach())
    mixed = layer(**call_of(GRAPH, tg.open_array(tmp_path / "x.npy"), *others))
    assert_same(mixed, layer.reference(**call_of(GRAPH, x, *others)), others)


def test_a_module_can_be_its_own_program(oracle):
    class Layer(torch.nn.Module, tg.MessagePassing):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 2).double()

        forward = tg.MessagePassing.__call__

        def edge(self, src, dst, edge):
            return self.linear(src.x).relu()

    torch.manual_seed(0)
    layer, call = Layer(), {"graph": GRAPH, "ndata": {"x": normal(14, 3).detach().numpy()}}
    layer(**call)
    twin = copy.deepcopy(layer)
    assert_matches_reference(twin, list(twin.parameters()), **call)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::2, :14].T, lambda x: x[0, :2].expand(14, 2)]
)
def test_fields_need_not_be_contiguous(view):
    x, layer = normal(4, 14), program(lambda src, dst, edge: src.x * dst.x)
    assert_matches_reference(layer, [x], graph=GRAPH, ndata={"x": view(x)})


def test_a_graph_may_have_as_many_rows_as_a_traced_value(oracle):
    x, weight = normal(TRACED_ROWS, 2), normal(2, 2)
    layer = program(
        lambda src, dst, edge: src.x @ weight, node=lambda dst, total: total @ weight + dst.x
    )
    graph = tg.Graph.regular(TRACED_ROWS, 1)
    assert_matches_reference(layer, [x, weight], graph=graph, ndata={"x": x})


def test_torch_fields_are_not_copied(monkeypatch):
    monkeypatch.setenv("TIGA_NUM_THREADS", "2")  # each has a scratch
    x, layer = normal(14, 1100), program(lambda src, dst, edge: src.x)
    with tg.execution() as run, torch.no_grad():
        assert not layer(graph=GRAPH, ndata={"x": x}).requires_grad
    assert run.memory_report()["peak_bytes"]["ram"] < x.nbytes / 2


def test_a_result_may_be_changed_in_place_but_an_input_may_not(oracle):
    x, layer = normal(14, 3), program(lambda src, dst, edge: src.x * src.x, tg.max())
    call = {"graph": GRAPH, "ndata": {"x": x}}
    assert_same(layer(**call).clamp_(0, 1), layer.reference(**call).clamp(0, 1), [x])
    result = layer(**call)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        result.sum().backward()


def test_a_result_is_never_one_of_the_inputs(oracle):
    x = torch.ones(14)
    layer = program(lambda src, dst, edge: src.x, node=lambda dst, total: dst.x)
    layer(graph=GRAPH, ndata={"x": x}).zero_()
    assert x.all()


def test_node_may_return_several_results(oracle):
    x = normal(14, 3)
    layer = program(
        lambda src, dst, edge: src.x,
        node=lambda dst, total: (total, total * dst.x, total.argmax(-1), total),
    )
    call = {"graph": GRAPH, "ndata": {"x": x}}
    for ours, theirs in zip(layer(**call), layer.reference(**call), strict=True):
        torch.testing.assert_close(ours, theirs)
    assert_same(sum(layer(**call)[:2]), sum(layer.reference(**call)[:2]), [x])


def test_parameters_go_to_the_methods_that_name_them(oracle):
    layer = program(
        lambda src, dst, edge, *, a, mode="plain": a if mode == "count" else -a,
        node=lambda dst, total, b=0: total + b,
    )
    result = layer(graph=tg.Graph.regular(2, 3), src={}, dst={}, a=2, b=0.5, mode="count")
    assert result.tolist() == [6.5, 6.5]


def test_variants_are_counted_and_a_new_number_is_not_one():
    layer = every_role(tg.sum(identity=2))
    with pytest.raises(RuntimeError, match="not been called"):
        layer.explain()
    for graph in (GRAPH, graph_named("duplicates")):
        layer(**call_of(graph, *inputs_for(graph)))
    assert layer.cache_info == {"hits": 1, "misses": 1, "variants": 1}
    for scale in (0.5, 0.25):
        layer(**call_of(GRAPH, *inputs_for(GRAPH)[:3], scale))
    assert layer.cache_info == {"hits": 2, "misses": 2, "variants": 2}
    assert layer.variants[-1] is layer.last_variant
    assert "nothing compiled" in layer.explain()


def test_a_program_reports_the_passes_that_ran():
    layer = every_role(tg.sum(identity=2))
    result = layer(**call_of(GRAPH, *inputs_for(GRAPH)), page_rows=5)
    assert "3 pages of up to 5 rows" in layer.explain()
    assert {each.stage for each in layer.diagnostics} == {"forward"}
    assert [(s.family, s.row_tile, s.pipeline_stages) for s in layer.schedules] == [("csr", 5, 1)]
    assert "i64 kernel(" in layer.code("c")
    assert "message" in layer.ir()
    with pytest.raises(KeyError, match=r"'ptx' was not produced.*domain"):
        layer.code()
    result.sum().backward()
    assert "backward: plan: resident sources, over the transpose" in layer.explain()
    assert len(layer.schedules) == 3


def test_a_lazy_call_is_explained_before_it_runs():
    layer = every_role(tg.sum(identity=2))
    result = layer(**call_of(GRAPH, *map(native, inputs_for(GRAPH))))
    assert "forward, not run yet: plan: resident sources" in layer.explain()
    assert result.execution is None
    result.realize()
    assert "forward: plan: resident sources" in layer.explain()
