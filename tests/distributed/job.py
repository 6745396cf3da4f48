"""What each process of a launch runs: `python -m tests.distributed.job PROVIDER ENDING FOLDER`.

It checks its rows against the same calls without ranks. Then the last rank raises or dies.
"""

import atexit
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import tiga as tg
from examples import distributed as example
from tests.distributed import conformance
from tests.distributed.support import (
    Weighted,
    edge_lists,
    graph_and_placed,
    options_from_launch,
    owned,
)
from tiga.distributed.transports import open_transport


class Heat(tg.MessagePassing):
    """Symmetric and positive definite on a grid."""

    def edge(self, src, dst, edge):
        return dst.x - src.x

    def node(self, dst, aggregate):
        return dst.x + aggregate


def assert_owned(placed, ours, whole, role="dst"):
    np.testing.assert_allclose(ours, owned(placed, np.asarray(whole), role), 1e-9, 1e-12)


def values_and_gradients(graph, x, w, in_torch):
    if in_torch:
        import torch

        x, w = (torch.tensor(each, requires_grad=True) for each in (x, w))
        result = Weighted()(graph, {"x": x}, {}, {"w": w})
        return result.detach(), *torch.autograd.grad((result * result).sum(), (x, w))
    x, w = (tg.from_numpy(each, requires_grad=True) for each in (x, w))
    result = Weighted()(graph, {"x": x}, {}, {"w": w})
    return result, *tg.autograd.grad((result * result).sum(), (x, w))


def check_calls(mesh, in_torch):
    for name in edge_lists():
        graph, placed = graph_and_placed(name, mesh)
        x, w = np.arange(graph.num_src) - 2.5, np.cos(np.arange(graph.num_edges))
        ours = values_and_gradients(
            placed, owned(placed, x, "src"), owned(placed, w, "edge"), in_torch
        )
        whole = values_and_gradients(graph, x, w, in_torch)
        for each in zip(ours, whole, ("dst", "src", "edge"), strict=True):
            assert_owned(placed, *each)


def check_pagerank_and_cg(mesh):
    graph, placed = graph_and_placed("no rows", mesh)
    ours, whole = (
        tg.algorithms.pagerank(each, damping=0.2, dtype=tg.float64) for each in (placed, graph)
    )
    assert_owned(placed, ours, whole)
    grid, rhs = tg.Graph.stencil((4, 2)), np.sin(np.arange(8))
    placed = grid.halo(mesh)
    ours, whole = (
        tg.solvers.linear_solve(Heat(), tg.from_numpy(b), graph=each, field="x", rtol=1e-12)
        for each, b in ((placed, owned(placed, rhs)), (grid, rhs))
    )
    assert_owned(placed, ours, whole)


def check_transport(runtime, provider, options):
    transport = open_transport(provider, **options)
    for check in conformance.CHECKS:
        check(transport)
        runtime.barrier()
    if provider == "mpi":  # its timeout was meant, and must not cut the others' endings short
        atexit.unregister(transport._abort_if_crashing)


@contextmanager
def noting_the_error(path):
    """In a file, since a launcher may end this process as soon as another has failed."""
    try:
        yield
    except Exception as error:
        path.write_text(repr(error))
        raise


def main(provider, ending, folder):
    options = options_from_launch(provider) | {"timeout": 200}
    with tg.DistributedRuntime.from_provider(provider, **options) as runtime:
        rank, size = runtime.transport.rank, runtime.transport.world_size
        mesh = tg.DeviceMesh("cpu", size)
        if size == 3:
            check_transport(runtime, provider, options)
        check_calls(mesh, in_torch=provider == "torch")
        os.environ["TIGA_TENSOR_BACKEND"] = "python"  # the rest has many kernels to compile
        check_pagerank_and_cg(mesh)
        example.main(runtime, folder / "grid.gfg")
        sys.stdout.flush()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it must end without torchrun's help
        with noting_the_error(folder / f"{rank}.error"):
            runtime.barrier()
            if rank == size - 1 and ending == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if rank == size - 1:
                raise KeyError("it broke")
            tg.algorithms.pagerank(tg.Graph.regular(9, 2).halo(mesh))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
