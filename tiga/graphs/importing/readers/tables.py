"""From any table to chunks: decide on its layout, report that, and obey it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.account import Line, listed
from tiga.graphs.importing.chunks import (
    WEIGHT,
    Chunk,
    Ids,
    Locate,
    Origin,
    Values,
    as_weights,
    refuse_any,
    shown,
)
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing.evidence import Sample
from tiga.graphs.importing.sniffing.headers import MANY_ROWS, refuse_a_line_of_counts, undecided
from tiga.graphs.importing.sniffing.layout import DIRECTED, UNDIRECTED, Layout, decide
from tiga.graphs.importing.strings import Strings

_DIRECTIONS = tuple(each.encode() for each in (*UNDIRECTED, *DIRECTED))


class Wanted(NamedTuple):
    """Columns by position. A tuple of them is one field of two dimensions."""

    ids: tuple[int, ...] = ()
    weight: int | None = None
    fields: Sequence[int | tuple[int, ...]] = ()
    weight_may_be_missing: bool = False


class Batch(NamedTuple):
    ids: tuple[Ids, ...]
    weight: Array | None
    fields: Sequence[Values]
    locate: Locate


class Table(Protocol):
    @property
    def sample(self) -> Sample: ...

    def read(self, wanted: Wanted) -> Iterator[Batch]: ...


def direction_line(request: Request, claim: str | None) -> tuple[bool, Line]:
    """Whether the edges are directed, given what their source says, and the line that tells why."""
    if request.undirected is not None:
        text = f"{'un' * request.undirected}directed (as asked)"
    else:
        text = f"undirected (it says {claim})" if claim else "directed (nothing says otherwise)"
    return text.startswith("directed"), ("direction", text)


class TableReader:
    """Reads the tables of one import. Those with the same columns get the same roles."""

    def __init__(self, request: Request, job: Job, edges: Layout | None = None) -> None:
        self.request, self._job, self._edges = request, job, edges
        self.layout: Layout | None = None  # of the last table that had rows
        self._prefixes: tuple[bytes, ...] | None = None
        self._doubt: _FirstRow | None = None

    def follow(self, fields: Sequence[str], prefixes: tuple[bytes, ...] | None) -> None:
        """Read later tables to match a graph that has these edge fields and prefixes."""
        if self.request.attributes is None and set(fields) - {WEIGHT}:
            self.request = replace(self.request, attributes=fields)
        self._prefixes = prefixes

    def read(self, table: Table, is_a_part: bool = False) -> Iterator[Chunk]:
        """`is_a_part` says that it continues the table before, as in a folder."""
        sample = table.sample
        if not sample.size and sample.is_whole:
            self._job.account.note("empty", Path(sample.name).name)
            return
        layout = self._decide(sample, is_a_part)
        origin = self._report(layout)
        direction = [] if layout.direction_column is None else [layout.direction_column]
        columns = [*layout.fields.values(), *direction]
        wanted = Wanted(layout.ids, layout.weight, columns, layout.weight_may_be_missing)
        rows = 0
        for batch in table.read(wanted):
            rows += len(batch.ids[0])
            fields = dict(zip(layout.fields, batch.fields, strict=False))
            if batch.weight is not None:
                dtype, nan = self.request.weight_dtype, layout.weight_may_be_missing
                fields = {WEIGHT: as_weights(batch.weight, dtype, batch.locate, nan), **fields}
            role = "edge" if len(batch.ids) == 2 else "node"
            chunk = Chunk(batch.ids, fields, origin, batch.locate, role)
            if self._doubt and self._doubt.is_settled_by(chunk):
                self._doubt = None
            yield from _by_direction(chunk, batch.fields[-1]) if direction else [chunk]
        if self.request.header is None and len(layout.ids) == 2:
            refuse_a_line_of_counts(sample, rows)

    def finish(self) -> None:
        if self._doubt:
            raise self._doubt.error()

    def _decide(self, sample: Sample, is_a_part: bool) -> Layout:
        before = self.layout.sample if self.layout else None
        if self.layout and before and _has_the_same_columns(sample, before, is_a_part):
            return self.layout.for_another(sample)
        if self.layout and before and is_a_part:
            raise ValueError(
                f"{sample.name} and {before.name} are not parts of one table: of one, "
                f"{sample.described()}, and of the other {before.described()}; import them apart"
            )
        self.layout = decide(sample, self.request, self._edges)
        if self._prefixes:
            self.layout = replace(self.layout, prefixes=self._prefixes, kinds_of_nodes=None)
        if sample.header_in_doubt and not self._doubt:
            self._doubt = _FirstRow(self.layout)
        return self.layout

    def _report(self, layout: Layout) -> Origin:
        sample, directed = layout.sample, None
        lines = [*sample.reasons, *layout.reasons]
        if layout.direction_column is not None:
            lines.append(
                ("direction", f"as {sample.columns[layout.direction_column]} says of each")
            )
        elif len(layout.ids) == 2:
            directed, line = direction_line(self.request, sample.undirected)
            lines.append(line)
        self._job.account.read(Path(sample.name).name, lines)
        return Origin(
            sample.name,
            labelled=True,
            prefixes=layout.prefixes,
            typed=not layout.fields,
            directed=directed,
            kinds_of_nodes=layout.kinds_of_nodes,
        )


def _has_the_same_columns(sample: Sample, before: Sample, is_a_part: bool) -> bool:
    if len(sample.columns) != len(before.columns) or sample.bipartite != before.bipartite:
        return False
    return sample.names == before.names or (is_a_part and not sample.has_header)


def _by_direction(chunk: Chunk, types: Values) -> Iterator[Chunk]:
    assert isinstance(types, Strings)
    found = types.find(_DIRECTIONS)
    refuse_any(
        (found == 0) & (types.lengths > 0),
        chunk.locate,
        lambda i: (
            f"the type {shown(types.item(i))} is not Directed or Undirected, as the first are; "
            "correct it, or pass undirected=False"
        ),
    )
    is_undirected = (found > 0) & (found <= len(UNDIRECTED))
    yield chunk.where(~is_undirected)
    yield replace(chunk.where(is_undirected), undirected=True)


class _FirstRow:
    """A first row that is taken for an edge until the end, when another must have shared an id."""

    def __init__(self, layout: Layout) -> None:
        self._name = layout.sample.name
        self._ids = [layout.sample.columns[at].rows[0] for at in layout.ids]
        # Many graphs have a node 1, so it says little for the `0,1` that pandas writes.
        is_pandas = self._ids == ["0", "1"] and layout.sample.size > MANY_ROWS
        self._telling = 1 if is_pandas else 2
        self._place = self._name

    def is_settled_by(self, chunk: Chunk) -> bool:
        if not len(chunk):
            return False
        if self._place == self._name:
            self._place = chunk.locate(0)
        src, dst = ([self._is(ids, text) for text in self._ids] for ids in chunk.ids)
        has_one = np.any([*src[: self._telling], *dst[: self._telling]], axis=0)
        return bool((has_one & ~(src[0] & dst[1])).any())

    @staticmethod
    def _is(ids: Ids, text: str) -> Array:
        if isinstance(ids, Strings):
            return ids.find((text.encode(),)) > 0 if text else np.zeros(len(ids), bool)
        return np.asarray(ids == int(text) if text.isdecimal() else np.zeros(len(ids), bool))

    def error(self) -> ValueError:
        return undecided(self._place, f"({listed(map(shown, self._ids))})", "are on no other line")
