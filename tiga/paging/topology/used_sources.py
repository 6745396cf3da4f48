"""A relation without the sources that no edge comes from. Its edges stay in their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.paging.file_io import io_in_c
from tiga.paging.ranked_bitmap import WORD_BITS, WORD_BYTES, RankedBitmap, word_count
from tiga.paging.topology.building import disk_has_room
from tiga.paging.topology.relations import INT64, Checked, Derived, Relation, index_dtype
from tiga.storage import shares
from tiga.storage.budgets import KiB, MiB
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Appender, RowSource, spans

_SHORTEST_SPAN, _LONGEST_SPAN = 32 * KiB, 2 * MiB  # a longer one would leave the cache
_ROWS_AT_ONCE, _INDEX_BYTES = 2048, 16


class UsedSources(NamedTuple):
    relation: Relation  # whose columns count only those
    rows: RowSource  # which sources they are, in order


class UsedRows(RowSource):
    """`source[rows]`, for ascending rows. Its reads go through the gaps between them."""

    read_scratch = _ROWS_AT_ONCE * _INDEX_BYTES + _SHORTEST_SPAN

    def __init__(self, source: RowSource, rows: RowSource) -> None:
        self.shape, self.dtype = (rows.size, *source.shape[1:]), source.dtype
        self.read_scratch += source.read_scratch
        self._source, self._rows = source, rows

    def read(self, start: int, out: Array) -> None:
        flat, width = out.reshape(-1, copy=False), self.row_size
        while len(flat):
            first, skip = divmod(start, width)
            count = 0 if skip else min(len(flat) // width, _ROWS_AT_ONCE)
            rows = self._rows.rows(first, first + max(count, 1))
            if not (done := count and self._pick(rows, flat)):
                done = min(width - skip, len(flat))
                self._source.read(int(rows[0]) * width + skip, flat[:done])
            start, flat = start + done, flat[done:]

    def _pick(self, rows: Array, flat: Array) -> int:
        """Fill the front of `flat` with as many as one read covers. Returns how many elements."""
        width, places = self.row_size, np.subtract(rows, rows[0], dtype=np.intp)
        # The back of `flat` serves as the buffer, for as long as it is the larger one.
        in_place = min(len(flat) // width // 2, _LONGEST_SPAN // self.row_bytes)
        count = int(places.searchsorted(max(in_place, _SHORTEST_SPAN // self.row_bytes)))
        if count < 2:
            return 0
        length = int(places[count - 1]) + 1
        span = (
            flat[-length * width :] if length <= in_place else np.empty(length * width, self.dtype)
        )
        self._source.read(int(rows[0]) * width, span)
        picked = flat[: count * width].reshape(count, width)
        span.reshape(length, width).take(places[:count], 0, picked, "clip")
        return picked.size


_counts, _used = Derived[int](), Derived[UsedSources]()


def count_used(relation: Relation, most: int) -> int:
    """0 if more than `most` sources are used, or if there is no room for the smaller relation."""
    if not (_used.get(relation) or _has_room(relation)):
        return 0

    def count() -> int:
        with _marking(relation) as (bitmap, pages, _):
            for total in accumulate(map(bitmap.insert, pages())):
                if total > most:  # soon, on most graphs
                    return 0
            return total

    return _counts.of(relation, count, most)


def used_sources(relation: Relation) -> UsedSources:
    """It is built once."""
    return _used.of(relation, partial(_build, relation))


def _has_room(relation: Relation) -> bool:
    in_ram = word_count(relation.num_src) * WORD_BYTES + relation.columns.read_scratch
    on_disk = 2 * relation.num_edges * index_dtype(relation.num_src).itemsize
    fits = in_ram <= shares.NODE_TABLE(current_scope().memory.available())
    return fits and disk_has_room(on_disk)


def _build(relation: Relation) -> UsedSources:
    with _marking(relation) as (bitmap, pages, buffer):
        count = sum(map(bitmap.insert, pages()))
        bitmap.rank()
        ranks = _written(map(bitmap.replace_by_ranks, pages()), relation.num_edges, count)
        rows = _written(bitmap.members(buffer), count, relation.num_src)
    return UsedSources(Relation(count, relation.offsets, ranks, relation.name, trusted=True), rows)


@contextmanager
def _marking(
    relation: Relation,
) -> Iterator[tuple[RankedBitmap, Callable[[], Iterator[Array]], Array]]:
    """An empty bitmap of the sources, a reader of the columns as int64, and that one's buffer."""
    memory, columns = current_scope().memory, Checked(relation, "columns", relation.columns.dtype)
    with memory.workspace("finding the sources in use") as work, io_in_c():
        words = work.array((word_count(relation.num_src), 2), INT64)
        words[...] = 0
        work.reserve(columns.read_scratch)
        step = max(shares.STREAM_BUFFER(memory.available()) // INT64.itemsize, WORD_BITS)
        narrow, wide = work.array(step, columns.dtype), work.array(step, INT64)
        work.reserve(wide.nbytes)  # for narrowing what is written

        def pages() -> Iterator[Array]:
            for begin, end in spans(relation.num_edges, step):
                wide[: end - begin] = columns.rows(begin, end, narrow)
                yield wide[: end - begin]

        yield RankedBitmap(words), pages, wide


def _written(parts: Iterator[Array], length: int, limit: int) -> Block:
    block = Block.on_disk(current_scope().memory, (length,), index_dtype(limit))
    append = Appender(block)
    for part in parts:
        append(part)
    return block
