"""Rows chosen by an index, without one read for each: in place, coalesced, or by sorting."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tiga.compiler.ops.indexing import check_bounds
from tiga.dtypes import Array
from tiga.paging.coalescing import UNIQUE_BYTES, Coalescer, costs_by_page_size, distinct_rows
from tiga.paging.outputs import Output
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology.relations import INT64
from tiga.storage import shares
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Appender, RowSink, RowSource, front, spans
from tiga.storage.strided import page_bytes, span_buffer_bytes

_SORTING_PASSES = 6  # how often two external sorts move each byte, in effect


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
    array = work.pin_leaving(source, available - shares.GATHERED_TABLE(available))
    if array is None and source.nbytes <= shares.LAYOUT_OF_FILE(available):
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
        is_there = trial.pin_leaving(source, shares.LEFT_BY_TABLE(memory.available())) is not None
    return is_there or source.nbytes <= shares.GATHERED_TABLE(memory.available())


def gather(source: RowSource, index: RowSource, open_sink: Callable[[], RowSink]) -> None:
    memory, count = current_scope().memory, index.shape[0]
    with memory.workspace("gather") as work:
        in_memory, per_row = None, source.row_bytes * 2 + UNIQUE_BYTES
        step = max(1, min(count, 2 * page_bytes(memory) // per_row))
        if fits_in_memory(source) and (
            source.resident or 2 * _coalesced_cost(source, index, step) > source.nbytes
        ):
            in_memory = Taken(work.load(source), index)
        append = Appender(open_sink())
        step = max(1, min(step, 2 * page_bytes(memory) // per_row))  # less is free by now
        if in_memory:
            pages = _pages_of(in_memory, step, work)
        elif (
            _coalesced_cost(source, index, step)
            <= source.nbytes + _SORTING_PASSES * count * per_row
        ):
            pages = _coalesced(source, index, step, work)
        else:
            pages = _by_sorting(source, index, step, work)
        for page in pages:
            append(page)


def _coalesced_cost(source: RowSource, index: RowSource, step: int) -> float:
    return costs_by_page_size([source], index, step)[-1][1] * index.shape[0]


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
    coalescer = Coalescer(source, span_buffer_bytes())
    work.reserve(coalescer.scratch_bytes + step * UNIQUE_BYTES)
    distinct, chosen = (work.array((step, *source.shape[1:]), source.dtype) for _ in range(2))

    def read(index: Array) -> Array:
        rows, inverse = distinct_rows(index)
        coalescer.read(rows, distinct)
        return distinct.take(inverse, 0, front(chosen, index.shape + source.shape[1:]), "clip")

    return read


def _coalesced(source: RowSource, index: RowSource, step: int, work: Workspace) -> Iterator[Array]:
    return map(_row_reader(source, step, work), _index_pages(source, index, step, work))


def _by_sorting(source: RowSource, index: RowSource, step: int, work: Workspace) -> Iterator[Array]:
    """Sort the requests by row, answer them in one sweep, and sort the answers back."""
    memory, count = work.manager, index.shape[0]
    read, budget = _row_reader(source, step, work), shares.TWO_SORTS(memory.available())
    row = (source.shape[1:], source.dtype)
    answers = work.enter_context(Sorter(memory, budget, [row], "gather", count))
    with Sorter(memory, budget, [((), INT64)], "gather", count) as requests:
        for page in _index_pages(source, index, step, work):
            requests.add(page, np.arange(requests.count, requests.count + len(page)))
        for rows, places in requests.sorted():
            for begin, end in spans(len(rows), step):
                answers.add(places[begin:end], read(rows[begin:end]))
    return (values for _, values in answers.sorted())
