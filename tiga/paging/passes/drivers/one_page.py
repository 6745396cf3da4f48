"""A pass whose arrays are all in memory: one launch, with nothing to cut or to read ahead."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from tiga.compiler.kernel import DST, EDGE, PARAM, SRC
from tiga.kernels.runner import Layout, Page
from tiga.paging.outputs import Output
from tiga.paging.passes.bound import BoundPass
from tiga.paging.passes.memory import PassMemory
from tiga.paging.planning.draft import Draft
from tiga.paging.planning.plan import BufferSpec, PageSize
from tiga.paging.planning.planner import Strategy
from tiga.paging.planning.workload import Name, Operand, Place
from tiga.paging.topology.device_copies import copy_on, degrees_of
from tiga.paging.topology.relations import INT64
from tiga.paging.topology.validation import validate
from tiga.storage import shares
from tiga.storage.rows import RowSource


class OnePage(BoundPass):
    name, suits_inputs_in_memory = "one page", True

    @classmethod
    def pages(cls, draft: Draft, strategy: type[Strategy]) -> PageSize | None:
        workload, room = draft.workload, draft.room.kernel_tier
        is_cut = workload.tuning.strategy or (
            workload.paging.insists and workload.paging.page_rows < workload.rows
        )
        if is_cut or not strategy.keeps_sources or draft.layout is Layout.TILE:
            return None
        # No row is split here, so this bounds how long Ctrl-C may have to wait.
        if (
            not workload.on_device
            and workload.edges * workload.kernel.cost > 8 * workload.tuning.most_work
        ):
            return None
        arrays, graph = workload.operands(DST, SRC, EDGE, PARAM), _graph_arrays(draft)
        absent = [x for x in arrays if x.location.place is Place.ELSEWHERE]
        if any(x.nbytes > shares.COPIED_INPUT(room) for x in absent if not x.is_result):
            return None
        if any(x.location.place is Place.ELSEWHERE for x in graph):
            return None
        if absent:
            draft.add_staging(readers=1)
        for x in (*arrays, *graph):
            if not x.is_result:
                draft.load(x)
            elif not draft.keep(x) and x.role != PARAM:
                draft.add(BufferSpec(x.name, x.role, x.row_shape, x.dtype))
        takes_any = workload.backend.takes_any_offsets and draft.layout is Layout.CSR
        if graph and graph[0].dtype != INT64 and not takes_any:
            draft.add(BufferSpec("wide offsets", DST, (), INT64, extra_rows=1))
        draft.add_kernel()
        size = PageSize(workload.rows, workload.edges, slots=1)
        used = room - draft.left + draft.page_cost().at(size.rows, size.edges)
        return size if used <= shares.ONE_PAGE(room) and draft.host_left >= 0 else None

    def run(self, inputs: Sequence[RowSource], outputs: Sequence[Output]) -> None:
        plan, runner, report, relation = self.plan, self.runner, self.report, self.relation
        started, sources = time.perf_counter(), dict[Name, RowSource](enumerate(inputs))
        degrees = None
        if relation and plan.workload.on_device:
            degrees = degrees_of(relation, self.tier)
            names = [x for x in plan.in_memory if isinstance(x, str)]
            sources |= {name: copy_on(relation, name, self.tier) for name in names}
        elif relation:
            sources["offsets"], sources["columns"] = relation.offsets, relation.columns
        with self.tier.workspace("a pass") as work:
            memory = PassMemory(report, work, sources, outputs)
            arrays: dict[Any, Any] = memory.whole
            if memory.buffers:
                arrays = {name: each[0] for name, each in memory.buffers.items()} | arrays
            offsets, columns = (
                arrays.get("offsets"),
                arrays.get("columns", arrays.get("first_sources")),
            )
            if relation and not (relation.trusted or plan.workload.on_device):
                validate(relation, arrays["offsets"], arrays["columns"])
            if (wide := arrays.get("wide offsets")) is not None:
                wide[...], offsets = offsets, wide
            shaped = []
            for name, shape in plan.shapes:
                shaped.append(arrays[name].reshape(shape))
            page = Page(
                plan.size.rows, shaped[: len(inputs)], shaped[len(inputs) :], offsets, columns
            )
            page.degrees = degrees
            runner.start(work, plan.allowance)
            loaded = time.perf_counter()
            if page.rows:
                runner.launch(page)
            computed = time.perf_counter()
            for name, values in enumerate(page.outputs, len(inputs)):
                if name not in plan.in_memory:
                    work.write(memory.stores[name], 0, values)
                    report.bytes_written += values.nbytes
            if runner.kernel.totals:
                self.write_totals(memory)
            report.pages, report.pruned_tiles = report.pages + 1, runner.pruned_tiles
        report.seconds["waiting"] += loaded - started
        report.seconds["computing"] += computed - loaded
        report.seconds["writing"] += time.perf_counter() - computed

    def count(self, inputs: Sequence[RowSource]) -> None:
        plan, report = self.plan, self.report
        arrays, report.pages = plan.workload.operands(DST, SRC, EDGE, PARAM), 1
        report.bytes_read = sum(x.nbytes for x in arrays if x.name in plan.copied)
        written = [x for x in arrays if x.is_result and x.role != PARAM]
        report.bytes_written = sum(x.nbytes for x in written if x.name not in plan.in_memory)


def _graph_arrays(draft: Draft) -> list[Operand]:
    """The offsets, and what says where the sources are, as the kernel needs them."""
    workload, names = draft.workload, ["offsets"]
    if workload.graph is None:
        return []
    if (
        workload.kernel.reads_sources or not workload.on_device
    ):  # the host checks a graph as a whole
        names.append("first_sources" if draft.layout is Layout.BAND else "columns")
    offsets, *columns = (workload.vector(name, on_host=False) for name in names)
    return [offsets._replace(dtype=INT64) if workload.on_device else offsets, *columns]
