"""One kernel over one relation: survey its arrays, get a plan, bind it and run it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import cast

from tiga.compiler.kernel import Kernel
from tiga.compiler.message import Traversal
from tiga.compiler.ops.lookups import NO_FAULT, Guard
from tiga.dtypes import CPU, Device
from tiga.paging.outputs import Output
from tiga.paging.passes import survey
from tiga.paging.passes.bound import BoundPass
from tiga.paging.passes.drivers import DRIVERS
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.passes.reports import PassReport
from tiga.paging.passes.sources import STRATEGIES
from tiga.paging.passes.sources.base import SourceStrategy
from tiga.paging.passes.staged_pass import StagedPass
from tiga.paging.planning import planner
from tiga.paging.planning.draft import NoRoomError
from tiga.paging.planning.plan import PassPlan
from tiga.paging.planning.workload import Room, Workload
from tiga.paging.topology.relations import Relation
from tiga.storage.device.memory import device_tier
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.rows import RowSource

_Chosen = tuple[PassPlan, type[BoundPass], type[SourceStrategy]]


class KernelPass:
    """It may run many times, on new values. It keeps its plan for as long as that holds.

    Without a `traversal` the kernel has no edges, and runs over `rows` rows.
    """

    def __init__(
        self,
        kernel: Kernel,
        rows: int,
        memory: BufferManager,
        traversal: Traversal | None = None,
        device: Device = CPU,
        loop: LoopCache | None = None,
    ) -> None:
        if traversal is None:
            kernel, width = kernel.flattened
            rows *= width
        kernel, self._guards = kernel.guarded
        self.kernel, self.rows, self.traversal, self.device = kernel, rows, traversal, device
        self.tier = memory if device is CPU else device_tier(device, memory)
        self._loop = loop
        self._surveys_left = 2  # a loop's first state often lies elsewhere than the later ones
        self._relation = cast(Relation, traversal.relation) if traversal else None
        self.report: PassReport | None = None  # adds up all of its runs
        self.bound: BoundPass | None = None
        self._surveyed: Workload | None = None

    def run(self, inputs: Sequence[RowSource], outputs: Sequence[Output]) -> PassReport:
        if self._guards:
            outputs = self._with_faults(outputs)
        bound, free = self.bound, self.tier.available()
        is_settled = bound and bound.suits_inputs_in_memory and self._surveys_left <= 0
        if not (bound and is_settled and bound.plan.footprint <= free):
            bound = self._bind(inputs, outputs, free)
        self._surveys_left -= 1
        bound.run(inputs, outputs)
        if self._guards:
            self._raise_faults(outputs[-len(self._guards) :])
        return bound.report

    def end_report(self) -> PassReport:
        """That of the runs so far. Later ones count in another."""
        assert self.bound
        ended = self.bound.end_report()
        self.report = self.bound.report
        return ended

    def survey_again(self) -> None:
        """For when an input may have left memory since the plan was made."""
        self._surveys_left = max(self._surveys_left, 1)

    def forecast(
        self, inputs: Sequence[RowSource], outputs: Sequence[Output], free: int, counted: bool
    ) -> PassReport:
        """What `run` would report if `free` bytes were available. The kernel does not run.

        To be `counted`, the pages are cut, which reads the graph but none of the fields.
        """
        bound = self._bind(inputs, self._with_faults(outputs), free, is_forecast=True)
        if counted:
            bound.count(inputs)
        return bound.report

    def _with_faults(self, outputs: Sequence[Output]) -> list[Output]:
        return [*outputs, *(Output((), x.args[1].dtype, device=self.device) for x in self._guards)]

    def _raise_faults(self, faults: Sequence[Output]) -> None:
        for guard, fault in zip(self._guards, faults, strict=True):
            assert isinstance(guard.op, Guard)
            assert fault.value
            if (value := fault.value.whole().item()) != NO_FAULT:
                raise guard.op.error(guard.attr.format(value))

    def _bind(
        self,
        inputs: Sequence[RowSource],
        outputs: Sequence[Output],
        free: int,
        is_forecast: bool = False,
    ) -> BoundPass:
        tier, bound, relation = self.tier, self.bound, self._relation
        workload = survey.describe(self.kernel, self.rows, self.traversal, tier, inputs, outputs)
        if bound and workload == self._surveyed and _still_fits(bound.plan, free):
            return bound

        def plan_within(nbytes: int) -> _Chosen:
            room, full = survey.room(tier, nbytes), workload
            if relation and self.kernel.reads_sources:
                full = survey.with_layouts(
                    workload, room, relation, inputs, bool(self._loop), is_forecast
                )
            return _choose(full, room)

        try:
            try:  # rounded down by under 1%, so that a plan made a moment ago still serves
                plan, driver, strategy = plan_within(
                    free - free % (1 << max(free.bit_length() - 8, 0))
                )
            except NoRoomError:
                plan, driver, strategy = plan_within(free)
        except NoRoomError as error:
            ledger = tier.host.ledger if error.on_host else tier.ledger
            raise ledger.shortage(error.nbytes, error.what, error.advice) from None
        self.bound = bound = driver(plan, strategy, tier, relation, self._loop, self.report)
        self._surveyed, self.report = workload, bound.report
        return bound


def _still_fits(plan: PassPlan, free: int) -> bool:
    has_disk = not plan.scratch_bytes or plan.disk_bytes <= survey.disk_room()
    return has_disk and plan.footprint <= free


@lru_cache(maxsize=1024)
def _choose(workload: Workload, room: Room) -> _Chosen:
    """The planner is pure, so equal workloads are planned once."""
    plan = planner.plan_pass(workload, room, STRATEGIES, DRIVERS)
    driver = StagedPass if plan.stages else next(x for x in DRIVERS if x.name == plan.driver)
    return plan, driver, next(each for each in STRATEGIES if each.name == plan.strategy)
