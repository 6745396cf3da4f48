"""The planner: of the plans that fit, it takes the one that costs the least."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from tiga.compiler.kernel import DST, EDGE, PARAM, SRC
from tiga.dtypes import NumpyDType
from tiga.kernels.runner import Layout
from tiga.paging.planning.draft import Draft, NoRoomError, Offer, PageCost
from tiga.paging.planning.plan import PageSize, PassPlan
from tiga.paging.planning.workload import Operand, Room, Workload
from tiga.storage import shares
from tiga.storage.budgets import KiB, MiB, format_bytes
from tiga.storage.strided import SMALLEST_GAP

RESIDENT = "resident sources"
OFFSET_BYTES = 17  # for each row: the window that offsets are read into, its check, the page's copy

# Costs are counted in bytes read.
WRITE_COST = 2  # of a byte: the system finds a new page for it, and a disk writes more slowly
TRANSFER_COST = SMALLEST_GAP  # of a read or a write, however short


class Strategy(ABC):
    """A way to bring source fields to the edges. These are the parts that the planner needs."""

    name: ClassVar[str]
    keeps_sources: ClassVar[bool] = False  # whole in memory, so that its pages are independent
    reorders_edges: ClassVar[bool] = False
    result_share: ClassVar[shares.Share] = shares.RESULT
    suits: ClassVar[str] = ""  # what kind of graph it is the best for

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return True

    @classmethod
    def layout_for(cls, workload: Workload) -> tuple[Layout, NumpyDType]:
        """How its pages list their edges, and the type of the columns."""
        assert workload.graph
        return Layout.CSR, workload.graph.columns.dtype

    @classmethod
    @abstractmethod
    def buffers(cls, draft: Draft) -> None:
        """Add the memory that it needs."""

    @classmethod
    @abstractmethod
    def topology(cls, draft: Draft) -> list[Operand]:
        """Add the buffers that pages are cut with, and return the graph's arrays that stream."""

    @classmethod
    def fewest_rows(cls, workload: Workload) -> int:
        """The shortest page that is worth having. Room for it comes before keeping arrays."""
        return 2

    @classmethod
    def pages(cls, draft: Draft, offer: Offer) -> PageSize | None:
        """The size of its pages, or None if it cannot take up the driver's offer."""
        return draft.pages(offer)

    @classmethod
    @abstractmethod
    def cost(cls, draft: Draft, size: PageSize) -> int:
        """Of bringing the source fields to the edges, in bytes read."""

    @classmethod
    def scratch(cls, draft: Draft, size: PageSize) -> int:
        """The most bytes that it would have on disk."""
        return 0

    @classmethod
    def plan(
        cls, workload: Workload, room: Room, drivers: Sequence[type[Driver]]
    ) -> PassPlan | None:
        """With the first driver that suits it. None if the strategy cannot do this pass."""
        return plan_with(cls, drivers, workload, room)


class Driver(ABC):
    """A way to take pages through the kernel. This is the part that the planner needs."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def pages(cls, draft: Draft, strategy: type[Strategy]) -> PageSize | None:
        """Complete the draft, and size its pages. None if this driver does not suit the pass."""


def plan_pass(
    workload: Workload,
    room: Room,
    strategies: Sequence[type[Strategy]],
    drivers: Sequence[type[Driver]],
) -> PassPlan:
    """Of equal plans, the earlier strategy's wins."""
    shortfall = sources_shortfall(workload, room)
    plans: list[tuple[PassPlan, type[Strategy]]] = []
    failures, sources_fit = [], not shortfall
    for strategy in strategies:
        # Sources that fit are always kept, and those that do not fit cannot be.
        if strategy.keeps_sources == sources_fit and strategy.applies(workload):
            try:
                plan = strategy.plan(workload, room, drivers)
            except NoRoomError as failure:
                failures.append(failure)
                continue
            if plan and (not plan.scratch_bytes or plan.disk_bytes <= workload.disk):
                plans.append((plan, strategy))
    plans.sort(
        key=lambda each: (each[0].strategy != workload.tuning.strategy, each[0].source_bytes)
    )
    if not plans:
        smallest = min(failures, key=lambda failure: failure.nbytes)
        if shortfall and not smallest.on_host:
            enough = _enough(workload, room, shortfall)
            smallest.advice = f"Raise the budget; with {enough} the source fields stay in memory"
        raise smallest
    if sources_fit:
        return plans[0][0]
    return _best_allowed(plans, _enough(workload, room, shortfall))


def sources_shortfall(workload: Workload, room: Room) -> int:
    """How much more room would let the source fields stay in memory; 0 if they can."""
    if not (sources := workload.operands(SRC)) or not any(x.nbytes for x in sources):
        return 0
    if workload.tuning.strategy:
        return int(workload.tuning.strategy != RESIDENT)
    draft = Draft(workload, room, Layout.CSR, sources[0].dtype)
    for x in (*workload.operands(PARAM), *sources):
        draft.load(x)
    least = unpinned_cost(workload).least(workload)
    if copied := sum(x.nbytes for x in sources if x.name not in draft.in_memory):
        least = max(2 * least, shares.LEFT_FOR_PAGES(draft.left + copied))
    return max(least - draft.left, 0)


def unpinned_cost(workload: Workload) -> PageCost:
    """Of a page whose arrays all go through buffers."""
    streams = workload.operands(DST, EDGE)
    if workload.graph and workload.kernel.reads_sources:
        streams.append(workload.vector("columns"))
    row, edge = (sum(x.row_bytes for x in streams if x.role == role) for role in (DST, EDGE))
    fixed = sum(x.location.read_scratch for x in streams)
    if workload.graph:
        row, fixed = row + OFFSET_BYTES, fixed + workload.graph.offsets.location.read_scratch
    return PageCost(row, edge, 0 if workload.on_device else fixed)


def plan_with(
    strategy: type[Strategy], drivers: Sequence[type[Driver]], workload: Workload, room: Room
) -> PassPlan:
    for driver in drivers:
        draft = Draft(workload, room, *strategy.layout_for(workload))
        if size := driver.pages(draft, strategy):
            break
    assert size, "the last drivers suit any pass"
    buffers = [each for each in draft.buffers if not draft.is_apart(each.on_host)]
    nbytes = sum(each.nbytes(size) for each in buffers) + draft.result_bytes
    nbytes += draft.allowance.nbytes
    sources = _source_fields(workload)
    return PassPlan(
        workload,
        strategy.name,
        driver.name,
        draft.layout,
        draft.index_dtype,
        size,
        frozenset(draft.in_memory),
        frozenset(draft.on_host),
        frozenset(draft.copied),
        tuple(draft.streams),
        tuple(draft.buffers),
        draft.allowance,
        draft.staging,
        nbytes,
        draft.result_bytes,
        footprint=nbytes + sum(pinned for _, pinned in draft.pinned),
        source_bytes=strategy.cost(draft, size),
        scratch_bytes=strategy.scratch(draft, size),
        reason=f"{sources} fit" if workload.kernel.reads_sources else "there are no source fields",
    )


def _best_allowed(plans: Sequence[tuple[PassPlan, type[Strategy]]], enough: str) -> PassPlan:
    """Of plans whose sources are not resident, best first: the first that the reducer allows."""
    (plan, best), workload = plans[0], plans[0][0].workload
    too_large = f"{_source_fields(workload)} do not fit"
    if not best.reorders_edges or may_reorder(workload):
        return replace(plan, reason=f"{too_large}, and {best.suits}")
    why = "deterministic" if workload.deterministic else "not associative and commutative"
    reason = f"{too_large}, and the reducer is {why}, which rules out {best.name}"
    tier = "device" if workload.on_device else "RAM"
    advice = f"A {tier} budget of {enough} would keep the source fields in memory"
    for plan, strategy in plans:
        if not strategy.reorders_edges:
            return replace(plan, reason=reason, advice=advice)
    raise MemoryError(f"{reason}, the only plan that fits. {advice}")


def may_reorder(workload: Workload) -> bool:
    return workload.kernel.takes_edges_in_any_order and not workload.deterministic


def _source_fields(workload: Workload) -> str:
    return f"the source fields ({format_bytes(sum(x.nbytes for x in workload.operands(SRC)))})"


def _enough(workload: Workload, room: Room, shortfall: int) -> str:
    """A budget under which the source fields would stay in memory, as `tg.execution` takes it."""
    needed = room.limit + shortfall
    needed += min(needed // 6, shares.LEFT_FOR_PAGES.most)  # that share grows with the budget
    needed += needed // 16  # and so does the scratch of their readers
    return f"{-(-needed // MiB)}MiB" if needed > 8 * MiB else f"{-(-needed // KiB)}KiB"
