"""All edges and nodes on disk, for an import that must see the last before it sorts the first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.census import NodeKinds
from tiga.graphs.importing.chunks import Chunk, Origin, Values
from tiga.graphs.importing.fields.field_tape import FieldTape
from tiga.graphs.importing.fields.nodes import NodeFields, NodeTable
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.numbering.id_tape import IdTape
from tiga.graphs.importing.numbering.relabel import LiteralIds, fastest_numbering
from tiga.graphs.importing.tape import ScratchVector, Tape
from tiga.paging.routines.gathering import gather
from tiga.paging.sorting.radix import Column
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.memory.blocks import Block
from tiga.storage.rows import RowSource

_REVERSED = {"node": "node", "src": "dst", "dst": "src"}


@dataclass
class _EdgeRun:
    """Consecutive chunks of one kind."""

    origin: Origin
    undirected: bool
    chunks: int = 0


@dataclass
class _NodeRun:
    table: NodeTable | None  # None if their rows are not needed
    chunks: int = 0


class _Positions:
    """The edges of a graph, whose ends are places among its own nodes."""

    def __init__(self, job: Job) -> None:
        self.ends: list[RowSource] = []
        self.given = [ScratchVector(job.scratch_file(), np.int64) for _ in range(2)]
        self._lengths = Tape(job.scratch_file())
        self.nodes: NodeTable | None = None

    def append(self, chunk: Chunk) -> None:
        for vector, ids in zip(self.given, chunk.ids, strict=True):
            vector.append(np.asarray(ids))
        self._lengths.append(np.array([len(chunk)]))

    def resolve(self, job: Job) -> None:
        if self.nodes and len(self.given[0]):
            job.callback(self.ends.clear)
            self.ends += (_gathered(self.nodes.rows, each, job) for each in self.given)

    def __iter__(self) -> Iterator[Array]:
        done = 0
        for (count,) in self._lengths:
            yield from (each.rows(done, done + int(count)) for each in self.ends)
            done += int(count)
        self.ends.clear()


class Spool:
    """Takes chunks, and after `finish` gives the edges back with rows for ids, and typed fields.

    With `literal`, the ids are rows already.
    """

    def __init__(self, literal: LiteralIds | None, reverse: bool, job: Job) -> None:
        self._literal, self._reverse, self._job = literal, reverse, job
        self._ids = IdTape(job)
        self._rows: Iterator[Array] = iter(())  # of each batch of ids
        self._edge_runs: list[_EdgeRun] = []
        self.fields: dict[str, FieldTape] = {}
        self._node_runs: list[_NodeRun] = []
        self._node_fields = NodeFields(job)
        self._table: tuple[object, NodeTable] | None = None  # the last, and what it is of
        self._graphs: dict[Origin, _Positions] = {}

    def add(self, chunk: Chunk, source: object = None) -> None:
        """Nodes of one `source` that have the same fields are one table, even in several files."""
        origin = chunk.origin
        if origin.by_position and origin not in self._graphs:
            self._graphs[origin] = _Positions(self._job)
        if chunk.role == "edge" and origin.by_position:
            self._graphs[origin].append(chunk)
        else:
            chunk = self._literal.checked(chunk) if self._literal else chunk
            for ids, prefix in zip(chunk.ids, origin.prefixes, strict=False):
                self._ids.append(ids, prefix, chunk.locate, of_nodes=chunk.role != "edge")
        if chunk.role == "edge":
            self._add_edges(chunk)
        else:
            self._add_nodes(chunk, source or origin)

    def _add_edges(self, chunk: Chunk) -> None:
        origin, runs = chunk.origin, self._edge_runs
        undirected = chunk.undirected or origin.directed is False
        if not runs or undirected != runs[-1].undirected or not _alike(origin, runs[-1].origin):
            runs.append(_EdgeRun(origin, undirected))
        runs[-1].chunks += 1
        for name, values in chunk.fields.items():
            self._edge_field(name).append(values, chunk.locate)

    def _edge_field(self, name: str) -> FieldTape:
        if name not in self.fields:
            self.fields[name] = FieldTape("edge", name, self._job)
        return self.fields[name]

    def _add_nodes(self, chunk: Chunk, source: object) -> None:
        table, key = None, (source, chunk.role, tuple(chunk.fields))
        if chunk.fields or chunk.origin.by_position:
            if self._table is None or self._table[0] != key:
                self._table = key, NodeTable(chunk.origin, self._job)
            table = self._table[1]
            role = _REVERSED[chunk.role] if self._reverse else chunk.role
            self._node_fields.add(chunk, role, table)
        if chunk.origin.by_position and chunk.role == "node":
            self._graphs[chunk.origin].nodes = table
        if not self._node_runs or self._node_runs[-1].table is not table:
            self._node_runs.append(_NodeRun(table))
        self._node_runs[-1].chunks += 1

    def finish(self, writer: StoreWriter, fields: Mapping[str, Values]) -> tuple[int, int]:
        """Write the ids, the categories and the node fields. Returns the counts of rows.

        `fields` are the edge fields without rows, for a graph that has no edges.
        """
        self._ids.finish()
        if not self._edge_runs:
            for name, values in fields.items():
                self._edge_field(name).append(values, str)
        for tape in self.fields.values():
            tape.finish(writer)
        if self._literal:
            self._rows, counts = self._ids.integers(), self._literal.counts
        else:
            numbering = fastest_numbering(self._ids, writer, self._job)
            self._rows = self._job.enter_context(closing(numbering.rows()))
            counts = numbering.count, numbering.count
        for run in self._node_runs:
            for rows in islice(self._rows, run.chunks):
                if run.table:
                    run.table.rows.append(rows)
        counts = counts[::-1] if self._reverse else counts
        self._node_fields.write(writer, *counts)
        for graph in self._graphs.values():
            graph.resolve(self._job)
        self._kinds = NodeKinds([run.origin for run in self._edge_runs], counts[0], self._job)
        # The numbering reserves what it needs to give rows, before the sort takes the rest.
        self._rows = chain(list(islice(self._rows, 1)), self._rows)
        return counts

    @property
    def columns(self) -> dict[str, Column]:
        return {name: (tape.row_shape, tape.dtype) for name, tape in self.fields.items()}

    @property
    def has_directed(self) -> bool:
        return any(not run.undirected for run in self._edge_runs)

    @property
    def has_undirected(self) -> bool:
        return any(run.undirected for run in self._edge_runs)

    @property
    def is_symmetric(self) -> bool:
        return all(run.undirected or run.origin.symmetric for run in self._edge_runs)

    def edges(self) -> Iterator[tuple[bool, Sequence[Array]]]:
        """Whether each chunk is undirected, and its `[sources, destinations, *fields]`."""
        fields = [iter(tape) for tape in self.fields.values()]
        graphs = {origin: iter(graph) for origin, graph in self._graphs.items()}
        for run in self._edge_runs:
            rows = graphs.get(run.origin, self._rows)
            for _ in range(run.chunks):
                ends = [next(rows), next(rows)]
                self._kinds.check(run.origin, ends)
                yield run.undirected, [*(ends[::-1] if self._reverse else ends), *map(next, fields)]
        for each in (self._rows, *fields, *graphs.values()):
            next(each, None)  # at its end it frees its files and memory
        self._ids.close()


def _gathered(rows: RowSource, places: ScratchVector, job: Job) -> Block:
    result = Block.on_disk(job.manager, places.shape, rows.dtype)
    gather(rows, places, lambda: result)
    places.close()
    return result


def _alike(first: Origin, second: Origin) -> bool:
    """Whether their edges need no telling apart. A caller's chunks each have an origin."""
    if first.by_position or second.by_position:
        return first is second
    return (first.kinds_of_nodes, first.symmetric) == (second.kinds_of_nodes, second.symmetric)
