"""An MLP in an edge function, whose products on the nodes include a rank's ghosts."""

import torch

import tiga as tg
from tests.distributed.support import on_ranks
from tests.messages import test_products as whole


def test_edge_conv_on_two_ranks():
    module, x = whole.mlp(2 * whole.WIDTH, 19, 70), whole.features()
    reducer = tg.max(empty=0)
    result = whole.edge_conv(module, reducer).reference(whole.GRAPH, ndata={"x": x})
    expected = result, *torch.autograd.grad(result.sum(), [x, *module.parameters()])

    def run(runtime, mesh):
        placed = whole.GRAPH.halo(mesh)
        own = x[slice(*placed.owned_range())].detach().requires_grad_()
        part = whole.edge_conv(module, reducer)(placed, ndata={"x": own})
        return part, *torch.autograd.grad(part.sum(), [own, *module.parameters()])

    results, by_x, *shares = zip(*on_ranks(2, run), strict=True)
    found = torch.cat(results), torch.cat(by_x), *map(sum, shares)
    torch.testing.assert_close(found, expected, **whole.CLOSE)
