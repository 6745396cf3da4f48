"""Source fields that stay whole in memory."""

from __future__ import annotations

from tiga.compiler.kernel import DST, SRC
from tiga.dtypes import NumpyDType
from tiga.kernels.runner import Layout, Page, Runner
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.sources.base import SourceStrategy, with_inputs
from tiga.paging.planning.draft import Draft
from tiga.paging.planning.plan import PageSize
from tiga.paging.planning.planner import RESIDENT
from tiga.paging.planning.workload import Operand, Workload
from tiga.paging.topology.relations import INT64, Relation


class ResidentSources(SourceStrategy):
    """They are read once at the most. It also serves a kernel that has none."""

    name, keeps_sources = RESIDENT, True

    @classmethod
    def layout_for(cls, workload: Workload) -> tuple[Layout, NumpyDType]:
        kernel, graph = workload.kernel, workload.graph
        if graph is None or not kernel.reads_sources:
            return Layout.CSR if graph else Layout.ROWS, INT64
        # A band merges every block, which on short rows can round otherwise than the other plans.
        may_merge = (kernel.pruning or not workload.deterministic) and all(
            x.merge for x in kernel.folds
        )
        is_band = graph.first_sources and may_merge and not kernel.reverse
        return Layout.BAND if is_band else Layout.CSR, graph.columns.dtype

    @classmethod
    def buffers(cls, draft: Draft) -> None:
        for source in draft.workload.operands(SRC):
            draft.load(source)

    @classmethod
    def topology(cls, draft: Draft) -> list[Operand]:
        workload = draft.workload
        if not super().topology(draft):
            return []
        if draft.layout is Layout.BAND:
            draft.add_sent("first_sources", DST, (), draft.index_dtype)
            return [workload.vector("first_sources")]
        return [workload.vector("columns", on_host=not workload.on_device)]

    @classmethod
    def cost(cls, draft: Draft, size: PageSize) -> int:
        return sum(x.nbytes for x in draft.workload.operands(SRC) if x.name in draft.copied)

    def __init__(self, memory: PassMemory, runner: Runner, relation: Relation | None) -> None:
        super().__init__(memory, runner, relation)
        self.arrays = {name: memory.whole[name] for name in self.names}

    def attach(self, page: Page, number: int, slot: int) -> Page:
        return with_inputs(page, self.arrays)
