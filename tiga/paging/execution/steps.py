"""The steps that compute: a kernel's pass, over a relation or its transpose, and a routine."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import cast

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.kernel import EDGE
from tiga.compiler.message import Traversal
from tiga.compiler.ops import reductions
from tiga.dtypes import CPU, Device
from tiga.paging.execution.program import Step
from tiga.paging.outputs import Output
from tiga.paging.passes.kernel_pass import KernelPass
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.passes.reports import PassReport
from tiga.paging.routines import device as device_routines
from tiga.paging.routines.gathering import gather, reordered
from tiga.paging.routines.operations import ROUTINES
from tiga.paging.routines.views import in_reading_order
from tiga.paging.topology.building import is_in_memory, layout_room, transposed
from tiga.paging.topology.device_copies import copy_on
from tiga.paging.topology.relations import INT64, Checked, Positions, Relation
from tiga.storage import shares
from tiga.storage.device.blocks import filled, packed_on
from tiga.storage.device.memory import tier_of
from tiga.storage.memory.blocks import BaseBlock
from tiga.storage.memory.buffers import BufferManager, Workspace
from tiga.storage.rows import RowSource
from tiga.storage.strided import copy_rows, underlying

_EMPTY_SUMS = (reductions.sum_, reductions.matmul)
_STATE, _READY = attrgetter("device.type", "resident"), {("cpu", True)}


class KernelStep:
    """A step with a kernel, bound to its relation. A loop runs the same one in every turn."""

    def __init__(
        self, step: Step, traversal: Traversal | None, memory: BufferManager, loop: LoopCache | None
    ) -> None:
        kernel = step.kernel
        assert kernel
        self._memory, self._device, self._loop = memory, step.device, loop
        self.reordered: list[int] = []  # the inputs whose edges are in another order
        self._transpose: Relation | None = None
        if traversal and not kernel.has_edges:
            traversal = None
        elif traversal and traversal.transposed:
            self.reordered = [n for n, x in enumerate(kernel.inputs) if x.attr == EDGE]
            relation = cast(Relation, traversal.relation)
            self._transpose = transposed(relation, bool(self.reordered), step.device)
            traversal = traversal._replace(relation=self._transpose)
        self.kernel_pass = KernelPass(kernel, step.rows, memory, traversal, step.device, loop)

    @cached_property
    def graph_arrays(self) -> list[RowSource]:
        """The offsets and columns of its pass, and the order if it takes edge values in that."""
        if not (traversal := self.kernel_pass.traversal):
            return []
        relation = cast(Relation, traversal.relation)
        order = [cast(RowSource, relation.order)] if self.reordered else []
        return [relation.offsets, relation.columns, *order]

    def prepare(self, inputs: list[RowSource]) -> None:
        """Put each input in a layout that can be read from start to end."""
        device = self._device
        for index, source in enumerate(inputs):
            if device is not CPU or _STATE(source) not in _READY:
                warm(source, device, self._memory)
                if device not in (CPU, source.device):
                    source = packed_on(source, device)
                inputs[index] = in_reading_order(source)

    def run(self, inputs: list[RowSource], outputs: Sequence[Output]) -> PassReport:
        if self._device is not CPU or not _READY.issuperset(map(_STATE, inputs)):
            self.prepare(inputs)
            self.kernel_pass.survey_again()
        if (relation := self._transpose) is None:
            return self.kernel_pass.run(inputs, outputs)
        with self._memory.workspace("edge fields in transposed order") as work:
            for index in self.reordered:
                inputs[index] = self._in_order_of(relation, inputs[index], work)
            report = self.kernel_pass.run(inputs, outputs)
        return self.with_transpose(report, [inputs[index] for index in self.reordered])

    def with_transpose(self, report: PassReport, reordered: Sequence[RowSource] = ()) -> PassReport:
        """Note in the report what the transpose takes, if the pass has one."""
        if relation := self._transpose:
            made = relation.columns, relation.order, *reordered
            report.transposed = True
            report.transpose_bytes = sum(x.nbytes for x in made if isinstance(x, BaseBlock))
        return report

    def _in_order_of(self, relation: Relation, values: RowSource, work: Workspace) -> RowSource:
        """Edge values as the transposed `relation` has them. A loop keeps those that are fixed."""
        if isinstance(values, Positions):
            return Checked(relation, "order", INT64)
        order, device, loop = cast(RowSource, relation.order), self._device, self._loop
        is_kept = loop is not None and values in loop.fixed

        def gathered() -> RowSource:
            output = Output(values.shape, values.dtype, device=device)
            if device is not CPU:
                there = copy_on(relation, "order", tier_of(device, self._memory))
                warm(there, device, self._memory)
                if device_routines.gather(values, there, output, trusted=True):
                    return cast(RowSource, output.value)
            if not is_kept:
                return reordered(values, order, work)
            output.device = CPU
            gather(values, order, lambda: output.open(layout_room(is_in_memory(values))))
            return cast(RowSource, output.value)

        return loop.once((relation, values), gathered) if loop and is_kept else gathered()


def run_routine(
    node: Node, inputs: Sequence[RowSource], output: Output, memory: BufferManager
) -> PassReport | None:
    for source in inputs:
        warm(source, output.device, memory)
    is_zero = not node.size or (node.op in _EMPTY_SUMS and not inputs[0].size)
    if is_zero and not node.op.is_collective:
        copy_rows(filled(np.zeros((), node.dtype), node.shape), output.open())
        return None
    return ROUTINES[node.op](node, inputs, output)


def warm(source: RowSource, device: Device, memory: BufferManager) -> None:
    """Bring a value that has left its tier back if it is small, since it is in use again."""
    block = underlying(source)
    if not isinstance(block, BaseBlock) or block.tier is not tier_of(device, memory):
        return
    if block.held or device is not CPU:
        block.warm(shares.REUSED_VALUE)
