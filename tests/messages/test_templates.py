"""A pure function is traced once. Any other still sees each change of what it reads."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tiga as tg
from tests.messages.support import assert_matches_reference, graph_named, normal, program
from tiga.messages import templates

pytestmark = pytest.mark.usefixtures("oracle")

GRAPH, SCALE, TABLE = tg.Graph.regular(3, 1), 2.0, {"scale": 2.0}


@pytest.fixture
def traces(monkeypatch):
    templates._templates.clear()
    seen, capture = [], templates.capture
    monkeypatch.setattr(templates, "capture", lambda *x: seen.append(x) or capture(*x))
    return seen


def first(layer, x=None, **params):
    return layer(GRAPH, {"x": torch.ones(3) if x is None else x}, {}, **params).tolist()[0]


def test_a_pure_call_is_traced_once_and_has_each_call_s_values_and_gradients(traces):
    def edge(src, dst, edge):
        return F.gelu(src.x * edge.w.unsqueeze(-1)) / math.sqrt(SCALE)

    layer = program(edge, tg.mean(empty=0), lambda dst, mean: torch.tanh(mean + dst.x))
    for seed in range(3):
        graph = graph_named("split row")
        x, y, w = normal(30, 2, seed=seed), normal(32, 2, seed=seed), normal(420, seed=seed)
        assert_matches_reference(
            layer, [x, y, w], graph=graph, src={"x": x}, dst={"x": y}, edge={"w": w}
        )
    assert len(traces) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * np.exp([1.0, 2.0, 3.0]),
        lambda x: np.where([True, False, True], x, 0.0),
        lambda x: np.clip(x, 0, (1.0, 2.0, 3.0)),
    ],
)
def test_a_pure_function_may_make_arrays(function):
    x = np.arange(9.0).reshape(3, 3)
    for layer in [
        program(lambda src, dst, edge: function(src.x)),
        program(lambda src, dst, edge: src.x, node=lambda dst, total: function(total)),
    ] * 2:
        loops = tg.Graph.from_csr(np.arange(4), np.arange(3))
        np.testing.assert_allclose(layer(loops, {"x": x}, {}), function(x))


def test_numbers_that_it_reads_may_change(monkeypatch):
    class Layer(tg.MessagePassing):
        own = 1

        def edge(self, src, dst, edge, given=1):
            return src.x * self.own * SCALE * enclosed * given

    layer, enclosed = Layer(), 1
    assert first(layer) == 2
    layer.own = 3
    assert first(layer) == 6
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert first(layer) == 15
    enclosed = 7
    assert (first(layer), first(layer, given=2)) == (105, 210)
    layer.reducer = tg.sum(identity=1)
    assert first(layer) == 106


def test_what_is_not_a_number_is_read_on_each_call(monkeypatch):
    class Layer(tg.MessagePassing):
        calls = 0

        @property
        def counted(self):
            self.calls += 1
            return self.calls

        def edge(self, src, dst, edge):
            return src.x * self.counted

    layer, by_table = Layer(), program(lambda src, dst, edge: src.x * TABLE["scale"])
    assert [first(layer) for _ in range(3)] == [1, 2, 3]
    assert first(by_table) == 2
    monkeypatch.setitem(TABLE, "scale", 9)
    assert first(by_table) == 9


def test_random_numbers_are_drawn_on_each_call():
    for edge in (
        lambda src, dst, edge: src.x * np.random.random(),
        lambda src, dst, edge: src.x * torch.rand(()),
    ):
        layer = program(edge)
        assert first(layer) != first(layer)


def test_the_kind_of_array_the_row_count_and_shared_fields_count():
    spread = program(lambda src, dst, edge: src.x * src.x.shape[0])
    for rows in (3, 4):
        assert spread(tg.Graph.regular(rows, 1), {"x": np.ones(rows)}, {}).tolist() == [rows] * rows
    divided = program(lambda src, dst, edge: src.x / 2)
    for x, dtype in ((np.ones(3, int), np.float64), (torch.ones(3, dtype=int), np.float32)):
        assert np.asarray(divided(GRAPH, {"x": x}, {})).dtype == dtype
    both, x = program(lambda src, dst, edge: src.x - dst.x), torch.ones(3)
    assert [both(GRAPH, {"x": x}, {"x": y}).tolist()[0] for y in (x, x * 3)] == [0, -2]


def test_a_template_keeps_no_data_alive():
    with tg.execution() as scope:
        graph, x = tg.Graph.regular(1000, 2), tg.tensor(np.ones(1000))
        assert program(lambda src, dst, edge: src.x + 7)(graph, {"x": x}, {}).sum().item() == 16_000
        del graph, x
        assert scope.memory_report()["live_bytes"]["ram"] == 0
