"""The three ways to bring source fields to the edges of a page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from tiga.compiler.kernel import DST, EDGE, PARAM
from tiga.dtypes import Array
from tiga.kernels.oracle import evaluate, merge_states
from tiga.kernels.runner import Page, Runner
from tiga.kernels.toolchain import routine
from tiga.paging.gathering import UNIQUE_BYTES, Coalescer
from tiga.paging.planner import PageSize, Strategy, source_block_rows
from tiga.paging.prefetch import prefetched
from tiga.storage.buffers import Workspace
from tiga.storage.rows import RowSource

_BUCKETING = Path(__file__).with_name("stripes.c")


class SourcePlan:
    """Keeps the source fields in memory. `sources` has them by their place among the inputs."""

    strategy: ClassVar[Strategy] = Strategy.RESIDENT

    def __init__(self, sources: Mapping[int, RowSource], work: Workspace) -> None:
        self.sources, self.work = sources, work
        self._arrays = {index: work.load(source) for index, source in sources.items()}

    def allocate(self, size: PageSize, runner: Runner, prefetch: bool) -> None:
        """Take the memory that grows with a page."""
        self.runner = runner

    def attach(self, page: Page, slot: int) -> Page:
        """Give the page its source fields. This runs on a reader thread."""
        return _with_inputs(page, self._arrays)

    def launch(self, page: Page) -> None:
        self.runner.launch(page)


class CoalescedReads(SourcePlan):
    """Reads each page's distinct source rows, and renumbers its columns to match."""

    strategy = Strategy.COALESCED

    def __init__(self, sources: Mapping[int, RowSource], work: Workspace) -> None:
        self.sources, self.work = sources, work
        self._readers = {index: Coalescer(source) for index, source in sources.items()}

    def allocate(self, size: PageSize, runner: Runner, prefetch: bool) -> None:
        self.runner = runner
        scratch = sum(reader.scratch_bytes for reader in self._readers.values())
        self.work.reserve(size.slots * (scratch + size.edges * UNIQUE_BYTES))
        self._slots = [_buffers(self.sources, size.edges, self.work) for _ in range(size.slots)]

    def attach(self, page: Page, slot: int) -> Page:
        assert page.columns is not None
        rows, columns = np.unique(page.columns, return_inverse=True)
        for index, reader in self._readers.items():
            reader.read(rows, self._slots[slot][index])
        page = replace(page, columns=columns.astype(page.columns.dtype, copy=False))
        return _with_inputs(page, self._slots[slot])


class SourceBlocks(SourcePlan):
    """Keeps a stripe of rows and their states in memory, and streams the sources past it.

    The kernel's row outputs are its states, which it updates for one block after another.
    """

    strategy = Strategy.STRIPES

    def __init__(self, sources: Mapping[int, RowSource], work: Workspace) -> None:
        self.sources, self.work = sources, work
        self._count = next(iter(sources.values())).shape[0]
        rows = source_block_rows(list(sources.values()), work.manager.available())
        self._shift = rows.bit_length() - 1
        self._blocks = [_buffers(sources, 1 << self._shift, work) for _ in range(2)]
        self._ends = work.array(-(-self._count >> self._shift), np.int64)
        work.reserve(sum(source.read_scratch for source in sources.values()))
        self._partial: list[Array] = []

    def allocate(self, size: PageSize, runner: Runner, prefetch: bool) -> None:
        self.runner, self._depth = runner, int(prefetch)
        self._rows, self._columns, self._positions = self.work.array((3, size.edges), np.int32)
        kernel = runner.kernel
        self._has_edge_values = bool(kernel.edge_outputs) or any(
            x.attr == EDGE for x in kernel.inputs
        )

    def attach(self, page: Page, slot: int) -> Page:
        return page

    def launch(self, page: Page) -> None:
        assert page.columns is not None
        kernel = self.runner.kernel
        given = {
            node: array if node.attr == DST else array[None]
            for node, array in zip(kernel.inputs, page.inputs, strict=True)
            if node.attr in (DST, PARAM)
        }
        initial = [node for fold in kernel.folds for node in fold.initial]
        for state, value in zip(page.outputs, evaluate(initial, given, page.rows), strict=False):
            state[...] = value
        routine(_BUCKETING, f"bucket_{page.columns.dtype}")(
            *(page.offsets, page.rows, page.columns, self._shift, self._ends, len(self._ends)),
            *(self._rows, self._columns, self._positions if self._has_edge_values else None),
        )
        with closing(prefetched(self._tiles(page), self._depth)) as tiles:
            for tile in tiles:
                self.runner.launch(tile)
        if page.resume or page.suspend:
            self._join_parts(page)

    def _tiles(self, page: Page) -> Iterator[partial[Page]]:
        for turn, block in enumerate(np.flatnonzero(np.diff(self._ends, prepend=0)).tolist()):
            yield partial(self._load_tile, page, block, self._blocks[turn % 2])

    def _load_tile(self, page: Page, block: int, buffers: dict[int, Array]) -> Page:
        first = block << self._shift
        for index, source in self.sources.items():
            source.rows(first, min(first + (1 << self._shift), self._count), buffers[index])
        edges = slice(self._ends[block - 1] if block else 0, self._ends[block])
        tile = Page(page.rows, page.inputs, page.outputs, columns=self._columns[edges])
        tile.edge_rows, tile.positions = self._rows[edges], self._positions[edges]
        return _with_inputs(tile, buffers)

    def _join_parts(self, page: Page) -> None:
        """Merge this part of a split row into the parts before it, in double precision."""
        kernel = self.runner.kernel
        states = [output.copy() for output in page.outputs[: len(kernel.states)]]
        if page.resume:
            before, now, states = iter(self._partial), iter(states), []
            for fold in kernel.folds:
                left, right = ([next(each) for _ in fold.state] for each in (before, now))
                states += merge_states(fold, left, right)
        self._partial = states
        for output, state in zip(page.outputs, states, strict=False):
            output[...] = state


PLANS = {plan.strategy: plan for plan in (SourcePlan, CoalescedReads, SourceBlocks)}


def _buffers(sources: Mapping[int, RowSource], rows: int, work: Workspace) -> dict[int, Array]:
    return {i: work.array((rows, *source.shape[1:]), source.dtype) for i, source in sources.items()}


def _with_inputs(page: Page, arrays: Mapping[int, Array]) -> Page:
    page.inputs = [arrays.get(index, given) for index, given in enumerate(page.inputs)]
    return page
