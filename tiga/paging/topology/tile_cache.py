"""Choosing and building a relation's tiles, which keep narrow sources in the CPU's cache.

Building them takes as long as a few passes, so they are for a graph that is used again.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.runner import FRAME, PACKED, SHARES
from tiga.kernels.threads import thread_count
from tiga.paging.file_io import io_in_c
from tiga.paging.planning.draft import PageCost
from tiga.paging.planning.planner import OFFSET_BYTES
from tiga.paging.planning.tuning import Tuning, tuning
from tiga.paging.read_ahead import read_ahead
from tiga.paging.topology.building import disk_has_room, layout_room
from tiga.paging.topology.packed_tiles import (
    ENTRY,
    LONGEST_FRAME,
    PACKED_BYTES,
    PackedTiles,
    Stripe,
    frame_count,
    pack,
)
from tiga.paging.topology.pages import Extent, cut
from tiga.paging.topology.relations import INT64, Derived, Relation
from tiga.paging.topology.row_order import PLACE, are_skewed, order_bytes, sort_rows
from tiga.paging.topology.tiling import Bucketer, counter_shapes
from tiga.storage import shares
from tiga.storage.files.direct import ALIGNMENT
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope

_CACHE_LINE = 64
_WIDEST_CACHED_ROW = 16  # bytes; a wider row already uses much of each line that it fetches
# A stripe reads all the sources, which pays only if it has a few edges for each line of them.
# A longer one gains little, and its states leave the cache.
_FEWEST_EDGES_PER_LINE, _MOST_EDGES_PER_LINE = 2, 16
_STRIPES_PER_THREAD = 4  # so that the threads finish at about the same time
_HEADROOM = 1.125  # for a stripe with more edges than the average one
_MOST_EDGES, _MOST_ROWS = 1 << 25, 1 << 20  # of a stripe
_MOST_EVEN_ROWS = 1 << 19  # all of whose states are in use, and must stay in a shared cache
_ROW_OF_A_PLAIN_PASS = PageCost(OFFSET_BYTES + 24)  # with a field, a state and a result
_LARGEST_SHIFT = 32 - 20  # an entry has 32 bits

_tiles = Derived[PackedTiles]()
_was_used = Derived[bool]()
existing = _tiles.get


def could_help(relation: Relation, width: int, limits: Tuning) -> bool:
    """Whether sources of `width` bytes a row are narrow, and outgrow the CPU's cache."""
    is_narrow = width <= _WIDEST_CACHED_ROW and not relation.first_sources
    return is_narrow and width * relation.num_src > limits.cache_bytes


def note_use(relation: Relation) -> None:
    """From the next pass on, tiles are worth building."""
    _was_used.put(relation, True)


def expect_passes(relation: Relation, width: int) -> None:
    """Build the tiles now, if they would help many passes over sources of `width` bytes."""
    if could_help(relation, width, limits := tuning.get()) and not existing(relation):
        note_use(relation)
        free = current_scope().memory.available()  # the sources are yet to come
        rows = _rows_within(_ROW_OF_A_PLAIN_PASS, free - width * relation.num_src)
        _tiles.put(relation, _build_if_worthwhile(relation, width, rows, free, limits))


def for_pass(
    relation: Relation, width: int, cost: PageCost, room: int, limits: Tuning
) -> PackedTiles | None:
    """The tiles, if the graph was used before and a stripe at this `cost` fits in `room`."""
    tiles = existing(relation)
    if tiles is None and _was_used.get(relation):  # each pass asks again: it may have more room
        tiles = _build_if_worthwhile(relation, width, _rows_within(cost, room), room, limits)
        _tiles.put(relation, tiles)
    return tiles if tiles and cost.at(tiles.rows, 0) <= shares.STRIPE_OF_TILES(room) else None


def _rows_within(cost: PageCost, room: int) -> int:
    return (shares.NEW_STRIPE_OF_TILES(room) - cost.fixed) // max(cost.row, 1)


def _build_if_worthwhile(
    relation: Relation, width: int, most_rows: int, room: int, limits: Tuning
) -> PackedTiles | None:
    if not relation.num_edges:
        return None
    shift = min((limits.cache_block // width).bit_length() - 1, _LARGEST_SHIFT)
    degree, lines = relation.num_edges / relation.num_dst, width * relation.num_src / _CACHE_LINE
    building, fewest = _building_cost(relation), _FEWEST_EDGES_PER_LINE * lines
    row_bytes = building.row + building.edge * degree * _HEADROOM
    fitting = (shares.TILE_BUILDER(room) - building.fixed) / row_bytes
    shared_out = max(relation.num_edges / thread_count() / _STRIPES_PER_THREAD, 4 * fewest)
    useful = min(_MOST_EDGES_PER_LINE * lines, _MOST_EDGES, shared_out) / degree
    rows = int(min(fitting, useful, most_rows, _MOST_ROWS, relation.num_dst))
    even_rows = max(_MOST_EVEN_ROWS, int(2 * fewest / degree))
    if rows > even_rows and not are_skewed(_some_degrees(relation, limits)):
        rows = even_rows
    if rows * degree < fewest or not _is_scattered(relation, width, limits):
        return None
    if not disk_has_room(frame_count(relation.num_edges) * LONGEST_FRAME + relation.num_dst):
        return None
    return _build(relation, shift, rows, int(rows * degree * _HEADROOM), room)


def _building_cost(relation: Relation) -> PageCost:
    per_edge = relation.columns.dtype.itemsize + ENTRY.itemsize
    scratch = relation.offsets.read_scratch + relation.columns.read_scratch
    return PageCost(OFFSET_BYTES + 8 + PLACE.itemsize + 1, per_edge, scratch)


def _some_degrees(relation: Relation, limits: Tuning) -> Array:
    middle = relation.num_dst // 2
    last = min(middle + limits.scatter_sample, relation.num_dst)
    return np.diff(relation.offsets.rows(middle, last + 1))


def _is_scattered(relation: Relation, width: int, limits: Tuning) -> bool:
    middle = relation.num_edges // 2
    sample = relation.columns.rows(middle, min(middle + limits.scatter_sample, relation.num_edges))
    lines = sample // (_CACHE_LINE // width)
    return 4 * len(np.unique(lines)) > len(lines)


def _build(relation: Relation, shift: int, rows: int, edges: int, room: int) -> PackedTiles:
    """Each thread takes a stripe of its own if that many fit; else they share each."""
    memory, threads = current_scope().memory, thread_count()
    all_fit = threads * _building_cost(relation).at(rows, edges) <= shares.TILE_BUILDERS(room)
    builders = threads if all_fit else 1
    blocks = -(-relation.num_src >> shift)
    in_ram = PACKED_BYTES * relation.num_edges <= layout_room(relation.columns.resident)
    counters = counter_shapes(relation.num_src, shift, threads // builders, room // builders)
    with memory.workspace("tiling the graph") as work:
        idle = SimpleQueue[_StripeBuilder]()
        for _ in range(builders):
            bucketer = Bucketer(shift, *(work.array(shape, INT64) for shape in counters.values()))
            idle.put(_StripeBuilder(relation, bucketer, rows, edges, work))

        def tile(extent: Extent, offsets: Array) -> tuple[Stripe, Array]:
            builder = idle.get()
            try:
                return builder.build(extent, offsets, in_ram)
            finally:
                idle.put(builder)

        offsets = work.array((builders + 1, rows + 1), INT64)
        tasks = (
            partial(tile, stripe, stripe.local_offsets(offsets[turn % len(offsets)]))
            for turn, stripe in enumerate(cut(relation, rows, edges, work))
        )
        stripes, tables = [], Spool(memory, INT64, (SHARES + blocks + frame_count(edges) + 3,))
        with io_in_c(), closing(read_ahead(tasks, builders)) as tiled:
            for stripe, table in tiled:
                stripes.append(stripe)
                tables.append(table[None])
    return PackedTiles(shift, blocks, stripes, tables.finish())


class _StripeBuilder:
    """The buffers for one stripe at a time. Its packed entries take the place of its columns."""

    def __init__(
        self, relation: Relation, bucketer: Bucketer, rows: int, edges: int, work: Workspace
    ) -> None:
        self._relation, self._bucketer, self._memory = relation, bucketer, work.manager
        self._frames, column = frame_count(edges), relation.columns.dtype
        work.reserve(relation.columns.read_scratch)
        packed = -(-(self._frames * LONGEST_FRAME + ALIGNMENT) // column.itemsize)
        self._columns = work.array(max(edges, packed), column)
        self._entries = work.array(self._frames * FRAME, ENTRY)
        self._order, self._places = work.array(order_bytes(rows), PACKED), work.array(rows, PLACE)

    def build(self, extent: Extent, offsets: Array, in_ram: bool) -> tuple[Stripe, Array]:
        """The stripe, and its row of the tables."""
        edges, frames = extent.edges, np.empty(self._frames + 1, INT64)
        columns = self._relation.columns.rows(edges.start, edges.stop, self._columns)
        self._relation.check_columns(columns, edges.start)
        rows = sort_rows(offsets, self._order, self._places)
        made = self._bucketer.tile(offsets, columns, self._entries, sorted_rows=rows)
        packed = pack(self._entries, len(edges), self._columns.view(PACKED), frames)
        order = self._order[: order_bytes(len(extent.rows)) if rows else 0]
        nbytes = len(order) + len(packed)
        block = Block.create(self._memory, (nbytes,), PACKED, room=None if in_ram else 0)
        block.write(0, order)
        block.write(len(order), packed)
        stripe = Stripe(replace(extent, offsets=None), block, bool(rows))
        return stripe, np.concatenate([made.shares, made.bounds, len(order) + frames])
