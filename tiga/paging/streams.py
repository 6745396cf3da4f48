"""Arrays that a pass reads or writes a page at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from tiga.compiler.kernel import DST
from tiga.dtypes import Array, NumpyDType, Shape
from tiga.paging.topology.pages import Extent
from tiga.storage.memory.buffers import Workspace
from tiga.storage.rows import RowSink, RowSource


@dataclass(eq=False)
class Stream:
    """Its pages are views of `array` if that is pinned, and otherwise go through `buffers`."""

    role: str  # DST or EDGE
    row_shape: Shape
    dtype: NumpyDType
    store: RowSource | RowSink | None = None  # None: an output that is not opened yet
    is_input: bool = True
    array: Array | None = None
    buffers: Sequence[Array] = ()
    front: Array | None = None  # the first rows, if a loop keeps those in memory
    work: Workspace = field(init=False)  # that has the array or the buffers

    @cached_property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    @property
    def row_bytes(self) -> int:
        return self.row_size * self.dtype.itemsize

    @property
    def read_scratch(self) -> int:
        return cast(RowSource, self.store).read_scratch if self.is_input else 0

    def place(self, extent: Extent, slot: int) -> Array:
        span, size = self._span(extent), self.row_size
        if self.array is None:
            return self.buffers[slot][: len(span)]
        return self.array.reshape(-1)[span.start * size : span.stop * size].reshape(
            len(span), *self.row_shape
        )

    def is_in_front(self, extent: Extent) -> bool:
        return self.front is not None and self._span(extent).stop <= len(self.front)

    def load(self, extent: Extent, slot: int) -> Array:
        if self.front is not None and self.is_in_front(extent):
            span = self._span(extent)
            return self.front[span.start : span.stop]
        page = self.place(extent, slot)
        if self.array is None and len(page) * self.row_size:
            start = self._span(extent).start * self.row_size
            self.work.read(cast(RowSource, self.store), start, page)
        return page

    def flush(self, extent: Extent, page: Array) -> None:
        if self.array is None and not (self.role == DST and extent.suspend):
            start = self._span(extent).start * self.row_size
            self.work.write(cast(RowSink, self.store), start, page)

    def _span(self, extent: Extent) -> range:
        return extent.rows if self.role == DST else extent.edges
