"""Starting ranks: as threads, which is quick, or as processes under each launcher."""

import itertools
import os
import socket
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

import tiga as tg

ROOT = Path(__file__).parents[2]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo", "TIGA_NUM_THREADS": "1"}
NODES = 12
# Below those that the system hands out, which another test could be given in the meantime.
_PORTS = itertools.count(10_000 + os.getpid() % 100 * 200)


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def outcomes(world_size, function):
    """What `function(rank, options for tcp)` returns or raises, on a thread for each rank."""
    port = free_port()
    with ThreadPoolExecutor(world_size) as threads:
        futures = [
            threads.submit(function, rank, {"rank": rank, "world_size": world_size, "port": port})
            for rank in range(world_size)
        ]
    return [future.exception() or future.result() for future in futures]


def in_runtimes(world_size, function, **options):
    """What `function(runtime, mesh)` returns or raises on each rank."""

    def run(rank, tcp):
        with tg.DistributedRuntime.from_provider("tcp", **tcp, **options) as runtime:
            return function(runtime, tg.DeviceMesh("cpu", world_size))

    return outcomes(world_size, run)


def on_ranks(world_size, function, **options):
    """The results of `function(runtime, mesh)`, which must not raise."""
    results = in_runtimes(world_size, function, **options)
    if errors := [each for each in results if isinstance(each, BaseException)]:
        raise BaseExceptionGroup("some ranks failed", errors)
    return results


@cache
def _with_only_loopback():
    """A prefix for a launcher's command, since both listen on every interface that there is."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        warnings.warn("no network namespace, so launchers listen on all interfaces", stacklevel=1)
        return []
    return prefix


def launch(launcher, world_size, *program):
    """The exit code and the output of `python PROGRAM`: of each rank, or of their launcher."""
    port, python = str(free_port()), sys.executable
    if launcher == "tcp":
        commands = [
            ([python, *program], {"RANK": str(rank), "WORLD_SIZE": str(world_size), "PORT": port})
            for rank in range(world_size)
        ]
    elif launcher == "mpi":
        mpiexec = ["mpiexec", "-iface", "lo", "-hosts", "127.0.0.1", "-n", str(world_size)]
        commands = [([*_with_only_loopback(), *mpiexec, python, *program], {})]
    else:
        torchrun = [python, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
        meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        commands = [([*_with_only_loopback(), *torchrun, *meeting, *program], {})]

    def run(command, variables):
        environment = os.environ | ON_LOOPBACK | variables
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=ROOT, env=environment, **options) as process:
            try:
                output, _ = process.communicate(timeout=240)
            finally:
                process.terminate()  # which a launcher passes on to its ranks
        return process.returncode, output

    with ThreadPoolExecutor(len(commands)) as threads:
        return list(threads.map(run, *zip(*commands, strict=True)))


def options_from_launch(provider):
    names = (
        {"rank": "RANK", "world_size": "WORLD_SIZE", "port": "PORT"} if provider == "tcp" else {}
    )
    return {option: int(os.environ[name]) for option, name in names.items()}


def owned(placed, values, role="dst"):
    return values[slice(*placed.owned_range(role=role))]


def edge_lists():
    """(sources, destinations, how many there are of each, the balance) by name."""
    random = np.random.default_rng(0)
    src, dst = random.integers(NODES, size=(2, 50))
    lower, square = np.minimum(src, dst), (NODES, NODES)
    return {
        "random": (src, dst, square, "entities"),
        "by edges": (src, lower, square, "edges"),
        "no ghosts": (lower, dst, square, "auto"),  # on rank 0, while the last rank sends nothing
        "no rows": (src, np.where(dst < 10, NODES - 1, dst), square, "edges"),  # on the last rank
        "one node": (src[:2] * 0, dst[:2] * 0, (1, 1), "auto"),
        "no edges": (src[:0], dst[:0], square, "edges"),
        "rectangular": (src, dst % 5, (NODES, 5), "auto"),
    }


def graph_and_placed(name, mesh):
    src, dst, (num_src, num_dst), balance = edge_lists()[name]
    graph = tg.Graph.from_coo(src, dst, num_src=num_src, num_dst=num_dst)
    return graph, graph.halo(mesh, partition=tg.ByDestination(balance=balance))


class Weighted(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return src.x * edge.w


class Sum(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return src.x
