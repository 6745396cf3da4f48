"""A rank's rows as a relation of their own, whose sources are the owned ones and then the ghosts.

The rows are read once. A ghost waits in the copy as `~id` until all are known, and then gets its
place among them from a bitmap, which covers as many ids at a time as the budget allows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from tiga.dtypes import Array
from tiga.paging.topology.relations import INT64, Relation, index_dtype
from tiga.storage import shares
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import spans
from tiga.storage.strided import page_bytes

_TEMPORARY_BYTES = 64  # for each element of a page
_WORD_BYTES = 17  # for 64 ids: their bits, and the counts of those in the word and before it
_ONE = np.uint64(1)


def renumbered(
    relation: Relation, owned: Mapping[str, range], on_ghosts: Callable[[Array], None]
) -> Relation:
    """`on_ghosts` is called with the ids of all the ghosts, a few at a time and ascending."""
    with current_scope().memory.workspace("planning a halo") as work:
        return _Renumbering(relation, owned, work).run(on_ghosts)


class _Renumbering:
    def __init__(self, relation: Relation, owned: Mapping[str, range], work: Workspace) -> None:
        self.relation, self.work, memory = relation, work, work.manager
        self.sources, self.rows, self.edges = owned["src"], owned["dst"], owned["edge"]
        dtype = index_dtype(relation.num_src + 1)
        nbytes = INT64.itemsize * (len(self.rows) + 1) + dtype.itemsize * len(self.edges)
        room = nbytes if nbytes <= shares.SHARD(memory.available()) else 0
        self.offsets = Block.create(memory, (len(self.rows) + 1,), INT64, room=room)
        self.columns = Block.create(memory, (len(self.edges),), dtype, room=room)
        longest = max(len(self.edges), len(self.rows), 64)
        self.step = max(1, min(longest, 2 * page_bytes(memory) // _TEMPORARY_BYTES))
        work.reserve(self.step * _TEMPORARY_BYTES)
        work.reserve(max(relation.offsets.read_scratch, relation.columns.read_scratch))
        self.pages_with_ghosts: list[tuple[int, int]] = []

    def run(self, on_ghosts: Callable[[Array], None]) -> Relation:
        self._copy_offsets()
        ids, count = self.relation.num_src, len(self.sources)
        words = max(
            1, min(-(-ids // 64), shares.NODE_TABLE(self.work.manager.available()) // _WORD_BYTES)
        )
        bitmap = _Bitmap(words, self.work)
        for first in range(0, max(ids, 1), 64 * words):
            bitmap.fill(first, self._reread() if first else self._copy_columns())
            for ghosts in bitmap.members(self.step):
                on_ghosts(ghosts)
            for begin, page in self._reread():
                bitmap.renumber(page, count)
                self.columns.write(begin, page)
            count += len(bitmap)
        return Relation(count, self.offsets, self.columns, trusted=True)

    def _copy_offsets(self) -> None:
        for begin, end in spans(max(len(self.rows), 1), self.step):
            first, last = self.rows.start + begin, min(self.rows.start + end, self.rows.stop)
            self.relation.check_offsets(page := self.relation.offsets.rows(first, last + 1), first)
            self.offsets.write(begin, page - self.edges.start)

    def _copy_columns(self) -> Iterator[tuple[int, Array]]:
        """Yields the pages that have ghosts."""
        for begin, end in spans(len(self.edges), self.step):
            ids = self.relation.columns.rows(self.edges.start + begin, self.edges.start + end)
            self.relation.check_columns(ids, self.edges.start + begin)
            ids = ids.astype(self.columns.dtype, copy=False)
            page = ids - self.sources.start
            if page.min() < 0 or page.max() >= len(self.sources):
                page = np.where((page < 0) | (page >= len(self.sources)), ~ids, page)
                self.pages_with_ghosts.append((begin, end))
                yield begin, page
            self.columns.write(begin, page)

    def _reread(self) -> Iterator[tuple[int, Array]]:
        return ((begin, self.columns.rows(begin, end)) for begin, end in self.pages_with_ghosts)


class _Bitmap:
    """The ghosts among consecutive ids, and how many of them come before each."""

    def __init__(self, words: int, work: Workspace) -> None:
        self.bits, self.before = work.array(words, "<u8"), work.array(words + 1, INT64)
        work.reserve(words)

    def __len__(self) -> int:
        return int(self.before[-1])

    def fill(self, first: int, pages: Iterable[tuple[int, Array]]) -> None:
        self.first, self.bits[:] = first, 0
        for _, page in pages:
            np.bitwise_or.at(self.bits, *self._find(page)[1:])
        self.before[0], self.before[1:] = 0, np.bitwise_count(self.bits)
        np.cumsum(self.before, out=self.before)

    def members(self, step: int) -> Iterator[Array]:
        for begin, end in spans(len(self.bits), max(step // 64, 1)):
            if self.before[end] > self.before[begin]:
                flags = np.unpackbits(self.bits[begin:end].view(np.uint8), bitorder="little")
                yield np.flatnonzero(flags) + (self.first + 64 * begin)

    def renumber(self, page: Array, start: int) -> None:
        places, words, bits = self._find(page)
        page[places] = start + self.before[words] + np.bitwise_count(self.bits[words] & bits - _ONE)

    def _find(self, page: Array) -> tuple[Array, Array, Array]:
        """Where the page has ghosts among these ids, and the word and the bit of each."""
        offsets = (~page).astype(np.int64) - self.first
        places = np.flatnonzero((offsets >= 0) & (offsets < 64 * len(self.bits)))
        offsets = offsets[places]
        return places, offsets >> 6, _ONE << (offsets & 63).view(np.uint64)
