"""One pass of a kernel: plan, then read, launch and write page after page."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from tiga.compiler.kernel import DST, EDGE, PARAM, SRC
from tiga.dtypes import CPU, Array
from tiga.kernels.backends import chosen_backend
from tiga.kernels.runner import Degrees, Layout, Page
from tiga.paging import planner
from tiga.paging.building import SMALL_LAYOUT
from tiga.paging.device_relations import part_on
from tiga.paging.jobs import Job
from tiga.paging.outputs import Output
from tiga.paging.overlap import Departures, arriving
from tiga.paging.pages import Extent, cut
from tiga.paging.planner import Choice, Strategy
from tiga.paging.relations import INT64
from tiga.paging.reports import PassReport, bytes_moved
from tiga.paging.sizing import LARGEST_PAGE, PageCost, PageSize
from tiga.paging.sources import (
    CoalescedReads,
    ResidentSources,
    SourceBlocks,
    SourcePlan,
    TiledSources,
)
from tiga.paging.streams import Stream
from tiga.paging.tiling import CacheTiles, cache_tiles
from tiga.paging.whole import run_whole, write_totals
from tiga.storage.buffers import Workspace
from tiga.storage.rows import RowSink, spans
from tiga.storage.scope import current_scope

_PLANS: dict[Strategy, type[SourcePlan]] = {
    Strategy.RESIDENT: ResidentSources,
    Strategy.COALESCED: CoalescedReads,
    Strategy.STRIPES: SourceBlocks,
}
_ABSENT = np.empty(0)


def run_pass(job: Job, outputs: Sequence[Output]) -> PassReport:
    if job.relation is None:
        kernel, width = job.kernel.flattened
        job = Job(kernel, job.inputs, job.rows * width, device=job.device)
    held = sum(output.bytes_to_hold for output in outputs)
    choice = planner.choose_strategy(job, held)
    tiles = _tiles(job, choice, held)
    with job.memory.workspace("a page of the pass") as work:
        if choice.whole and not tiles:
            return run_whole(job, choice, outputs, work)
        return _Pass(job, choice, tiles, outputs, work).run()


def _tiles(job: Job, choice: Choice, held: int) -> CacheTiles | None:
    if job.relation is None or choice.strategy is not Strategy.RESIDENT or job.deterministic:
        return None
    sources = list(job.with_role(SRC).values())
    if job.device is not CPU or not CacheTiles.would_help(job.kernel, sources, job.relation):
        return None
    room = current_scope().memory.available() - held - sum(source.nbytes for source in sources)
    return cache_tiles(
        sources, job.relation, job.cost() + planner.state_cost(job.kernel), room // 3
    )


class _Pass:
    def __init__(
        self,
        job: Job,
        choice: Choice,
        tiles: CacheTiles | None,
        outputs: Sequence[Output],
        work: Workspace,
    ) -> None:
        self.job, self.choice, self.tiles, self.work = job, choice, tiles, work
        kernel = job.kernel
        work.prepare_copies(readers=1 + job.prefetch_depth)
        self.layout = Layout.TILE if tiles else planner.choose_layout(job, choice.strategy)
        self.params = {
            i: work.load(x).reshape(kernel.inputs[i].shape) for i, x in job.with_role(PARAM).items()
        }
        plan = TiledSources if tiles else _PLANS[choice.strategy]
        self.plan = plan(job, work)
        self.reads, self.writes, self.columns = job.reads(), job.writes(), job.columns(self.layout)
        if tiles:
            self.columns = Stream(EDGE, (), tiles.entries.dtype, tiles.entries)
        self.total_sinks = self._open(outputs)
        index_dtype = tiles.entries.dtype if tiles else job.index_dtype(self.layout)
        self.runner = chosen_backend(job.device)(kernel, self.layout, index_dtype)
        self.runner.start(work)
        self.size, self.buffered = self._allocate_pages(self._streams())

    def _open(self, outputs: Sequence[Output]) -> list[RowSink]:
        """Give each stream that writes its sink, and return those of the totals."""
        # Whatever results take from a stripe costs more passes over the sources.
        share = 16 if self.choice.strategy is Strategy.STRIPES else 2
        sinks: dict[int, RowSink] = {}
        for index in sorted(range(len(outputs)), key=lambda index: -outputs[index].bytes_to_hold):
            output, room = outputs[index], self.work.manager.available() // share
            per_edge = index < len(self.writes) and self.writes[index].role == EDGE
            if per_edge and not output.held and output.device is CPU:
                room = min(room, SMALL_LAYOUT)
            sinks[index] = output.open(room, in_order=not (per_edge and self.job.kernel.reverse))
        for index, stream in enumerate(self.writes):
            stream.store = sinks[index]
        return [sinks[index] for index in range(len(self.writes), len(outputs))]

    def _streams(self) -> list[Stream]:
        """All are where the kernel runs, except for columns that the host has to work on first."""
        job, columns = self.job, self.columns
        streams = [*self.reads.values(), *self.writes, *filter(None, [columns])]
        for stream in streams:
            stream.work = self.work
        if columns and job.relation and job.device is not CPU:
            if self.choice.strategy is Strategy.RESIDENT and self.layout is Layout.CSR:
                columns.store = part_on(job.relation, "columns", job.device)
            else:
                columns.work = self.work.host
        return streams

    def _allocate_pages(self, streams: list[Stream]) -> tuple[PageSize, list[Stream]]:
        job, tiles, memory = self.job, self.tiles, self.work.manager
        extra = (
            planner.state_cost(job.kernel)
            if tiles
            else planner.strategy_cost(job, self.choice.strategy)
        )
        # Pinning what is resident must leave room for the pages of the rest.
        cost = job.in_its_tier(PageCost.of(streams, job.relation) + extra)
        wanted = 2 * cost.at(tiles.rows, tiles.edges) if tiles else cost.least(job.relation)
        keep_free = max(wanted, min(memory.available() // 8, LARGEST_PAGE))
        for stream in streams:
            assert stream.store is not None
            stream.array = stream.work.pin_leaving(stream.store, keep_free)
        buffered = [stream for stream in streams if stream.array is None]
        cost = PageCost.of(buffered, job.relation) + extra
        prefetch = job.prefetch_depth > 0
        if tiles:
            has_room = 2 * cost.at(tiles.rows, tiles.edges) <= memory.available()
            size = PageSize(tiles.rows, tiles.edges, 2 if prefetch and has_room else 1)
        else:
            is_reading = (
                any(s.is_input for s in buffered) or self.choice.strategy is Strategy.COALESCED
            )
            size = planner.choose_size(job, self.layout, cost, is_reading)
            if job.device is not CPU:
                on_host = [stream for stream in buffered if stream.work is not self.work]
                size = planner.fit_host(job, self.choice.strategy, size, on_host, cost.fixed)
        for stream in buffered:
            shape = (size.rows if stream.role == DST else size.edges, *stream.row_shape)
            stream.buffers = [stream.work.array(shape, stream.dtype) for _ in range(size.slots)]
            self.work.reserve(size.slots * stream.read_scratch)
        if job.relation and self.layout is not Layout.TILE:
            slots = range(size.slots)
            self._send_offsets = [self.work.sender((size.rows + 1,), INT64) for _ in slots]
        if self.layout is Layout.BAND:
            self._send_first = [
                self.work.sender((size.rows,), self.runner.index_dtype) for _ in slots
            ]
        self.plan.allocate(size, self.runner, prefetch)
        return size, buffered

    def run(self) -> PassReport:
        job, runner = self.job, self.runner
        moved = bytes_moved(job, self.choice, self.buffered, reads_offsets=not self.tiles)
        report = PassReport(
            job.kernel, self.layout, self.choice, runner.build, self.size, *moved, runner.threads
        )
        seconds = dict.fromkeys(("waiting", "computing", "writing"), 0.0)
        clock = time.perf_counter()

        def lap(activity: str) -> None:
            nonlocal clock
            before, clock = clock, time.perf_counter()
            seconds[activity] += clock - before

        departures = Departures(self.work, self.size.slots)
        with closing(arriving(self._loads(), self.size.slots - 1, self.work)) as pages:
            for extent, page in pages:
                lap("waiting")
                self.plan.launch(page)
                lap("computing")
                departures.add(partial(self._flush, extent, page))
                lap("writing")
                report.pages += 1
                report.split_rows += extent.suspend and not extent.resume
        departures.finish()
        lap("writing")
        write_totals(runner, self.total_sinks)
        report.seconds, report.pruned_tiles = seconds, runner.pruned_tiles
        report.edge_scratch = self.tiles.entries.nbytes if self.tiles else 0
        return report

    def _flush(self, extent: Extent, page: Page) -> None:
        for stream, values in zip(self.writes, page.outputs, strict=True):
            stream.flush(extent, values)

    def _loads(self) -> Iterator[partial[tuple[Extent, Page]]]:
        job, size = self.job, self.size
        if job.relation is None or self.tiles:
            rows = (Extent(range(*span)) for span in spans(job.rows, size.rows))
            for turn, extent in enumerate(self.tiles.stripes if self.tiles else rows):
                yield partial(self._load, extent, None, turn)
            return
        offsets = self.work.host.array((size.slots, size.rows + 1), INT64)
        for turn, extent in enumerate(
            cut(job.relation, size.rows, size.edges, self.work.host, job.kernel.reverse)
        ):
            yield partial(
                self._load, extent, extent.local_offsets(offsets[turn % size.slots]), turn
            )

    def _load(self, extent: Extent, offsets: Array | None, turn: int) -> tuple[Extent, Page]:
        slot, relation = turn % self.size.slots, self.job.relation
        arrays = self.params | {index: s.load(extent, slot) for index, s in self.reads.items()}
        inputs = [arrays.get(index, _ABSENT) for index in range(len(self.job.inputs))]
        page = Page(len(extent.rows), inputs, [s.place(extent, slot) for s in self.writes], offsets)
        page.resume, page.suspend = extent.resume, extent.suspend
        if offsets is not None and self.job.device is not CPU:
            page.degrees = Degrees.of(offsets)
            if self.layout is not Layout.TILE:
                page.offsets = self._send_offsets[slot](offsets)
        if self.columns and relation:
            page.columns = self.columns.load(extent, slot)
            if self.tiles:
                page.tile = self.tiles.tile(turn)
            elif self.layout is Layout.BAND:
                page.columns = self._send_first[slot](page.columns + extent.edges_before)
            elif self.columns.work is self.work.host:  # `part_on` checks the others
                relation.check_columns(page.columns, extent.edges.start)
        return extent, self.plan.attach(page, slot)
