"""The order of a stripe's rows in its cached tiles: the busiest first, if some are much busier.

Most edges then meet in a few rows that lie together. Those rows' states stay in the CPU's cache,
and their entries differ so little that they pack into fewer bytes.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.runner import SHARES
from tiga.kernels.toolchain import routine
from tiga.storage.files.direct import ALIGNMENT

_SOURCE = Path(__file__).with_suffix(".c")
_CLASSES, _PARTS = 32, 4
_BUSY_ROWS = 1 / 8  # of all: sorting pays if so few have half of the edges

PLACE = np.dtype(np.int32)
ORDER_HEADER = _PARTS * _CLASSES * PLACE.itemsize


class SortedRows(NamedTuple):
    rows: Array  # in each place
    shares: Array  # places that cut the stripe into `SHARES` parts with about as many edges


def order_bytes(rows: int) -> int:
    """A header, and a byte for each row, in whole sectors."""
    return -(-(ORDER_HEADER + rows) // ALIGNMENT) * ALIGNMENT


def are_skewed(degrees: Array) -> bool:
    """Whether a stripe of rows like these would be sorted."""
    busiest = np.sort(degrees)[::-1][: int(_BUSY_ROWS * len(degrees))]
    return bool(2 * busiest.sum() >= degrees.sum() > 0)


def sort_rows(offsets: Array, order: Array, buffer: Array) -> SortedRows | None:
    """None if the degrees are too even. Otherwise `order` is filled, for the functions below."""
    count, totals = len(offsets) - 1, np.zeros((2, 1 + _CLASSES), np.int64)
    routine(_SOURCE, "classify")(offsets, count, order, *totals[:, 1:])
    rows, edges = totals.cumsum(1)
    # A class's rows have much the same degree.
    cuts = np.ceil(np.interp(np.linspace(0, edges[-1], SHARES + 1), edges, rows)).astype(np.int64)
    if not edges[-1] or cuts[SHARES // 2] > _BUSY_ROWS * count:
        return None
    cuts[0], cuts[-1] = 0, count
    routine(_SOURCE, "list_rows")(order, count, buffer)
    return SortedRows(buffer, cuts)


def to_places(order: Array, by_row: Array, by_place: Array) -> Array:
    routine(_SOURCE, "move_values")(order, len(by_row), by_row[:1].nbytes, True, by_row, by_place)
    return by_place[: len(by_row)]


def to_rows(order: Array, rows: int, by_place: Array, by_row: Array) -> None:
    routine(_SOURCE, "move_values")(order, rows, by_row[:1].nbytes, False, by_place, by_row)
