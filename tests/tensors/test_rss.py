"""Whole jobs on data eight times their budget, each in a process of its own."""

import os
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

from tests.storage.processes import python_output

BUDGET = 64 << 20
WIDTH, BLOCK = 64, 1 << 13
ROWS = 8 * BUDGET // (4 * WIDTH)

MATMUL_JOB = f"""
    import sys
    import numpy as np
    import tiga as tg

    folder, suffix = sys.argv[1:]
    with tg.execution(memory={{"ram": {BUDGET}}}, spill_dir=folder, eviction="lru") as run:
        x = tg.open_array(f"{{folder}}/x{{suffix}}")
        w = tg.tensor(np.load(f"{{folder}}/w.npy"), requires_grad=True)
        y = (x @ w).tanh()
        y.save(f"{{folder}}/y{{suffix}}")
        tg.autograd.grad(y.sum(), w).save(f"{{folder}}/dw.npy")
        print(run.memory_report()["peak_rss_bytes"])
"""

STENCIL_JOB = f"""
    import sys
    import tiga as tg

    class Sum(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return src.x

    side = int(sys.argv[1])
    with tg.runtime.auto_offload({BUDGET} if side > 2 else 0):
        graph = tg.Graph.stencil((side, side))
        assert graph.schema.realization == "paged_csr"
        degrees = Sum()(graph=graph, src={{"x": tg.ones(side * side)}}, dst={{}})
        assert degrees.astype(tg.int64).sum().item() == 5 * side * side - 4 * side
    print(tg.execution().memory_report()["peak_rss_bytes"], graph.store.bytes_on_disk)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_SPILL_DIR", str(tmp_path))
    monkeypatch.setenv("TIGA_NUM_THREADS", "4")  # each may keep memory in an arena of its own
    yield tmp_path
    shutil.rmtree(tmp_path)


def write_repeated(path, block, times):
    if path.suffix == ".npy":
        shape = (times * len(block), WIDTH)
        rows = np.lib.format.open_memmap(path, "w+", block.dtype, shape)
        rows.reshape(times, *block.shape)[...] = block
        return
    zarr.create_array(path, data=block, chunks=block.shape).resize((times * len(block), WIDTH))
    for chunk in range(1, times):  # compressing each one again would take most of the test's time
        shutil.copytree(path / "c/0", path / f"c/{chunk}", copy_function=os.link)


def matmul_job(folder, suffix, rows):
    """Runs and checks the job on one block of random rows, repeated. Returns its peak RSS."""
    rng, length = np.random.default_rng(0), min(rows, BLOCK)
    block, w = (
        rng.standard_normal((length, WIDTH), "f4"),
        rng.standard_normal((WIDTH, 16), "f4") / 8,
    )
    folder.mkdir()
    np.save(folder / "w.npy", w)
    write_repeated(folder / f"x{suffix}", block, rows // length)
    peak = int(python_output(MATMUL_JOB, folder, suffix))
    y = np.load(folder / "y.npy", "r") if suffix == ".npy" else zarr.open_array(folder / "y.zarr")
    expected = np.tanh(block.astype("f8") @ w)
    np.testing.assert_allclose(y[rows - length :], expected, atol=1e-5)
    gradient = np.load(folder / "dw.npy") / rows
    np.testing.assert_allclose(gradient, block.T @ (1 - expected**2) / length, atol=1e-5)
    return peak


@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
def test_matmul_and_its_gradient(folder, suffix, record_property):
    growth = matmul_job(folder / "large", suffix, ROWS) - matmul_job(folder / "tiny", suffix, 10)
    record_property("rss_over_budget", growth / BUDGET)
    assert growth <= 1.1 * BUDGET


def test_an_offloaded_stencil(folder, record_property):
    (tiny, _), (large, size) = (map(int, python_output(STENCIL_JOB, n).split()) for n in (2, 4400))
    record_property("rss_over_budget", (large - tiny) / BUDGET)
    assert size >= 8 * BUDGET
    assert large - tiny <= 1.1 * BUDGET


def test_the_example(folder, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/out_of_core.py")["main"](1 << 20, folder)
    output = capsys.readouterr().out
    assert float(re.search(r"error in a weight: (\S+)", output)[1]) < 1e-3
    assert int(re.search(r"peak RAM: (\d+)", output)[1]) <= 1 << 20
