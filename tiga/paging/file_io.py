"""Reading and checking a store, and writing scratch, without the GIL."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tiga.dtypes import Array
from tiga.kernels.toolchain import routine
from tiga.storage.files.io import in_c

_SOURCE = Path(__file__).with_suffix(".c")


@contextmanager
def io_in_c(has_compiler: bool = True) -> Iterator[None]:
    """For this thread, and for the readers and helpers that it starts."""
    token = in_c.set(_call if has_compiler else None)
    try:
        yield
    finally:
        in_c.reset(token)


def _call(name: str, *arguments: int | Array) -> int:
    return routine(_SOURCE, name)(*arguments)
