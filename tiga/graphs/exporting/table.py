"""Tables of any length, which are read in batches of a bounded number of bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tiga.dtypes import Array
from tiga.paging.file_io import io_in_c
from tiga.storage.formats.gfg import Texts
from tiga.storage.formats.gfg.texts import runs
from tiga.storage.rows import RowSource, spans

_CELL_BYTES = 24  # what a text costs besides its bytes, in offsets and lengths


class TextRows(Protocol):
    """A text for each row. A `TextColumn` is one."""

    def lengths(self, begin: int, end: int) -> Array: ...
    def rows(self, begin: int, end: int) -> Texts: ...


class TextCells(NamedTuple):
    texts: Texts
    missing: Array | None = None


Cells = Array | TextCells


@dataclass(frozen=True)
class Column:
    name: str
    values: RowSource | TextRows
    codes: RowSource | None = None
    """Of texts that may be missing: negative where one is."""
    is_time: bool = False

    @property
    def fixed_bytes(self) -> int:
        """At least eight for a number, so that its digits take at most four times that."""
        if isinstance(self.values, RowSource):
            return (
                self.values.row_size * max(self.values.dtype.itemsize, 8) * (1 + 7 * self.is_time)
            )
        return _CELL_BYTES

    def cells(self, begin: int, end: int) -> Cells:
        if isinstance(self.values, RowSource):
            values = self.values.rows(begin, end)
            return values.view("datetime64[us]") if self.is_time else values
        missing = None if self.codes is None else self.codes.rows(begin, end) < 0
        return TextCells(self.values.rows(begin, end), missing)


@dataclass(frozen=True)
class Table:
    count: int
    columns: Sequence[Column]

    def __post_init__(self) -> None:
        require_distinct([each.name for each in self.columns])

    def cells(self, begin: int, end: int) -> list[Cells]:
        with io_in_c():
            return [each.cells(begin, end) for each in self.columns]

    def batches(self, nbytes: int) -> Iterator[tuple[int, int]]:
        """Spans of rows that have about `nbytes`, and at most one row more."""
        fixed = max(sum(each.fixed_bytes for each in self.columns), 1)
        texts = [each.values for each in self.columns if not isinstance(each.values, RowSource)]
        for begin, end in spans(self.count, max(nbytes // fixed, 1)):
            if not texts:
                yield begin, end
                continue
            sizes = np.cumsum(fixed + sum(each.lengths(begin, end) for each in texts))
            parts = -(-int(sizes[-1]) // nbytes)
            for low, high in runs((sizes - 1) // -(-int(sizes[-1]) // parts)):
                yield begin + low, begin + high


def require_distinct(names: Sequence[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(
                f"two columns would have the name {name!r}; rename the value or field, "
                "or leave it out with fields="
            )
        seen.add(name)
