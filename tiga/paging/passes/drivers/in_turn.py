"""Pages one after another on the CPU: readers run ahead, and all threads compute each page."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

from tiga.kernels.runner import BAND_ROWS, Layout, Page
from tiga.paging.passes.drivers.paged import Paged
from tiga.paging.passes.page_loader import PageLoader, Taken
from tiga.paging.passes.reports import Stopwatch
from tiga.paging.planning.draft import Draft, Offer
from tiga.paging.planning.plan import PageSize
from tiga.paging.planning.planner import Strategy
from tiga.paging.read_ahead import read_ahead
from tiga.storage import shares

_BAND_TILES = 16  # in a page, for the threads to share


class InTurn(Paged):
    name = "in turn"

    @classmethod
    def pages(cls, draft: Draft, strategy: type[Strategy]) -> PageSize | None:
        cls.fill_draft(draft, strategy)
        workload, tuning = draft.workload, draft.workload.tuning
        most = max(tuning.most_work // workload.kernel.cost, tuning.block_edges)
        if (
            draft.layout is Layout.BAND
            and workload.graph
            and workload.graph.num_src * BAND_ROWS <= 4 * most
        ):
            most *= 4 * _BAND_TILES
        is_reading = draft.streamed_inputs() or not strategy.keeps_sources
        slots = 1 + (draft.pages_ahead if is_reading else 0)
        nbytes = min(shares.PAGES(draft.left), slots * tuning.largest_page)
        return strategy.pages(
            draft, Offer(nbytes, slots, min(workload.paging.page_rows, most), most)
        )

    def drive(self, pages: PageLoader) -> Sequence[Stopwatch]:
        slots, watch = self.plan.size.slots, Stopwatch()
        with closing(read_ahead(loads_of(pages, slots), slots - 1)) as loaded:
            for taken, page in loaded:
                watch.end("waiting")
                pages.sources.launch(page, taken.slot, watch)
                pages.flush(taken, page)
                watch.end("writing")
        return [watch]


def loads_of(pages: PageLoader, slots: int) -> Iterator[Callable[[], tuple[Taken, Page]]]:
    """What loads each page, into the slots in rotation."""
    for slot in itertools.cycle(range(slots)):
        if (taken := pages.take(slot)) is None:
            return
        yield partial(pages.load, taken)
