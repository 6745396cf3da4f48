"""Source fields of which a few columns at a time stay in memory."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tiga.compiler.ir import argument
from tiga.compiler.kernel import DST, EDGE, PARAM, SRC, Kernel
from tiga.compiler.ops.views import concat
from tiga.compiler.panels import Cut, Key, Part, Step, cuts_of
from tiga.kernels.runner import Layout
from tiga.paging.passes.sources.resident import ResidentSources
from tiga.paging.planning.draft import NoRoomError, fewest_pages
from tiga.paging.planning.plan import PassPlan, Stage
from tiga.paging.planning.planner import (
    RESIDENT,
    TRANSFER_COST,
    WRITE_COST,
    Driver,
    plan_with,
    sources_shortfall,
)
from tiga.paging.planning.workload import Location, Name, Operand, Paging, Place, Room, Workload
from tiga.storage.budgets import UNLIMITED, KiB

_MOST_PANELS = 128  # the kernels that cut and join have an argument for each
_VECTOR_BYTES = 16  # rows of whole vectors straddle fewer cache lines, and have no scalar tail
_PLAIN_READ_SCRATCH = 64 * KiB  # an input that needs more is not just read
_OPERATIONS_PER_BYTE = 2  # that a kernel does in the time that reading a byte takes


class ColumnPanels(ResidentSources):
    """Its plan is a list of stages: passes of the kernels from `compiler/panels.py`.

    Each has resident sources or none, and `staged_pass.py` runs them.
    """

    name, suits = "column panels", "the edge function treats their columns apart"
    keeps_sources = False

    @classmethod
    def plan(
        cls, workload: Workload, room: Room, drivers: Sequence[type[Driver]]
    ) -> PassPlan | None:
        plans = []
        for cut in cuts_of(workload.kernel):
            if (width := _width(cut, workload, room)) and cut.keeps_products(width):
                steps = _computing_inputs_once(cut.steps(width), workload)
                plans.append(_summed_up(workload, _stages(steps, workload, room, drivers)))
        return min(plans, key=lambda plan: plan.source_bytes, default=None)


def sources_fit(stage: Workload, room: Room) -> bool:
    """By their size, whichever strategy is forced."""
    return not sources_shortfall(stage._replace(tuning=stage.tuning._replace(strategy=None)), room)


def as_stage(workload: Workload) -> Workload:
    """Where a strategy with stages is forced, each stage is forced to keep its sources."""
    tuning = workload.tuning
    return workload._replace(tuning=tuning._replace(strategy=tuning.strategy and RESIDENT))


def _width(cut: Cut, workload: Workload, room: Room) -> int:
    """Of the fewest panels that fit, as even as they can be; 0 if none do."""

    def is_too_wide(width: int) -> bool:
        panel = _workload_of(cut.folding(width, 0, is_last=True), workload)
        try:
            return width > workload.tuning.widest_panel or not sources_fit(panel, room)
        except NoRoomError:
            return True

    widest = bisect_left(range(1, cut.groups), True, key=is_too_wide)
    if widest * _MOST_PANELS < cut.groups:
        return 0
    unit = _VECTOR_BYTES // math.gcd(_VECTOR_BYTES, cut.group_bytes)
    unit = unit if widest >= 2 * unit else 1
    count = math.ceil(cut.groups / (widest - widest % unit))
    return math.ceil(cut.groups / count / unit) * unit


def _computing_inputs_once(steps: list[Step], workload: Workload) -> list[Step]:
    """With a copy of each input that every panel reads, and that is decoded or gathered then."""
    readers = Counter(key for step in steps if step.role is None for key in step.reads)
    copying, copies = [], dict[Key, Key]()
    for x in workload.operands(DST, SRC, EDGE):
        if readers[name := int(x.name)] > 2 and x.location.read_scratch > _PLAIN_READ_SCRATCH:
            row, copies[name] = argument(x.row_shape, x.dtype, DST), Part(name, None)
            copying.append(
                Step(Kernel((row,), (row,)).interned(), x.role, (name,), (copies[name],))
            )
    return copying + [x._replace(reads=tuple(copies.get(n, n) for n in x.reads)) for x in steps]


def _workload_of(step: Step, whole: Workload) -> Workload:
    locations, between = whole.inputs + whole.results, Location(Place.ELSEWHERE)
    inputs, results = (
        tuple(between if isinstance(key, Part) else locations[key] for key in keys)
        for keys in (step.reads, step.writes)
    )
    own = as_stage(whole)._replace(kernel=step.kernel, inputs=inputs, results=results)
    if step.role is None:
        return own
    paging = Paging(UNLIMITED, whole.paging.prefetch_depth)
    return own._replace(rows=whole.counts[step.role], graph=None, paging=paging)


def _stages(
    steps: Iterable[Step], whole: Workload, room: Room, drivers: Sequence[type[Driver]]
) -> list[Stage]:
    stages, plans = [], dict[Workload, PassPlan]()
    for step in steps:
        if (workload := _workload_of(step, whole)) not in plans:
            plans[workload] = plan_with(ResidentSources, drivers, workload, room)
        plan = plans[workload]
        stages.append(Stage(plan, step.reads, step.writes, _axis_to_leave_apart(step, plan)))
        room = room._replace(kernel_tier=room.kernel_tier - plan.result_bytes)
    return stages


def _axis_to_leave_apart(step: Step, plan: PassPlan) -> int | None:
    """Panels need no join that would only copy them from scratch to scratch."""
    kernel, workload = step.kernel, plan.workload
    if step.role not in (DST, EDGE) or workload.on_device or len(kernel.results) > 1:
        return None
    (result,), (location,) = kernel.results, workload.results
    is_only_join = result.op is concat and result.args == kernel.inputs and not kernel.totals
    is_of_panels = all(isinstance(key, Part) for key in step.reads)
    is_scratch = location.place in (Place.NEW, Place.NEW_SCRATCH) and not plan.result_bytes
    return 1 + result.attr if is_only_join and is_of_panels and is_scratch else None


def _summed_up(workload: Workload, stages: Sequence[Stage]) -> PassPlan:
    """The plan of the whole pass. Its pages are those of the first panel."""
    panel = next(stage.plan for stage in stages if stage.plan.workload.graph)
    results = nbytes = footprint = 0
    kept = set[Name]()
    plans = [stage.plan for stage in stages if stage.left_apart_on is None]
    for plan, reads, writes, _ in stages:
        nbytes = max(nbytes, results + plan.nbytes)
        footprint = max(footprint, results + plan.footprint)
        results += plan.result_bytes
        numbered = enumerate(writes, len(reads))
        kept.update(key for n, key in numbered if n in plan.in_memory and isinstance(key, int))
    is_band = panel.layout is Layout.BAND
    cost = sum(_cost_of(x.workload, is_band) + _cost_of_transfers(x) for x in plans)
    sources = sum(x.nbytes for x in workload.operands(SRC))
    return replace(
        panel,
        workload=workload,
        strategy=ColumnPanels.name,
        in_memory=frozenset(kept),
        nbytes=nbytes,
        result_bytes=results,
        footprint=footprint,
        source_bytes=sources + cost - _cost_of(workload, is_band),
        scratch_bytes=_most_scratch(stages),
        stages=tuple(stages),
    )


def _most_scratch(stages: Sequence[Stage]) -> int:
    last_reader = {key: stage for stage in stages for key in stage.reads}
    parts, most = dict[Key, int](), 0
    for stage in stages:
        results = stage.plan.workload.operands(DST, SRC, EDGE, PARAM)[len(stage.reads) :]
        written = zip(stage.writes, results, strict=True)
        parts.update((key, x.nbytes) for key, x in written if isinstance(key, Part))
        most = max(most, sum(parts.values()))
        parts = {key: nbytes for key, nbytes in parts.items() if last_reader.get(key) is not stage}
    return most


def _cost_of(workload: Workload, is_band: bool) -> int:
    """Of going once through all of a pass's arrays and edges, in bytes read."""
    arrays: list[Operand] = workload.operands(DST, SRC, EDGE)
    if workload.graph and not is_band:
        arrays += map(workload.vector, ("offsets", "columns"))
    moved = sum(x.nbytes * (WRITE_COST if x.is_result else 1) for x in arrays)
    return moved + workload.edges * workload.kernel.cost // _OPERATIONS_PER_BYTE


def _cost_of_transfers(plan: PassPlan) -> int:
    pages = fewest_pages(plan.workload, plan.size.rows, plan.size.edges)
    return int(pages * len(plan.streams) * TRANSFER_COST)
