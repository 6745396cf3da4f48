"""Whole reads and writes at an offset, counted for the scope that asked for them."""

from __future__ import annotations

import os
import threading
from contextvars import ContextVar

import numpy as np

from tiga.dtypes import Array

StrPath = str | os.PathLike[str]

_LARGEST_TRANSFER = 1 << 30  # Linux stops at 2 GiB, and macOS refuses more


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


def write_all(descriptor: int, offset: int, data: memoryview, name: StrPath) -> None:
    done = 0
    while done < len(data):
        try:
            done += os.pwrite(descriptor, data[done : done + _LARGEST_TRANSFER], offset + done)
        except OSError as error:
            raise named(error, name) from None
    traffic.get().count(written=done)


def named(error: OSError, name: StrPath) -> OSError:
    """An error on a descriptor does not say which file, and so which disk, is at fault."""
    return OSError(error.errno, error.strerror, os.fspath(name))
