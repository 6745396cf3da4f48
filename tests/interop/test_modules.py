"""Torch's modules inside edge functions, against Torch itself."""

import pytest
import torch
from torch import nn

import tiga as tg
from tests.messages.support import assert_same, graph_named, normal, program

V = normal(6, seed=3)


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


def traced_module(name):
    torch.manual_seed(0)
    module = MODULES[name]().double()
    return module if name == "gru" else tg.nn.trace(module)


@pytest.mark.parametrize("name", MODULES)
def test_modules_run_in_the_kernel_with_gradients_for_their_parameters(name):
    x, y, module = normal(7, 6), normal(7, 6, seed=1), traced_module(name)
    assert_same(on_edges(module, x, y)[0], module(x, y), [x, y, *module.parameters()])


def test_an_unknown_row_of_a_table_is_an_error(oracle):
    layer, graph = program(lambda src, dst, edge: V[src.kind]), tg.Graph.regular(2, 1)
    with pytest.raises(IndexError, match="index 6 is outside"):
        layer(graph=graph, src={"kind": torch.tensor([6, 5])}, dst={})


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
