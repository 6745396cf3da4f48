import pytest

from tests.paging.support import tune
from tiga.kernels import oracle
from tiga.kernels.triton import render, runner
from tiga.paging.routines import operations as routines
from tiga.paging.topology import pages

_PROGRAMS = {}  # by the size of a block, which is part of their code


@pytest.fixture
def block_edges():
    """Far fewer than the real 128, so that rows of several blocks are quick to interpret."""
    return 8


@pytest.fixture(autouse=True)
def _every_kernel_compiles_without_atomics(block_edges, monkeypatch):
    pytest.importorskip("triton")
    for module in (oracle, render, runner, pages, routines):
        monkeypatch.setattr(module, "BLOCK_EDGES", block_edges)
    tune(block_edges=block_edges)
    programs = _PROGRAMS.setdefault(block_edges, {})
    monkeypatch.setattr(runner, "_programs", programs)
    known = len(programs)
    yield
    for program in list(programs.values())[known:]:
        assert f".target sm_{program.target.arch}" in program["ptx"]
        assert "tt.atomic" not in program["ttir"]
        assert program.compiled().metadata.shared <= 227 << 10


@pytest.fixture(autouse=True)
def _masked_loads_give_garbage(monkeypatch):
    """As they may on a GPU. The interpreter's zeros would hide a lane that was not masked later."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    load = interpreter.InterpreterBuilder.create_masked_load

    def spoiled(builder, pointers, mask, other, *policies):
        loaded = load(builder, pointers, mask, other, *policies)
        if other is None:
            loaded.data[~mask.data] = float("nan") if loaded.data.dtype.kind == "f" else 99
        return loaded

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", spoiled)
