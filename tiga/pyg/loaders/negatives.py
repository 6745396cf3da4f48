"""Negative examples for link prediction: nodes drawn at random, as a `NegativeSampling` says."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.sampling.caches import Caches
from tiga.graphs.sampling.sampler import KEYS
from tiga.graphs.sampling.weights import WeightTree
from tiga.paging.topology.relations import INT64
from tiga.pyg.loaders.fields import source_of
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import span_buffer_bytes

_ATTEMPTS = 6  # at a node that is old enough, after which the oldest will do


class Negatives:
    """Draws from `count` nodes. If they have `times`, none is later than its example."""

    def __init__(self, count: int, weights: Any, name: str, times: RowSource | None) -> None:
        if weights is not None and tuple(weights.shape) != (count,):
            raise ValueError(
                f"{name} has shape {tuple(weights.shape)}, but there are {count} nodes"
            )
        self._count, self._weights, self._name, self._times = count, weights, name, times
        self._oldest = _earliest(times) if times and count else 0

    @cached_property
    def _tree(self) -> WeightTree | None:
        if self._weights is None:
            return None
        return WeightTree(source_of(self._weights, self._name), self._name)

    @property
    def arrays(self) -> list[RowSource]:
        return [each for each in (self._tree.branches if self._tree else None, self._times) if each]

    def draw(
        self, count: int, moments: Array | None, random: np.random.Generator, caches: Caches
    ) -> Array:
        if moments is None or self._times is None:
            return self._any(count, random, caches)
        nodes, wanted = np.empty(count, INT64), np.arange(count)
        for _ in range(_ATTEMPTS):
            nodes[wanted] = drawn = self._any(len(wanted), random, caches)
            wanted = wanted[caches[self._times].take(drawn, threads=1) > moments[wanted]]
        nodes[wanted] = self._oldest
        return nodes

    def _any(self, count: int, random: np.random.Generator, caches: Caches) -> Array:
        if self._tree is None or not count:
            return random.integers(self._count, size=count)
        nodes, key = np.empty(count, INT64), random.integers(KEYS, size=1)
        everything, offsets = np.array([[0, self._count]]), np.array([0, count])
        self._tree.draw(caches[self._tree.branches], everything, key, offsets, True, nodes)
        if nodes[0] < 0:
            raise ValueError(f"{self._name} is 0 for every node")
        return nodes


def _earliest(times: RowSource) -> int:
    pages = (
        (times.rows(*span), span[0]) for span in spans(times.size, span_buffer_bytes() // 8 + 1)
    )
    return int(min((page.min(), first + page.argmin()) for page, first in pages)[1])
