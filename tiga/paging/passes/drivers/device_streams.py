"""Pages on a GPU: one is read, one is copied, one is computed and one returns, all at once."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from tiga.paging.passes.drivers.in_turn import loads_of
from tiga.paging.passes.drivers.paged import Paged
from tiga.paging.passes.page_loader import PageLoader
from tiga.paging.passes.reports import Stopwatch
from tiga.paging.passes.transfers import Departures, arriving
from tiga.paging.planning.draft import Draft, Offer
from tiga.paging.planning.plan import PageSize
from tiga.paging.planning.planner import Strategy
from tiga.storage import shares
from tiga.storage.budgets import UNLIMITED
from tiga.storage.device.memory import DeviceWorkspace


class DeviceStreams(Paged):
    name = "device streams"

    @classmethod
    def pages(cls, draft: Draft, strategy: type[Strategy]) -> PageSize | None:
        """A launch does not keep the host waiting, so the longer a page, the better."""
        workload, paging = draft.workload, draft.workload.paging
        if not workload.on_device:
            return None
        cls.fill_draft(draft, strategy)
        slots, rows = 1 + draft.pages_ahead, paging.page_rows if paging.insists else UNLIMITED
        nbytes = min(shares.LARGE_PAGES(draft.left), slots * workload.largest_page)
        return strategy.pages(draft, Offer(nbytes, slots, rows))

    def drive(self, pages: PageLoader) -> Sequence[Stopwatch]:
        slots, watch, work = self.plan.size.slots, Stopwatch(), pages.memory.work
        assert isinstance(work, DeviceWorkspace)
        departures = Departures(work.accelerator, may_lag=slots > 1)
        with closing(arriving(loads_of(pages, slots), slots - 1, work)) as loaded:
            for taken, page in loaded:
                watch.end("waiting")
                pages.sources.launch(page, taken.slot, watch)
                departures.add(partial(pages.flush, taken, page))
                watch.end("writing")
        departures.finish()
        watch.end("writing")
        return [watch]
