"""What makes CSR arrays valid. Each function checks a piece, and returns its fault or None."""

from __future__ import annotations

import numpy as np

from tiga.dtypes import Array


def offsets_fault(offsets: Array, first_row: int, num_dst: int, num_edges: int) -> str | None:
    last_row = first_row + len(offsets) - 1
    if first_row == 0 and offsets[0] != 0:
        return f"row_ptr starts at {offsets[0]}, not at 0"
    if len(falling := np.flatnonzero(offsets[1:] < offsets[:-1])):
        return f"row_ptr decreases at row {first_row + falling[0]}"
    ends_early = last_row == num_dst and offsets[-1] < num_edges
    if offsets[0] < 0 or offsets[-1] > num_edges or ends_early:
        return (
            f"row_ptr runs from {offsets[0]} to {offsets[-1]} in rows {first_row} to "
            f"{last_row}, but col_idx has {num_edges} entries"
        )
    return None


def columns_fault(columns: Array, first_edge: int, num_src: int) -> str | None:
    if not len(columns):
        return None
    unsigned = columns.view(columns.dtype.str.replace("i", "u"))  # negative ones become huge
    limit = min(num_src, 1 << (8 * columns.itemsize - (columns.dtype.kind == "i")))
    if int(unsigned.max()) < limit:
        return None
    edge = int(np.argmax(unsigned >= limit))
    return f"col_idx has {columns[edge]} at edge {first_edge + edge}, outside the {num_src} sources"
