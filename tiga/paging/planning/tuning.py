"""The thresholds that plans depend on, as a value. The shares of a budget are in `shares.py`."""

from __future__ import annotations

from contextvars import ContextVar
from typing import NamedTuple

from tiga.compiler.kernel import BLOCK_EDGES
from tiga.storage.budgets import UNLIMITED, KiB, MiB


class Tuning(NamedTuple):
    """Sizes are in bytes. Work is counted in elements, as `Kernel.cost` is."""

    largest_page: int = 8 * MiB  # a larger one falls out of the cache before it is used
    largest_device_page: int = 128 * MiB  # copying it takes longer than the host spends on a page
    most_work: int = 1 << 29  # in one launch on the CPU, so that Ctrl-C is noticed
    block_edges: int = BLOCK_EDGES  # a row is split only between blocks

    # Reading ahead.
    pages_ahead: int = 2
    pages_ahead_of_device: int = 8  # PCIe 5 takes about 50 GB/s, and a reader supplies about 6
    smallest_device_page: int = 4 * MiB  # for which another reader is worth shorter launches

    # Pages that run side by side.
    smallest_own_page: int = MiB  # on smaller ones the threads wait for the GIL
    work_per_own_page: int = 1 << 26  # so that the threads finish at about the same time
    shortest_tile_read: int = 2 * MiB  # for which another thread is worth waking, and its stripe

    # Cached tiles.
    cache_bytes: int = 8 * MiB  # sources up to this size are quick to reach in any order
    cache_block: int = 16 * KiB  # of sources, for one tile
    scatter_sample: int = 1 << 15  # edges that tell whether tiles would help

    most_in_use: float = 3 / 4  # of the sources; leaving out fewer would not pay for picking them

    # To try on a small graph what the planner would choose only for a large one.
    strategy: str | None = None
    most_page_edges: int = UNLIMITED
    most_block_rows: int = UNLIMITED
    widest_panel: int = UNLIMITED


tuning: ContextVar[Tuning] = ContextVar("tuning", default=Tuning())  # noqa: B039
