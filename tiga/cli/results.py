"""`--out`: a value for every node, streamed to a file that appears whole or not at all."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import tiga as tg
from tiga.dtypes import Array
from tiga.graphs.arguments import elements
from tiga.graphs.exporting.files import TABLE_SUFFIXES, TableFile, table_file
from tiga.graphs.exporting.lookups import Lookups
from tiga.graphs.exporting.nodes import node_table
from tiga.graphs.exporting.table import Column, Table, TextCells
from tiga.progress import progress_bar
from tiga.storage.files.atomic import staged_file
from tiga.storage.formats.npy import write_npy
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSource, spans
from tiga.storage.strided import page_bytes

SUFFIXES = (*TABLE_SUFFIXES, ".npy")

_STEP = 1 << 14


def chunks(values: tg.Tensor) -> Iterator[Array]:
    rows = elements(values, "the values")
    return (rows.rows(*span) for span in spans(rows.size, _STEP))


def ids_of(graph: tg.Graph, rows: Array) -> Iterator[object]:
    """The ids of any number of rows, of which only a batch is in memory at once."""
    memory = current_scope().memory
    with memory.workspace("looking up ids") as work:
        ids = Lookups(work).ids(graph.attributes.ids, InMemory(rows))
        table = Table(len(rows), [Column("id", ids)])
        for span in table.batches(max(page_bytes(memory) // 4, 1)):
            (cells,) = table.cells(*span)
            yield from cells.texts.decoded() if isinstance(cells, TextCells) else cells.tolist()


@dataclass
class Result:
    graph: tg.Graph
    values: tg.Tensor
    values_are_rows: bool  # as component labels are, which users know by their ids


@contextmanager
def result_writer(path: Path) -> Iterator[Callable[[Result], None]]:
    """Entering fails if the file cannot be written, before there is a result to lose."""
    if path.suffix.lower() == ".npy":
        with staged_file(path, overwrite=True) as new:
            yield partial(_write_npy, new)
    else:
        with table_file(path, overwrite=True) as file:
            yield partial(_write_table, file)


def _write_table(file: TableFile, result: Result) -> None:
    graph, values = result.graph, elements(result.values, "the result")
    ids = graph.attributes.ids if result.values_are_rows else None
    with (
        current_scope().memory.workspace("writing the result") as work,
        progress_bar("writing", total=values.size, unit_scale=True) as advance,
    ):
        file.write(node_table(graph, [Column("value", Lookups(work).ids(ids, values))]), advance)


def _write_npy(path: Path, result: Result) -> None:
    """The file holds numbers only, so a label stays a row number where ids are strings."""
    ids, values = result.graph.attributes.ids, elements(result.values, "the result")
    with current_scope().memory.workspace("writing the result") as work:
        if result.values_are_rows and ids and ids.kind == "integer":
            values = cast(RowSource, Lookups(work).ids(ids, values))
        with write_npy(path, values.shape, values.dtype) as put:
            for span in spans(values.size, _STEP):
                put(values.rows(*span))
