"""Louvain's local moving, on one level at a time. `moves.c` has the method."""

from __future__ import annotations

from pathlib import Path
from random import Random

import numpy as np

from tiga.algorithms.checks import Progress
from tiga.algorithms.communities.levels import Level
from tiga.algorithms.communities.progress import shown
from tiga.algorithms.communities.tally import tallies, tally_bytes
from tiga.dtypes import Array, int32
from tiga.graphs.sweeping import Page
from tiga.kernels.toolchain import routine
from tiga.storage.budgets import power_of_two
from tiga.storage.memory.pool import addresses_of
from tiga.tensors.creation import arange
from tiga.tensors.tensor import Tensor

_SOURCE = Path(__file__).with_suffix(".c")
_MOVE_WORDS = 5  # in a `move_t`
_BATCHES = 64  # at least, so that few of a row's neighbours are in its batch
_SHORTEST_BATCH, _LONGEST_BATCH = 16, 1 << 16  # rows
_FEWEST_SHARED = 1 << 14  # edges of a batch; waking threads costs more than fewer do
_MOST_SWEEPS = 32


def moving_bytes(nodes: int) -> int:
    """The memory that moving needs on a level of that many nodes, besides pages."""
    return 12 * nodes + tally_bytes(nodes, np.float64) + 8 * _MOVE_WORDS * _batch_rows(nodes)


class LocalMoving:
    """It leaves a level once a sweep adds at most `tolerance` times the gain of all so far.

    Its partitions are labelled by each community's first row.
    """

    def __init__(
        self, resolution: float, tolerance: float, random: Random, progress: Progress
    ) -> None:
        self._resolution, self._tolerance = resolution, tolerance
        self._random, self._progress = random, progress
        self._gain = np.zeros(1)

    def cluster(self, level: Level) -> tuple[Tensor, int]:
        """A partition, starting from single nodes, and its number of communities."""
        return self._improve(level, arange(level.nodes, dtype=int32), shuffles=True)

    def refine(self, level: Level, partition: Tensor) -> Tensor:
        return self._improve(level, partition, shuffles=False)[0]

    def _improve(self, level: Level, partition: Tensor, shuffles: bool) -> tuple[Tensor, int]:
        """Rows come in order. If it `shuffles`, a random half of them go first."""
        with level.job() as job:
            community, totals = level.load(job, partition), job.zeros(np.float64, level.nodes)
            moves = job.array(np.int64, (_batch_rows(level.nodes), _MOVE_WORDS))
            counts, sweep = tallies(job, level.nodes, np.float64), job.sweep(*level.sides)
            level.add_totals(sweep, community, totals)
            header, resolution = level.header, np.array([self._resolution], np.float64)
            arrays = addresses_of(
                [header, resolution, community, totals, counts, moves, self._gain]
            )
            for index in range(_MOST_SWEEPS):
                before, skips_half = self._gain[0], shuffles and not index
                seed = self._random.getrandbits(63)
                state = np.array([*arrays, level.nodes, len(moves), seed, skips_half], np.int64)
                for page in shown(sweep, level.nodes, "moving nodes"):
                    _move_rows(page, state, len(moves))
                if self._progress:
                    self._progress()
                if not skips_half and self._gain[0] - before <= self._tolerance * before:
                    break
            count = routine(_SOURCE, "label_by_first_rows")(community, level.nodes, totals)
            return job.tensor(community), count


def _batch_rows(nodes: int) -> int:
    """A power of two."""
    rows = min(nodes // _BATCHES, _LONGEST_BATCH)
    return power_of_two(rows) if rows >= _SHORTEST_BATCH else 1


def _move_rows(page: Page, state: Array, batch_rows: int) -> None:
    """A batch may begin in an earlier page, and end in a later one."""
    if batch_rows == 1 or page.num_edges * batch_rows < _FEWEST_SHARED * len(page.rows):
        routine(_SOURCE, "move_on_one_thread")(page.header, state)
        return
    begin, end = page.rows.start, page.rows.stop
    for first in range(begin - begin % batch_rows, end, batch_rows):
        rows = range(max(first, begin), min(first + batch_rows, end))
        page.run(routine(_SOURCE, "choose_moves"), state, rows=rows)
        routine(_SOURCE, "end_batch")(page.header, state, rows.stop)
