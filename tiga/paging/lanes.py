"""When each page goes to one thread, which reads it and computes it while it is in the cache.

That beats sharing each page among all threads where reading is much of the work: no thread waits
for another, and the bytes cross memory once.
"""

from __future__ import annotations

from collections.abc import Sequence

from tiga.compiler.kernel import BLOCK_EDGES
from tiga.kernels.runner import ENTRIES_AHEAD, Layout, Runner
from tiga.kernels.runner import SMALL_BLOCK_ENTRY as ENTRY
from tiga.kernels.threads import thread_count
from tiga.paging.jobs import MOST_WORK, Job
from tiga.paging.kept_tiles import KeptTiles
from tiga.paging.sizing import LARGEST_PAGE, PageCost, PageSize, size_pages
from tiga.paging.streams import Stream
from tiga.storage.budgets import KiB, MiB

SCRATCHES_PER_LANE = 4
"""A page's totals go to a scratch by its turn, not by its thread, so they add in a fixed order."""

_MOST_READ_SCRATCH = 64 * KiB
_SMALLEST_PAGE = MiB  # Python's share of a smaller one keeps the threads waiting for the GIL
_WORK_PER_PAGE = 1 << 26  # elements, so that the threads finish at about the same time
_FEWEST_PAGES = 4  # for each thread
_SHORTEST_PIECE = 2 * MiB  # of a stripe's entries, for which a lane is worth its memory


def size_pages_for(
    job: Job, runner: Runner, buffered: Sequence[Stream], cost: PageCost
) -> PageSize | None:
    """For a pass whose sources are resident. None if lanes would not pay."""
    slots, most = _slots(job, runner), _WORK_PER_PAGE // job.kernel.cost
    if not slots or thread_count() == 1 or runner.layout is Layout.BAND or most < BLOCK_EDGES:
        return None
    if not any(stream.is_input for stream in buffered) or _allocate_much(buffered):
        return None
    room = min(job.memory.available() // 2 // slots, LARGEST_PAGE) - scratch_bytes(runner)
    max_rows = min(job.paging.page_rows, most) if job.paging else most
    if (one := size_pages(cost, job.rows, job.relation, max(room, 0), max_rows, slots=1)) is None:
        return None
    size, whole = PageSize(one.rows, min(one.edges, most), slots, in_lanes=True), job.whole_page
    pages = max(whole.rows / size.rows, whole.edges / max(size.edges, 1))
    is_large = cost.at(whole.rows, whole.edges) >= pages * _SMALLEST_PAGE
    return size if is_large and pages >= _FEWEST_PAGES * thread_count() else None


def size_stripes(
    job: Job, runner: Runner, buffered: Sequence[Stream], cost: PageCost, tiles: KeptTiles
) -> PageSize:
    """A page is a stripe, of whose edges only a piece is in memory at a time."""
    room = job.memory.available() * 3 // 4
    stripe = cost.at(tiles.rows, 0) + ENTRIES_AHEAD * ENTRY.itemsize
    lane = stripe + scratch_bytes(runner)
    fitting = room // (lane + min(tiles.edges * ENTRY.itemsize, _SHORTEST_PIECE))
    slots = min(_slots(job, runner), len(tiles.stripes), fitting)
    is_short = tiles.edges * job.kernel.cost <= MOST_WORK  # Ctrl-C waits for a lane's whole stripe
    if slots >= max(thread_count(), 2) and is_short and not _allocate_much(buffered):
        return PageSize(tiles.rows, _piece(tiles, room // slots - lane), slots, in_lanes=True)
    return PageSize(tiles.rows, _piece(tiles, room - stripe), slots=1)


def _piece(tiles: KeptTiles, room: int) -> int:
    """As many edges as fit: longer reads keep a disk busier, and cost less CPU."""
    return max(1, min(tiles.edges, min(room, LARGEST_PAGE) // ENTRY.itemsize))


def _slots(job: Job, runner: Runner) -> int:
    """One for each thread, and spares that read ahead if the disk is slow; or none."""
    depth = job.prefetch_depth
    return thread_count() + depth - 1 if depth and runner.is_compiled_c else 0


def scratch_bytes(runner: Runner) -> int:
    return SCRATCHES_PER_LANE * runner.scratch_bytes


def _allocate_much(streams: Sequence[Stream]) -> bool:
    """malloc would keep what a decoder frees, once for each thread and outside the budget."""
    return any(stream.read_scratch > _MOST_READ_SCRATCH for stream in streams)
