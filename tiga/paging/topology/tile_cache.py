"""A whole relation as tiles, which keep narrow resident sources in the CPU's cache.

Building them takes about as long as a pass, so they are for a graph that is used again.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.runner import ENTRIES_AHEAD, SHARES, Tile
from tiga.kernels.runner import SMALL_BLOCK_ENTRY as ENTRY
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.paging.checked_read import reading_in_c
from tiga.paging.planning.draft import PageCost
from tiga.paging.planning.planner import OFFSET_BYTES
from tiga.paging.planning.tuning import Tuning, tuning
from tiga.paging.read_ahead import read_ahead
from tiga.paging.topology.building import layout_room
from tiga.paging.topology.pages import Extent, cut
from tiga.paging.topology.relations import INT64, Derived, Relation
from tiga.paging.topology.tiling import Bucketer, counter_shapes
from tiga.storage import shares
from tiga.storage.budgets import MiB
from tiga.storage.files.direct import ALIGNMENT
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.memory.scratch import scratch_folder
from tiga.storage.rows import RowSource, spans

_SOURCE = Path(__file__).with_name("tiling.c")
_CACHE_LINE = 64
_WIDEST_CACHED_ROW = 16  # bytes; a wider row already uses much of each line that it fetches
# A stripe reads all the sources, which pays only if it has a few edges for each line of them.
# A longer one gains little, and its states leave the cache.
_FEWEST_EDGES_PER_LINE, _MOST_EDGES_PER_LINE = 2, 8
_HEADROOM = 1.125  # for a stripe with more edges than the average one
_LONGEST_STRIPE = 1 << 24  # edges
_COUNTED_TOGETHER = 1 << 19  # sources, whose counts stay in the cache while every stripe goes by


@dataclass(frozen=True)
class CachedTiles:
    """A stripe's entries are where its columns were. The first sources' width sets the shift."""

    shift: int
    stripes: list[Extent]
    entries: RowSource
    tables: RowSource  # for each stripe, the shares of its rows and then the bounds of its tiles

    @property
    def rows(self) -> int:
        return max(len(stripe.rows) for stripe in self.stripes)

    @property
    def edges(self) -> int:
        return max(len(stripe.edges) for stripe in self.stripes)

    def tile(self, stripe: int) -> Tile:
        """Its bounds count among all the entries."""
        (table,) = self.tables.rows(stripe, stripe + 1)
        return Tile(self.shift, table[SHARES + 1 :], table[: SHARES + 1])

    def count_sources(self, counts: Array, work: Workspace) -> None:
        """Add each source's edges to `counts`. No two threads have the same sources."""
        blocks = self.tables.shape[1] - SHARES - 2
        groups = list(spans(blocks, max(_COUNTED_TOGETHER >> self.shift, 1)))
        threads, count = min(thread_count(), len(groups)), routine(_SOURCE, "count_entries")
        nbytes = min(shares.STREAM_BUFFER(work.manager.available()) * 2 // threads, MiB)
        edges, whole = max(nbytes // ENTRY.itemsize, 1), work.pin(self.entries)
        readers = [
            EntryReader(self, edges, work.array(edges + ENTRIES_AHEAD, ENTRY), is_whole=False)
            if whole is None
            else EntryReader(self, edges, whole, is_whole=True)
            for _ in range(threads)
        ]

        def task(group: int, thread: int) -> None:
            first, last = groups[group]
            bounds = np.empty(last - first + 1, INT64)
            for stripe in range(len(self.stripes)):
                self.tables.read(stripe * self.tables.row_size + SHARES + 1 + first, bounds)
                for block, part, entries in readers[thread].pieces(bounds):
                    sources = counts[(first + block) << self.shift :]
                    count(entries, part, len(part) - 1, self.shift, sources)

        run_tasks(task, len(groups), threads)


class EntryReader:
    """Reads entries a few at a time, so that they are still in the cache when they are used."""

    def __init__(self, tiles: CachedTiles, edges: int, array: Array, is_whole: bool) -> None:
        """`array` has all the entries, or else is a buffer for `edges` of them."""
        self._entries, self._edges, self._array = tiles.entries, edges, array
        self._is_whole = is_whole
        self._stored = tiles.entries.size - ENTRIES_AHEAD
        # Long reads start and end on these, so that they can come straight from the disk.
        self._sector = ALIGNMENT // ENTRY.itemsize if edges >= ALIGNMENT else 1
        self._edges -= edges % self._sector

    def pieces(self, bounds: Array) -> Iterator[tuple[int, Array, Array]]:
        """Cuts tiles into one or more of (the first tile, the bounds from it on, the entries)."""
        begin, end = int(bounds[0]), int(bounds[-1])
        for start in range(begin - begin % self._sector, max(end, begin + 1), self._edges):
            low, high = max(start, begin), min(start + self._edges, end)
            first, last = bounds.searchsorted((low + 1, high)).tolist()
            first = min(first - 1, last)
            entries = self._array[start:] if self._is_whole else self._array
            if not self._is_whole:
                stop = min(high + -high % self._sector, self._stored)
                self._entries.read(start, entries[: stop - start])
            yield first, np.clip(bounds[first : last + 1], low, high) - start, entries


_tiles = Derived[CachedTiles]()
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
    if could_help(relation, width, tuning.get()):
        note_use(relation)
        room = current_scope().memory.available() - width * relation.num_src
        for_pass(relation, width, PageCost(), room, tuning.get())


def for_pass(
    relation: Relation, width: int, cost: PageCost, room: int, limits: Tuning
) -> CachedTiles | None:
    """The tiles, if the graph was used before and a stripe at this `cost` fits in `room`."""
    tiles = existing(relation)
    if tiles is None and _was_used.get(relation):  # each pass asks again: it may have more room
        tiles = _build_if_worthwhile(relation, width, cost, room, limits)
        _tiles.put(relation, tiles)
    return tiles if tiles and cost.at(tiles.rows, 0) <= shares.STRIPE_OF_TILES(room) else None


def _build_if_worthwhile(
    relation: Relation, width: int, cost: PageCost, room: int, limits: Tuning
) -> CachedTiles | None:
    if not relation.num_edges:
        return None
    shift = (limits.cache_block // width).bit_length() - 1
    degree, lines = relation.num_edges / relation.num_dst, width * relation.num_src / _CACHE_LINE
    building = _building_cost(relation)
    row_bytes = building.row + building.edge * degree * _HEADROOM
    fitting = (shares.TILE_BUILDER(room) - building.fixed) / row_bytes
    useful = min(_MOST_EDGES_PER_LINE * lines, _LONGEST_STRIPE) / degree
    rows = min(fitting, useful, (shares.NEW_STRIPE_OF_TILES(room) - cost.fixed) / max(cost.row, 1))
    rows = min(int(rows), 1 << (32 - shift), relation.num_dst)
    if rows * degree < _FEWEST_EDGES_PER_LINE * lines or not _is_scattered(relation, width, limits):
        return None
    if not _disk_has_room(relation.num_edges * ENTRY.itemsize):
        return None
    return _build(relation, shift, rows, int(rows * degree * _HEADROOM), room)


def _building_cost(relation: Relation) -> PageCost:
    per_edge = relation.columns.dtype.itemsize + ENTRY.itemsize
    scratch = relation.offsets.read_scratch + relation.columns.read_scratch
    return PageCost(OFFSET_BYTES + 8, per_edge, scratch)


def _is_scattered(relation: Relation, width: int, limits: Tuning) -> bool:
    middle = relation.num_edges // 2
    sample = relation.columns.rows(middle, min(middle + limits.scatter_sample, relation.num_edges))
    lines = sample // (_CACHE_LINE // width)
    return 4 * len(np.unique(lines)) > len(lines)


def _disk_has_room(nbytes: int) -> bool:
    """With some to spare: a cache must never be why a job fails."""
    memory = current_scope().memory
    folder = scratch_folder(memory.spill_dir)
    return memory.disk.fits(4 * nbytes) and shutil.disk_usage(folder.path).free > 2 * nbytes


def _build(relation: Relation, shift: int, rows: int, edges: int, room: int) -> CachedTiles:
    """Each thread takes a stripe of its own if that many fit; else they share each."""
    memory, columns, threads = current_scope().memory, relation.columns, thread_count()
    all_fit = threads * _building_cost(relation).at(rows, edges) <= shares.TILE_BUILDERS(room)
    builders = threads if all_fit else 1
    shape = (relation.num_edges + ENTRIES_AHEAD,)
    entries = Block.create(memory, shape, ENTRY, room=layout_room(columns.resident))
    with memory.workspace("tiling the graph") as work:
        work.reserve(builders * columns.read_scratch)
        idle: SimpleQueue[tuple[Bucketer, Array, Array]] = SimpleQueue()
        for _ in range(builders):
            counters = counter_shapes(
                relation.num_src, shift, threads // builders, room // builders
            )
            bucketer = Bucketer(shift, *(work.array(shape, INT64) for shape in counters.values()))
            idle.put((bucketer, work.array(edges, columns.dtype), work.array(edges, ENTRY)))

        def tile(stripe: Extent, offsets: Array) -> tuple[Extent, Array]:
            bucketer, buffer, packed = tools = idle.get()
            try:
                sources = columns.rows(start := stripe.edges.start, stripe.edges.stop, buffer)
                relation.check_columns(sources, start)
                made = bucketer.tile(offsets, sources, packed, None)
                entries.write(start, packed[: len(sources)])
                return stripe, np.concatenate([made.shares, made.bounds + start])
            finally:
                idle.put(tools)

        offsets = work.array((builders + 1, rows + 1), INT64)
        tasks = (
            partial(tile, stripe, stripe.local_offsets(offsets[turn % len(offsets)]))
            for turn, stripe in enumerate(cut(relation, rows, edges, work))
        )
        stripes, tables = [], Spool(memory, INT64, (SHARES + 2 - (-relation.num_src >> shift),))
        with reading_in_c(), closing(read_ahead(tasks, builders)) as tiled:
            for stripe, table in tiled:
                stripes.append(replace(stripe, offsets=None))
                tables.append(table[None])
    return CachedTiles(shift, stripes, entries, tables.finish())
