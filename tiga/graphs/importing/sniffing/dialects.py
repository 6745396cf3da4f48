"""Working out a text file's delimiter, header and comments from its first lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from tiga.graphs.importing.chunks import WEIGHT, shown
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing import names
from tiga.graphs.importing.sniffing.evidence import Column, Sample
from tiga.graphs.importing.sniffing.headers import (
    MOST_COLUMNS,
    Header,
    Row,
    decoded,
    find_header,
    mostly_numbers,
)
from tiga.graphs.importing.text.cells import Quoted, Spelling
from tiga.graphs.importing.text.dialect import (
    BLANKS,
    NO_DELIMITER,
    PROSE,
    TAB,
    BadLine,
    Dialect,
    Marked,
    OpenQuote,
    attributes_of,
    decimal_mark,
    is_number,
    split,
)
from tiga.graphs.importing.text.lines import Head, Line, Start

# Of two that fit equally well, the earlier wins.
_DELIMITERS = {TAB: "tabs", b";": "semicolons", b",": "commas", b"|": "bars", BLANKS: "blanks"}
_LINES_FOR_THE_DELIMITER = 100
_MOST_TITLE_LINES = 8
_MOST_LINES_IN_A_ROW = 100
# Blanks that line columns up: an indent, two tabs after the first id, or two spaces between words.
_ALIGNED = re.compile(rb"^ *\t|^[^\t]*\t\t|^ *\S+  +\S")
_DICTIONARY = re.compile(rb"""([^{"]+[ \t,;|])(\{(?:['"].*)?\})\s*""")
_KONECT = re.compile(rb"%\s*(sym|asym|bip)\b")
_SNAP_UNDIRECTED = re.compile(rb"#\s*Undirected graph\b")


class Sniffed(NamedTuple):
    sample: Sample
    start: Start  # of the rows
    titles: int  # lines above the header that are no comments
    has_header: bool


def sniff(name: str, head: Head, request: Request, earlier: Sample | None = None) -> Sniffed:
    """`earlier` is that of the file before, which may be another part of the same table."""
    lines, keys = _without_dictionaries(head.unmarked, request)
    delimiter = _delimiter([line.text for line in lines or head.lines], request)
    rows = list(_rows(lines, delimiter))
    header = find_header(name, rows, request, earlier) if keys is None else Header(None, "none")
    top = None if header.row is None else rows[header.row]
    body = rows if header.row is None else rows[header.row + 1 :]
    titles, start = (decoded(top.fields), Start.after(top.last)) if top else ([], Start())
    comments = [line for line in head.lines if line.is_marked]

    marked = _marked(body, delimiter, bool(top), request) if keys is None else Marked.COMMENT
    if marked and not body:  # each row starts like a comment
        later = (line for line in comments if line.number >= start.number)
        body = list(_rows([line for line in later if not PROSE.match(line.text)], delimiter))
    width = _width(name, body, titles, delimiter, request)
    if _has_row_names(titles, body, width):
        titles = ["", *titles]
    elif delimiter == BLANKS and len(titles) != min(width, MOST_COLUMNS):
        titles = []  # since a name may have spaces in it
    recurring = top.line.text if top and header.may_recur else None
    spelling = _spelling(body, delimiter, request)
    dialect = Dialect(delimiter, width, spelling, recurring, marked=marked)

    if body and not top:
        above = [line for line in comments if line.number < body[0].line.number]
        if titles := _commented_header(above, dialect, request):
            header = Header(None, f"in the comment on line {above[-1].number}")
            dialect = replace(dialect, header=above[-1].text)
        start = _first_row(above, dialect, body)
    if marked and body and not body[0].line.is_marked:
        later = (line for line in comments if line.number >= start.number)
        body = _with_marked_rows(body, later, dialect)
    if keys is not None:
        dialect = replace(dialect, width=width + len(keys), keys=keys)
        titles = [*map(str, range(width)), *keys]
        body = _with_attributes(name, head.unmarked, dialect)

    sample = Sample(
        name,
        _columns(titles, body, dialect.width),
        dialect,
        [("format", _described(body, dialect)), ("header", header.reason)],
        *_claims(comments),
        is_whole=head.is_whole_file,
        header_in_doubt=header.in_doubt,
    )
    return Sniffed(sample, start, header.row or 0, bool(top))


def _marked(body: Sequence[Row], delimiter: bytes, has_header: bool, request: Request) -> Marked:
    """Bare lists, such as SNAP's, comment edges out. Tables have ids such as `#tag`."""
    if not has_header and delimiter in (BLANKS, TAB, NO_DELIMITER):
        return Marked.COMMENT
    is_numeric = body and all(mostly_numbers(body, at) for at in range(request.id_columns))
    return Marked.ROW_UNLESS_PROSE if is_numeric else Marked.ROW


def _rows(lines: Sequence[Line], delimiter: bytes) -> Iterator[Row]:
    """A line that cannot be split is one field: a title, or an error that the reader reports."""
    at = 0
    while at < len(lines):
        row, count = Row(lines[at], lines[at], [lines[at].text]), 1
        try:
            row = row._replace(fields=split(lines[at].text + b"\n", 0, delimiter)[0])
        except OpenQuote:
            some = lines[at : at + _MOST_LINES_IN_A_ROW]
            with suppress(BadLine):
                text = b"".join(line.text + b"\n" for line in some)
                fields, end = split(text, 0, delimiter)
                count = text.count(b"\n", 0, end)
                row = Row(some[0], some[count - 1], fields)
        except BadLine:
            pass
        at += count
        if row.fields:
            yield row


def _delimiter(lines: Sequence[bytes], request: Request) -> bytes:
    lines = lines[:_LINES_FOR_THE_DELIMITER]
    found = _best_delimiter(lines, min(len(lines) // 2, _MOST_TITLE_LINES + 1), request)
    if found is None and request.id_columns > 1:
        found = _best_delimiter(lines, 0, request)
    return found or NO_DELIMITER


def _best_delimiter(lines: Sequence[bytes], first: int, request: Request) -> bytes | None:
    """Judged by the lines from `first` on, as a title may come before."""
    numbered = [Line(number, text, 0, 0) for number, text in enumerate(lines)]
    split_by = {
        each: [row for row in _rows(numbered, each) if row.last.number >= first]
        for each in _DELIMITERS
        if any(each in line for line in lines) or each == BLANKS
    }

    def fit(delimiter: bytes) -> tuple[int, int, int]:
        """How many lines it splits: at all, into equally many numbers, and equally often."""
        rows = [row for row in split_by[delimiter] if len(row.fields) > 1]
        if delimiter == TAB and all(_ALIGNED.search(row.line.text) for row in rows):
            return 0, 0, 0
        numeric = Counter(len(row.fields) for row in rows if all(map(is_number, row.fields)))
        covered = sum(row.last.number - max(row.line.number, first) + 1 for row in rows)
        is_even = len({row.line.text.count(delimiter) for row in rows}) == 1
        in_top = first == 0 or delimiter in lines[0]
        return covered, max(numeric.values(), default=0), delimiter != BLANKS and is_even and in_top

    fits = {each: fit(each) for each in split_by}
    delimiter, body = max(fits, key=fits.__getitem__), lines[first:]
    if not fits[delimiter][0]:  # one field on each line, perhaps followed by empty ones
        return next(
            (d for d in _DELIMITERS if body and all(line.endswith(d) for line in body)), None
        )
    if request.id_columns == 1:
        names_with_spaces = delimiter == BLANKS and not mostly_numbers(split_by[delimiter], 0)
        has_header = names.is_surely_a_header(decoded(lines[0].split()), 1) and BLANKS in lines[0]
        has_header = has_header or bool(request.attributes)
        if (names_with_spaces and not has_header) or 2 * fits[delimiter][0] <= len(body):
            return None
    return delimiter


def _width(
    name: str, body: Sequence[Row], titles: Sequence[str], delimiter: bytes, request: Request
) -> int:
    width = _usual_width(body, titles, delimiter, request)
    if width > MOST_COLUMNS and (request.attributes == "all" or not request.id_columns):
        raise ValueError(
            f"{name} has {width} columns, and the limit for fields is {MOST_COLUMNS}; "
            "save them as .npy, or as a list column of Parquet"
        )
    return width


def _usual_width(
    body: Sequence[Row], titles: Sequence[str], delimiter: bytes, request: Request
) -> int:
    fewest = max(request.id_columns, 1)
    widths = Counter(len(row.fields) for row in body if len(row.fields) >= fewest)
    if not widths:  # no edges, or a first one that the reader will refuse by its line
        return max(len(titles), fewest)
    usual = widths.most_common(1)[0][0]
    if delimiter == BLANKS:
        return usual
    if len(titles) >= fewest:
        return max(len(titles), min(widths))
    # The last columns may be empty on some lines, which then have their delimiters all the same.
    is_padded = all(row.line.text.count(delimiter) >= max(widths) - 1 for row in body)
    return max(widths) if request.columns or is_padded else usual


def _has_row_names(titles: Sequence[str], body: Sequence[Row], width: int) -> bool:
    """R's `write.table` has no name for its first column."""
    if len(titles) != width - 1 or len(titles) < 2 or not body:
        return False
    firsts = [row.fields[0] for row in body]
    if len(set(firsts)) < len(firsts):
        return False
    if all(type(each) is Quoted for each in firsts):
        return True
    counts_up = all(each.isdigit() and len(each) < 20 for each in firsts) and all(
        int(a) < int(b) for a, b in pairwise(firsts)
    )
    lacks_a_name = width == 3 and any(b"." in row.fields[-1] for row in body)  # for its weights
    return counts_up and firsts[0] in (b"0", b"1") and not lacks_a_name


def _spelling(body: Sequence[Row], delimiter: bytes, request: Request) -> Spelling:
    fields = [each for row in body[:_LINES_FOR_THE_DELIMITER] for each in row.fields[:MOST_COLUMNS]]
    later = (each for row in body for each in row.fields[request.id_columns : MOST_COLUMNS])
    decimal = next(filter(None, map(decimal_mark, later)), b"," if delimiter == b";" else b".")
    markers = Spelling().markers
    texts = [each for each in fields if each and not is_number(each) and each not in markers]
    quoted = sum(type(each) is Quoted for each in texts)
    # Unless they have to be, as with a comma in each.
    is_habit = any(type(each) is Quoted and each.isalnum() for each in texts)
    return Spelling.of(decimal, is_habit and 2 * quoted > len(texts), request.missing)


def _described(body: Sequence[Row], dialect: Dialect) -> str:
    has_commas = dialect.spelling.decimal == b"," and any(
        b"," in each and is_number(each) for row in body for each in row.fields
    )
    delimiter = _DELIMITERS.get(dialect.delimiter, "one column")
    return f"text, {delimiter}{', decimal commas' * has_commas}"


def _commented_header(above: Sequence[Line], dialect: Dialect, request: Request) -> list[str]:
    """The names in a last comment such as `# FromNodeId ToNodeId`."""
    if not above or request.header is not None:
        return []
    text = above[-1].text.lstrip(b"#% \t")
    for delimiter in (dialect.delimiter, BLANKS):
        with suppress(BadLine):
            titles = decoded(split(text + b"\n", 0, delimiter)[0])
            is_asked = any(names.find(titles, each) is not None for each in request.named_columns)
            is_known = names.is_surely_a_header(
                titles, request.id_columns
            ) or names.is_like_a_header(titles)
            if len(titles) == dialect.width and (is_asked or is_known):
                return titles
    return []


def _first_row(above: Sequence[Line], dialect: Dialect, body: Sequence[Row]) -> Start:
    """Above the rows, a line like a comment is a row only if it has numbers where they have."""
    numbers = tuple(at for at in range(1, dialect.width) if mostly_numbers(body, at))
    for line in above:
        if not dialect.is_skipped(line.text, numbers):
            return Start.at(line)
    return Start.after(above[-1]) if above else Start()


def _with_marked_rows(body: list[Row], marked: Iterable[Line], dialect: Dialect) -> list[Row]:
    inside = {n for row in body for n in range(row.line.number, row.last.number + 1)}
    lines = [e for e in marked if e.number not in inside and not dialect.is_skipped(e.text)]
    return sorted([*body, *_rows(lines, dialect.delimiter)], key=lambda row: row.line.number)


def _without_dictionaries(
    lines: list[Line], request: Request
) -> tuple[list[Line], tuple[str, ...] | None]:
    """The ids alone and the keys, if each line ends with NetworkX's dictionary of attributes."""
    matches = [_DICTIONARY.fullmatch(line.text) for line in lines]
    if not lines or not all(matches):
        return lines, None
    keys: dict[str, object] = {}
    for match in filter(None, matches):
        with suppress(BadLine):
            keys.update(attributes_of(match[2]))
    keys.update(dict.fromkeys(each for each in request.named_attributes if each == WEIGHT))
    ids = [line._replace(text=m[1]) for line, m in zip(lines, matches, strict=True) if m]
    return ids, tuple(keys)


def _with_attributes(name: str, lines: Sequence[Line], dialect: Dialect) -> list[Row]:
    rows = []
    for line in lines:
        try:
            rows.append(Row(line, line, dialect.fields(line.text + b"\n", 0)[0]))
        except BadLine as cause:
            raise ValueError(f"{name}, line {line.number}: {cause}") from None
    return rows


def _columns(titles: Sequence[str], body: Sequence[Row], width: int) -> list[Column]:
    rows = [decoded(row.fields) for row in body]
    columns = []
    for at in range(min(width, MOST_COLUMNS)):
        title = None if not titles else titles[at] if at < len(titles) else ""
        values = [row[at] if at < len(row) else "" for row in rows]
        # pandas and R leave the index unnamed, and pandas calls it "Unnamed: 0" the next time.
        is_index = title is not None and names.is_unnamed(title) and (at == 0 or bool(title))
        if title is None and at == 0 and width > 2 and body:  # R's row names, with no header
            quoted = [[type(each) is Quoted for each in row.fields[:2]] for row in body]
            is_index = values == [str(k + 1) for k in range(len(rows))] and [True, False] in quoted
        columns.append(Column(title, at, values, is_index=is_index))
    return columns


def _claims(comments: Sequence[Line]) -> tuple[str | None, str | None]:
    """The words in which the file says that it is undirected, and that it is bipartite."""
    first = comments[0].text.strip() if comments else b""
    konect = _KONECT.match(first)
    said = konect or _SNAP_UNDIRECTED.match(first)
    kind = konect[1] if konect else b"sym"
    words = shown(said[0]) if said else None
    return words if kind == b"sym" else None, words if kind == b"bip" else None
