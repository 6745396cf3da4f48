"""PyG's EdgeConv with a two-layer MLP, forward and backward: converted, against PyG itself."""

from functools import partial

import numpy as np

import tiga as tg
from benchmarks.harness import Row
from benchmarks.rows.analytics import budget

BUDGETED_WIDTH = 64


def _mlp(width):
    import torch
    from torch import nn

    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))


def _step(width, is_converted, workload):
    import torch
    from torch_geometric.nn import EdgeConv

    layer = EdgeConv(_mlp(width))
    if is_converted:
        import tiga.pyg

        layer = tiga.pyg.convert(layer)
    offsets, columns = workload.csr()
    ends = np.stack([columns, np.arange(workload.nodes).repeat(np.diff(offsets))])
    edge_index, x = torch.from_numpy(ends), torch.randn(workload.nodes, width, requires_grad=True)
    cotangent = torch.rand(workload.nodes, width)

    def run():
        out = layer(x, edge_index)
        by_x, *by_weights = torch.autograd.grad(out, [x, *layer.parameters()], cotangent)
        # Of millions of maxima a few are ties but for rounding, so single rows of `by_x` differ.
        return out, lambda: by_x.norm(dim=0), *(partial(torch.norm, w, dim=0) for w in by_weights)

    return run


ROWS = [
    Row(
        f"edgeconv-{width}",
        "PyG",
        *(partial(_step, width, is_converted) for is_converted in (True, False)),
        scale=scale,
        edges=16 << scale,
        floor=1.5,
        goal=3,
    )
    for width, scale in ((64, 15), (128, 14), (256, 13))
]


class EdgeConv(tg.MessagePassing):
    reducer = tg.max(empty=0)

    def edge(self, src, dst, edge, weights):
        first, bias, second = weights
        return (tg.concat([dst.x, src.x - dst.x], 1) @ first + bias).relu() @ second


def write_inputs(workload):
    workload.store()
    workload.features(BUDGETED_WIDTH)


def edge_mlp(workload, size):
    """The features and their gradient are in files, so the budget covers everything."""
    width, random = BUDGETED_WIDTH, np.random.default_rng(0)
    with budget(workload, size):
        weights = [
            tg.tensor(random.standard_normal(shape, np.float32) / 8, requires_grad=True)
            for shape in ((2 * width, width), (width,), (width, width))
        ]
        x = tg.open_array(workload.features(width), requires_grad=True)
        out = EdgeConv()(tg.load(workload.store()), ndata={"x": x}, weights=weights)
        _, (by_x, *by_weights) = tg.autograd.joint_plan((out * out).sum(), [x, *weights]).run()
        by_x.save(workload.path("-dx.npy"), overwrite=True)
        assert all(np.isfinite(each.to_numpy()).all() for each in by_weights)
