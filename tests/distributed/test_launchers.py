"""Real processes on loopback, under each launcher. `job.py` has what they check."""

import re

import pytest

import tiga as tg
from tests.distributed.support import launch


@pytest.mark.parametrize("provider", ["tcp", "mpi", "torch"])
@pytest.mark.parametrize(("world_size", "ending"), [(2, "dies"), (3, "raises")])
def test_a_job(provider, world_size, ending, tmp_path, need_program):
    if provider == "mpi":
        need_program("mpiexec")
    if (provider, world_size) != ("tcp", 2):  # the example makes a larger grid of the same width
        tg.save(tg.Graph.stencil((6, 200)), tmp_path / "grid.gfg")
    runs = launch(provider, world_size, "-m", "tests.distributed.job", provider, ending, tmp_path)
    output = "".join(text for _, text in runs)

    # The example prints these lines once all checks have passed. Its grid is 200 floats wide.
    lines = re.findall(r"rank (\d): .*, (\d+) bytes sent a call, gain 3.000", output)
    assert sorted(tuple(map(int, line)) for line in lines) == [
        (rank, 1600 if 0 < rank < world_size - 1 else 800) for rank in range(world_size)
    ], output

    assert all(code for code, _ in runs), output
    errors = [path.read_text() for path in sorted(tmp_path.glob("*.error"))]
    if ending == "raises":
        told = repr(RuntimeError("rank 2 failed with KeyError: 'it broke'"))
        assert errors == [told, told, "KeyError('it broke')"], output
    elif provider != "mpi":  # whose launcher kills the others
        assert len(errors) == 1 and "rank 0 lost its connection to rank 1" in errors[0], output


STALLED = """
import time
import tiga as tg

with tg.DistributedRuntime.from_provider("mpi", timeout=200) as runtime:
    runtime.transport.timeout = 0.2
    time.sleep(1000 * runtime.transport.rank)
    runtime.barrier()
"""


def test_an_mpi_job_ends_although_a_rank_never_does(need_program):
    need_program("mpiexec")
    ((code, output),) = launch("mpi", 2, "-c", STALLED)
    assert code, output


BESIDE_THE_PROGRAM = """
import tiga as tg

with tg.DistributedRuntime.from_provider("mpi", timeout=200) as runtime:
    from mpi4py import MPI

    world, other = MPI.COMM_WORLD, 1 - runtime.transport.rank
    anything = world.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
    runtime.barrier()
    sent = [world.isend(text, other, tag=0) for text in ("first", "second")]
    runtime.barrier()
    assert (anything.wait(), world.recv()) == ("first", "second")
assert runtime.transport._communicator == MPI.COMM_NULL  # MPICH has room for only 2,048
"""


def test_mpi_messages_never_meet_the_programs_own(need_program):
    need_program("mpiexec")
    ((code, output),) = launch("mpi", 2, "-c", BESIDE_THE_PROGRAM)
    assert code == 0, output
