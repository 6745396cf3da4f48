"""The ways to bring source fields to the edges of a page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from tiga.compiler.kernel import SRC, Kernel
from tiga.dtypes import Array
from tiga.kernels.runner import ENTRIES_AHEAD, Page, Runner, Tile, tile_state_dtypes
from tiga.kernels.threads import thread_count
from tiga.paging.jobs import Job
from tiga.paging.kept_tiles import EntryReader, KeptTiles
from tiga.paging.overlap import arriving
from tiga.paging.planner import source_block_rows, state_hosts
from tiga.paging.reports import Laps
from tiga.paging.routines.gathering import UNIQUE_BYTES, Coalescer
from tiga.paging.sizing import PageSize
from tiga.paging.tiling import Bucketer
from tiga.paging.topology.relations import INT32, INT64
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.pool import use_huge_pages
from tiga.storage.rows import RowSource

_GATHERS_FOR_HUGE_PAGES = 8  # of each row; they repay moving it once


def load_for_gathering(source: RowSource, work: Workspace, edges: int) -> Array:
    array = work.load(source)
    if work is work.host and edges >= _GATHERS_FOR_HUGE_PAGES * len(array):
        use_huge_pages(array)
    return array


class SourcePlan:
    """`sources` has the source fields by their place among the inputs."""

    def __init__(self, job: Job, work: Workspace) -> None:
        self.job, self.sources, self.work = job, job.with_role(SRC), work

    def allocate(self, size: PageSize, runner: Runner, prefetch: bool) -> None:
        """Take the memory that grows with a page."""
        self.runner = runner

    def attach(self, page: Page, slot: int) -> Page:
        """Give the page its source fields. This runs on a reader thread."""
        return page

    def launch(self, page: Page, slot: int, laps: Laps) -> None:
        self.runner.launch(page)
        laps.end("computing")


class ResidentSources(SourcePlan):
    """Keeps the source fields in memory."""

    def __init__(self, job: Job, work: Workspace) -> None:
        super().__init__(job, work)
        edges = job.whole_page.edges
        self._arrays = {i: load_for_gathering(x, work, edges) for i, x in self.sources.items()}

    def attach(self, page: Page, slot: int) -> Page:
        return _with_inputs(page, self._arrays)


class TiledSources(ResidentSources):
    """Resident too, for pages that are the stripes of kept tiles."""

    def __init__(self, job: Job, work: Workspace, tiles: KeptTiles) -> None:
        super().__init__(job, work)
        self._tiles = tiles

    def allocate(self, size: PageSize, runner: Runner, prefetch: bool) -> None:
        self.runner, slots = runner, range(size.slots)
        self._states = [_States(runner.kernel, size.rows, self.work) for _ in slots]
        self._readers = [EntryReader(self._tiles, size.edges, self.work) for _ in slots]

    def launch(self, page: Page, slot: int, laps: Laps) -> None:
        assert page.tile is not None
        stripe, done = page.tile, 0
        states, edges = self._states[slot].of(page), int(stripe.bounds[-1] - stripe.bounds[0])
        for block, bounds, entries in self._readers[slot].pieces(stripe.bounds):
            laps.end("waiting")
            opens, done = not done, done + int(bounds[-1] - bounds[0])
            page.columns = entries
            page.tile = Tile(stripe.shift, bounds, stripe.shares, states, opens, done == edges)
            sources = {index: x[block << stripe.shift :] for index, x in self._arrays.items()}
            self.runner.launch(_with_inputs(page, sources))
            laps.end("computing")


class CoalescedReads(SourcePlan):
    """Reads each page's distinct source rows, and renumbers its columns to match."""

    def __init__(self, job: Job, work: Workspace) -> None:
        super().__init__(job, work)
        self._readers = {index: Coalescer(source) for index, source in self.sources.items()}

    def allocate(self, size: PageSize, runner: Runner, prefetch: bool) -> None:
        self.runner = runner
        scratch = sum(reader.scratch_bytes for reader in self._readers.values())
        self.work.reserve(size.slots * (scratch + size.edges * UNIQUE_BYTES))
        work, slots, dtype = self.work, range(size.slots), runner.index_dtype
        self._slots = [_buffers(self.sources, size.edges, work.host) for _ in slots]
        self._send_columns = [work.sender((size.edges,), dtype) for _ in slots]
        self._send_rows = [
            {index: work.sender(x.shape, x.dtype) for index, x in buffers.items()}
            for buffers in self._slots
        ]

    def attach(self, page: Page, slot: int) -> Page:
        assert page.columns is not None
        rows, columns = np.unique(page.columns, return_inverse=True)
        arrays = {}
        for index, reader in self._readers.items():
            reader.read(rows, buffer := self._slots[slot][index][: len(rows)])
            arrays[index] = self._send_rows[slot][index](buffer)
        columns = self._send_columns[slot](columns.astype(page.columns.dtype, copy=False))
        return _with_inputs(replace(page, columns=columns), arrays)


class SourceBlocks(SourcePlan):
    """Keeps a stripe of rows and their states in memory, and streams the sources past it."""

    def __init__(self, job: Job, work: Workspace) -> None:
        super().__init__(job, work)
        sources = self.sources
        self._count = next(iter(sources.values())).shape[0]
        self._block_rows = source_block_rows(job, work.manager.available())
        self._blocks = [_buffers(sources, self._block_rows, work) for _ in range(2)]
        shift = self._block_rows.bit_length() - 1
        self._bucketer = Bucketer(self._count, shift, work.host, thread_count())
        work.reserve(2 * sum(source.read_scratch for source in sources.values()))

    def allocate(self, size: PageSize, runner: Runner, prefetch: bool) -> None:
        self.runner, self._depth, kernel = runner, int(prefetch), runner.kernel
        work, self._positions = self.work, None
        self._states = _States(kernel, size.rows, work)
        self._entries = work.host.array(size.edges + ENTRIES_AHEAD, INT64)
        self._send_entries = work.sender((size.edges,), INT64)
        if kernel.has_edge_values:
            self._positions = work.host.array(size.edges + ENTRIES_AHEAD, INT32)
            self._send_positions = work.sender((size.edges,), INT32)

    def launch(self, page: Page, slot: int, laps: Laps) -> None:
        assert page.offsets is not None and page.columns is not None
        tile = self._bucketer.tile(page.offsets, page.columns, self._entries, self._positions)
        tile = replace(tile, states=self._states.of(page))
        edges = len(page.columns)
        stripe = replace(page, columns=self._send_entries(self._entries[:edges]), tile=tile)
        if self._positions is not None:
            stripe.positions = self._send_positions(self._positions[:edges])
        laps.end("computing")
        loads = self._loads(stripe, tile.bounds)
        with closing(arriving(loads, self._depth, self.work)) as launches:
            for each in launches:
                laps.end("waiting")
                self.runner.launch(each)
                laps.end("computing")

    def _loads(self, stripe: Page, bounds: Array) -> Iterator[partial[Page]]:
        blocks = np.flatnonzero(np.diff(bounds)).tolist() or [0]
        for turn, block in enumerate(blocks):
            yield partial(self._load, stripe, block, turn, turn == len(blocks) - 1)

    def _load(self, stripe: Page, block: int, turn: int, is_last: bool) -> Page:
        assert stripe.tile is not None
        first, buffers = block * self._block_rows, self._blocks[turn % 2]
        for index, source in self.sources.items():
            self.work.read(source, first * source.row_size, buffers[index][: self._count - first])
        bounds = stripe.tile.bounds[block : block + 2]
        tile = replace(stripe.tile, bounds=bounds, opens=turn == 0, closes=is_last)
        return _with_inputs(replace(stripe, tile=tile), buffers)


class _States:
    """The states of a stripe. Where it can, one waits in the memory of a row output."""

    def __init__(self, kernel: Kernel, rows: int, work: Workspace) -> None:
        hosts = zip(kernel.states, tile_state_dtypes(kernel), state_hosts(kernel), strict=True)
        self._places = [
            work.array((rows, *state.shape), dtype) if host is None else host
            for state, dtype, host in hosts
        ]

    def of(self, page: Page) -> list[Array]:
        return [page.outputs[place] if isinstance(place, int) else place for place in self._places]


def _buffers(sources: Mapping[int, RowSource], rows: int, work: Workspace) -> dict[int, Array]:
    return {i: work.array((rows, *source.shape[1:]), source.dtype) for i, source in sources.items()}


def _with_inputs(page: Page, arrays: Mapping[int, Array]) -> Page:
    page.inputs = [arrays.get(index, given) for index, given in enumerate(page.inputs)]
    return page
