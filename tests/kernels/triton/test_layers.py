"""Torch modules in edge functions."""

import copy

import pytest
import torch
from torch import nn

import tiga as tg
from tests.kernels.triton.support import DEVICE, backend, graph_of
from tests.messages.support import normal, program
from tiga.kernels.triton import products

GRAPH = graph_of([3, 0, 37, 1, 16, 0, 5], num_src=7)


def called(module, x, **sizes):
    traced = tg.nn.trace(module, **sizes)
    layer = program(lambda src, dst, edge: traced(src.x, dst.x))
    return layer, {"graph": GRAPH.to(x.device), "ndata": {"x": x}}


@pytest.mark.parametrize(("width", "out"), [(2, 3), (10, 12)], ids=["by products", "by tl.dot"])
def test_values_and_gradients_equal_eager_torch(width, out, monkeypatch):
    monkeypatch.setattr(products, "_LARGEST_SLAB", 256)  # two slabs, the second nearly empty
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(2 * width, out), nn.Tanh())
    x, cotangent = (normal(7, n, dtype=torch.float32).detach() for n in (width, out))
    outcomes = []
    for device, how in [("cpu", "reference"), (DEVICE, "__call__")]:
        placed, field = copy.deepcopy(module).to(device), x.to(device).requires_grad_(width > 2)
        layer, call = called(placed, field)
        with backend("triton"):
            result = getattr(layer, how)(**call)
            wanted = [*placed.parameters(), field][: 2 + field.requires_grad]
            gradients = torch.autograd.grad(result, wanted, cotangent.to(device))
        outcomes.append([each.cpu() for each in (result, *gradients)])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    assert ("tl.dot" in layer.code("triton")) == (width > 2)


def test_launch_sizes_reach_every_pass_and_change_no_row():
    module, outcomes = nn.Tanh(), []
    for sizes in ({"block_e": 16, "num_warps": 1}, {"block_e": 128, "num_warps": 2}):
        x = normal(7).detach().to(DEVICE).requires_grad_()
        traced = tg.nn.trace(module, **sizes)
        layer = program(lambda src, dst, edge, traced=traced: traced(src.x))
        with backend("triton"):
            result = layer(GRAPH.to(DEVICE), ndata={"x": x})
            outcomes.append((result, *torch.autograd.grad(result.sum(), x)))
        assert {(s.neighbor_tile, s.subgroups) for s in layer.schedules} == {tuple(sizes.values())}
        assert f'"ttg.num-warps" = {sizes["num_warps"]}' in layer.code("ttgir")
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
