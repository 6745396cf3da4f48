"""Raw memory: aligned, reused while there is room, and really returned when there is not."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.storage.budgets import GiB, KiB, MiB

_ALIGNMENT = 64
# From this size on memory is mapped directly, since malloc may keep what is freed in our RSS.
SMALLEST_POOLED = 64 * KiB
HUGE_PAGE = 2 * MiB
_LARGEST_POOL = 2 * GiB
_as_char = ctypes.c_char.from_buffer


class Pool:
    """Freed buffers, oldest first. Reusing one saves a page fault for every 4 KiB of it."""

    def __init__(self) -> None:
        self._idle: list[Array] = []
        self.nbytes = 0
        self.is_open = True

    def take(self, nbytes: int) -> Array | None:
        for index in reversed(range(len(self._idle))):
            if self._idle[index].nbytes == nbytes:
                self.nbytes -= nbytes
                return self._idle.pop(index)
        return None

    def give(self, raw: Array) -> None:
        if self.is_open and self.nbytes + raw.nbytes <= _LARGEST_POOL:
            self._idle.append(raw)
            self.nbytes += raw.nbytes

    def shrink_to(self, nbytes: int) -> None:
        while self._idle and self.nbytes > nbytes:
            self.nbytes -= self._idle.pop(0).nbytes


def address_of(array: Array) -> int:
    return addresses_of([array])[0]


def addresses_of(arrays: Iterable[Any]) -> list[int]:
    """0 for None."""
    addresses = []
    for array in arrays:
        try:  # at a third of the cost, if it is writable and not empty
            addresses.append(0 if array is None else ctypes.addressof(_as_char(array)))
        except (TypeError, ValueError):
            addresses.append(array.ctypes.data)
    return addresses


def fresh_bytes(nbytes: int) -> Array:
    if nbytes < SMALLEST_POOLED:
        padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
        skip = -ctypes.addressof(_as_char(padded.data)) % _ALIGNMENT
        return padded[skip : skip + nbytes]
    # A huge page starts at a multiple of its size. The margin is never touched, so it is free.
    huge = nbytes - nbytes % HUGE_PAGE if hasattr(mmap, "MADV_HUGEPAGE") else 0
    try:
        mapping = mmap.mmap(
            -1, nbytes + min(huge, HUGE_PAGE), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        )
    except OSError as error:
        raise MemoryError(f"the system refused {nbytes} bytes; set a RAM budget") from error
    skip = -ctypes.addressof(_as_char(mapping)) % HUGE_PAGE if huge else 0
    if huge:
        with suppress(OSError):  # only a hint, which kernels without huge pages refuse
            mapping.madvise(mmap.MADV_HUGEPAGE, skip, huge)
    return np.frombuffer(mapping, np.uint8, nbytes, skip)
