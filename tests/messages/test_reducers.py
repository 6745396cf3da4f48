import math
from collections import namedtuple

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import (
    BLOCKS,
    EDGES,
    ORDERED,
    REDUCERS,
    assert_matches_reference,
    assert_same,
    call_of,
    every_role,
    graph_named,
    inputs_for,
    normal,
    plan_of,
    program,
    take_plan,
)

ROWS = tg.Graph.from_csr(torch.tensor([0, 3, 3, 5]), torch.tensor([0, 1, 2, 0, 1]), num_src=3)


def reduced(reducer, messages, graph=ROWS):
    layer = program(lambda src, dst, edge: edge.m, reducer)
    return layer(graph=graph, src={}, dst={}, edge={"m": messages})


@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.parametrize("name", REDUCERS)
def test_values_and_gradients_equal_the_reference(name, edges, plan):
    graph, layer = graph_named(edges), every_role(REDUCERS[name]())
    inputs = inputs_for(graph)
    assert_matches_reference(layer, inputs, **call_of(graph, *inputs))
    if graph.num_edges:
        assert (plan_of(layer) == plan) is not (plan == BLOCKS and name in ORDERED)
    if edges == "split row":
        assert "1 rows split" in layer.explain()


@pytest.mark.parametrize("name", REDUCERS)
def test_gradcheck(name, monkeypatch):
    take_plan(BLOCKS)  # the test above holds the plans to one answer
    graph, layer = graph_named("split row"), every_role(REDUCERS[name]())
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(
        lambda *inputs: layer(**call_of(graph, *inputs)),
        inputs_for(graph),
        fast_mode=True,
        nondet_tol=1e-12,
    )


@pytest.mark.parametrize("name", ["sum", "softmax", "recurrence"])
def test_gradients_have_gradients(name, oracle):
    graph, layer = graph_named("empty rows"), every_role(REDUCERS[name]())
    torch.manual_seed(0)
    assert torch.autograd.gradgradcheck(
        lambda *inputs: layer(**call_of(graph, *inputs)),
        inputs_for(graph),
        fast_mode=True,
        check_undefined_grad=False,
    )


@pytest.mark.parametrize(
    ("reducer", "expected"),
    [
        (tg.sum(), [6, 0, 9]),
        (tg.sum(identity=10), [16, 10, 19]),
        (tg.mean(), [2, math.nan, 4.5]),
        (tg.prod(), [6, 1, 20]),
        (tg.min(), [1, math.inf, 4]),
        (tg.max(), [3, -math.inf, 5]),
        (tg.max(empty=-1), [3, -1, 5]),
    ],
)
def test_known_answers_and_finite_gradients(reducer, expected, backend):
    messages = torch.arange(1.0, 6.0, requires_grad=True)
    result = reduced(reducer, messages)
    np.testing.assert_array_equal(result.detach(), expected)
    assert torch.autograd.grad(result.sum(), messages)[0].isfinite().all()


def test_the_gradient_of_a_product_is_right_at_zeros():
    messages = torch.tensor([2.0, 0, 3, 0, 0], requires_grad=True)
    reduced(tg.prod(), messages).sum().backward()
    assert messages.grad.tolist() == [0, 6, 0, 0, 0]


def test_ties_share_the_gradient():
    messages = torch.tensor([7.0, 1, 7, 2, 2], requires_grad=True)
    reduced(tg.max(), messages).sum().backward()
    assert messages.grad.tolist() == [0.5, 0, 0.5, 0.5, 0.5]


def test_integers_stay_exact(backend):
    big = 2**60
    messages = torch.tensor([big + 1, big + 3, big + 2, -5, 2])
    assert reduced(tg.max(empty=0), messages).tolist() == [big + 3, 0, 2]
    assert reduced(tg.min(), messages).tolist() == [big + 1, 2**63 - 1, -5]
    assert reduced(tg.sum(), messages).tolist() == [3 * big + 6, 0, -3]
    assert reduced(tg.sum(), messages > 0).tolist() == [3, 0, 1]
    assert reduced(tg.mean(), messages)[2] == -1.5


def one_row(count):
    return tg.Graph.dense(count, 1)


@pytest.mark.parametrize(("reducer", "expected"), [(tg.sum(), 5000), (tg.mean(), 1)])
def test_float16_accumulates_in_float32(reducer, expected):
    messages = torch.ones(5000, dtype=torch.float16, requires_grad=True)
    result = reduced(reducer, messages, one_row(5000))
    assert (result.dtype, result.item()) == (torch.float16, expected)
    result.backward()
    torch.testing.assert_close(messages.grad, torch.full_like(messages, expected / 5000))


def test_a_float32_sum_of_many_ones_is_accurate():
    count = 2**24 + 2**20
    result = reduced(tg.sum(), tg.ones(count), one_row(count))
    assert result.item() == count


@pytest.mark.parametrize("name", ["sum", "mean", "prod"])
def test_complex_messages(name):
    graph = graph_named("empty rows")
    x, w = normal(14, dtype=torch.complex128), normal(30, seed=1, dtype=torch.complex128)
    layer = program(lambda src, dst, edge: src.x * edge.w, REDUCERS[name]())
    assert_matches_reference(layer, [x, w], graph=graph, src={"x": x}, dst={}, edge={"w": w})


@pytest.mark.parametrize("shift", [0, 1e4, -1e300])
def test_softmax_takes_masks_and_scores_of_any_size(shift):
    softmax = tg.online_softmax()
    layer = program(lambda src, dst, edge: softmax(edge.score, edge.value), softmax)
    score = torch.tensor([shift, -math.inf, shift, -math.inf, -math.inf], dtype=torch.float64)
    score, value = score.requires_grad_(), torch.arange(1.0, 6.0).double().requires_grad_()
    result = layer(graph=ROWS, src={}, dst={}, edge={"score": score, "value": value})
    result.sum().backward()
    assert result.tolist() == [2, 0, 0]
    assert value.grad.tolist() == [0.5, 0, 0.5, 0, 0]
    assert score.grad.tolist() == [-0.5, 0, 0.5, 0, 0]


class WeightedMean(tg.Reducer):
    """Its weight has fewer axes than its value."""

    associative = commutative = True

    def identity(self):
        return 0.0, 0.0

    def lift(self, value, weight):
        return value * weight[:, None], weight

    def combine(self, left, right):
        return left[0] + right[0], left[1] + right[1]

    def finalize(self, state):
        return state[0] / (state[1][:, None] + 1)


Best = namedtuple("Best", "score value")


class BestValue(tg.Reducer):
    associative = True

    def identity(self):
        return Best(-math.inf, 0.0)

    def lift(self, value, score):
        return Best(score, value)

    def combine(self, left, right):
        better = right.score > left.score
        value = torch.where(better[:, None], right.value, left.value)
        return Best(torch.maximum(left.score, right.score), value)

    def finalize(self, state):
        return state.value


class LogSumExp(tg.Reducer):
    associative = commutative = True

    def identity(self):
        return -math.inf

    def lift(self, value, weight):
        return value * weight[:, None]

    def combine(self, left, right):
        return torch.logaddexp(left, right)

    def finalize(self, state):
        return state.clamp(min=-9)


class Recurrent(tg.Reducer):
    """Its state has a shape of its own, and a learned start and step."""

    def __init__(self):
        self.start, self.step = normal(3, seed=5), normal(3, 3, seed=6)

    def identity(self):
        return self.start

    def lift(self, value, weight):
        return value * weight[:, None]

    def combine(self, left, right):
        return torch.tanh(left @ self.step / 4 + right)


class CountPositive(tg.Reducer):
    associative = commutative = True

    def identity(self):
        return 0.0, 0

    def lift(self, value, weight):
        return value, (weight > 0).long()

    def combine(self, left, right):
        return left[0] + right[0], left[1] + right[1]

    def finalize(self, state):
        return state[0] * state[1].unsqueeze(-1)


@pytest.mark.parametrize("kind", [WeightedMean, BestValue, LogSumExp, Recurrent, CountPositive])
def test_reducers_of_several_messages(kind):
    graph, reducer = graph_named("split row"), kind()
    x, w = normal(30, 3), normal(420, seed=1)
    layer = program(lambda src, dst, edge: reducer(src.x, edge.w.exp() - 0.5), reducer)
    inputs = [x, w, *(each for each in vars(reducer).values() if torch.is_tensor(each))]
    assert_matches_reference(layer, inputs, graph=graph, src={"x": x}, dst={}, edge={"w": w})


def test_a_reducer_without_claims_goes_from_left_to_right(backend):
    class Digits(tg.Reducer):
        def identity(self):
            return 0

        def combine(self, left, right):
            return 10 * left + right

    assert reduced(Digits(), torch.arange(1, 6)).tolist() == [123, 0, 45]


def test_the_algebra_of_a_built_in_reducer_cannot_be_overridden():
    with pytest.raises(TypeError, match=r"overrides combine\(\).*subclass tg.Reducer"):

        class Decaying(tg.SumReducer):
            def combine(self, left, right):
                return left / 2 + right


def test_stacked_layers(plan):
    graph = graph_named("empty rows")
    x, y, w, scale = inputs = inputs_for(graph)
    layers = [every_role(REDUCERS[name]()) for name in ("mean", "softmax", "max")]
    ours = theirs = x
    for layer in layers:
        ours = layer(**call_of(graph, ours, y, w, scale))
        theirs = layer.reference(**call_of(graph, theirs, y, w, scale))
    assert_same(ours, theirs, inputs)
