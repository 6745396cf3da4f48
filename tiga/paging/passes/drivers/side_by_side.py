"""Each thread reads a page of its own, and computes it while it is still in the cache.

Where reading is much of the work, that beats sharing each page among all threads: no thread waits
for another, and the bytes cross memory once.
"""

from __future__ import annotations

from collections.abc import Sequence

from tiga.kernels.runner import Layout
from tiga.paging.passes.drivers.page_order import PageOrder
from tiga.paging.passes.drivers.paged import Paged
from tiga.paging.passes.page_loader import PageLoader, Taken
from tiga.paging.passes.reports import Stopwatch
from tiga.paging.passes.segments import Segments
from tiga.paging.planning.draft import Draft, Offer, fewest_pages
from tiga.paging.planning.plan import PageSize
from tiga.paging.planning.planner import Strategy
from tiga.storage import shares
from tiga.storage.budgets import KiB
from tiga.storage.memory.blocks import Block

# A page's totals go to a scratch by its number, not by its thread, so they add in a fixed order.
# With several for each thread, a slow page holds no other back.
_SCRATCHES_PER_SLOT = 4
_FEWEST_PAGES = 4  # for each thread
_FILES_PER_PAGE = 4  # with more, a page grows, so that each transfer is still worth its calls
# malloc would keep what a decoder frees, once for each thread and outside the budget.
_MOST_READ_SCRATCH = 64 * KiB


class SideBySide(Paged):
    name = "side by side"

    @classmethod
    def pages(cls, draft: Draft, strategy: type[Strategy]) -> PageSize | None:
        workload, tuning, depth = draft.workload, draft.workload.tuning, draft.pages_ahead
        may_suit = strategy.keeps_sources and workload.backend.is_compiled_c and depth
        if not may_suit or draft.layout is Layout.BAND:
            return None
        slots = workload.threads + depth - 1  # the spare ones read ahead if the disk is slow
        cls.fill_draft(draft, strategy, scratches_per_slot=_SCRATCHES_PER_SLOT, slots=slots)
        streamed, cost = draft.streamed_inputs(), draft.page_cost()
        if any(x.location.read_scratch > _MOST_READ_SCRATCH for x in streamed):
            return None
        if draft.layout is Layout.TILE:
            return strategy.pages(draft, Offer(draft.left, slots, side_by_side=True))
        most = tuning.work_per_own_page // workload.kernel.cost
        room = max(shares.PAGES(draft.left), shares.SHORT_PAGES(draft.left))
        largest = tuning.largest_page
        if (files := sum(x.name not in draft.in_memory for x in draft.streams)) > _FILES_PER_PAGE:
            room, largest = shares.LARGE_PAGES(draft.left), largest * files // _FILES_PER_PAGE
        if room < slots * largest and workload.paging.prefetch_depth is None:
            slots = workload.threads  # longer pages gain more than a spare thread does
        nbytes = slots * min(room // slots, largest)
        if workload.threads == 1 or not streamed or most < tuning.block_edges:
            return None
        if nbytes < 2 * slots * cost.least(workload):
            return None
        size = strategy.pages(
            draft, Offer(nbytes, slots, min(workload.paging.page_rows, most), most)
        )
        count = fewest_pages(workload, size.rows, size.edges) if size else 0
        is_large = cost.at(workload.rows, workload.edges) >= count * tuning.smallest_own_page
        return size if is_large and count >= _FEWEST_PAGES * workload.threads else None

    def drive(self, pages: PageLoader) -> Sequence[Stopwatch]:
        (threads, scratches, _), order = self.plan.allowance, PageOrder()
        watches = [Stopwatch() for _ in range(self.plan.size.slots)]
        written = [stream.store for stream in pages.writes if stream.is_buffered]
        in_order = not all(isinstance(sink, Block | Segments) for sink in written)  # users' files

        def work(taken: Taken, number: int, slot: int) -> None:
            _, page = pages.load(taken)
            order.wait_for(number - (1 if page.resume or page.suspend else scratches))
            watches[slot].end("waiting")
            page.scratch = number % scratches
            pages.sources.launch(page, slot, watches[slot])
            if in_order:
                order.wait_for(number - 1)
            if written:
                pages.flush(taken, page)
                watches[slot].end("writing")

        order.run(pages.take, work, len(watches), threads)
        return watches[:threads]
