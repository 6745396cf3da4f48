"""The two-layer GCN of Kipf and Welling: PyG's own class, with the graph and features on disk.

python examples/gcn.py cora.npz --seeds 10
"""

import argparse
import tempfile

import numpy as np
import torch
from scipy.sparse import csr_array
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCN

import tiga as tg
import tiga.pyg


def read(path):
    arrays = np.load(path)
    x = csr_array(tuple(arrays[f"x_{part}"] for part in ("data", "indices", "indptr"))).toarray()
    named = {name: arrays[name] for name in ("edge_index", "y", "train_mask", "test_mask")}
    named["x"] = (x / x.sum(1, keepdims=True)).astype(np.float32)
    return Data(**{name: torch.from_numpy(array) for name, array in named.items()})


def accuracy(data, seed, epochs):
    torch.manual_seed(seed)
    model = tiga.pyg.convert(GCN(data.num_features, 16, 2, int(data.y.max()) + 1, dropout=0.5))
    first, second = (layer.parameters() for layer in model.convs)
    optimizer = torch.optim.Adam(
        [{"params": first, "weight_decay": 5e-4}, {"params": second}], 0.01
    )
    for _ in range(epochs):
        optimizer.zero_grad()
        out = model(F.dropout(data.x, 0.5), data.edge_index)
        F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
    is_right = model.eval()(data.x, data.edge_index).argmax(1) == data.y
    return is_right[data.test_mask].double().mean().item()


def main(path, seeds, epochs=200):
    with tempfile.TemporaryDirectory() as folder:
        tiga.pyg.save(read(path), f"{folder}/graph.gfg")
        with tg.execution(memory={"ram": "8MiB"}, eviction="lru", spill_dir=folder):
            data = tiga.pyg.load(f"{folder}/graph.gfg")
            scores = [100 * accuracy(data, seed, epochs) for seed in range(seeds)]
    print(f"test accuracy over {seeds} seeds: {np.mean(scores):.2f}% +- {np.std(scores):.2f}")
    return np.mean(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="edge_index, x in CSR form, y and the masks, as one .npz")
    parser.add_argument("--seeds", type=int, default=1)
    main(**vars(parser.parse_args()))
