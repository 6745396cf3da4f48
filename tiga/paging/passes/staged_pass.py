"""A pass that is done as several others, which hand their values on in scratch."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tiga.compiler.kernel import DST, EDGE, PARAM, SRC
from tiga.compiler.panels import Key
from tiga.dtypes import CPU
from tiga.paging.outputs import Output
from tiga.paging.passes.bound import BoundPass
from tiga.paging.passes.drivers import DRIVERS
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.passes.panelled import Panelled
from tiga.paging.passes.reports import PassReport
from tiga.paging.passes.segments import Segments
from tiga.paging.passes.sources.base import SourceStrategy
from tiga.paging.passes.sources.resident import ResidentSources
from tiga.paging.planning.draft import Draft
from tiga.paging.planning.plan import PassPlan, Stage
from tiga.paging.planning.planner import Strategy
from tiga.paging.topology.relations import Relation
from tiga.progress import SHARE_ONLY, progress_bar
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
        self.plan, self.strategy, self.tier, self.relation = plan, strategy, tier, relation
        self._passes = {
            number: self._bind(stage.plan)
            for number, stage in enumerate(plan.stages)
            if stage.left_apart_on is None
        }
        build = next(each.report.build for each in self._passes.values() if each.relation)
        if compile_ms := sum(each.report.build.compile_ms for each in self._passes.values()):
            build = replace(build, compile_ms=compile_ms, cache_hit=False)
        self.report = report or PassReport(plan, build)
        self.report.plan = plan

    def run(self, inputs: Sequence[RowSource], outputs: Sequence[Output]) -> None:
        stages, values = self.plan.stages, dict[Key, RowSource](enumerate(inputs))
        assert self.relation
        for each in self._passes.values():  # only now, since a forecast builds nothing
            each.relation = each.relation and self.strategy.relation_of_stages(self.relation)
        for name in (int(x.name) for x in self.plan.workload.operands(SRC)):
            values[name] = self.strategy.source_of_stages(inputs[name], self.relation)
        results = dict[Key, Output](enumerate(outputs, len(inputs)))
        last_reader = {key: stage for stage in stages for key in stage.reads}
        with progress_bar("pass in panels", total=len(stages), bar_format=SHARE_ONLY) as advance:
            for number, stage in enumerate(stages):
                spent = {key for key in stage.reads if last_reader[key] is stage}
                if bound := self._passes.get(number):
                    values |= self._run_stage(stage, bound, values, spent, results)
                else:
                    _leave_apart(stage, values, results[stage.writes[0]])
                values = {key: x for key, x in values.items() if key not in spent}
                advance()

    def count(self, inputs: Sequence[RowSource]) -> None:
        for bound in self._passes.values():
            arrays = bound.plan.workload.operands(DST, SRC, EDGE, PARAM)
            bound.count([filled(np.zeros((), x.dtype), (x.rows, *x.row_shape)) for x in arrays])
            self._add_up(bound)

    def _bind(self, plan: PassPlan) -> BoundPass:
        driver = next(each for each in DRIVERS if each.name == plan.driver)
        relation = self.relation if plan.workload.graph else None
        return driver(plan, ResidentSources, self.tier, relation, None, None)

    def _run_stage(
        self,
        stage: Stage,
        bound: BoundPass,
        values: Mapping[Key, RowSource],
        spent: Container[Key],
        results: Mapping[Key, Output],
    ) -> dict[Key, RowSource]:
        """Returns what it wrote."""
        inputs = [values[key] for key in stage.reads]
        free: list[RowSource] = []
        for name, (key, x) in enumerate(zip(stage.reads, inputs, strict=True)):
            if key in spent and isinstance(x, Segments):
                x.is_spent = bound.relation is None  # with edges, a split row is read again
                if bound.relation and name in stage.plan.copied:
                    free.append(x)
        arrays, outputs = stage.plan.workload.operands(DST, SRC, EDGE, PARAM), dict[Key, Output]()
        for key, result in zip(stage.writes, arrays[len(inputs) :], strict=True):
            shape, old = (result.rows, *result.row_shape), free.pop() if free else None
            outputs[key] = results.get(key) or _Scratch(
                shape, result.dtype, device=self.tier.device, replaces=old
            )
        bound.run(inputs, list(outputs.values()))
        self._add_up(bound)
        return {key: x.value for key, x in outputs.items() if x.value}

    def _add_up(self, bound: BoundPass) -> None:
        part = bound.end_report()
        self.report.count(read=part.bytes_read, written=part.bytes_written)
        self.report.pages += part.pages
        self.report.split_rows += part.split_rows
        for activity, seconds in part.seconds.items():
            self.report.seconds[activity] += seconds


def _leave_apart(join: Stage, values: Mapping[Key, Any], output: Output) -> None:
    assert join.left_apart_on is not None
    panels = Panelled([values[key] for key in join.reads], output.shape, join.left_apart_on)
    output.value = Block.over(current_scope().memory, panels, held=output.held)


class _Scratch(Output):
    """It lies below the kernel's tier, and so takes none of the room that later stages count on."""

    def open(self, room: int | None = None, in_order: bool = True) -> RowSink:
        new = Block.on_disk if self.device is CPU else Block.create
        old = self.replaces if isinstance(self.replaces, Segments) else None
        self.value = Segments(self.shape, self.dtype, partial(new, current_scope().memory), old)
        return self.value
