"""Tiles: the edges of a stripe of rows, grouped by blocks of sources.

The same layout serves two levels of memory. Blocks of megabytes stream sources that do not fit in
RAM. Blocks of kilobytes keep resident sources in the CPU's cache; those tiles are kept for reuse.
"""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tiga.compiler.kernel import Kernel
from tiga.dtypes import Array
from tiga.kernels.runner import SHARES, Tile
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.paging.building import layout_room
from tiga.paging.pages import Extent, cut
from tiga.paging.relations import INT64, Relation
from tiga.paging.sizing import PageCost
from tiga.storage.blocks import Block, Spool
from tiga.storage.budgets import KiB, MiB
from tiga.storage.buffers import Workspace
from tiga.storage.rows import RowSource
from tiga.storage.scope import current_scope
from tiga.storage.scratch import scratch_folder

_SOURCE = Path(__file__).with_suffix(".c")
_EDGES_PER_THREAD = 1 << 16

_CACHE_BYTES = 8 * MiB  # sources up to this size are quick to reach in any order
_CACHE_LINE = 64
_CACHE_BLOCK = 32 * KiB
_WIDEST_CACHED_ROW = 16  # bytes; a wider row already uses much of each line that it fetches
_HEADROOM = 1.125  # for a stripe with more edges than the average one
_LONGEST_STRIPE = 1 << 24  # edges
_SAMPLE = 1 << 15
_ENTRY = np.dtype(np.uint32)


class Bucketer:
    """Turns stripes in CSR form into tiles."""

    def __init__(self, num_src: int, shift: int, work: Workspace) -> None:
        self.shift, blocks = shift, -(-num_src >> shift)
        threads = max(1, min(thread_count(), work.manager.available() // (128 * blocks + 1)))
        self._next = work.array((threads, blocks), INT64)
        self._bounds = work.array(blocks + 1, INT64)

    def tile(self, offsets: Array, columns: Array, entries: Array, positions: Array | None) -> Tile:
        shares = offsets.searchsorted(np.arange(SHARES + 1) * len(columns) // SHARES)
        shares[-1] = len(offsets) - 1
        threads = max(1, min(len(self._next), len(columns) // _EDGES_PER_THREAD))
        rows = shares[np.arange(threads + 1) * SHARES // threads].tolist()
        counts = self._next[:threads]

        def on_all_rows(name: str, *outputs: Array | None) -> None:
            function = routine(_SOURCE, name)

            def task(part: int, _: int) -> None:
                function(
                    offsets, *rows[part : part + 2], columns, self.shift, counts[part], *outputs
                )

            run_tasks(task, threads, threads)

        counts[...] = 0
        on_all_rows(f"count_{columns.dtype}")
        self._bounds[0] = 0
        np.cumsum(counts.sum(0), out=self._bounds[1:])
        counts[...] = self._bounds[:-1] + counts.cumsum(0) - counts
        on_all_rows(f"place_{columns.dtype}_{entries.dtype}", entries, positions)
        return Tile(self.shift, self._bounds, shares)


@dataclass(frozen=True)
class CacheTiles:
    """A whole relation as tiles. A stripe's entries are where its columns were."""

    shift: int
    stripes: list[Extent]
    entries: RowSource
    tables: RowSource  # for each stripe, the shares of its rows and then the bounds of its tiles

    @staticmethod
    def would_help(kernel: Kernel, sources: Sequence[RowSource], relation: Relation) -> bool:
        """Whether a pass would mostly wait for memory, and may take its edges in tiles."""
        width = sum(source.row_bytes for source in sources)
        if width * relation.num_src <= _CACHE_BYTES or width > _WIDEST_CACHED_ROW:
            return False
        return kernel.takes_edges_in_any_order and not (
            kernel.has_edge_values or relation.first_sources
        )

    @property
    def rows(self) -> int:
        return max(len(stripe.rows) for stripe in self.stripes)

    @property
    def edges(self) -> int:
        return max(len(stripe.edges) for stripe in self.stripes)

    def tile(self, stripe: int) -> Tile:
        (table,) = self.tables.rows(stripe, stripe + 1)
        return Tile(self.shift, table[SHARES + 1 :], table[: SHARES + 1])


def cache_tiles(
    sources: Sequence[RowSource], relation: Relation, cost: PageCost, room: int
) -> CacheTiles | None:
    """The relation's tiles, if a stripe of them at this `cost` fits in `room`.

    Building them takes about as long as a pass, so it is done when they are wanted a second time.
    """
    width = sum(source.row_bytes for source in sources)
    shift = (_CACHE_BLOCK // width).bit_length() - 1
    if (key := ("tiles", shift)) not in relation.derived:
        relation.derived[key] = None
        return None
    tiles: CacheTiles | None = relation.derived[key]
    if tiles is None:
        degree = relation.num_edges / max(relation.num_dst, 1)
        building = cost + PageCost(edge=_ENTRY.itemsize)
        rows = int((room - cost.fixed) / (building.row + building.edge * degree * _HEADROOM))
        rows = min(rows, 1 << 32 - shift, relation.num_dst, int(_LONGEST_STRIPE / max(degree, 1)))
        # A stripe reads all the sources, which pays only if it uses each line of them.
        is_dense = rows * degree * _CACHE_LINE >= 2 * width * relation.num_src
        if not is_dense or not _is_scattered(relation, width):
            return None
        if not _disk_has_room(relation.num_edges * _ENTRY.itemsize):
            return None
        tiles = relation.derived[key] = _build(
            relation, shift, rows, int(rows * degree * _HEADROOM)
        )
    return tiles if cost.at(tiles.rows, tiles.edges) <= room else None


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


def _build(relation: Relation, shift: int, rows: int, edges: int) -> CacheTiles:
    memory, stripes = current_scope().memory, []
    room = layout_room(relation.columns.resident)
    entries = Block.create(memory, (relation.num_edges,), _ENTRY, room=room)
    with memory.workspace("tiling the graph") as work:
        bucketer = Bucketer(relation.num_src, shift, work)
        tables = Spool(memory, INT64, (SHARES + 2 - (-relation.num_src >> shift),))
        offsets, buffer = work.array(rows + 1, INT64), work.array(edges, relation.columns.dtype)
        packed = work.array(edges, _ENTRY)
        work.reserve(relation.columns.read_scratch)
        for stripe in cut(relation, rows, edges, work):
            columns = relation.columns.rows(stripe.edges.start, stripe.edges.stop, buffer)
            relation.check_columns(columns, stripe.edges.start)
            tile = bucketer.tile(stripe.local_offsets(offsets), columns, packed, None)
            entries.write(stripe.edges.start, packed[: len(columns)])
            tables.append(np.concatenate([tile.shares, tile.bounds])[None])
            stripes.append(replace(stripe, offsets=None))
    return CacheTiles(shift, stripes, entries, tables.finish())
