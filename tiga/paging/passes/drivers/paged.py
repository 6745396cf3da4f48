"""What the drivers of many pages have in common. They differ in the order of a page's stages."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from tiga.compiler.kernel import DST, EDGE, PARAM, SRC
from tiga.paging.file_io import io_in_c
from tiga.paging.outputs import Output
from tiga.paging.passes.bound import BoundPass
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.page_loader import PageLoader
from tiga.paging.passes.reports import Stopwatch
from tiga.paging.passes.streams import span_of
from tiga.paging.planning.draft import Draft
from tiga.paging.planning.planner import Strategy, unpinned_cost
from tiga.paging.planning.workload import Name, Place
from tiga.paging.topology.device_copies import copy_on
from tiga.paging.topology.validation import note_checked
from tiga.progress import SHARE_ONLY, progress_bar
from tiga.storage import shares
from tiga.storage.rows import RowSource


class Paged(BoundPass):
    @staticmethod
    def fill_draft(draft: Draft, strategy: type[Strategy], **kernel_scratch: int) -> None:
        """Everything but the size of a page, in order of need."""
        workload = draft.workload
        draft.add_staging(readers=1 + draft.pages_ahead)
        for x in workload.operands(PARAM):
            if x.is_result:
                draft.keep(x)
            else:
                draft.load(x)
        strategy.buffers(draft)
        cost, extra = unpinned_cost(workload), draft.page_cost()
        smallest = strategy.fewest_rows(workload), min(workload.tuning.block_edges, workload.edges)
        least, streams = cost.at(*smallest) + extra.at(*smallest), workload.operands(DST, EDGE)
        for x in streams:
            place, room = x.location.place, strategy.result_share(draft.left)
            if place is Place.NEW_SCRATCH:
                room = min(room, shares.EDGE_SCRATCH(draft.left))
            if place in (Place.NEW, Place.NEW_SCRATCH) and x.nbytes <= room:
                draft.keep(x, leaving=least)
        draft.add_kernel(**kernel_scratch)
        least = max(least, shares.LEFT_FOR_PAGES(draft.left))
        for x in (*streams, *strategy.topology(draft)):
            place, is_graph = x.location.place, isinstance(x.name, str)
            is_small_copy = is_graph and x.nbytes <= shares.REUSED_VALUE(draft.left)
            if place is Place.IN_MEMORY or is_small_copy:
                draft.keep(x, leaving=least)
            draft.stream(x)

    @abstractmethod
    def drive(self, pages: PageLoader) -> Sequence[Stopwatch]:
        """Take all the pages through their stages. Returns the times of the threads that did."""

    def run(self, inputs: Sequence[RowSource], outputs: Sequence[Output]) -> None:
        runner, report, relation = self.runner, self.report, self.relation
        label, size = "pass over edges" if relation else "pass over rows", self.plan.workload
        with (
            self.tier.workspace("a page of the pass") as work,
            io_in_c(runner.is_compiled_c),
            progress_bar(label, total=size.rows + size.edges, bar_format=SHARE_ONLY) as advance,
        ):
            memory = PassMemory(report, work, dict(enumerate(inputs)) | self._graph(), outputs)
            runner.start(work, self.plan.allowance)
            sources = self.strategy(memory, runner, relation)
            pages = PageLoader(memory, sources, sources.relation, self.loop, advance)
            report.add_times(self.drive(pages))
            self.write_totals(memory)
            report.pruned_tiles = runner.pruned_tiles
        if relation and any(x.name == "columns" for x in self.plan.streams):
            note_checked(relation)
        self._count_offsets()

    def count(self, inputs: Sequence[RowSource]) -> None:
        plan, report, relation = self.plan, self.report, self.relation
        sources = {x.name: inputs[int(x.name)] for x in plan.workload.operands(SRC)}
        streamed = [x for x in plan.streams if x.name not in plan.in_memory]
        report.count(read=sum(inputs[int(name)].nbytes for name in plan.copied))
        with self.tier.host.workspace("counting pages") as work:
            window = work.array(plan.size.rows + 1, relation.offsets.dtype) if relation else None
            for extent in self.strategy.extents(plan, relation, window, None):
                report.pages += 1
                report.split_rows += extent.suspend and not extent.resume
                for x in streamed:
                    nbytes = len(span_of(extent, x.role == DST)) * x.row_bytes
                    if not x.is_result:
                        report.count(read=nbytes)
                    elif not (x.role == DST and extent.suspend):
                        report.count(written=nbytes)
            if relation:
                extents = self.strategy.extents(plan, relation, window, None)
                read, written = self.strategy.traffic(plan, sources, extents, relation)
                report.count(read=read, written=written)
        self._count_offsets()

    def _graph(self) -> dict[Name, RowSource]:
        """The graph's arrays that the plan uses, other than the offsets."""
        relation, found = self.relation, dict[Name, RowSource]()
        for x in self.plan.streams:
            if relation and isinstance(x.name, str):
                own = getattr(relation, x.name)
                found[x.name] = own if x.on_host else copy_on(relation, x.name, self.tier)
        return found

    def _count_offsets(self) -> None:
        relation, is_cut = self.relation, any(x.name == "offsets" for x in self.plan.buffers)
        if relation and relation.num_dst and is_cut and not relation.offsets.resident:
            self.report.count(read=relation.offsets.nbytes)
