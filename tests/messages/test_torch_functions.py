"""What edge functions may call, against Torch itself: `x` and `y` have shape (edges, 6)."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tiga as tg
from tests.messages.support import assert_same, graph_named, normal, program
from tiga.interop.torch_functions import FUNCTIONS, table

W, V = normal(6, 6, seed=2), normal(6, seed=3)
NAMES = {"torch": torch, "F": F, "W": W, "V": V, "inf": np.inf}

UNARY = """abs absolute neg negative sign exp exp2 expm1 tanh sigmoid sin cos tan sinh cosh erf erfc
floor ceil round trunc square reciprocal relu conj clone detach isnan isinf isfinite logical_not
zeros_like ones_like special.expit"""
POSITIVE = "log log2 log10 log1p sqrt rsqrt logit asin acos atan"
BINARY = """add sub subtract mul multiply div divide true_divide maximum minimum max min hypot
atan2 logaddexp remainder fmod lt le gt ge eq ne less less_equal greater greater_equal not_equal
logical_and logical_or logical_xor cosine_similarity linalg.vecdot"""
ACTIVATIONS = """relu relu6 leaky_relu elu selu celu silu mish gelu softplus softsign logsigmoid
hardtanh hardsigmoid hardswish tanhshrink softshrink hardshrink glu normalize"""
REDUCTIONS = "sum mean prod amax amin argmax argmin var std logsumexp norm any all"
OTHERS = """
x.float() | x.half() | x.float().double() | x.long() | x.int() | x.bool() | x.contiguous()
x.to(torch.float32) | x.to("cpu", dtype=torch.float32) | x.float().to(y) | x.type(torch.float32)
(x > 0).type_as(y) | x.to(y.device) * x.is_floating_point() | (x * 1j + y).imag * (x + 1j).real
torch.add(x, y, alpha=2) | V + x | V - x | V * x | V / x | V.abs() ** x | 2 ** x | +x | V < x
x.abs().pow(y) | x % 0.7 | x.detach() // 0.3 | V.detach() // x.detach() | (9 * x).long() // 4
torch.floor_divide((9 * x).long(), -4) | (9 * x).long() % 4 | (x * 9).long().floor()
torch.div(x, y, rounding_mode="trunc") | ((x * 4).round() / 2).round()
(V > 0) & (x > 0) | (V > 0).__or__(x > 0) | torch.addcmul(x, y, V, value=2) | x.lerp(y, 0.3)
x.clamp(-0.5, 0.5) | x.clip(max=y) | x.clamp_min(0) | x.clamp_max(0) | torch.mul(x, other=3)
torch.where(x > 0, x, y) | x.where(y > 0, 2.0) | (x > 0).where(y > 0, x < 1)
x.masked_fill(y > 0, -1) | x.masked_fill(y > 0, -inf).nan_to_num(neginf=3)
torch.full_like(x, 2, device=x.device) | x.new_zeros(x.size(0), 2) | x.new_ones(x.shape)
x.new_full((x.shape[0], x.dim()), 3) | torch.sum(x, axis=1, keepdims=True) | x.sum(-1, True)
x.max(-1).values | x.min(dim=1)[1] | x.round().max(1, keepdim=True)[0] | x.cumsum(dim=1)
x.norm(1, -1) | x.norm(inf, 1) | x.norm(-inf, 1) | x.norm(3, 1) | x.relu().norm(0, 1)
(x * 0).norm(dim=1) | (x * 0).std(1) | x.var(1, correction=0) | torch.linalg.norm(x, dim=1)
torch.linalg.vector_norm(x, 1, dim=1) | F.pairwise_distance(x, y)
torch.cross(x[:, :3], y[:, 3:], dim=1) | torch.linalg.cross(x[:, ::2], y[:, :3])
x.softmax(-1) | F.softmax(x, dim=1, dtype=torch.float32) | F.log_softmax(x, 1) | F.softmin(x, 1)
F.gelu(x, approximate="tanh") | F.prelu(x, V) | F.threshold(x, 0.1, 7.0) | F.softplus(30 * x, 2)
torch.threshold(x, 0.1, 7.0) | F.dropout(x, training=False) | F.rms_norm(x, [6], V)
F.layer_norm(x, [6], V, V) | F.linear(x, W, V) | x @ W | x @ V | torch.mm(x, W) | torch.mv(x, V)
torch.addmm(V, x, W) | W @ x[..., None] | torch.bmm(x.view(-1, 2, 3), y.view(-1, 2, 3).mT)
torch.einsum("ef,fg->eg", x, W) | torch.einsum("...i,...j->...ij", x, y)
torch.einsum("ei,ij", [x, W]) | torch.cat([x, y], dim=-1) | torch.concat((x, y), 1)
torch.concatenate([x, y], axis=1) | torch.stack([x, y], -1) | torch.hstack([x, y])
torch.column_stack([x, y[:, 0]]) | x.reshape(-1, 2, 3).permute(0, 2, 1).flatten(1)
torch.reshape(x, (-1, 3, 2)).transpose(1, 2) | x.unflatten(1, (2, 3)).swapaxes(1, 2)
x.view(x.size(0), 1, 2, 3).movedim(-1, 1) | x.view(-1, 2, 3).view_as(y) | x.reshape_as(y)
x.unsqueeze(1).expand(-1, 2, -1) | x[:, :1].expand_as(y) | x[:, :1].broadcast_to(y.shape)
x[:, :1].squeeze(-1) | x.squeeze(1) | x.narrow(1, -2, 2) | x.select(1, -1) | x.unbind(1)[2]
x.split(4, 1)[1] | torch.split(x, [1, 5], dim=-1)[1] | x.chunk(4, -1)[2] | x.flip(1)
torch.flip(x, dims=[-1]) | x.roll(2, 1) | x.repeat(1, 2) | x.tile((2,))
F.pad(x, (1, 2), value=3.0) | x.repeat_interleave(2, dim=1)
x[:, [4, 0]] | x[..., torch.tensor([1, -1])]
F.one_hot(x.argmax(1), 6) | W[x.argmax(1) - 3] | F.embedding(x.argmin(1), W)
"""
EXPRESSIONS = [
    *(f"torch.{name}(x)" for name in UNARY.split()),
    *(f"torch.{name}(x.sigmoid())" for name in POSITIVE.split()),
    *(f"torch.{name}(x, y)" for name in BINARY.split()),
    *(f"F.{name}(4 * x)" for name in ACTIVATIONS.split()),
    *(f"torch.{name}(x, dim=-1, keepdim=True)" for name in REDUCTIONS.split()),
    *(each for line in OTHERS.strip().splitlines() for each in line.split(" | ")),
]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.scale = nn.Linear(6, 8, bias=False), nn.Parameter(torch.randn(4))

    def forward(self, x, y):
        value, gate = self.both(x - y).chunk(2, dim=-1)
        return value * gate.sigmoid() * self.scale


MODULES = {
    "mlp": lambda: nn.Sequential(
        *(nn.Linear(12, 8), nn.LayerNorm(8), nn.ReLU(inplace=True), nn.Linear(8, 2), nn.Tanh())
    ),
    "in evaluation": lambda: nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(), nn.PReLU()).eval(),
    "norms": lambda: nn.Sequential(nn.GroupNorm(3, 12), nn.RMSNorm(12), nn.Identity()),
    "shapes": lambda: nn.Sequential(nn.Unflatten(1, (3, 4)), nn.Softmax(-1), nn.Flatten()),
    "bilinear": lambda: nn.Bilinear(6, 6, 2),
    "gru": lambda: nn.GRUCell(6, 6),
    "custom": Gated,
}


def on_edges(function, x, y):
    """`function` in a kernel, on a graph where each row has one edge."""

    def edge(src, dst, edge):
        message = function(src.x, dst.y)
        dtypes.append(message.dtype)
        return message

    dtypes, graph = [], tg.Graph.regular(len(x), 1)
    return program(edge, tg.max())(graph=graph, src={"x": x}, dst={"y": y}), dtypes[0]


def function_of(expression):
    return eval(f"lambda x, y: {expression}", dict(NAMES))


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_dtypes_and_gradients_equal_torch(expression, oracle):
    x, y, function = normal(7, 6), normal(7, 6, seed=1), function_of(expression)
    actual, dtype = on_edges(function, x, y)
    assert dtype == function(x, y).dtype
    is_narrow = "float" in expression.replace("floating", "") or "hardsigmoid" in expression
    tolerances = {"rtol": 1e-5, "atol": 1e-6} if is_narrow else {}
    assert_same(actual, function(x, y), [x, y, W, V], **tolerances)


def traced_module(name):
    torch.manual_seed(0)
    module = MODULES[name]().double()
    return module if name == "gru" else tg.nn.trace(module)


@pytest.mark.parametrize("name", MODULES)
def test_modules_run_in_the_kernel_with_gradients_for_their_parameters(name):
    x, y, module = normal(7, 6), normal(7, 6, seed=1), traced_module(name)
    assert_same(on_edges(module, x, y)[0], module(x, y), [x, y, *module.parameters()])


def test_every_entry_of_the_table_is_compared(monkeypatch, oracle):
    used = set()

    class Recording(dict):
        def __getitem__(self, name):
            used.add(name)
            return super().__getitem__(name)

    monkeypatch.setattr(table, "FUNCTIONS", Recording(FUNCTIONS))
    x, y = normal(2, 6).detach(), normal(2, 6).detach()
    for function in [*map(function_of, EXPRESSIONS), *map(traced_module, MODULES)]:
        on_edges(function, x, y)
    compared = {FUNCTIONS[name] for name in used}
    # A traced tensor has these as methods of its own, which the expressions call.
    assert {name for name in FUNCTIONS if FUNCTIONS[name] not in compared} <= set(dir(tg.Tensor))


def test_numpy_functions_are_traced_too(oracle):
    def function(x, y):
        return np.exp(x) * np.float64(2) + np.arange(6.0) * np.maximum(x, y) ** 2

    x, y = (normal(7, 6, seed=seed).detach().numpy() for seed in range(2))
    np.testing.assert_allclose(on_edges(function, x, y)[0].to_numpy(), function(x, y))


def test_an_unknown_row_of_a_table_is_nan(oracle):
    layer, graph = program(lambda src, dst, edge: V[src.kind]), tg.Graph.regular(2, 1)
    result = layer(graph=graph, src={"kind": torch.tensor([6, 5])}, dst={})
    assert result.isnan().tolist() == [True, False]


def test_a_traced_module_joins_fields_without_a_feature_axis(oracle):
    torch.manual_seed(0)
    graph, mlp = graph_named("empty rows"), tg.nn.trace(nn.Linear(4, 2).double(), block_e=16)
    layer = program(lambda src, dst, edge: mlp(src.x, edge.w))
    call = {"graph": graph, "src": {"x": normal(14, 3)}, "dst": {}, "edge": {"w": normal(30)}}
    assert_same(layer(**call), layer.reference(**call), list(mlp.parameters()))


@pytest.mark.parametrize(
    ("options", "error"),
    [({"block_e": 24}, ValueError), ({"num_warps": 0}, ValueError), ({"module": abs}, TypeError)],
)
def test_trace_checks_its_arguments(options, error):
    with pytest.raises(error, match=next(iter(options)).replace("module", "Module")):
        tg.nn.trace(**{"module": nn.Tanh()} | options)
