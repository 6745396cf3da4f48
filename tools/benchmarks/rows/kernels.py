"""Message passing and tensor kernels, against Torch and PyG."""

from functools import partial

import numpy as np

import tiga as tg
from benchmarks.harness import Row

HEADS = 4


class WeightedSum(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return edge.weight[:, None] * src.x


class WeightedMax(WeightedSum):
    reducer = tg.max(empty=0)


class Attention(tg.MessagePassing):
    reducer = tg.online_softmax()

    def edge(self, src, dst, edge):
        score = src.a + dst.b
        return self.reducer(tg.where(score > 0, score, 0.2 * score), src.x)


class Gated(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return (src.a + dst.b).sigmoid() * src.x


class Inputs:
    """The same seeded Torch tensors on both sides."""

    def __init__(self, workload, backward=False):
        import torch

        torch.manual_seed(0)
        self.nodes, self.backward = workload.nodes, backward
        self.offsets, self.columns = map(torch.from_numpy, workload.csr())
        self.graph = tg.Graph.from_csr(self.offsets, self.columns, num_src=self.nodes)
        self.weight = torch.rand(workload.edges)
        self._random, self._leaves = torch.randn, []

    def field(self, *shape):
        self._leaves.append(self._random(self.nodes, *shape, requires_grad=self.backward))
        return self._leaves[-1]

    def rows(self):
        import torch

        return torch.arange(self.nodes).repeat_interleave(self.offsets.diff().long())

    def timed(self, forward, *shape):
        import torch

        if not self.backward:
            return forward
        cotangent = self._random(self.nodes, *shape)
        return lambda: (out := forward(), *torch.autograd.grad(out, self._leaves, cotangent))

    def bag(self, table, weight, columns=None):
        from torch.nn.functional import embedding_bag

        columns = self.columns if columns is None else columns
        return embedding_bag(
            columns,
            table,
            self.offsets,
            mode="sum",
            per_sample_weights=weight,
            include_last_offset=True,
        )


def our_weighted(workload, width, backward=False, program=WeightedSum):
    given, program = Inputs(workload, backward), program()
    fields = {"src": {"x": given.field(width)}, "dst": {}, "edge": {"weight": given.weight}}
    return given.timed(lambda: program(graph=given.graph, **fields), width)


def paged_weighted(workload, width):
    given, graph, program = Inputs(workload), tg.load(workload.store()), WeightedSum()
    fields = {"src": {"x": given.field(width)}, "dst": {}, "edge": {"weight": given.weight}}
    return lambda: program(graph=graph, **fields)


def bag_weighted(workload, width, backward=False):
    given = Inputs(workload, backward)
    x = given.field(width)
    return given.timed(lambda: given.bag(x, given.weight), width)


def sparse_max(workload, width):
    import torch

    given = Inputs(workload)
    x, shape = given.field(width), (workload.nodes,) * 2
    matrix = torch.sparse_csr_tensor(
        given.offsets, given.columns, given.weight, shape, check_invariants=False
    )
    return lambda: torch.sparse.mm(matrix, x, "amax")


def our_attention(workload, width, backward=False):
    given, program = Inputs(workload, backward), Attention()
    a, b, x = given.field(HEADS), given.field(HEADS), given.field(HEADS, width // HEADS)
    forward = partial(program, graph=given.graph, src={"a": a, "x": x}, dst={"b": b})
    return given.timed(forward, HEADS, width // HEADS)


def pyg_attention(workload, width, backward=False):
    import torch
    from torch_geometric.utils import softmax

    given = Inputs(workload, backward)
    a, b, x = given.field(HEADS), given.field(HEADS), given.field(HEADS, width // HEADS)
    rows, sources, offsets = given.rows(), given.columns.long(), given.offsets.long()
    per_head = [given.columns * HEADS + head for head in range(HEADS)]

    def forward():
        score = torch.nn.functional.leaky_relu(
            a.index_select(0, sources) + b.index_select(0, rows), 0.2
        )
        weights = softmax(score, ptr=offsets).T.contiguous()
        table = x.view(-1, width // HEADS)
        return torch.stack(
            [given.bag(table, *each) for each in zip(weights, per_head, strict=True)], 1
        )

    return given.timed(forward, HEADS, width // HEADS)


def our_gated(workload, width):
    given, program = Inputs(workload, backward=True), Gated()
    a, b, x = (given.field(width) for _ in range(3))
    return given.timed(
        partial(program, graph=given.graph, src={"a": a, "x": x}, dst={"b": b}), width
    )


def pyg_gated(workload, width):
    import torch
    from torch_geometric.nn import MessagePassing

    class Layer(MessagePassing):
        def forward(self, edges, a, b, x):
            return self.propagate(edges, a=a, b=b, x=x)

        def message(self, a_j, b_i, x_j):
            return torch.sigmoid(a_j + b_i) * x_j

    given, layer = Inputs(workload, backward=True), Layer(aggr="sum")
    a, b, x = (given.field(width) for _ in range(3))
    edges = torch.stack([given.columns.long(), given.rows()])
    return given.timed(lambda: layer(edges, a, b, x), width)


def _chain(workload, wrap):
    x, y = map(wrap, np.random.default_rng(0).random((2, workload.edges), np.float32))
    return lambda: ((x * y + 1).sqrt() * x - y).sum().item()


def our_chain(workload):
    return _chain(workload, tg.from_numpy)


def torch_chain(workload):
    import torch

    return _chain(workload, torch.from_numpy)


def _row(name, peer_name, ours, peer, width, floor, goal, gathers=1, scale=20, **options):
    """`gathers` counts the rows of `width` floats that the work must fetch for each edge."""
    return Row(
        f"{name}-{width}",
        peer_name,
        partial(ours, width=width, **options),
        partial(peer, width=width, **options),
        scale,
        16 << scale,
        floor,
        goal,
        lambda workload: gathers * workload.edges * (4 * width + 8) + workload.nodes * 4 * width,
    )


ROWS = [
    *(
        _row("sum", "embedding_bag", our_weighted, bag_weighted, w, 1.3, 2)
        for w in (16, 48, 64, 100, 128)
    ),
    _row("sum", "embedding_bag", our_weighted, bag_weighted, 3, None, None),
    *(
        _row(
            "sum-backward",
            "embedding_bag",
            our_weighted,
            bag_weighted,
            w,
            4,
            6,
            2,
            backward=True,
        )
        for w in (16, 64, 128)
    ),
    _row("max", "torch.sparse", partial(our_weighted, program=WeightedMax), sparse_max, 64, 2.4, 3),
    _row("gat", "PyG", our_attention, pyg_attention, 64, 5.5, 7, scale=18),
    _row(
        "gat-backward", "PyG", our_attention, pyg_attention, 64, 7.5, 10, 3, scale=18, backward=True
    ),
    _row("gated-backward", "PyG", our_gated, pyg_gated, 64, 10, 15, 6, scale=18),
    _row("paged", "Tiga in memory", paged_weighted, our_weighted, 64, 0.85, 0.95),
    Row(
        "fused-chain",
        "eager Torch",
        our_chain,
        torch_chain,
        edges=1 << 26,
        floor=8,
        goal=10,
        moved=lambda workload: 8 * workload.edges,
        needs=lambda workload: None,
        kinds=("uniform",),
    ),
]
