"""Rows chosen by an index, without one read for each: in place, coalesced, or by sorting."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tiga.compiler.ops.indexing import check_bounds
from tiga.dtypes import Array
from tiga.paging.outputs import Output
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology.building import SMALL_LAYOUT
from tiga.paging.topology.relations import INT64
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Appender, RowSink, RowSource, front, spans
from tiga.storage.strided import SMALLEST_GAP, page_bytes, span_buffer_bytes

UNIQUE_BYTES = 56
"""Temporary memory for each index while the distinct ones are found and read."""

_SAMPLES = 4
_LARGEST_SAMPLE = 1 << 16
_SORTING_PASSES = 6  # how often two external sorts move each byte, in effect


class Coalescer:
    """Reads ascending, distinct rows of a source, taking those that lie close in one read."""

    def __init__(self, source: RowSource) -> None:
        self.source = source
        self._row_bytes = max(source.row_bytes, 1)
        self._longest = max(1, min(source.shape[0], span_buffer_bytes() // self._row_bytes))
        self._overhead = max(SMALLEST_GAP, source.grain)
        self.scratch_bytes = self._longest * self._row_bytes + source.read_scratch

    def read(self, rows: Array, out: Array) -> None:
        for begin, end in zip(*(each.tolist() for each in self._runs(rows)), strict=True):
            first, last = int(rows[begin]), int(rows[end - 1])
            if last - first == end - 1 - begin:
                self.source.rows(first, last + 1, out[begin:end])
            else:
                span = self.source.rows(first, last + 1)
                span.take(rows[begin:end] - first, 0, out[begin:end], "clip")

    def cost(self, rows: Array) -> int:
        """The bytes that `read` would move, with a charge for each read."""
        begins, ends = self._runs(rows)
        covered = int((rows[ends - 1] - rows[begins] + 1).sum())
        return covered * self._row_bytes + len(begins) * self._overhead

    def _runs(self, rows: Array) -> tuple[Array, Array]:
        far = np.diff(rows) > max(1, self._overhead // self._row_bytes)
        cuts = np.flatnonzero(far | (np.diff(rows // self._longest) != 0)) + 1
        bounds = np.concatenate([[0], cuts, [len(rows)]]) if len(rows) else cuts
        return bounds[:-1], bounds[1:]


def coalesced_cost(sources: list[RowSource], index: RowSource, page: int) -> int:
    """What reading the distinct rows of each `page` indices would move, from a few samples."""
    count, memory = index.shape[0], current_scope().memory
    page = max(1, min(page, count, _LARGEST_SAMPLE, memory.available() // 2 // UNIQUE_BYTES))
    starts = np.unique(np.linspace(0, max(count - page, 0), _SAMPLES).astype(int)).tolist()
    with memory.reserve(page * UNIQUE_BYTES + index.read_scratch, "sampling an index"):
        samples = (np.unique(index.rows(start, min(start + page, count))) for start in starts)
        cost = sum(Coalescer(source).cost(rows) for rows in samples for source in sources)
    return cost * count // (page * len(starts))


class Taken(RowSource):
    """The rows of an array in memory, in the order of an index, gathered when they are read."""

    def __init__(self, array: Array, index: RowSource, trusted: bool = False) -> None:
        self._array, self._index, self._trusted = array, index, trusted
        self.shape, self.dtype = index.shape + array.shape[1:], array.dtype
        self._step = max(1, min(index.size, span_buffer_bytes() // 16))
        self.read_scratch = 16 * self._step + index.read_scratch

    def read(self, start: int, out: Array) -> None:
        """Only whole rows can be read."""
        if not out.size:
            return
        first, rows = start // self.row_size, out.reshape(-1, *self.shape[1:])
        for begin, end in spans(len(rows), self._step):
            index = self._index.rows(first + begin, first + end)
            if not self._trusted:
                check_bounds(index, len(self._array), "gather")
            self._array.take(index, 0, rows[begin:end], "clip")


def reordered(source: RowSource, index: RowSource, work: Workspace) -> RowSource:
    """`source[index]` while `work` lasts, never whole in memory. Tiga has made the index."""
    available = work.manager.available()
    array = work.pin_leaving(source, available // 2)
    if array is None and source.nbytes <= min(SMALL_LAYOUT, available // 8):
        array = work.load(source)
    if array is not None:
        return Taken(array, index, trusted=True)
    output = Output(index.shape + source.shape[1:], source.dtype)
    gather(source, index, lambda: output.open(room=0))
    assert output.value
    return output.value


def fits_in_memory(source: RowSource) -> bool:
    """Whether it can be all in RAM and leave room to work."""
    memory = current_scope().memory
    with memory.workspace("planning") as trial:
        is_there = trial.pin_leaving(source, memory.available() // 4) is not None
    return is_there or source.nbytes <= memory.available() // 2


def gather(source: RowSource, index: RowSource, open_sink: Callable[[], RowSink]) -> None:
    memory, count = current_scope().memory, index.shape[0]
    with memory.workspace("gather") as work:
        in_memory, per_row = None, source.row_bytes * 2 + UNIQUE_BYTES
        step = max(1, min(count, 2 * page_bytes(memory) // per_row))
        if fits_in_memory(source) and (
            source.resident or 2 * coalesced_cost([source], index, step) > source.nbytes
        ):
            in_memory = Taken(work.load(source), index)
        append = Appender(open_sink())
        step = max(1, min(step, 2 * page_bytes(memory) // per_row))  # less is free by now
        if in_memory:
            pages = _pages_of(in_memory, step, work)
        elif (
            coalesced_cost([source], index, step)
            <= source.nbytes + _SORTING_PASSES * count * per_row
        ):
            pages = _coalesced(source, index, step, work)
        else:
            pages = _by_sorting(source, index, step, work)
        for page in pages:
            append(page)


def _pages_of(source: RowSource, step: int, work: Workspace) -> Iterator[Array]:
    work.reserve(source.read_scratch)
    buffer = work.array(step * source.row_size, source.dtype)
    return (source.rows(begin, end, buffer) for begin, end in spans(source.shape[0], step))


def _index_pages(
    source: RowSource, index: RowSource, step: int, work: Workspace
) -> Iterator[Array]:
    for page in _pages_of(index, step, work):
        check_bounds(page, source.shape[0], "gather")
        yield page


def _row_reader(source: RowSource, step: int, work: Workspace) -> Callable[[Array], Array]:
    """A function that gives `source[index]` for up to `step` indices, valid until its next call."""
    coalescer = Coalescer(source)
    work.reserve(coalescer.scratch_bytes + step * UNIQUE_BYTES)
    distinct, chosen = (work.array((step, *source.shape[1:]), source.dtype) for _ in range(2))

    def read(index: Array) -> Array:
        rows, inverse = np.unique(index, return_inverse=True)
        coalescer.read(rows, distinct)
        return distinct.take(inverse, 0, front(chosen, index.shape + source.shape[1:]), "clip")

    return read


def _coalesced(source: RowSource, index: RowSource, step: int, work: Workspace) -> Iterator[Array]:
    return map(_row_reader(source, step, work), _index_pages(source, index, step, work))


def _by_sorting(source: RowSource, index: RowSource, step: int, work: Workspace) -> Iterator[Array]:
    """Sort the requests by row, answer them in one sweep, and sort the answers back."""
    memory, count = work.manager, index.shape[0]
    read, budget = _row_reader(source, step, work), memory.available() // 3
    row = (source.shape[1:], source.dtype)
    answers = work.enter_context(Sorter(memory, budget, [row], "gather", count))
    with Sorter(memory, budget, [((), INT64)], "gather", count) as requests:
        for page in _index_pages(source, index, step, work):
            requests.add(page, np.arange(requests.count, requests.count + len(page)))
        for rows, places in requests.sorted():
            for begin, end in spans(len(rows), step):
                answers.add(places[begin:end], read(rows[begin:end]))
    return (values for _, values in answers.sorted())
