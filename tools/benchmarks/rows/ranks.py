"""Two single-threaded ranks against one, on a stored stencil graph."""

import multiprocessing
import os
import socket
from contextlib import suppress
from functools import partial

import numpy as np

import tiga as tg
from benchmarks.harness import Row
from benchmarks.rows.analytics import budget

STEPS = 20


class Diffuse(tg.MessagePassing):
    reducer = tg.mean()

    def edge(self, src, dst, edge):
        return src.x


def grid(workload):
    path, rows = workload.path(".gfg"), 1 << workload.scale // 2
    if not path.exists():
        tg.save(tg.Graph.stencil((rows, workload.nodes // rows)), path)
    return path


def _rank(workload, rank, world_size, port):
    """Takes `STEPS` steps each time that it is resumed. The first time also plans the halo."""
    options = {"rank": rank, "world_size": world_size, "port": port, "timeout": 600}
    with (
        tg.DistributedRuntime.from_provider("tcp", **options) as runtime,
        budget(workload, "512MiB"),
    ):
        graph, diffuse = tg.load(grid(workload)).halo(tg.DeviceMesh("cpu", world_size)), Diffuse()
        start = tg.from_numpy((np.arange(*graph.owned_range()) % 7).astype(np.float32))
        while True:
            runtime.barrier()
            x = start
            for _ in range(STEPS):
                x = diffuse(graph, {"x": x}, {}, prefetch=False)  # that would be a second thread
            yield graph.all_reduce((x * x).sum()).item()


def _follow(*arguments):
    with suppress(ConnectionError):  # rank 0 has been timed often enough
        for _ in _rank(*arguments):
            pass


def ranks(workload, world_size):
    os.environ["TIGA_NUM_THREADS"] = "1"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    for rank in range(1, world_size):
        arguments = workload, rank, world_size, port
        context = multiprocessing.get_context("spawn")
        context.Process(target=_follow, args=arguments, daemon=True).start()
    return partial(next, _rank(workload, 0, world_size, port))


ROWS = [
    Row(
        "two-ranks",
        "one rank",
        partial(ranks, world_size=2),
        partial(ranks, world_size=1),
        scale=24,
        edges=5 << 24,
        floor=1.6,
        goal=1.6,
        needs=grid,
        kinds=("stencil",),
    )
]
