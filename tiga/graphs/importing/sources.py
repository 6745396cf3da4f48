"""The user's sources, whatever their formats, as one stream of chunks."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tiga.graphs.importing.arrays import read_array, read_chunks
from tiga.graphs.importing.chunks import Chunk, Origin, Request
from tiga.graphs.importing.edge_list import read_edge_list
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.lines import open_lines
from tiga.graphs.importing.matrix_market import is_banner, read_matrix_market
from tiga.paging.sorting.radix import Column
from tiga.storage.files.io import StrPath

Source = StrPath | Iterable[StrPath] | Iterable[tuple[Any, ...]]
Schema = dict[str, Column]


class Stream:
    """Chunks that are not empty, fit the job's `chunk_bytes`, and all have the same fields.

    It reads as far as the first edge when it is made, to learn the `origin` and the `schema`.
    """

    def __init__(self, source: Source, request: Request, job: Job) -> None:
        self._chunk_bytes = job.chunk_bytes
        self._chunks = job.enter_context(closing(_read(source, request, job)))
        self._first: list[Chunk] = []
        self.origin = Origin("the source", labelled=False)
        self.schema: Schema = {}
        for chunk in self._chunks:
            self.origin, self.schema = chunk.origin, _schema(chunk)
            if len(chunk):
                self._first.append(chunk)
                break

    def __iter__(self) -> Iterator[Chunk]:
        if self._first:
            yield from self._first.pop().pieces(self._chunk_bytes)
        for chunk in self._chunks:
            if len(chunk):
                self._require_like_the_first(chunk)
                yield from chunk.pieces(self._chunk_bytes)

    def _require_like_the_first(self, chunk: Chunk) -> None:
        first, origin = self.origin, chunk.origin
        if (schema := _schema(chunk)) != self.schema:
            raise ValueError(
                f"{origin.name} has {_described(schema)}, and {first.name} has "
                f"{_described(self.schema)}; give all sources the same fields"
            )
        if origin.counts != first.counts:
            raise ValueError(
                f"{origin.name} and {first.name} are not matrices of one size; import them apart"
            )


def _schema(chunk: Chunk) -> Schema:
    fields = chunk.fields.items()
    return {name: (values.shape[1:], np.dtype(values.dtype.name)) for name, values in fields}


def _described(schema: Schema) -> str:
    fields = (f"{name} ({dtype}{list(shape) or ''})" for name, (shape, dtype) in schema.items())
    return f"the edge fields {', '.join(fields)}" if schema else "no edge fields"


def _read(source: Source, request: Request, job: Job) -> Generator[Chunk]:
    items: Iterator[Any] = iter([source] if isinstance(source, str | os.PathLike) else source)
    for first in items:
        if not isinstance(first, str | os.PathLike):
            yield from read_chunks(chain([first], items), request, job)
            return
        paths = [Path(each) for each in (first, *items)]
        for path in paths:
            path.stat()  # a missing file is reported now, not after an hour's work on the others
        for path in paths:
            yield from _read_file(path, request, job)


def _read_file(path: Path, request: Request, job: Job) -> Iterator[Chunk]:
    suffix = path.suffix.lower()
    if suffix in (".npy", ".zarr") or any((path / n).exists() for n in ("zarr.json", ".zarray")):
        yield from read_array(path, request, job)
    elif path.is_dir():
        raise ValueError(f"{path} is a folder, and not a Zarr array; name the files in it")
    elif suffix in (".parquet", ".pq"):
        from tiga.graphs.importing.parquet import read_parquet

        yield from read_parquet(path, request, job)
    else:
        with open_lines(path, job) as lines:
            if ".mtx" in map(str.lower, path.suffixes[-2:]) or is_banner(lines.peek()):
                yield from read_matrix_market(lines, request, job)
            else:
                yield from read_edge_list(lines, request)
