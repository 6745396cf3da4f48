"""Giving nodes their values. Each step runs as a job under the scope that built its result."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tiga.borrowed import uninterrupted
from tiga.compiler.control import Loop
from tiga.compiler.ir import Bundle, Node, communicates, ordered
from tiga.compiler.message import message
from tiga.compiler.printing import outline_of
from tiga.dtypes import CPU
from tiga.kernels.backends import chosen_backend
from tiga.paging.execution import loops  # noqa: F401  (it adds to BUNDLES)
from tiga.paging.execution.interpreter import BoundProgram, Run
from tiga.paging.execution.pairs import Pairwise
from tiga.paging.execution.pending import Pending
from tiga.paging.execution.program import Step, widest_row
from tiga.paging.execution.records import has_value, record, remember, value_of
from tiga.paging.outputs import Output
from tiga.paging.routines.tall import Product
from tiga.paging.routines.views import in_reading_order
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.scope import ExecutionScope, current_scope
from tiga.storage.rows import RowSink, RowSource, Window
from tiga.storage.strided import copy_rows, underlying

_BYTES_PER_EDGE = 8


@uninterrupted
def realize(
    roots: Sequence[Node], sinks: Mapping[Node, RowSink] | None = None, hold: bool = True
) -> None:
    """Give each root its value or, if it has a sink, write it there.

    Unless it is to `hold` them for the user, the values may go to disk under any eviction policy.
    """
    if None in map(value_of, roots):
        work = _Realization(roots, sinks or {}, hold)
        if work.program.gathers_wide_rows and _reduce_pairs(roots, hold, sinks or {}):
            del work
            realize(roots, sinks, hold)
        else:
            work.run_all()
        return
    for root, sink in (sinks or {}).items():
        _copy(value_of(root), sink, record(root).scope or current_scope())


@uninterrupted
def readable(node: Node) -> RowSource:
    """The node's value, in a layout that can be read from start to end."""
    realize([node])
    with Job(record(node).scope or current_scope(), node.nbytes):
        return in_reading_order(value_of(node))


def _reduce_pairs(roots: Sequence[Node], hold: bool, sinks: Mapping[Node, RowSink]) -> bool:
    """Compute what reduces gathered rows by a pass over their indices. Whether there was any."""
    if communicates(roots, has_value):  # the ranks' sizes differ, and their order must not
        return False
    found = False
    for node in ordered(roots, has_value):
        scope = record(node).scope or record(roots[0]).scope or current_scope()
        if has_value(node) or not (pairwise := Pairwise(node, widest_row(scope))):
            continue
        with Job(scope, node.args[0].nbytes, "pairing indices"):
            realize(pairwise.inputs, hold=False)
            same = pairwise.as_pass()
            realize([same], hold=hold and node in roots and node not in sinks)
        record(node).report, found = record(same).report, True
        remember(node, value_of(same))
    return found


def _copy(value: RowSource, sink: RowSink, scope: ExecutionScope) -> None:
    with Job(scope, value.nbytes):
        copy_rows(value if isinstance(value, Block) else in_reading_order(value), sink)


class _Realization(BoundProgram):
    """Remembers what it computes, and writes straight to a sink where it can."""

    def __init__(self, roots: Sequence[Node], sinks: Mapping[Node, RowSink], hold: bool) -> None:
        self._started = time.perf_counter()
        with lock:
            pending = Pending(roots)
            expression, backend = pending.expression, chosen_backend(roots[0].device or CPU).backend
            run = Run(backend, outline_of(expression))
            super().__init__(pending.program, expression.nodes, run)
            for node in expression.given:
                self.values[expression.number[node]] = value_of(node)
            self._held: set[int] = set()
            self._sinks: dict[int, Any] = {}
            self._direct: dict[int, int] = {}  # the roots that these nodes can be written as
            for root in roots:
                if root in sinks:
                    # A reshape moves no element, so what it reshapes can go straight to the sink.
                    chain = pending.viewed(root, only_reshaped=True)
                    self._sinks[chain[0]], self._direct[chain[-1]] = sinks[root], chain[0]
                elif hold:
                    self._held.update(pending.viewed(root))
        self._roots, self._scopes = set(map(expression.number.get, roots)), pending.scopes
        self._passing: set[int] = set()  # what a loop starts from, if nobody wants it afterwards
        for step in self.program.steps:
            if step.bundle is not None:
                self._passing.update(
                    expression.number[x] for x in _first_state(self.nodes[step.bundle])
                )
        for number in self.program.fused:  # or they would keep their arguments' values alive
            self.nodes[number] = self.values[number] = None

    def run_all(self) -> None:
        unwritten = dict(self._sinks)
        try:
            for step in self.program.steps:
                scope = self._scopes[step.scope]
                assert scope
                with Job(scope, self._bytes_of(step), step.kind):
                    if not (step.is_read_once and self._defers(step)):
                        self._keep(step, self.run_step(step, scope.memory), unwritten)
                self.kernels.clear()
                for number in step.finishes:  # so that what they hold can be freed
                    self.nodes[number] = None
            for number, sink in unwritten.items():
                _copy(self.values[number], sink, self._scopes[1])  # type: ignore[arg-type]
        finally:
            self.values.clear()
        self.run.seconds = time.perf_counter() - self._started
        if self.run.steps:
            for number in self._sinks:  # written out, and perhaps not kept
                record(self.nodes[number]).report = self.run

    def _defers(self, step: Step) -> bool:
        """Whether the product is left to its reader, which then multiplies page by page."""
        values, (number,) = self.values, step.outputs
        # Tiga's own gradient would have to multiply again.
        if step.device is not CPU or self.nodes[number].requires_grad:
            return False
        if (product := Product.of(*(values[n] for n in step.inputs))) is None:
            return False
        for finished in step.finishes:
            values[finished] = None
        values[number] = product
        return True

    def output(self, number: int, inputs: Sequence[RowSource]) -> Output:
        node, sink = self.nodes[number], self._sinks.get(self._direct.get(number, -1))
        return Output(node.shape, node.dtype, number in self._held, sink, device=node.device or CPU)

    def run_bundle(self, node: Node, inputs: list[RowSource]) -> list[RowSource]:
        results = super().run_bundle(node, inputs)
        for index, value in enumerate(results):
            if results.index(value) < index:  # as a view, so that the two can be spilled apart
                results[index] = Window(value, value.shape)
        for number in self._held:
            if (each := self.nodes[number]) and each.args == (node,):
                results[each.attr] = self.output(number, ()).adopt(results[each.attr])
        with lock:  # the other results may be asked for later, and would take as long again
            record(node).results = dict(enumerate(results))
            if not any(arg.requires_grad for arg in node.args):
                node.forget_arguments()
        return results

    def _keep(
        self, step: Step, values: Sequence[RowSource | None], unwritten: dict[int, RowSink]
    ) -> None:
        """Remember each result for later expressions, unless it is a passing one."""
        for number, value in zip(step.outputs, values, strict=True):
            in_sink = value is None or (self._sinks and underlying(value) in self._sinks.values())
            if in_sink and number in self._direct:
                unwritten.pop(self._direct[number], None)
            if value is None:
                continue
            node, is_root = self.nodes[number], number in self._roots
            its = record(node)
            if self.run.steps and (is_root or its.tensor or not node.op.is_view):
                its.report = self.run
            if not in_sink and (is_root or not (its.is_transient or number in self._passing)):
                remember(node, value)
                if node.requires_grad and not is_root and not node.op.is_view:
                    self.run.saved_bytes += node.nbytes

    def _bytes_of(self, step: Step) -> int:
        """How much data the step works on. None counts if it waits for other processes."""
        main = step.messages[0] if step.messages else step.bundle
        nbytes = bytes_in([self.nodes[step.outputs[0] if main is None else main]])
        return 0 if nbytes is None else step.nbytes + nbytes


def bytes_in(nodes: Iterable[Node]) -> int | None:
    """Of the nodes, their graphs and their regions. None if they involve other processes."""
    nbytes = 0
    for node in nodes:
        nbytes += node.size * node.dtype.itemsize
        if node.op is message:
            nbytes += node.attr.traversal.relation.num_edges * _BYTES_PER_EDGE
        elif node.op.is_collective:
            return None
        elif isinstance(node.op, Bundle):
            inner = bytes_in(ordered(x for each in node.op.regions(node) for x in each.results))
            if inner is None:
                return None
            nbytes += inner
    return nbytes


def _first_state(loop: Node) -> list[Node]:
    """What a loop starts from, if neither the user nor a gradient will want it afterwards."""
    if not isinstance(loop.op, Loop) or loop.requires_grad:
        return []
    tensors = ((x, record(x).tensor) for x in loop.args[: loop.attr.carried])
    return [x for x, tensor in tensors if not (tensor and tensor() is not None)]
