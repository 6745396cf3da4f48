"""An MLP in an edge function, with its products on the device."""

import pytest
import torch

import tiga as tg
from tests.device.support import get, native
from tests.messages import test_products as host
from tests.messages.support import normal


@pytest.mark.parametrize("reducer", [tg.max(empty=0), tg.mean(empty=0)], ids=["max", "mean"])
def test_edge_conv(card, reducer):
    module, x = host.mlp(2 * host.WIDTH, 19, 70), host.features()
    expected = host.outcome(host.edge_conv(module, reducer), module, x, "reference")
    given = [native(each) for each in (x, *module.parameters())]
    layer = host.native_edge_conv(*given[1:], reducer)
    graph = tg.Graph.from_coo(host.SOURCES, host.TARGETS, num_src=host.NODES, num_dst=host.NODES)
    result = layer(graph.to("cuda"), ndata={"x": given[0]})
    loss = (result * native(normal(*result.shape, seed=5).detach().float())).sum()
    found = [get(each) for each in (result, *tg.autograd.grad(loss, given))]
    torch.testing.assert_close(found, list(expected), **host.CLOSE)
