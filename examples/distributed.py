"""Rank a stored graph and fit a parameter on it, with each process paging only its own rows.

Run it with either launcher, on any number of processes:

    mpiexec -n 2 python examples/distributed.py mpi GRAPH.gfg
    torchrun --nproc-per-node 2 examples/distributed.py torch GRAPH.gfg

If there is nothing at GRAPH.gfg, rank 0 writes a grid there.
"""

import sys
from pathlib import Path

import tiga as tg

STEPS, RATE, TRUTH = 10, 0.4, 3.0


class Smooth(tg.MessagePassing):
    reducer = tg.mean(empty=0)

    def edge(self, src, dst, edge, gain):
        return gain * src.x


def main(runtime: tg.DistributedRuntime, path: Path) -> None:
    rank, mesh = runtime.transport.rank, tg.DeviceMesh("cpu", runtime.transport.world_size)
    if rank == 0 and not path.exists():
        tg.save(tg.Graph.stencil((300, 200)), path)
    runtime.barrier()
    graph, smooth = tg.load(path).halo(mesh), Smooth()

    # Every field and every result has this rank's rows.
    x = tg.algorithms.pagerank(graph) * graph.num_dst
    target = smooth(graph, {"x": x}, {}, gain=TRUTH)
    sent = runtime.last_execution_trace["bytes_sent"]

    gain = tg.tensor(0.0, requires_grad=True)
    for _ in range(STEPS):
        # Each rank differentiates its share of the loss, and the shares of the slope are summed.
        share = ((smooth(graph, {"x": x}, {}, gain=gain) - target) ** 2).sum() / graph.num_dst
        slope = graph.all_reduce(tg.autograd.grad(share, gain))
        gain = tg.tensor(gain - RATE * slope, requires_grad=True)

    begin, end = graph.owned_range(rank)
    sys.stdout.write(
        f"rank {rank}: rows {begin} to {end}, {sent} bytes sent a call, gain {gain.item():.3f}\n"
    )


if __name__ == "__main__":
    with (
        tg.DistributedRuntime.from_provider(sys.argv[1], timeout=120) as runtime,
        tg.execution(memory={"ram": "256MiB"}),
    ):
        main(runtime, Path(sys.argv[2]))
