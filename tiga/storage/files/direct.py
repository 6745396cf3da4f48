"""Reading past the system's page cache, for bytes that it had and has dropped.

Putting them back would take more CPU than a kernel does, and in a scan that is larger than the
cache it would only push out the bytes that are needed next.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.storage.budgets import KiB
from tiga.storage.files.handles import opened
from tiga.storage.files.io import read_exactly

ALIGNMENT = 4 * KiB
_SHORTEST = 512 * KiB  # shorter reads need the system's reading ahead


def aligned_front(offset: int, out: Array) -> int:
    """The bytes of `out` that are worth a direct read: none, unless it is aligned like `offset`."""
    count = out.nbytes - out.nbytes % ALIGNMENT
    if sys.platform != "linux" or count < _SHORTEST or (offset | out.ctypes.data) % ALIGNMENT:
        return 0
    return count


def read_directly(path: Path, offset: int, into: memoryview) -> int:
    """Returns how many bytes it read: all, or none."""
    try:
        with opened(path, os.O_RDONLY | os.O_DIRECT) as direct:
            read_exactly(direct, offset, into, path)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which is how a file system declines
            raise
        return 0
    return len(into)


def is_cached(descriptor: int, offset: int) -> bool:
    """The mapping is never touched, so it reads nothing. If in doubt, the answer is yes."""
    start, flags = offset - offset % mmap.PAGESIZE, ctypes.c_ubyte(1)
    try:
        page = mmap.mmap(descriptor, 1, prot=mmap.PROT_READ, offset=start)
    except (OSError, ValueError):
        return True
    address = np.frombuffer(page, np.uint8).ctypes.data
    _libc().mincore(ctypes.c_void_p(address), ctypes.c_size_t(1), ctypes.byref(flags))
    return bool(flags.value & 1)


@cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)  # its calls keep the GIL
