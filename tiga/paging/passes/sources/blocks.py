"""Source fields that stream, block by block, past a stripe of rows that stays in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from tiga.compiler.kernel import EDGE, PARAM, SRC
from tiga.dtypes import NumpyDType
from tiga.kernels.runner import ENTRIES_AHEAD, Layout, Page, Runner
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.reports import Stopwatch
from tiga.paging.passes.sources.base import SourceStrategy, with_inputs
from tiga.paging.passes.sources.stripes import state_buffers, states_of
from tiga.paging.passes.transfers import arriving
from tiga.paging.planning.draft import Draft, Offer, fewest_pages
from tiga.paging.planning.plan import BufferSpec, PageSize, PassPlan
from tiga.paging.planning.workload import Name, Workload
from tiga.paging.topology.pages import Extent
from tiga.paging.topology.relations import INT32, INT64, Relation
from tiga.paging.topology.tiling import Bucketer, counter_shapes
from tiga.storage import shares
from tiga.storage.rows import RowSource

_LONGEST_STRIPE = (1 << 31) - 1  # in rows and in edges, so that a position fits in 32 bits


class SourceBlocks(SourceStrategy):
    """A page is a stripe. Its edges are grouped by the block that their source is in."""

    name, suits = "source blocks", "pages touch them all over"
    reorders_edges, result_share = True, shares.RESULT_BESIDE_STRIPE

    @classmethod
    def layout_for(cls, workload: Workload) -> tuple[Layout, NumpyDType]:
        return Layout.TILE, INT64

    @classmethod
    def buffers(cls, draft: Draft) -> None:
        workload, sources = draft.workload, draft.workload.operands(SRC)
        nbytes = min(shares.SOURCE_BLOCK(draft.left), 2 * workload.largest_page)
        rows = min(
            nbytes // max(sum(x.row_bytes for x in sources), 1), workload.tuning.most_block_rows
        )
        shift = max(rows, 1).bit_length() - 1  # so that a shift finds a column's block
        for x in sources:  # two blocks: one is read while the other is used
            shape = (2, 1 << shift, *x.row_shape)
            draft.add(BufferSpec(("blocks", x.name), PARAM, shape, x.dtype, shared=True))
            draft.reserve((x.name, "scratch"), 2 * x.location.read_scratch, shared=True)
        room = min(draft.left, draft.host_left)
        for name, shape in counter_shapes(sources[0].rows, shift, workload.threads, room).items():
            draft.add(BufferSpec(name, PARAM, shape, INT64, shared=True, on_host=True))
        for buffer in state_buffers(workload.kernel):
            draft.add(buffer)
        lists = {"entries": INT64} | (
            {"positions": INT32} if workload.kernel.has_edge_values else {}
        )
        for name, dtype in lists.items():
            draft.add(BufferSpec(name, EDGE, (), dtype, ENTRIES_AHEAD, on_host=True))
            draft.add_sent(name, EDGE, (), dtype)

    @classmethod
    def pages(cls, draft: Draft, offer: Offer) -> PageSize | None:
        return draft.pages(Offer(shares.STRIPE(draft.left), 1, _LONGEST_STRIPE, _LONGEST_STRIPE))

    @classmethod
    def cost(cls, draft: Draft, size: PageSize) -> int:
        stripes = math.ceil(fewest_pages(draft.workload, size.rows, size.edges))
        return stripes * sum(x.nbytes for x in draft.workload.operands(SRC))

    @classmethod
    def page_reads(
        cls, plan: PassPlan, sources: Mapping[Name, RowSource], extent: Extent, relation: Relation
    ) -> int:
        rows = _block_rows(plan)
        columns = relation.columns.rows(extent.edges.start, extent.edges.stop)
        columns //= rows
        blocks = np.flatnonzero(np.bincount(columns)).tolist() or [0]
        read = sum(min(rows, relation.num_src - block * rows) for block in blocks)
        return read * sum(source.row_bytes for source in sources.values())

    def __init__(self, memory: PassMemory, runner: Runner, relation: Relation | None) -> None:
        super().__init__(memory, runner, relation)
        self._rows, buffers = _block_rows(memory.plan), memory.buffers
        shift = self._rows.bit_length() - 1
        self._bucketer = Bucketer(shift, buffers["counts"][0], buffers["bounds"][0])

    def launch(self, page: Page, slot: int, watch: Stopwatch) -> None:
        assert page.offsets is not None and page.columns is not None
        memory, edges = self.memory, len(page.columns)
        (entries,), (positions,) = (
            memory.buffers["entries"],
            memory.buffers.get("positions", [None]),
        )
        tile = self._bucketer.tile(page.offsets, page.columns, entries, positions)
        tile = tile._replace(states=states_of(page, slot, memory))
        stripe = replace(page, columns=memory.send("entries", slot, entries[:edges]), tile=tile)
        if positions is not None:
            stripe.positions = memory.send("positions", slot, positions[:edges])
        watch.end("computing")
        blocks = np.flatnonzero(np.diff(tile.bounds)).tolist() or [0]
        loads = (
            partial(self._load, stripe, block, turn, turn == len(blocks) - 1)
            for turn, block in enumerate(blocks)
        )
        depth = int(memory.plan.workload.paging.prefetch_depth != 0)
        with closing(arriving(loads, depth, memory.work)) as launches:
            for each in launches:
                watch.end("waiting")
                self.runner.launch(each)
                watch.end("computing")

    def _load(self, stripe: Page, block: int, turn: int, is_last: bool) -> Page:
        assert stripe.tile is not None
        memory, first, arrays = self.memory, block * self._rows, {}
        for name in self.names:
            source, arrays[name] = memory.stores[name], memory.buffers["blocks", name][0][turn % 2]
            rows = arrays[name][: source.shape[0] - first]
            memory.work.read(source, first * source.row_size, rows)
            memory.report.count(read=rows.nbytes)
        bounds = stripe.tile.bounds[block : block + 2]
        tile = stripe.tile._replace(bounds=bounds, opens=turn == 0, closes=is_last)
        return with_inputs(replace(stripe, tile=tile), arrays)


def _block_rows(plan: PassPlan) -> int:
    return plan.buffer(("blocks", plan.workload.operands(SRC)[0].name)).row_shape[1]
