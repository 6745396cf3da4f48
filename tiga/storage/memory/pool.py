"""Raw memory: aligned, reused while there is room, and really returned when there is not."""

from __future__ import annotations

import ctypes
import mmap
import sys
from contextlib import suppress

import numpy as np

from tiga.dtypes import Array
from tiga.storage.budgets import GiB, KiB, MiB

_ALIGNMENT = 64
# From this size on memory is mapped directly, since malloc may keep what is freed in our RSS.
_MAPPED = 64 * KiB
_HUGE_PAGE = 2 * MiB
_LARGEST_POOL = 2 * GiB
_WORTH_COLLAPSING = 16 * MiB
_MADV_COLLAPSE = 25


class Pool:
    """Freed buffers, oldest first. Reusing one saves a page fault for every 4 KiB of it."""

    def __init__(self) -> None:
        self._idle: list[Array] = []
        self.nbytes = 0
        self.is_open = True

    def take(self, nbytes: int) -> Array | None:
        if nbytes >= _MAPPED:
            for index in reversed(range(len(self._idle))):
                if self._idle[index].nbytes == nbytes:
                    self.nbytes -= nbytes
                    return self._idle.pop(index)
        return None

    def give(self, raw: Array) -> None:
        if self.is_open and raw.nbytes >= _MAPPED and self.nbytes + raw.nbytes <= _LARGEST_POOL:
            self._idle.append(raw)
            self.nbytes += raw.nbytes

    def shrink_to(self, nbytes: int) -> None:
        while self._idle and self.nbytes > nbytes:
            self.nbytes -= self._idle.pop(0).nbytes


def address_of(array: Array) -> int:
    try:  # at a third of the cost, if it is writable and not empty
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def fresh_bytes(nbytes: int) -> Array:
    if nbytes < _MAPPED:
        padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
        skip = -address_of(padded) % _ALIGNMENT
        return padded[skip : skip + nbytes]
    try:
        mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"the system refused {nbytes} bytes; set a RAM budget") from error
    if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # only a hint, which kernels without huge pages refuse
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def use_huge_pages(array: Array) -> None:
    """Ask Linux to move a large array onto huge pages, which changes none of its contents.

    Reading it at random then needs far fewer address translations. It is only a hint.
    """
    if array.nbytes >= _WORTH_COLLAPSING and sys.platform == "linux":
        start = -(-array.ctypes.data // _HUGE_PAGE) * _HUGE_PAGE
        length = (array.ctypes.data + array.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_COLLAPSE)
