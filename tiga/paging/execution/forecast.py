"""The plans that computing an expression would follow, without computing it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tiga.compiler.ir import Node
from tiga.dtypes import CPU, Array
from tiga.paging.execution.interpreter import BoundProgram, Run
from tiga.paging.execution.pending import Pending
from tiga.paging.execution.records import value_of
from tiga.paging.outputs import Output, fit_the_caller
from tiga.paging.passes.reports import PassReport
from tiga.paging.routines.views import is_slow_to_read
from tiga.storage import shares
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.ledger import lock
from tiga.storage.rows import RowSource


class _Future(RowSource):
    """Stands for a value that an earlier step would compute, or for the caller's array."""

    resident = False

    def __init__(self, like: Node | RowSource | Output, resident: bool, lent: bool = False) -> None:
        self.shape, self.dtype, self.resident, self.lent = like.shape, like.dtype, resident, lent

    def read(self, start: int, out: Array) -> None:
        out[...] = 0


def forecast(
    roots: Sequence[Node], counted: bool, for_caller: bool = False
) -> list[tuple[list[Any], PassReport]]:
    """Each pass over a graph with its observers, if the roots were realized now.

    With `for_caller` they would be written to the caller's own arrays, and if they are too large
    to hold, to files. It assumes that no step evicts what a later one reads.
    """
    with lock:
        pending = Pending(roots)
        expression, found = pending.expression, []
        bound = BoundProgram(pending.program, expression.nodes, Run("none", ()))
        nodes, values = bound.nodes, bound.values
        for node in expression.given:
            values[expression.number[node]] = value_of(node)
        final = {n for root in roots for n in pending.viewed(root, only_reshaped=for_caller)}
    for step in pending.program.steps:
        scope = pending.scopes[step.scope]
        assert scope
        with Job(scope, step.nbytes, "planning"):
            given = {values[n] for n in step.inputs}
            made = [x for x in given if isinstance(x, _Future) and x.resident and not x.lent]
            free = scope.memory.available() - sum(x.nbytes for x in made)
            for n in step.inputs:
                if values[n] is not None and is_slow_to_read(values[n]):  # the run would copy it
                    values[n] = _Future(values[n], values[n].nbytes <= shares.RESULT(free))
            if step.is_view:
                bound.run_step(step, scope.memory)
                continue
            inputs, results = [values[n] for n in step.inputs], [nodes[n] for n in step.outputs]
            in_memory = [x.nbytes <= shares.RESULT(free) for x in results]
            if step.kernel:
                outputs = [Output(x.shape, x.dtype, device=x.device or CPU) for x in results]
                wanted = [x for n, x in zip(step.outputs, outputs, strict=True) if n in final]
                for output in wanted:
                    output.held = not for_caller
                is_lent = for_caller and fit_the_caller(roots, scope.memory)
                if is_lent or sum(x.bytes_to_hold for x in wanted) > free:  # it has to be saved
                    for output in wanted:
                        output.sink = _Future(output, is_lent, lent=is_lent)  # type: ignore[assignment]
                kernel_step = bound.bind(step, scope.memory)
                kernel_step.prepare(inputs)
                is_counted = counted and bool(step.messages)
                report = kernel_step.kernel_pass.forecast(inputs, outputs, free, is_counted)
                in_memory = [len(inputs) + n in report.plan.in_memory for n in range(len(results))]
                if step.messages:
                    found.append(([nodes[n].attr.observer for n in step.messages], report))
            for number, node, is_there in zip(step.outputs, results, in_memory, strict=True):
                values[number] = _Future(node, is_there)
    return found
