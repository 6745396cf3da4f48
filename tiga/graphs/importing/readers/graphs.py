"""The readers of what is a graph already: a `tg.Graph` or a store, and a SciPy sparse matrix."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tiga.graphs.attributes import Attributes
from tiga.graphs.graph import Graph
from tiga.graphs.importing.account import listed
from tiga.graphs.importing.chunks import (
    EDGE_BYTES,
    WEIGHT,
    Chunk,
    Ids,
    Origin,
    Values,
    as_weights,
    integer_ids,
    shown,
)
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.matrix_market import entries_line
from tiga.graphs.importing.readers.tables import direction_line
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.strings import Strings
from tiga.paging.topology.pages import edge_chunks
from tiga.storage.rows import RowSource, spans


def read_graph(graph: Graph, name: str, request: Request, job: Job) -> Iterator[Chunk]:
    """Its nodes and edges, with all their fields."""
    attributes, is_square = graph.attributes, graph.num_src == graph.num_dst
    directed, direction = direction_line(request, None)
    if directed:
        direction = "direction", "as stored"
    fields = [shown(each) for named in attributes.fields.values() for each in named]
    kept = [("fields", listed(fields))] if fields else []
    job.account.read(Path(name).name, [("format", "a graph"), *kept, direction])
    job.read_a_transpose |= bool(graph.store and graph.store.transpose)
    origin = Origin(
        name,
        labelled=attributes.ids is not None,
        counts=None if is_square else (graph.num_src, graph.num_dst),
        typed=False,
        directed=directed,
        symmetric=bool(attributes.symmetric),
        by_position=attributes.ids is not None,
    )

    def chunks(ids: tuple[Ids, ...], role: str, first: int) -> Iterator[Chunk]:
        reader = _FieldReader(attributes, role, job)
        with job.manager.reserve(reader.scratch, job.what):
            for begin, end in spans(len(ids[0]), reader.step):
                values = reader.rows(first + begin, first + end)
                locate = partial(_locate, name, role, first + begin)
                yield Chunk(tuple(each[begin:end] for each in ids), values, origin, locate, role)

    empty = np.empty(0, np.int64)
    yield Chunk((empty, empty), _FieldReader(attributes, "edge", job).rows(0, 0), origin, str)
    done = 0
    with closing(edge_chunks(graph.relation)) as edges:
        for src, dst in edges:
            yield from chunks((src.astype(np.int64), dst), "edge", done)
            done += len(src)
    for role in ("node", "src", "dst"):
        if attributes.fields[role] or (role == "node" and is_square):
            done, count = 0, graph.num_src if role == "src" else graph.num_dst
            for ids in _node_ids(attributes, count, job):
                yield from chunks((ids,), role, done)
                done += len(ids)


def _locate(name: str, role: str, first: int, row: int) -> str:
    return f"{name}, {'edge' if role == 'edge' else 'row'} {first + row}"


def _node_ids(attributes: Attributes, count: int, job: Job) -> Iterator[Ids]:
    if attributes.ids is None:
        yield from (np.arange(*span) for span in spans(count, job.chunk_bytes // EDGE_BYTES))
        return
    for batch in attributes.ids.batches():
        if isinstance(batch, np.ndarray):
            yield integer_ids(batch, str)
        else:
            yield Strings.packed(batch.text, batch.lengths)


class _FieldReader:
    """The fields of one role, with text in place of codes, as they will get new ones."""

    def __init__(self, attributes: Attributes, role: str, job: Job) -> None:
        self._attributes, self._role = attributes, role
        self._fields: Mapping[str, RowSource] = attributes.fields[role]
        size = sum(each.row_bytes for each in self._fields.values())
        for name, rows in self._fields.items():
            if (texts := attributes.categories.get((role, name))) is not None:
                size += rows.row_size * (EDGE_BYTES + 4 * texts.text.size // max(len(texts), 1))
        self.step = max(job.chunk_bytes // (EDGE_BYTES + size), 1)
        self.scratch = max((each.read_scratch for each in self._fields.values()), default=0)

    def rows(self, begin: int, end: int) -> dict[str, Values]:
        return {name: self._values(name, begin, end) for name in self._fields}

    def _values(self, name: str, begin: int, end: int) -> Values:
        key, values = (self._role, name), self._fields[name].rows(begin, end)
        if key in self._attributes.times:
            return values.view("datetime64[us]")
        if key not in self._attributes.categories:
            return values
        codes, places = np.unique(np.maximum(values, 0), return_inverse=True)
        column = self._attributes.categories[key]
        texts = [each.encode() for each in column.take(codes)] if len(column) else [b""]
        return Strings.of(texts)[places.reshape(values.shape)].without(values < 0)


def read_sparse(matrix: Any, name: str, request: Request, job: Job) -> Iterator[Chunk]:
    """As Matrix Market is read, so that `A @ x` is the weighted sum of sources."""
    request.refuse_table_options(name)
    if matrix.ndim != 2:
        raise ValueError(f"{name} has shape {matrix.shape}, and a graph is a matrix")
    directed, direction = direction_line(request, None)
    job.account.read(
        Path(name).name, [("format", "a sparse matrix"), entries_line(request), direction]
    )
    origin = Origin(name, labelled=False, counts=matrix.shape[::-1], directed=directed)
    if matrix.format not in ("coo", "csr", "csc"):
        matrix = matrix.tocoo()
    for begin, end in [(0, 0), *spans(matrix.nnz, job.chunk_bytes // EDGE_BYTES)]:
        if matrix.format == "coo":
            i, j = matrix.row[begin:end], matrix.col[begin:end]
        else:
            places = np.arange(begin, end, dtype=matrix.indptr.dtype)
            i, j = matrix.indptr.searchsorted(places, "right") - 1, matrix.indices[begin:end]
            i, j = (i, j) if matrix.format == "csr" else (j, i)
        locate = partial(_entry, name, i, j)
        weights = as_weights(matrix.data[begin:end], request.weight_dtype, locate)
        yield Chunk((j.astype(np.int64), i.astype(np.int64)), {WEIGHT: weights}, origin, locate)


def _entry(name: str, i: Any, j: Any, at: int) -> str:
    return f"{name}, entry ({i[at]}, {j[at]})"


def read_npz(path: Path, request: Request, job: Job) -> Iterator[Chunk]:
    """What `scipy.sparse.save_npz` wrote. SciPy reads it whole, so that much is reserved."""
    from scipy.sparse import load_npz

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(each.file_size for each in archive.infolist())
        room = job.manager.reserve(size, f"loading {path}")
        job.enter_context(room)
        matrix = load_npz(path)
    except (ValueError, KeyError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is damaged, or is not a sparse matrix of SciPy's ({error}); "
            "for an array of edges, save it alone as .npy"
        ) from error
    for chunk in read_sparse(matrix, str(path), request, job):
        yield replace(chunk, origin=replace(chunk.origin, typed=False))
    del matrix
    room.release()
