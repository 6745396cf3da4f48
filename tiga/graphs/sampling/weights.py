"""The tree of sums that weighted draws descend. `weighted.c` gives the method."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from tiga.dtypes import Array, category
from tiga.kernels.toolchain import routine
from tiga.paging.caching.row_cache import RowCache
from tiga.storage import shares
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import page_bytes

_SOURCE = Path(__file__).with_name("weighted.c")
_WIDTH = 16
_BRANCH_WORDS = 2 * _WIDTH
_FLOAT64 = np.dtype(np.float64)
_LARGEST = 1e280  # so that no sum overflows


def check_weights(weights: RowSource, name: str) -> None:
    """All that can be checked without reading them."""
    if len(weights.shape) != 1:
        raise ValueError(f"{name} must have one axis, but has shape {weights.shape}")
    if category(weights.dtype) == "c":
        raise TypeError(f"{name} must be real numbers, not {weights.dtype}")


class WeightTree:
    """`branches` has 16 weights or sums in each row, level after level."""

    def __init__(self, weights: RowSource, name: str) -> None:
        check_weights(weights, name)
        self._name, scope = name, current_scope()
        sizes = [max(-(-weights.size // _WIDTH), 1)]
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _WIDTH))
        self._levels = np.array([0, *accumulate(sizes[:-1])])
        with Job(scope, weights.nbytes, "summing weights"), scope.memory.workspace(name) as work:
            room = shares.LAYOUT(scope.memory.available())
            self.branches = Block.create(scope.memory, (sum(sizes), _WIDTH), _FLOAT64, room=room)
            self._fill(weights, sizes, work)

    def _fill(self, weights: RowSource, sizes: list[int], work: Workspace) -> None:
        step = max(min(page_bytes(work.manager) // (8 * _WIDTH), sizes[0] * _WIDTH), 1)
        work.reserve(weights.read_scratch + 3 * 8 * step)
        given, below = work.array(step, weights.dtype), work.array((step, _WIDTH), _FLOAT64)

        def leaves(begin: int, end: int) -> Array:
            return self._checked(weights.rows(begin, end, given).astype(_FLOAT64))

        def write(level: int, count: int, values: Callable[[int, int], Array]) -> None:
            start = int(self._levels[level]) * _WIDTH
            for begin, end in spans(count, step):
                self.branches.write(start + begin, values(begin, end))
            self.branches.write(start + count, np.zeros(sizes[level] * _WIDTH - count))

        def sums(first: int, begin: int, end: int) -> Array:
            return np.asarray(self.branches.rows(first + begin, first + end, below).sum(1))

        write(0, weights.size, leaves)
        for level in range(1, len(sizes)):
            write(level, sizes[level - 1], partial(sums, int(self._levels[level - 1])))

    def _checked(self, weights: Array) -> Array:
        wrong = weights[~((weights >= 0) & (weights <= _LARGEST))]
        if wrong.size:
            raise ValueError(
                f"{self._name} has the value {wrong[0]}; weights go from 0 to {_LARGEST}"
            )
        return weights

    def draw(
        self,
        cache: RowCache,
        ranges: Array,
        keys: Array,
        offsets: Array,
        replace: bool,
        positions: Array,
    ) -> None:
        """Fill each row's part of `positions`, with -1 once its range has no weight left."""
        depth, longest = len(self._levels), int((ranges[:, 1] - ranges[:, 0]).max())
        visited = min(int(np.diff(offsets).max()) * depth, longest // (_WIDTH - 1)) + 2 * depth
        copies = np.empty((visited, _BRANCH_WORDS), np.int64)
        with cache.cursors(1) as cursors:  # it raises what made a read fail
            routine(_SOURCE, "draw")(
                ranges,
                keys,
                offsets,
                len(keys),
                replace,
                cursors[0],
                self._levels,
                copies,
                positions,
            )


def compact(offsets: Array, positions: Array) -> Array:
    """`positions` without the draws that found no weight. The offsets change to match."""
    return positions[: routine(_SOURCE, "compact")(offsets, len(offsets) - 1, positions)]
