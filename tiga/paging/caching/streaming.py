"""Bringing a stretch of a file back into the system's page cache, in one stream."""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from functools import cache

import numpy as np

from tiga.dtypes import Array
from tiga.storage.budgets import KiB, auto_budget
from tiga.storage.files.handles import opened
from tiga.storage.files.io import traffic

_SMALL_READ = 32 * KiB  # a disk streams about this much in the time of one scattered read
_FEWEST_READS = 64
_PROBES, _DROPPED_PROBES = 8, 6


def stream_if_dropped(descriptor: int, file_size: int, offsets: Array) -> None:
    """Before reads at those ascending offsets, if that is quicker and serves later reads too.

    It takes reads that lie close, bytes that are not cached, and a file that can stay cached.
    """
    stretch = range(offsets[0], offsets[-1] + 1)
    reads = np.count_nonzero(np.diff(offsets // mmap.PAGESIZE))
    is_dense = reads >= _FEWEST_READS and len(stretch) <= reads * _SMALL_READ
    if not (is_dense and hasattr(os, "RWF_NOWAIT") and file_size <= _largest_cached_file()):
        return
    with suppress(OSError):  # only a hint: a real fault is reported by the reads themselves
        probes = stretch[:: -(-len(stretch) // _PROBES)]
        if sum(_would_wait(descriptor, offset) for offset in probes) >= _DROPPED_PROBES:
            with opened(os.devnull, os.O_WRONLY) as nowhere:
                sent = os.sendfile(nowhere, descriptor, stretch.start, len(stretch))
            traffic.get().count(read=sent)


_largest_cached_file = cache(auto_budget)


def _would_wait(descriptor: int, offset: int) -> bool:
    try:
        os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
    except BlockingIOError:
        return True
    return False
