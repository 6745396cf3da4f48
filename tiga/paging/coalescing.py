"""Reading chosen rows of a file with few reads, and estimating what that costs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tiga.dtypes import Array
from tiga.paging.caching.lines import CacheMemory
from tiga.paging.caching.reader import place_of, window_and_gap
from tiga.paging.caching.row_cache import RowCache, task_rows
from tiga.storage import shares
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource
from tiga.storage.strided import SMALLEST_GAP

UNIQUE_BYTES = 56
"""Temporary memory for each index while the distinct ones are found and read."""

_SAMPLES = 4
_LARGEST_SAMPLE = 1 << 16


class Coalescer:
    """Reads ascending, distinct rows for a pass, whose plan has reserved all that this takes:
    `buffer_bytes` and a row, the source's scratch, and `UNIQUE_BYTES` for each row."""

    def __init__(self, source: RowSource, buffer_bytes: int) -> None:
        self._source, self._buffer_bytes = source, buffer_bytes
        reserved = BufferManager({})
        reserved.pool.is_open = False
        self._cache = RowCache(source, CacheMemory(reserved, 0), buffer_bytes)

    def read(self, rows: Array, out: Array) -> int:
        """Returns the bytes that its reads covered."""
        self._cache.take(rows, out, threads=1)
        return self.covered(rows)

    def covered(self, rows: Array) -> int:
        """The bytes of the rows, and of the gaps that `row_cache.c` reads through."""
        source = self._source
        window, longest_gap = window_and_gap(source, self._buffer_bytes)
        starts = place_of(source).first + rows.astype(np.int64) * source.row_bytes
        gaps = np.diff(starts) - source.row_bytes
        is_read = (gaps <= longest_gap) & (np.diff(starts // window) == 0)
        is_read[task_rows(source) - 1 :: task_rows(source)] = False
        return len(rows) * source.row_bytes + int(gaps.sum(where=is_read))


def costs_by_page_size(
    sources: Sequence[RowSource],
    index: RowSource,
    longest: int = _LARGEST_SAMPLE,
    read_cost: int = SMALLEST_GAP,
) -> tuple[tuple[int, float], ...]:
    """What reading each page's distinct rows costs for each index, from a few samples.

    It is for pages of up to `longest` indices, each size twice the one before. A read costs its
    bytes, and `read_cost` or the source's grain besides.
    """
    count, memory = index.shape[0], current_scope().memory
    affordable = shares.SAMPLE(memory.available()) // UNIQUE_BYTES
    longest = max(1, min(longest, count, _LARGEST_SAMPLE, affordable))
    starts = np.unique(np.linspace(0, max(count - longest, 0), _SAMPLES).astype(int)).tolist()
    costs = dict.fromkeys(sorted({max(longest >> n, min(longest, 128)) for n in range(10)}), 0)
    with memory.reserve(longest * UNIQUE_BYTES + index.read_scratch, "sampling an index"):
        for start in starts:
            sample = index.rows(start, min(start + longest, count))
            for size in costs:
                steps = np.diff(np.sort(sample[:size]).astype(np.int64))
                costs[size] += sum(_cost(source, steps, read_cost) for source in sources)
    return tuple((size, cost / size / len(starts)) for size, cost in costs.items())


def _cost(source: RowSource, steps: Array, read_cost: int) -> int:
    """Each step to a later row reads through the gap, or else starts a new read."""
    new_read = max(read_cost, source.grain) + source.row_bytes
    return new_read + int(np.minimum(steps * source.row_bytes, new_read).sum())
