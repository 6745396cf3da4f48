"""Whole reads and writes at an offset, counted for the scope that asked for them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from tiga.dtypes import Array

StrPath = str | os.PathLike[str]

_LARGEST_TRANSFER = 1 << 30  # Linux stops at 2 GiB, and macOS refuses more
_STEPS_WORTH_C = 2


class Traffic:
    """Bytes moved to and from files."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self.bytes_written = 0

    def count(self, *, read: int = 0, written: int = 0) -> None:
        with _counting:
            self.bytes_read += read
            self.bytes_written += written


_counting = threading.Lock()
os.register_at_fork(
    before=_counting.acquire, after_in_parent=_counting.release, after_in_child=_counting.release
)

traffic: ContextVar[Traffic] = ContextVar("traffic", default=Traffic())  # noqa: B039
in_c: ContextVar[Callable[..., int] | None] = ContextVar("in_c", default=None)
"""Calls `paging/file_io.c` by name, in a pass that has a C compiler. Files alone need none."""


def as_bytes(array: Array) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1, copy=False).view(np.uint8).data


def read_exactly(descriptor: int, offset: int, into: memoryview, name: StrPath) -> None:
    done = 0
    while done < len(into):
        try:
            count = os.preadv(descriptor, [into[done : done + _LARGEST_TRANSFER]], offset + done)
        except OSError as error:
            raise named(error, name) from None
        if count == 0:
            raise ValueError(
                f"{name} is truncated: it has no byte {offset + done}. Restore it from a copy"
            )
        done += count
    traffic.get().count(read=done)


def write_all(
    descriptor: int, offset: int, data: memoryview, name: StrPath, step: int = _LARGEST_TRANSFER
) -> None:
    """No single write passes a multiple of `step` in the file."""
    done = 0
    if len(data) > _STEPS_WORTH_C * step and (call := in_c.get()):
        values = np.frombuffer(data, np.uint8)
        done = call("write_in_steps", descriptor, offset, values, len(data), step)
    while done < len(data):
        end = done + step - (offset + done) % step
        try:
            done += os.pwrite(descriptor, data[done:end], offset + done)
        except OSError as error:
            raise named(error, name) from None
    traffic.get().count(written=done)


def named(error: OSError, name: StrPath) -> OSError:
    """An error on a descriptor does not say which file, and so which disk, is at fault."""
    return OSError(error.errno, error.strerror, os.fspath(name))
