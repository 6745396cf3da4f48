"""What `--top` prints. Each gives rows and their values, best first, ties to the lower row."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import tiga as tg
from tiga.cli.results import chunks
from tiga.dtypes import Array, category
from tiga.storage import shares
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import spans

Ranking = Callable[[tg.Tensor, int], tuple[Array, Array]]

_STEP = 1 << 16


def highest(values: tg.Tensor, count: int) -> tuple[Array, Array]:
    best, rows = values.topk(count)
    return rows.to_numpy(), best.to_numpy()


def nearest(distances: tg.Tensor, count: int) -> tuple[Array, Array]:
    """Without the nodes that cannot be reached."""
    best, rows = (each.to_numpy() for each in distances.topk(count, largest=False))
    reached = best != (np.inf if category(best.dtype) == "f" else np.iinfo(best.dtype).max)
    return rows[reached], best[reached]


def largest_groups(labels: tg.Tensor, count: int) -> tuple[Array, Array]:
    """Counts as many labels at once as the budget allows."""
    memory, num_rows = current_scope().memory, labels.shape[0]
    rows = sizes = np.empty(0, np.int64)
    for first, last in spans(num_rows, max(shares.NODE_TABLE(memory.available()) // 8, 1)):
        with memory.workspace("counting the labels") as work:
            tally = work.array(last - first, np.int64)
            tally[:] = 0
            for chunk in chunks(labels):
                np.add.at(tally, chunk[(chunk >= first) & (chunk < last)] - first, 1)
            for begin, end in spans(len(tally), max(_STEP, count)):
                found = begin + np.flatnonzero(tally[begin:end])
                rows, sizes = np.append(rows, first + found), np.append(sizes, tally[found])
                best = np.argsort(-sizes, kind="stable")[:count]
                rows, sizes = rows[best], sizes[best]
    return rows, sizes
