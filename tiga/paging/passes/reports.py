"""What a pass did, or would do."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tiga.compiler.kernel import EDGE
from tiga.kernels.runner import Build
from tiga.paging.planning.plan import PassPlan
from tiga.paging.planning.workload import Place
from tiga.storage.files.io import Traffic

_ACTIVITIES = "waiting", "computing", "writing"


class PassReport(Traffic):
    """A plan, and what was counted under it. Its bytes are those that pages copy in and out."""

    pages = split_rows = pruned_tiles = 0
    transposed = False
    transpose_bytes = 0  # of the transpose, and of edge values in its order

    def __init__(self, plan: PassPlan, build: Build) -> None:
        self.plan, self.build = plan, build
        self.bytes_read = self.bytes_written = 0
        self.seconds = dict.fromkeys(_ACTIVITIES, 0.0)

    @property
    def edge_scratch(self) -> int:
        """The bytes of the engine's own values that have an entry for each edge."""
        workload = self.plan.workload
        written = [x for x in workload.operands(EDGE) if x.location.place is Place.NEW_SCRATCH]
        tiles = workload.edges * self.plan.index_dtype.itemsize if self.plan.workload.tiles else 0
        return self.transpose_bytes + sum(x.nbytes for x in written) + tiles

    def add_times(self, threads: Sequence[Stopwatch]) -> None:
        for activity in _ACTIVITIES:
            self.seconds[activity] += sum(x.seconds[activity] for x in threads) / len(threads)


class Stopwatch:
    """One thread's seconds, by what it was doing."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(_ACTIVITIES, 0.0)
        self._clock = time.perf_counter()

    def end(self, activity: str) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.seconds[activity] += self._clock - before
