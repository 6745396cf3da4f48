"""Programs inside Torch models: their layers, their gradients, and Torch's other tools."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import tiga as tg

pytestmark = pytest.mark.usefixtures("oracle")

GRAPH = tg.Graph.from_coo(np.array([0, 1, 2, 2, 0]), np.array([1, 2, 0, 1, 0]))
MATRIX = torch.tensor([[1.0, 0, 1], [1, 0, 1], [0, 1, 0]])


class Total(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return src.x


class Scaled(Total):
    def node(self, dst, aggregate):
        return aggregate * dst.scale


class Convolution(tg.MessagePassing):
    def __init__(self):
        self.linear = nn.Linear(2, 2)
        super().__init__()
        self.gain = nn.Parameter(torch.rand(2))
        self.register_buffer("shift", torch.rand(2))

    def edge(self, src, dst, edge):
        return self.linear(src.x) * self.gain + self.shift * self.training

    def eagerly(self, x):
        return MATRIX.to(x.dtype) @ (self.linear(x) * self.gain + self.shift * self.training)


def total(x, graph=GRAPH):
    return Total()(graph, {"x": x}, {})


def scaled(x, scale):
    return Scaled()(GRAPH, {"x": x}, {"scale": scale})


def sample(grad=True):
    return torch.tensor([[1.0, -2], [-3, 4], [0.5, 1]], requires_grad=grad)


def constant(function):
    with torch.no_grad():
        return function()


ROUTES = {
    "method": lambda h, x, add, out: add(h.relu(), x),
    "operator": lambda h, x, add, out: add(h * h + 1, x),
    "to_torch": lambda h, x, add, out: out(h.tanh()),
    "function": lambda h, x, add, out: torch.cat([h * 2, x]).softmax(0) * x[0],
    "left": lambda h, x, add, out: (h * 2) * x,
    "right": lambda h, x, add, out: x * h.exp(),
    "bare": lambda h, x, add, out: h * x,
    "no_grad": lambda h, x, add, out: add(constant(lambda: h * 2) * h, x),
    "no_grad later": lambda h, x, add, out: add(constant((h * 2).sin) * h, x),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_program_s_value_keeps_its_gradient_on_every_route(route):
    def derivatives(result, x):
        (first,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        return result, first, *torch.autograd.grad(first.sum(), x)

    x = sample()
    ours = route(tg.program(total)(x), x, scaled, lambda value: value.to_torch(copy=True))
    theirs = route(MATRIX @ x, x, lambda a, b: MATRIX @ a * b, lambda value: value)
    assert_close(derivatives(ours, x), derivatives(theirs, x))


def test_native_loops_calls_and_solves_lead_back_to_torch():
    x = sample()
    start = (tg.program(total)(x) * 2).realize()
    looped = total(tg.repeat(start, lambda v: v * 0.5 + start, iterations=2))
    solved = tg.solvers.solve(lambda v: 4 * v, looped).solution
    (found,) = torch.autograd.grad(torch.sum(solved), x)
    assert_close(found, *torch.autograd.grad((MATRIX @ MATRIX @ x * 3.5 / 4).sum(), x))


def test_no_grad_inside_a_program():
    def body(spread, x):
        frozen = constant(lambda: x * spread(x))
        h = spread(x)
        return h * x * frozen * constant(lambda: spread(h)) * constant(h.sin)

    x = sample()
    ours, theirs = tg.program(body)(total, x).materialize(), body(MATRIX.matmul, x)
    assert_close(*(torch.autograd.grad(result.sum(), x) for result in (ours, theirs)))


def test_no_grad_inside_a_staged_loop():
    def steps(spread, y):
        for _ in range(2):
            with torch.no_grad():
                frozen = spread(y) + y
            y = spread(y) * frozen
        return y

    x = sample()
    ours, theirs = tg.jit(steps)(total, x).materialize(), steps(MATRIX.matmul, x)
    assert_close(*(torch.autograd.grad(result.sum(), x) for result in (ours, theirs)))


def test_no_grad_inside_a_native_loop():
    x = sample()
    start = tg.program(total)(x) * 1
    looped = tg.repeat(tg.ones((3, 2)), lambda v: constant(lambda: v + 1) * start, iterations=2)
    expected = (2 * MATRIX @ x + 1).detach() * (MATRIX @ x)
    assert_close(*(torch.autograd.grad(torch.sum(result), x) for result in (looped, expected)))


def test_a_program_gives_both_kinds_of_gradient():
    x, scale = sample(), tg.ones((3, 2), requires_grad=True)
    value = tg.program(scaled)(x, scale)
    assert tg.autograd.grad(value.sum(), scale).tolist() == (MATRIX @ x).tolist()
    with torch.inference_mode():
        value.materialize()
    assert torch.autograd.grad(value.materialize().sum(), x)[0][:, 0].tolist() == [2, 1, 2]
    with pytest.raises(TypeError, match=r"@tg\.program"):
        tg.autograd.grad(scaled(x, scale).sum(), scale)


def test_an_input_whose_history_changed_gets_no_gradient():
    x = sample() * 1
    value = tg.program(total)(x).realize()
    x.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        value.materialize()


def test_a_sparse_gradient_is_taken():
    x, rows = sample(), torch.tensor([2, 0])
    chosen = nn.functional.embedding(rows, total(x), sparse=True)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (chosen, (MATRIX @ x)[rows])))


def test_a_model_trains_saves_moves_and_copies_a_program_s_layers():
    model = nn.Sequential(nn.ModuleList([Total(), Convolution()]))
    layer, x = model[0][1], sample(grad=False)
    assert set(model.state_dict()) == {
        f"0.1.{name}" for name in ("gain", "shift", "linear.weight", "linear.bias")
    }
    losses = layer(GRAPH, {"x": x}, {}).sum(), layer.eagerly(x).sum()
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
    loaded = nn.Sequential(nn.ModuleList([Total(), Convolution()]))
    loaded.load_state_dict(model.state_dict())
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin = other.to(torch.float64).eval()[0][1]
        assert type(twin) is Convolution and twin.gain is not layer.gain
        expected = layer.eagerly(x) - MATRIX @ layer.shift.expand(3, 2)
        assert_close(twin(GRAPH, {"x": x.double()}, {}).float(), expected)
    copy.copy(layer).linear = None
    assert layer.linear is not None


def test_programs_of_other_makes_own_their_layers():
    @dataclasses.dataclass
    class Mutable(Total):
        layer: nn.Module = None

    @dataclasses.dataclass(frozen=True)
    class Frozen(Total):
        layer: nn.Module

    class Both(Total, nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

    for kind in (Mutable, Frozen, Both):
        program = kind(layer := nn.Linear(2, 2))
        assert program.layer is layer and len(list(nn.Sequential(program).parameters())) == 2
    with pytest.raises(TypeError, match="argument"):
        Total(3)


def test_a_reducer_that_is_a_module_is_used():
    class Largest(type(tg.max()), nn.Module):
        pass

    program, reducer = Total(), Largest()
    nn.Module.__init__(reducer)
    program.reducer = reducer
    assert program.reducer is reducer and list(program.children()) == [reducer]


def test_a_program_s_hooks_are_called():
    program, x = Total(), sample()
    handle = program.register_forward_hook(lambda module, args, result: result * 2)
    assert_close(program(graph=GRAPH, ndata={"x": x}), 2 * MATRIX @ x)
    handle.remove()
    assert_close(program(graph=GRAPH, ndata={"x": x}), MATRIX @ x)


def test_torch_may_be_imported_late(tmp_path):
    script = """
import pickle, sys
import tiga as tg

class Early(tg.MessagePassing): pass
class Saved(tg.MessagePassing): pass

early = Early()
early.width = 2
assert "torch" not in sys.modules
saved = pickle.loads(sys.stdin.buffer.read())
import torch
early.linear = torch.nn.Linear(2, 2)
assert len(torch.nn.ModuleList([early, saved, Early()]).state_dict()) == 4
"""
    program = Total()
    program.linear = nn.Linear(2, 2)
    data = pickle.dumps(program, 2).replace(f"{__name__}\nTotal".encode(), b"__main__\nSaved")
    subprocess.run([sys.executable, "-c", script], input=data, check=True)


def test_compile_runs_calls_between_its_graphs(tmp_path):
    tg.save(GRAPH, tmp_path / "g.gfg")
    stored, layer, graphs = tg.load(tmp_path / "g.gfg"), Convolution(), []

    def model(x):
        h = layer(stored, {"x": total(x.sin())}, {})
        return torch.relu(tg.program(total)(h, stored) * 1) + 1

    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for x in (sample(), sample() * 2):
        results = compiled(x), torch.relu(MATRIX @ layer.eagerly(MATRIX @ x.sin())) + 1
        assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in results))
    assert graphs


class Model(nn.Module):
    def forward(self, x):
        return total(x) + 1


def with_tangent(x):
    with forward_ad.dual_level():
        total(forward_ad.make_dual(x, x))


def batched_backward(x):
    result = total(x.requires_grad_())
    torch.autograd.grad(result, x, torch.ones(4, 3, 2), is_grads_batched=True)


def traced_prepared(x):
    step = Total().prepare(GRAPH, {"x": x}, {})
    torch.jit.trace(lambda given: (x.copy_(given), step())[1], x + 1)


REFUSED = {
    "trace": (lambda x: torch.jit.trace(total, x), "constant"),
    "trace native": (
        lambda x: torch.jit.trace(lambda x: (tg.from_torch(x) * 2).to_torch(copy=True), x),
        "constant",
    ),
    "trace prepared": (traced_prepared, "constant"),
    "make_fx": (lambda x: make_fx(Model())(x), "constant"),
    "make_fx early": (lambda x: make_fx(Model(), pre_dispatch=True)(x), "constant"),
    "make_fx fake": (lambda x: make_fx(Model(), tracing_mode="fake")(x), "constant"),
    "export": (lambda x: torch.export.export(Model(), (x,)), "constant"),
    "vmap": (lambda x: torch.vmap(total)(x[None]), "torch.func"),
    "grad": (lambda x: torch.func.grad(lambda x: total(x).sum())(x), "torch.func"),
    "jvp": (lambda x: torch.func.jvp(total, (x,), (x,)), "tangent"),
    "functionalize": (lambda x: torch.func.functionalize(total)(x), "torch.func"),
    "batched": (batched_backward, "batched"),
    "dual": (with_tangent, "tangent"),
    "sparse": (lambda x: total(x.to_sparse()), "dense"),
    "meta": (lambda x: total(x.to("meta")), "meta"),
    "masked": (lambda x: total(torch.masked.masked_tensor(x, x > 0)), "MaskedTensor"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("use", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_see_into_a_call_is_refused(use, cause):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        use(sample(grad=False))


def test_subclasses_that_have_their_elements_are_taken():
    from torch_geometric import EdgeIndex

    class Image(torch.Tensor):
        pass

    edges = EdgeIndex([[0, 1, 2, 2, 0], [1, 2, 0, 1, 0]])
    x = sample(grad=False)
    assert_close(total(x.as_subclass(Image), tg.Graph.from_coo(edges[0], edges[1])), MATRIX @ x)
