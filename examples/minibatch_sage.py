"""GraphSAGE, trained on sampled mini-batches and evaluated on the whole graph, from one store.

python -m examples.minibatch_sage cora.npz --seeds 10
"""

import argparse
import tempfile

import numpy as np
import torch
from torch.nn import functional as F
from torch_geometric.nn import GraphSAGE

import tiga as tg
import tiga.pyg
from examples.gcn import read
from tiga.pyg import NeighborLoader


def train(data, seed, epochs):
    """Nothing here is Tiga's but the import of the loader."""
    torch.manual_seed(seed)
    model = GraphSAGE(data.num_features, 32, 2, int(data.y.max()) + 1, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    loader = NeighborLoader(data, [10, 5], input_nodes=data.train_mask, batch_size=35, shuffle=True)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            F.cross_entropy(out, batch.y[: batch.batch_size]).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def accuracy(model, data):
    is_right = model(data.x, data.edge_index).argmax(1) == data.y
    return is_right[data.test_mask].double().mean().item()


def main(path, seeds, epochs=20):
    with tempfile.TemporaryDirectory() as folder:
        tiga.pyg.save(read(path), f"{folder}/graph.gfg")
        with tg.execution(memory={"ram": "8MiB"}, eviction="lru", spill_dir=folder):
            data = tiga.pyg.load(f"{folder}/graph.gfg")
            models = (train(data, seed, epochs) for seed in range(seeds))
            scores = [100 * accuracy(tiga.pyg.convert(model), data) for model in models]
    print(f"test accuracy over {seeds} seeds: {np.mean(scores):.2f}% +- {np.std(scores):.2f}")
    return np.mean(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="edge_index, x in CSR form, y and the masks, as one .npz")
    parser.add_argument("--seeds", type=int, default=1)
    main(**vars(parser.parse_args()))
