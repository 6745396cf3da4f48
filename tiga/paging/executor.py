"""The one executor: it gives nodes their values, step by step, each under its own scope."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from tiga.compiler.control import Loop
from tiga.compiler.fusion import Step, has_value, schedule
from tiga.compiler.ir import ARGUMENT, RESULT, Node
from tiga.compiler.ops import views
from tiga.compiler.printing import outline
from tiga.dtypes import CPU
from tiga.kernels.backends import chosen_backend
from tiga.paging import loops  # noqa: F401  (it registers its routines)
from tiga.paging.outputs import Output
from tiga.paging.reports import PassReport, forecast_pass
from tiga.paging.routines.operations import filled, in_reading_order
from tiga.paging.steps import BUNDLES, Run, compute, is_view, job_of, view, widest_row
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.scope import ExecutionScope, current_scope
from tiga.storage.rows import RowSink, RowSource, Window
from tiga.storage.strided import copy_rows, underlying


class StagedValueError(TypeError):
    """Python looked at a value that a loop's body has only while the loop runs."""


def realize(
    roots: Sequence[Node], sinks: Mapping[Node, RowSink] | None = None, hold: bool = True
) -> None:
    """Give each root its value or, if it has a sink, write it there.

    Unless it is to `hold` them for the user, the values may go to disk under any eviction policy.
    """
    if not all(map(has_value, roots)):
        _Realization(roots, sinks or {}, hold).run()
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
        return forecast_pass(job_of(kernel, inputs, traversal.relation, traversal))


def remember(node: Node, value: RowSource) -> None:
    with lock:
        if node.op is RESULT and node.requires_grad:
            bundle = node.args[0]
            bundle.saved = (bundle.saved or {}) | {node.attr: value}
        node.value = value
        if not node.requires_grad:
            node.args = ()  # its history is of no more use, and holds other values


class _Realization:
    def __init__(self, roots: Sequence[Node], sinks: Mapping[Node, RowSink], hold: bool) -> None:
        self.started = time.perf_counter()
        self.roots, self.sinks = set(roots), dict(sinks)  # a sink leaves when it is written
        self._all_sinks: list[object] = list(sinks.values())
        self.scope: ExecutionScope = roots[0].scope or current_scope()
        with lock:  # another thread may be finishing nodes that these share
            self.steps = deque(schedule(roots, widest_row(self.scope), self.scope))
            made = (*roots, *(node for step in self.steps for node in step.outputs))
            is_seen = not sinks or any(node.handle for node in made)  # a Torch result has no report
            expression = outline(roots, has_value) if is_seen else ()
            self.report = Run(chosen_backend(roots[0].device or CPU).backend, expression)
            self.held = {each for x in roots if hold and x not in sinks for each in _viewed(x)}
            # A reshape changes no element's place, so what it reshapes can go straight to the sink.
            self.direct = {_viewed(root, views.reshape)[-1]: root for root in sinks}
        self.first_states = {node for step in self.steps for node in _first_state(step)}
        self.last_readers = {node: step for step in self.steps for node in step.inputs}
        if any(node.op is ARGUMENT for node in (*roots, *self.last_readers)):
            raise StagedValueError(
                "a value inside a staged loop has no elements yet, so Python cannot look at them; "
                "carry it out of the loop"
            )
        self.values: dict[Node, RowSource] = {}

    def run(self) -> None:
        try:
            while self.steps:
                step = self.steps.popleft()  # so that its inputs can be freed
                with step.scope.activated():
                    self._run(step)
            for root, sink in self.sinks.items():
                with self.scope.activated():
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
        is_ready = all(node in self.values or has_value(node) for node in step.inputs)
        inputs = self._take_inputs(step)
        if is_view(step):
            if is_ready:
                self._keep(step.outputs[0], view(step, inputs))
        elif step.bundle:
            self._run_bundle(step, step.bundle, inputs)
        else:
            outputs = [self._output(node) for node in step.outputs]
            self.report.add(step, compute(step, inputs, outputs))
            for node, output in zip(step.outputs, outputs, strict=True):
                if output.sink and (output.value is None or getattr(output.sink, "lent", False)):
                    del self.sinks[self.direct[node]]
                if output.value is not None:
                    self._keep(node, output.value)

    def _take_inputs(self, step: Step) -> list[RowSource]:
        """Those that no later step reads are then the step's alone, to let go of when it likes."""
        inputs = [self._value(node) for node in step.inputs]
        for node in step.inputs:
            if self.last_readers.get(node) is step:
                del self.last_readers[node]
                if node not in self.roots:
                    self.values.pop(node, None)
        return inputs

    def _output(self, node: Node) -> Output:
        sink = self.sinks[self.direct[node]] if node in self.direct else None
        return Output(node.shape, node.dtype, node in self.held, sink, device=node.device or CPU)

    def _run_bundle(self, step: Step, bundle: Node, inputs: list[RowSource]) -> None:
        self.report.add(step, None)
        results = BUNDLES[bundle.op](bundle, inputs, self.report)
        for index, value in enumerate(results):
            if results.index(value) < index:  # as a view, so that the two can be spilled apart
                results[index] = Window(value, value.shape)
        for node in step.outputs:
            if node in self.held:
                results[node.attr] = self._output(node).adopt(results[node.attr])
        with lock:  # the other results may be asked for later, and would take as long again
            bundle.saved = dict(enumerate(results))
            if not any(arg.requires_grad for arg in bundle.args):
                bundle.args = ()
        for node in step.outputs:
            self._keep(node, results[node.attr])

    def _keep(self, node: Node, value: RowSource) -> None:
        """Remember a value for this run and, unless it is a passing one, for later ones."""
        self.values[node] = value
        is_root = node in self.roots
        if self.report.steps and (is_root or node.handle or not node.op.is_view):
            node.report = self.report
        is_lent = any(underlying(value) is sink for sink in self._all_sinks)
        if not is_lent and (is_root or not (node.transient or node in self.first_states)):
            remember(node, value)
            if node.requires_grad and not is_root and not node.op.is_view:
                self.report.saved_bytes += node.nbytes


def _first_state(step: Step) -> list[Node]:
    """What a loop starts from, if neither the user nor a gradient will want it afterwards."""
    loop = step.bundle
    if loop is None or not isinstance(loop.op, Loop) or loop.requires_grad:
        return []
    return [x for x in loop.args[: loop.attr.carried] if not (x.handle and x.handle() is not None)]


def _viewed(node: Node, only: object = None) -> list[Node]:
    """`node`, and in turn what it is a view of, as far as those have no value."""
    chain = [node]
    while not has_value(node) and (node.op is only if only else node.op.is_view):
        chain.append(node := node.args[0])
    return chain
