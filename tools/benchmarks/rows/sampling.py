"""An epoch of sampled mini-batches, against PyG's loader with pyg-lib.

pyg-lib needs another Torch than ours, so the peer runs in the Python that `--pyg-lib` names.
"""

import contextlib
import os
import pickle
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import tiga as tg
from benchmarks.graphs import drop_from_cache
from benchmarks.harness import Row
from benchmarks.rows import sampling_peer
from benchmarks.rows.analytics import budget

WIDTH = 128


def dataset(workload):
    path = workload.path(f"-sampling-{WIDTH}.gfg")
    if not path.exists():
        with budget(workload, "512MiB"):
            x = tg.rand((workload.nodes, WIDTH), seed=0)
            fields = {"x": x, "y": x[:, :16].argmax(1)}
            tg.save(tg.load(workload.store()), path, fields={"node": fields})
    return path


def in_memory(workload):
    import tiga.pyg

    return sampling_peer.contender(tiga.pyg, sampling_peer.in_ram(dataset(workload)))


def on_disk(workload, cold=False):
    import tiga.pyg

    stack, path = contextlib.ExitStack(), dataset(workload)
    stack.enter_context(budget(workload, workload.nodes * WIDTH))  # a quarter of the features
    chill = (lambda: drop_from_cache(path)) if cold else None
    run = sampling_peer.contender(tiga.pyg, tiga.pyg.load(path), chill)
    run.scope = stack  # it lasts as long as the contender
    return run


def peer(workload, cold=False):
    command = [os.environ["TIGA_PYG_LIB"], "-I", Path(sampling_peer.__file__), dataset(workload)]
    process = subprocess.Popen(
        [*command, *["--mapped"] * cold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )

    def ask(request):
        process.stdin.write(request + b"\n")
        process.stdin.flush()
        return pickle.load(process.stdout)

    def run():
        return ask(b"epoch"), lambda: ask(b"check")

    pickle.load(process.stdout)
    run.pid = process.pid
    return run


_row = partial(Row, scale=21, edges=1 << 25, needs=dataset, kinds=("rmat",), option="pyg-lib")
ROWS = [
    _row("loader", "PyG with pyg-lib", in_memory, peer, floor=1, goal=2),
    _row("loader-paged", "PyG with pyg-lib, in RAM", on_disk, peer, floor=0.5, goal=0.9),
    _row(
        "loader-cold",
        "PyG with pyg-lib, mapped features",
        *(partial(side, cold=True) for side in (on_disk, peer)),
        floor=1.5,
        goal=4,
    ),
]


def load_batches(workload, size):
    """A job for the RSS rule. Its batches are small, since those that it holds are counted too."""
    import tiga.pyg

    process, delivered = psutil.Process(), 0
    with budget(workload, size):
        data = tiga.pyg.load(dataset(workload))
        seeds = np.arange(0, workload.nodes, 32)
        loader = tiga.pyg.NeighborLoader(data, [10, 5], seeds, batch_size=128, shuffle=True)
        before = process.io_counters().read_chars
        for batch in loader:
            delivered += batch.x.nbytes
    assert workload.edges <= 10 or process.io_counters().read_chars - before <= 12 * delivered
