"""A pass whose arrays are all in memory: one page, with nothing to cut, read ahead or copy back."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from tiga.compiler.kernel import SRC
from tiga.dtypes import CPU, Array
from tiga.kernels.backends import chosen_backend
from tiga.kernels.runner import Layout, Page, Runner
from tiga.kernels.threads import run_spans, thread_count
from tiga.paging.device_relations import degrees_of, part_on
from tiga.paging.invariants import once_a_loop
from tiga.paging.jobs import Job
from tiga.paging.outputs import Output
from tiga.paging.planner import Choice
from tiga.paging.reports import PassReport
from tiga.paging.sources import load_for_gathering
from tiga.paging.topology.relations import INT64, Relation
from tiga.storage.device.blocks import is_on
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import Workspace
from tiga.storage.rows import RowSink, RowSource

_CHECKED_AT_ONCE = 1 << 21  # columns; for fewer, waking a thread costs more than it saves


def run_whole(job: Job, choice: Choice, outputs: Sequence[Output], work: Workspace) -> PassReport:
    kernel, relation, size, started = job.kernel, job.relation, job.whole_page, time.perf_counter()
    page, layout = Page(job.rows, [], []), job.resident_layout
    if relation:
        _attach_edges(page, job, relation, layout, work)
    page.inputs = [
        load_for_gathering(source, work, size.edges)
        if x.attr == SRC
        else work.load(source).reshape(job.leading_axes(x) + x.shape)
        for x, source in zip(kernel.inputs, job.inputs, strict=True)
    ]
    sinks = [output.open(work.manager.available()) for output in outputs]
    written = len(outputs) - len(kernel.totals)
    in_place = [work.pin(sink) for sink in sinks[:written]]
    shapes = [(job.rows, *x.shape) for x in kernel.row_outputs]
    shapes += [(size.edges, *x.shape) for x in kernel.edge_outputs]
    page.outputs = [
        work.array(shape, output.dtype) if array is None else array.reshape(shape)
        for array, shape, output in zip(in_place, shapes, outputs, strict=False)
    ]
    runner = chosen_backend(job.device)(kernel, layout, job.index_dtype(layout))
    runner.start(work)
    loaded = time.perf_counter()
    if job.rows:
        runner.launch(page)
    computed = time.perf_counter()
    report = PassReport(kernel, layout, choice, runner.build, size, 0, 0, runner.threads, pages=1)
    for sink, array, values in zip(sinks, in_place, page.outputs, strict=False):
        if array is None:
            work.write(sink, 0, values)
            report.bytes_to_write += values.nbytes
    write_totals(runner, sinks[written:])
    report.pruned_tiles = runner.pruned_tiles
    report.bytes_to_read = sum(x.nbytes for x in job.inputs if not is_on(x, job.device))
    report.seconds = {
        "waiting": loaded - started - runner.build.compile_ms / 1e3,
        "computing": computed - loaded,
        "writing": time.perf_counter() - computed,
    }
    return report


def _attach_edges(
    page: Page, job: Job, relation: Relation, layout: Layout, work: Workspace
) -> None:
    has_columns = job.kernel.reads_sources
    if job.device is CPU:
        page.columns = work.load(relation.columns) if has_columns else None
        checked = partial(_checked_offsets, relation, page.columns, work)
        page.offsets = work.load(once_a_loop((relation, has_columns), checked))
        return
    page.degrees = degrees_of(relation)
    page.offsets = work.load(part_on(relation, "offsets", job.device, share=1))
    if has_columns:
        part = "first_sources" if layout is Layout.BAND else "columns"
        page.columns = work.load(part_on(relation, part, job.device, share=1))


def _checked_offsets(relation: Relation, columns: Array | None, work: Workspace) -> RowSource:
    """As int64. `columns` are checked too."""
    memory, offsets = work.manager, relation.offsets
    if not relation.trusted:
        with memory.reserve(offsets.size, "checking the offsets"):
            relation.check_offsets(work.load(offsets), 0)
        if columns is not None:
            _check_on_all_threads(relation, columns)
    if offsets.dtype == INT64:
        return offsets
    wide = Block.create(memory, offsets.shape, INT64, room=memory.available())
    wide.write(0, work.load(offsets))
    return wide


def _check_on_all_threads(relation: Relation, columns: Array) -> None:
    def check(begin: int, end: int) -> None:
        relation.check_columns(columns[begin:end], begin)

    run_spans(check, len(columns), _CHECKED_AT_ONCE, thread_count())


def write_totals(runner: Runner, sinks: Sequence[RowSink]) -> None:
    if sinks:
        with np.errstate(all="ignore"):
            for total, value, sink in zip(
                runner.kernel.totals, runner.totals(), sinks, strict=True
            ):
                reduced = total.reduce.ufunc.reduce(value, total.axes, value.dtype)
                sink.write(0, np.asarray(reduced).astype(total.value.dtype))
