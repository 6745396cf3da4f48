"""Resident sources, with the edges read from the graph's cached tiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tiga.compiler.kernel import EDGE
from tiga.dtypes import Array, NumpyDType
from tiga.kernels.runner import ENTRIES_AHEAD, Layout, Page, Runner, Tile
from tiga.kernels.runner import SMALL_BLOCK_ENTRY as ENTRY
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.reports import Stopwatch
from tiga.paging.passes.sources.base import with_inputs
from tiga.paging.passes.sources.resident import ResidentSources
from tiga.paging.passes.sources.stripes import state_buffers, states_of
from tiga.paging.planning.draft import Draft, NoRoomError, Offer
from tiga.paging.planning.plan import BufferSpec, PageSize, PassPlan
from tiga.paging.planning.workload import Name, Operand, Workload
from tiga.paging.topology import tile_cache
from tiga.paging.topology.pages import Extent
from tiga.paging.topology.relations import Relation
from tiga.storage import shares
from tiga.storage.rows import RowSource


class TiledSources(ResidentSources):
    """A page is a stripe, of whose edges only a piece is in memory at a time."""

    name = f"{ResidentSources.name}, in tiles"

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return workload.tiles is not None

    @classmethod
    def layout_for(cls, workload: Workload) -> tuple[Layout, NumpyDType]:
        return Layout.TILE, ENTRY

    @classmethod
    def buffers(cls, draft: Draft) -> None:
        super().buffers(draft)
        for buffer in state_buffers(draft.workload.kernel):
            draft.add(buffer)

    @classmethod
    def topology(cls, draft: Draft) -> list[Operand]:
        tiles, count = draft.workload.tiles, draft.workload.edges + ENTRIES_AHEAD
        assert tiles
        entries = Operand("entries", EDGE, count, (), ENTRY, tiles.entries)
        if not draft.keep(entries, leaving=2 * draft.page_cost().at(tiles.rows, 0)):
            draft.add(BufferSpec("entries", EDGE, (), ENTRY, ENTRIES_AHEAD))
        return []

    @classmethod
    def fewest_rows(cls, workload: Workload) -> int:
        return 2 * workload.tiles.rows if workload.tiles else 0

    @classmethod
    def pages(cls, draft: Draft, offer: Offer) -> PageSize | None:
        workload, tiles, tuning = draft.workload, draft.workload.tiles, draft.workload.tuning
        assert tiles
        room, stripe, slots = shares.LARGE_PAGES(draft.left), draft.page_cost().at(tiles.rows, 0), 1
        if offer.side_by_side:
            shortest = min(tiles.edges * ENTRY.itemsize, tuning.shortest_tile_read)
            slots = min(offer.slots, tiles.stripes, room // (stripe + shortest))
            is_long = (
                tiles.edges * workload.kernel.cost > tuning.most_work
            )  # Ctrl-C waits for it all
            if slots < max(workload.threads, 2) or is_long:
                return None
        elif stripe + ENTRY.itemsize > draft.left:
            raise NoRoomError(stripe, "a stripe of tiles")
        # As many edges as fit: longer reads keep a disk busier, and cost less CPU.
        piece = min(room // slots - stripe, tuning.largest_page) // ENTRY.itemsize
        return PageSize(tiles.rows, max(1, min(tiles.edges, piece)), slots)

    @classmethod
    def extents(
        cls, plan: PassPlan, relation: Relation | None, window: Array | None, first: Array | None
    ) -> Iterable[Extent]:
        return _tiles_of(relation).stripes

    @classmethod
    def page_reads(
        cls, plan: PassPlan, sources: Mapping[Name, RowSource], extent: Extent, relation: Relation
    ) -> int:
        return 0 if "entries" in plan.in_memory else len(extent.edges) * ENTRY.itemsize

    def __init__(self, memory: PassMemory, runner: Runner, relation: Relation | None) -> None:
        super().__init__(memory, runner, relation)
        self._tiles = _tiles_of(relation)
        size, buffers = memory.plan.size, memory.buffers.get("entries")
        self._readers = [
            tile_cache.EntryReader(self._tiles, size.edges, each, is_whole=not buffers)
            for each in buffers or [memory.whole["entries"]] * size.slots
        ]

    def attach(self, page: Page, number: int, slot: int) -> Page:
        page.tile = self._tiles.tile(number)
        return page

    def launch(self, page: Page, slot: int, watch: Stopwatch) -> None:
        assert page.tile is not None
        stripe, done, states = page.tile, 0, states_of(page, slot, self.memory)
        edges = int(stripe.bounds[-1] - stripe.bounds[0])
        for block, bounds, entries in self._readers[slot].pieces(stripe.bounds):
            watch.end("waiting")
            opens, done = not done, done + int(bounds[-1] - bounds[0])
            page.columns = entries
            page.tile = Tile(stripe.shift, bounds, stripe.shares, states, opens, done == edges)
            sources = {name: x[block << stripe.shift :] for name, x in self.arrays.items()}
            self.runner.launch(with_inputs(page, sources))
            watch.end("computing")
        if "entries" in self.memory.buffers:
            self.memory.report.count(read=edges * ENTRY.itemsize)


def _tiles_of(relation: Relation | None) -> tile_cache.CachedTiles:
    tiles = tile_cache.existing(relation) if relation else None
    assert tiles
    return tiles
