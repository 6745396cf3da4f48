"""One kernel over one relation: survey its arrays, get a plan, bind it and run it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tiga.compiler.kernel import Kernel
from tiga.compiler.message import Traversal
from tiga.dtypes import CPU, Device
from tiga.paging.outputs import Output
from tiga.paging.passes import survey
from tiga.paging.passes.bound import BoundPass
from tiga.paging.passes.drivers import DRIVERS
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.passes.reports import PassReport
from tiga.paging.passes.sources import STRATEGIES
from tiga.paging.planning import planner
from tiga.paging.planning.draft import NoRoomError
from tiga.paging.planning.plan import PassPlan
from tiga.paging.planning.workload import Room, Workload
from tiga.paging.topology.relations import Relation
from tiga.storage.device.memory import device_tier
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.rows import RowSource

_DRIVERS = {driver.name: driver for driver in DRIVERS}
_STRATEGIES = {strategy.name: strategy for strategy in STRATEGIES}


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
        self.kernel, self.rows, self.traversal, self.device = kernel, rows, traversal, device
        self.tier = memory if device is CPU else device_tier(device, memory)
        self._loop = loop
        self.report: PassReport | None = None  # adds up all of its runs
        self._bound: BoundPass | None = None
        self._surveyed: Workload | None = None

    def run(self, inputs: Sequence[RowSource], outputs: Sequence[Output]) -> PassReport:
        bound = self._bound
        if not (bound and bound.suits_any_inputs and bound.plan.footprint <= self.tier.available()):
            bound = self._bind(inputs, outputs, self.tier.available())
        bound.run(inputs, outputs)
        return bound.report

    def forecast(
        self, inputs: Sequence[RowSource], outputs: Sequence[Output], free: int, counted: bool
    ) -> PassReport:
        """What `run` would report if `free` bytes were available. The kernel does not run.

        To be `counted`, the pages are cut, which reads the graph but none of the fields.
        """
        bound = self._bind(inputs, outputs, free, is_forecast=True)
        if counted:
            bound.count(inputs)
        return bound.report

    def _bind(
        self,
        inputs: Sequence[RowSource],
        outputs: Sequence[Output],
        free: int,
        is_forecast: bool = False,
    ) -> BoundPass:
        traversal, tier, bound = self.traversal, self.tier, self._bound
        work = survey.workload(self.kernel, self.rows, traversal, tier, inputs, outputs)
        if bound and work == self._surveyed and bound.plan.footprint <= free:
            return bound
        relation: Relation | None = traversal and traversal.relation  # type: ignore[assignment]
        # The room is rounded down by under 1%, so that a plan made a moment ago still serves.
        spare_bits = max(free.bit_length() - 8, 0)
        for nbytes in (free >> spare_bits << spare_bits, free):
            room, full = survey.room(tier, nbytes), work
            try:
                if relation and self.kernel.reads_sources:
                    is_repeated = self._loop is not None
                    full = survey.with_layouts(
                        work, room, relation, inputs, is_repeated, is_forecast
                    )
                plan, self._surveyed = _plan(full, room), work
                break
            except NoRoomError as error:
                if nbytes == free:
                    ledger = tier.host.ledger if error.on_host else tier.ledger
                    raise ledger.shortage(error.nbytes, error.what, error.advice) from None
        driver, strategy = _DRIVERS[plan.driver], _STRATEGIES[plan.strategy]
        self._bound = bound = driver(plan, strategy, tier, relation, self._loop, self.report)
        self.report = bound.report
        return bound


@lru_cache(maxsize=1024)
def _plan(work: Workload, room: Room) -> PassPlan:
    return planner.plan_pass(work, room, STRATEGIES, DRIVERS)
