"""The C kernels give what the NumPy oracle gives, however the work is divided."""

import numpy as np
import pytest
import torch

import tiga as tg
from tests.interop.test_tables import special_values
from tests.messages.support import (
    PLANS,
    REDUCERS,
    call_of,
    every_role,
    inputs_for,
    normal,
    program,
    take_plan,
)
from tiga.compiler.ir import OPS
from tiga.compiler.ops.elementwise import Elementwise
from tiga.kernels.c import runner


@pytest.fixture(autouse=True)
def _threads_and_tasks_for_any_work(monkeypatch):
    monkeypatch.setattr(runner, "_LONGEST_TASK", 2000)
    monkeypatch.setattr(runner, "_WORK_PER_THREAD", 1)


def skewed_graph(generator):
    """Most rows are short or empty, and a few span several blocks."""
    num_src, num_dst = generator.integers(1, 80, 2)
    degrees = np.minimum(generator.zipf(1.6, num_dst) - 1, 300)
    offsets = np.r_[0, degrees.cumsum()]
    columns = generator.integers(num_src, size=offsets[-1])
    return tg.Graph.from_csr(offsets, columns, num_src=num_src)


def outcome(layer, call, inputs):
    result = layer(**call)
    cotangent = normal(*result.shape, seed=7, dtype=result.dtype).detach()
    return result, *torch.autograd.grad(result, inputs, cotangent)


def divisions(generator, monkeypatch):
    """Random plans, thread counts and paging options, for calls made inside the loop."""
    for plan in PLANS:
        with monkeypatch.context() as patch:
            take_plan(plan)
            patch.setenv("TIGA_NUM_THREADS", str(generator.integers(1, 6)))
            depth = int(generator.integers(4))
            rows = int(generator.choice([1, 3, 17, 1000]))
            yield {"page_rows": rows, "prefetch": depth > 0, "prefetch_depth": max(depth, 1)}


def assert_c_equals_oracle(layer, call, inputs, generator, monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    expected = outcome(layer, call, inputs)
    assert layer.last_variant.backend == "python-oracle"
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "native")
    for paging in divisions(generator, monkeypatch):
        torch.testing.assert_close(outcome(layer, call | paging, inputs), expected)
        assert layer.last_variant.backend == "cpu-c"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", REDUCERS)
def test_every_reducer(name, seed, monkeypatch):
    generator = np.random.default_rng([seed, *name.encode()])
    graph = skewed_graph(generator)
    inputs = inputs_for(graph)
    layer = every_role(REDUCERS[name]())
    assert_c_equals_oracle(layer, call_of(graph, *inputs), inputs, generator, monkeypatch)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (17,), (64,), (2, 5), (1100,)])
def test_every_width(shape, monkeypatch):
    generator = np.random.default_rng([len(shape), *shape])
    graph = skewed_graph(generator)
    x = normal(graph.num_src, *shape)
    layer = program(lambda src, dst, edge: src.x)
    call = {"graph": graph, "src": {"x": x}, "dst": {}}
    assert_c_equals_oracle(layer, call, [x], generator, monkeypatch)


@pytest.mark.parametrize("name", ["sum", "softmax", "recurrence"])
@pytest.mark.parametrize("graph", [tg.Graph.dense(135, 35), tg.Graph.triangular(131)], ids=repr)
def test_implicit_graphs(graph, name, monkeypatch):
    inputs, layer = inputs_for(graph), every_role(REDUCERS[name]())
    generator = np.random.default_rng(0)
    assert_c_equals_oracle(layer, call_of(graph, *inputs), inputs, generator, monkeypatch)


@pytest.mark.parametrize("name", ["sum", "softmax", "prod"])
def test_deterministic_results_and_gradients_have_the_same_bits(name, monkeypatch, tmp_path):
    generator = np.random.default_rng(3)
    src, dst = (np.minimum(generator.zipf(1.3, 2500), 60) - 1 for _ in range(2))
    graph = tg.Graph.from_coo(src, dst)
    layer = every_role(REDUCERS[name](deterministic=True))
    inputs = inputs_for(graph, dtype=torch.float32)
    inputs[-1] = (inputs[-1] / 50).detach().requires_grad_()  # keeps long products finite
    call = call_of(graph, *inputs)
    expected = outcome(layer, call, inputs)
    for paging in divisions(generator, monkeypatch):
        torch.testing.assert_close(outcome(layer, call | paging, inputs), expected, rtol=0, atol=0)
    for budget in ("96KiB", "1MiB"):
        with tg.execution(memory={"ram": budget}, eviction="lru", spill_dir=tmp_path):
            torch.testing.assert_close(outcome(layer, call, inputs), expected, rtol=0, atol=0)


def test_deterministic_gradients_of_node_parameters_have_the_same_bits(monkeypatch, tmp_path):
    graph, generator = tg.Graph.regular(300, 2), np.random.default_rng(0)
    x, bias, weight = inputs = [
        normal(*shape, seed=len(shape)) for shape in [(300, 3), (3,), (3, 3)]
    ]
    layer = program(
        lambda src, dst, edge: src.x,
        tg.sum(deterministic=True),
        lambda dst, aggregate: aggregate @ weight + bias,
    )
    call = {"graph": graph, "src": {"x": x}, "dst": {}}
    expected = outcome(layer, call, inputs)
    for paging in divisions(generator, monkeypatch):
        torch.testing.assert_close(outcome(layer, call | paging, inputs), expected, rtol=0, atol=0)
    with tg.execution(memory={"ram": "32KiB"}, eviction="lru", spill_dir=tmp_path):
        torch.testing.assert_close(outcome(layer, call, inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64"])
def test_every_operation_at_all_pairs_of_special_values(dtype, monkeypatch):
    values = np.array(special_values(np.dtype(dtype)), dtype)
    fields = {"a": values.repeat(len(values)), "b": np.tile(values, len(values))}
    kind = values.dtype.kind
    ops = [op for op in OPS.values() if type(op) is Elementwise and kind in op._kinds]

    def edge(src, dst, edge):
        results = [tg.Tensor(op(*(src.a.node, src.b.node)[: op.arity])) for op in ops]
        return tg.concat([each[:, None] for each in results], 1)

    results, graph = {}, tg.Graph.regular(len(values) ** 2, 1)
    for backend in ("native", "python"):
        monkeypatch.setenv("TIGA_TENSOR_BACKEND", backend)
        results[backend] = program(edge)(graph=graph, src=fields, dst={}).to_numpy().T
    for op, actual, expected in zip(ops, *results.values(), strict=True):
        if kind == "i":
            np.testing.assert_array_equal(actual, expected, op.name)
        else:
            limits = np.finfo(dtype)
            np.testing.assert_allclose(
                actual, expected, 8 * limits.eps, limits.tiny, err_msg=op.name
            )
