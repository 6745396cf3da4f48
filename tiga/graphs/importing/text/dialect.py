"""The meaning of one row of text. This is the general reader; `scanner` is its fast path."""

from __future__ import annotations

import ast
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum
from functools import cache

from tiga.graphs.importing.chunks import INT64_RANGE, MISSING_WEIGHT, WEIGHT, shown
from tiga.graphs.importing.text.cells import USUAL_SPELLING, Quoted, Spelling
from tiga.graphs.importing.text.lines import BOM, LINE
from tiga.storage.formats.gfg.ids import MAX_ID_BYTES

BLANKS = b" "  # the delimiter that stands for any run of spaces and tabs
TAB = b"\t"
NO_DELIMITER = b"\n"
PROSE = re.compile(rb"[#%]++(?: |$)")  # the start of what is a comment in any file

_NUMBER = re.compile(rb"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eEdD][+-]?[0-9]{1,9})?")
_INFINITY = re.compile(rb"[+-]?inf(?:inity)?", re.IGNORECASE)
_THOUSANDS = re.compile(rb"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_AS_PYTHON_WRITES = bytes.maketrans(b",dD", b".ee")
_EMPTY_ROW = re.compile(rb'(?:[ \t,;|]|"")*+')
_FAILED_FORMULA = re.compile(rb"#(?:N/A|(?:REF|DIV/0|VALUE|NUM|NULL)!|NAME\?)[ \t,;]")
_WORDS = re.compile(rb"[^ \t]+")
_QUOTED = {b'""': rb'"((?:[^"]++|"")*+)"', b'\\"': rb'"((?:[^"\\]++|\\.)*+)"'}
_OPEN_QUOTE = re.compile(rb'[ \t]*+"(?:[^"]++|"")*+\Z')
_ONLY_A_WEIGHT = re.compile(rb"\{(?:'weight': (?:np\.\w+\()?([^,'()]*)\)?)?\}")


class BadLine(ValueError):
    """The cause alone; whoever catches it knows the file and the line."""


class OpenQuote(BadLine):
    """The text ends inside a quoted field."""


class Marked(IntEnum):
    """What a line is that starts like a comment, and has the shape of a row."""

    COMMENT = 0
    ROW = 1
    ROW_UNLESS_PROSE = 2  # the ids are numbers, so one with a space in it is a sentence


def is_number(field: bytes) -> bool:
    return bool(_NUMBER.fullmatch(field) or _INFINITY.fullmatch(field))


def decimal_mark(field: bytes) -> bytes | None:
    """The decimal mark in a number, unless it has none or that could separate thousands."""
    if _NUMBER.fullmatch(field) and not _THOUSANDS.fullmatch(field):
        return next((mark for mark in (b".", b",") if mark in field), None)
    return None


def split(text: bytes, position: int, delimiter: bytes) -> tuple[list[bytes], int]:
    """The fields of the row at `position`, and where the next row starts.

    Fields come without their quotes and the blanks around them, and empty ones at the end go.
    """
    position += len(BOM) * text.startswith(BOM, position)
    line = LINE.match(text, position)
    assert line
    if b'"' in line[1]:
        try:
            fields, end = _split_quoted(text, position, delimiter, b'""')
        except BadLine:
            if b'\\"' not in line[1]:
                raise
            fields, end = _split_quoted(text, position, delimiter, b'\\"')  # as Spark and R do
    elif delimiter == BLANKS:
        return _WORDS.findall(line[1]), line.end()
    else:
        fields, end = [field.strip(b" \t") for field in line[1].split(delimiter)], line.end()
    while fields and not fields[-1]:
        fields.pop()
    return fields, end


def _split_quoted(
    text: bytes, position: int, delimiter: bytes, escape: bytes
) -> tuple[list[bytes], int]:
    fields: list[bytes] = []
    pattern = _field_pattern(delimiter, escape)
    while text[position] not in b"\r\n":
        if not (match := pattern.match(text, position)):
            error = OpenQuote if _OPEN_QUOTE.match(text, position) else BadLine
            raise error('a quoted field is not closed, or goes on after it; write a " in it as ""')
        quoted, bare = match.groups()
        fields.append(
            bare.rstrip(b" \t") if quoted is None else Quoted(quoted.replace(escape, b'"'))
        )
        position = match.end()
    return fields, position + 1 + text.startswith(b"\r\n", position)


@cache
def _field_pattern(delimiter: bytes, escape: bytes) -> re.Pattern[bytes]:
    quoted, end = _QUOTED[escape], rb"(?=[\r\n])"
    if delimiter == BLANKS:
        return re.compile(rb'[ \t]*+(?:%b|(?!")([^ \t\r\n]*+))(?:[ \t]++|%b)' % (quoted, end))
    pad, mark = b" *+" if delimiter == TAB else b"[ \t]*+", re.escape(delimiter)
    return re.compile(
        rb'%b(?:%b%b|(?!")([^%b\r\n]*+))(?:%b|%b)' % (pad, quoted, pad, mark, end, mark)
    )


def attributes_of(text: bytes) -> dict[str, bytes]:
    """Those in a Python dictionary, as NetworkX writes one after each edge."""
    if simple := _ONLY_A_WEIGHT.fullmatch(text):
        return {WEIGHT: simple[1]} if simple[1] else {}
    try:
        literal = re.sub(r"(?<=: )(?:np\.\w+\()?(nan|-?inf)\)?(?=[,}])", r"'\1'", text.decode())
        items = ast.literal_eval(re.sub(r"(?<=: )np\.\w+\(", "(", literal)).items()
        return {str(key): str(value).encode() for key, value in items}
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
        raise BadLine(f"{shown(text)} is not a dictionary of plain values; correct it") from None


@dataclass(frozen=True)
class Dialect:
    """How the rows of one file are written."""

    delimiter: bytes
    width: int  # the number of columns
    spelling: Spelling = USUAL_SPELLING
    header: bytes | None = None  # skipped where it recurs, as it does in concatenated files
    comments: bytes = b"#%"  # the two bytes that start one
    marked: Marked = Marked.COMMENT
    keys: tuple[str, ...] | None = None  # the last columns, if a dictionary holds them

    def fields(self, text: bytes, position: int) -> tuple[list[bytes], int]:
        """As `split`, with the fields that a row may leave out."""
        line = LINE.match(text, position)
        assert line
        if self.keys is not None and (brace := line[1].find(b"{")) >= 0:
            ids, _ = split(line[1][:brace] + b"\n", 0, self.delimiter)
            found = attributes_of(line[1][brace:].rstrip())
            if WEIGHT in found and WEIGHT not in self.keys:
                raise BadLine(
                    "it has a weight, and the first rows have none; pass edge_columns=['weight']"
                )
            found.setdefault(WEIGHT, b"1")  # as NetworkX reads it
            return ids + [found.get(key, b"") for key in self.keys], line.end()
        fields, end = split(text, position, self.delimiter)
        if self.delimiter != BLANKS and self.delimiter in line[1]:
            fields += [b""] * (self.width - len(fields))
        elif (
            self.delimiter == TAB
            and self.width > 1
            and is_number(line[1].rstrip().rpartition(BLANKS)[2])
        ):  # a line added by hand; `New York` would not qualify
            fields, end = split(text, position, BLANKS)
        return fields, end

    def is_skipped(self, line: bytes, numbers: tuple[int, ...] = ()) -> bool:
        """Whether it is blank, a comment or the header. `numbers` are columns that hold those.

        A spreadsheet's empty row is `,,,`. Its `#N/A` is a value, which must not take its row away.
        """
        line = line.removeprefix(BOM)
        if line == self.header or _EMPTY_ROW.fullmatch(line):
            return True
        text = line.lstrip(b" " if self.delimiter == TAB and self.marked else b" \t")
        if text[0] not in self.comments or _FAILED_FORMULA.match(text):
            return False
        if not self.marked or PROSE.match(text):
            return True
        if self.width > 1 and self.delimiter != BLANKS and self.delimiter not in text:
            return True
        try:
            fields, _ = self.fields(line + b"\n", 0)
        except OpenQuote:
            return False
        except BadLine:
            return True
        return (
            len(fields) != self.width
            or (self.width > 1 and not any(fields[1:]))
            or any(fields[at] and not is_number(fields[at]) for at in numbers)
            or (self.marked is Marked.ROW_UNLESS_PROSE and b" " in b"".join(fields[:2]))
        )


@dataclass(frozen=True)
class Selection:
    """The columns to read, by what they hold."""

    ids: tuple[int, ...]
    numbers: tuple[int, ...] = ()
    cells: tuple[int, ...] = ()
    integral: bool = False  # whether the numbers are read as int64, not float64
    nan: bool = False  # whether a number may be missing

    def number(self, field: bytes, spelling: Spelling) -> float:
        if not is_number(field):
            is_missing = not field or field in spelling.markers
            if is_missing and self.nan and not self.integral:
                return math.nan
            cause = f"{shown(field)} is not a number" if field else "is empty"
            advice = MISSING_WEIGHT if is_missing else "write it like -1234.5"
            raise BadLine(f"the weight {cause}; {advice}, or leave its column out with `columns`")
        if spelling.decimal not in field and _THOUSANDS.fullmatch(field):
            raise BadLine(
                f"the weight {shown(field)} is ambiguous, since this file's decimal mark is "
                f"{shown(spelling.decimal)}; use that mark, and no thousands separators"
            )
        text = field.translate(_AS_PYTHON_WRITES).decode()
        value = float(text)
        if math.isinf(value) and not _INFINITY.fullmatch(field):
            raise BadLine(f"the weight {shown(field)} is too large for float64; correct it")
        if not self.integral:
            return value
        exact = Decimal(text)
        if not INT64_RANGE.start <= exact < INT64_RANGE.stop or exact != int(exact):
            raise BadLine(f"the weight {shown(field)} is not a 64-bit integer; set weight_dtype")
        return int(exact)


def require_text(data: bytes) -> None:
    if b"\0" in data:
        raise BadLine("it has a zero byte, as UTF-16 and binary files do; save it as UTF-8 text")


def checked_cell(field: bytes, what: str = "the value") -> bytes:
    require_text(field)
    try:
        field.decode()
    except UnicodeDecodeError:
        raise BadLine(f"{what} {shown(field)} is not UTF-8; save the file as UTF-8") from None
    return field


def checked_id(field: bytes) -> bytes:
    if not field:
        raise BadLine("an id is empty; fill it in, or pick other columns with `columns`")
    if len(field) > MAX_ID_BYTES:
        raise BadLine(f"an id has {len(field)} bytes, and the limit is {MAX_ID_BYTES}; shorten it")
    return checked_cell(field, "the id")
