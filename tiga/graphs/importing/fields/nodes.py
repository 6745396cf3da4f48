"""Joining tables of nodes to the rows of the graph, through the external sort."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.account import counted
from tiga.graphs.importing.chunks import Chunk, Origin
from tiga.graphs.importing.fields.field_tape import FieldTape
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.tape import ScratchVector
from tiga.paging.sorting.external import Sorter
from tiga.paging.sorting.radix import Column, row_bytes
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.rows import spans

_POSITION: Column = ((), np.dtype(np.int64))


class NodeTable:
    """The rows that the nodes of one source turn out to have, in that source's order."""

    def __init__(self, origin: Origin, job: Job) -> None:
        self.name = origin.name
        self.rows = ScratchVector(job.scratch_file(), np.int64)


class NodeFields:
    """Where several tables have a field, a later one's values replace those of an earlier one."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._fields: dict[tuple[str, str], tuple[FieldTape, list[NodeTable]]] = {}

    def add(self, chunk: Chunk, role: str, table: NodeTable) -> None:
        for name, values in chunk.fields.items():
            if (role, name) not in self._fields:
                self._fields[role, name] = FieldTape(role, name, self._job), []
            tape, tables = self._fields[role, name]
            tape.append(values, chunk.locate)
            tables += [table] * (table not in tables)

    def write(self, writer: StoreWriter, num_src: int, num_dst: int) -> None:
        covered: dict[tuple[NodeTable, ...], int] = {}
        for (role, name), (tape, tables) in self._fields.items():
            count = num_src if role == "src" else num_dst
            if (key := tuple(tables)) not in covered:
                covered[key] = self._distinct_rows(tables)
                if lacking := count - covered[key]:
                    verb = "has" if lacking == 1 else "have"
                    text = f"{counted(lacking, 'node')} {verb} no row in the table of nodes"
                    self._job.account.note("nodes", text)
            tape.finish(writer, has_gaps=covered[key] < count)
            field = writer.field(role, name, tape.row_shape, tape.dtype)
            field.append(np.empty((0, *tape.row_shape), tape.dtype))
            for values in self._in_row_order(tape, tables, count):
                field.append(values)

    def _sorter(self, column: Column, count: int) -> Sorter:
        job = self._job
        return Sorter(job.manager, job.manager.available(), [column], job.what, count)

    def _distinct_rows(self, tables: Sequence[NodeTable]) -> int:
        """Refuses a table that has a node twice."""
        starts = np.cumsum([0, *(len(table.rows) for table in tables)])
        step, count, last = self._job.chunk_bytes // 64, 0, (-1, 0)
        with self._sorter(_POSITION, int(starts[-1])) as sorter:
            for table, start in zip(tables, starts.tolist(), strict=False):
                for begin, end in spans(len(table.rows), step):
                    sorter.add(table.rows.rows(begin, end), np.arange(start + begin, start + end))
            for sorted_rows, sorted_places in sorter.sorted():
                for begin, end in spans(len(sorted_rows), step):
                    rows = np.append(last[0], sorted_rows[begin:end])
                    places = np.append(last[1], sorted_places[begin:end])
                    owners = starts.searchsorted(places, "right") - 1
                    repeats = rows[1:] == rows[:-1]
                    for at in np.flatnonzero(repeats & (owners[1:] == owners[:-1]))[:1]:
                        first, second = places[at : at + 2] - starts[owners[at]] + 1
                        raise ValueError(
                            f"rows {first} and {second} of {tables[owners[at]].name} have the same "
                            "id; keep one row for each node"
                        )
                    count, last = count + int((~repeats).sum()), (rows[-1], places[-1])
        return count

    def _in_row_order(
        self, tape: FieldTape, tables: Sequence[NodeTable], count: int
    ) -> Iterator[Array]:
        column = tape.row_shape, tape.dtype
        step = max(self._job.chunk_bytes // (16 + row_bytes(column)), 1)
        with self._sorter(column, tape.count) as sorter:
            batches = iter(tape)
            for table in tables:
                done = 0
                while done < len(table.rows):
                    values = next(batches)
                    sorter.add(table.rows.rows(done, done + len(values)), values)
                    done += len(values)
            ordered = sorter.sorted()
            rows, values = next(ordered)
            for begin, end in spans(count, step):
                window = np.full((end - begin, *tape.row_shape), tape.missing, tape.dtype)
                while len(rows) and rows[0] < end:
                    taken = min(int(rows.searchsorted(end)), step)
                    window[rows[:taken] - begin] = values[:taken]  # of repeats, the last stays
                    rows, values = rows[taken:], values[taken:]
                    if not len(rows):
                        rows, values = next(ordered, (rows, values))
                yield window
