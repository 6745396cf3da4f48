"""`import_edges`: read, number, sort and write."""

from __future__ import annotations

import operator
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tiga.dtypes import Array, as_dtype, float64
from tiga.graphs.graph import Graph
from tiga.graphs.importing.chunks import Chunk
from tiga.graphs.importing.csr import DestinationSort, Edges, EdgeTape, write_edges
from tiga.graphs.importing.fields.by_row import write_node_fields
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.numbering.relabel import LiteralIds
from tiga.graphs.importing.overlap import ahead
from tiga.graphs.importing.readers.sources import Source, Stream, is_networkx, is_path
from tiga.graphs.importing.request import Request, Wanted, checked_request
from tiga.graphs.importing.spool import Spool
from tiga.graphs.importing.text.lines import STDIN
from tiga.graphs.persistence import add_transpose
from tiga.graphs.reshaping import pairs
from tiga.paging.sorting.radix import Column
from tiga.storage.files.io import StrPath
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.memory.scope import ram_budget

_SIDES = b"src:", b"dst:"


class _Sorted(NamedTuple):
    edges: Edges  # grouped by destination
    counts: tuple[int, int]
    columns: dict[str, Column]
    symmetric: bool


def import_edges(
    source: Source,
    path: StrPath,
    *,
    nodes: Source | None = None,
    undirected: bool | None = None,
    reverse: bool = False,
    simple: bool = False,
    bipartite: bool = False,
    relabel: bool | None = None,
    num_nodes: int | None = None,
    columns: Sequence[int | str] | None = None,
    edge_columns: Wanted = None,
    node_columns: Wanted = None,
    node_id: int | str | None = None,
    node_fields: Mapping[str, Any] | None = None,
    header: bool | None = None,
    format: str | None = None,
    missing: Sequence[str] | None = None,
    weight_dtype: Any = float64,
    both_directions: bool | None = None,
    memory: int | str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Graph:
    """Write the edges of `source` to a store at `path`, within `memory`, and open it.

    `source` is a file, a folder of parts, a data frame, a SciPy, NetworkX or Tiga graph, a list
    of those, or an iterable of `(src, dst)` or `(src, dst, {name: values})` chunks. With `relabel`,
    the default for tables, the ids that occur there and in `nodes` become rows in ascending order;
    without it, ids are rows. docs/import.md describes the formats and options.
    """
    request = Request(as_dtype(weight_dtype).dtype, columns, header, edge_columns, format, missing)
    request = replace(request, bipartite=bipartite, undirected=undirected, reverse=reverse)
    request = checked_request(request)
    of_nodes = Request(request.weight_dtype, attributes=node_columns, missing=missing, id_columns=1)
    of_nodes = checked_request(replace(of_nodes, columns=None if node_id is None else [node_id]))
    if num_nodes is not None and (num_nodes := operator.index(num_nodes)) < 0:
        raise ValueError(f"num_nodes cannot be {num_nodes}")
    if is_path(nodes) and Path(nodes or "") != STDIN:
        Path(nodes or "").stat()  # it is read last, and should not be found missing then
    has_nodes = any(map(is_networkx, source if isinstance(source, list | tuple) else [source]))
    if nodes is None and not has_nodes and (node_columns or node_id is not None):
        raise ValueError(
            "node_columns and node_id name columns of a table of nodes; pass it as nodes"
        )
    if node_fields and (relabel or bipartite):
        raise ValueError(
            "node_fields has a row for each row number, so ids cannot be relabelled; "
            "to join by id, pass the table as nodes, with node_columns"
        )

    with (
        ram_budget(memory) as scope,
        StoreWriter(path, overwrite) as writer,
        ExitStack() as first_sort,
    ):
        job = first_sort.enter_context(Job(scope.memory, progress, writer.path))
        edges = Stream(source, request, job, of_nodes if nodes is None else None)
        is_split = bipartite or any(edges.origin.prefixes)
        if relabel is None:
            relabel = (edges.origin.labelled or is_split) and not node_fields
        needs_square = bool(undirected or node_fields or nodes is not None)
        _require_compatible(edges, relabel, is_split, num_nodes, needs_square)
        fixed = None if num_nodes is None else (num_nodes, "raise num_nodes")
        if node_fields:
            count = write_node_fields(node_fields, request, writer, job)
            if num_nodes not in (None, count):
                raise ValueError(f"node_fields has {count} rows, and num_nodes is {num_nodes}")
            fixed = count, "node_fields has a row for each, counting from 0"
        literal = None if relabel else LiteralIds(fixed, job)
        if literal:
            literal.declare(edges.origin.name, edges.origin.counts)

        is_plain = edges.is_single and edges.origin.typed and edges.origin.directed
        if literal and is_plain and nodes is None and not simple:
            result = _sorted_directly(edges, literal, reverse, job)
        else:
            spool = Spool(literal, reverse, job)
            for chunk in edges:
                spool.add(_kept_apart(chunk, job) if is_split else chunk)
            for chunk in (
                () if nodes is None else Stream(nodes, of_nodes, job, edges=edges.tables.layout)
            ):
                spool.add(chunk, source="nodes")
            result = _sorted_from(spool, spool.finish(writer, edges.fields), simple, job)
        if reverse:
            job.account.note("reverse", "each edge was turned around (as asked)")
        census = write_edges(*result[:3], writer, job)
        writer.symmetric = result.symmetric or None
        transposes = job.read_a_transpose if both_directions is None else both_directions
        if transposes and result.symmetric:
            job.account.note("transpose", "none is needed, as the graph is symmetric")
        writer.account = job.account.finish(census.loops, census.duplicates)
        if transposes and not result.symmetric:
            first_sort.close()  # which leaves the whole budget to the second
            scope.drain()
            add_transpose(writer)
        scope.drain()  # the writer builds its dictionary of ids as it closes
    return Graph.open(path)


def _require_compatible(
    edges: Stream, relabel: bool, is_split: bool, num_nodes: int | None, needs_square: bool
) -> None:
    if relabel and num_nodes is not None:
        raise ValueError(
            "num_nodes counts row numbers, so it needs relabel=False; "
            "to add nodes that have no edges, list them in a file and pass it as nodes"
        )
    if is_split and not relabel:
        raise ValueError(
            f"{edges.origin.name} is bipartite, so its ids get prefixes and are no row numbers; "
            "import it with relabelling"
        )
    num_src, num_dst = edges.origin.counts or (0, 0)
    if num_src != num_dst and not is_split and (needs_square or relabel or num_nodes is not None):
        raise ValueError(
            f"{edges.origin.name} is {num_dst} by {num_src}, so its rows and columns are different "
            "nodes; import it without undirected, relabel, nodes and num_nodes, "
            "or pass bipartite=True"
        )


def _kept_apart(chunk: Chunk, job: Job) -> Chunk:
    """The chunk of a bipartite import, with prefixes if its reader has given it none."""
    origin = chunk.origin
    if origin.by_position and job.account.prefixes:
        return chunk
    if origin.by_position or chunk.role != "edge":
        raise ValueError(f"{origin.name} has one set of nodes; import it without bipartite")
    if not any(origin.prefixes):
        origin = replace(origin, prefixes=_SIDES, symmetric=False)
    job.account.prefixes = job.account.prefixes or [each.decode() for each in origin.prefixes]
    return replace(chunk, origin=origin)


def _sorted_directly(edges: Stream, literal: LiteralIds, reverse: bool, job: Job) -> _Sorted:
    """Where no later row can change what an earlier one means."""
    order = -1 if reverse else 1
    columns = {
        name: (each.shape[1:], np.asarray(each).dtype) for name, each in edges.fields.items()
    }
    sort = DestinationSort([*columns.values()], job.manager.available(), job)
    sort.add_all(
        [*map(np.asarray, (*chunk.ids[::order], *(chunk.fields[name] for name in columns)))]
        for chunk in map(literal.checked, edges)
    )
    num_src, num_dst = literal.counts[::order]
    return _Sorted(sort.sorted(), (num_src, num_dst), columns, edges.origin.symmetric)


def _sorted_from(spool: Spool, counts: tuple[int, int], simple: bool, job: Job) -> _Sorted:
    columns, available = [*spool.columns.values()], job.manager.available()
    is_mixed = spool.has_directed and spool.has_undirected
    room = available // (4 if is_mixed else 3)  # for each of the sorts that are at work at once
    edges: Edges = (chunk for _, chunk in spool.edges())
    if is_mixed:
        edges = job.enter_context(closing(_directed_then_doubled(spool, counts[0], room, job)))
    elif spool.has_undirected:
        edges = job.enter_context(closing(pairs.undirected(edges, columns, counts[0], room)))
    if simple:
        rules = ["sum" if tape.has_numbers else "first" for tape in spool.fields.values()]
        keeps_loops = counts[0] != counts[1]
        merged = pairs.simple(edges, columns, *counts, rules, keeps_loops, room)
        edges = job.enter_context(closing(merged))
        job.account.note("simple", "loops were dropped, and each pair's edges made one (as asked)")
    elif is_mixed or not spool.has_undirected:
        sort = DestinationSort(columns, room if is_mixed else available, job)
        with nullcontext(edges) if is_mixed else ahead(edges) as replayed:
            sort.add_all(replayed)
        edges = sort.sorted()
    is_symmetric = spool.is_symmetric and counts[0] == counts[1]
    return _Sorted(edges, counts, spool.columns, is_symmetric)


def _directed_then_doubled(
    spool: Spool, count: int, room: int, job: Job
) -> Generator[Sequence[Array]]:
    columns = [*spool.columns.values()]
    later = EdgeTape(columns, job)
    for is_undirected, chunk in spool.edges():
        if is_undirected:
            later.append(chunk)
        else:
            yield chunk
    yield from pairs.undirected(later, columns, count, room)
