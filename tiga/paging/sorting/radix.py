"""The in-memory half of the external sort: a stable radix sort of tables, on threads.

One pass over memory splits the rows by their keys' leading bits into buckets that fit the cache,
where each is then sorted. A bucket that skew leaves too large is split again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.kernels.threads import run_tasks
from tiga.kernels.toolchain import routine
from tiga.storage.budgets import MiB
from tiga.storage.memory.buffers import Buffer, BufferManager
from tiga.storage.rows import spans

Column = tuple[Shape, NumpyDType]  # the shape of one row, and its type

LARGEST_BUCKET = 1 << 16
TAG_BYTES = 16  # scratch for each row of the bucket that a thread is sorting
_USUAL_BUCKET = 1 << 12
_MOST_BUCKET_BITS = 8  # MAX_BUCKETS in radix.c
_LONGEST_CALL = 32 * MiB  # so that Ctrl-C is heard
_SOURCE = Path(__file__).with_suffix(".c")


def row_bytes(column: Column) -> int:
    shape, dtype = column
    return math.prod(shape) * np.dtype(dtype).itemsize


class Table:
    """Reserved columns of one length. The first holds int64 keys."""

    def __init__(
        self, memory: BufferManager, columns: Sequence[Column], capacity: int, what: str
    ) -> None:
        self.capacity = capacity
        self._buffers: list[Buffer] = []
        try:
            for shape, dtype in columns:
                self._buffers.append(Buffer(memory, (capacity, *shape), dtype, what))
        except BaseException:
            self.release()
            raise
        self.columns = [buffer.array for buffer in self._buffers]
        self.record_bytes = sum(map(row_bytes, columns))
        addresses = [array.ctypes.data for array in self.columns]
        self.for_c = np.array([*zip(addresses, map(row_bytes, columns), strict=True)], np.int64)

    @property
    def keys(self) -> Array:
        return self.columns[0]

    def rows(self, begin: int, end: int) -> list[Array]:
        return [column[begin:end] for column in self.columns]

    def put(self, begin: int, rows: Sequence[Array]) -> None:
        for column, values in zip(self.columns, rows, strict=True):
            column[begin : begin + len(values)] = values

    def release(self) -> None:
        self.columns = []
        while self._buffers:
            self._buffers.pop().release()


def sort_rows(table: Table, spare: Table, begin: int, end: int, tags: Array) -> Table:
    """Sort rows `begin` to `end`, and return which of the two tables then has them.

    `tags` is scratch, a row for each thread: TAG_BYTES for each row of the largest bucket.
    """
    threads, limit = len(tags), tags[0].nbytes // TAG_BYTES
    width = len(table.columns)

    def sort_buckets(source: Table, target: Table, bounds: Array, thread: int) -> None:
        routine(_SOURCE, "sort_buckets")(
            source.for_c, target.for_c, width, bounds, len(bounds) - 1, tags[thread], limit
        )

    if end - begin <= limit:
        sort_buckets(table, spare, np.array([begin, end], np.int64), 0)
        return spare

    longest = max(_LONGEST_CALL // table.record_bytes, LARGEST_BUCKET)
    step = min(longest, max(-((begin - end) // threads), LARGEST_BUCKET))
    slices = [(begin + first, begin + last) for first, last in spans(end - begin, step)]
    bounds = _partition(table, spare, slices, threads)
    if bounds is None:
        return table

    cuts = np.searchsorted(bounds, range(begin, end, step // 4)).tolist()
    groups = [bounds[a : b + 1] for a, b in zip(cuts, [*cuts[1:], len(bounds)], strict=True)]
    run_tasks(lambda i, thread: sort_buckets(spare, table, groups[i], thread), len(groups), threads)
    for first, last in [
        bounds[i : i + 2].tolist() for i in np.flatnonzero(np.diff(bounds) > limit)
    ]:
        if sort_rows(spare, table, first, last, tags) is spare:
            for a, b in spans(last - first, longest):
                table.put(first + a, spare.rows(first + a, first + b))
    return table


def _partition(
    table: Table, spare: Table, slices: list[tuple[int, int]], threads: int
) -> Array | None:
    """Move the rows to buckets in `spare` and return their bounds, or None if they are in order."""
    begin, end = slices[0][0], slices[-1][1]
    ranges = np.empty((len(slices), 2), np.int64)
    ascending = [0] * len(slices)

    def survey(index: int, _: int) -> None:
        first, last = slices[index]
        keys = table.keys[first : min(last + 1, end)]  # one more, to compare across the seam
        ascending[index] = routine(_SOURCE, "survey")(keys, len(keys), ranges[index])

    run_tasks(survey, len(slices), threads)
    if all(ascending):
        return None

    lowest, highest = int(ranges.min()), int(ranges.max())
    bits = min(((end - begin) // _USUAL_BUCKET).bit_length() + 1, _MOST_BUCKET_BITS)
    shift = max((highest - lowest).bit_length() - bits, 0)
    buckets = ((highest - lowest) >> shift) + 1
    sizes = np.zeros((len(slices), buckets), np.int64)

    def count(index: int, _: int) -> None:
        keys = table.keys[slice(*slices[index])]
        routine(_SOURCE, "count_buckets")(keys, len(keys), lowest, shift, sizes[index])

    run_tasks(count, len(slices), threads)
    bounds = np.concatenate([[begin], begin + sizes.sum(axis=0).cumsum()])
    # Within a bucket an earlier slice comes first, which keeps the sort stable.
    starts = sizes.cumsum(axis=0) - sizes + bounds[:-1]

    def scatter(index: int, _: int) -> None:
        tables = table.for_c, spare.for_c, len(table.columns)
        routine(_SOURCE, "scatter")(*tables, *slices[index], lowest, shift, starts[index], buckets)

    run_tasks(scatter, len(slices), threads)
    return bounds
