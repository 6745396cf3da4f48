"""The meaning of one line of text. This is the general reader; `scanner` is its fast path."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

from tiga.graphs.importing.chunks import INT64_RANGE, shown
from tiga.graphs.importing.lines import BOM
from tiga.storage.formats.gfg.ids import MAX_ID_BYTES

BLANKS = b" "  # the delimiter that stands for any run of spaces and tabs
TAB = b"\t"

# Only what an integer prints as: `007`, `+7` and `-0` are names.
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,18}")
_NUMBER = re.compile(rb"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eEdD][+-]?[0-9]{1,9})?")
_INFINITY = re.compile(rb"[+-]?inf(?:inity)?", re.IGNORECASE)
_THOUSANDS = re.compile(rb"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_AS_PYTHON_WRITES = bytes.maketrans(b",dD", b".ee")
_NOTHING = re.compile(rb'(?:[ \t,;]|"")*+(?:$|[#%])')
_FAILED_FORMULA = re.compile(rb"#(?:N/A|(?:REF|DIV/0|VALUE|NUM|NULL)!|NAME\?)[ \t,;]")
_QUOTED = rb'"((?:[^"]|"")*+)"'


class BadLine(ValueError):
    """The cause alone; whoever catches it knows the file and the line."""


def is_content(line: bytes) -> bool:
    """Whether it is neither a comment nor blank.

    A spreadsheet's empty row is `,,,`. Its `#N/A` is a value, which must not take its row away.
    """
    line = line.removeprefix(BOM)
    return not _NOTHING.match(line) or bool(_FAILED_FORMULA.match(line))


def is_number(field: bytes) -> bool:
    return bool(_NUMBER.fullmatch(field) or _INFINITY.fullmatch(field))


def is_integer(field: bytes) -> bool:
    return bool(_INTEGER.fullmatch(field)) and int(field) in INT64_RANGE


def decimal_mark(field: bytes) -> bytes | None:
    """The decimal mark in a number, unless it has none or that could separate thousands."""
    if _NUMBER.fullmatch(field) and not _THOUSANDS.fullmatch(field):
        return next((mark for mark in (b".", b",") if mark in field), None)
    return None


def split(line: bytes, delimiter: bytes) -> list[bytes]:
    """The fields without their quotes, the blanks around them, or the empty ones at the end."""
    line = line.removeprefix(BOM)
    fields, position = [], 0
    while position < len(line):
        if not (match := _field_pattern(delimiter).match(line, position)):
            raise BadLine(
                "a quoted field is not closed, or goes on after it; "
                'keep it on one line, and write a " in it as ""'
            )
        quoted, bare = match.groups()
        fields.append(bare.rstrip(b" \t") if quoted is None else quoted.replace(b'""', b'"'))
        position = match.end()
    while fields and not fields[-1]:
        fields.pop()
    return fields


@cache
def _field_pattern(delimiter: bytes) -> re.Pattern[bytes]:
    if delimiter == BLANKS:
        return re.compile(rb'[ \t]*+(?:%b|(?!")([^ \t]*))(?:[ \t]+|$)' % _QUOTED)
    padding = b" *+" if delimiter == TAB else b"[ \t]*+"
    return re.compile(
        rb'%b(?:%b%b|(?!")([^%b]*))(?:%b|$)' % (padding, _QUOTED, padding, delimiter, delimiter)
    )


@dataclass(frozen=True)
class Dialect:
    """How the lines of one file are laid out."""

    delimiter: bytes
    width: int  # the number of columns
    ids: tuple[int, ...]  # the columns that hold ids
    numbers: tuple[int, ...] = ()  # and those that hold numbers
    integral: bool = False  # whether the numbers are read as int64, not float64
    decimal: bytes = b"."
    header: bytes | None = None  # skipped where it recurs, as it does in concatenated files

    def holds_a_row(self, line: bytes) -> bool:
        return is_content(line) and line.removeprefix(BOM) != self.header

    def parse(self, line: bytes) -> tuple[list[bytes], list[float]]:
        fields = split(line, self.delimiter)
        if self.delimiter != BLANKS and self.delimiter in line:
            fields += [b""] * (self.width - len(fields))
        elif (
            self.delimiter == TAB
            and self.width > 1
            and is_number(line.rstrip().rpartition(BLANKS)[2])
        ):
            fields = split(line, BLANKS)  # a line added by hand; `New York` would not qualify
        if len(fields) != self.width:
            raise BadLine(
                f"{shown(line)} has {len(fields)} field{'s' * (len(fields) != 1)} where "
                f"{self.width} should be; correct it, or put a # before it"
            )
        ids = [_checked_id(fields[column]) for column in self.ids]
        return ids, [self._number(fields[column]) for column in self.numbers]

    def _number(self, field: bytes) -> float:
        if not is_number(field):
            cause = f"{shown(field)} is not a number" if field else "is empty"
            raise BadLine(
                f"the weight {cause}; write it like -1234.5, or leave its column out with `columns`"
            )
        if self.decimal not in field and _THOUSANDS.fullmatch(field):
            raise BadLine(
                f"the weight {shown(field)} is ambiguous, since this file's decimal mark is "
                f"{shown(self.decimal)}; use that mark, and no thousands separators"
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


def _checked_id(field: bytes) -> bytes:
    if not field:
        raise BadLine("an id is empty; fill it in, or pick other columns with `columns`")
    if len(field) > MAX_ID_BYTES:
        raise BadLine(f"an id has {len(field)} bytes, and the limit is {MAX_ID_BYTES}; shorten it")
    require_text(field)
    try:
        field.decode()
    except UnicodeDecodeError:
        raise BadLine(f"the id {shown(field)} is not UTF-8; save the file as UTF-8") from None
    return field
