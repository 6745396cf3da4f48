"""One pass of a kernel: plan, then read, launch and write page after page."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.kernel import BLOCK_EDGES, DST, EDGE, PARAM, SRC, Kernel
from tiga.dtypes import Array, NumpyDType, Shape
from tiga.kernels.backends import chosen_backend
from tiga.kernels.runner import Build, Layout, Page
from tiga.kernels.threads import thread_count
from tiga.paging.building import SMALL_LAYOUT
from tiga.paging.outputs import Output
from tiga.paging.pages import Extent, cut
from tiga.paging.planner import (
    LARGEST_PAGE,
    Choice,
    PageCost,
    PageSize,
    Paging,
    Strategy,
    choose_strategy,
    page_cost,
    size_pages,
    with_sources,
)
from tiga.paging.prefetch import prefetched
from tiga.paging.relations import INT32, Relation
from tiga.paging.sources import PLANS
from tiga.storage.buffers import Workspace
from tiga.storage.rows import RowSink, RowSource, spans
from tiga.storage.scope import current_scope

# Elements computed in one launch, so that Ctrl-C is noticed. A band's tasks are much smaller.
_MOST_WORK = {Layout.BAND: 1 << 34}
_USUAL_WORK = 1 << 30
_LARGEST_STRIPE = (1 << 31) - 1


@dataclass
class PassReport:
    """What a pass did."""

    kernel: Kernel
    layout: Layout
    choice: Choice
    build: Build
    size: PageSize
    bytes_to_read: int
    bytes_to_write: int
    threads: int = 1
    pages: int = 0
    split_rows: int = 0
    pruned_tiles: int = 0
    transposed: bool = False
    edge_scratch: int = 0  # bytes of edge-sized values of the engine's own that it wrote
    seconds: dict[str, float] = field(default_factory=dict)  # waiting, computing, writing


@dataclass(eq=False)
class _Stream:
    """An array that is read or written a page at a time: in place, or through buffers."""

    role: str  # DST or EDGE
    row_shape: Shape
    dtype: NumpyDType
    store: RowSource | RowSink
    array: Array | None = None
    buffers: Sequence[Array] = ()

    @property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    def span(self, extent: Extent) -> range:
        return extent.rows if self.role == DST else extent.edges

    def place(self, extent: Extent, slot: int) -> Array:
        span = self.span(extent)
        if self.array is None:
            return self.buffers[slot][: len(span)]
        flat = self.array.reshape(-1)[span.start * self.row_size : span.stop * self.row_size]
        return flat.reshape(len(span), *self.row_shape)

    def load(self, extent: Extent, slot: int) -> Array:
        page = self.place(extent, slot)
        if self.array is None and page.size:
            assert isinstance(self.store, RowSource)
            self.store.read(self.span(extent).start * self.row_size, page)
        return page


def run_kernel(
    kernel: Kernel,
    inputs: Sequence[RowSource],
    outputs: Sequence[Output],
    rows: int,
    relation: Relation | None = None,
    paging: Paging | None = None,
    deterministic: bool = False,
) -> PassReport:
    memory = current_scope().memory
    paging = paging or replace(Paging.resolve(), page_rows=rows)
    choice = Choice(Strategy.RESIDENT, "there are no source fields")
    if relation is None:
        kernel, width = kernel.flattened()
        rows, paging = rows * width, replace(paging, page_rows=rows * width)
    elif kernel.reads_sources:
        held = sum(output.bytes_to_hold for output in outputs)
        choice = choose_strategy(
            kernel, inputs, relation, memory, held_bytes=held, deterministic=deterministic
        )
    if choice.strategy is Strategy.STRIPES and kernel.row_roots != kernel.states:
        return _fold_then_finish(kernel, inputs, outputs, rows, relation, paging)
    with memory.workspace("a page of the pass") as work:
        return _Pass(
            kernel, inputs, outputs, rows, relation, paging, choice, deterministic, work
        ).run()


def forecast_pass(
    kernel: Kernel,
    inputs: Sequence[RowSource],
    relation: Relation,
    paging: Paging,
    deterministic: bool,
) -> PassReport:
    """What `run_kernel` would do now, without reading a page or writing a result."""
    memory = current_scope().memory
    choice = choose_strategy(
        kernel, inputs, relation, memory, held_bytes=0, deterministic=deterministic
    )
    layout = _layout(kernel, relation, choice.strategy, deterministic)
    roles = [(node.attr, source) for node, source in zip(kernel.inputs, inputs, strict=True)]
    streams = [
        (role, x)
        for role, x in [*roles, (EDGE, relation.columns)]
        if role in (DST, EDGE) and not x.resident
    ]
    cost = page_cost([(role, x.row_bytes, x.read_scratch) for role, x in streams], relation)
    cost = with_sources(cost, choice.strategy, [x for role, x in roles if role == SRC])
    size = _page_size(kernel, layout, cost, relation.num_dst, relation, paging, bool(streams))
    runner = chosen_backend()(
        kernel, layout, INT32 if layout is Layout.TILE else relation.columns.dtype
    )
    read = choice.source_bytes + sum(x.nbytes for _, x in streams)
    read += 0 if relation.offsets.resident else relation.offsets.nbytes
    pages = max(-(-relation.num_dst // size.rows), -(-relation.num_edges // max(size.edges, 1)))
    return PassReport(kernel, layout, choice, runner.build, size, read, 0, thread_count(), pages)


def _page_size(
    kernel: Kernel,
    layout: Layout,
    cost: PageCost,
    rows: int,
    relation: Relation | None,
    paging: Paging,
    is_reading: bool,
) -> PageSize:
    memory = current_scope().memory
    available, least = memory.available(), cost.least(relation)
    most = max(_MOST_WORK.get(layout, _USUAL_WORK) // kernel.cost, BLOCK_EDGES)
    if layout is Layout.TILE:
        slots, room, max_rows, most = 1, available * 15 // 16, _LARGEST_STRIPE, _LARGEST_STRIPE
    else:
        slots = 1 + paging.prefetch_depth * is_reading
        room, max_rows = min(available // 2, slots * LARGEST_PAGE), min(paging.page_rows, most)
    # Where fixed costs take most of that room, take more, but leave slack: buffers are rounded up.
    room = max(room, min(2 * least * slots, available * 3 // 4), min(least, available))
    size = size_pages(cost, rows, relation, room, max_rows, slots)
    if size is None:
        raise memory.ram.shortage(least, "the smallest page of this pass")
    return replace(size, edges=min(size.edges, most))


def _fold_then_finish(
    kernel: Kernel,
    inputs: Sequence[RowSource],
    outputs: Sequence[Output],
    rows: int,
    relation: Relation | None,
    paging: Paging,
) -> PassReport:
    """Finish the rows in a pass of their own, so that a stripe holds nothing but states."""
    states = [Output((rows, *state.shape), state.dtype) for state in kernel.states]
    per_edge = [False] * len(kernel.row_outputs) + [True] * len(kernel.edge_outputs)
    per_edge += [total.per_edge for total in kernel.totals]
    early, late = (
        [o for o, e in zip(outputs, per_edge, strict=True) if e is x] for x in (True, False)
    )

    def run(
        part: Kernel, given: Sequence[RowSource], into: list[Output], over: Relation | None
    ) -> PassReport:
        used = part.used_inputs()
        part = replace(part, inputs=tuple(part.inputs[index] for index in used))
        return run_kernel(part, [given[index] for index in used], into, rows, over, paging)

    folding, finishing = kernel.split_at_states()
    report = run(folding, inputs, states + early, relation)
    if late:
        run(finishing, [*inputs, *filter(None, (state.value for state in states))], late, None)
    return report


class _Pass:
    def __init__(
        self,
        kernel: Kernel,
        inputs: Sequence[RowSource],
        outputs: Sequence[Output],
        rows: int,
        relation: Relation | None,
        paging: Paging,
        choice: Choice,
        deterministic: bool,
        work: Workspace,
    ) -> None:
        self.kernel, self.rows, self.relation, self.choice = kernel, rows, relation, choice
        self.work, self.paging = work, paging
        self.layout = _layout(kernel, relation, choice.strategy, deterministic)
        numbered = list(enumerate(zip(kernel.inputs, inputs, strict=True)))
        self.params = {
            i: work.load(x).reshape(n.shape) for i, (n, x) in numbered if n.attr == PARAM
        }
        self.plan = PLANS[choice.strategy]({i: x for i, (n, x) in numbered if n.attr == SRC}, work)
        self.reads = {i: _stream(n.attr, n, x) for i, (n, x) in numbered if n.attr in (DST, EDGE)}
        self.columns = self._column_stream()
        self.writes, self.total_sinks = self._open(outputs)
        index_dtype = (
            self.columns.dtype if self.columns and self.layout is not Layout.TILE else INT32
        )
        self.runner = chosen_backend()(kernel, self.layout, index_dtype)
        self.runner.start(work)
        self.streams = [*self.reads.values(), *self.writes, *filter(None, [self.columns])]
        self.size = self._allocate_pages()

    def _column_stream(self) -> _Stream | None:
        if self.relation is None or not self.kernel.reads_sources:
            return None
        if self.layout is Layout.BAND and (first := self.relation.first_sources):
            return _Stream(DST, (), first.dtype, first)
        return _Stream(EDGE, (), self.relation.columns.dtype, self.relation.columns)

    def _open(self, outputs: Sequence[Output]) -> tuple[list[_Stream], list[RowSink]]:
        kernel, memory = self.kernel, self.work.manager
        roles = [DST] * len(kernel.row_outputs) + [EDGE] * len(kernel.edge_outputs)
        # Whatever results take from a stripe costs more passes over the sources.
        share = 16 if self.choice.strategy is Strategy.STRIPES else 2
        sinks: dict[int, RowSink] = {}
        for index in sorted(range(len(outputs)), key=lambda index: -outputs[index].bytes_to_hold):
            output, room = outputs[index], memory.available() // share
            per_edge = roles[index : index + 1] == [EDGE]
            if per_edge and not output.held:
                room = min(room, SMALL_LAYOUT)
            sinks[index] = output.open(room, in_order=not (per_edge and kernel.reverse))
        writes = [_stream(role, kernel.results[i], sinks[i]) for i, role in enumerate(roles)]
        return writes, [sinks[index] for index in range(len(roles), len(outputs))]

    def _allocate_pages(self) -> PageSize:
        memory, relation = self.work.manager, self.relation
        sources = list(self.plan.sources.values())

        def cost_of(streams: list[_Stream]) -> PageCost:
            needs = [
                (s.role, s.row_size * s.dtype.itemsize, getattr(s.store, "read_scratch", 0))
                for s in streams
            ]
            return with_sources(page_cost(needs, relation), self.choice.strategy, sources)

        # Pinning what is resident must leave room for the pages of the rest.
        available = memory.available()
        keep_free = max(cost_of(self.streams).least(relation), min(available // 8, LARGEST_PAGE))
        for stream in self.streams:
            stream.array = self.work.pin_leaving(stream.store, keep_free)
        buffered = [stream for stream in self.streams if stream.array is None]
        is_reading = (
            any(s not in self.writes for s in buffered)
            or self.choice.strategy is Strategy.COALESCED
        )
        size = _page_size(
            self.kernel,
            self.layout,
            cost_of(buffered),
            self.rows,
            relation,
            self.paging,
            is_reading,
        )
        for stream in buffered:
            shape = (size.rows if stream.role == DST else size.edges, *stream.row_shape)
            stream.buffers = [self.work.array(shape, stream.dtype) for _ in range(size.slots)]
            self.work.reserve(size.slots * getattr(stream.store, "read_scratch", 0))
        self.plan.allocate(size, self.runner, bool(self.paging.prefetch_depth))
        return size

    def run(self) -> PassReport:
        report = self._report()
        seconds = dict.fromkeys(("waiting", "computing", "writing"), 0.0)
        clock = time.perf_counter()

        def lap(activity: str) -> None:
            nonlocal clock
            before, clock = clock, time.perf_counter()
            seconds[activity] += clock - before

        with closing(prefetched(self._loads(), self.size.slots - 1)) as pages:
            for extent, page in pages:
                lap("waiting")
                self.plan.launch(page)
                lap("computing")
                self._write(extent, page)
                lap("writing")
                report.pages += 1
                report.split_rows += extent.suspend and not extent.resume
        for total, value, sink in zip(
            self.kernel.totals, self.runner.totals(), self.total_sinks, strict=True
        ):
            with np.errstate(all="ignore"):
                reduced = total.reduce.ufunc.reduce(value, total.axes, value.dtype)
                sink.write(0, np.asarray(reduced).astype(total.value.dtype))
        report.seconds, report.pruned_tiles = seconds, self.runner.pruned_tiles
        return report

    def _report(self) -> PassReport:
        lengths = {DST: self.rows, EDGE: self.relation.num_edges if self.relation else 0}
        moved = [
            (s, lengths[s.role] * s.row_size * s.dtype.itemsize)
            for s in self.streams
            if s.array is None
        ]
        written = sum(nbytes for stream, nbytes in moved if stream in self.writes)
        read = sum(nbytes for _, nbytes in moved) - written + self.choice.source_bytes
        if self.relation and not self.relation.offsets.resident:
            read += self.relation.offsets.nbytes
        build, threads = self.runner.build, self.runner.threads
        return PassReport(
            self.kernel, self.layout, self.choice, build, self.size, read, written, threads
        )

    def _loads(self) -> Iterator[partial[tuple[Extent, Page]]]:
        size = self.size
        if self.relation is None:
            extents: Iterator[Extent] = (
                Extent(range(*span)) for span in spans(self.rows, size.rows)
            )
        else:
            extents = cut(self.relation, size.rows, size.edges, self.work, self.kernel.reverse)
            buffers = self.work.array((size.slots, size.rows + 1), np.int64)
        for turn, extent in enumerate(extents):
            slot = turn % size.slots
            offsets = extent.local_offsets(buffers[slot]) if self.relation else None
            yield partial(self._load, extent, offsets, slot)

    def _load(self, extent: Extent, offsets: Array | None, slot: int) -> tuple[Extent, Page]:
        arrays = self.params | {index: s.load(extent, slot) for index, s in self.reads.items()}
        inputs = [arrays.get(index, _ABSENT) for index in range(len(self.kernel.inputs))]
        outputs = [stream.place(extent, slot) for stream in self.writes]
        page = Page(len(extent.rows), inputs, outputs, offsets)
        page.resume, page.suspend = extent.resume, extent.suspend
        if self.columns and self.relation:
            page.columns = self.columns.load(extent, slot)
            if self.layout is Layout.BAND and extent.resume:
                page.columns = page.columns + extent.edges_before
            self.relation.check_columns(page.columns, extent.edges.start)
        return extent, self.plan.attach(page, slot)

    def _write(self, extent: Extent, page: Page) -> None:
        for stream, values in zip(self.writes, page.outputs, strict=True):
            if stream.array is None and not (stream.role == DST and extent.suspend):
                stream.store.write(stream.span(extent).start * stream.row_size, values)  # type: ignore[union-attr]


_ABSENT = np.empty(0)


def _stream(role: str, row: Node, store: RowSource | RowSink) -> _Stream:
    return _Stream(role, row.shape, row.dtype, store)


def _layout(
    kernel: Kernel, relation: Relation | None, strategy: Strategy, deterministic: bool
) -> Layout:
    if relation is None:
        return Layout.ROWS
    if strategy is Strategy.STRIPES:
        return Layout.TILE
    is_band = relation.first_sources and strategy is Strategy.RESIDENT and kernel.reads_sources
    # A band merges every block, which can round otherwise than the other plans do on short rows.
    may_tile = all(fold.merge for fold in kernel.folds) and (kernel.pruning or not deterministic)
    return Layout.BAND if is_band and may_tile and not kernel.reverse else Layout.CSR
