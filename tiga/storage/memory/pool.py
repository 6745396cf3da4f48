"""Raw memory: aligned, reused while there is room, and really returned when there is not."""

from __future__ import annotations

import ctypes
import math
import mmap
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import Array, Shape
from tiga.storage.budgets import GiB, KiB, MiB
from tiga.storage.memory.ledger import lock

_ALIGNMENT = 64
# From this size on memory is mapped directly, since malloc may keep what is freed in our RSS.
SMALLEST_POOLED = 64 * KiB
_SMALLEST_LOAN = MiB  # malloc reuses smaller ones, at less cost
HUGE_PAGE = 2 * MiB
_LARGEST_POOL = 2 * GiB
_as_char = ctypes.c_char.from_buffer


class Pool:
    """Freed buffers, oldest first. Reusing one saves a page fault for every 4 KiB of it.

    A buffer also serves a request that it exceeds by at most the part `excess`.
    """

    def __init__(self, excess: float = 0) -> None:
        self._excess = excess
        self._idle: list[Array] = []
        self.nbytes = self.lent = 0
        self.is_open = True

    def take(self, nbytes: int) -> Array | None:
        most = nbytes + int(nbytes * self._excess)
        for index in reversed(range(len(self._idle))):
            if nbytes <= self._idle[index].nbytes <= most:
                self.nbytes -= self._idle[index].nbytes
                return self._idle.pop(index)
        return None

    def lend(self, shape: Shape, dtype: DTypeLike, give_back: Callable[[Array], None]) -> Array:
        """An array whose memory goes to `give_back` once nothing refers to it."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes < _SMALLEST_LOAN:
            return np.empty(shape, dtype)
        with lock:
            raw = self.take(nbytes)
            raw = fresh_bytes(nbytes + int(nbytes * self._excess / 2)) if raw is None else raw
            self.lent += raw.nbytes
        owner = np.frombuffer(raw.data[:nbytes], dtype)  # every view of the result keeps it alive
        weakref.finalize(owner, self._end_loan, raw, give_back)
        return owner.reshape(shape)

    def _end_loan(self, raw: Array, give_back: Callable[[Array], None]) -> None:
        with lock:
            self.lent -= raw.nbytes
            give_back(raw)

    def give(self, raw: Array) -> None:
        if self.is_open and self.nbytes + raw.nbytes <= _LARGEST_POOL:
            self._idle.append(raw)
            self.nbytes += raw.nbytes

    def shrink_to(self, nbytes: int) -> None:
        while self._idle and self.nbytes > nbytes:
            self.nbytes -= self._idle.pop(0).nbytes

    def close(self) -> None:
        with lock:
            self.is_open = False
            self.shrink_to(0)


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
