"""What a program can tell about its calls: the plan, the schedule, the code and the cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from tiga.compiler.ir import Node
from tiga.compiler.kernel import BLOCK_EDGES, SRC
from tiga.kernels.runner import BAND_ROWS, Layout
from tiga.messages.artifacts import Artifacts
from tiga.paging.execution.forecast import forecast
from tiga.paging.passes.drivers.side_by_side import SideBySide
from tiga.paging.passes.reports import PassReport
from tiga.paging.passes.sources.used import OnlyUsedSources
from tiga.paging.planning.plan import PassPlan
from tiga.storage.budgets import format_bytes

NOT_RUN = "forward, not run yet"
_MOST_PASSES = 16  # kept for one call, whose backward may run any number of times
_PROVIDERS = {"cpu-c": "cc", "cuda-triton": "triton", "python-oracle": "numpy"}


@dataclass(frozen=True)
class AnalysisFinding:
    """One thing that the planner decided or measured. `explain()` prints these."""

    stage: str
    disposition: Literal["accepted", "rejected", "warning", "unknown", "remark"]
    message: str
    resource: str | None = None
    target_contract: str | None = None
    estimate: int | None = None
    suggested_action: str | None = None

    def __str__(self) -> str:
        action = f". {self.suggested_action}" if self.suggested_action else ""
        return f"{self.stage}: {self.message}{action}"


@dataclass(frozen=True)
class MachineSchedule:
    """How one pass was divided: its layout, the size of its tiles, its threads and read-ahead."""

    family: str
    row_tile: int
    neighbor_tile: int
    subgroups: int
    pipeline_stages: int
    resources: tuple[str, ...]
    roles: tuple[str, ...]
    handoffs: tuple[tuple[str, str], ...]
    instruction_classes: tuple[str, ...]


@dataclass(eq=False)
class Observer:
    """Collects the passes of one call, forward and backward, as they run."""

    reports: list[tuple[str, PassReport]] = field(default_factory=list)
    direction: str = "forward"

    def __call__(self, report: PassReport) -> None:
        self.reports.append((self.direction, report))
        del self.reports[1:-_MOST_PASSES]

    @property
    def backward(self) -> Observer:
        return Observer(self.reports, "backward")


@dataclass(eq=False)
class CompiledVariant:
    """One specialization of a program, as its latest call ran it or is going to."""

    name: str
    graph: str
    expression: list[Node]
    observer: Observer
    results: Sequence[Callable[[], Node | None]]  # weak references
    for_caller: bool = False  # they go to Torch tensors

    def _passes(self, counted: bool = False) -> list[tuple[str, PassReport]]:
        """As they ran, or else as the forward pass would if its results were computed now."""
        roots = [node for each in self.results if (node := each()) is not None]
        if self.observer.reports or not roots:
            return self.observer.reports
        planned = forecast(roots, counted, self.for_caller)
        return [(NOT_RUN, report) for observers, report in planned if self.observer in observers]

    @property
    def backend(self) -> str:
        return next((report.build.backend for _, report in self._passes()), "none")

    @property
    def provider(self) -> str:
        return _PROVIDERS.get(self.backend, self.backend)

    @property
    def lowering(self) -> str:
        return next((report.plan.layout.value for _, report in self._passes()), "none")

    @property
    def passes(self) -> tuple[str, ...]:
        return ("trace", "fuse", "plan", "render") if self.observer.reports else ("trace",)

    @property
    def artifacts(self) -> Mapping[str, str]:
        """The text of each stage of the forward pass."""
        return Artifacts(self.expression, [report for _, report in self._passes()[:1]])

    @property
    def diagnostics(self) -> tuple[AnalysisFinding, ...]:
        return tuple(each for each_pass in self._passes(True) for each in findings_of(*each_pass))

    @property
    def schedules(self) -> tuple[MachineSchedule, ...]:
        return tuple(each for _, report in self._passes() for each in _schedules(report))

    def explain(self) -> str:
        return "\n".join([f"{self.name} on {self.graph}", *(f"  {x}" for x in self.diagnostics)])


def findings_of(stage: str, report: PassReport) -> list[AnalysisFinding]:
    plan, size, build = report.plan, report.plan.size, report.build
    note = partial(AnalysisFinding, stage)
    across = ", over the transpose" * report.transposed
    built = f"compiled in {build.compile_ms:.0f} ms" if build.compile_ms else "nothing compiled"
    is_beside = plan.driver == SideBySide.name
    at_once = f"{size.slots} side by side" if is_beside else f"{size.slots - 1} read ahead"
    findings = [
        note(
            "warning" if plan.advice else "accepted",
            f"plan: {plan.strategy}{across}, because {plan.reason}",
            resource="ram",
            suggested_action=plan.advice,
        ),
        note(
            "remark",
            f"{report.pages} pages of up to {size.rows} rows and {size.edges} edges, "
            f"{at_once}, {report.split_rows} rows split",
            estimate=report.pages,
        ),
        note("remark", f"memory: {_memory_of(plan)}", resource="ram", estimate=plan.nbytes),
        note(
            "remark",
            f"bytes to move: {format_bytes(report.bytes_read)} read, "
            f"{format_bytes(report.bytes_written)} written",
            resource="nvme",
            estimate=report.bytes_read + report.bytes_written,
        ),
        note(
            "remark",
            f"backend {build.backend}, {report.plan.allowance.threads} threads, {built}",
            target_contract=build.backend,
        ),
    ]
    if plan.strategy == OnlyUsedSources.name:
        used, sources = plan.workload.used_sources, plan.workload.counts[SRC]
        findings.append(note("remark", f"{used} of the {sources} sources are in use"))
    if (panels := sum(bool(each.plan.workload.graph) for each in plan.stages)) > 1:
        findings.append(note("remark", f"{panels} panels, each a pass over the edges"))
    if plan.scratch_bytes:
        text = f"scratch for the source fields: up to {format_bytes(plan.scratch_bytes)}"
        findings.append(note("remark", text, resource="nvme", estimate=plan.scratch_bytes))
    if report.edge_scratch:
        text = f"edge-sized scratch: {format_bytes(report.edge_scratch)}"
        findings.append(note("remark", text, resource="nvme", estimate=report.edge_scratch))
    if report.plan.workload.kernel.pruning and report.plan.layout is Layout.BAND:
        findings.append(
            note("accepted", f"{report.pruned_tiles} tiles pruned", estimate=report.pruned_tiles)
        )
    elif report.plan.workload.kernel.pruning:
        why = (
            "pruning needs a dense or triangular graph and resident sources, so the result is exact"
        )
        findings.append(note("rejected", why))
    if any(report.seconds.values()):
        times = ", ".join(
            f"{1e3 * seconds:.1f} ms {what}" for what, seconds in report.seconds.items()
        )
        findings.append(note("remark", f"time: {times}"))
    return findings


def _memory_of(plan: PassPlan) -> str:
    parts = {"in buffers": plan.nbytes - plan.result_bytes, "in results": plan.result_bytes}
    return ", ".join(f"{format_bytes(nbytes)} {where}" for where, nbytes in parts.items())


def _schedules(report: PassReport) -> list[MachineSchedule]:
    """That of the pass or, on a GPU, one for each kernel that it launched."""
    reads_ahead = report.plan.size.slots > 1
    is_vector = math.prod(node.size for node in report.plan.workload.kernel.states) > 1
    whole = MachineSchedule(
        family=report.plan.layout.value,
        row_tile=BAND_ROWS if report.plan.layout is Layout.BAND else report.plan.size.rows,
        neighbor_tile=BLOCK_EDGES,
        subgroups=report.plan.allowance.threads,
        pipeline_stages=report.plan.size.slots,
        resources=("page slots", "source fields")
        if report.plan.workload.kernel.reads_sources
        else ("page slots",),
        roles=("reader", "kernel") if reads_ahead else ("kernel",),
        handoffs=(("reader", "kernel"),) * reads_ahead,
        instruction_classes=("scalar", "simd") if is_vector else ("scalar",),
    )
    return [
        replace(whole, family=x.family, row_tile=x.rows, neighbor_tile=x.edges, subgroups=x.warps)
        for x in report.build.schedules
    ] or [whole]
