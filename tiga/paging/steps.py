"""Running one step of a schedule: a view, a kernel's pass, or an operation's own routine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from tiga.compiler.fusion import Step
from tiga.compiler.ir import Node, Op
from tiga.compiler.kernel import EDGE, Kernel
from tiga.compiler.message import Traversal
from tiga.compiler.ops import reductions
from tiga.dtypes import CPU, Device
from tiga.paging import device_routines
from tiga.paging.device_relations import part_on
from tiga.paging.invariants import is_invariant, once_a_loop
from tiga.paging.jobs import Job
from tiga.paging.outputs import Output
from tiga.paging.passes import run_pass
from tiga.paging.reports import PassReport
from tiga.paging.routines.gathering import gather, reordered
from tiga.paging.routines.operations import ROUTINES, VIEWS, filled, in_reading_order
from tiga.paging.topology.building import is_in_memory, layout_room, transposed
from tiga.paging.topology.relations import Relation
from tiga.storage.device.blocks import DeviceBlock, packed_on
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import ExecutionScope, current_scope
from tiga.storage.rows import RowSource
from tiga.storage.strided import copy_rows, underlying

_WIDEST_ROW = 1 << 14  # elements
_EMPTY_SUMS = (reductions.sum_, reductions.matmul)


@dataclass
class Run:
    """What one call of `realize` did. A step that a loop repeats is listed once."""

    backend: str
    expression: Sequence[Node]  # a copy that keeps no data alive
    steps: list[str] = field(default_factory=list)
    passes: list[PassReport] = field(default_factory=list)
    seconds: float = 0.0
    saved_bytes: int = 0
    _first: dict[int, PassReport | None] = field(default_factory=dict)

    def add(self, step: Step, report: PassReport | None) -> None:
        if (key := step.outputs[0].serial) not in self._first:
            self._first[key] = report
            self.steps.append("kernel" if step.kernel else (step.bundle or step.outputs[0]).op.name)
            self.passes += [report] if report else []
            for observer in step.observers:
                observer(report)
        elif report and (first := self._first[key]):
            first.pages += report.pages
            for activity, seconds in report.seconds.items():
                first.seconds[activity] += seconds


BUNDLES: dict[Op, Callable[[Node, list[RowSource], Run], list[RowSource]]] = {}
"""For each operation with regions: all of its results, from the values of its arguments."""


def widest_row(scope: ExecutionScope) -> int:
    """The most elements in a row of a kernel. A few rows of every input must fit in a page."""
    return min(_WIDEST_ROW, max(scope.memory.available() // 512, 16))


def is_view(step: Step) -> bool:
    return step.kernel is None and step.bundle is None and step.outputs[0].op in VIEWS


def view(step: Step, inputs: list[RowSource]) -> RowSource:
    return VIEWS[step.outputs[0].op](step.outputs[0], inputs)


def compute(step: Step, inputs: list[RowSource], outputs: list[Output]) -> PassReport | None:
    first, device = step.outputs[0], step.device
    if step.kernel is not None:
        ready = [_for_kernel(source, device) for source in inputs]
        return _run_kernel(step, step.kernel, ready, outputs, device)
    inputs = [_warmed(source, device) for source in inputs]
    is_zero = not first.size or (first.op in _EMPTY_SUMS and not inputs[0].size)
    if is_zero and not first.op.is_collective:
        copy_rows(filled(np.zeros((), first.dtype), first.shape), outputs[0].open())
        return None
    return ROUTINES[first.op](first, inputs, outputs[0])


def _for_kernel(source: RowSource, device: Device) -> RowSource:
    if device is CPU and source.device is CPU and source.resident:
        return source
    source = _warmed(source, device)
    # Putting a GPU's own value in order packs it there.
    return in_reading_order(source if device in (CPU, source.device) else packed_on(source, device))


def _warmed(source: RowSource, device: Device) -> RowSource:
    """Bring a spilled value back into memory if it is small, since it is in use again."""
    block = underlying(source)
    if device is not CPU:
        if isinstance(block, DeviceBlock) and block.memory is current_scope().memory.on(device):
            block.warm(4)
        return source
    if not isinstance(block, Block) or block.resident or not block.held:
        return source
    memory = current_scope().memory
    if block.manager is memory and block.nbytes + block.read_scratch <= memory.available() // 4:
        with suppress(MemoryError):  # no disk for what would make room: it can be read in place
            block.restore()
    return source


def job_of(
    kernel: Kernel, inputs: list[RowSource], relation: Relation, traversal: Traversal
) -> Job:
    options = traversal.paging, traversal.deterministic, traversal.device
    return Job(kernel, inputs, traversal.rows, relation, *options)


def _run_kernel(
    step: Step, kernel: Kernel, inputs: list[RowSource], outputs: list[Output], device: Device
) -> PassReport:
    traversal = step.traversal
    if traversal is None or not kernel.has_edges:
        return run_pass(Job(kernel, inputs, step.rows, device=device), outputs)
    relation = traversal.relation
    assert isinstance(relation, Relation)
    if traversal.transposed:
        on_edges = [index for index, node in enumerate(kernel.inputs) if node.attr == EDGE]
        relation = transposed(relation, with_order=bool(on_edges))
        with current_scope().memory.workspace("edge fields in transposed order") as work:
            for index in on_edges:
                inputs[index] = _in_order_of(relation, inputs[index], device, work)
            report = run_pass(job_of(kernel, inputs, relation, traversal), outputs)
        scratch = [relation.columns, relation.order, *(inputs[index] for index in on_edges)]
    else:
        report, scratch = run_pass(job_of(kernel, inputs, relation, traversal), outputs), []
    written = outputs[len(kernel.row_outputs) :][: len(kernel.edge_outputs)]
    scratch += [output.value for output in written if not output.held and output.sink is None]
    report.transposed = traversal.transposed
    report.edge_scratch += sum(
        each.nbytes for each in scratch if isinstance(each, Block | DeviceBlock)
    )
    return report


def _in_order_of(
    relation: Relation, values: RowSource, device: Device, work: Workspace
) -> RowSource:
    """Edge values as the transposed `relation` has its edges. A loop keeps those that it reuses."""
    order, is_kept = cast(RowSource, relation.order), is_invariant(values)

    def gathered() -> RowSource:
        output = Output(values.shape, values.dtype, device=device)
        if device is CPU or not device_routines.gather(
            values, part_on(relation, "order", device), output, trusted=True
        ):
            if not is_kept:
                return reordered(values, order, work)
            output.device = CPU
            gather(values, order, lambda: output.open(layout_room(is_in_memory(values))))
        return cast(RowSource, output.value)

    return once_a_loop((relation, values), gathered) if is_kept else gathered()
