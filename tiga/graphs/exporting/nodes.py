"""Values of nodes as a table, under the nodes' ids."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tiga.graphs.arguments import elements
from tiga.graphs.exporting.arrow import batch_reader
from tiga.graphs.exporting.files import require_real
from tiga.graphs.exporting.table import Column, Table
from tiga.graphs.graph import Graph
from tiga.paging.topology.relations import positions
from tiga.storage.formats.gfg import TextColumn, Texts
from tiga.storage.formats.gfg.ids import IntegerIds, StringIds
from tiga.storage.rows import InMemory


def to_arrow(graph: Graph, /, **values: Any) -> Any:
    """A `pyarrow.RecordBatchReader` with the column `id`, and a column for each value.

    A value has one row for each destination: a tensor, or a NumPy array of numbers or of `str`.
    The values are computed now, and read a batch at a time as the reader is consumed.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"to_arrow takes a tg.Graph, not {type(graph).__name__}")
    table = node_table(graph, (_column(graph, name, value) for name, value in values.items()))
    require_real(table)
    return batch_reader(table)


def node_table(graph: Graph, columns: Iterable[Column]) -> Table:
    match graph.attributes.ids:
        case StringIds() as ids:
            first = Column("id", ids.texts)
        case IntegerIds() as ids:
            first = Column("id", ids.values)
        case _:
            first = Column("id", positions(graph.num_dst))
    return Table(graph.num_dst, [first, *columns])


def _column(graph: Graph, name: str, value: Any) -> Column:
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUT" and value.ndim == 1:
        column, shape = _text_column(name, value.tolist()), value.shape
    else:
        # Tensors have no uint64, which ids may be.
        is_unsigned = isinstance(value, np.ndarray) and value.dtype.kind == "u"
        rows = InMemory(value) if is_unsigned else elements(value, repr(name))
        column, shape = Column(name, rows), rows.shape
    if shape[:1] != (graph.num_dst,):
        raise ValueError(
            f"{name!r} has shape {shape}, but needs a row for each of the {graph.num_dst} nodes"
        )
    return column


def _text_column(name: str, values: list[Any]) -> Column:
    for each in values:
        if each is not None and not isinstance(each, str):
            raise TypeError(f"{name!r} must hold numbers, or str and None, but has {each!r:.60}")
    texts = Texts.of([(each or "").encode() for each in values])
    codes = InMemory(np.array([-(each is None) for each in values], np.int32))
    return Column(name, TextColumn(InMemory(texts.offsets()), InMemory(texts.text), name), codes)
