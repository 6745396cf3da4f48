"""The cache of compiled code, on file systems with rules of their own."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tiga.kernels import toolchain


def answer(number):
    return toolchain.load_library(f"int answer(void) {{ return {number}; }}")


@pytest.mark.skipif(sys.platform != "linux", reason="it loads from a memfd")
def test_a_cache_on_a_noexec_mount(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    libraries = [answer(number) for number in (1, 2, 1, 2)]
    assert [each.handle.answer() for each in libraries] == [1, 2, 1, 2]
    assert [each.compile_ms > 0 for each in libraries] == [True, True, False, False]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_the_loser_of_a_race_leaves_the_library_that_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_CACHE_DIR", str(tmp_path))
    compile_, inodes = toolchain._compile, []

    def lose(*arguments):
        monkeypatch.setattr(toolchain, "_compile", compile_)
        answer(3)
        inodes.extend(each.stat().st_ino for each in tmp_path.glob("*.so"))
        compile_(*arguments)

    monkeypatch.setattr(toolchain, "_compile", lose)
    assert answer(3).handle.answer() == 3
    assert [each.stat().st_ino for each in tmp_path.iterdir()] == inodes
