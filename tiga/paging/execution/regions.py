"""A region as a function of values, for whatever repeats: loops, solves and prepared calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tiga.compiler.expression import Expression
from tiga.compiler.ir import Region
from tiga.dtypes import CPU
from tiga.kernels.backends import chosen_backend
from tiga.paging.execution.in_place import overwritten, private_values
from tiga.paging.execution.interpreter import BoundProgram, Run
from tiga.paging.execution.program import program_of, widest_row
from tiga.paging.outputs import Output
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.passes.reports import PassReport
from tiga.paging.routines.views import in_reading_order
from tiga.storage.memory.pool import SMALLEST_POOLED
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSink, RowSource
from tiga.storage.strided import copy_rows, underlying


class BoundRegion(BoundProgram):
    """It is fused and planned once, under the current scope, and then called with any values.

    Its results are also written to `sinks`, if there are any.
    """

    def __init__(
        self, region: Region, run: Run, loop: LoopCache | None = None, sinks: Sequence[RowSink] = ()
    ) -> None:
        expression, scope = Expression(region.results, lambda _: False), current_scope()
        program = program_of(expression, widest_row(scope))
        super().__init__(program, expression.nodes, run, loop)
        self.arguments = list(map(expression.number.get, region.arguments))  # None: it is not read
        self._memory = scope.memory
        self.write_to(sinks)
        self._made = {x for step in program.steps if step.kernel for x in step.outputs}
        self._overwritten: dict[int, int] = {}
        # Blocks too small for the pool are used again, since making one is much of a small step.
        self._small: set[int] = set()
        self._spare: dict[object, RowSource] = {}
        self.reuse_memory(carried=0)

    def write_to(self, sinks: Sequence[RowSink]) -> None:
        self._sinks = list[Any](sinks)
        self._sink_of = dict(zip(self.program.results, sinks, strict=False))

    def reuse_memory(self, carried: int) -> None:
        """From now on the first `carried` arguments are its own last results, and are given up."""
        private = private_values(self.program, self.arguments[:carried])
        self._small = {number for number in private if self.nodes[number].nbytes < SMALLEST_POOLED}
        if chosen_backend().works_in_place:
            self._overwritten = overwritten(self.program, self.nodes, private)

    def __call__(self, arguments: list[RowSource]) -> list[RowSource]:
        """It empties `arguments`, so that each is freed after its last use."""
        values = self.values
        for place, number in enumerate(self.arguments):
            if number is not None:
                values[number] = arguments[place]
        arguments.clear()
        try:
            for step in self.program.steps:
                spent = list(map(values.__getitem__, self._small.intersection(step.finishes)))
                self.run_step(step, self._memory)
                for block in spent:
                    if block is not None and block not in values:
                        self._spare[block.shape, block.dtype] = block
            results = list(map(values.__getitem__, self.program.results))
        finally:
            values[:] = [None] * len(values)
        for place, number in enumerate(self.program.results):
            if number not in self._made:
                results[place] = in_reading_order(results[place])
        for result, sink in zip(results, self._sinks, strict=False):
            if result is not sink and underlying(result) is not sink:
                copy_rows(result, sink)
        return results

    def run_once(
        self,
        arguments: list[RowSource],
        sinks: Sequence[RowSink],
        observer: Callable[[PassReport], None],
    ) -> None:
        """A call that is reported by itself, and of which only the plans stay."""
        self.write_to(sinks)
        try:
            self(arguments)
        finally:
            self._sinks, self._sink_of, self._spare = [], {}, {}
        for step in self.kernels.values():
            report = step.kernel_pass.end_report()
            if step.kernel_pass.traversal:
                observer(report)

    def output(self, number: int, inputs: Sequence[RowSource]) -> Output:
        node, place = self.nodes[number], self._overwritten.get(number)
        output = Output(node.shape, node.dtype, False, self._sink_of.get(number))
        output.device = node.device or CPU
        if place is not None:
            output.replaces = inputs[place]
        elif number in self._made and output.device is CPU:
            output.replaces = self._spare.pop((node.shape, node.dtype), None)
        return output
