"""Source fields that are read for each page, only the rows that it touches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tiga.compiler.kernel import EDGE, SRC
from tiga.kernels.runner import Page, Runner
from tiga.paging.coalescing import UNIQUE_BYTES, Coalescer
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.sources.base import SourceStrategy, with_inputs
from tiga.paging.planning.draft import Draft
from tiga.paging.planning.plan import BufferSpec, PageSize, PassPlan
from tiga.paging.planning.workload import Name
from tiga.paging.topology.pages import Extent
from tiga.paging.topology.relations import Relation
from tiga.storage import shares
from tiga.storage.rows import RowSource


class CoalescedReads(SourceStrategy):
    """Reads each page's distinct source rows, and renumbers its columns to match."""

    name, suits = "coalesced source reads", "pages touch few of them"

    @classmethod
    def buffers(cls, draft: Draft) -> None:
        span = shares.SPAN_BUFFER(min(draft.left, draft.host_left))
        for x in draft.workload.operands(SRC):
            draft.add(BufferSpec(("rows", x.name), EDGE, x.row_shape, x.dtype, on_host=True))
            draft.add_sent(x.name, EDGE, x.row_shape, x.dtype)
            draft.reserve(("span", x.name), max(min(span, 2 * x.nbytes), 1))
            draft.reserve((x.name, "scratch"), x.location.read_scratch + x.row_bytes)
        draft.reserve("finding distinct rows", UNIQUE_BYTES, EDGE)
        draft.add_sent("columns", EDGE, (), draft.index_dtype)

    @classmethod
    def cost(cls, draft: Draft, size: PageSize) -> int:
        """By the largest page that was sampled and is no larger than these."""
        locality = draft.workload.locality
        sampled = [cost for edges, cost in locality if edges <= size.edges] or [locality[0][1]]
        return int(sampled[-1] * draft.workload.edges)

    @classmethod
    def page_reads(
        cls, plan: PassPlan, sources: Mapping[Name, RowSource], extent: Extent, relation: Relation
    ) -> int:
        rows = np.unique(relation.columns.rows(extent.edges.start, extent.edges.stop))
        return sum(reader.covered(rows) for reader in _readers(plan, sources).values())

    def __init__(self, memory: PassMemory, runner: Runner, relation: Relation | None) -> None:
        super().__init__(memory, runner, relation)
        self._readers = _readers(memory.plan, {name: memory.stores[name] for name in self.names})

    def attach(self, page: Page, number: int, slot: int) -> Page:
        assert page.columns is not None
        memory, arrays = self.memory, {}
        rows, columns = np.unique(page.columns, return_inverse=True)
        for name, reader in self._readers.items():
            buffer = memory.buffers["rows", name][slot][: len(rows)]
            memory.report.count(read=reader.read(rows, buffer))
            arrays[name] = memory.send(name, slot, buffer)
        columns = memory.send("columns", slot, columns.astype(page.columns.dtype, copy=False))
        return with_inputs(replace(page, columns=columns), arrays)


def _readers(plan: PassPlan, sources: Mapping[Name, RowSource]) -> dict[Name, Coalescer]:
    return {
        name: Coalescer(x, plan.buffer(("span", name)).row_bytes) for name, x in sources.items()
    }
