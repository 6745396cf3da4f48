"""Resident sources, with the edges read from the graph's cached tiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing

from tiga.compiler.kernel import EDGE, PARAM
from tiga.dtypes import Array, NumpyDType
from tiga.kernels.runner import PACKED, Layout, Page, Runner, Tile
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.reports import Stopwatch
from tiga.paging.passes.sources.base import with_inputs
from tiga.paging.passes.sources.resident import ResidentSources
from tiga.paging.passes.sources.sorted_stripes import page_to_finish, page_to_fold, sorting_buffers
from tiga.paging.passes.sources.stripes import state_buffers, states_of
from tiga.paging.planning.draft import Draft, NoRoomError, Offer
from tiga.paging.planning.plan import BufferSpec, PageSize, PassPlan
from tiga.paging.planning.workload import Name, Operand, Workload
from tiga.paging.topology import tile_cache
from tiga.paging.topology.packed_tiles import PACKED_BYTES, SHORTEST_BUFFER, PackedTiles, Stripe
from tiga.paging.topology.pages import Extent
from tiga.paging.topology.relations import INT64, Relation
from tiga.storage import shares
from tiga.storage.files.direct import ALIGNMENT
from tiga.storage.memory.pool import HUGE_PAGE
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource


class TiledSources(ResidentSources):
    """A page is a stripe, of whose edges only a piece is in memory at a time."""

    name = f"{ResidentSources.name}, in tiles"

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return workload.tiles is not None

    @classmethod
    def layout_for(cls, workload: Workload) -> tuple[Layout, NumpyDType]:
        return Layout.TILE, PACKED

    @classmethod
    def buffers(cls, draft: Draft) -> None:
        super().buffers(draft)
        kernel, tiles = draft.workload.kernel, draft.workload.tiles
        assert tiles
        for buffer in state_buffers(kernel) + sorting_buffers(kernel) * tiles.has_sorted_rows:
            draft.add(buffer)

    @classmethod
    def topology(cls, draft: Draft) -> list[Operand]:
        assert draft.workload.tiles
        draft.add(BufferSpec("table", PARAM, (draft.workload.tiles.table,), INT64))
        extra = -(-2 * SHORTEST_BUFFER // PACKED_BYTES)
        draft.add(BufferSpec("entries", EDGE, (PACKED_BYTES,), PACKED, extra))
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
            shortest = min(tiles.edges * PACKED_BYTES, tuning.shortest_tile_read)
            # No spare thread waits for the disk, since its states would crowd the CPU's cache.
            slots = min(workload.threads, tiles.stripes, room // (stripe + shortest))
            # Ctrl-C waits for the other threads' stripes.
            is_long = tiles.edges * workload.kernel.cost > 2 * tuning.most_work
            if slots < max(workload.threads, 2) or is_long:
                return None
        elif stripe + PACKED_BYTES > draft.left:
            raise NoRoomError(stripe, "a stripe of tiles")
        # Longer reads keep a disk busier, and cost less CPU.
        wanted = max(shares.PIECE_OF_TILES(draft.left), tuning.shortest_tile_read)
        pieces = _pieces_in(left := room // slots - stripe, workload)
        piece = min(left // pieces, wanted, tuning.largest_page)
        if piece > HUGE_PAGE:  # a disk fills whole ones several times as fast
            piece -= piece % HUGE_PAGE
        return PageSize(tiles.rows, max(1, min(tiles.edges, pieces * piece // PACKED_BYTES)), slots)

    @classmethod
    def extents(
        cls, plan: PassPlan, relation: Relation | None, window: Array | None, first: Array | None
    ) -> Iterable[Extent]:
        return (stripe.extent for stripe in _tiles_of(relation).stripes)

    @classmethod
    def traffic(
        cls,
        plan: PassPlan,
        sources: Mapping[Name, RowSource],
        extents: Iterable[Extent],
        relation: Relation,
    ) -> tuple[int, int]:
        return sum(stripe.bytes_on_disk for stripe in _tiles_of(relation).stripes), 0

    def __init__(self, memory: PassMemory, runner: Runner, relation: Relation | None) -> None:
        super().__init__(memory, runner, relation)
        self._tiles, self._stripes = _tiles_of(relation), dict[int, Stripe]()  # by slot
        # Outside a scope of the user's, memory is better left to the system's page cache.
        self._kept = current_scope().explicit and self._tiles.part_to_keep(memory.work.manager)

    def attach(self, page: Page, number: int, slot: int) -> Page:
        stripe = self._stripes[slot] = self._tiles.stripes[number]
        self.memory.report.count(read=stripe.bytes_on_disk)
        stripe.keep_front(self.memory.work.manager, self._kept)
        table, states = self.memory.buffers["table"][slot], states_of(page, slot, self.memory)
        page.tile = self._tiles.tile(number, table, states)
        return page

    def launch(self, page: Page, slot: int, watch: Stopwatch) -> None:
        if not (stripe := self._stripes[slot]).is_sorted:
            self._fold(page, slot, watch)
            return
        order = stripe.read_order(self.memory.buffers["order"][slot])
        self._fold(by_place := page_to_fold(page, order, self.memory, slot), slot, watch)
        self.runner.launch(page_to_finish(page, order, by_place))
        watch.end("computing")

    def _fold(self, page: Page, slot: int, watch: Stopwatch) -> None:
        """All of a stripe's edges, a piece at a time."""
        whole, plan, shift = page.tile, self.memory.plan, self._tiles.shift
        assert whole and whole.frames is not None
        buffer, done = self.memory.buffers["entries"][slot].reshape(-1), 0
        count = _pieces_in(len(buffer) - 2 * SHORTEST_BUFFER, plan.workload)
        each = len(buffer) // count // ALIGNMENT * ALIGNMENT
        buffers = list(buffer[: count * each].reshape(count, each))
        pieces = self._stripes[slot].pieces(whole.bounds, whole.frames, buffers, plan.size.slots)
        with closing(pieces):
            for block, bounds, frames, page.columns in pieces:
                watch.end("waiting")
                opens, done = not done, done + int(bounds[-1] - bounds[0])
                closes = whole.closes and done == int(whole.bounds[-1])
                page.tile = Tile(shift, bounds, whole.shares, whole.states, opens, closes, frames)
                sources = {name: x[block << shift :] for name, x in self.arrays.items()}
                self.runner.launch(with_inputs(page, sources))
                watch.end("computing")


def _pieces_in(nbytes: int, workload: Workload) -> int:
    """Two, so that one is read while the other is computed, if both are worth a thread."""
    is_long = nbytes + PACKED_BYTES > 2 * workload.tuning.shortest_tile_read
    return 2 if is_long and workload.paging.prefetch_depth != 0 else 1


def _tiles_of(relation: Relation | None) -> PackedTiles:
    tiles = tile_cache.existing(relation) if relation else None
    assert tiles
    return tiles
