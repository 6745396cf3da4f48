"""What `tiga-inspect` learns by reading a graph: degrees, loops, duplicates and ranges."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

import tiga as tg
from tiga.cli.results import chunks
from tiga.dtypes import Array, category
from tiga.graphs.reshaping.pairs import census
from tiga.graphs.reshaping.streams import edge_records
from tiga.storage.formats.gfg.manifest import DegreeTally
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import page_bytes

Report = dict[str, Any]

_FIRST_EDGES = 5
_LONGEST_TEXT = 200


def topology(graph: tg.Graph, advance: Callable[[int], object]) -> Report:
    def records() -> Iterator[list[Array]]:
        with closing(edge_records(graph.relation, [])) as pages:
            for record in pages:
                yield record
                advance(len(record[0]))

    found = census(records(), graph.num_src, graph.num_dst)
    tally = DegreeTally()
    for degrees in chunks(graph.out_degree()):
        tally.add(degrees)
    mean = graph.relation.num_edges / max(graph.num_src, 1)
    return found._asdict() | {"out_degree": tally.statistics._asdict() | {"mean": mean}}


def field_range(graph: tg.Graph, role: str, name: str) -> Report:
    """Of the values that are not missing; of their magnitudes, if they are complex."""
    attributes, memory = graph.attributes, current_scope().memory
    rows, is_text = attributes.fields[role][name], (role, name) in attributes.categories
    step, missing = max(min(page_bytes(memory) // 64, rows.size), 1), 0
    bounds = None
    with memory.workspace("finding a field's range") as work:
        buffer = work.array(step, rows.dtype)
        work.reserve(3 * buffer.nbytes + rows.read_scratch)
        for begin, end in spans(rows.size, step):
            rows.read(begin, values := buffer[: end - begin])
            values = _as_times(
                graph, role, name, np.abs(values) if category(rows.dtype) == "c" else values
            )
            if (absent := values < 0 if is_text else np.isnan(values)).any():
                values, missing = values[~absent], missing + int(np.count_nonzero(absent))
            if len(values):
                both = np.array([values.min(), values.max(), *(() if bounds is None else bounds)])
                bounds = np.array([both.min(), both.max()])
    low, high = (None, None) if bounds is None or is_text else plain(bounds)
    return {"min": low, "max": high, "missing": missing}


def first_edges(graph: tg.Graph) -> list[Report]:
    relation, edges = graph.relation, []
    for edge in range(min(relation.num_edges, _FIRST_EDGES)):
        relation.check_columns(source := relation.columns.rows(edge, edge + 1), edge)
        ends = graph.ids_of([int(source[0]), _row_of_edge(relation.offsets, edge)]).tolist()
        fields = {
            name: first_values(graph, "edge", name, edge, 1)[0]
            for name, rows in graph.attributes.fields["edge"].items()
            if len(rows.shape) == 1
        }
        edges.append({"source": ends[0], "target": ends[1], "fields": fields})
    return edges


def first_values(graph: tg.Graph, role: str, name: str, row: int, most: int) -> list[object]:
    rows = graph.attributes.fields[role][name]
    values = np.empty(min(rows.row_size, most), rows.dtype)
    rows.read(row * rows.row_size, values)
    if (role, name) in graph.attributes.categories:
        return [text and text[:_LONGEST_TEXT] for text in graph.categories(name, values, role=role)]
    return plain(_as_times(graph, role, name, values))


def plain(values: Array) -> list[object]:
    """JSON has no times, and no complex, infinite or undefined numbers, so those become text."""
    if category(values.dtype) == "M":
        return [str(each).removesuffix(".000000") for each in values]
    if category(values.dtype) not in "fc":
        return list(values.tolist())
    is_real = category(values.dtype) == "f"
    return [float(str(each)) if is_real and math.isfinite(each) else str(each) for each in values]


def _as_times(graph: tg.Graph, role: str, name: str, values: Array) -> Array:
    return values.view("datetime64[us]") if (role, name) in graph.attributes.times else values


def _row_of_edge(offsets: RowSource, edge: int) -> int:
    rows = range(offsets.size - 1)
    return bisect.bisect_right(rows, edge, key=lambda row: int(offsets.rows(row, row + 1)[0])) - 1
