"""The one interpreter: a program, bound to an expression's nodes, runs step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tiga.compiler.implicit import require
from tiga.compiler.ir import Node, Op
from tiga.dtypes import CPU
from tiga.paging.execution.program import Program, Step
from tiga.paging.execution.steps import KernelStep, run_routine
from tiga.paging.outputs import Output
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.passes.reports import PassReport
from tiga.paging.routines.views import VIEWS
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.rows import RowSource


@dataclass
class Run:
    """What computing a value did. A step that a loop repeats is listed once."""

    backend: str
    expression: Sequence[Node]  # a copy that keeps no data alive
    steps: list[str] = field(default_factory=list)
    passes: list[PassReport] = field(default_factory=list)
    seconds: float = 0.0
    saved_bytes: int = 0
    reports: dict[int, PassReport | None] = field(default_factory=dict)  # by a result's serial


def _require(node: Node, inputs: list[RowSource], run: Run) -> list[RowSource]:
    value, *verdict = inputs
    require.check(node.attr[0], *(each.whole() for each in verdict))
    return [value]


BUNDLES: dict[Op, Callable[[Node, list[RowSource], Run], list[RowSource]]] = {require: _require}
"""For each bundle but a message: all of its results, from the values of its arguments."""


class BoundProgram:
    """`values` has each node's value, from when it is computed until its last reader starts.

    A subclass says where results go.
    """

    def __init__(
        self, program: Program, nodes: Sequence[Node], run: Run, loop: LoopCache | None = None
    ) -> None:
        self.program, self.run, self.loop = program, run, loop
        self.nodes: list[Any] = list(nodes)
        self.values: list[Any] = [None] * len(nodes)
        self.kernels: dict[int, KernelStep] = {}  # by the step's first result

    def output(self, number: int, inputs: Sequence[RowSource]) -> Output:
        """Where the node's value is to be written, by a step that has these `inputs`."""
        node = self.nodes[number]
        return Output(node.shape, node.dtype, device=node.device or CPU)

    def run_step(self, step: Step, memory: BufferManager) -> list[RowSource | None]:
        """Returns the value of each output, or None if that has gone to a file."""
        values, first = self.values, self.nodes[step.outputs[0]]
        inputs = list(map(values.__getitem__, step.inputs))
        for number in step.finishes:  # now, so that a loop can let go of its first state
            values[number] = None
        results: list[RowSource | None] = []
        if step.is_view:
            results.append(None if None in inputs else VIEWS[first.op](first, inputs))
        elif step.bundle is not None:
            self._note(step, None)
            every = self.run_bundle(self.nodes[step.bundle], inputs)
            results += [every[self.nodes[number].attr] for number in step.outputs]
        else:
            outputs = []
            for number in step.outputs:
                outputs.append(self.output(number, inputs))
            if step.kernel:
                bound = self.kernels.get(step.outputs[0]) or self.bind(step, memory)
                report: PassReport | None = bound.run(inputs, outputs)
            else:
                report = run_routine(first, inputs, outputs[0], memory)
            if first.serial not in self.run.reports:
                self._note(step, report)
            for output in outputs:
                results.append(output.value)
        for number, value in zip(step.outputs, results, strict=True):
            if number not in step.finishes:
                values[number] = value
        return results

    def run_bundle(self, node: Node, inputs: list[RowSource]) -> list[RowSource]:
        return BUNDLES[node.op](node, inputs, self.run)

    def bind(self, step: Step, memory: BufferManager) -> KernelStep:
        traversal = self.nodes[step.messages[0]].attr.traversal if step.messages else None
        bound = self.kernels[step.outputs[0]] = KernelStep(step, traversal, memory, self.loop)
        # A loop inside another is bound anew in each outer turn, and counts on in the same report.
        bound.kernel_pass.report = self.run.reports.get(self.nodes[step.outputs[0]].serial)
        return bound

    def _note(self, step: Step, report: PassReport | None) -> None:
        run, first = self.run, self.nodes[step.outputs[0]]
        if first.serial not in run.reports:
            run.reports[first.serial] = report
            named = first if step.bundle is None else self.nodes[step.bundle]
            run.steps.append("kernel" if step.kernel else named.op.name)
            run.passes += [report] if report else []
            for number in step.messages:
                if observer := self.nodes[number].attr.observer:
                    observer(report)
