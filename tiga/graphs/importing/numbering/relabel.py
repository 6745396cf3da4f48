"""From the user's ids to rows: by their rank among all ids, or as they stand."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from typing import Protocol

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import Chunk, refuse_any
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.numbering.bitmap import BitmapNumbering
from tiga.graphs.importing.numbering.dictionary import DictionaryNumbering, as_texts
from tiga.graphs.importing.numbering.id_tape import SIGN, Extent, IdTape
from tiga.graphs.importing.numbering.sorted_ids import SortedNumbering, distinct_if_few
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.text.rows import row_numbers
from tiga.storage.formats.gfg import StoreWriter

# With its sign flipped and its high byte first, an integer sorts as a string of eight bytes.
_SORTABLE = np.dtype(">i8")


class Numbering(Protocol):
    """Making one writes the distinct ids to the store."""

    count: int

    def rows(self) -> Generator[Array]:
        """The rows of each batch on the tape."""


def fastest_numbering(ids: IdTape, writer: StoreWriter, job: Job) -> Numbering:
    if ids.has_strings:
        numbering = DictionaryNumbering(
            ids.strings(), ids.extent, lambda each: writer.add_ids(as_texts(each)), job
        )
    elif BitmapNumbering.suits(ids, job):
        return BitmapNumbering(ids, writer, job)
    elif distinct := distinct_if_few(ids, job):
        return SortedNumbering(ids, distinct, writer, job)
    else:
        numbering = _as_strings(ids, writer, job)
    ids.close()
    return numbering


def _as_strings(ids: IdTape, writer: StoreWriter, job: Job) -> DictionaryNumbering:
    size, count, most = _SORTABLE.itemsize, ids.extent.count, ids.extent.batch_count
    batches = (
        Strings.packed((keys ^ SIGN).astype(_SORTABLE).view(np.uint8), np.full(len(keys), size))
        for keys in ids.integers()
    )

    def emit(strings: Strings) -> None:
        writer.add_ids(ids.ids_of(strings.joined().view(_SORTABLE) ^ SIGN))

    return DictionaryNumbering(batches, Extent(count, size * count, most, size * most), emit, job)


class LiteralIds:
    """Takes ids as row numbers. `counts` is final once all chunks have been checked.

    `fixed` is the number of nodes if the user has set it, with what to do about a larger id.
    """

    def __init__(self, fixed: tuple[int, str] | None, job: Job) -> None:
        self._fixed, self._job = fixed, job
        self.counts = 0, 0
        if fixed:
            self.declare("num_nodes", (fixed[0], fixed[0]))

    def declare(self, name: str, counts: tuple[int, int] | None) -> None:
        if counts and not (self._fixed and any(self.counts)):
            if counts[1] > self._job.most_rows:
                raise ValueError(
                    f"{name}: {self._job.too_many(counts[1])}; import with relabelling"
                )
            self.counts = max(self.counts, counts)

    def checked(self, chunk: Chunk) -> Chunk:
        self.declare(chunk.origin.name, chunk.origin.counts)
        rows = [row_numbers(ids, chunk.locate, "import with relabelling") for ids in chunk.ids]
        if self.counts[0] == self.counts[1]:  # else it is a matrix, whose reader has checked it
            count = max(int(each.max()) for each in rows) + 1
            limit = self._fixed[0] if self._fixed else self._job.most_rows
            if count > limit or min(each.min() for each in rows) < 0:
                self._refuse(np.column_stack(rows), limit, chunk)
            self.counts = max(self.counts, (count, count))
        return replace(chunk, ids=tuple(rows))

    def _refuse(self, rows: Array, limit: int, chunk: Chunk) -> None:
        outside = (rows < 0) | (rows >= limit)

        def cause(index: int) -> str:
            row = int(rows[index][outside[index]][0])
            if row < 0:
                return f"the id {row} is negative, so not a row number; import with relabelling"
            if self._fixed:
                return f"the id {row} is out of range for {limit} nodes; {self._fixed[1]}"
            return f"with the id {row}, {self._job.too_many(row + 1)}; import with relabelling"

        refuse_any(outside.max(axis=1), chunk.locate, cause)
