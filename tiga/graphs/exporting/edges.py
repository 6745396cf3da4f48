"""`tg.export_edges`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from tiga.dtypes import Array, category
from tiga.graphs.exporting.delimited import Progress, write_rows
from tiga.graphs.exporting.files import TABLE_SUFFIXES, TableFile, table_file
from tiga.graphs.exporting.lookups import Lookups
from tiga.graphs.exporting.nodes import node_table
from tiga.graphs.exporting.table import Column, Table
from tiga.graphs.graph import Graph
from tiga.graphs.reshaping.streams import edge_pages
from tiga.paging.topology.relations import INT64, Relation, index_dtype
from tiga.storage.files.io import StrPath
from tiga.storage.memory.blocks import Spool
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource

EDGE_SUFFIXES = (*TABLE_SUFFIXES, ".mtx")

_MATRIX_FIELDS = {"b": "integer", "i": "integer", "u": "integer", "f": "real", "c": "complex"}


def export_edges(
    graph: Graph,
    path: StrPath,
    *,
    fields: Sequence[str] | None = None,
    nodes: StrPath | None = None,
    overwrite: bool = False,
    escape: bool = True,
    progress: Progress | None = None,
) -> None:
    """Write the edges as `.parquet`, `.csv` or `.mtx`, in their order and within the budget.

    A table has `source` and `target` under the graph's ids, then the edge `fields`, by default all.
    `nodes` is a second table, of every node's `id` and fields. With `escape`, a text in a CSV file
    that a spreadsheet would run gets a leading `'`. `progress` gets counts of edges written.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"export_edges takes a tg.Graph, not {type(graph).__name__}")
    if nodes is not None and graph.num_src != graph.num_dst:
        raise ValueError("only a graph whose sources are its destinations has a table of nodes")
    names, progress = _chosen(graph, fields), progress or _ignore
    memory = current_scope().memory
    with ExitStack() as files:
        out = files.enter_context(table_file(path, overwrite, EDGE_SUFFIXES))
        if nodes is not None:
            if out.name.resolve() == Path(nodes).resolve():
                raise ValueError(f"the edges and the nodes cannot both be written to {nodes}")
            node_file = files.enter_context(table_file(nodes, overwrite))
            with memory.workspace("exporting nodes") as work:
                table = node_table(graph, _node_columns(graph, Lookups(work)))
                node_file.write(table, _ignore, escape)
        if out.suffix == ".mtx":
            _write_matrix(out, graph, names, progress)
            return
        with memory.workspace("exporting edges") as work:
            lookups, ids = Lookups(work), graph.attributes.ids
            sources, targets = _endpoints(graph.relation)
            columns = [
                Column("source", lookups.ids(ids, sources)),
                Column("target", lookups.ids(ids, targets)),
                *(_column(graph, "edge", name, lookups) for name in names),
            ]
            out.write(Table(sources.size, columns), progress, escape)


def _ignore(_: int) -> None:
    pass


def _chosen(graph: Graph, fields: Sequence[str] | None) -> list[str]:
    known = graph.attributes.fields["edge"]
    names = list(known if fields is None else [fields] if isinstance(fields, str) else fields)
    for name in names:
        graph.attributes.edge_field(name)
    return names


def _endpoints(relation: Relation) -> tuple[RowSource, RowSource]:
    """The source and the destination of each edge. The first are checked on the way."""
    targets = Spool(current_scope().memory, index_dtype(relation.num_dst))
    with closing(edge_pages(relation, [])) as pages:
        for page in pages:
            targets.append(page.destinations())
    return relation.columns, targets.finish()


def _column(graph: Graph, role: str, name: str, lookups: Lookups) -> Column:
    attributes = graph.attributes
    rows = attributes.fields[role][name]
    if (texts := attributes.categories.get((role, name))) is None:
        return Column(name, rows, is_time=(role, name) in attributes.times)
    return Column(name, lookups.texts(texts, rows), codes=rows)


def _node_columns(graph: Graph, lookups: Lookups) -> Iterator[Column]:
    for role in ("node", "src", "dst"):
        for name in graph.attributes.fields[role]:
            yield _column(graph, role, name, lookups)


def _write_matrix(out: TableFile, graph: Graph, names: list[str], progress: Progress) -> None:
    """Entry (i, j) is an edge from row j - 1 to row i - 1. Its value is the weight."""
    attributes, fields = graph.attributes, graph.attributes.fields["edge"]
    numbers = [
        name
        for name in names
        if len(fields[name].shape) == 1 and ("edge", name) not in attributes.categories
    ]
    kept = ["weight"] if "weight" in numbers else numbers if len(names) == 1 else []
    if left_out := [name for name in names if name not in kept]:
        warnings.warn(
            f"{out.name} lacks the fields {', '.join(map(repr, left_out))}, since Matrix Market "
            "has one number for each edge. Parquet has them all",
            stacklevel=3,
        )
    values = [fields[name] for name in kept]
    kind = _MATRIX_FIELDS[category(values[0].dtype)] if values else "pattern"
    sources, targets = _endpoints(graph.relation)
    size = f"{graph.num_dst} {graph.num_src} {sources.size}"
    out.file.write(f"%%MatrixMarket matrix coordinate {kind} general\n{size}\n".encode())
    columns = [Column("row", _Integers(targets, 1)), Column("column", _Integers(sources, 1))]
    columns += [Column("value", _Integers(x, 0) if kind == "integer" else x) for x in values]
    write_rows(out.file, Table(sources.size, columns), " ", False, progress)


class _Integers(RowSource):
    """Another vector as int64, plus a number."""

    def __init__(self, base: RowSource, plus: int) -> None:
        self._base, self._plus = base, plus
        self.shape, self.dtype = base.shape, INT64

    def read(self, start: int, out: Array) -> None:
        np.add(self._base.rows(start, start + len(out)), self._plus, out=out, dtype=INT64)
