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

from tiga.compiler.kernel import Kernel
from tiga.dtypes import Array
from tiga.kernels.runner import ENTRIES_AHEAD, SHARES, Tile
from tiga.kernels.runner import SMALL_BLOCK_ENTRY as ENTRY
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.paging.checked_read import reading_in_c
from tiga.paging.prefetch import prefetched
from tiga.paging.sizing import PageCost
from tiga.paging.tiling import Bucketer
from tiga.paging.topology.building import layout_room
from tiga.paging.topology.pages import Extent, cut
from tiga.paging.topology.relations import INT64, Relation
from tiga.storage.budgets import KiB, MiB
from tiga.storage.files.direct import ALIGNMENT
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.memory.scratch import scratch_folder
from tiga.storage.rows import RowSource, spans

_SOURCE = Path(__file__).with_name("tiling.c")
_KEY = "tiles"
_CACHE_BYTES = 8 * MiB  # sources up to this size are quick to reach in any order
_CACHE_LINE = 64
_CACHE_BLOCK = 32 * KiB
_WIDEST_CACHED_ROW = 16  # bytes; a wider row already uses much of each line that it fetches
# A stripe reads all the sources, which pays only if it has a few edges for each line of them.
# A longer one gains little, and its states leave the cache.
_FEWEST_EDGES_PER_LINE, _MOST_EDGES_PER_LINE = 2, 8
_HEADROOM = 1.125  # for a stripe with more edges than the average one
_LONGEST_STRIPE = 1 << 24  # edges
_SAMPLE = 1 << 15
_COUNTED_TOGETHER = 1 << 19  # sources, whose counts stay in the cache while every stripe goes by


@dataclass(frozen=True)
class KeptTiles:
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
        edges = min(MiB, work.manager.available() // (4 * threads)) // ENTRY.itemsize
        readers = [EntryReader(self, max(edges, 1), work) for _ in range(threads)]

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

    def __init__(self, tiles: KeptTiles, edges: int, work: Workspace) -> None:
        self._entries, self._edges = tiles.entries, edges
        self._stored = tiles.entries.size - ENTRIES_AHEAD
        self._resident = work.pin(tiles.entries)
        if self._resident is None:
            self._buffer = work.array(edges + ENTRIES_AHEAD, ENTRY)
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
            if self._resident is None:
                stop = min(high + -high % self._sector, self._stored)
                self._entries.read(start, (entries := self._buffer)[: stop - start])
            else:
                entries = self._resident[start:]
            yield first, np.clip(bounds[first : last + 1], low, high) - start, entries


def suit(kernel: Kernel) -> bool:
    return kernel.takes_edges_in_any_order and not kernel.has_edge_values


def existing(relation: Relation) -> KeptTiles | None:
    return relation.derived.get(_KEY)


def expect_passes(relation: Relation, width: int) -> None:
    """Build the tiles now, if they would help many passes over sources of `width` bytes."""
    room = current_scope().memory.available() - width * relation.num_src
    if _outgrow_the_cache(relation, width) and not existing(relation):
        relation.derived[_KEY] = _build_if_worthwhile(relation, width, PageCost(), room)


def for_pass(relation: Relation, width: int, cost: PageCost, room: int) -> KeptTiles | None:
    """The tiles, if they help and a stripe at this `cost` fits. The second pass builds them."""
    if not _outgrow_the_cache(relation, width):
        return None
    if _KEY not in relation.derived:
        relation.derived[_KEY] = None  # each later pass asks again, since it may have more room
    elif not existing(relation):
        relation.derived[_KEY] = _build_if_worthwhile(relation, width, cost, room)
    tiles = existing(relation)
    return tiles if tiles and cost.at(tiles.rows, 0) <= room // 3 else None


def _outgrow_the_cache(relation: Relation, width: int) -> bool:
    is_narrow = width <= _WIDEST_CACHED_ROW
    return is_narrow and width * relation.num_src > _CACHE_BYTES and not relation.first_sources


def _build_if_worthwhile(
    relation: Relation, width: int, cost: PageCost, room: int
) -> KeptTiles | None:
    if not relation.num_edges:
        return None
    shift = (_CACHE_BLOCK // width).bit_length() - 1
    degree, lines = relation.num_edges / relation.num_dst, width * relation.num_src / _CACHE_LINE
    building = _building_cost(relation)
    fitting = (room // 2 - building.fixed) / (building.row + building.edge * degree * _HEADROOM)
    useful = min(_MOST_EDGES_PER_LINE * lines, _LONGEST_STRIPE) / degree
    rows = min(fitting, useful, (room // 4 - cost.fixed) / max(cost.row, 1))
    rows = min(int(rows), 1 << (32 - shift), relation.num_dst)
    if rows * degree < _FEWEST_EDGES_PER_LINE * lines or not _is_scattered(relation, width):
        return None
    if not _disk_has_room(relation.num_edges * ENTRY.itemsize):
        return None
    return _build(relation, shift, rows, int(rows * degree * _HEADROOM), room)


def _building_cost(relation: Relation) -> PageCost:
    per_edge = relation.columns.dtype.itemsize + ENTRY.itemsize
    return PageCost.of((), relation) + PageCost(8, per_edge, relation.columns.read_scratch)


def _is_scattered(relation: Relation, width: int) -> bool:
    middle = relation.num_edges // 2
    sample = relation.columns.rows(middle, min(middle + _SAMPLE, relation.num_edges))
    lines = sample // (_CACHE_LINE // width)
    return 4 * len(np.unique(lines)) > len(lines)


def _disk_has_room(nbytes: int) -> bool:
    """With some to spare: a cache must never be why a job fails."""
    memory = current_scope().memory
    folder = scratch_folder(memory.spill_dir)
    return memory.disk.fits(4 * nbytes) and shutil.disk_usage(folder.path).free > 2 * nbytes


def _build(relation: Relation, shift: int, rows: int, edges: int, room: int) -> KeptTiles:
    """Each thread takes a stripe of its own if that many fit; else they share each."""
    memory, columns, threads = current_scope().memory, relation.columns, thread_count()
    builders = threads if threads * _building_cost(relation).at(rows, edges) <= room * 3 // 4 else 1
    shape = (relation.num_edges + ENTRIES_AHEAD,)
    entries = Block.create(memory, shape, ENTRY, room=layout_room(columns.resident))
    with memory.workspace("tiling the graph") as work:
        work.reserve(builders * columns.read_scratch)
        idle: SimpleQueue[tuple[Bucketer, Array, Array]] = SimpleQueue()
        for _ in range(builders):
            bucketer = Bucketer(relation.num_src, shift, work, threads // builders)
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
        with reading_in_c(), closing(prefetched(tasks, builders)) as tiled:
            for stripe, table in tiled:
                stripes.append(replace(stripe, offsets=None))
                tables.append(table[None])
    return KeptTiles(shift, stripes, entries, tables.finish())
