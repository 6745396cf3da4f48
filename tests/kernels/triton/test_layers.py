"""Torch modules in edge functions."""

import copy

import torch
from torch import nn

import tiga as tg
from tests.kernels.triton.support import DEVICE, backend, graph_of
from tests.messages.support import normal, program
from tiga.kernels.triton import products

GRAPH = graph_of([2, 0, 19, 1, 8, 0, 3], num_src=7)


def test_a_linear_layer_is_a_matrix_product_and_equals_eager_torch(monkeypatch):
    monkeypatch.setattr(products, "_LARGEST_SLAB", 256)  # two slabs, the second nearly empty
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(20, 12), nn.ReLU())
    x, cotangent = (normal(7, width, dtype=torch.float32).detach() for width in (10, 12))
    outcomes = []
    for device, how in [("cpu", "reference"), (DEVICE, "__call__")]:
        traced = tg.nn.trace(copy.deepcopy(module).to(device), block_e=32)
        layer = program(lambda src, dst, edge, traced=traced: traced(src.x, dst.y))
        y = x.flip(0).to(device).requires_grad_()
        with backend("triton"):
            result = getattr(layer, how)(GRAPH.to(device), {"x": x.to(device)}, {"y": y})
            gradients = torch.autograd.grad(result, [y, *traced.parameters()], cotangent.to(device))
        outcomes.append([each.cpu() for each in (result, *gradients)])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    forward, backward = (
        report.build.code["triton"] for _, report in layer.last_variant.observer.reports
    )
    assert (forward.count("tl.dot"), backward.count("tl.dot")) == (1, 3)


def test_an_mlp_under_a_maximum_shares_its_gradient_among_ties():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(40, 12), nn.ReLU(), nn.Linear(12, 13))
    x, cotangent = (normal(7, width, dtype=torch.float32).detach() for width in (20, 13))
    outcomes = []
    for device, how in [("cpu", "reference"), (DEVICE, "__call__")]:
        mlp = tg.nn.trace(copy.deepcopy(module).to(device))
        layer = program(lambda src, dst, edge, mlp=mlp: mlp(dst.x, src.x), tg.max(empty=0))
        own = x.to(device).requires_grad_()
        with backend("triton"):
            result = getattr(layer, how)(GRAPH.to(device), ndata={"x": own})
            gradients = torch.autograd.grad(result, [own, *mlp.parameters()], cotangent.to(device))
        outcomes.append([each.cpu() for each in (result, *gradients)])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    sources = [report.build.code["triton"] for _, report in layer.last_variant.observer.reports]
    assert all('input_precision="ieee"' in each for each in sources)


def test_launch_sizes_reach_every_pass_and_change_no_row():
    module, outcomes = nn.Tanh(), []
    for sizes in ({"block_e": 16, "num_warps": 1}, {"block_e": 64, "num_warps": 2}):
        x = normal(7).detach().to(DEVICE).requires_grad_()
        traced = tg.nn.trace(module, **sizes)
        layer = program(lambda src, dst, edge, traced=traced: traced(src.x))
        with backend("triton"):
            result = layer(GRAPH.to(DEVICE), ndata={"x": x})
            outcomes.append((result, *torch.autograd.grad(result.sum(), x)))
        assert {(s.neighbor_tile, s.subgroups) for s in layer.schedules} == {tuple(sizes.values())}
        assert f'"ttg.num-warps" = {sizes["num_warps"]}' in layer.code("ttgir")
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
