"""An epoch of PyG's own models: converted, against PyG with everything in RAM."""

import contextlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import psutil

import tiga as tg
from benchmarks.graphs import Workload
from benchmarks.harness import Row, peak_rss
from benchmarks.rows.analytics import budget

CLASSES = 16


def _model(name, width):
    import torch
    from torch_geometric.nn import GAT, GCN, GraphSAGE

    torch.manual_seed(0)
    return {
        "gcn": lambda: GCN(width, 128, 3, CLASSES, dropout=0.5),
        "sage": lambda: GraphSAGE(width, 128, 3, CLASSES, dropout=0.5, norm="batch_norm"),
        "gat": lambda: GAT(width, 128, 2, CLASSES, heads=4),
        "products": lambda: GraphSAGE(width, 256, 3, 47, dropout=0.5, norm="batch_norm"),
    }[name]()


def dataset(workload, width=128):
    """A store with random features, labels that can be learned from them, and a training mask."""
    path = workload.path(f"-training-{width}.gfg")
    if not path.exists():
        with budget(workload, "512MiB"):
            x = tg.randn((workload.nodes, width), seed=0)
            mask = tg.rand(workload.nodes, seed=1) < 0.5
            fields = {"x": x, "y": x[:, :CLASSES].argmax(1), "train_mask": mask}
            graph = tg.load(workload.store())
            if not isinstance(workload, _Products):  # PyG's sparse forms merge duplicate edges
                graph = graph.simplify()
            tg.save(graph, path, fields={"node": fields})
    return path


def _in_ram(workload):
    import torch
    from torch_geometric.data import Data

    graph = tg.load(dataset(workload))
    offsets, columns = map(np.array, graph.resolve_csr())
    ends = np.stack([columns, np.arange(workload.nodes).repeat(np.diff(offsets))])
    fields = graph.fields("node")
    tensors = {name: torch.from_numpy(np.array(x)) for name, x in fields.items()}
    return Data(edge_index=torch.from_numpy(ends), **tensors)


def _trainer(model, data, edge_index):
    import torch

    optimizer = torch.optim.Adam(model.parameters(), 0.003)

    def epoch():
        optimizer.zero_grad()
        out = model(data.x, edge_index)
        loss = torch.nn.functional.cross_entropy(out[data.train_mask], data.y[data.train_mask])
        loss.backward()
        optimizer.step()
        return loss.item()

    return epoch


def _contender(model, data, edge_index, warm_up):
    """The first run is compared. The two sides draw other masks, so it has no dropout."""
    epoch, rate = _trainer(model, data, edge_index), model.dropout.p
    model.dropout.p = 0.0

    def run():
        loss = epoch()
        gradient = list(model.parameters())[-1].grad.clone()
        if model.dropout.p != rate:
            model.dropout.p = rate
            if warm_up:
                epoch()
        return np.array(loss), gradient

    return run


def on_disk(name, size, workload):
    import tiga.pyg

    stack = contextlib.ExitStack()
    stack.enter_context(budget(workload, size))
    data, model = tiga.pyg.load(dataset(workload)), tiga.pyg.convert(_model(name, 128))
    run = _contender(model, data, data.edge_index, warm_up=True)
    run.scope = stack  # it lasts as long as the contender
    return run


def converted(name, workload):
    import tiga.pyg

    data = _in_ram(workload)
    return _contender(tiga.pyg.convert(_model(name, 128)), data, data.edge_index, warm_up=True)


def with_edge_index(name, workload):
    data = _in_ram(workload)
    return _contender(_model(name, 128), data, data.edge_index, warm_up=False)


def with_sparse_matrix(name, workload):
    """GCN's is normalised beforehand: PyG's sparse `gcn_norm` would sort in each layer."""
    import torch
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    data, model = _in_ram(workload), _model(name, 128)
    index, weight = data.edge_index, torch.ones(data.num_edges)
    if name == "gcn":
        index, weight = gcn_norm(index, num_nodes=workload.nodes)
        for layer in model.convs:
            layer.normalize = False
    order = index[1].argsort(stable=True)
    offsets = torch.searchsorted(index[1, order], torch.arange(workload.nodes + 1))
    shape = workload.nodes, workload.nodes
    matrix = torch.sparse_csr_tensor(offsets, index[0, order], weight[order], shape)
    return _contender(model, data, matrix, warm_up=False)


def _rows(row, name, ours, scale, edges, floor, goal):
    peers = {"": ("PyG, edge_index", with_edge_index), "-sparse": ("PyG, CSR", with_sparse_matrix)}
    return [
        Row(
            *(f"train-{row}{suffix}", label, ours, partial(peer, name), scale, edges, floor, goal),
            needs=dataset,
            kinds=("uniform",),
        )
        for suffix, (label, peer) in peers.items()
    ]


ROWS = [
    *_rows("sage-128MiB", "sage", partial(on_disk, "sage", "128MiB"), 19, 10_000_000, 1.1, 1.5),
    *_rows("gat-128MiB", "gat", partial(on_disk, "gat", "128MiB"), 17, 2_500_000, 5.5, 8),
    *(
        row
        for name, floor, goal in (("gcn", 1.8, 3), ("sage", 1.2, 3), ("gat", 5.5, 8))
        for row in _rows(name, name, partial(converted, name), 17, 2_500_000, floor, goal)
    ),
]


def train_sage(workload, size):
    on_disk("sage", size, workload)()


def train_gat(workload, size):
    on_disk("gat", size, workload)()


class _Products(Workload):
    """The counts of ogbn-products, where `scale` is 0; each step below halves the nodes."""

    @property
    def nodes(self):
        return max(2_449_029 >> -self.scale, 4)

    def chunks(self):
        random = np.random.default_rng(0)
        for start in range(0, self.edges, 1 << 18):
            count = min(1 << 18, self.edges - start)
            yield tuple(random.integers(self.nodes, size=(2, count), dtype=np.int32))


def _train_products(workload, epochs, is_shown):
    import tiga.pyg

    process = psutil.Process()
    with budget(workload, "1GiB"):
        data = tiga.pyg.load(dataset(workload, 100))
        epoch = _trainer(tiga.pyg.convert(_model("products", 100)), data, data.edge_index)
        for number in range(1, epochs + 1):
            before, started = process.io_counters(), time.perf_counter()
            loss = epoch()
            seconds, after = time.perf_counter() - started, process.io_counters()
            read, written = (
                after.read_chars - before.read_chars,
                after.write_chars - before.write_chars,
            )
            if is_shown:
                moved = f"{read / 2**30:.1f} | {written / 2**30:.1f} | {peak_rss() >> 20}"
                print(f"| {number} | {loss:.4f} | {seconds:.0f} | {moved} |", flush=True)
    return peak_rss() >> 20


def products(folder, shrink, epochs):
    """GraphSAGE with 3 layers of 256 under 1 GiB, on a uniform graph as large as ogbn-products."""
    print("| Epoch | Loss | Seconds | GiB read | GiB written | Peak MiB |\n" + "|---" * 6 + "|")
    peaks = []
    for scale, edges in ((-20, 10), (-shrink, 123_718_280 >> shrink)):
        workload = _Products("uniform", scale, edges, folder)
        dataset(workload, 100)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks.append(process.submit(_train_products, workload, epochs, edges > 10).result())
    print(f"\nPeak {peaks[1]} MiB; on ten edges {peaks[0]}; difference {peaks[1] - peaks[0]}")
