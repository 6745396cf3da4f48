"""`import_edges`: read, number, sort and write."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tiga.dtypes import as_dtype, float64
from tiga.graphs.graph import Graph
from tiga.graphs.importing.chunks import Chunk, Request
from tiga.graphs.importing.csr import CsrBuilder
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.relabel import LiteralIds, RankedIds
from tiga.graphs.importing.sources import Source, Stream
from tiga.storage.files.io import StrPath
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.memory.scope import ram_budget


def import_edges(
    source: Source,
    path: StrPath,
    *,
    nodes: StrPath | None = None,
    undirected: bool = False,
    reverse: bool = False,
    relabel: bool | None = None,
    num_nodes: int | None = None,
    columns: Sequence[int | str] | None = None,
    header: bool | None = None,
    weight_dtype: Any = float64,
    memory: int | str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Graph:
    """Write the edges of `source` to a store at `path`, within `memory`, and open it.

    `source` is one or more files (edge lists, Matrix Market, Parquet, `.npy`, Zarr), or an
    iterable of `(src, dst)` or `(src, dst, {name: values})` chunks. With `relabel`, the default
    for edge lists and Parquet, the ids that occur there and in the file `nodes` become rows in
    ascending order; without it, ids are rows. docs/import.md describes the formats and options.
    """
    request = Request(as_dtype(weight_dtype).dtype, _checked_columns(columns), header)
    if num_nodes is not None and (num_nodes := operator.index(num_nodes)) < 0:
        raise ValueError(f"num_nodes cannot be {num_nodes}")
    if nodes is not None:
        Path(nodes).stat()  # it is read last, and should not be found missing then

    with (
        ram_budget(memory) as scope,
        StoreWriter(path, overwrite) as writer,
        Job(scope.memory, progress) as job,
    ):
        edges = Stream(source, request, job)
        relabel = edges.origin.labelled if relabel is None else relabel
        _require_compatible(edges, relabel, num_nodes, undirected or nodes is not None)

        def listed_nodes() -> Iterable[Chunk]:
            listing = Request(request.weight_dtype, id_columns=1)
            return () if nodes is None else Stream(nodes, listing, job)

        rows: RankedIds | LiteralIds
        if relabel:
            rows = RankedIds(edges, listed_nodes, writer, job)
        else:
            rows = LiteralIds(edges, listed_nodes, writer, num_nodes)
        builder = CsrBuilder(edges.schema, job)
        direction = -1 if reverse else 1
        for chunk in rows:
            turned = replace(chunk, ids=chunk.ids[::direction])
            builder.add(turned.with_reverses() if undirected else turned)
        builder.write(writer, *rows.counts[::direction])
        scope.drain()  # the writer builds its dictionary of ids as it closes
    return Graph.open(path)


def _checked_columns(columns: Sequence[int | str] | None) -> list[int | str] | None:
    if columns is None:
        return None
    if isinstance(columns, str) or len(columns) not in (2, 3):
        raise ValueError(f"columns is (src, dst) or (src, dst, weight), not {columns!r}")
    return [each if isinstance(each, str) else operator.index(each) for each in columns]


def _require_compatible(
    edges: Stream, relabel: bool, num_nodes: int | None, needs_square: bool
) -> None:
    if relabel and num_nodes is not None:
        raise ValueError(
            "num_nodes counts row numbers, so it needs relabel=False; "
            "to add nodes that have no edges, list them in a file and pass it as nodes"
        )
    num_src, num_dst = edges.origin.counts or (0, 0)
    if num_src != num_dst and (needs_square or relabel or num_nodes is not None):
        raise ValueError(
            f"{edges.origin.name} is {num_dst} by {num_src}, so its rows and columns are different "
            "nodes; import it without undirected, relabel, nodes and num_nodes"
        )
