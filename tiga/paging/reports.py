"""What a pass did, or would do."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from tiga.compiler.kernel import DST, Kernel
from tiga.dtypes import CPU
from tiga.kernels.backends import chosen_backend
from tiga.kernels.runner import Build, Layout
from tiga.kernels.threads import thread_count
from tiga.paging.jobs import Job
from tiga.paging.planner import (
    Choice,
    choose_layout,
    choose_size,
    choose_strategy,
    strategy_cost,
)
from tiga.paging.sizing import PageCost, PageSize
from tiga.paging.streams import Stream
from tiga.storage.device.blocks import is_on
from tiga.storage.rows import RowSource


@dataclass
class PassReport:
    """What a pass did."""

    kernel: Kernel
    layout: Layout
    choice: Choice
    build: Build
    size: PageSize
    bytes_to_read: int
    bytes_to_write: int
    threads: int = 1
    pages: int = 0
    split_rows: int = 0
    pruned_tiles: int = 0
    transposed: bool = False
    edge_scratch: int = 0  # bytes of edge-sized values of the engine's own that it wrote
    seconds: dict[str, float] = field(default_factory=dict)  # waiting, computing, writing


class Laps:
    """One thread's seconds, by what it was doing."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(("waiting", "computing", "writing"), 0.0)
        self._clock = time.perf_counter()

    def end(self, activity: str) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self._seconds[activity] += self._clock - before

    @staticmethod
    def mean(threads: Sequence[Laps]) -> dict[str, float]:
        return {
            key: sum(x._seconds[key] for x in threads) / len(threads) for key in threads[0]._seconds
        }


def bytes_moved(
    job: Job, choice: Choice, buffered: Sequence[Stream], reads_offsets: bool = True
) -> tuple[int, int]:
    """What a pass reads and writes, given the streams that it does not use in place."""
    relation, moved = job.relation, {True: choice.source_bytes, False: 0}
    for stream in buffered:
        length = job.rows if stream.role == DST or relation is None else relation.num_edges
        moved[stream.is_input] += length * stream.row_bytes
    if relation and reads_offsets and not (job.device is CPU and relation.offsets.resident):
        moved[True] += relation.offsets.nbytes
    return moved[True], moved[False]


def forecast_pass(job: Job) -> PassReport:
    """The plan that `job` would get now. Nothing is computed."""
    relation, choice = job.relation, choose_strategy(job)
    assert relation is not None
    layout = choose_layout(job, choice.strategy)
    streams = filter(None, [*job.reads().values(), job.columns(layout)])
    buffered = [each for each in streams if not is_on(cast(RowSource, each.store), job.device)]
    cost = PageCost.of(buffered, relation) + strategy_cost(job, choice.strategy)
    runner, size = (
        chosen_backend(job.device)(job.kernel, layout, job.index_dtype(layout)),
        job.whole_page,
    )
    if not choice.whole:
        size = choose_size(job, choice.strategy, runner, buffered, cost)
    pages = max(-(-job.rows // max(size.rows, 1)), -(-relation.num_edges // max(size.edges, 1)))
    read, written = bytes_moved(job, choice, buffered)
    threads = thread_count() if job.device is CPU else 1
    return PassReport(job.kernel, layout, choice, runner.build, size, read, written, threads, pages)
