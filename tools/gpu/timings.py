"""The benchmarks. Run as `python -m gpu.timings FOLDER DEVICE`; on the CPU they are tiny."""

import copy
import statistics
import sys
import time
import traceback
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from benchmarks.graphs import Workload
from benchmarks.rows.kernels import HEADS, Attention, WeightedSum

import tiga as tg
from gpu.records import note
from tiga.storage.budgets import KiB, MiB, format_bytes

PAGED_DEGREE = 64
WIDTH = 128


@dataclass
class Bench:
    folder: Path
    device: str
    scale: int
    widths: tuple
    budget: int
    repeats: int

    def seconds(self, *contenders):
        """The median of each, taken in turn. The host's own time is part of it."""
        times = [[] for _ in contenders]
        for _ in range(self.repeats):
            for run, mine in zip(contenders, times, strict=True):
                self.synchronize()
                started = time.perf_counter()
                run()
                self.synchronize()
                mine.append(time.perf_counter() - started)
        return [statistics.median(each) for each in times]

    def synchronize(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def random(self, *shape, **options):
        return torch.randn(*shape, device=self.device, **options)

    def upload(self):
        """A function that copies eight budgets from pinned RAM, at the full rate of the link."""
        piece = torch.empty(self.budget, dtype=torch.uint8, pin_memory=self.device == "cuda")
        target = torch.empty_like(piece, device=self.device)
        return lambda: [target.copy_(piece, non_blocking=True) for _ in range(8)]

    @cached_property
    def rmat(self):
        """The offsets, and each edge's source and destination. No pair occurs twice."""
        nodes = 1 << self.scale
        chunks = Workload("rmat", self.scale, 16 * nodes, self.folder).chunks()
        ends = torch.from_numpy(np.concatenate([np.stack(chunk) for chunk in chunks], 1))
        sources, rows = ends.to(self.device).long()
        pairs = torch.unique(rows * nodes + sources)
        sources, rows = pairs % nodes, pairs // nodes
        return torch.searchsorted(rows, torch.arange(nodes + 1, device=self.device)), sources, rows

    @cached_property
    def graph(self):
        offsets, sources, _ = self.rmat
        return tg.Graph.from_csr(offsets.int(), sources.int(), num_src=len(offsets) - 1)


def agree(ours, theirs, tolerance=1e-4):
    for actual, expected in zip(ours, theirs, strict=True):
        error = float((actual - expected).norm() / expected.norm())
        assert error < tolerance, f"the results differ by {error:.1e} of their norm"


def weighted_sum(bench, width):
    (offsets, sources, _), nodes, program = bench.rmat, 1 << bench.scale, WeightedSum()
    x, weight = bench.random(nodes, width), bench.random(len(sources))
    matrix = torch.sparse_csr_tensor(offsets.int(), sources.int(), weight, (nodes, nodes))
    ours = partial(program, bench.graph, {"x": x}, {}, {"weight": weight})
    agree([ours()], [matrix @ x])
    return "torch.sparse", 1.2, bench.seconds(ours, lambda: matrix @ x)


def attention(bench, width=64):
    (_, sources, rows), nodes, program = bench.rmat, 1 << bench.scale, Attention()
    shapes = (HEADS,), (HEADS,), (HEADS, width // HEADS)
    a, b, x = leaves = [bench.random(nodes, *shape, requires_grad=True) for shape in shapes]
    cotangent = bench.random(x.shape)

    def scatter_sum(values):
        index = rows.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        return values.new_zeros(nodes, *values.shape[1:]).scatter_add_(0, index, values)

    def gathered():
        """The steps of PyG's GATConv and its softmax, which are these Torch calls."""
        score = a.index_select(0, sources) + b.index_select(0, rows)
        score = torch.nn.functional.leaky_relu(score, 0.2)
        top = score.new_zeros(a.shape).scatter_reduce_(
            0, rows[:, None].expand_as(score), score.detach(), "amax", include_self=False
        )
        weight = (score - top.index_select(0, rows)).exp()
        weight = weight / (scatter_sum(weight) + 1e-16).index_select(0, rows)
        return scatter_sum(weight[..., None] * x.index_select(0, sources))

    def both_ways(forward):
        return (out := forward()).detach(), *torch.autograd.grad(out, leaves, cotangent)

    ours = partial(both_ways, partial(program, bench.graph, {"a": a, "x": x}, {"b": b}))
    peer = partial(both_ways, gathered)
    agree(ours(), peer())
    return "gather and scatter, as in PyG", 4, bench.seconds(ours, peer)


def paged(bench):
    """Columns and weights in `.npy` files that the system has cached; features on the device."""
    edges, random = bench.budget, np.random.default_rng(0)  # 8 bytes each: 8 times the budget
    nodes, paths = edges // PAGED_DEGREE, [bench.folder / f"{name}.npy" for name in "cw"]
    columns, weight = random.integers(nodes, size=edges, dtype="i4"), random.random(edges, "f4")
    np.save(paths[0], columns)
    np.save(paths[1], weight)
    x, budget = bench.random(nodes, 1), {"device": bench.budget}
    last = slice(-16 * PAGED_DEGREE, None)
    expected = (weight[last] * x.cpu().numpy()[columns[last], 0]).reshape(16, -1).sum(1)

    with tg.execution(device=bench.device, memory=budget) as scope:
        offsets = tg.from_numpy(np.arange(nodes + 1) * PAGED_DEGREE)
        graph = tg.Graph.from_csr(offsets, tg.open_array(paths[0], device="cpu"), num_src=nodes)
        fields = {"x": x}, {}, {"weight": tg.open_array(paths[1])}
        ours = partial(WeightedSum(), graph.to(bench.device), *fields)
        agree([ours()[-16:, 0].cpu()], [torch.from_numpy(expected)])
        seconds = bench.seconds(ours, bench.upload())
    assert scope.memory_report()["peak_bytes"]["device"] <= bench.budget
    return f"copying {format_bytes(8 * edges)} from pinned RAM", 0.7, seconds


def large_features(bench, degree=8):
    """Features in an `.npy` file that the system has cached. The result returns to RAM."""
    nodes, random = 8 * bench.budget // (4 * WIDTH), np.random.default_rng(0)
    x, path = random.random((nodes, WIDTH), "f4"), bench.folder / "x.npy"
    columns = random.integers(nodes, size=nodes * degree, dtype="i4")
    weight = random.random(nodes * degree, "f4")
    np.save(path, x)
    last = slice(-16 * degree, None)
    expected = (weight[last, None] * x[columns[last]]).reshape(16, degree, WIDTH).sum(1)
    graph = tg.Graph.from_csr(np.arange(nodes + 1) * degree, columns).to(bench.device)

    def ours():
        fields = {"x": tg.open_array(path)}, {}, {"weight": tg.from_numpy(weight).to(bench.device)}
        return WeightedSum()(graph, *fields).to_numpy()

    with tg.execution(device=bench.device, memory={"device": bench.budget}) as scope:
        agree([torch.from_numpy(ours()[-16:])], [torch.from_numpy(expected)])
        seconds = bench.seconds(ours, bench.upload())
    assert scope.memory_report()["peak_bytes"]["device"] <= bench.budget
    return f"copying {format_bytes(x.nbytes)} from pinned RAM", 0.1, seconds


class EdgeConv(tg.MessagePassing):
    reducer = tg.max(empty=0)

    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def edge(self, src, dst, edge):
        return self.mlp(torch.cat([dst.x, src.x - dst.x], -1))


def edge_mlp(bench, width):
    """On a quarter of the rows, since the peer keeps several values for each edge."""
    offsets, sources, rows = bench.rmat
    kept = len(offsets) // 4
    sources, rows = sources[: offsets[kept]], rows[: offsets[kept]]
    graph = tg.Graph.from_csr(offsets[: kept + 1].int(), sources.int(), num_src=len(offsets) - 1)
    layers = torch.nn.Linear(2 * width, width), torch.nn.ReLU(), torch.nn.Linear(width, width)
    mlp = torch.nn.Sequential(*layers).to(bench.device)
    x, program = bench.random(len(offsets) - 1, width, requires_grad=True), EdgeConv(mlp)

    def gathered():
        own, other = x.index_select(0, rows), x.index_select(0, sources)
        messages = mlp(torch.cat([own, other - own], -1))
        index = rows[:, None].expand_as(messages)
        return x.new_zeros(kept, width).scatter_reduce(
            0, index, messages, "amax", include_self=False
        )

    def both_ways(forward):
        return (out := forward()).detach(), *torch.autograd.grad(out.sum(), [x, *mlp.parameters()])

    ours = partial(both_ways, lambda: program(graph, {"x": x}, {"x": x[:kept]}))
    peer = partial(both_ways, gathered)
    agree(ours(), peer(), 1e-2)  # rounding decides between edges that nearly tie
    return "gather and scatter, as in PyG", 1.5, bench.seconds(ours, peer)


def epoch(bench, width):
    from torch_geometric.nn import GraphSAGE

    import tiga.pyg

    (_, sources, rows), nodes = bench.rmat, 1 << bench.scale
    x, edges = bench.random(nodes, width), torch.stack([sources, rows])
    labels = torch.randint(16, (nodes,), device=bench.device)

    def training(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step():
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x, edges), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    model = GraphSAGE(width, width, 2, 16).to(bench.device)
    ours, peer = training(tiga.pyg.convert(copy.deepcopy(model))), training(model)
    agree([ours(), ours()], [peer(), peer()])
    return "PyG", 1.2, bench.seconds(ours, peer)


def main(folder, device):
    torch.manual_seed(0)
    if device == "cuda":
        bench = Bench(Path(folder), device, 20, (32, 64, 128), 512 * MiB, 9)
        name = torch.cuda.get_device_name()
    else:
        bench, name = Bench(Path(folder), device, 6, (8,), 64 * KiB, 1), "CPU"
    note(machine=f"{name}, Torch {torch.__version__}, Triton {version('triton')}.")
    graph = f"R-MAT of 2^{bench.scale} nodes"
    works = {
        f"Weighted sum, width {w}, {graph}": partial(weighted_sum, width=w) for w in bench.widths
    }
    works[f"GAT attention, forward and backward, {graph}"] = attention
    works[f"Paged graph, 8 times a budget of {format_bytes(bench.budget)}"] = paged
    width = bench.widths[-1]
    works[f"EdgeConv of width {width}, forward and backward"] = partial(edge_mlp, width=width)
    work = f"An epoch of a converted GraphSAGE of width {width}, {graph}"
    if find_spec("torch_geometric"):
        works[work] = partial(epoch, width=width)
    else:
        note(work=work, missing="torch_geometric")
    works[f"Features 8 times a budget of {format_bytes(bench.budget)}"] = large_features
    for work, measure in works.items():
        try:
            peer, aim, (ours, theirs) = measure(bench)
            note(work=work, peer=peer, aim=aim, ours=ours, theirs=theirs, ratio=theirs / ours)
        except Exception:
            note(work=work, outcome="failed", detail=traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
