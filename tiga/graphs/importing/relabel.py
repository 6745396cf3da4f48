"""From the user's ids to rows: by their rank among all ids, or as they stand."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.bitmap import BitmapNumbering
from tiga.graphs.importing.chunks import Chunk, refuse_any
from tiga.graphs.importing.dictionary import DictionaryNumbering
from tiga.graphs.importing.id_tape import IdTape
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.sorted_ids import SortedNumbering, distinct_if_few
from tiga.graphs.importing.sources import Stream
from tiga.graphs.importing.tape import Tape
from tiga.graphs.importing.text import row_numbers
from tiga.storage.budgets import format_bytes
from tiga.storage.formats.gfg import StoreWriter

Nodes = Callable[[], Iterable[Chunk]]  # called after the edges are read, to have their memory

_OFFSET_BYTES = 8


class Numbering(Protocol):
    """Making one writes the distinct ids to the store."""

    count: int

    def rows(self) -> Iterator[Array]:
        """The rows of each batch on the tape."""


def _fastest_numbering(ids: IdTape, writer: StoreWriter, job: Job) -> Numbering:
    if BitmapNumbering.suits(ids, job):
        return BitmapNumbering(ids, writer, job)
    if not ids.has_strings and (distinct := distinct_if_few(ids, job)):
        return SortedNumbering(ids, distinct, writer, job)
    return DictionaryNumbering(ids, writer, job)


class RankedIds:
    """Reads all edges to scratch files, numbers their ids, and writes those to the store."""

    def __init__(self, edges: Stream, nodes: Nodes, writer: StoreWriter, job: Job) -> None:
        self._origin, self._chunks = edges.origin, 0
        ids = IdTape(job)
        self._fields = {
            name: Tape(job.scratch_file(), shape) for name, (shape, _) in edges.schema.items()
        }
        for chunk in edges:
            self._chunks += 1
            for each in chunk.ids:
                ids.append(each)
            for name, tape in self._fields.items():
                tape.append(chunk.fields[name])
        for chunk in nodes():
            ids.append(chunk.ids[0])
        self._numbering = _fastest_numbering(ids, writer, job)
        self.counts = self._numbering.count, self._numbering.count

    def __iter__(self) -> Iterator[Chunk]:
        rows = self._numbering.rows()
        fields = {name: iter(tape) for name, tape in self._fields.items()}
        for _ in range(self._chunks):
            values = {name: next(each) for name, each in fields.items()}
            yield Chunk((next(rows), next(rows)), values, self._origin, str)
        for _ in rows:  # those of the node list; at its end the numbering frees its files
            pass
        for tape in self._fields.values():
            tape.close()


class LiteralIds:
    """Takes ids as row numbers. `counts` is final once all edges have passed."""

    def __init__(
        self, edges: Stream, nodes: Nodes, writer: StoreWriter, num_nodes: int | None
    ) -> None:
        self._edges, self._nodes, self._num_nodes = edges, nodes, num_nodes
        self._free_bytes = shutil.disk_usage(writer.path.absolute().parent).free
        declared = edges.origin.counts if num_nodes is None else (num_nodes, num_nodes)
        self.counts = declared or (0, 0)
        if self.counts[1] * _OFFSET_BYTES > self._free_bytes:
            raise ValueError(f"{edges.origin.name}: {self._too_many(self.counts[1])}")
        self._is_square = self.counts[0] == self.counts[1]

    def __iter__(self) -> Iterator[Chunk]:
        yield from map(self._checked, self._edges)
        for chunk in self._nodes():
            self._checked(chunk)

    def _checked(self, chunk: Chunk) -> Chunk:
        rows = row_numbers(chunk.ids, chunk.locate, "import with relabelling")
        if self._is_square:  # else it is a matrix, whose reader has checked the indices
            count = max(int(each.max()) for each in rows) + 1
            limit = self._num_nodes
            limit = self._free_bytes // _OFFSET_BYTES if limit is None else limit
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
            if self._num_nodes is not None:
                return f"the id {row} is out of range for {limit} nodes; raise num_nodes"
            return f"with the id {row}, {self._too_many(row + 1)}"

        refuse_any(outside.max(axis=1), chunk.locate, cause)

    def _too_many(self, count: int) -> str:
        return (
            f"{count} rows need {format_bytes(count * _OFFSET_BYTES)} of offsets, and the disk has "
            f"{format_bytes(self._free_bytes)} free; import with relabelling"
        )
