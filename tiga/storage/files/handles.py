"""Users' files, held by descriptor: renaming or replacing the path does not change them.

Writing into one does, so every read ends with a look at its size and its time of modification.
"""

from __future__ import annotations

import os
import stat
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.storage.files.io import StrPath, as_bytes, read_exactly, write_all
from tiga.storage.rows import RowSource

# Without O_NONBLOCK, opening a named pipe would wait for ever.
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK
_SECOND = 1_000_000_000
_LONGEST_TICK = _SECOND // 100  # of the clock that stamps files

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and its arguments, as `__reduce__` returns them."""


@contextmanager
def opened(path: StrPath, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class Bytes(Protocol):
    """Bytes that can be read at any offset. The attributes are those of a `RowSource`."""

    read_scratch: int
    grain: int

    def read(self, offset: int, into: memoryview) -> None: ...


class OpenFile:
    """A regular file, open for reading until this object is dropped."""

    read_scratch = 0
    grain = 4096

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path = path
        self.descriptor = os.open(path, READ_FLAGS) if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file")
        self.size, self.modified = status.st_size, status.st_mtime_ns

    def stamp(self) -> tuple[int, int, int]:
        """A value that changes when the file is written to, or is another file."""
        status = os.fstat(self.descriptor)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read(self, offset: int, into: memoryview) -> None:
        try:
            self.read_unguarded(offset, into)
        finally:  # afterwards, since a write stamps the file before it changes a byte
            self.require_unchanged()

    def require_unchanged(self) -> None:
        if self.stamp()[1:] != (self.size, self.modified):
            raise changed(self.path)

    def read_unguarded(self, offset: int, into: memoryview) -> None:
        """For a caller that holds the bytes to a checksum."""
        read_exactly(self.descriptor, offset, into, self.path)

    def take(self, offset: int, count: int) -> bytes:
        data = bytearray(count)
        self.read(offset, memoryview(data))
        return bytes(data)

    def require_size(self, expected: int) -> None:
        if self.size != expected:
            fault = "truncated" if self.size < expected else "too long"
            raise damaged(self.path, f"it is {fault}, with {self.size} bytes and not {expected}")


def outwait(modified: int) -> None:
    """Wait until a write could no longer give a file the time of modification that it has."""
    tick = _LONGEST_TICK + (0 if modified % _SECOND else 2 * _SECOND)  # Lustre and FAT have seconds
    if abs(age := time.time_ns() - modified) < tick:
        time.sleep((tick - age) / _SECOND)


class NewFile:
    """A file being written, front to back unless an offset is given."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self.size = 0

    def write(self, data: bytes | memoryview, offset: int | None = None) -> None:
        offset = self.size if offset is None else offset
        write_all(self._descriptor, offset, memoryview(data), self._path)
        self.size = max(self.size, offset + len(data))

    def __enter__(self) -> NewFile:
        return self

    def __exit__(self, *exception: object) -> None:
        descriptor, self._descriptor = self._descriptor, -1  # a late write must not hit its reuse
        os.close(descriptor)


class FileRows(RowSource):
    """A raw C-order array that starts at byte `origin`. It pickles as `recipe`, not as data."""

    def __init__(
        self, data: Bytes, shape: Shape, dtype: NumpyDType, recipe: Recipe, origin: int = 0
    ) -> None:
        self.shape, self.dtype = shape, dtype.newbyteorder("=")
        self.read_scratch, self.grain = data.read_scratch, data.grain
        self.data, self.origin, self._recipe = data, origin, recipe
        self.swapped = not dtype.isnative

    def read(self, start: int, out: Array) -> None:
        if not 0 <= start <= self.size - out.size:
            raise IndexError(f"elements {start} to {start + out.size} are outside {self.shape}")
        if out.size:
            self.data.read(self.origin + start * self.dtype.itemsize, as_bytes(out))
            if self.swapped:
                out.byteswap(inplace=True)

    def __reduce__(self) -> Recipe:
        return self._recipe


def reopen(reader: Callable[[OpenFile], FileRows], path: Path, stamp: object) -> FileRows:
    file = OpenFile(path)
    if file.stamp() != stamp:
        raise changed(path)
    return reader(file)


def damaged(path: StrPath, fault: str) -> ValueError:
    return ValueError(f"{path} is damaged: {fault}. Restore it from a copy, or write it again")


def changed(path: StrPath) -> ValueError:
    return ValueError(f"{path} has changed since it was opened; open it again")
