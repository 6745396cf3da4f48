"""What a source strategy does while a pass runs. `planner.Strategy` has what it does before."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tiga.compiler.kernel import DST, SRC
from tiga.dtypes import Array
from tiga.kernels.runner import Layout, Page, Runner
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.reports import Stopwatch
from tiga.paging.planning.draft import Draft
from tiga.paging.planning.plan import BufferSpec, PassPlan
from tiga.paging.planning.planner import Strategy, unpinned_cost
from tiga.paging.planning.workload import Name, Operand
from tiga.paging.topology.pages import Extent, cut_through
from tiga.paging.topology.relations import INT64, Relation
from tiga.storage import shares
from tiga.storage.rows import RowSource, spans


class SourceStrategy(Strategy):
    """An instance serves one run. `names` are those of the source fields."""

    def __init__(self, memory: PassMemory, runner: Runner, relation: Relation | None) -> None:
        self.memory, self.runner, self.relation = memory, runner, relation
        self.names = [x.name for x in memory.plan.workload.operands(SRC)]

    @classmethod
    def topology(cls, draft: Draft) -> list[Operand]:
        workload = draft.workload
        if workload.graph is None:
            return []
        offsets, ahead = workload.graph.offsets, 0
        if cls.keeps_sources and offsets.location.read_scratch:  # they have checksums
            spare = min(draft.left, draft.host_left) - 2 * unpinned_cost(workload).least(workload)
            room = shares.OFFSETS_AHEAD(max(spare, 0))
            ahead = min(room // offsets.dtype.itemsize, workload.rows)
        window = BufferSpec("offset window", DST, (), offsets.dtype, 1 + ahead, True, on_host=True)
        draft.add(window)
        draft.add(BufferSpec("offsets", DST, (), INT64, 1, on_host=True))
        draft.reserve("reading offsets", offsets.location.read_scratch, shared=True)
        draft.add(window._replace(name="checking offsets", dtype=None))
        draft.reserve("finding the longest row", 8 * workload.on_device, DST)
        if draft.layout is not Layout.TILE:
            draft.add_sent("offsets", DST, (), INT64)
        return [workload.vector("columns")] if workload.kernel.reads_sources else []

    @classmethod
    def extents(
        cls, plan: PassPlan, relation: Relation | None, window: Array | None, first: Array | None
    ) -> Iterable[Extent]:
        """The pages. `window` is for reading offsets, of which the `first` are known."""
        if relation is None or window is None:
            return (Extent(range(*span)) for span in spans(plan.workload.rows, plan.size.rows))
        rows, edges, _ = plan.size
        return cut_through(window, relation, rows, edges, plan.workload.kernel.reverse, first)

    @classmethod
    def page_reads(
        cls, plan: PassPlan, sources: Mapping[Name, RowSource], extent: Extent, relation: Relation
    ) -> int:
        """The bytes that `attach` and `launch` would read for one page."""
        return 0

    @classmethod
    def traffic(
        cls,
        plan: PassPlan,
        sources: Mapping[Name, RowSource],
        extents: Iterable[Extent],
        relation: Relation,
    ) -> tuple[int, int]:
        """The bytes that it would read and write in the whole pass."""
        return sum(cls.page_reads(plan, sources, extent, relation) for extent in extents), 0

    @classmethod
    def relation_of_stages(cls, relation: Relation) -> Relation:
        """What the stages of its plan pass over, if it has any."""
        return relation

    @classmethod
    def source_of_stages(cls, source: RowSource, relation: Relation) -> RowSource:
        """A source field, as those stages read it."""
        return source

    def attach(self, page: Page, number: int, slot: int) -> Page:
        """Give the page its source fields. This runs on the thread that reads it."""
        return page

    def launch(self, page: Page, slot: int, watch: Stopwatch) -> None:
        self.runner.launch(page)
        watch.end("computing")


def with_inputs(page: Page, arrays: Mapping[Name, Array]) -> Page:
    page.inputs = [arrays.get(name, given) for name, given in enumerate(page.inputs)]
    return page
