"""Sorting edges by destination, and writing them to the store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.census import Census
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.overlap import run_all
from tiga.graphs.importing.tape import Tape
from tiga.paging.sorting.external import Sorter
from tiga.paging.sorting.radix import Column, row_bytes
from tiga.paging.topology.degrees import DegreeCounter
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.rows import spans

Edges = Iterable[Sequence[Array]]  # chunks of [sources, destinations, *fields], by rows

_NARROW: Column = ((), np.dtype(np.int32))
_WIDE: Column = ((), np.dtype(np.int64))


class EdgeTape:
    def __init__(self, columns: Iterable[Column], job: Job) -> None:
        shapes = [(), (), *(shape for shape, _ in columns)]
        self._tapes = [Tape(job.scratch_file(), shape) for shape in shapes]

    def append(self, chunk: Sequence[Array]) -> None:
        for tape, values in zip(self._tapes, chunk, strict=True):
            tape.append(values)

    def __iter__(self) -> Iterator[Sequence[Array]]:
        yield from zip(*self._tapes, strict=True)
        for tape in self._tapes:
            tape.close()


class DestinationSort:
    """Stable, so the edges of a row keep the order in which they were added."""

    def __init__(self, columns: Sequence[Column], budget: int, job: Job) -> None:
        self._columns, self._budget, self._job = columns, budget, job
        self._source = _NARROW
        self._sorter = self._new_sorter()

    def add_all(self, edges: Edges) -> None:
        for src, dst, *fields in edges:
            if self._source is _NARROW and src.max(initial=0) >= 2**31:
                self._widen()
            self._sorter.add(dst, src, *fields)

    def sorted(self) -> Iterator[Sequence[Array]]:
        with self._sorter:
            for dst, src, *fields in self._sorter.sorted():
                yield [src, dst, *fields]

    def _new_sorter(self) -> Sorter:
        columns, job = [self._source, *self._columns], self._job
        return job.enter_context(Sorter(job.manager, self._budget, columns, job.what))

    def _widen(self) -> None:
        """Start again with 64-bit sources. The rare graph that needs them pays; no other does."""
        tape = EdgeTape(self._columns, self._job)
        step = max(self._job.chunk_bytes // sum(map(row_bytes, [_WIDE, _WIDE, *self._columns])), 1)
        for chunk in self.sorted():
            for begin, end in spans(len(chunk[0]), step):
                tape.append([column[begin:end] for column in chunk])
        self._source = _WIDE
        self._sorter = self._new_sorter()
        self.add_all(tape)


def write_edges(
    edges: Edges,
    counts: tuple[int, int],
    columns: Mapping[str, Column],
    writer: StoreWriter,
    job: Job,
) -> Census:
    """`edges` are grouped by destination."""
    writer.begin(*counts)
    fields = [writer.field("edge", name, *column) for name, column in columns.items()]
    degrees, census = DegreeCounter(counts[1], writer.add_degrees), Census(*counts, job)
    with job.bar("writing", None, " edges") as bar:
        for src, dst, *values in edges:
            tasks = [
                partial(census.add, src, dst),
                partial(writer.add_columns, src),
                *(partial(field.append, each) for field, each in zip(fields, values, strict=True)),
                partial(degrees.add, dst),
            ]
            run_all(tasks, len(dst))
            bar.update(len(dst))
    degrees.finish()
    return census
