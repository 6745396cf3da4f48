"""A bound region whose steps were each one launch, made again on other arrays.

On a small graph, the way from a step down to its launch takes several times as long as the kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, cast

from tiga.kernels.c.runner import CRunner
from tiga.kernels.runner import Layout, Page
from tiga.paging.execution.program import Step
from tiga.paging.execution.regions import BoundRegion
from tiga.paging.execution.steps import KernelStep
from tiga.paging.passes.bound import BoundPass
from tiga.paging.passes.drivers.one_page import OnePage
from tiga.paging.passes.reports import PassReport
from tiga.storage.memory.scope import ExecutionScope
from tiga.storage.rows import InMemory, RowSource


class _Launch:
    def __init__(self, step: Step, kernel_step: KernelStep, bound: BoundPass) -> None:
        self.numbers, self.kernel_step = (*step.inputs, *step.outputs), kernel_step
        self._inputs, self._bound = len(step.inputs), bound
        self._repeat: Callable[[Sequence[Any]], None] | None = None

    def run(self, graph: Sequence[Any], arrays: list[Any]) -> PassReport:
        """`arrays` are its inputs, then its outputs."""
        started, kernel_step = perf_counter(), self.kernel_step
        for index in kernel_step.reordered:
            arrays[index] = arrays[index].take(graph[2], 0, None, "clip")
        topology: Sequence[Any] = graph[:2] or [None, None]
        if self._repeat is None:
            inputs, outputs = arrays[: self._inputs], arrays[self._inputs :]
            page = Page(self._bound.plan.size.rows, inputs, outputs, *topology)
            self._repeat = cast(CRunner, self._bound.runner).repeater(page)
        self._repeat([*topology, *arrays])
        report = kernel_step.kernel_pass.end_report()
        report.pages, report.seconds["computing"] = 1, perf_counter() - started
        return kernel_step.with_transpose(report)


class Replay:
    def __init__(self, region: BoundRegion, launches: Sequence[_Launch]) -> None:
        self._numbers, self._launches = (*region.arguments, *region.program.results), launches

    @classmethod
    def of(cls, region: BoundRegion) -> Replay | None:
        """After a run. None unless each step needed no memory, and wrote only results."""
        launches, unwritten = [], list(region.program.results)
        for step in region.program.steps:
            kernel_step = region.kernels.get(step.outputs[0])
            bound = kernel_step and kernel_step.kernel_pass.bound
            if not (kernel_step and bound and _is_one_launch(bound)):
                return None
            if not set(unwritten).issuperset(step.outputs):
                return None
            for number in step.outputs:
                unwritten.remove(number)
            launches.append(_Launch(step, kernel_step, bound))
        return None if unwritten else cls(region, launches)

    def __call__(
        self,
        stores: Sequence[RowSource],
        scope: ExecutionScope,
        observer: Callable[[PassReport], None],
    ) -> bool:
        """`stores` are the arguments, then the sinks. False if an array is not in memory."""
        values: dict[int | None, Any] = {}
        for number, store in zip(self._numbers, stores, strict=True):
            if number is not None:
                values[number] = array = store.view() if isinstance(store, InMemory) else None
                if array is None:
                    return False
        with scope.memory.workspace("a repeated call") as work:
            graphs = []
            for launch in self._launches:
                graphs.append(graph := work.pin_all(launch.kernel_step.graph_arrays))
                if any(x is None for x in graph):
                    return False
            for launch, graph in zip(self._launches, graphs, strict=True):
                report = launch.run(graph, list(map(values.__getitem__, launch.numbers)))
                if graph:
                    observer(report)
        return True


def _is_one_launch(bound: BoundPass) -> bool:
    """Of compiled C, which takes an array's address whatever its shape."""
    plan, runner = bound.plan, bound.runner
    needs_memory = plan.buffers or plan.allowance.nbytes or runner.kernel.totals
    is_plain = runner.is_compiled_c and plan.layout is not Layout.BAND and not runner.kernel.pruning
    return isinstance(bound, OnePage) and is_plain and plan.size.rows > 0 and not needs_memory
