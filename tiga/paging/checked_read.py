"""Reading a store and checking its blocks without the GIL."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tiga.dtypes import Array
from tiga.kernels.toolchain import routine
from tiga.storage.files.checksums import long_reader

_SOURCE = Path(__file__).with_suffix(".c")


@contextmanager
def reading_in_c(has_compiler: bool = True) -> Iterator[None]:
    """For this thread, and for the readers and helpers that it starts."""
    token = long_reader.set(_read if has_compiler else None)
    try:
        yield
    finally:
        long_reader.reset(token)


def _read(*arguments: int | Array) -> int:
    return routine(_SOURCE, "read_checked")(*arguments)
