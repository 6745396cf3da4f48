"""Choosing the rows that a cache keeps, for reads that are known beforehand."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tiga.compiler.ops.indexing import check_bounds
from tiga.dtypes import Array
from tiga.kernels.toolchain import routine

_SOURCE = Path(__file__).with_suffix(".c")
_FEWEST_USES = 2  # keeping a row that is used once would save no read


def choose(indices: Iterable[Array], most: int, uses: Array, words: Array) -> int:
    """Mark in `words` up to `most` rows that the indices have most often. Returns their number.

    `uses` is scratch, with a byte for each row.
    """
    uses[...], histogram = 0, np.zeros(256, np.int64)
    for index in indices:
        check_bounds(index, len(uses), "gather")
        routine(_SOURCE, "count_uses")(np.ascontiguousarray(index, np.int64), len(index), uses)
    routine(_SOURCE, "count_rows")(uses, len(uses), histogram)
    with_more = len(uses) - histogram.cumsum()
    least = max(int((with_more <= most).argmax()), _FEWEST_USES)
    return routine(_SOURCE, "choose")(uses, len(uses), least, most - with_more[least], words)
