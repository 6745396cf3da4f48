"""The memory of one run of a plan. It is all taken at once, before anything is read."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

from tiga.dtypes import Array
from tiga.kernels.threads import run_spans
from tiga.paging.outputs import Output
from tiga.paging.passes.reports import PassReport
from tiga.paging.planning.plan import PassPlan
from tiga.paging.planning.workload import Name, Place
from tiga.storage.budgets import UNLIMITED
from tiga.storage.device.memory import DeviceWorkspace
from tiga.storage.memory.blocks import BaseBlock
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.ledger import lock
from tiga.storage.rows import InMemory, RowSource


class PassMemory:
    """`stores` has the pass's row sources and sinks by name, `whole` the arrays of those that are
    all in memory, and `buffers` an array for each slot of each of the plan's buffers.
    """

    def __init__(
        self,
        report: PassReport,
        work: Workspace,
        sources: Mapping[Name, RowSource],
        outputs: Sequence[Output],
    ) -> None:
        self.plan: PassPlan = report.plan
        self.report, self.work = report, work
        self.stores: dict[Name, Any] = dict(sources)
        self.whole: dict[Name, Any] = {}
        self.buffers: dict[Hashable, list[Array]] = {}
        plan, kernel = self.plan, self.plan.workload.kernel
        with lock:
            # Pins come first, or an allocation might evict what the plan counts on.
            for name in plan.on_host:
                self.whole[name] = work.host.load(sources[name])
            names = sources.keys() & plan.in_memory - plan.on_host
            for name, array in zip(
                names, work.pin_all(map(sources.__getitem__, names)), strict=True
            ):
                if array is not None:
                    self.whole[name] = array
            edge_results = range(len(kernel.row_outputs), len(outputs) - len(kernel.totals))
            for index, output in enumerate(outputs):
                name = len(kernel.inputs) + index
                room: int | None = UNLIMITED if name in plan.in_memory else 0  # else it is on disk
                if not room and plan.workload.results[index].place is Place.ELSEWHERE:
                    room = None  # in a file or in another tier, which the plan does not divide
                in_order = not (kernel.reverse and index in edge_results)
                self.stores[name] = sink = output.open(room, in_order)
                if name in plan.in_memory:
                    (self.whole[name],) = work.pin_all([sink])
            if plan.buffers or plan.staging:
                self._allocate()
        if len(self.whole) < len(self.stores) or plan.workload.on_device:
            self._fill(sources)

    def send(self, name: Hashable, slot: int, rows: Array) -> Array:
        """Rows that the host has made, where the kernel runs. Valid until the slot's next page."""
        if not self.plan.workload.on_device:
            return rows
        there = self.buffers["sent", name][slot][: len(rows)]
        self.work.read(InMemory(rows), 0, there)
        return there

    def _allocate(self) -> None:
        plan, work = self.plan, self.work
        if plan.staging:
            cast(DeviceWorkspace, work).prepare_copies(plan.staging)
        for spec in plan.buffers:
            if spec.dtype is None:
                work.reserve(spec.nbytes(plan.size))
                continue
            owner, shape = work.host if spec.on_host else work, spec.shape(plan.size)
            copies = range(spec.copies(plan.size))
            self.buffers[spec.name] = [owner.array(shape, spec.dtype) for _ in copies]

    def _fill(self, sources: Mapping[Name, RowSource]) -> None:
        """Read the arrays that have to be whole in memory, and were not."""
        for name, source in sources.items():
            if name in self.plan.copied:
                (self.whole[name],) = self.buffers[name]
                self._read_whole(source, self.whole[name])
                self.report.count(read=source.nbytes)
            elif name in self.plan.in_memory and name not in self.whole:
                if isinstance(source, BaseBlock) and source.tier is self.work.manager:
                    source.restore()  # a graph's copy on a GPU, which stays for the next pass
                self.whole[name] = self.work.load(source)

    def _read_whole(self, source: RowSource, array: Array) -> None:
        """On all threads if it is large, and if they need no memory to read it."""
        workload = self.plan.workload
        if workload.on_device or source.read_scratch or source.nbytes <= workload.largest_page:
            self.work.read(source, 0, array)
            return
        flat, step = array.reshape(-1), workload.largest_page // 2 // array.itemsize
        run_spans(
            lambda low, high: source.read(low, flat[low:high]), len(flat), step, workload.threads
        )
