"""A pass that is done as several others, which hand their values on in scratch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tiga.compiler.kernel import DST, EDGE, PARAM, SRC
from tiga.compiler.panels import Key, Part
from tiga.dtypes import CPU
from tiga.paging.outputs import Output
from tiga.paging.passes.bound import BoundPass
from tiga.paging.passes.drivers import DRIVERS
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.passes.reports import PassReport
from tiga.paging.passes.sources.base import SourceStrategy
from tiga.paging.passes.sources.resident import ResidentSources
from tiga.paging.planning.draft import Draft
from tiga.paging.planning.plan import PassPlan, Stage
from tiga.paging.planning.planner import Strategy
from tiga.paging.topology.relations import Relation
from tiga.storage.device.blocks import filled
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import Tier
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSink, RowSource


class StagedPass(BoundPass):
    """It has no pages or kernel of its own: each stage has a driver."""

    @classmethod
    def pages(cls, draft: Draft, strategy: type[Strategy]) -> None:
        return None

    def __init__(
        self,
        plan: PassPlan,
        strategy: type[SourceStrategy],
        tier: Tier,
        relation: Relation | None,
        loop: LoopCache | None,
        report: PassReport | None,
    ) -> None:
        self.plan, self.tier, self.relation = plan, tier, relation
        self._passes = [self._bind(stage.plan) for stage in plan.stages]
        builds = [each.report.build for each in self._passes]
        build = next(each.report.build for each in self._passes if each.relation)
        if compile_ms := sum(each.compile_ms for each in builds):
            build = replace(build, compile_ms=compile_ms, cache_hit=False)
        self.report = report or PassReport(plan, build)
        self.report.plan = plan

    def run(self, inputs: Sequence[RowSource], outputs: Sequence[Output]) -> None:
        values = dict[Key, RowSource](enumerate(inputs))
        for stage, bound in zip(self.plan.stages, self._passes, strict=True):
            self._run_stage(
                stage, bound, values, dict[Key, Output](enumerate(outputs, len(inputs)))
            )

    def count(self, inputs: Sequence[RowSource]) -> None:
        for bound in self._passes:
            arrays = bound.plan.workload.operands(DST, SRC, EDGE, PARAM)
            bound.count([filled(np.zeros((), x.dtype), (x.rows, *x.row_shape)) for x in arrays])
            self._add_up(bound)

    def _bind(self, plan: PassPlan) -> BoundPass:
        driver = next(each for each in DRIVERS if each.name == plan.driver)
        relation = self.relation if plan.workload.graph else None
        return driver(plan, ResidentSources, self.tier, relation, None, None)

    def _run_stage(
        self, stage: Stage, bound: BoundPass, values: dict[Key, RowSource], given: dict[Key, Output]
    ) -> None:
        """A part is read by one stage only, so its file goes when this returns."""
        inputs = [values.pop(key) if isinstance(key, Part) else values[key] for key in stage.reads]
        results = stage.plan.workload.operands(DST, SRC, EDGE, PARAM)[len(inputs) :]
        outputs = [
            given.get(key) or _Scratch((x.rows, *x.row_shape), x.dtype, device=self.tier.device)
            for key, x in zip(stage.writes, results, strict=True)
        ]
        bound.run(inputs, outputs)
        self._add_up(bound)
        values |= {key: x.value for key, x in zip(stage.writes, outputs, strict=True) if x.value}

    def _add_up(self, bound: BoundPass) -> None:
        part, bound.report = bound.report, PassReport(bound.plan, bound.report.build)
        self.report.count(read=part.bytes_read, written=part.bytes_written)
        self.report.pages += part.pages
        self.report.split_rows += part.split_rows
        for activity, seconds in part.seconds.items():
            self.report.seconds[activity] += seconds


class _Scratch(Output):
    """It lies below the kernel's tier, and so takes none of the room that later stages count on."""

    def open(self, room: int | None = None, in_order: bool = True) -> RowSink:
        new = Block.on_disk if self.device is CPU else Block.create
        self.value = block = new(current_scope().memory, self.shape, self.dtype)
        return block
