"""Message passing gives in Triton what it gives in the oracle, however the work is divided."""

import pytest
import torch

import tiga as tg
from tests.kernels.triton.support import assert_conforms, by_oracle, by_triton, graph_of, of_sources
from tests.messages.support import (
    ORDERED,
    PANELS,
    PLANS,
    REDUCERS,
    USED,
    call_of,
    every_role,
    inputs_for,
    normal,
    plan_of,
    program,
    take_plan,
)

SKEWED = graph_of([2, 0, 19, 1, 8])


def of_every_role(layer):
    return lambda graph, *inputs, **options: layer(**call_of(graph, *inputs), **options)


def in_each_plan():
    for plan in PLANS:
        take_plan(plan)
        yield plan


@pytest.mark.parametrize("name", REDUCERS)
def test_every_reducer_in_every_plan(name):
    reducer = REDUCERS[name]()
    layer = program(
        lambda src, dst, edge: reducer(*[src.x] * (2 if name == "softmax" else 1)), reducer
    )
    inputs = [(1 + normal(SKEWED.num_src) / 4).detach().requires_grad_()]
    expected = by_oracle(of_sources(layer), SKEWED, inputs)
    torch.testing.assert_close(by_triton(of_sources(layer), SKEWED, inputs), expected)
    for plan in in_each_plan():
        torch.testing.assert_close(by_triton(of_sources(layer), SKEWED, inputs), expected)
        assert layer.last_variant.backend == "cuda-triton"
        assert plan_of(layer) == plan or (name in ORDERED and plan == PLANS[-1])


def test_only_the_sources_in_use():
    graph = tg.Graph.from_csr(torch.tensor([0, 2, 2, 5]), torch.tensor([7, 1, 1, 4, 7]), num_src=9)
    function = of_every_role(layer := every_role(REDUCERS["sum"]()))
    expected = by_oracle(function, graph, inputs := inputs_for(graph))
    take_plan(USED)
    torch.testing.assert_close(by_triton(function, graph, inputs), expected)
    assert (layer.last_variant.backend, plan_of(layer)) == ("cuda-triton", USED)


def test_attention_in_panels_of_heads():
    reducer = tg.online_softmax()
    layer = program(lambda src, dst, edge: reducer(src.x.sum(-1), src.x), reducer)
    inputs = [normal(SKEWED.num_src, 3, 2)]
    expected = by_oracle(of_sources(layer), SKEWED, inputs)
    take_plan(PANELS)
    torch.testing.assert_close(by_triton(of_sources(layer), SKEWED, inputs), expected)
    assert layer.last_variant.backend == "cuda-triton"
    assert layer.explain().count(f"plan: {PANELS}") == 2


@pytest.mark.parametrize(("name", "width"), [("sum", 3), ("tanh cell", 1)])
def test_gradients_of_every_role_in_every_plan(name, width):
    function, inputs = of_every_role(every_role(REDUCERS[name]())), inputs_for(SKEWED, width)
    expected = by_oracle(function, SKEWED, inputs)
    torch.testing.assert_close(by_triton(function, SKEWED, inputs), expected)
    for _ in in_each_plan():
        torch.testing.assert_close(by_triton(function, SKEWED, inputs), expected)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((0,), torch.float32),
        ((48,), torch.float16),
        ((100,), torch.float32),
        ((2, 5), torch.complex64),
        ((1100,), torch.float32),
        ((), torch.int32),
        ((), torch.bool),
    ],
)
def test_widths_and_dtypes(shape, dtype):
    x = normal(SKEWED.num_src, *shape, dtype=dtype if dtype.is_complex else torch.float32)
    x = (3 * x.detach()).clamp(min=0).to(dtype) if not shape else x.detach().to(dtype)
    layer = program(lambda src, dst, edge: src.x, tg.sum() if shape else tg.max())
    tolerance = {"rtol": 2e-3, "atol": 1e-4} if shape else {}
    assert_conforms(of_sources(layer), SKEWED, [x], **tolerance)


def test_a_gradient_finds_the_dot_product_that_max_chose():
    layer = program(lambda src, dst, edge: (src.x * src.x).sum(-1), tg.max(empty=0))
    assert_conforms(of_sources(layer), SKEWED, [normal(9, 48, dtype=torch.float32)])


def test_attention_with_several_heads():
    reducer = tg.online_softmax()
    layer = program(lambda src, dst, edge: reducer(src.x[:, :, 0], src.x), reducer)
    assert_conforms(of_sources(layer), SKEWED, [normal(9, 2, 4, dtype=torch.float32)])


def test_softmax_of_masked_and_undefined_scores():
    layer = program(lambda src, dst, edge: layer.reducer(src.x, src.x), REDUCERS["softmax"]())
    for first in (-torch.inf, torch.nan, -1e300):
        x = torch.tensor([first, *range(8)], dtype=torch.float64)
        assert_conforms(of_sources(layer), SKEWED, [x])


@pytest.mark.parametrize("graph", [tg.Graph.dense(20, 3), tg.Graph.triangular(19)], ids=repr)
def test_implicit_graphs(graph):
    layer = program(lambda src, dst, edge: src.x)
    inputs = [normal(graph.num_src)]
    expected = by_oracle(of_sources(layer), graph, inputs)
    torch.testing.assert_close(by_triton(of_sources(layer), graph, inputs), expected)
    take_plan(PLANS[0])
    torch.testing.assert_close(by_triton(of_sources(layer), graph, inputs), expected)
    assert layer.last_variant.lowering == "band"


def test_pruning_skips_the_same_tiles():
    reducer = tg.online_softmax(block_prune_threshold=0.01)
    layer, graph = (
        program(lambda src, dst, edge: reducer(src.x, src.x), reducer),
        tg.Graph.dense(35, 40),
    )
    x = normal(35).detach() / 10 - 6 * (torch.arange(35) // 8 % 2)
    outcomes = []
    for run in (by_oracle, by_triton):
        result = run(of_sources(layer), graph, [x])
        outcomes.append((result, [f.estimate for f in layer.diagnostics if "pruned" in f.message]))
    torch.testing.assert_close(*outcomes)
    assert outcomes[1][1] == [4]
