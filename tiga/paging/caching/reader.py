"""Tells `reader.h` where a source's bytes lie, and reads for it those that it cannot."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tiga.dtypes import Array
from tiga.paging.caching.streaming import stream_if_dropped
from tiga.storage.budgets import KiB, power_of_two
from tiga.storage.files.checksums import CheckedBytes
from tiga.storage.files.handles import FileRows, OpenFile, opened
from tiga.storage.files.io import as_bytes
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.pool import address_of
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import RowSource, Window
from tiga.storage.strided import SMALLEST_GAP

LARGEST_BUFFER = 512 * KiB  # a read is hashed and copied while it is in the nearest caches
_BLOCKS_IN_C = frozenset(2 * KiB << doublings for doublings in range(10))
_MOST_DESCRIPTORS = 16  # for one source; a process may have only 1,024
_GAP_IN_C = 4 * KiB  # copying and hashing this much takes as long as a system call

_AskPython = ctypes.CFUNCTYPE(
    None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64)
)


class _Source(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("origin", "size", "first", "block", "table")),
        ("sector", ctypes.c_int64),
        ("known", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("window", "gap", "capacity")),
        ("ask_python", _AskPython),
        ("has_failed", ctypes.c_int64),
    )


@dataclass(frozen=True)
class Place:
    """A source is the bytes from `first` on, of `size` that `read(position, into)` gives."""

    read: Callable[[int, Array], None]
    size: int
    first: int = 0
    file: OpenFile | ScratchFile | None = None
    """Has those bytes as they are, if any file does."""
    checked: CheckedBytes | None = None


def place_of(source: RowSource) -> Place:
    """Where the bytes of a source that is not resident lie."""
    if isinstance(source, Window):
        place = place_of(source.base)
        return replace(place, first=place.first + source.offset * source.dtype.itemsize)
    if isinstance(source, Block):
        if isinstance(inner := source.located(), ScratchFile):
            return Place(inner.read, source.nbytes, file=inner)
        if isinstance(inner, RowSource):
            return place_of(inner)
    if isinstance(source, FileRows) and not source.swapped:
        data, end = source.data, source.origin + source.nbytes
        place = Place(lambda at, into: data.read(at, as_bytes(into)), end, source.origin)
        if isinstance(data, CheckedBytes):
            return replace(place, size=data.size, file=data.file, checked=data)
        if isinstance(data, OpenFile):
            return replace(place, file=data)
    dtype = source.dtype
    return Place(
        lambda at, into: source.read(at // dtype.itemsize, into.view(dtype)), source.nbytes
    )


def window_and_gap(source: RowSource, room: int, knows_sectors: bool = False) -> tuple[int, int]:
    """One read takes rows that begin in one aligned window, with at most the gap between them."""
    place = place_of(source)
    window = power_of_two(min(min(room, LARGEST_BUFFER) // 2, 2 * place.size))
    if checked := place.checked:
        is_cheap = knows_sectors or (checked.table and checked.block_bytes <= _GAP_IN_C)
    else:
        is_cheap = place.file is not None
    return window, _GAP_IN_C if is_cheap else max(SMALLEST_GAP, source.grain)


class Readers:
    """What the C readers of `count` threads share while `work` lasts, and their buffers.

    `known` is the address of a checksum for each `sector`, if there is room for them. Each buffer
    takes at most `room`, and a line.
    """

    def __init__(
        self,
        source: RowSource,
        work: Workspace,
        count: int,
        room: int,
        line_bytes: int,
        sector: int,
        known: int | None,
    ) -> None:
        self._place = place = place_of(source)
        self._row_bytes, self._errors = source.row_bytes, list[BaseException]()
        self._turn = threading.Lock()  # so that the source's scratch is needed only once
        work.reserve(source.read_scratch)
        self.shared = shared = _Source(0, place.size, place.first, 0, -1, sector)
        # Another thread may have restored the source, which then has no blocks to check.
        shared.known = known if place.checked else None
        self._file = self._open(work)
        files = [_reopened(self._file, work) for _ in range(min(count, _MOST_DESCRIPTORS))]
        self.files = [files[number % len(files)] for number in range(count)]
        shared.window, shared.gap = window_and_gap(source, room, known is not None)
        shared.ask_python = _AskPython(self._read)
        work.callback(setattr, shared, "ask_python", _AskPython())  # they refer to each other
        # A line begins in the window, but it may end past it, and so may the unit that is checked.
        unit = shared.block if shared.block <= shared.window else min(sector, shared.window)
        capacity = shared.window + line_bytes + unit
        shared.capacity = capacity + -capacity % 64
        self.buffers = work.array((count, shared.capacity), np.uint8)

    def _open(self, work: Workspace) -> int:
        file, checked, shared = self._place.file, self._place.checked, self.shared
        if checked:
            shared.origin, shared.block = checked.origin, checked.block_bytes
            if checked.table and checked.block_bytes in _BLOCKS_IN_C:
                checked.expected(0, 1)  # which holds the table to the manifest
                shared.table = checked.table.descriptor
        if isinstance(file, ScratchFile):
            return work.enter_context(opened(file.path, os.O_RDONLY))
        return file.descriptor if file else -1

    def never_read_ahead(self) -> None:
        """For readers that announce what they need."""
        for file in set(self.files) - {self._file}:
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)

    def expect(self, rows: Array) -> None:
        """These rows, which ascend, are about to be read."""
        shared = self.shared
        if self._file >= 0:
            offsets = shared.origin + shared.first + rows * self._row_bytes
            stream_if_dropped(self._file, shared.size, offsets)

    def check(self) -> None:
        """Raise the error that a read met, or one if a file that is taken on trust has changed."""
        if self.shared.has_failed:
            self.shared.has_failed = False
            del self._errors[1:]
            # Only Ctrl-C can end `_read` before it has begun.
            raise self._errors.pop() if self._errors else KeyboardInterrupt
        trusted = self._place.checked.table if self._place.checked else self._place.file
        if isinstance(trusted, OpenFile):
            trusted.require_unchanged()

    def _read(self, begin: int, end: int, into: int, done: ctypes.Array[ctypes.c_int64]) -> None:
        try:
            start = into - address_of(self.buffers)
            with self._turn:
                self._place.read(begin, self.buffers.reshape(-1)[start : start + end - begin])
            done[0] = 1
        except BaseException as error:  # it cannot pass through C
            self._errors.append(error)


def _reopened(descriptor: int, work: Workspace) -> int:
    """The same file with a state of its own, where the system allows, and else `descriptor`.

    Threads that share that state fight over it, and spoil each other's read-ahead.
    """
    if descriptor >= 0 and sys.platform == "linux":
        with suppress(OSError):
            return work.enter_context(opened(f"/proc/self/fd/{descriptor}", os.O_RDONLY))
    return descriptor
