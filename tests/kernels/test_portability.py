"""The C is right under gcc, clang and zig, with and without wide vectors, and compiles for Arm."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ZIG = [sys.executable, "-m", "ziglang", "cc"]
JOB = Path(__file__).with_name("portable_job.py")


def run_job(folder, **variables):
    environment = os.environ | variables | {"TIGA_CACHE_DIR": str(folder / "cache")}
    subprocess.run([sys.executable, JOB, folder], env=environment, check=True)
    return sorted(folder.glob("*.c"))


def has_avx2():
    return sys.platform == "linux" and "avx2" in Path("/proc/cpuinfo").read_text()


@pytest.mark.parametrize("name", ["clang", "zig"])
def test_other_compilers(name, need_program, tmp_path):
    assert run_job(tmp_path, CC=shlex.join(ZIG if name == "zig" else [need_program(name)]))


@pytest.mark.skipif(not has_avx2(), reason="this CPU has no AVX2")
def test_vectors_of_half_the_width(need_program, tmp_path):
    assert run_job(tmp_path, CC=need_program("gcc"), TIGA_CFLAGS="-march=x86-64-v3")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
def test_plain_x86_and_cross_compiling(need_program, tmp_path):
    sources = run_job(tmp_path, CC=need_program("gcc"), TIGA_CFLAGS="-march=x86-64")
    assert len(sources) > 8
    for target in (["-target", "aarch64-linux-gnu"], ["-mcpu=x86_64_v4"]):
        for source in sources:
            flags = ["-O0", "-fopenmp-simd", "-c", source, "-o", source.with_suffix(".o")]
            subprocess.run([*ZIG, *target, *flags], check=True, capture_output=True)
