"""Reading chosen rows of a file with few reads, and estimating what that costs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tiga.dtypes import Array
from tiga.storage import shares
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource
from tiga.storage.strided import SMALLEST_GAP, span_buffer_bytes

UNIQUE_BYTES = 56
"""Temporary memory for each index while the distinct ones are found and read."""

_SAMPLES = 4
_LARGEST_SAMPLE = 1 << 16


def distinct_rows(index: Array) -> tuple[Array, Array]:
    """The rows that `index` names, ascending, and the place among them of each of its entries."""
    if (index[1:] < index[:-1]).any():
        return np.unique(index, return_inverse=True)
    is_new = np.ones(len(index), bool)  # as from a mask, which needs no sort
    np.not_equal(index[1:], index[:-1], out=is_new[1:])
    return index[is_new], np.cumsum(is_new) - 1


class Coalescer:
    """Reads ascending, distinct rows, taking those that lie within `span_bytes` in one read."""

    def __init__(self, source: RowSource, span_bytes: int) -> None:
        self.source = source
        self._row_bytes = max(source.row_bytes, 1)
        self._longest = max(1, min(source.shape[0], span_bytes // self._row_bytes))
        self._overhead = max(SMALLEST_GAP, source.grain)
        self.scratch_bytes = self._longest * self._row_bytes + source.read_scratch

    def read(self, rows: Array, out: Array) -> int:
        """Returns the bytes that its reads covered."""
        covered = 0
        for begin, end in zip(*(each.tolist() for each in self._runs(rows)), strict=True):
            first, last = int(rows[begin]), int(rows[end - 1])
            covered += last + 1 - first
            if last - first == end - 1 - begin:
                self.source.rows(first, last + 1, out[begin:end])
            else:
                span = self.source.rows(first, last + 1)
                span.take(rows[begin:end] - first, 0, out[begin:end], "clip")
        return covered * self.source.row_bytes

    def covered(self, rows: Array, charge_each_read: bool = False) -> int:
        """What `read` would return."""
        begins, ends = self._runs(rows)
        covered = int((rows[ends - 1] - rows[begins] + 1).sum()) * self.source.row_bytes
        return covered + charge_each_read * len(begins) * self._overhead

    def _runs(self, rows: Array) -> tuple[Array, Array]:
        far = np.diff(rows) > max(1, self._overhead // self._row_bytes)
        cuts = np.flatnonzero(far | (np.diff(rows // self._longest) != 0)) + 1
        bounds = np.concatenate([[0], cuts, [len(rows)]]) if len(rows) else cuts
        return bounds[:-1], bounds[1:]


def costs_by_page_size(
    sources: Sequence[RowSource], index: RowSource, longest: int = _LARGEST_SAMPLE
) -> tuple[tuple[int, float], ...]:
    """What reading each page's distinct rows costs for each index, from a few samples.

    It is for pages of up to `longest` indices, each size twice the one before.
    """
    count, memory = index.shape[0], current_scope().memory
    affordable = shares.SAMPLE(memory.available()) // UNIQUE_BYTES
    longest = max(1, min(longest, count, _LARGEST_SAMPLE, affordable))
    starts = np.unique(np.linspace(0, max(count - longest, 0), _SAMPLES).astype(int)).tolist()
    costs = dict.fromkeys(sorted({max(longest >> n, min(longest, 128)) for n in range(10)}), 0)
    readers = [Coalescer(source, span_buffer_bytes()) for source in sources]
    with memory.reserve(longest * UNIQUE_BYTES + index.read_scratch, "sampling an index"):
        for start in starts:
            sample = index.rows(start, min(start + longest, count))
            for size in costs:
                rows, _ = distinct_rows(sample[:size])
                costs[size] += sum(each.covered(rows, charge_each_read=True) for each in readers)
    return tuple((size, cost / size / len(starts)) for size, cost in costs.items())
