"""What a traced call does besides computing: writes, aliases, gradient modes and the row count."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tiga as tg
from tests.messages.support import assert_same, graph_named, normal, program

pytestmark = pytest.mark.usefixtures("oracle")

WEIGHT = normal(6, seed=4)


def send(function, x):
    layer = program(lambda src, dst, edge: function(src.x))
    return layer(graph=tg.Graph.regular(len(x), 1), src={"x": x}, dst={})


def function_of(statements):
    """`h` starts as a copy of `x`, and is the result. A `|` starts a line."""
    names = {"torch": torch, "F": F, "np": np, "w": WEIGHT, "math": math}
    body = statements.replace(" | ", "\n    ")
    exec(f"def function(x):\n    h = x * 1\n    {body}\n    return h", names)
    return names["function"]


IN_BOTH = [
    "g = h; g += 1; g *= x; g -= 2; g /= 3",
    "v = h[:, 0]; v += 10",
    "v = h[:, 1:4]; h *= 2; h = v",
    "a, b = h[:, :4], h[:, 2:]; a += 1; b *= 2; h = a",
    "v = h[:, ::2][:, 1]; v -= x[:, 0]",
    "v = h.reshape(-1, 2, 3).swapaxes(1, 2)[:, 0]; v *= 3",
    "v = h.reshape(-1, 2, 3).swapaxes(1, 2).reshape(-1, 6); v *= 3",  # a copy
    "v = h[:, :4].reshape(-1, 2, 2); v *= 3",
    "v = h[:, [0, 1]]; v += 1",  # a copy
    "v = h + 0; v += 1",
    "h[:, 0] = 1; h[:, 1:3] = x[:, 4:]; h[..., -1] += h[:, 1]; h[:, 3:3] = 0",
    "h[h < 0] = 0; h[x[:, 0] > 0] = 7",
    "h[:, [4, 1]] = x[:, :2] * 2; h[:, [0, 2]] += 1",
    "h[:] = x[:, :1]",
    "x += 1; h = h * x",
    "h = h / x.shape[0] + len(x) + math.log(x.shape[0]) + (x.shape[0] > 10) + x.shape[0] % 3",
    "h = h * sum(range(x.shape[0])) * x[None].shape[1] * x.nbytes",
    "h = h[: len(x)].reshape(len(x), 2, -1).reshape(x.shape[0], -1)",
]
IN_TORCH = [
    "h.add_(x, alpha=2).clamp_(min=-1).mul_(2)",
    "F.relu(h, inplace=True)",
    "torch.nn.LeakyReLU(0.5, inplace=True)(h[:, 2:])",
    "torch.neg_(h); F.dropout(h, training=False).neg_()",
    "h.select(1, 2).zero_(); h.detach().chunk(2, 1)[1].fill_(2); h.narrow(1, 0, 1).copy_(x[:, 5:])",
    "h.double().add_(1); h.float().add_(1); h.clone().add_(1); h.contiguous().add_(1)",
    "h[:, ::2].contiguous().add_(1); h.to(torch.float64, copy=True).add_(1); h.flip(1).add_(1)",
    "v = h[:, :1].expand(-1, 6); h += 1; h = v",
    "h.masked_fill_(x > 0, 3)",
    "h = h if torch.is_tensor(x) else -h",
    "h = torch.zeros_like(x); h += w; v = h[:, 1]; v += x[:, 0]",
    "h = torch.zeros(x.shape, dtype=x.dtype); h[:, 2] = x[:, 0]",
    "t = torch.zeros_like(x); torch.mul(x.detach(), 2, out=t[:, :]); h = h * t",
    "h.detach().mul_(2); h.data.add_(1)",
    "d = h.detach(); d += w; h = h * 2 + d",
    "with torch.no_grad(): g = x * w | h = h * g * w",
    "with torch.inference_mode(): g = x.exp() | h = h + g",
    "with torch.no_grad(): h *= 3 | h = h * x",
    "with torch.no_grad(), torch.enable_grad(): h = h * x",
    "with torch.no_grad(): g = h.double() | h = g * x.requires_grad",
    "h = h * x.numel() * torch.numel(x) / x.size(0) + w * x.shape[0]",
]


@pytest.mark.parametrize("statements", IN_BOTH + IN_TORCH)
def test_statements_mean_what_they_do_in_torch(statements):
    x, function = normal(7, 6), function_of(statements)
    before = x.detach().clone()
    assert_same(send(function, x), function(x.clone()), [x, WEIGHT])
    assert x.equal(before)


IN_NUMPY = [
    "np.exp(x, out=h); np.add(h[:, 0], 1, out=h[:, 1])",
    "v = np.flip(h, 1)[:, :2]; v += 5",
    "np.sum(x, axis=1, out=h[:, 0]); h[:, 1].fill(3); v = h.copy(); v += 1",
    "h = h * x.size + x.std(axis=1, keepdims=True) + (x > 0).sum(1, keepdims=True) / 3",
]


@pytest.mark.parametrize("statements", IN_BOTH + IN_NUMPY)
def test_statements_mean_what_they_do_in_numpy(statements):
    x, function = normal(7, 6).detach().numpy(), function_of(statements)
    np.testing.assert_allclose(send(function, x), function(x.copy()), 1e-13, strict=True)


@pytest.mark.parametrize("statements", IN_BOTH)
def test_fields_that_are_tensors_change_in_place_too(statements):
    x, function = normal(7, 6).detach().numpy(), function_of(statements)
    np.testing.assert_allclose(send(function, tg.tensor(x)), function(x.copy()), 1e-13)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_reference_agrees_and_no_field_of_the_caller_changes(convert):
    def edge(src, dst, edge):
        edge.w *= 2
        return src.x.std(axis=1) * edge.w / len(edge.w)

    def node(dst, total):
        dst.y += total * dst.y.shape[0]
        return dst.y

    x, w, y = (convert(normal(*s).detach().numpy()) for s in [(19, 3), (25,), (5,)])
    before, layer = [w.tolist(), y.tolist()], program(edge, node=node)
    call = {"graph": graph_named("rectangular"), "src": {"x": x}, "dst": {"y": y}, "edge": {"w": w}}
    np.testing.assert_allclose(layer(**call), layer.reference(**call), 1e-13)
    assert [w.tolist(), y.tolist()] == before


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, *others: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def hooked(register):
    layer = nn.Linear(6, 6).double()
    getattr(layer, register)(lambda *_: None)
    return layer


def under_autocast(x, dtype):
    with torch.autocast("cpu", dtype):
        return F.linear(x.float(), torch.eye(6) / 3).exp()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: Reverse.apply(x), "the backward of Reverse"),
        (lambda x: Reverse.apply(x.detach(), WEIGHT), "the backward of Reverse"),
        (lambda x: hooked("register_full_backward_hook")(x), "backward hook"),
        (lambda x: hooked("register_full_backward_pre_hook")(x.detach()), "backward hook"),
        (lambda x: x.register_hook(print), "register_hook"),
        (lambda x: x.retain_grad(), "retain_grad"),
        (lambda x: x.detach_(), "detach_"),
        (lambda x: x.topk(2, dim=1), "topk"),
        (lambda x: x.gather(1, x.argmax(1, True)), "gather"),
        (lambda x: x[:, :1].repeat(1, x.shape[0]), "only be the first length"),
        (lambda x: x[:, :1].expand(-1, 6).add_(1), "broadcast"),
        (lambda x: x[:, :1].add_(x), r"\(rows, 6\), which cannot replace"),
        (lambda x: x.long().__iadd__(0.5), "cannot replace a int64"),
        (lambda x: torch.zeros(6).add_(x), "add_ cannot write"),
        (lambda x: np.add(x, 1, out=np.zeros((7, 6))), "add cannot write"),
        (lambda x: x.view(torch.int64), "another dtype"),
        (lambda x: torch.linalg.norm(x.view(-1, 2, 3), 2, (1, 2)), "singular values"),
    ],
)
def test_what_a_kernel_cannot_keep_is_refused_with_the_line(function, cause):
    with pytest.raises(TypeError, match=f'(?s){cause}.*"{__file__}", line'):
        send(function, normal(7, 6))


def test_backward_functions_are_no_obstacle_without_gradients():
    x, layer = normal(7, 6), hooked("register_full_backward_hook")
    with torch.no_grad():
        torch.testing.assert_close(send(lambda x: layer(Reverse.apply(x)), x), layer(x))


def test_forward_hooks_run():
    x, layer = normal(7, 6), nn.Linear(6, 2).double()
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    layer.register_forward_hook(lambda module, inputs, result: result.sin())
    assert_same(send(layer, x), layer(x), [x, layer.weight])


def test_autocast_to_float16_is_followed():
    x = normal(7, 6).detach()
    actual = send(lambda x: under_autocast(x, torch.float16), x)
    torch.testing.assert_close(actual, under_autocast(x, torch.float16))


def test_torchs_default_dtype_holds():
    x = torch.tensor([2**40 + 1])
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(send(lambda x: x / 1 + x * 0.5, x), x * 1.5, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("function", [np.sum, np.mean, np.max, np.min, np.std, np.var, np.prod])
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": (0, 1), "keepdims": True}])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_numpy_reduces_whole_tensors(function, options, dtype):
    x = np.arange(1, 7, dtype=dtype).reshape(2, 3)
    actual, expected = function(tg.tensor(x), **options), function(x, **options)
    assert type(actual) is type(expected)
    np.testing.assert_allclose(actual, expected, 1e-6, strict=True)


def test_numpy_takes_whole_tensors_in_any_form():
    array = np.arange(4.0)
    x, total = tg.tensor(array), np.ones(4)
    assert np.sum(x, where=array > 1, initial=10) == 15
    assert np.median(x) == 1.5
    assert isinstance(array * x, tg.Tensor)
    same = total
    total += x
    assert same.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "expression",
    [
        *(f"torch.linalg.norm(m, {order})" for order in (None, 1, -1, "math.inf", "'fro'")),
        *("torch.norm(m, 1)", "torch.linalg.norm(m[0], 3)", "torch.sum(m, ())", "torch.prod(m)"),
        *("torch.var(m, False)", "torch.argmin(m)", "torch.cross(m, m * m)", "torch.std(m, 0)"),
        *("torch.matmul(m, m[0])", "torch.softmax(m, 0)", "torch.roll(m, 1, 0)"),
    ],
)
def test_torch_functions_take_whole_tensors(expression):
    m, function = normal(3, 3).detach(), eval(f"lambda m: {expression}")
    torch.testing.assert_close(function(tg.from_torch(m)).to_torch(copy=True), function(m))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: F.relu(x, inplace=True),
        lambda x: torch.exp(x, out=x),
        lambda x: np.exp(x, out=x),
        lambda x: np.add.at(x, [0], 1),
    ],
)
def test_a_whole_tensor_refuses_to_change(write):
    with pytest.raises(TypeError, match="never changes"):
        write(tg.tensor([1.0, -1.0]))


def test_a_program_writes_to_a_torch_tensor_under_all_its_names():
    @tg.program
    def accumulate(x, total):
        total += send(lambda x: x * x, x)

    x, total = normal(7, 6), torch.ones(7, 6, dtype=torch.float64)
    accumulate(x, total)
    assert_same(total, 1 + x * x, [x])
