"""Working out an edge list's delimiter, header and columns from its first lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile

from tiga.graphs.importing.chunks import Request, shown
from tiga.graphs.importing.columns import choose_columns, find_column, usual_columns
from tiga.graphs.importing.dialect import (
    BLANKS,
    TAB,
    BadLine,
    Dialect,
    decimal_mark,
    is_number,
    split,
)
from tiga.graphs.importing.lines import BOM
from tiga.graphs.importing.text import NumberedLine

Row = list[bytes]

_DELIMITERS = (TAB, b";", b",", BLANKS)  # of two that fit equally well, the earlier wins
_NO_DELIMITER = b"\n"
_MOST_TITLE_LINES = 8
# Blanks that line columns up: an indent, two tabs after the first id, or two spaces between words.
_ALIGNED = re.compile(rb"^ *\t|^[^\t]*\t\t|^ *\S+  +\S")


def sniff(name: str, sample: Sequence[NumberedLine], request: Request) -> tuple[Dialect, int]:
    """The dialect, and how many of the sample's lines are title and header."""
    lines = [line for _, line in sample]
    first_of_body = min(len(lines) // 2, _MOST_TITLE_LINES + 1)
    delimiter = _delimiter(lines[first_of_body:], request.id_columns)
    if delimiter is None and request.id_columns > 1:
        delimiter = _delimiter(lines, request.id_columns)
    delimiter = delimiter or _NO_DELIMITER
    rows = [_fields(line, delimiter) for line in lines]
    header = _Top(name, sample, rows, first_of_body, request).header()
    skipped = 0 if header is None else header + 1

    names = [] if header is None else _names(rows[header])
    widths = Counter(len(row) for row in rows[skipped:] if len(row) >= request.id_columns)
    if not widths:  # no edges, or a first one that the reader will refuse by its line
        width = max(len(names), request.id_columns)
    elif delimiter == BLANKS:  # where a header's names may have spaces in them
        width = widths.most_common(1)[0][0]
    elif len(names) >= request.id_columns:
        width = max(len(names), min(widths))
    else:  # the last columns may be empty on some lines
        width = max(widths) if request.columns else widths.most_common(1)[0][0]
    if delimiter == BLANKS and len(names) != width:
        names = []

    columns = choose_columns(name, names, width, request)
    ids, numbers = columns[: request.id_columns], columns[request.id_columns :]
    marks = (decimal_mark(row[at]) for row in rows[skipped:] for at in numbers if at < len(row))
    is_recognized = header is not None and _names_columns(rows[header], request)
    dialect = Dialect(
        delimiter,
        width,
        tuple(ids),
        tuple(numbers),
        integral=request.weight_dtype.kind == "i",
        decimal=next(filter(None, marks), b"," if delimiter == b";" else b"."),
        header=lines[skipped - 1].removeprefix(BOM) if is_recognized else None,
    )
    return dialect, skipped


def _delimiter(body: Sequence[bytes], id_columns: int) -> bytes | None:
    def fit(delimiter: bytes) -> tuple[int, int]:
        """How many lines it splits, and how many of those into equally many numbers."""
        if delimiter == TAB and all(map(_ALIGNED.search, body)):
            return 0, 0
        rows = [row for line in body if len(row := _fields(line, delimiter)) > 1]
        numeric = Counter(len(row) for row in rows if all(map(is_number, row)))
        return len(rows), max(numeric.values(), default=0)

    delimiter = max(_DELIMITERS, key=fit)
    if not fit(delimiter)[0]:  # one field on each line, perhaps followed by empty ones
        return next((d for d in _DELIMITERS if all(line.endswith(d) for line in body)), None)
    if id_columns == 1:
        rows = [_fields(line, delimiter) for line in body]
        names_with_spaces = delimiter == BLANKS and not _mostly_numbers(rows, 0)
        if names_with_spaces or 2 * fit(delimiter)[0] <= len(body):
            return None
    return delimiter


class _Top:
    """The first rows of a file, which may be a title and a header."""

    def __init__(
        self,
        name: str,
        sample: Sequence[NumberedLine],
        rows: list[Row],
        first_of_body: int,
        request: Request,
    ) -> None:
        self._name, self._sample, self._rows, self._request = name, sample, rows, request
        top = rows[: _MOST_TITLE_LINES + 1]
        self._worded = list(takewhile(lambda row: not all(map(is_number, row)), top))
        named = (index for index, row in enumerate(self._worded) if _names_columns(row, request))
        self._named = next(named, None)
        body = rows[max(first_of_body, 1) if self._named is None else self._named + 1 :]
        self._width = Counter(map(len, body or rows)).most_common(1)[0][0]
        positions = [each for each in request.columns or () if not isinstance(each, str)]
        positions = positions or list(range(3 if request.id_columns == 2 else 1))
        self._ids = positions[: request.id_columns]
        self._numeric = [at for at in positions if at < self._width and _mostly_numbers(body, at)]

    def header(self) -> int | None:
        if self._request.header is False:
            return None
        if self._named is not None:
            if not self._request.header:
                self._require_titles(self._named, could_be_edge=self._fits)
            return self._named
        unlike = len(list(takewhile(self._cannot_be_an_edge, self._worded)))
        if self._request.header:
            full = (index for index, row in enumerate(self._worded) if len(row) >= self._width)
            return max(unlike - 1, next(full, 0))
        if not unlike:
            return None
        self._require_titles(unlike - 1, could_be_edge=lambda row: len(row) == self._width)
        return unlike - 1

    def _fits(self, row: Row) -> bool:
        """Whether it has the edges' width, and numbers where they have."""
        return len(row) == self._width and all(is_number(row[at]) for at in self._numeric)

    def _cannot_be_an_edge(self, row: Row) -> bool:
        if len(row) != self._width:
            # Among edges of words, a row of words is more likely a damaged edge than a title.
            return bool(self._numeric) and not is_number(row[0] if row else b"")
        others = (other for other in self._rows if other is not row)
        seen = {other[at] for other in others for at in self._ids if at < len(other)}
        return (
            bool(self._numeric)
            and not any(is_number(row[at]) for at in self._numeric)
            and not any(row[at] in seen for at in self._ids if at < len(row))
        )

    def _require_titles(self, header: int, could_be_edge: Callable[[Row], bool]) -> None:
        for (number, line), row in zip(self._sample[:header], self._rows, strict=False):
            if could_be_edge(row):
                raise ValueError(
                    f"{self._name}, line {number}: {shown(line)} may be an edge, or a title above "
                    f"a header on line {self._sample[header][0]}; set header to true or false"
                )


def _fields(line: bytes, delimiter: bytes) -> Row:
    try:
        return split(line, delimiter)
    except BadLine:  # the wrong delimiter, a title, or an error that the reader will report
        return [line]


def _names(row: Row) -> list[str]:
    return [field.decode(errors="replace") for field in row]


def _names_columns(row: Row, request: Request) -> bool:
    names = _names(row)
    if wanted := [each for each in request.columns or () if isinstance(each, str)]:
        return any(find_column(names, each) is not None for each in wanted) and len(row) > 1
    return usual_columns(names, request.id_columns) is not None


def _mostly_numbers(rows: Sequence[Row], column: int) -> bool:
    return 2 * sum(column < len(row) and is_number(row[column]) for row in rows) > len(rows)
