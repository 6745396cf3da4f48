"""Tiles: the edges of a stripe of rows, grouped by blocks of sources.

The same layout serves two levels of memory. Blocks of megabytes stream sources that do not fit in
RAM. Blocks of kilobytes keep resident sources in the CPU's cache; see `tile_cache.py`.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from tiga.dtypes import Array, Shape
from tiga.kernels.runner import SHARES, Tile
from tiga.kernels.threads import run_tasks
from tiga.kernels.toolchain import routine
from tiga.paging.topology.row_order import SortedRows
from tiga.storage import shares

_SOURCE = Path(__file__).with_suffix(".c")
_EDGES_PER_THREAD = 1 << 16


def counter_shapes(num_src: int, shift: int, threads: int, available: int) -> dict[str, Shape]:
    """Of a `Bucketer`'s int64 arrays. It runs on fewer threads if their counts would not fit."""
    blocks = -(-num_src >> shift)
    threads = max(1, min(threads, shares.BUCKET_COUNTS(available) // (8 * blocks + 1)))
    return {"counts": (threads, blocks), "bounds": (blocks + 1,)}


class Bucketer:
    """Turns stripes in CSR form into tiles."""

    def __init__(self, shift: int, counts: Array, bounds: Array) -> None:
        self.shift, self._next, self._bounds = shift, counts, bounds

    def tile(
        self,
        offsets: Array,
        columns: Array,
        entries: Array,
        positions: Array | None = None,
        sorted_rows: SortedRows | None = None,
    ) -> Tile:
        order, cuts = sorted_rows or (None, _shares_of(offsets))
        threads = max(1, min(len(self._next), len(columns) // _EDGES_PER_THREAD))
        rows = cuts[np.arange(threads + 1) * SHARES // threads].tolist()
        counts = self._next[:threads]

        def on_all_rows(name: str, order: Array | None, *outputs: Array | None) -> None:
            function = partial(routine(_SOURCE, name), offsets, order)

            def task(part: int, _: int) -> None:
                function(*rows[part : part + 2], columns, self.shift, counts[part], *outputs)

            run_tasks(task, threads, threads)

        counts[...] = 0
        on_all_rows(f"count_{columns.dtype}", order if threads > 1 else None)
        self._bounds[0] = 0
        np.cumsum(counts.sum(0), out=self._bounds[1:])
        counts[...] = self._bounds[:-1] + counts.cumsum(0) - counts
        on_all_rows(f"place_{columns.dtype}_{entries.dtype}", order, entries, positions)
        return Tile(self.shift, self._bounds, cuts)


def _shares_of(offsets: Array) -> Array:
    cuts: Array = offsets.searchsorted(np.arange(SHARES + 1) * offsets[-1] // SHARES)
    cuts[-1] = len(offsets) - 1
    return cuts
