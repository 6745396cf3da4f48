import sys

import pytest

pytest.importorskip("triton")

from tiga.kernels.triton import runner

_PROGRAMS = {}  # by the size of a block, which is part of their code


@pytest.fixture
def block_edges():
    """Far fewer than the real 128, so that rows of several blocks are quick to interpret."""
    return 8


@pytest.fixture(autouse=True)
def _every_kernel_compiles_without_atomics(block_edges, monkeypatch):
    import tiga.paging.executor  # noqa: F401

    for name, module in list(sys.modules.items()):
        if name.startswith(("tiga.", "tests.")) and "BLOCK_EDGES" in vars(module):
            monkeypatch.setattr(module, "BLOCK_EDGES", block_edges)
    programs = _PROGRAMS.setdefault(block_edges, {})
    monkeypatch.setattr(runner, "_programs", programs)
    known = len(programs)
    yield
    for program in list(programs.values())[known:]:
        assert f".target sm_{program.target.arch}" in program["ptx"]
        assert "tt.atomic" not in program["ttir"]
        assert program.compiled().metadata.shared <= 227 << 10
