"""`GraphProgram` and `@tg.program`: what shares a pass, and that it changes no result."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch

import tiga as tg
from tests.distributed.support import NODES, graph_and_placed, on_ranks, owned
from tests.messages.support import assert_same, graph_named, normal, program
from tiga.compiler import dialects

GRAPH = graph_named("empty rows")
DECORATORS = pytest.mark.parametrize("decorator", [tg.program, tg.jit])

total = program(lambda src, dst, edge: src.x)
largest = program(lambda src, dst, edge: src.x, tg.max(empty=0))
squares = program(lambda src, dst, edge: src.x * src.x, tg.mean(empty=0))


def three(graph, x):
    return [layer(graph, src={"x": x}, dst={}) for layer in (total, largest, squares)]


def applied(composition, layer, x):
    return composition.apply(layer, graph=GRAPH, src={"x": x}, dst={})


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A graph on disk, a field, and the three results by SciPy."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("programs") / "graph.gfg"
    matrix = scipy.sparse.csr_array(rng.random((500, 500)) < 0.4).astype(np.float64)
    tg.save(tg.Graph.from_csr(matrix.indptr, matrix.indices, num_src=500), path)
    x = rng.random(500)
    return path, x, [matrix @ x, (matrix * x).max(1).toarray(), matrix @ x**2 / matrix.sum(1)]


def bytes_read_by(job, path):
    with tg.execution(memory={"ram": "16MiB"}) as scope:
        graph = tg.load(path)
        before = scope.memory_report()["bytes_read"]
        return job(graph), scope.memory_report()["bytes_read"] - before


@DECORATORS
@pytest.mark.parametrize(
    ("field", "look"),
    [
        (tg.from_numpy, lambda value: value.to_numpy()),
        (tg.from_numpy, lambda value: (-value).to_numpy() * -1),
        (torch.from_numpy, lambda value: value.materialize().numpy()),
    ],
    ids=["native", "through an expression", "torch"],
)
def test_three_calls_read_the_graph_once(stored, decorator, field, look):
    path, x, expected = stored
    _, once = bytes_read_by(lambda g: np.asarray(total(g, src={"x": field(x)}, dst={})), path)
    _, apart = bytes_read_by(lambda g: [np.asarray(y) for y in three(g, field(x))], path)
    results, together = bytes_read_by(lambda g: [*map(look, decorator(three)(g, field(x)))], path)
    assert together == once > 400_000
    assert apart > 2.9 * once
    np.testing.assert_allclose(results, expected)


def test_an_explicit_program_reads_the_graph_once_and_says_so(stored):
    path, x, expected = stored

    def job(graph):
        composition = tg.GraphProgram()
        layers = total, total, largest
        a, b, c = (composition.apply(y, graph=graph, src={"x": x}, dst={}) for y in layers)
        assert composition.outputs(c, (a + b).sqrt()) is composition
        before = composition.semantic_hash, composition.ir("fused"), composition.ir("kernel")
        results = [each.to_numpy() for each in composition.run()]
        assert (composition.semantic_hash, c.ir("fused"), composition.ir("kernel")) == before
        return composition, results

    (composition, results), read = bytes_read_by(job, path)
    assert read < 1.1 * sum(file.stat().st_size for file in path.glob("*.bin"))
    np.testing.assert_allclose(results, [expected[1], np.sqrt(2 * expected[0])])
    assert composition.ir().count('"gf.message"') == 3
    assert composition.ir("fused").count('"gf.fused"') == 1  # the square root is in it too
    assert "applies=3, passes after fusion=1" in composition.explain()
    assert composition.semantic_hash in composition.explain()
    assert "kernel(" in composition.code("c")
    for stage in ("domain", "fused", "iter", "iteration", "kernel", "task", "gf.kernel"):
        dialects.verify(composition.ir(stage))
    with pytest.raises(KeyError, match="'ptx' was not produced"):
        composition.code()


def test_dependent_calls_run_in_order_and_have_code_of_their_own():
    x, composition = normal(14), tg.GraphProgram()
    first = applied(composition, total, x)
    applied(composition, largest, first)
    expected = total.reference(GRAPH, src={"x": x}, dst={})
    assert_same(first.materialize(), expected, [x])
    assert composition.run()[0] is first.materialize()
    assert_same(composition.run()[1], largest.reference(GRAPH, src={"x": expected}, dst={}), [x])
    code = composition.code("c")
    assert list(code) == [0, 1] and code[0] != code[1]


@DECORATORS
def test_a_torch_model_gives_what_it_gives_undecorated(oracle, decorator):
    torch.manual_seed(0)
    linear = torch.nn.Linear(3, 3).double()
    peaks = program(lambda src, dst, edge: src.x * src.x.max(1)[0][:, None])

    def model(x, scale=2.0):
        a, b, c = three(GRAPH, x.tanh())
        hidden = torch.relu(linear(a + b)) + x
        return {"y": peaks(GRAPH, src={"x": hidden}, dst={}) * scale, "rest": (c.sum(dim=1), "c")}

    x = normal(14, 3)
    ours, theirs = decorator(model)(x), model(x)
    assert ours["rest"][1] == "c"
    assert_same(ours["y"].materialize(), theirs["y"], [x, *linear.parameters()])
    assert_same(ours["rest"][0].materialize(), theirs["rest"][0], [x])


@DECORATORS
def test_native_gradients_add_up_over_the_calls(oracle, decorator):
    x = normal(14)
    native = tg.from_torch(x)
    a, b, c = decorator(three)(GRAPH, native)
    assert isinstance(a, tg.ProgramValue) and type(a.materialize()) is tg.Tensor
    expected = [y.reference(GRAPH, src={"x": x}, dst={}) for y in (total, largest, squares)]
    (wanted,) = torch.autograd.grad((expected[0] * expected[1] + expected[2]).sum(), x)
    np.testing.assert_allclose(tg.autograd.grad((a * b + c).sum(), native), wanted)


def test_programs_nest_stack_and_feed_each_other(oracle):
    def step(x):
        return total(GRAPH, src={"x": x}, dst={})

    x = normal(14)
    inner = tg.program(step)
    nested = tg.jit(tg.program(lambda x: inner(inner(x))))(x)
    assert nested.ir().count('"gf.message"') == 2
    for value in (nested, inner(inner(x) * 1), tg.program(tg.jit(step))(step(x))):
        assert_same(value.materialize(), step(step(x)), [x])


def test_a_torch_function_or_a_plain_call_takes_a_programs_result(oracle):
    x, target = normal(14), normal(14, seed=1)
    ours, theirs = tg.program(three)(GRAPH, x)[0], three(GRAPH, x)[0]
    loss = torch.nn.functional.mse_loss
    assert_same(loss(ours, target), loss(theirs, target), [x, target])
    assert_same(total(GRAPH, {"x": ours}, {}), total(GRAPH, {"x": theirs}, {}), [x])


def test_a_value_may_be_materialized_halfway(oracle):
    x, w = normal(14), normal(14, seed=1)

    def model(x, settle):
        hidden = settle(total(GRAPH, {"x": total(GRAPH, {"x": x}, {}) * w}, {}) + 1).cumprod(0)
        return total(GRAPH, src={"x": hidden}, dst={})

    ours = tg.program(model)(x, tg.ProgramValue.materialize)
    assert_same(ours.materialize(), model(x, lambda value: value), [x, w])


def test_the_grad_mode_of_the_call_holds_for_a_late_result(oracle):
    value = tg.program(total)(GRAPH, {"x": normal(14)}, {})
    with torch.no_grad():
        assert value.materialize().requires_grad


def test_results_that_leave_in_an_object_are_computed_together_too(oracle):
    found = tg.program(lambda x: SimpleNamespace(all=three(GRAPH, x)))(tg.ones(14))
    found.all[0].realize()
    assert found.all[2].execution["steps"] == ("kernel",)


def test_a_program_on_several_ranks_runs_at_once(oracle):
    x = normal(NODES)

    def part(runtime, mesh):
        graph, placed = graph_and_placed("random", mesh)
        mine = owned(placed, x).detach().requires_grad_()
        results = tg.jit(three)(placed, mine)
        if placed.owned_range()[0] == 0:  # the other rank does not wait for this
            results[1].tolist()
        results[2].materialize().sum().backward()
        return graph, results[2].materialize(), mine.grad

    (graph, _), results, gradients = zip(*on_ranks(2, part), strict=True)
    expected = squares.reference(graph, {"x": x}, {})
    torch.testing.assert_close(torch.cat(results), expected)
    torch.testing.assert_close(torch.cat(gradients), *torch.autograd.grad(expected.sum(), x))


def test_a_failure_leaves_no_program_open(oracle):
    @tg.program
    def broken(x):
        total(GRAPH, src={"x": x}, dst={})
        raise KeyError

    with pytest.raises(KeyError):
        broken(normal(14))
    assert isinstance(total(GRAPH, src={"x": normal(14)}, dst={}), torch.Tensor)
    assert type(tg.ones(2) * 2) is tg.Tensor


def test_a_program_goes_with_its_values(oracle):
    gc.disable()
    try:
        a, b, _ = tg.program(three)(GRAPH, tg.ones(14))
        later, owner, sibling = a + 1, weakref.ref(a.program), weakref.ref(b.node)
        del a, b, _
        assert owner() is None and sibling() is None
        assert later.tolist() == (GRAPH.in_degree() + 1).tolist()
    finally:
        gc.enable()


def test_bad_compositions_are_refused(oracle):
    mine, other = tg.GraphProgram(), tg.GraphProgram()
    for action in (mine.run, mine.ir, mine.outputs):
        with pytest.raises(ValueError, match=r"empty|at least one"):
            action()
    own, foreign = (applied(each, total, tg.ones(14)) for each in (mine, other))
    for value in (foreign, own + foreign, tg.ones(14)):
        with pytest.raises(ValueError, match="output 1 is not a result of this program"):
            mine.outputs(own, value)
    with pytest.raises(TypeError, match="ProgramValue"):
        mine.outputs(torch.ones(14))
    with pytest.raises(TypeError, match="instance of a tg"):
        applied(mine, type(total), tg.ones(14))
    with pytest.raises(ValueError, match="14"):
        applied(mine, total, tg.ones(3))
    with pytest.raises(TypeError, match="decorates a function"):
        tg.program(3)
    assert mine.run().tolist() == GRAPH.in_degree().tolist()


def test_a_torch_field_that_changes_before_the_run_is_an_error(oracle):
    x = torch.ones(14)
    value = applied(tg.GraphProgram(), total, x)
    x += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        value.materialize()
