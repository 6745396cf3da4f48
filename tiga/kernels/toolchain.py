"""Compile C on first use, and keep the result on disk for later processes."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tiga.storage.memory.pool import address_of
from tiga.storage.memory.scratch import cache_home

# Contraction is off so that an expression has the same bits in every kernel that recomputes it.
_FLAGS = (
    *("-std=gnu11", "-O3", "-fPIC", "-shared", "-fwrapv", "-fopenmp-simd"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"),
)
_OWN_HEADER = re.compile(r'^#include "tiga/(.+)"$', re.MULTILINE)
_PACKAGE = Path(__file__).parents[1]
_copies = itertools.count(1)


class CompilerError(RuntimeError):
    """There is no C compiler, or it failed."""


@dataclass(frozen=True)
class Library:
    handle: ctypes.CDLL
    compile_ms: float  # zero if the cache had it


def load_library(source: str, *flags: str) -> Library:
    command = [*_command(), *flags]
    identity = "\0".join([source, *command, _file_identity(command[0]), _cpu_identity()])
    path = _cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.so"
    if _is_whole(path):
        return Library(_load(path), 0.0)
    started = time.perf_counter()
    # With a read-only home, each process compiles for itself: a loaded library needs no file.
    keep = _make_writable(path.parent)
    with tempfile.TemporaryDirectory(prefix="tiga-", dir=path.parent if keep else None) as folder:
        _compile(source, command, built := Path(folder, path.name))
        handle = _load(_publish(built, path) if keep else built)
    return Library(handle, (time.perf_counter() - started) * 1e3)


def _publish(built: Path, path: Path) -> Path:
    """A sound library is never replaced: on NFS, another host that runs it would get SIGBUS."""
    try:
        os.link(built, path)
    except OSError:
        if not _is_whole(path):
            built.replace(path)
    return path


def _load(path: Path) -> ctypes.CDLL:
    """From a copy in memory if the file is on a `noexec` mount, where none can be loaded."""
    if sys.platform != "linux" or not os.statvfs(path).f_flag & os.ST_NOEXEC:
        return ctypes.CDLL(str(path))
    with os.fdopen(os.memfd_create(path.name), "wb") as copy:
        copy.write(path.read_bytes())
        copy.flush()
        # The loader knows a library by its path, and descriptors are reused: spell each anew.
        spelling = "".join("./" if bit == "1" else "/" for bit in f"{next(_copies):b}")
        try:
            return ctypes.CDLL(f"/proc/self/fd/{spelling}{copy.fileno()}")
        except OSError as error:
            raise CompilerError(
                f"{path.parent} is mounted noexec, and code cannot be loaded from memory either; "
                "set TIGA_CACHE_DIR to a folder where programs may run"
            ) from error


@cache
def routine(source_file: Path, name: str) -> Callable[..., int]:
    """A function of a C file that ships with Tiga, which runs without the GIL.

    It returns an int64_t. An array argument is passed as a pointer, None as a null pointer,
    and an integer as an int64_t.
    """
    function = _shipped(source_file).handle[name]
    function.restype = ctypes.c_int64
    return lambda *arguments: int(function(*map(as_argument, arguments)))


@cache
def _shipped(source_file: Path) -> Library:
    return load_library(with_headers(source_file))


def with_headers(file: Path) -> str:
    """The text, with each `#include "tiga/..."` expanded, so that the cache sees it change."""
    return _OWN_HEADER.sub(lambda line: with_headers(_PACKAGE / line[1]), file.read_text())


def as_argument(value: Any) -> ctypes.c_void_p | ctypes.c_int64:
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        return ctypes.c_void_p(address_of(value))
    return ctypes.c_void_p() if value is None else ctypes.c_int64(value)


def _command() -> list[str]:
    # Wide loads keep more of a gathered row in flight, even where the CPU splits them in two.
    native = (
        "-march=native -mprefer-vector-width=512"
        if platform.machine() == "x86_64"
        else "-mcpu=native"
    )
    return [*_compiler(), *_FLAGS, *shlex.split(os.environ.get("TIGA_CFLAGS", native))]


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CC", "")):
        if found := shutil.which(chosen[0]):
            return [found, *chosen[1:]]
        raise CompilerError(f"CC names {chosen[0]!r}, which was not found; set CC to a C compiler")
    for name in ("cc", "gcc", "clang"):
        if found := shutil.which(name):
            return [found]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    raise CompilerError(
        "Tiga needs a C compiler and found none; install gcc or clang, "
        "or run `pip install ziglang` (the `cc` extra)"
    )


def _file_identity(program: str) -> str:
    status = Path(program).stat()
    return f"{status.st_size} {status.st_mtime_ns}"


@cache
def _cpu_identity() -> str:
    """A home folder may be shared by machines with different instruction sets."""
    cpuinfo = Path("/proc/cpuinfo")
    first = cpuinfo.read_text().split("\n\n")[0].splitlines() if cpuinfo.exists() else []
    features = [line for line in first if line.startswith(("model", "flags", "Features"))]
    return " ".join([platform.machine(), *features])


def _cache_folder() -> Path:
    return Path(os.environ.get("TIGA_CACHE_DIR") or cache_home() / "kernels").absolute()


def _make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError:
        return False
    return os.access(folder, os.W_OK | os.X_OK)


def _compile(source: str, command: list[str], built: Path) -> None:
    text = built.with_name("kernel.c")
    text.write_text(source)
    result = subprocess.run(
        [*command, text, "-o", built, "-lm"], capture_output=True, text=True, check=False
    )
    if result.returncode or not built.exists():
        raise CompilerError(
            f"the C compiler {command[0]} failed; set CC to one that works. "
            f"It said: {result.stderr.strip()[-2000:] or 'nothing'}"
        )
    # The loader ignores a trailer. Loading a file that a crash cut short would be a SIGBUS.
    code = built.read_bytes()
    built.write_bytes(code + hashlib.sha256(code).digest())


def _is_whole(path: Path) -> bool:
    try:
        data = path.read_bytes()
    except OSError:  # not compiled yet, or in the home of another user
        return False
    return hashlib.sha256(data[:-32]).digest() == data[-32:]
