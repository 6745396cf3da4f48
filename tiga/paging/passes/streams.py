"""Arrays that a pass reads or writes a page at a time."""

from __future__ import annotations

import math

from tiga.compiler.kernel import DST
from tiga.dtypes import Array
from tiga.paging.passes.memory import PassMemory
from tiga.paging.planning.workload import Operand
from tiga.paging.topology.pages import Extent


class Stream:
    """Its pages are views of the array if that is in memory, and otherwise go through buffers."""

    def __init__(self, operand: Operand, memory: PassMemory) -> None:
        self.operand, self.store, self._report = operand, memory.stores[operand.name], memory.report
        self._work = memory.work.host if operand.on_host else memory.work
        self._row_size, self._by_row = math.prod(operand.row_shape), operand.role == DST
        self._buffers = memory.buffers.get(operand.name, [])
        self.is_buffered = bool(self._buffers)
        self._kept: Array | None = None  # the rows that are in memory, from the first on
        if not self.is_buffered:
            self.keep(memory.whole[operand.name], operand.rows)

    def keep(self, array: Array, rows: int) -> None:
        self._kept = array.reshape(rows, *self.operand.row_shape)

    def is_kept(self, extent: Extent) -> bool:
        return self._kept is not None and span_of(extent, self._by_row).stop <= len(self._kept)

    def place(self, extent: Extent, slot: int) -> Array:
        """Where the page's rows are, or are going to be."""
        span, kept = span_of(extent, self._by_row), self._kept
        if kept is not None and span.stop <= len(kept):
            return kept[span.start : span.stop]
        return self._buffers[slot][: len(span)]

    def load(self, extent: Extent, slot: int) -> Array:
        page = self.place(extent, slot)
        if self.is_buffered and page.nbytes and not self.is_kept(extent):
            self._work.read(self.store, span_of(extent, self._by_row).start * self._row_size, page)
            self._report.count(read=page.nbytes)
        return page

    def flush(self, extent: Extent, page: Array) -> None:
        if self.is_buffered and not (self._by_row and extent.suspend):
            self._work.write(self.store, span_of(extent, self._by_row).start * self._row_size, page)
            self._report.count(written=page.nbytes)


def span_of(extent: Extent, by_row: bool) -> range:
    return extent.rows if by_row else extent.edges
