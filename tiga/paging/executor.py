"""The one executor: it gives nodes their values, step by step, each under its own scope."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tiga.compiler.fusion import Step, has_value, schedule
from tiga.compiler.ir import RESULT, Node
from tiga.compiler.kernel import EDGE, Kernel
from tiga.compiler.message import Traversal
from tiga.compiler.ops import reductions, views
from tiga.compiler.printing import outline
from tiga.kernels.backends import chosen_backend
from tiga.paging.building import transposed
from tiga.paging.gathering import reordered
from tiga.paging.outputs import Output
from tiga.paging.passes import run_pass
from tiga.paging.planner import Job
from tiga.paging.relations import Relation
from tiga.paging.reports import PassReport, forecast_pass
from tiga.paging.routines import ROUTINES, VIEWS, filled, in_reading_order
from tiga.storage.blocks import Block
from tiga.storage.ledger import lock
from tiga.storage.rows import InMemory, RowSink, RowSource
from tiga.storage.scope import ExecutionScope, current_scope
from tiga.storage.strided import copy_rows, underlying

_WIDEST_ROW = 1 << 14  # elements


@dataclass
class Run:
    """What one call of `realize` did."""

    backend: str
    expression: Sequence[Node]  # a copy that keeps no data alive
    steps: list[str] = field(default_factory=list)
    passes: list[PassReport] = field(default_factory=list)
    seconds: float = 0.0
    saved_bytes: int = 0


def realize(roots: Sequence[Node], sinks: Mapping[Node, RowSink] | None = None) -> None:
    """Give each root its value or, if it has a sink, write it there."""
    if not all(map(has_value, roots)):
        _Realization(roots, sinks or {}).run()
        return
    for root, sink in (sinks or {}).items():
        with (root.scope or current_scope()).activated():
            copy_rows(in_reading_order(root.value), sink)


def readable(node: Node) -> RowSource:
    """The node's value, in a layout that can be read from start to end."""
    realize([node])
    with (node.scope or current_scope()).activated():
        return in_reading_order(node.value)


def forecast(node: Node) -> PassReport:
    """The plan that a message node would get now. A lazy field counts as one on disk."""
    kernel, traversal = node.attr.kernel, node.attr.traversal
    inputs = [
        x.value if has_value(x) else filled(np.zeros((), x.dtype), x.shape) for x in node.args
    ]
    with node.scope.activated():
        return forecast_pass(_job(kernel, inputs, traversal.relation, traversal))


def widest_row(scope: ExecutionScope) -> int:
    """The most elements in a row of a kernel. A few rows of every input must fit in a page."""
    return min(_WIDEST_ROW, max(scope.memory.available() // 512, 16))


def remember(node: Node, value: RowSource) -> None:
    with lock:
        if node.op is RESULT and node.requires_grad:
            bundle = node.args[0]
            bundle.saved = (bundle.saved or {}) | {node.attr: value}
        node.value = value
        if not node.requires_grad:
            node.args = ()  # its history is of no more use, and holds other values


class _Realization:
    def __init__(self, roots: Sequence[Node], sinks: Mapping[Node, RowSink]) -> None:
        self.started = time.perf_counter()
        self.roots, self.sinks = set(roots), dict(sinks)  # a sink leaves when it is written
        self._all_sinks: list[object] = list(sinks.values())
        self.scope: ExecutionScope = roots[0].scope or current_scope()
        with lock:  # another thread may be finishing nodes that these share
            self.report = Run(chosen_backend().backend, outline(roots, has_value))
            self.steps = deque(schedule(roots, widest_row(self.scope), self.scope))
            self.held = {each for root in roots if root not in sinks for each in _viewed(root)}
            # A reshape changes no element's place, so what it reshapes can go straight to the sink.
            self.direct = {_viewed(root, views.reshape)[-1]: root for root in sinks}
        self.readers = Counter(node for step in self.steps for node in step.inputs)
        self.values: dict[Node, RowSource] = {}

    def run(self) -> None:
        try:
            while self.steps:
                step = self.steps.popleft()  # so that its inputs can be freed
                with step.scope.activated():
                    self._run(step)
            with self.scope.activated():
                for root, sink in self.sinks.items():
                    copy_rows(in_reading_order(self._value(root)), sink)
        finally:
            self.values.clear()
        self.report.seconds = time.perf_counter() - self.started
        if self.report.steps:
            for root in self.direct.values():  # written out, and perhaps not kept
                root.report = self.report

    def _value(self, node: Node) -> RowSource:
        value: RowSource = self.values.get(node) or node.value
        return value

    def _run(self, step: Step) -> None:
        first = step.outputs[0]
        if step.kernel is None and first.op in VIEWS:
            if all(node in self.values or has_value(node) for node in step.inputs):
                inputs = [self._value(node) for node in step.inputs]
                self._keep(first, VIEWS[first.op](first, inputs))
        else:
            outputs = [self._output(node) for node in step.outputs]
            self._compute(step, [_warmed(self._value(node)) for node in step.inputs], outputs)
            for node, output in zip(step.outputs, outputs, strict=True):
                if output.sink and (output.value is None or isinstance(output.sink, InMemory)):
                    del self.sinks[self.direct[node]]
                if output.value is not None:
                    self._keep(node, output.value)
        for node in step.inputs:
            self.readers[node] -= 1
            if not self.readers[node] and node not in self.roots:
                self.values.pop(node, None)

    def _output(self, node: Node) -> Output:
        sink = self.sinks[self.direct[node]] if node in self.direct else None
        return Output(node.shape, node.dtype, node in self.held, sink)

    def _compute(self, step: Step, inputs: list[RowSource], outputs: list[Output]) -> None:
        first = step.outputs[0]
        report: PassReport | None
        if step.kernel is not None:
            report = _run_kernel_step(step, list(map(in_reading_order, inputs)), outputs)
        elif not first.op.is_collective and (
            not first.size or (first.op in _EMPTY_SUMS and not inputs[0].size)
        ):
            copy_rows(filled(np.zeros((), first.dtype), first.shape), outputs[0].open())
            return
        else:
            report = ROUTINES[first.op](first, inputs, outputs[0])
        self.report.steps.append("kernel" if step.kernel else first.op.name)
        if report is not None:
            self.report.passes.append(report)
            for observer in step.observers:
                observer(report)

    def _keep(self, node: Node, value: RowSource) -> None:
        """Remember a value for this run and, unless it is a passing one, for later ones."""
        self.values[node] = value
        is_root = node in self.roots
        if self.report.steps and (is_root or node.handle or not node.op.is_view):
            node.report = self.report
        is_lent = any(underlying(value) is sink for sink in self._all_sinks)
        if not is_lent and (is_root or not node.transient):
            remember(node, value)
            if node.requires_grad and not is_root and not node.op.is_view:
                self.report.saved_bytes += node.nbytes


_EMPTY_SUMS = (reductions.sum_, reductions.matmul)


def _viewed(node: Node, only: object = None) -> list[Node]:
    """`node`, and in turn what it is a view of, as far as those have no value."""
    chain = [node]
    while not has_value(node) and (node.op is only if only else node.op.is_view):
        chain.append(node := node.args[0])
    return chain


def _warmed(source: RowSource) -> RowSource:
    """Bring a spilled value back into RAM if it is small, since it is in use again."""
    block, memory = underlying(source), current_scope().memory
    if not isinstance(block, Block) or block.resident or block.manager is not memory:
        return source
    if block.held and block.nbytes + block.read_scratch <= memory.available() // 4:
        with suppress(MemoryError):  # no disk for what would make room: it can be read in place
            block.restore()
    return source


def _job(kernel: Kernel, inputs: list[RowSource], relation: Relation, traversal: Traversal) -> Job:
    return Job(kernel, inputs, traversal.rows, relation, traversal.paging, traversal.deterministic)


def _run_kernel_step(step: Step, inputs: list[RowSource], outputs: list[Output]) -> PassReport:
    kernel, traversal = step.kernel, step.traversal
    assert kernel is not None
    if traversal is None or not kernel.has_edges:
        return run_pass(Job(kernel, inputs, step.rows), outputs)
    relation = traversal.relation
    assert isinstance(relation, Relation)
    with current_scope().memory.workspace("edge fields in transposed order") as work:
        if traversal.transposed:
            on_edges = [index for index, node in enumerate(kernel.inputs) if node.attr == EDGE]
            relation = transposed(relation, with_order=bool(on_edges))
            for index in on_edges:
                assert relation.order is not None
                inputs[index] = reordered(inputs[index], relation.order, work)
        report = run_pass(_job(kernel, inputs, relation, traversal), outputs)
    written = outputs[len(kernel.row_outputs) :][: len(kernel.edge_outputs)]
    scratch = [output.value for output in written if not output.held and output.sink is None]
    if traversal.transposed:
        scratch += [relation.columns, relation.order, *(inputs[index] for index in on_edges)]
    report.transposed = traversal.transposed
    report.edge_scratch += sum(each.nbytes for each in scratch if isinstance(each, Block))
    return report
