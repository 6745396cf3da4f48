"""Column panels: which kernels can be cut, and that cutting changes no bit."""

import re

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import (
    PANELS,
    REDUCERS,
    RESIDENT,
    assert_same,
    graph_named,
    normal,
    plan_of,
    program,
    take_plan,
)
from tests.paging.support import tune
from tiga.compiler.panels import cuts_of
from tiga.storage.rows import Formula
from tiga.tensors.creation import from_source

SOFTMAX = tg.online_softmax(deterministic=True)
FIELDS = {
    "src": {"x": (6,), "k": (3, 2), "v": (3, 4), "a": (3,), "s": (), "z": (4,)},
    "dst": {"y": (6,), "q": (3, 2), "b": (3,)},
    "edge": {"w": (), "e": (6,)},
}


def call_with(graph, dtype=torch.float64):
    rows = {"src": graph.num_src, "dst": graph.num_dst, "edge": graph.num_edges}
    return {"graph": graph} | {
        role: {
            name: normal(rows[role], *shape, seed=ord(name), dtype=dtype)
            for name, shape in fields.items()
        }
        for role, fields in FIELDS.items()
    }


def leaves_of(call):
    return [x for role in FIELDS for x in call[role].values()]


def in_panels(width):
    take_plan(PANELS)
    tune(widest_panel=width)


def passes_in_panels(layer):
    return re.findall(rf"(\w+): plan: {PANELS}", layer.explain())


@pytest.mark.parametrize(
    ("edge", "groups"),
    [
        (lambda src, dst, edge: src.x * edge.w[:, None] - dst.y, [6]),
        (lambda src, dst, edge: src.v * src.a[:, :, None], [3, 4]),
        (lambda src, dst, edge: src.v * (src.k * dst.q).sum(-1, keepdim=True), [3, 4]),
        (lambda src, dst, edge: src.x.view(-1, 3, 2) * dst.b[:, :, None], [3]),
        (lambda src, dst, edge: src.v.transpose(1, 2).cumsum(1), [3]),
        (lambda src, dst, edge: torch.cat([src.v, src.k], 2)[:, :, 1:], [3]),
        (lambda src, dst, edge: src.x * src.z.sum(-1, keepdim=True), [6]),
        (lambda src, dst, edge: src.x * (src.x * dst.y).sum(-1, keepdim=True), []),
        (lambda src, dst, edge: src.x.flip(1), []),
        (lambda src, dst, edge: src.x[:, :3] * src.x[:, 3:], []),
        (lambda src, dst, edge: src.x.cumsum(1), []),
        (lambda src, dst, edge: src.x[:, :, None] * src.x[:, None, :], []),
        (lambda src, dst, edge: src.v.sum(1), []),
        (lambda src, dst, edge: src.s, []),
    ],
)
def test_the_ways_to_cut_a_kernel(edge, groups, monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    layer, call = program(edge), call_with(graph_named("rectangular"))
    in_panels(1)
    assert_same(layer(**call), layer.reference(**call), leaves_of(call))
    kernel = layer.last_variant.observer.reports[0][1].plan.workload.kernel
    assert [cut.groups for cut in cuts_of(kernel)] == groups
    assert (plan_of(layer) == PANELS) is bool(groups)


@pytest.mark.parametrize("edges", ["split row", "no edges"])
@pytest.mark.parametrize("name", REDUCERS)
def test_every_reducer_with_every_role_cut(name, edges, monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    reducer, scale = REDUCERS[name](), normal(6)

    def edge(src, dst, edge, scale):
        message = 1 + (src.x * edge.w[:, None] + dst.y * edge.e) * scale / 8
        return reducer(src.s, message) if name == "softmax" else message

    layer = program(edge, reducer, lambda dst, m: m * (m * dst.y).sum(-1, keepdim=True))
    call = call_with(graph_named(edges)) | {"scale": scale}
    in_panels(4)
    assert_same(layer(**call), layer.reference(**call), [*leaves_of(call), scale])
    assert plan_of(layer) == PANELS


def attention(src, dst, edge):
    return SOFTMAX((src.k * dst.q).sum(-1) + edge.w[:, None], src.v)


@pytest.mark.parametrize(
    ("edge", "reducer", "dtype"),
    [
        (attention, SOFTMAX, torch.float32),
        (lambda src, dst, edge: src.x.exp(), tg.mean(empty=0, deterministic=True), torch.bfloat16),
    ],
)
def test_compiled_panels_give_the_bits_of_resident_sources(edge, reducer, dtype):
    layer, call, found = program(edge, reducer), call_with(graph_named("split row"), dtype), []
    used = [call["src"][name] for name in ("kv" if edge is attention else "x")]
    for choose in (lambda: take_plan(RESIDENT), lambda: in_panels(2)):
        choose()
        result = layer(**call)
        found.append([result, *torch.autograd.grad(result, used, result.detach())])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert passes_in_panels(layer) == ["forward", "backward"]


def test_a_table_is_cut_with_the_rows_that_it_multiplies(monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    graph, table = graph_named("split row"), normal(5, 6)
    layer = program(lambda src, dst, edge, table: src.x * table[edge.kind])
    x, kind = normal(graph.num_src, 6), torch.arange(graph.num_edges) % 5
    call = {"graph": graph, "src": {"x": x}, "dst": {}, "edge": {"kind": kind}, "table": table}
    in_panels(4)
    assert_same(layer(**call), layer.reference(**call), [x, table])
    assert passes_in_panels(layer) == ["forward", "backward"]
    with pytest.raises(IndexError, match="5 is outside"):
        layer(**call | {"edge": {"kind": kind + 1}})


def test_an_input_that_is_computed_as_it_is_read_is_read_once(monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    layer, reads = program(lambda src, dst, edge: src.x * edge.w[:, None]), []
    weights = Formula(18_000, np.dtype(float), lambda at: reads.append(len(at)) or at % 2)
    x = np.arange(54.0).reshape(9, 6)
    graph = tg.Graph.from_csr(np.arange(10) * 2000, np.arange(9).repeat(2000))
    in_panels(2)
    assert np.array_equal(layer(graph, {"x": x}, {}, {"w": from_source(weights)}), 1000 * x)
    assert "3 panels" in layer.explain() and sum(reads) == 18_000


@pytest.mark.parametrize(("shape", "is_cut"), [((16, 16), True), ((3, 16, 16), False)])
def test_no_cut_turns_a_sum_into_a_matrix_product(shape, is_cut, monkeypatch):
    """One head's weights would be a matrix, and a product rounds otherwise than a sum."""
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    graph, weights = graph_named("rectangular"), normal(*shape).detach()
    layer = program(lambda src, dst, edge: ((src.x * edge.w).tanh()[..., None] * weights).sum(-2))
    x, w = normal(graph.num_src, 3, 16), normal(graph.num_edges, 1, 1)
    in_panels(1)
    assert_same(
        layer(graph, {"x": x}, {}, {"w": w}), layer.reference(graph, {"x": x}, {}, {"w": w}), [x]
    )
    assert (plan_of(layer) == PANELS) is is_cut


def test_a_fault_in_one_panel_is_raised(monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    layer, x = program(lambda src, dst, edge: 12 // src.x), torch.full((9, 6), 4)
    in_panels(2)
    assert (layer(tg.Graph.regular(9, 2), {"x": x}, {}) == 6).all()
    assert plan_of(layer) == PANELS
    x[3, 2] = 0
    with pytest.raises(ZeroDivisionError):
        layer(tg.Graph.regular(9, 2), {"x": x}, {})


def test_a_sum_over_the_result_runs_with_the_join(monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    layer, x = program(lambda src, dst, edge: src.x), np.arange(54.0).reshape(9, 6)
    in_panels(4)
    result = layer(tg.Graph.triangular(9), {"x": x}, {})
    assert (result * result).sum().item() == (x.cumsum(0) ** 2).sum()
    assert "2 panels" in layer.explain()
