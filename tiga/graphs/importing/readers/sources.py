"""The user's sources, whatever their kinds, as one stream of chunks."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tiga.graphs.graph import Graph
from tiga.graphs.importing.chunks import Chunk, Origin, Values
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.adjacency import read_adjacency, read_metis
from tiga.graphs.importing.readers.arrays import read_array, read_chunks, read_ids
from tiga.graphs.importing.readers.dimacs import read_dimacs
from tiga.graphs.importing.readers.edge_list import TextTable
from tiga.graphs.importing.readers.folders import Partitioned, partition_of, parts_of
from tiga.graphs.importing.readers.graphs import read_graph, read_npz, read_sparse
from tiga.graphs.importing.readers.matrix_market import read_matrix_market
from tiga.graphs.importing.readers.tables import Table, TableReader
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing.formats import text_format
from tiga.graphs.importing.sniffing.layout import Layout
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.text.lines import STDIN, open_lines
from tiga.storage.formats.gfg.manifest import MANIFEST

Source = Any
"""A path, table, graph or matrix; a list of those; or an iterable of chunks."""

_BY_SUFFIX = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".npy", ".zarr"], "array"),
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "a spreadsheet"),
    **dict.fromkeys([".pkl", ".pickle", ".gpickle", ".pt"], "a pickle"),
    ".npz": "npz",
}
_TEXT_READERS = {
    "mtx": read_matrix_market,
    "dimacs": read_dimacs,
    "adjacency": read_adjacency,
    "metis": read_metis,
}


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_sparse(source: object) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(source))


def is_networkx(source: object) -> bool:
    return "networkx" in sys.modules and isinstance(source, sys.modules["networkx"].Graph)


def _is_one_source(source: object) -> bool:
    is_graph = isinstance(source, Graph) or _is_sparse(source) or is_networkx(source)
    return is_path(source) or is_graph or hasattr(type(source), "__arrow_c_stream__")


def file_format(path: Path, request: Request) -> str | None:
    """What its name or the user says that it is. None for text, which its first lines decide."""
    if request.format:
        return request.format
    if path.is_dir() and any((path / name).exists() for name in ("zarr.json", ".zarray")):
        return "array"
    if not path.suffix and path.is_file():  # Hive's parts have none
        with path.open("rb") as file:
            return "parquet" if file.read(4) == b"PAR1" else None
    return _BY_SUFFIX.get(path.suffix.lower())


def open_arrow(source: Any, format: str | None, job: Job) -> AbstractContextManager[Table]:
    """These load Arrow, which a text file can do without."""
    from tiga.graphs.importing.readers import arrow, parquet

    if not is_path(source):
        return arrow.open_stream(source, job)
    return (parquet.open_parquet if format == "parquet" else arrow.open_ipc)(source, job)


class Stream:
    """Chunks that are not empty and fit the job's `chunk_bytes`. All edges have the same fields.

    It reads as far as the first edge when it is made, to learn the `origin` and the `fields`.
    `nodes` is the request for the nodes of a NetworkX graph.
    """

    def __init__(
        self,
        source: Source,
        request: Request,
        job: Job,
        nodes: Request | None = None,
        edges: Layout | None = None,
    ) -> None:
        self._job, self._nodes = job, nodes or replace(request, id_columns=1, attributes=None)
        self.tables = TableReader(request, job, edges)
        self.is_single = True  # whether there is one source, and not a list or a folder
        self._names: list[str] = []
        self._chunks = job.enter_context(closing(self._read(source)))
        self._first: Chunk | None = None
        self.origin = Origin("the source", labelled=False)
        self.fields: dict[str, Values] = {}  # without rows
        self._has_fields = False
        for chunk in self._chunks:
            if len(chunk) or not self._has_fields:
                self._learn(chunk)
            if len(chunk):
                self._first = chunk
                return
        if self._names and request.id_columns == 2 and self.origin.counts is None:
            raise ValueError(
                f"{self._names[0]} has no edges: it is empty, but for any header or comments"
            )

    def __iter__(self) -> Iterator[Chunk]:
        first, self._first = self._first, None
        for chunk in chain([first] if first else [], self._chunks):
            first = None
            if len(chunk) and chunk.role == "edge":
                if not self._has_fields:
                    self._learn(chunk)
                self._require_like_the_first(chunk)
            yield from chunk.pieces(self._job.chunk_bytes)

    def _learn(self, chunk: Chunk) -> None:
        self.origin = chunk.origin
        if chunk.role == "edge":
            self._has_fields = True
            self.fields = {name: _without_rows(each) for name, each in chunk.fields.items()}

    def _require_like_the_first(self, chunk: Chunk) -> None:
        first, origin = self.origin, chunk.origin
        typed = first.typed and origin.typed
        mine, theirs = _described(dict(chunk.fields), typed), _described(self.fields, typed)
        if mine != theirs:
            raise ValueError(
                f"{origin.name} has {mine}, and {first.name} has {theirs}; "
                "give all sources the same fields"
            )
        counts = [each.counts for each in (first, origin)]
        is_rectangular = any(each and each[0] != each[1] for each in counts)
        if counts[0] != counts[1] and (is_rectangular or all(counts)):
            raise ValueError(
                f"{origin.name} and {first.name} are not matrices of one size; import them apart"
            )
        if any(origin.prefixes) != any(first.prefixes) and not (
            first.by_position or origin.by_position
        ):
            raise ValueError(
                f"of {origin.name} and {first.name}, only one keeps the ids of its two columns "
                "apart; give each kind of node ids of its own, or import them apart"
            )

    def _read(self, source: Source) -> Generator[Chunk]:
        is_iterable = isinstance(source, Iterable) and not isinstance(source, Mapping)
        if not is_iterable and not _is_one_source(source):
            raise TypeError(
                f"a {type(source).__name__} is not a file, a table, a graph or chunks of edges; "
                "make a data frame of it"
            )
        items: Iterator[Any] = iter([source] if _is_one_source(source) else source)
        for first in items:
            if not _is_one_source(first):
                read = read_chunks if self.tables.request.id_columns == 2 else read_ids
                yield from read(chain([first], items), self.tables.request, self._job)
                return
            sources = [Path(each) if is_path(each) else each for each in (first, *items)]
            self.is_single = len(sources) == 1
            for each in sources:
                if not _is_one_source(each):
                    raise TypeError(
                        f"a list of files, tables and graphs cannot have a {type(each).__name__}"
                    )
                if isinstance(each, Path) and each != STDIN:
                    each.stat()  # a missing file is reported now, not after an hour's work
            for each in sources:
                yield from self._read_source(each)
        self.tables.finish()

    def _read_source(self, source: Any) -> Iterator[Chunk]:
        request, job = self.tables.request, self._job
        if isinstance(source, Graph):
            yield from self._read_graph(
                source, str(source.store.path) if source.store else "the Graph"
            )
        elif _is_sparse(source):
            yield from read_sparse(source, f"the {type(source).__name__}", request, job)
        elif is_networkx(source):
            from tiga.graphs.importing.readers.records import read_networkx

            yield from read_networkx(source, self.tables, self._nodes, job)
        elif not isinstance(source, Path):
            with open_arrow(source, None, job) as table:
                self._names.append(table.sample.name)
                yield from self.tables.read(table)
        elif (source.suffix == ".gfg" and source.is_dir()) or (source / MANIFEST).is_file():
            yield from self._read_graph(Graph.open(source), str(source))
        elif source.is_dir() and file_format(source, request) != "array":
            self._names.append(str(source))
            self.is_single, before = False, self.tables.layout
            for part in parts_of(source):
                is_a_part = self.tables.layout is not before
                yield from self._read_file(part, partition_of(part, source), is_a_part)
        else:
            yield from self._read_file(source, {}, is_a_part=False)

    def _read_graph(self, graph: Graph, name: str) -> Iterator[Chunk]:
        if self.tables.request.id_columns != 2:
            raise ValueError(f"{name} is a graph; pass it among the sources, not as nodes")
        account = graph.attributes.account
        prefixes = account.get("prefixes") if isinstance(account, dict) else None
        self.tables.follow(
            list(graph.attributes.fields["edge"]), prefixes and (*map(str.encode, prefixes),)
        )
        self._job.account.prefixes = prefixes or self._job.account.prefixes
        return read_graph(graph, name, self.tables.request, self._job)

    def _read_file(self, path: Path, constants: dict[str, str], is_a_part: bool) -> Iterator[Chunk]:
        request, job = self.tables.request, self._job

        def chunks_of(table: Table) -> Iterator[Chunk]:
            self._names.append(table.sample.name)
            return self.tables.read(
                Partitioned(table, constants) if constants else table, is_a_part
            )

        match format := file_format(path, request):
            case "array":
                yield from read_array(path, request, job)
            case "npz":
                yield from read_npz(path, request, job)
            case "parquet" | "arrow":
                with open_arrow(path, format, job) as table:
                    yield from chunks_of(table)
            case "a spreadsheet" | "a pickle":
                raise ValueError(
                    f"{path} is {format}; load it, as pandas can, and import the result"
                )
            case _:
                with open_lines(path, job) as lines:
                    format = format or text_format(lines, request.id_columns)
                    if format == "jsonl":
                        from tiga.graphs.importing.readers.records import json_table

                        yield from chunks_of(json_table(lines, request, job))
                    elif format == "edges":
                        earlier = self.tables.layout.sample if self.tables.layout else None
                        yield from chunks_of(TextTable(lines, request, job, earlier))
                    else:
                        self._names.append(lines.name)
                        yield from _TEXT_READERS[format](lines, request, job)


def _without_rows(values: Values) -> Values:
    if isinstance(values, Strings):
        return replace(values[:0], text=np.empty(0, np.uint8))
    return np.empty((0, *values.shape[1:]), values.dtype.newbyteorder("="))


def _described(fields: dict[str, Values], with_types: bool) -> str:
    def described(name: str, values: Values) -> str:
        if not with_types or isinstance(values, Strings):
            return name
        return f"{name} ({values.dtype.name}{list(values.shape[1:]) or ''})"

    names = ", ".join(described(*each) for each in sorted(fields.items(), key=lambda each: each[0]))
    return f"the edge fields {names}" if fields else "no edge fields"
