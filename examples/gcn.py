"""The two-layer GCN of Kipf and Welling, trained on a graph that is paged from disk.

python examples/gcn.py cora.npz --seeds 10
"""

import argparse
import tempfile

import numpy as np
import torch
from torch.nn import functional as F

import tiga as tg


class Propagate(tg.MessagePassing):
    """D^-1/2 (A + I) D^-1/2 x, where `scale` is D^-1/2. The node function adds the self-loop."""

    def edge(self, src, dst, edge):
        return src.x * src.scale

    def node(self, dst, total):
        return (total + dst.x * dst.scale) * dst.scale


class GCN(torch.nn.Module):
    def __init__(self, graph, features, classes, hidden=16):
        super().__init__()
        self.graph, self.propagate = graph, Propagate()
        self.scale = (graph.in_degree().to_torch(copy=True)[:, None] + 1.0).rsqrt()
        self.first, self.second = (
            torch.nn.Parameter(torch.nn.init.xavier_uniform_(torch.empty(shape)))
            for shape in [(features, hidden), (hidden, classes)]
        )

    def convolve(self, x):
        return self.propagate(graph=self.graph, ndata={"x": x, "scale": self.scale})

    def forward(self, words, offsets, weights):
        # The features are a sparse bag of words, so dropout need only visit those that occur.
        weights = F.dropout(weights, 0.5, self.training)
        x = F.embedding_bag(words, self.first, offsets, mode="sum", per_sample_weights=weights)
        x = F.dropout(self.convolve(x).relu(), 0.5, self.training)
        return self.convolve(x @ self.second)


def accuracy(graph, data, seed, epochs=200):
    torch.manual_seed(seed)
    counts, labels = data["x_indptr"].diff(), data["y"]
    features = data["x_indices"], data["x_indptr"][:-1], (1 / counts).repeat_interleave(counts)
    model = GCN(graph, int(data["x_shape"][1]), int(labels.max()) + 1)
    groups = [{"params": model.first, "weight_decay": 5e-4}, {"params": model.second}]
    optimizer = torch.optim.Adam(groups, lr=0.01)
    train, test = data["train_mask"], data["test_mask"]
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(*features)[train], labels[train]).backward()
        optimizer.step()
    return (model.eval()(*features).argmax(1) == labels)[test].double().mean().item()


def main(path, seeds):
    data = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    with tempfile.TemporaryDirectory() as folder:
        tg.save(tg.Graph.from_coo(*data["edge_index"]), f"{folder}/graph.gfg")
        graph = tg.load(f"{folder}/graph.gfg")
        scores = [100 * accuracy(graph, data, seed) for seed in range(seeds)]
    print(f"test accuracy over {seeds} seeds: {np.mean(scores):.2f}% +- {np.std(scores):.2f}")
    return np.mean(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="edge_index, x in CSR form, y and the masks, as one .npz")
    parser.add_argument("--seeds", type=int, default=1)
    main(**vars(parser.parse_args()))
