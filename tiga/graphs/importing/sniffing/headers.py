"""Telling a header, and a title above it, from the first edges."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from tiga.graphs.importing.chunks import shown
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing import names
from tiga.graphs.importing.sniffing.evidence import FEWEST_TELLING_ROWS, Column, Kind, Sample
from tiga.graphs.importing.text.dialect import is_number
from tiga.graphs.importing.text.lines import Line

_MOST_TITLE_LINES = 8
_MOST_COMPARED = 16  # columns
MANY_ROWS = 50
MOST_COLUMNS = 1 << 14  # later ones are not looked at, and cannot be chosen
_NUMBERED = "it numbers the columns, as pandas does"


class Row(NamedTuple):
    line: Line
    last: Line  # the same, unless a quoted field goes on
    fields: list[bytes]


class Header(NamedTuple):
    row: int | None  # its index
    reason: str
    may_recur: bool = False  # whether the same line further down is a header too
    in_doubt: bool = False  # there is none, provided that an id of the first row comes again


def decoded(fields: Sequence[bytes]) -> list[str]:
    return [field.decode(errors="replace") for field in fields[:MOST_COLUMNS]]


def mostly_numbers(rows: Sequence[Row], at: int) -> bool:
    return 2 * sum(at < len(row.fields) and is_number(row.fields[at]) for row in rows) > len(rows)


def undecided(place: str, row: str, why: str) -> ValueError:
    return ValueError(
        f"{place}: {row} may be a header or an edge, since its words {why}; "
        "pass header=True or header=False"
    )


def refuse_a_line_of_counts(sample: Sample, rows: int) -> None:
    """`NODES EDGES` on the first line looks like an edge, until all `rows` have been counted."""
    if sample.has_header or len(sample.columns) != 2 or rows <= FEWEST_TELLING_ROWS:
        return
    src, dst = (each.integers for each in sample.columns)
    if len(src) == len(dst) == sample.size and max(*src, *dst[1:]) == src[0] < dst[0] == rows - 1:
        raise ValueError(
            f"{sample.name}: its first row, {src[0]} and {dst[0]}, may be an edge, or count the "
            "nodes and the edges; pass header=True to skip it, or header=False"
        )


def find_header(name: str, rows: Sequence[Row], request: Request, earlier: Sample | None) -> Header:
    if request.header is False or not rows:
        return Header(None, "none (as asked)" if rows else "none")
    top = _Top(name, rows, request, earlier)
    found = top.by_names() or top.as_asked() or top.by_types()
    if found is None:
        return top.by_first_row()
    index, reason, may_recur = found
    return Header(index, f"line {rows[index].line.number} ({reason})", may_recur)


class _Top:
    """The first rows of a file. A rule that applies returns an index, a reason and `may_recur`."""

    def __init__(
        self, name: str, rows: Sequence[Row], request: Request, earlier: Sample | None
    ) -> None:
        self._name, self._rows, self._request, self._earlier = name, rows, request, earlier
        top = rows[: _MOST_TITLE_LINES + 1]
        self._worded = list(takewhile(lambda row: not all(map(is_number, row.fields)), top))
        named = (at for at, row in enumerate(self._worded) if self._names_the_columns(row))
        self._named = next(named, None)
        first = max(min(len(rows) // 2, _MOST_TITLE_LINES + 1), 1)
        body = rows[first if self._named is None else self._named + 1 :]
        self._width = Counter(len(row.fields) for row in body or rows).most_common(1)[0][0]
        positions = [each for each in request.columns or () if not isinstance(each, str)]
        self._ids = positions[: request.id_columns] or list(range(request.id_columns or 1))
        self._numeric = [
            at for at in range(min(self._width, _MOST_COMPARED)) if _has_no_words(body, at)
        ]

    def by_names(self) -> tuple[int, str, bool] | None:
        if self._named is None:
            return None
        if not self._request.header:
            self._require_titles(self._named, could_be_edge=self._fits)
        return self._named, "it names the columns", True

    def as_asked(self) -> tuple[int, str, bool] | None:
        if not self._request.header:
            return None
        full = (at for at, row in enumerate(self._worded) if len(row.fields) >= self._width)
        unlike = len(list(takewhile(self._cannot_be_an_edge, self._worded)))
        return max(unlike - 1, next(full, 0)), "as asked", unlike > 0

    def by_types(self) -> tuple[int, str, bool] | None:
        if not (unlike := len(list(takewhile(self._cannot_be_an_edge, self._worded)))):
            return None
        self._require_titles(unlike - 1, could_be_edge=lambda row: len(row.fields) == self._width)
        return unlike - 1, "words, where the other rows have numbers", True

    def by_first_row(self) -> Header:
        """Where the first row has the types of the others."""
        first, body = self._rows[0], self._rows[1:]
        titles, number = decoded(first.fields), first.line.number
        is_of_edges = self._request.id_columns == 2

        def header(reason: str, may_recur: bool = True) -> Header:
            return Header(0, f"line {number} ({reason})", may_recur)

        if self._earlier and self._earlier.has_header and titles == self._earlier.names:
            return header("as in the file before", may_recur=False)
        if len(titles) > 1 and not titles[0] and all(row.fields[0] for row in body):
            return header("its first cell is empty, as above an index")
        counting = [str(at) for at in range(len(titles))]
        is_after_an_index = len(titles) + 1 == self._width and first.line.text.startswith(b" ")
        if len(titles) > 2 and titles[1:] == counting[:-1] and 0 in self._numeric:
            is_after_an_index = _is_words(titles[0])
        elif titles != counting or len(titles) < 2:
            is_after_an_index = False
        if is_after_an_index:
            return header(_NUMBERED, may_recur=False)
        if titles == counting and body:
            return self._counting(first, body)
        if any(is_number(first.fields[at]) for at in self._ids if at < len(titles)):
            return Header(None, "none")
        shapes = [{_shape(r.fields[at]) for r in body if at < len(r.fields)} for at in self._ids]
        own = [_shape(first.fields[at]) if at < len(titles) else b"" for at in self._ids]
        fits = [shape in seen for shape, seen in zip(own, shapes, strict=True)]
        # user1 and user2 may well be nodes, if the others are user3 and user4.
        if any(fit and b"0" in shape for fit, shape in zip(fits, own, strict=True)):
            return Header(None, "none (the first row is like the others)")
        if self._recurs(first):
            if is_of_edges and names.is_like_a_header(titles) and not self._recurs(first, all):
                place = f"{self._name}, line {number}"
                raise undecided(place, shown(first.line.text), "are names of columns and of nodes")
            return Header(None, "none (the ids of the first row come again)")
        if names.is_like_a_header(titles) or _has_paired_names(titles):
            return header("its words are usual names of columns")
        is_plain = not any(b"0" in shape for shape in own)
        are_codes = all(b"0" in shape for seen in shapes for shape in seen)
        if are_codes and not is_plain:
            return Header(None, "none (the first row is like the others)")
        if are_codes and len(body) >= FEWEST_TELLING_ROWS:
            return header("words, where the other rows have codes")
        has_numbers = any(at < len(titles) and is_number(first.fields[at]) for at in self._numeric)
        if self._request.attributes and not has_numbers:
            return header("fields need names")
        if not is_of_edges and any(names.is_like_a_header([each]) for each in titles[1:]):
            others = {each for row in body for each in decoded(row.fields[:_MOST_COMPARED])}
            if others.isdisjoint(titles) and not has_numbers:
                return header("it has usual names of columns")
        is_alike = all(fits) and any(re.search(rb"[/@]", shape) for shape in own)
        in_doubt = is_of_edges and bool(body) and not is_alike and not has_numbers
        return Header(None, "none", in_doubt=in_doubt and len(titles) == self._width)

    def _counting(self, first: Row, body: Sequence[Row]) -> Header:
        """`0,1` is the first edge of many a graph, and what pandas calls columns with no names."""
        has_spaces = b" " in first.line.text  # which pandas does not write unless it is asked to
        for at in range(min(len(first.fields), _MOST_COMPARED)):
            values = [row.fields[at] for row in body if at < len(row.fields)]
            are_fractions = all(re.search(rb"[.,]", each) for each in values) and not has_spaces
            are_words = values and not any(map(is_number, values))
            if are_words or (are_fractions and len(values) >= FEWEST_TELLING_ROWS):
                return Header(0, f"line {first.line.number} ({_NUMBERED})")
        if has_spaces:
            return Header(None, "none")
        sources = Column(None, 0, decoded([row.fields[0] for row in [first, *body]]))
        is_a_path = sources.counts_up or any(row.fields[0] == b"0" for row in body)
        if self._request.id_columns != 2 or is_a_path or len(body) < FEWEST_TELLING_ROWS:
            return Header(None, "none")
        in_doubt = len(body) >= MANY_ROWS or not self._recurs(first)
        return Header(None, "none", in_doubt=in_doubt)

    def _names_the_columns(self, row: Row) -> bool:
        titles, request = decoded(row.fields), self._request
        if any(names.find(titles, each) is not None for each in request.named_columns):
            return len(titles) > 1 or request.id_columns == 1
        if any(isinstance(each, str) for each in request.columns or ()):
            return False
        if not names.is_surely_a_header(titles, request.id_columns):
            return False
        # node1 and node2 are nodes, if the next row has node2 and node3.
        later = (other for other in self._rows[:MANY_ROWS] if other.fields != row.fields)
        numbered = [_shape(each) for each in row.fields if re.search(rb"\d", each)]
        return not numbered or not any(_shape(other.fields[0]) in numbered for other in later)

    def _fits(self, row: Row) -> bool:
        """Whether it has the edges' width, and numbers where they have."""
        fields = row.fields
        return len(fields) == self._width and all(is_number(fields[at]) for at in self._numeric)

    def _recurs(self, row: Row, among: Callable[..., bool] = any) -> bool:
        others = (other.fields for other in self._rows if other.fields != row.fields)
        seen = {fields[at] for fields in others for at in self._ids if at < len(fields)}
        return among(row.fields[at] in seen for at in self._ids if at < len(row.fields))

    def _cannot_be_an_edge(self, row: Row) -> bool:
        fields = row.fields
        if not self._numeric:  # a row of words is then more likely a damaged edge than a title
            return False
        if len(fields) != self._width:
            is_short_edge = len(fields) > 1 and self._recurs(row, all)
            return not is_number(fields[0]) and not is_short_edge
        values = Column(None, 0, decoded([fields[at] for at in self._numeric])).values
        has_words = bool(values) and all(_is_words(each) for each in values)
        return has_words and not self._recurs(row)

    def _require_titles(self, header: int, could_be_edge: Callable[[Row], bool]) -> None:
        for row in self._rows[:header]:
            if could_be_edge(row):
                raise ValueError(
                    f"{self._name}, line {row.line.number}: {shown(row.line.text)} may be an edge, "
                    f"or a title above a header on line {self._rows[header].line.number}; "
                    "pass header=True or header=False"
                )


def _has_paired_names(titles: Sequence[str]) -> bool:
    """As `from_bank, to_bank` are. `a, a` is a loop, and `a, b` anything."""
    pairs = ((titles[each.source], titles[each.target]) for each in names.named_pairs(titles))
    return any(first != second and len(first) > 1 for first, second in pairs)


def _is_words(text: str) -> bool:
    return Column(None, 0, [text]).kind is Kind.TEXT


def _has_no_words(rows: Sequence[Row], at: int) -> bool:
    """Whether the column mostly has numbers or times."""
    values = decoded([row.fields[at] for row in rows[:MANY_ROWS] if at < len(row.fields)])
    column = Column(None, at, values)
    is_mostly = 2 * sum(not _is_words(each) for each in column.values) > len(column.values)
    return column.kind in (Kind.WHOLE, Kind.REAL, Kind.TIME) and is_mostly


def _shape(field: bytes) -> bytes:
    """`a0` for `user17`; `0` for a hash, in which letters and digits take turns."""
    shape = re.sub(rb"[0-9]+", b"0", re.sub(rb"[A-Za-z\x80-\xff]+", b"a", field))
    return re.sub(rb"(?=[a0]{3}|0a)[a0]+", b"0", shape)
