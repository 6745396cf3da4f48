"""The first rows of a table, and what they show about each column."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import pairwise

from tiga.graphs.importing.account import Line, listed
from tiga.graphs.importing.chunks import shown
from tiga.graphs.importing.sniffing import names
from tiga.graphs.importing.text.cells import Spelling
from tiga.graphs.importing.text.dialect import Dialect

FEWEST_TELLING_ROWS = 4  # in fewer, a pattern is likely to be chance
_MISSING = {"", *(each.decode() for each in Spelling().markers)}
_WHOLE = re.compile(r"-?\d{1,30}(?:\.0+)?|-?\d(?:\.\d+)?e\+\d\d")
# Also as people write them, so that a column of prices is refused as a weight, and not dropped.
_NUMBER = re.compile(
    r"[-+(−]?[$€£¥]? ?[-+]?(?:\d[\d.,'’ \u00a0\u202f]*|[.,]\d+)(?:[eEdD][-+]?\d+)?\s?[$€£%)-]?"  # noqa: RUF001
    r"|[-+]?(?i:inf|infinity)"
)
_TIME = re.compile(r"(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4})(?:[T ].*)?|\d\d?:\d\d.*")
_DAY = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])")
_EPOCH_SECONDS = (6e8, 2.3e9)  # from 1989 to 2042
_RECENT_SECONDS = (1.2e9, 2e9)  # from 2008 to 2033
_ROWS_SHOWN = 3


class Kind(Enum):
    EMPTY = "no values"
    WHOLE = "whole numbers"
    REAL = "numbers"
    TIME = "times"
    TEXT = "text"
    OTHER = "lists or records"


@dataclass(frozen=True)
class Column:
    name: str | None  # None where there is no header
    position: int
    rows: Sequence[str]  # its values in the first rows, as text
    declared: Kind | None = None  # by a format that has types
    is_index: bool = False  # of a data frame
    is_key: bool = False  # one level of an index that has several, which belongs in front

    def __str__(self) -> str:
        return shown(self.name) if self.name else f"column {self.position}"

    @property
    def title(self) -> str:
        """Its name, if that means something."""
        return "" if self.name is None or names.is_placeholder(self.name) else self.name

    @cached_property
    def values(self) -> list[str]:
        return [each for each in self.rows if each not in _MISSING]

    @cached_property
    def kind(self) -> Kind:
        """That of most values. Floats that are all whole are whole numbers."""
        if self.declared not in (None, Kind.REAL):
            return self.declared or Kind.EMPTY
        values = self.values
        if not values:
            return self.declared or Kind.EMPTY
        if all(map(_is_whole, values)):
            return Kind.WHOLE
        if 2 * sum(bool(_TIME.fullmatch(each)) for each in values) > len(values):
            return Kind.TIME
        numbers = [each for each in values if _NUMBER.fullmatch(each) and each.count(".") < 3]
        if 2 * len(numbers) < len(values):
            return Kind.TEXT
        return Kind.WHOLE if all(map(_is_whole, numbers)) else Kind.REAL

    @property
    def is_numeric(self) -> bool:
        return self.kind in (Kind.WHOLE, Kind.REAL)

    @cached_property
    def distinct(self) -> frozenset[str | int]:
        return frozenset(self.integers if self.kind is Kind.WHOLE else self.values)

    @cached_property
    def integers(self) -> list[int]:
        whole = (each for each in self.values if _is_whole(each))
        return [int(float(each)) if "e" in each else int(each.partition(".")[0]) for each in whole]

    @property
    def is_unique(self) -> bool:
        return len(self.distinct) == len(self.rows)

    @property
    def counts_up(self) -> bool:
        return (
            self.kind is Kind.WHOLE
            and len(self.integers) == len(self.rows) > 1
            and all(a < b for a, b in pairwise(self.integers))
        )

    @cached_property
    def looks_like_times(self) -> bool:
        """Whether it has dates, or counts seconds or a fraction of them from 1970."""
        if not self.is_numeric or not self.values:
            return self.kind is Kind.TIME
        if all(map(_DAY.fullmatch, self.values)):
            return True
        try:
            low, high = (f(map(float, self.values)) for f in (min, max))
        except ValueError:
            return False
        first, last = _EPOCH_SECONDS if len(self.rows) >= FEWEST_TELLING_ROWS else _RECENT_SECONDS
        return any(first * unit <= low <= high <= last * unit for unit in (1, 1e3, 1e6, 1e9))

    def overlap(self, other: Column) -> float:
        """The share of the two columns' distinct values that both have."""
        shared = len(self.distinct & other.distinct)
        return shared and shared / len(self.distinct | other.distinct)


def _is_whole(text: str) -> bool:
    return bool(_WHOLE.fullmatch(text)) and ("e" not in text or float(text).is_integer())


@dataclass(frozen=True)
class Sample:
    """All that is known of a table before it is read."""

    name: str
    columns: Sequence[Column]
    dialect: Dialect | None = None  # of a text file
    reasons: Sequence[Line] = ()  # for the format and the dialect
    undirected: str | None = None  # the source's own word that it is, quoted
    bipartite: str | None = None  # the same
    is_whole: bool = False  # whether these are all the rows
    header_in_doubt: bool = False  # the first row is an edge if one of its ids comes again

    @property
    def names(self) -> list[str]:
        return [column.name or "" for column in self.columns]

    @property
    def in_order(self) -> list[Column]:
        return sorted(self.columns, key=lambda column: not column.is_key)

    @property
    def has_header(self) -> bool:
        return any(column.name is not None for column in self.columns)

    @property
    def size(self) -> int:
        return max((len(column.rows) for column in self.columns), default=0)

    def described(self) -> str:
        if self.has_header:
            return f"its columns are {listed(map(shown, self.names))}"
        return f"its columns are numbered 0 to {len(self.columns) - 1}, with no header"

    def first_rows(self) -> str:
        columns = [column for column in self.columns if column.rows]
        rows = list(zip(*(column.rows[:_ROWS_SHOWN] for column in columns), strict=False))
        return "its first rows are " + "; ".join(f"({listed(map(shown, row))})" for row in rows)
