"""Source features that are many times the budget, against Torch with everything in RAM."""

from functools import partial

import numpy as np

import tiga as tg
from benchmarks.harness import Measure, Row
from benchmarks.rows.analytics import budget
from benchmarks.rows.kernels import Inputs, WeightedSum

WIDTH = 128
ROW_BYTES = 4 * WIDTH


class Similar(tg.MessagePassing):
    """Each column of a message depends on all of the source's, so no panel would do."""

    def edge(self, src, dst, edge):
        return (src.x * dst.x).sum(-1)[:, None] * src.x


def stored(workload):
    return workload.store(), workload.features(WIDTH)


def _weights(workload):
    return np.random.default_rng(0).random(workload.edges, np.float32)


def ours(workload, program, times):
    """The features are so many `times` the budget. The result, as large, goes to disk too."""
    graph, layer, edge = tg.load(workload.store()), program(), {"weight": _weights(workload)}

    def run():
        with budget(workload, max(workload.nodes * ROW_BYTES // times, 1 << 20)):
            fields = {"x": tg.open_array(workload.features(WIDTH))}
            return layer(graph=graph, src=fields, dst=fields, edge=edge).realize()

    return run


def bag(workload):
    import torch

    given, x = Inputs(workload), torch.from_numpy(np.load(workload.features(WIDTH)))
    weight = torch.from_numpy(_weights(workload))
    return lambda: given.bag(x, weight)


def bag_by_similarity(workload):
    import torch

    given, x = Inputs(workload), torch.from_numpy(np.load(workload.features(WIDTH)))
    arrays = given.offsets, given.columns, torch.zeros(workload.edges)
    edges = torch.sparse_csr_tensor(*arrays, (workload.nodes,) * 2, check_invariants=False)
    return lambda: given.bag(x, torch.sparse.sampled_addmm(edges, x, x.T).values())


def forward_and_backward(workload, size, program=WeightedSum, deterministic=False):
    """A job for the RSS rule. All fields, the result and the gradient are in files."""
    layer = program()
    layer.reducer = tg.sum(deterministic=deterministic)
    with budget(workload, size):
        x = tg.open_array(workload.features(WIDTH), requires_grad=True)
        weight = tg.ones(workload.edges)
        result = layer(tg.load(workload.store()), {"x": x}, {"x": x.detach()}, {"weight": weight})
        assert tg.autograd.grad((result * result).sum(), x).sum().item() > 0


def column_panels(workload, size):
    forward_and_backward(workload, size)


def shuffled_sources(workload, size):
    forward_and_backward(workload, size, Similar, deterministic=True)


def _bytes_over(unit, count, floor, goal):
    def ratio(outcome):
        return outcome.ours.traffic / (getattr(outcome.workload, count) * ROW_BYTES)

    return Measure(f"bytes moved, over {unit}", ratio, floor, goal)


ROWS = [
    Row(
        f"features-on-disk-{WIDTH}",
        "embedding_bag",
        partial(ours, program=WeightedSum, times=8),
        bag,
        floor=0.4,
        goal=0.7,
        moved=lambda workload: workload.edges * (ROW_BYTES + 8) + workload.nodes * ROW_BYTES,
        needs=stored,
    ),
    Row(
        "features-8x-bytes",
        "embedding_bag",
        partial(ours, program=WeightedSum, times=8),
        bag,
        edges=8 << 20,
        needs=stored,
        measure=_bytes_over("the features", "nodes", 10, 8),
    ),
    Row(
        "features-64x-bytes",
        "Torch",
        partial(ours, program=Similar, times=64),
        bag_by_similarity,
        edges=8 << 20,
        needs=stored,
        long=True,
        measure=_bytes_over("a source row for each edge", "edges", 3, 2.5),
    ),
]
