"""What a batch of cells holds: whole numbers, numbers, truth values, times, or else text."""

from __future__ import annotations

import re

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.text.cells import Cells

TIME = np.dtype("datetime64[us]")

_TRUE, _FALSE = (b"true", b"True", b"TRUE"), (b"false", b"False", b"FALSE")
_ISO_DATE = re.compile(rb"\d{4}[-/]\d\d[-/]\d\d")


def parsed(cells: Cells) -> Array | None:
    """The values of cells of which none is missing, or None if they are text."""
    if (whole := cells.whole_numbers(plain=True)) is not None:
        return whole if whole.dtype.kind == "i" else None
    if (real := cells.real_numbers()) is not None:
        return real
    if (found := cells.find(_TRUE + _FALSE)).all():
        return found <= len(_TRUE)
    return _times(cells) if _ISO_DATE.match(cells.item(0)) else None


def _times(cells: Cells) -> Array | None:
    """ISO 8601. One without a zone is taken as UTC."""
    import pyarrow as pa
    import pyarrow.compute as pc

    offsets = np.concatenate([[0], np.cumsum(cells.lengths, dtype=np.int64)])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(cells.joined())]
    texts = pa.Array.from_buffers(pa.large_string(), len(cells), buffers)
    try:
        return np.asarray(texts.cast(pa.timestamp("us")).to_numpy())
    except pa.ArrowInvalid:  # Arrow wants a zone on all or on none, and no nanoseconds
        pass
    for pattern, replacement in [
        (r"^(\d{4})/(\d\d)/", r"\1-\2-"),
        (r"^(.{10})$", r"\1T00:00"),
        (r"(\.\d{6})\d+", r"\1"),
        (" UTC$", ""),
        (r"^(.{10}[T ][\d:.]+)$", r"\1Z"),
    ]:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    try:
        return np.asarray(texts.cast(pa.timestamp("us", "UTC")).to_numpy())
    except pa.ArrowInvalid:
        return None
