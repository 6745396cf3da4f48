"""When each page goes to one thread, which reads it and computes it while it is in the cache.

That beats sharing each page among all threads where reading is much of the work: no thread waits
for another, and the bytes cross memory once.
"""

from __future__ import annotations

from tiga.kernels.backends import chosen_backend
from tiga.kernels.runner import ENTRIES_AHEAD, Layout
from tiga.kernels.runner import SMALL_BLOCK_ENTRY as ENTRY
from tiga.kernels.threads import thread_count
from tiga.paging.jobs import MOST_WORK, Job
from tiga.paging.kept_tiles import KeptTiles
from tiga.paging.sizing import LARGEST_PAGE, PageCost, PageSize, size_pages
from tiga.storage.budgets import MiB

_SMALLEST_PAGE = MiB  # Python's share of a smaller one keeps the threads waiting for the GIL
_WORK_PER_PAGE = 1 << 26  # elements, so that the threads finish at about the same time
_FEWEST_PAGES = 4  # for each thread
_PIECE = 2 * MiB  # of a stripe's entries


def size_pages_for(job: Job, cost: PageCost) -> PageSize | None:
    """None if lanes would not pay."""
    slots, most = _slots(job), _WORK_PER_PAGE // job.kernel.cost
    if not slots or thread_count() == 1 or job.resident_layout is Layout.BAND:
        return None
    room = min(job.memory.available() // 2 // slots, LARGEST_PAGE)
    max_rows = min(job.paging.page_rows, most) if job.paging else most
    if not most or (one := size_pages(cost, job.rows, job.relation, room, max_rows, 1)) is None:
        return None
    size, whole = PageSize(one.rows, min(one.edges, most), slots, in_lanes=True), job.whole_page
    pages = max(whole.rows / size.rows, whole.edges / max(size.edges, 1))
    page_bytes = cost.at(whole.rows, whole.edges) / pages
    return (
        size if page_bytes >= _SMALLEST_PAGE and pages >= _FEWEST_PAGES * thread_count() else None
    )


def size_stripes(job: Job, tiles: KeptTiles, cost: PageCost) -> PageSize:
    """A page is a stripe, of whose edges only a piece is in memory at a time."""
    room = job.memory.available() * 3 // 4
    cost = PageCost(cost.row, ENTRY.itemsize, cost.fixed + ENTRIES_AHEAD * ENTRY.itemsize)
    edges = min(tiles.edges, _PIECE // ENTRY.itemsize)
    slots = min(_slots(job), len(tiles.stripes), room // cost.at(tiles.rows, edges))
    if slots >= max(thread_count(), 2) and tiles.edges * job.kernel.cost <= MOST_WORK:
        return PageSize(tiles.rows, edges, slots, in_lanes=True)
    piece = min(room - cost.at(tiles.rows, 0), LARGEST_PAGE) // ENTRY.itemsize
    return PageSize(tiles.rows, max(1, min(tiles.edges, piece)), slots=1)


def _slots(job: Job) -> int:
    """One for each thread, and spares that read ahead if the disk is slow; or none."""
    depth = job.prefetch_depth
    return thread_count() + depth - 1 if depth and chosen_backend(job.device).has_lanes else 0
