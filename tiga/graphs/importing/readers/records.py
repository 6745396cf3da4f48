"""Tables whose rows are Python's dictionaries: JSON Lines, and the edges and nodes of NetworkX."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from itertools import chain, islice
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import MISSING_WEIGHT, WEIGHT, Chunk, Locate, Values, shown
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.arrays import object_ids
from tiga.graphs.importing.readers.arrow_columns import values_of
from tiga.graphs.importing.readers.tables import Batch, TableReader, Wanted
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing.evidence import Column, Kind, Sample
from tiga.graphs.importing.text.lines import BOM, SAMPLE_ROWS, Lines, Start
from tiga.graphs.importing.text.rows import SKIPPED

Record = tuple[int, Mapping[str, Any], int]  # its place, its values, and about how large it is

_OBJECT_BYTES = 16  # of Python's objects, for each byte of a record's text


class RecordTable:
    """`keys` are the columns. With None they are those of the first records."""

    def __init__(
        self,
        sample: Sample,
        records: Iterable[Record],
        place: Callable[[int], str],
        keys: Iterable[str] | None,
        request: Request,
        job: Job,
    ) -> None:
        self._place, self._request, self._job, self._records = place, request, job, iter(records)
        self._first = self._some(SAMPLE_ROWS)
        rows = [values for _, values, _ in self._first]
        self._keys = list(dict.fromkeys(chain.from_iterable(rows) if keys is None else keys))
        columns = [
            _column(key, at, [row.get(key) for row in rows]) for at, key in enumerate(self._keys)
        ]
        self.sample = replace(sample, columns=columns, is_whole=not rows)

    def read(self, wanted: Wanted) -> Iterator[Batch]:
        records, self._first = self._first, []
        while records:
            yield self._batch(records, wanted)
            records = self._some(1 << 14)

    def _some(self, most: int) -> list[Record]:
        records, room = [], self._job.reader_bytes // 4
        for record in islice(self._records, most):
            records.append(record)
            if (room := room - _OBJECT_BYTES * record[2]) < 0:
                break
        return records

    def _batch(self, records: list[Record], wanted: Wanted) -> Batch:
        def locate(row: int) -> str:
            return self._place(records[row][0])

        def column(at: int) -> list[Any]:
            return [values.get(self._keys[at]) for _, values, _ in records]

        def field(at: int | tuple[int, ...]) -> Values:
            if isinstance(at, int):
                return _values(column(at), self._keys[at], locate)
            return _values(
                [*map(list, zip(*map(column, at), strict=True))], self._keys[at[0]], locate
            )

        self._refuse_new_keys(records, locate)
        ids = tuple(object_ids(np.fromiter(column(at), object), locate) for at in wanted.ids)
        weight = None
        if wanted.weight is not None:
            weight = _weights(column(wanted.weight), locate, wanted.weight_may_be_missing)
        return Batch(ids, weight, [*map(field, wanted.fields)], locate)

    def _refuse_new_keys(self, records: list[Record], locate: Locate) -> None:
        known = set(self._keys)
        for row, (_, values, _) in enumerate(records):
            for key in values.keys() - known:
                if self._request.attributes == "all" or key == WEIGHT:
                    raise ValueError(
                        f"{locate(row)}: it has {shown(key)}, which the first records lack; "
                        "give the first one that key, with null for its value"
                    )
                self._job.account.note("left out", f"{shown(key)}, which only later records have")


def _column(key: str, at: int, items: list[Any]) -> Column:
    present = [each for each in items if each is not None]
    declared = None
    if any(isinstance(each, list | tuple | dict | np.ndarray) for each in present):
        declared = Kind.OTHER
    elif present and all(isinstance(each, str) for each in present):
        declared = Kind.TEXT
    elif any(isinstance(each, date) for each in present):
        declared = Kind.TIME
    return Column(key, at, ["" if each is None else str(each)[:100] for each in items], declared)


def _weights(items: list[Any], locate: Locate, may_be_missing: bool) -> Array:
    for row, item in enumerate(items):
        if item is None and not may_be_missing:
            raise ValueError(f"{locate(row)}: the weight is missing; {MISSING_WEIGHT}")
        if item is not None and not isinstance(item, Real):
            raise ValueError(f"{locate(row)}: the weight {shown(item)} is not a number; correct it")
    weights = np.array(items)
    return weights.astype(float) if weights.dtype == object else weights


def _values(items: list[Any], name: str, locate: Locate) -> Values:
    try:
        column = pa.array(items, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # a mixture, which text can hold
        column = pa.array([None if each is None else str(each) for each in items])
    return values_of(column, name, locate)


def json_table(lines: Lines, request: Request, job: Job) -> RecordTable:
    def place(number: int) -> str:
        return f"{lines.name}, line {number}"

    def records() -> Iterator[Record]:
        for number, line in lines.numbered(Start()):
            if not (line := line.removeprefix(BOM).strip()):
                job.account.skipped[SKIPPED] += 1
                continue
            try:
                values = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{place(number)}: it is not a JSON record ({error})") from None
            if not isinstance(values, dict):
                raise ValueError(f"{place(number)}: {shown(line)} is not a JSON record")
            yield number, values, len(line)

    sample = Sample(lines.name, [], reasons=[("format", "JSON Lines")])
    return RecordTable(sample, records(), place, None, request, job)


def read_networkx(graph: Any, edges: TableReader, nodes: Request, job: Job) -> Iterator[Chunk]:
    """An edge without a weight has 1, as in NetworkX. A node such as a tuple becomes its `str`."""
    request, name = edges.request, f"the {type(graph).__name__}"
    if request.columns:
        raise ValueError(f"{name}: columns applies to tables only; drop it")
    labels = {node: node if _is_an_id(node) else str(node) for node in graph}
    if len(set(map(str, labels.values()))) < len(labels):
        raise ValueError(f"{name} has two nodes that are spelled alike; relabel them")

    def table(rows: Iterable[dict[str, Any]], keys: Sequence[str], asked: Request) -> RecordTable:
        what = "edge" if asked.id_columns == 2 else "node"
        claim = None if graph.is_directed() else "that it is no DiGraph"
        sample = Sample(
            name, [], reasons=[("format", f"the {what}s of a NetworkX graph")], undirected=claim
        )
        records = ((place, row, 16 * len(row)) for place, row in enumerate(rows, 1))
        return RecordTable(sample, records, lambda at: f"{name}, {what} {at}", keys, asked, job)

    def keys_of(items: Iterable[Sequence[Any]]) -> list[str]:
        return list(dict.fromkeys(str(key) for item in items for key in item[-1]))

    def named(attributes: Mapping[Any, Any]) -> dict[str, Any]:
        return {str(key): value for key, value in attributes.items()}

    keys = keys_of(graph.edges(data=True))
    default = {WEIGHT: 1} if WEIGHT in keys else {}
    rows = (
        {**default, **named(attributes), "(source)": labels[u], "(target)": labels[v]}
        for u, v, attributes in graph.edges(data=True)
    )
    asked = replace(request, columns=(0, 1, WEIGHT) if default else (0, 1))
    yield from TableReader(asked, job).read(table(rows, ["(source)", "(target)", *keys], asked))

    keys, asked = keys_of(graph.nodes(data=True)), replace(nodes, columns=(0,))
    rows = (
        {**named(attributes), "(id)": labels[node]} for node, attributes in graph.nodes(data=True)
    )
    yield from TableReader(asked, job).read(table(rows, ["(id)", *keys], asked))


def _is_an_id(node: object) -> bool:
    return isinstance(node, str | int | np.integer) and not isinstance(node, bool)
