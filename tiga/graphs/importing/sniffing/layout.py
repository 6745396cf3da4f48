"""The one step that decides what a table means. Readers only obey its result."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from tiga.graphs.importing.account import Line, listed
from tiga.graphs.importing.chunks import WEIGHT, shown
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing import names
from tiga.graphs.importing.sniffing.endpoints import Choice, choose_endpoints, choose_node_id
from tiga.graphs.importing.sniffing.evidence import Column, Kind, Sample

DIRECTED, UNDIRECTED = (
    ("Directed", "directed", "DIRECTED"),
    ("Undirected", "undirected", "UNDIRECTED", "Mutual"),
)

Fields = Mapping[str, int | tuple[int, ...]]  # a column, or those of a field of two dimensions


@dataclass(frozen=True)
class Layout:
    """The role of each column, the direction, and the reason for each. `sample` has the dialect."""

    sample: Sample
    ids: tuple[int, ...]
    weight: int | None
    weight_may_be_missing: bool
    fields: Fields
    direction_column: int | None  # where each edge says whether it is directed
    prefixes: tuple[bytes, ...]
    kinds_of_nodes: tuple[str, str] | None
    reasons: tuple[Line, ...]

    @property
    def known_ids(self) -> frozenset[str | int]:
        return frozenset().union(*(self.sample.columns[at].distinct for at in self.ids))

    def for_another(self, sample: Sample) -> Layout:
        """The same roles in a table that has the same columns."""
        return replace(self, sample=sample)


def decide(sample: Sample, request: Request, edges: Layout | None = None) -> Layout:
    """A table of nodes is decided in view of the `edges`' layout."""
    if request.columns:
        given = [sample.columns[_position(sample, each)] for each in request.columns]
        ids = Choice(given[: request.id_columns], "as asked")
    elif request.id_columns == 2:
        ids = choose_endpoints(sample)
    else:
        known = edges.known_ids if edges else frozenset()
        ids = choose_node_id(sample, known, request.named_attributes)
    places = tuple(column.position for column in ids.columns)
    reasons = [_ids_line(ids)]
    weight = direction = kinds = None
    if request.id_columns == 2:
        weight, why = _weight(sample, request, places)
        reasons.append(("weight", why))
        direction = _direction_column(sample, places) if request.undirected is None else None
        prefixes, kinds, why = _prefixes(sample, request, ids.columns)
        reasons += [("bipartite", why)] if why else []
    else:
        prefix = _prefix(ids.columns[0])
        prefixes = (prefix if edges and prefix in edges.prefixes else b"",)

    taken = {*places, weight, direction}
    fields = _fields(sample, request, taken, weight)
    if fields:
        reasons.append(("fields", listed(_field_line(sample, *each) for each in fields.items())))
    for each in fields.values():
        taken.update([each] if isinstance(each, int) else each)
    if left_out := [column for column in sample.columns if column.position not in taken]:
        shown_columns = listed(f"{each}{' (an index)' * each.is_index}" for each in left_out)
        is_an_option = sample.has_header and not all(each.is_index for each in left_out)
        advice = f"; {request.attributes_option} keeps columns" * is_an_option
        reasons.append(("left out", shown_columns + advice))
    named = {names.find(sample.names, each) for each in request.named_attributes}
    may_be_missing = request.attributes == "all" or weight in named
    return Layout(
        sample, places, weight, may_be_missing, fields, direction, prefixes, kinds, tuple(reasons)
    )


def _position(sample: Sample, column: int | str) -> int:
    position = names.find(sample.names, column) if isinstance(column, str) else column
    if position is None or not 0 <= position < len(sample.columns):
        raise ValueError(f"{sample.name} has no column {column!r}; {sample.described()}")
    return position


def _ids_line(ids: Choice) -> Line:
    if len(ids.columns) == 1:
        return "node ids", f"{ids.columns[0]} ({ids.reason})"
    return "edges", f"from {ids.columns[0]} to {ids.columns[1]} ({ids.reason})"


def _weight(sample: Sample, request: Request, ids: tuple[int, ...]) -> tuple[int | None, str]:
    named = names.find(sample.names, WEIGHT)
    asked = request.attributes == "all" or WEIGHT in map(str.casefold, request.named_attributes)
    if request.columns and len(request.columns) == 3:
        at = _position(sample, request.columns[2])
        return at, f"{sample.columns[at]} (as asked)"
    if request.columns and not asked:
        return None, "none (as asked)"
    if named is not None and named not in ids:
        column = sample.columns[named]
        is_words = column.kind is Kind.TEXT and not any(re.search(r"\d", v) for v in column.values)
        if is_words or column.kind is Kind.OTHER:
            return None, f"none ({column} holds {column.kind.value})"
        return named, f"{column} (by its name)"
    if request.attributes is not None:
        return None, "none (no column has that name)"
    after = [*takewhile(lambda each: each.position not in ids, reversed(sample.in_order))]
    if not after:
        return None, "none"
    column = after[-1]
    if objection := _objection_to_weight(sample, column):
        return None, f"none ({column} {objection})"
    return column.position, f"{column} (numbers, right after the ids)"


def _objection_to_weight(sample: Sample, column: Column) -> str | None:
    if column.is_index:
        return "is an index"
    if not column.is_numeric:
        return f"holds {column.kind.value}"
    if sample.dialect and sample.dialect.keys:
        return "has another name"
    if names.is_code(column.title):
        return "holds ids or codes"
    if column.title and any(
        column.position in each for each in names.series(sample.names).values()
    ):
        return "is one of a series"
    if not names.is_weight(column.title) and (
        column.looks_like_times or names.is_time(column.title)
    ):
        return "holds times"
    return None


def _direction_column(sample: Sample, ids: tuple[int, ...]) -> int | None:
    """Gephi's `Type`."""
    at = names.find(sample.names, "type")
    if at is None or at in ids or not (values := sample.columns[at].distinct):
        return None
    return at if values <= {*DIRECTED, *UNDIRECTED} else None


def _prefixes(
    sample: Sample, request: Request, ids: Sequence[Column]
) -> tuple[tuple[bytes, ...], tuple[str, str] | None, str]:
    """What keeps the two columns' ids apart, or else the kinds of node that they claim to be."""
    first, second = (names.kind_of_node(each.title) for each in ids)
    kinds = (first, second) if first and second and first != second else None
    if request.bipartite:
        why = "as asked"
    elif sample.bipartite:
        why = f"the file says {sample.bipartite}"
    elif kinds and ids[0].overlap(ids[1]):
        why = "the header names two kinds of node, and they have ids in common"
    else:
        return (b"", b""), kinds, ""
    prefixes = tuple(map(_prefix, ids))
    if not all(prefixes) or prefixes[0] == prefixes[1]:
        prefixes = b"src:", b"dst:"
    return prefixes, None, f"ids start with {' and '.join(map(shown, prefixes))} ({why})"


def _prefix(column: Column) -> bytes:
    name = names.kind_of_node(column.title) or names.field_name(column.title).strip("~:")
    return f"{name}:".encode() if name else b""


def _fields(sample: Sample, request: Request, taken: set[int | None], weight: int | None) -> Fields:
    if not request.attributes:
        return {}
    free = [each for each in sample.columns if each.position not in taken]
    groups = {
        name: tuple(group)
        for name, group in names.series(sample.names).items()
        if taken.isdisjoint(group) and _is_one_field([sample.columns[at] for at in group])
    }
    if request.attributes != "all":
        chosen: list[int] = []
        for name in request.attributes:
            at = names.find(sample.names, name)
            if at is None and name in groups:
                chosen += groups[name]
            elif at is None or at != weight or name.casefold() != WEIGHT:
                chosen.append(_position(sample, name))
    elif free and not sample.has_header:
        raise ValueError(
            f"{sample.name} has no header to name its fields; add one, or pass header=True"
        )
    else:
        chosen = [
            each.position
            for each in free
            if not (each.is_index and names.is_unnamed(each.name or ""))
        ]

    group_of = {
        at: name for name, group in groups.items() if set(group) <= set(chosen) for at in group
    }
    fields: dict[str, int | tuple[int, ...]] = {}
    for at in chosen:
        name = group_of.get(at) or names.field_name(sample.names[at]) or f"column{at}"
        columns = groups[name] if at in group_of else at
        if fields.setdefault(name, columns) != columns or (name == WEIGHT and weight is not None):
            raise ValueError(
                f"{sample.name} has two columns for the field {shown(name)}; rename one"
            )
    return fields


def _is_one_field(group: list[Column]) -> bool:
    """`f0, f1` are. `address1, address2` are not, and neither are `score1, score2`."""
    from_zero = re.search(r"(?<!\d)0$", names.field_name(group[0].name or ""))
    is_numeric = all(each.is_numeric or each.kind is Kind.EMPTY for each in group)
    return is_numeric and bool(from_zero or len(group) > 2)


def _field_line(sample: Sample, name: str, columns: int | tuple[int, ...]) -> str:
    if isinstance(columns, int):
        return shown(name)
    return f"{shown(name)} (from {sample.columns[columns[0]]} to {sample.columns[columns[-1]]})"
