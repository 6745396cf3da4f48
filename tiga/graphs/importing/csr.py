"""Sorting edges by destination into a store."""

from __future__ import annotations

import numpy as np

from tiga.graphs.importing.chunks import Chunk
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.sources import Schema
from tiga.graphs.importing.tape import Tape
from tiga.paging.sorting.external import Sorter
from tiga.paging.sorting.radix import Column, row_bytes
from tiga.paging.topology.degrees import DegreeCounter
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.rows import spans

_NARROW: Column = ((), np.dtype(np.int32))
_WIDE: Column = ((), np.dtype(np.int64))


class CsrBuilder:
    """The sort is stable, so the edges of a row keep the order in which they were added."""

    def __init__(self, schema: Schema, job: Job) -> None:
        self._schema, self._job = schema, job
        self._budget = job.manager.available()
        self._source = _NARROW
        self._sorter = self._new_sorter()

    def add(self, chunk: Chunk) -> None:
        src, dst = chunk.ids
        assert isinstance(src, np.ndarray) and isinstance(dst, np.ndarray)
        if self._source is _NARROW and src.max() >= 2**31:
            self._widen()
        self._sorter.add(dst, src, *(chunk.fields[name] for name in self._schema))

    def write(self, writer: StoreWriter, num_src: int, num_dst: int) -> None:
        writer.begin(num_src, num_dst)
        fields = [writer.field("edge", name, *column) for name, column in self._schema.items()]
        degrees = DegreeCounter(num_dst, writer.add_degrees)
        with self._sorter, self._job.bar("writing", self._sorter.count, " edges") as bar:
            for dst, src, *values in self._sorter.sorted():
                degrees.add(dst)
                writer.add_columns(src)
                for field, each in zip(fields, values, strict=True):
                    field.append(each)
                bar.update(len(dst))
        degrees.finish()

    def _new_sorter(self) -> Sorter:
        columns = [self._source, *self._schema.values()]
        job = self._job
        return job.enter_context(Sorter(job.manager, self._budget, columns, job.what))

    def _widen(self) -> None:
        """Start again with 64-bit sources. The rare graph that needs them pays; no other does."""
        columns = [_WIDE, _NARROW, *self._schema.values()]
        tapes = [Tape(self._job.scratch_file(), shape) for shape, _ in columns]
        step = max(self._job.chunk_bytes // sum(map(row_bytes, columns)), 1)
        with self._sorter:
            for record in self._sorter.sorted():
                for begin, end in spans(len(record[0]), step):
                    for tape, column in zip(tapes, record, strict=True):
                        tape.append(column[begin:end])
        self._source = _WIDE
        self._sorter = self._new_sorter()
        for saved in zip(*tapes, strict=True):
            self._sorter.add(*saved)
        for tape in tapes:
            tape.close()
