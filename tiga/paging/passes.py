"""One pass of a kernel: plan, then read, launch and write page after page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import cast

import numpy as np

from tiga.compiler.kernel import DST, EDGE, PARAM, SRC
from tiga.dtypes import CPU, Array
from tiga.kernels.backends import chosen_backend
from tiga.kernels.runner import Degrees, Layout, Page
from tiga.paging import kept_tiles, lanes, planner
from tiga.paging.checked_read import reading_in_c
from tiga.paging.device_relations import part_on
from tiga.paging.fronts import Fronts
from tiga.paging.invariants import is_invariant
from tiga.paging.jobs import Job
from tiga.paging.kept_tiles import KeptTiles
from tiga.paging.outputs import Output
from tiga.paging.overlap import Departures, arriving
from tiga.paging.planner import Choice, Strategy
from tiga.paging.reports import Laps, PassReport, bytes_moved
from tiga.paging.sizing import LARGEST_PAGE, PageCost, PageSize
from tiga.paging.sources import (
    CoalescedReads,
    ResidentSources,
    SourceBlocks,
    SourcePlan,
    TiledSources,
)
from tiga.paging.streams import Stream
from tiga.paging.topology.building import SMALL_LAYOUT
from tiga.paging.topology.pages import Extent, cut
from tiga.paging.topology.relations import INT64
from tiga.paging.turns import Turns
from tiga.paging.whole import run_whole, write_totals
from tiga.storage.memory.buffers import Workspace
from tiga.storage.rows import RowSink, RowSource, spans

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


def _tiles(job: Job, choice: Choice, held: int) -> KeptTiles | None:
    if job.relation is None or choice.strategy is not Strategy.RESIDENT or job.deterministic:
        return None
    if job.device is not CPU or not kept_tiles.suit(job.kernel):
        return None
    width = sum(source.row_bytes for source in job.with_role(SRC).values())
    room = job.memory.available() - held - width * job.relation.num_src
    return kept_tiles.for_pass(
        job.relation, width, job.cost() + planner.state_cost(job.kernel), room
    )


class _Pass:
    def __init__(
        self,
        job: Job,
        choice: Choice,
        tiles: KeptTiles | None,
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
        self.plan = TiledSources(job, work, tiles) if tiles else _PLANS[choice.strategy](job, work)
        self.reads, self.writes = job.reads(), job.writes()
        self.columns = None if tiles else job.columns(self.layout)
        self._first_offsets: Array | None = None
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
        strategy = self.choice.strategy
        extra = planner.state_cost(job.kernel) if tiles else planner.strategy_cost(job, strategy)
        # Pinning what is resident must leave room for the pages of the rest.
        cost = job.in_its_tier(PageCost.of(streams, job.relation) + extra)
        wanted = 2 * cost.at(tiles.rows, 0) if tiles else cost.least(job.relation)
        keep_free = max(wanted, min(memory.available() // 8, LARGEST_PAGE))
        for stream in streams:
            assert stream.store is not None
            stream.array = stream.work.pin_leaving(stream.store, keep_free)
        buffered = [stream for stream in streams if stream.array is None]
        cost = PageCost.of(buffered, None if tiles else job.relation) + extra
        if tiles:
            size = lanes.size_stripes(job, self.runner, buffered, cost, tiles)
        else:
            size = planner.choose_size(job, strategy, self.runner, buffered, cost)
            if job.device is not CPU:
                on_host = [stream for stream in buffered if stream.work is not self.work]
                size = planner.fit_host(job, strategy, size, on_host, cost.fixed)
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
        self.plan.allocate(size, self.runner, prefetch=job.prefetch_depth > 0)
        return size, buffered

    def _pin_fronts(self) -> None:
        """The topology comes first, since keeping it also saves checking it."""
        relation, columns, buffered = self.job.relation, self.columns, self.buffered
        offset_bytes = PageCost.of([], relation).at(self.size.rows + 1, 0)
        still_to_take = self.size.slots * (offset_bytes + lanes.scratch_bytes(self.runner))
        if (fronts := Fronts.of_the_loop(self.work, still_to_take)) is None:
            return
        if relation:
            self._first_offsets = fronts.offsets(relation)
            if columns in buffered and self.layout is Layout.CSR:
                columns.front = fronts.columns(relation)
        for stream in filter(buffered.__contains__, self.reads.values()):
            source = cast(RowSource, stream.store)
            if is_invariant(source) and source.row_size == stream.row_size:
                rows = fronts.rows(source)
                stream.front = None if rows is None else rows.reshape(len(rows), *stream.row_shape)

    def run(self) -> PassReport:
        job, runner, tiles = self.job, self.runner, self.tiles
        moved = bytes_moved(job, self.choice, self.buffered, reads_offsets=not tiles)
        report = self.report = PassReport(
            job.kernel, self.layout, self.choice, runner.build, self.size, *moved, runner.threads
        )
        with reading_in_c(runner.is_compiled_c):
            if job.device is CPU and self.choice.strategy is Strategy.RESIDENT and not tiles:
                self._pin_fronts()
            laps = self._run_in_lanes() if self.size.in_lanes else [self._run_shared()]
        write_totals(runner, self.total_sinks)
        report.seconds, report.pruned_tiles = Laps.mean(laps), runner.pruned_tiles
        if tiles:
            report.edge_scratch = tiles.entries.nbytes
            report.bytes_to_read += report.edge_scratch * (not tiles.entries.resident)
        return report

    def _run_shared(self) -> Laps:
        """Readers run ahead, and all threads compute each page."""
        slots, laps = self.size.slots, Laps()
        departures, extents = Departures(self.work, slots), self._extents()
        loads = (
            partial(self._load, *self._take(extent, turn % slots), turn, turn % slots)
            for turn, extent in enumerate(extents)
        )
        with closing(arriving(loads, slots - 1, self.work)) as pages:
            for turn, (extent, page) in enumerate(pages):
                laps.end("waiting")
                self.plan.launch(page, turn % slots, laps)
                departures.add(partial(self._flush, extent, page))
                laps.end("writing")
        departures.finish()
        laps.end("writing")
        return laps

    def _run_in_lanes(self) -> list[Laps]:
        """Each thread reads, computes and writes a page of its own."""
        turns, extents = Turns(), self._extents()
        laps = [Laps() for _ in range(self.size.slots)]
        scratches = lanes.SCRATCHES_PER_LANE * self.size.slots
        self.runner.make_scratches(scratches, self.work)
        writes_files = any(stream.array is None for stream in self.writes)

        def take(lane: int) -> tuple[Extent, Array | None] | None:
            extent = next(extents, None)
            return None if extent is None else self._take(extent, lane)

        def work(taken: tuple[Extent, Array | None], turn: int, lane: int) -> None:
            extent, page = self._load(*taken, turn, lane)
            turns.wait_for(turn - (1 if extent.resume or extent.suspend else scratches))
            laps[lane].end("waiting")
            page.scratch = turn % scratches
            self.plan.launch(page, lane, laps[lane])
            if writes_files:
                turns.wait_for(turn - 1)
                self._flush(extent, page)
                laps[lane].end("writing")

        turns.run(take, work, self.size.slots, self.runner.threads)
        return laps[: self.runner.threads]

    def _extents(self) -> Iterator[Extent]:
        job, size = self.job, self.size
        if self.tiles:
            return iter(self.tiles.stripes)
        if job.relation is None:
            return (Extent(range(*span)) for span in spans(job.rows, size.rows))
        self._offsets = self.work.host.array((size.slots, size.rows + 1), INT64)
        reverse, front = job.kernel.reverse, self._first_offsets
        return cut(job.relation, size.rows, size.edges, self.work.host, reverse, front)

    def _take(self, extent: Extent, slot: int) -> tuple[Extent, Array | None]:
        """With a copy of its offsets, unless the next page will leave them as they are."""
        self.report.pages += 1
        self.report.split_rows += extent.suspend and not extent.resume
        is_usable = extent.is_kept and self.layout is Layout.CSR and self.runner.takes_any_offsets
        if extent.offsets is None or is_usable:
            return extent, extent.offsets
        return extent, extent.local_offsets(self._offsets[slot])

    def _load(
        self, extent: Extent, offsets: Array | None, turn: int, slot: int
    ) -> tuple[Extent, Page]:
        relation = self.job.relation
        arrays = self.params | {index: s.load(extent, slot) for index, s in self.reads.items()}
        inputs = [arrays.get(index, _ABSENT) for index in range(len(self.job.inputs))]
        page = Page(len(extent.rows), inputs, [s.place(extent, slot) for s in self.writes], offsets)
        page.resume, page.suspend = extent.resume, extent.suspend
        page.tile = self.tiles.tile(turn) if self.tiles else None
        if offsets is not None and self.job.device is not CPU:
            page.degrees = Degrees.of(offsets)
            if self.layout is not Layout.TILE:
                page.offsets = self._send_offsets[slot](offsets)
        if self.columns and relation:
            page.columns = self.columns.load(extent, slot)
            if self.layout is Layout.BAND:
                page.columns = self._send_first[slot](page.columns + extent.edges_before)
            elif self.columns.work is self.work.host and not self.columns.is_in_front(extent):
                # `part_on` and `Fronts` have checked the others.
                relation.check_columns(page.columns, extent.edges.start)
        return extent, self.plan.attach(page, slot)

    def _flush(self, extent: Extent, page: Page) -> None:
        for stream, values in zip(self.writes, page.outputs, strict=True):
            stream.flush(extent, values)
