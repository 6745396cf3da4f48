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

with tg.DistributedRuntime.from_provider("mpi", timeout=0.2) as runtime:
    time.sleep(1000 * runtime.transport.rank)
    runtime.barrier()
"""


def test_an_mpi_job_ends_although_a_rank_never_does(need_program):
    need_program("mpiexec")
    ((code, output),) = launch("mpi", 2, "-c", STALLED)
    assert code, output
