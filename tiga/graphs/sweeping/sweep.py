"""Sweeps: reading all rows of an adjacency in pages, any number of times."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tiga.compiler.kernel import BLOCK_EDGES
from tiga.dtypes import Array
from tiga.graphs.sweeping.adjacency import Adjacency
from tiga.graphs.sweeping.page import Page, Routine, Side
from tiga.kernels.threads import run_spans
from tiga.paging.file_io import io_in_c
from tiga.paging.read_ahead import read_ahead
from tiga.paging.topology import relations
from tiga.paging.topology.pages import Extent, cut
from tiga.paging.topology.relations import INT64, Relation
from tiga.storage import shares
from tiga.storage.budgets import MiB
from tiga.storage.memory.scope import PREFETCH_DEPTH, current_scope
from tiga.storage.rows import RowSource

_SMALLEST_READ_AHEAD = MiB  # for a smaller page, waking a reader costs more than it saves
_LONGEST_READ = 8 * MiB
_PADDING = 64  # bytes a page, to align its arrays


class Sweep:
    """Checked pages of one adjacency, or of two with the same rows, within `room` bytes.

    The page in use, and with `ahead` those that are read ahead, take `share` of the room. With
    `keep`, the pages that fit in the rest stay there for the next sweep. A row of up to
    `longest_row` edges is never split. A page is valid until the next is asked for.
    """

    def __init__(
        self,
        sides: Sequence[Adjacency],
        threads: int,
        room: int,
        share: shares.Share = shares.SWEPT_PAGES,
        ahead: bool = True,
        keep: bool = True,
        longest_row: int = 0,
    ) -> None:
        self._sides, self._threads = sides, threads
        self._work = current_scope().memory.workspace("sweeping the edges")
        self._views: dict[RowSource, Array] = {}
        self._kept: dict[int, Page] = {}
        self._reading: Generator[Page] | None = None
        try:
            self._prepare(room, share(room), ahead, keep, longest_row)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop_reading()
        for each in (self._kept, self._views):
            each.clear()
        self._slots, self._homes = list[Array](), dict[int, Array]()
        self._work.__exit__(None, None, None)

    def __iter__(self) -> Iterator[Page]:
        return self.pages()

    def pages(self, wanted: Callable[[range], bool] = bool) -> Iterator[Page]:
        """The pages in order. Those whose rows are not `wanted`, asked up front, are not read."""
        self._stop_reading()
        chosen = [index for index, extent in enumerate(self._extents) if wanted(extent.rows)]
        loads = [
            partial(self._load, self._extents[index], self._homes.get(index, slot))
            for index, slot in zip((x for x in chosen if x not in self._kept), cycle(self._slots))
        ]
        self._reading = reading = read_ahead(loads, len(self._slots) - 1)
        for index in chosen:
            page = self._kept.get(index) or next(reading)
            if index in self._homes:
                self._kept[index] = page
            yield page

    def from_row(self, first: int) -> Iterator[tuple[Page, range]]:
        """The pages that have rows from `first` on, each with those rows."""
        for page in self.pages(lambda rows: rows.stop > first):
            yield page, range(max(page.rows.start, first), page.rows.stop)

    def run(self, routine: Routine, *arguments: Any) -> int:
        """One sweep: the sum of `Page.run` over all pages."""
        return sum(page.run(routine, *arguments) for page in self)

    def _stop_reading(self) -> None:
        """A sweep that was left early may still have readers writing to the slots."""
        if self._reading:
            self._reading.close()

    # Dividing the room.

    def _prepare(
        self, room: int, for_pages: int, ahead: bool, keep: bool, longest_row: int
    ) -> None:
        memory = self._work.manager
        others = memory.available() - room
        depth = (current_scope().prefetch_depth or PREFETCH_DEPTH) if ahead else 0
        depth = max(min(depth, for_pages // _SMALLEST_READ_AHEAD - 1), 0)
        arrays = [each for side in self._sides for each in _arrays_of(side)]
        for source, dtype in arrays:
            if source.dtype == dtype:
                view = self._work.pin_leaving(source, others + room // 2)
                self._views.update({} if view is None else {source: view})
        self._cut(for_pages // (depth + 1), longest_row)
        sizes = [self._bytes_of(extent) for extent in self._extents]
        slots = min(depth + 1, len(sizes)) or 1
        self._work.reserve(slots * self._temporaries(arrays))
        spare = shares.KEPT_PAGES(memory.available() - others) if keep else 0
        slot_bytes = 0 if sum(sizes) <= spare else max(sizes, default=0)
        self._slots = [self._work.array(slot_bytes, np.uint8) for _ in range(slots)]
        self._homes = self._allot(sizes, spare - slots * slot_bytes)

    def _cut(self, page_bytes: int, longest_row: int) -> None:
        """Unless one page holds all, a quarter of each is for rows and the rest for edges."""
        relation = _joined([side.relation for side in self._sides])
        edge_bytes = max(
            sum(
                np.dtype(dtype).itemsize + source.dtype.itemsize * (source.dtype != dtype)
                for source, dtype in _arrays_of(side)[1:]
            )
            for side in self._sides
        )
        row_bytes = 1 + sum(8 + 4 * (x.relation.offsets.dtype != INT64) for x in self._sides)
        max_rows, max_edges = relation.num_dst, relation.num_edges
        if max_rows * row_bytes + max_edges * edge_bytes > page_bytes:
            max_rows, max_edges = page_bytes // 4 // row_bytes, page_bytes * 3 // 4 // edge_bytes
        max_rows, max_edges = max(max_rows, 1), max(max_edges, longest_row, BLOCK_EDGES)
        with self._work.manager.workspace(self._work.what) as work:
            extents = cut(relation, min(max_rows, relation.num_dst), max_edges, work)
            self._extents = [replace(extent, offsets=None) for extent in extents]
        self.max_rows = max((len(extent.rows) for extent in self._extents), default=0)
        self.max_edges = max((len(extent.edges) for extent in self._extents), default=0)

    def _bytes_of(self, extent: Extent) -> int:
        """The most that a page copies, wherever its edges fall among the sides."""
        edge_bytes = max(
            sum(np.dtype(to).itemsize for x, to in _arrays_of(side)[1:] if x not in self._views)
            for side in self._sides
        )
        copied = sum(side.relation.offsets not in self._views for side in self._sides)
        nbytes = 8 * copied * (len(extent.rows) + 1) + edge_bytes * len(extent.edges)
        return nbytes - nbytes % 8 + _PADDING

    def _temporaries(self, arrays: list[tuple[RowSource, DTypeLike]]) -> int:
        """What one read allocates: its own scratch, a check's, and a copy to convert."""
        return self.max_rows + max(
            source.read_scratch
            + source.dtype.itemsize
            * (source.dtype != dtype)
            * (self.max_rows + 1 if dtype is np.int64 else self.max_edges)
            for source, dtype in arrays
        )

    def _allot(self, sizes: list[int], room: int) -> dict[int, Array]:
        """Memory of their own for the first pages."""
        ends = np.cumsum(sizes, dtype=np.int64)
        ends = ends[ends <= room]
        memory = self._work.array(int(ends.max(initial=0)), np.uint8)
        return dict(enumerate(np.split(memory, ends)[:-1]))

    # Reading.

    def _load(self, extent: Extent, memory: Array) -> Page:
        def read(source: RowSource, span: range, dtype: DTypeLike, check: Any = None) -> Array:
            nonlocal memory
            if (view := self._views.get(source)) is not None:
                values = out = view[span.start : span.stop]
            else:
                nbytes = len(span) * np.dtype(dtype).itemsize
                out, memory = memory[:nbytes].view(dtype), memory[nbytes + -nbytes % 8 :]
                values = out if source.dtype == dtype else np.empty(len(span), source.dtype)
                _read_in_parts(source, span.start, values, self._threads)
            if check:
                check(values, span.start)
            if source.dtype != dtype:
                out[:] = values
            return out

        sides, rows = [], extent.rows
        skip, count = extent.edges_before, len(extent.edges)
        for relation, weights in self._sides:
            bounds = range(rows.start, rows.stop + 1)
            offsets = read(relation.offsets, bounds, np.int64, relation.check_offsets)
            edges = range(offsets[0], offsets[-1])
            if extent.resume or extent.suspend:
                edges, skip = edges[skip : skip + count], max(skip - len(edges), 0)
                offsets, count = np.array([edges.start, edges.stop]), count - len(edges)
            columns = read(relation.columns, edges, np.int32, relation.check_columns)
            values = read(weights, edges, np.float64) if weights else None
            sides.append(Side(offsets, columns, values))
        return Page(extent, sides, self._threads)


def _read_in_parts(source: RowSource, start: int, out: Array, threads: int) -> None:
    """Fill a vector. A long one is read on all threads, and Ctrl-C is heard meanwhile."""

    def read(begin: int, end: int) -> None:
        source.read(start + begin, out[begin:end])

    with io_in_c():
        run_spans(read, len(out), _LONGEST_READ // out.itemsize, threads)


def _arrays_of(side: Adjacency) -> list[tuple[RowSource, DTypeLike]]:
    """Its offsets, then its arrays for each edge, with the types that a page has them in."""
    relation, weights = side
    arrays: list[tuple[RowSource, DTypeLike]] = [
        (relation.offsets, np.int64),
        (relation.columns, np.int32),
    ]
    return [*arrays, (weights, np.float64)] if weights else arrays


def _joined(sides: Sequence[Relation]) -> Relation:
    """A relation whose rows are as long as those of all `sides` together."""
    if len(sides) == 1:
        return sides[0]
    edges = relations.positions(sum(side.num_edges for side in sides))
    return Relation(0, _Sum([side.offsets for side in sides]), edges, sides[0].name)


class _Sum(RowSource):
    def __init__(self, terms: Sequence[RowSource]) -> None:
        self._terms, self.shape, self.dtype = terms, terms[0].shape, INT64
        self.read_scratch = max(term.read_scratch for term in terms)

    def read(self, start: int, out: Array) -> None:
        out[:] = 0
        with current_scope().memory.reserve(out.nbytes, "sweeping the edges"):
            for term in self._terms:
                out += term.rows(start, start + len(out))
