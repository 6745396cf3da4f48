"""A page of CSR rows in memory, and running a C routine on it. `page.h` is its other half."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.threads import run_tasks
from tiga.paging.topology.pages import Extent
from tiga.storage.memory.pool import addresses_of

Routine = Callable[..., int]

_STEP, _END_ROW, _DEADLINE, _NEXT_ROW, _WORDS = 13, 14, 15, 24, 25  # places in `page_t`
_SLICE = 100_000_000  # nanoseconds, after which a routine returns to Python
_SPANS = 256  # that the threads share; enough to even out skewed degrees
_LONGEST_SPAN = 1024  # rows
_FEWEST_SHARED = 1 << 12  # edges; waking a thread costs more than fewer do


class Side(NamedTuple):
    """A page's edges in one adjacency. The offsets count among all edges, not from 0."""

    offsets: Array  # int64
    columns: Array  # int32
    weights: Array | None  # float64


class Page:
    """Consecutive rows with their edges, or a part of one row that has too many."""

    def __init__(self, extent: Extent, sides: Sequence[Side], threads: int) -> None:
        self.rows, self.resumes, self.suspends = extent.rows, extent.resume, extent.suspend
        self.sides, self.num_edges = sides, len(extent.edges)
        self._threads = threads if self.num_edges >= _FEWEST_SHARED else 1
        words = [self.rows.start, len(self.rows), self.resumes, self.suspends, len(sides)]
        for side in sides:
            words += [*addresses_of(side), side.offsets[0]]
        self.header = np.zeros(_WORDS, np.int64)
        self.header[: len(words)] = words

    def run(
        self,
        routine: Routine,
        *arguments: Any,
        rows: range | None = None,
        step: int = _LONGEST_SPAN,
        progress: Callable[[], object] | None = None,
    ) -> int:
        """Call `routine(page, thread, *arguments)` until all rows, or those of `rows`, are taken.

        A thread takes at most `step` rows at once. Returns the sum of what the calls return.
        """
        header, rows = self.header, self.rows if rows is None else rows
        header[_NEXT_ROW], header[_END_ROW] = rows.start, rows.stop
        header[_STEP] = max(min(len(rows) // _SPANS, step), 1)
        threads, results = min(self._threads, len(rows)), list[int]()

        def work(_: int, thread: int) -> None:
            results.append(routine(header, thread, *arguments))

        while header[_NEXT_ROW] < rows.stop:
            header[_DEADLINE] = time.clock_gettime_ns(time.CLOCK_MONOTONIC) + _SLICE
            run_tasks(work, threads, threads)
            if progress:
                progress()
        return sum(results)
