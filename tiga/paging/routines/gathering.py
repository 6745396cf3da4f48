"""Rows chosen by an index, without one read for each: in place, by a cache, or by sorting."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tiga.compiler.ops.indexing import check_bounds
from tiga.dtypes import Array
from tiga.paging.caching.lines import CacheMemory
from tiga.paging.caching.row_cache import RowCache
from tiga.paging.coalescing import costs_by_page_size
from tiga.paging.outputs import Output
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology.relations import INT64
from tiga.storage import shares
from tiga.storage.budgets import KiB
from tiga.storage.files.handles import FileRows
from tiga.storage.formats.zarr_reader import ZarrRows
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import BufferManager, Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Appender, InMemory, RowSink, RowSource, spans
from tiga.storage.strided import page_bytes, span_buffer_bytes

_SORTING_PASSES = 6  # how often two external sorts move each byte, in effect
_READ_COST = 4 * KiB  # a read takes as long as moving this many more bytes
_GROWTH, _LEAST_GROWTH = 8, 1.25  # of a cache, which loses its rows when it grows
_INDEX_BYTES = 24  # for each row of a page: its index, and the cache's request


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
    """`source[index]` while `work` lasts, whole only if it is small. Tiga has made the index."""
    available = work.manager.available()
    shape = index.shape + source.shape[1:]
    if max(shape[0], source.shape[0]) * source.row_bytes <= shares.COPIED_INPUT(available):
        array, order = work.pin_all([source, index])
        if array is not None and order is not None:
            return InMemory(array.take(order, 0, work.array(shape, array.dtype), "clip"))
    array = work.pin_leaving(source, available - shares.GATHERED_TABLE(available))
    if array is None and source.nbytes <= shares.LAYOUT_OF_FILE(available):
        array = work.load(source)
    if array is not None:
        return Taken(array, index, trusted=True)
    output = Output(shape, source.dtype)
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
        in_memory, history = None, _history_of(source, memory)
        step = _page_rows(source, count, memory)
        if fits_in_memory(source) and (
            source.resident or (history.is_new and 2 * _cost(source, index, step) > source.nbytes)
        ):
            in_memory = Taken(work.load(source), index)
        history.is_new = False
        append = Appender(open_sink())
        step = min(step, _page_rows(source, count, memory))  # less is free by now
        if in_memory:
            pages = _pages_of(in_memory, step, work)
        elif history.could_keep(source) or _cost(source, index, step) <= _sort_cost(source, count):
            pages = _through_cache(source, history, index, step, work)
        else:
            pages = _by_sorting(source, index, step, work)
        for page in pages:
            append(page)


class _History:
    """The rows that gathers have kept of a source.

    The cache grows with what has been asked for, so that a few rows never pay for a large one.
    """

    def __init__(self, manager: BufferManager) -> None:
        self.kept, self.is_new, self._asked = CacheMemory(manager, 0), True, 0

    def could_keep(self, source: RowSource) -> bool:
        return source.nbytes <= shares.GATHERED_TABLE(self.kept.manager.available())

    def note(self, source: RowSource, count: int) -> None:
        """Before `count` rows are taken."""
        kept = self.kept
        most = min(shares.GATHER_CACHE(kept.manager.available()), 2 * source.nbytes)
        room = min(_GROWTH * self._asked, most)
        if self._asked > kept.room and room > _LEAST_GROWTH * kept.room:
            kept.drop()
            kept.room = room
        self._asked += count * max(source.row_bytes, _READ_COST)


def _history_of(source: RowSource, manager: BufferManager) -> _History:
    """It outlasts the call for a user's file, whose rows never change."""
    stored = source.stored if isinstance(source, Block) else source
    if not isinstance(stored, FileRows | ZarrRows):
        return _History(manager)
    history: _History = manager.caches.setdefault(stored, _History(manager))
    return history


def _page_rows(source: RowSource, count: int, memory: BufferManager) -> int:
    return max(1, min(count, page_bytes(memory) // (source.row_bytes + _INDEX_BYTES)))


def _cost(source: RowSource, index: RowSource, step: int) -> float:
    """Of reading each page's rows from the source, in bytes."""
    return costs_by_page_size([source], index, step, _READ_COST)[-1][1] * index.shape[0]


def _sort_cost(source: RowSource, count: int) -> int:
    return source.nbytes + _SORTING_PASSES * count * (2 * source.row_bytes + _INDEX_BYTES)


def _pages_of(source: RowSource, step: int, work: Workspace) -> Iterator[Array]:
    work.reserve(source.read_scratch)
    buffer = work.array(step * source.row_size, source.dtype)
    return (source.rows(begin, end, buffer) for begin, end in spans(source.shape[0], step))


def _through_cache(
    source: RowSource, history: _History, index: RowSource, step: int, work: Workspace
) -> Iterator[Array]:
    buffer = work.array((step, *source.shape[1:]), source.dtype)
    for page in _pages_of(index, step, work):
        history.note(source, len(page))
        yield RowCache(source, history.kept).take(page, buffer[: len(page)])


def _by_sorting(source: RowSource, index: RowSource, step: int, work: Workspace) -> Iterator[Array]:
    """Sort the requests by row, answer them in one sweep, and sort the answers back."""
    memory, count = work.manager, index.shape[0]
    cache, buffer = RowCache(source, 0), work.array((step, *source.shape[1:]), source.dtype)
    budget = shares.TWO_SORTS(memory.available() - source.read_scratch)
    row = (source.shape[1:], source.dtype)
    answers = work.enter_context(Sorter(memory, budget, [row], "gather", count))
    with Sorter(memory, budget, [((), INT64)], "gather", count) as requests:
        for page in _pages_of(index, step, work):
            check_bounds(page, source.shape[0], "gather")
            requests.add(page, np.arange(requests.count, requests.count + len(page)))
        for rows, places in requests.sorted():
            for begin, end in spans(len(rows), step):
                answers.add(places[begin:end], cache.take(rows[begin:end], buffer[: end - begin]))
    return (values for _, values in answers.sorted())
