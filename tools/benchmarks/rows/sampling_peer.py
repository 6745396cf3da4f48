"""The epoch that both loaders run. As a script it serves PyG's, in a Python that has no Tiga."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np

FANOUTS, BATCH_SIZE = [15, 10, 5], 1024
TRAINING_STRIDE = 16  # ogbn-products trains on one node in 12


def in_ram(store):
    import torch
    from torch_geometric.data import Data

    offsets, y = (np.fromfile(store / name, "<i8") for name in ("row_ptr.bin", "field_1.bin"))
    targets = np.arange(len(y)).repeat(np.diff(offsets))
    edge_index = np.stack([np.fromfile(store / "col_idx.bin", "<i4"), targets])
    x = np.fromfile(store / "field_0.bin", "<f4").reshape(len(y), -1)
    x, edge_index, y = map(torch.from_numpy, (x, edge_index, y))
    return Data(x, edge_index, y=y)


def contender(library, data, before_epoch=None):
    """The result is an epoch's number of seeds, and a batch with all of its seeds' neighbours."""
    import torch

    seeds = torch.arange(0, data.num_nodes, TRAINING_STRIDE)
    options = {"input_nodes": seeds, "batch_size": BATCH_SIZE, "is_sorted": True}
    loader = library.NeighborLoader(data, FANOUTS, shuffle=True, **options)

    def check():
        batch = next(iter(library.NeighborLoader(data, [-1], **options)))
        parts = batch.n_id, batch.e_id, batch.edge_index, batch.y, batch.x[:, -1]
        return np.concatenate([(each.flatten().double() % 101).numpy() for each in parts])

    def run():
        if before_epoch:
            before_epoch()
        return sum(batch.batch_size for batch in loader), check

    return run


def serve(store, is_mapped):
    import torch
    import torch_geometric

    assert torch_geometric.typing.WITH_PYG_LIB, f"{sys.executable} has no pyg-lib"
    data, path = in_ram(store), store / "field_0.bin"
    shape = data.x.shape

    def drop_from_cache():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def answer(value):
        if is_mapped:  # anew, since pages that a mapping has touched cannot be dropped
            data.x = torch.from_numpy(np.memmap(path, "<f4", "c", shape=tuple(shape)))
        pickle.dump(value, sys.stdout.buffer)
        sys.stdout.flush()

    run = contender(torch_geometric.loader, data, drop_from_cache if is_mapped else None)
    answer("ready")
    for request in sys.stdin:
        if request == "epoch\n":
            seeds, check = run()
            answer(seeds)
        else:
            answer(check().tolist())


if __name__ == "__main__":
    serve(Path(sys.argv[1]), "--mapped" in sys.argv)
