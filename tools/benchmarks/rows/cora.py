"""The cost of a call: epochs of a two-layer GCN on a graph so small that little else counts."""

import os

import numpy as np

import tiga as tg
from benchmarks.harness import Row

EPOCHS = 50


class Convolve(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return edge.weight[:, None] * src.x


def _train(make_propagate):
    import torch
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    data = {name: torch.from_numpy(x) for name, x in np.load(os.environ["TIGA_CORA"]).items()}
    sparse = [data[f"x_{part}"] for part in ("indptr", "indices", "data")]
    x = torch.sparse_csr_tensor(*sparse, data["x_shape"].tolist(), check_invariants=True).to_dense()
    propagate = make_propagate(*gcn_norm(data["edge_index"], num_nodes=len(x)))
    mask = data["train_mask"]

    def run():
        torch.manual_seed(0)
        first = torch.nn.Linear(x.shape[1], 16, bias=False)
        second = torch.nn.Linear(16, 7, bias=False)
        optimizer = torch.optim.Adam([first.weight, second.weight], 0.01, weight_decay=5e-4)
        for _ in range(EPOCHS):
            optimizer.zero_grad()
            scores = propagate(second(propagate(first(x)).relu()))
            loss = torch.nn.functional.cross_entropy(scores[mask], data["y"][mask])
            loss.backward()
            optimizer.step()
        return loss

    return run


def ours(workload):
    def make(edges, weight):
        graph, convolve = tg.Graph.from_coo(*edges), Convolve()
        fields = {"weight": weight[graph.edge_order]}
        return lambda x: convolve(graph=graph, src={"x": x}, dst={}, edge=fields)

    return _train(make)


def pyg(workload):
    from torch_geometric.nn import GCNConv

    layer = GCNConv(1, 1, normalize=False)
    return _train(lambda edges, weight: lambda x: layer.propagate(edges, x=x, edge_weight=weight))


ROWS = [
    Row(
        "cora",
        "PyG",
        ours,
        pyg,
        floor=1,
        goal=1.2,
        needs=lambda workload: None,
        kinds=("cora",),
        option="cora",
    )
]
