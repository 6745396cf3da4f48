"""The memory in which `tally.h` adds up a row's edges by label."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import Array
from tiga.graphs.sweeping import NodeJob
from tiga.storage import shares
from tiga.storage.budgets import power_of_two
from tiga.storage.memory.pool import addresses_of

_LISTED = 32  # once a row has one label in this many, visiting all of them is quick enough
_MOST_SLOTS = 1 << 20  # of a thread; few rows are longer


def tally_bytes(num_labels: int, dtype: DTypeLike) -> int:
    """The least that `tallies` needs."""
    return num_labels * np.dtype(dtype).itemsize + num_labels // _LISTED * 4


def tallies(job: NodeJob, num_labels: int, dtype: DTypeLike) -> Array:
    """A `tallies_t` whose amounts have that type. The threads' tables take what the job spares."""
    most_used = num_labels // _LISTED
    shared = job.zeros(dtype, num_labels), None, job.array(np.int32, most_used)
    fitting = shares.TALLY_TABLES(job.spare) // job.threads // (np.dtype(dtype).itemsize + 8)
    slots = power_of_two(min(fitting, 2 * num_labels, _MOST_SLOTS))
    size = job.threads * slots
    tables = job.zeros(dtype, size), job.array(np.int32, size), job.array(np.int32, size)
    return np.array(
        [
            num_labels,
            *(*addresses_of(tables), slots, slots, False, 0, 0),
            *(*addresses_of(shared), num_labels, most_used, True, 0, 0),
            False,
        ],
        np.int64,
    )
