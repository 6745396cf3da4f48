"""A plan with what it needs to run: a compiled kernel, a tier, and a relation."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tiga.paging.outputs import Output
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.reports import PassReport
from tiga.paging.passes.sources.base import SourceStrategy
from tiga.paging.planning.plan import PassPlan
from tiga.paging.planning.planner import Driver
from tiga.paging.topology.relations import Relation
from tiga.storage.memory.buffers import Tier
from tiga.storage.rows import RowSource

_ROUNDED_AT_ONCE = 1 << 14  # elements of a total


class BoundPass(Driver):
    """A driver is a subclass: `pages` is its part of the planning, and `run` obeys the plan."""

    suits_inputs_in_memory: ClassVar[bool] = False  # its plan holds for any such later inputs

    def __init__(
        self,
        plan: PassPlan,
        strategy: type[SourceStrategy],
        tier: Tier,
        relation: Relation | None,
        loop: LoopCache | None,
        report: PassReport | None,
    ) -> None:
        self.plan, self.strategy, self.relation, self.loop = plan, strategy, relation, loop
        self.tier = tier
        self.runner = plan.workload.backend(plan.workload.kernel, plan.layout, plan.index_dtype)
        self.report = report or PassReport(plan, self.runner.build)
        self.report.plan = plan

    @abstractmethod
    def run(self, inputs: Sequence[RowSource], outputs: Sequence[Output]) -> None: ...

    @abstractmethod
    def count(self, inputs: Sequence[RowSource]) -> None:
        """Put in the report the pages and bytes that `run` would count."""

    def end_report(self) -> PassReport:
        """That of the runs so far. Later ones count in another."""
        ended, self.report = self.report, PassReport(self.plan, self.report.build)
        return ended

    def write_totals(self, memory: PassMemory) -> None:
        kernel = self.runner.kernel
        first = len(kernel.inputs) + len(kernel.row_outputs) + len(kernel.edge_outputs)
        totals = zip(kernel.totals, self.runner.totals(), strict=True)
        for name, (total, value) in enumerate(totals, first):
            with np.errstate(all="ignore"):
                if total.axes:
                    value = np.asarray(total.reduce.ufunc.reduce(value, total.axes, value.dtype))
                for start in range(0, value.size, _ROUNDED_AT_ONCE):
                    part = value.reshape(-1)[start : start + _ROUNDED_AT_ONCE]
                    memory.stores[name].write(start, part.astype(total.value.dtype))
