"""One hop: from rows to their ranges of edges, to positions drawn there, to their sources."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.sampling import timelines
from tiga.graphs.sampling.caches import Caches
from tiga.graphs.sampling.timelines import Timeline
from tiga.graphs.sampling.weights import WeightTree, compact
from tiga.kernels.toolchain import routine
from tiga.paging.topology.relations import INT64, Relation
from tiga.storage.rows import RowSource

_SOURCE = Path(__file__).with_name("uniform.c")

ALL = -1
"""The fanout that takes every edge once."""

KEYS = 1 << 62
"""A random key is below this, so that a row's number can be added to it."""


def checked_fanout(fanout: object, name: str) -> int:
    if isinstance(fanout, bool) or not isinstance(fanout, Integral):
        raise TypeError(f"{name} must be an integer, not {fanout!r}")
    if int(fanout) < ALL:
        raise ValueError(f"{name} must be at least 0, or -1 for all neighbours, not {fanout}")
    return min(int(fanout), KEYS)


def shuffled(values: Array, bound: int, key: int) -> Array:
    """Where these numbers go in the shuffle of `range(bound)` that `key` stands for."""
    places = values.astype(INT64)
    routine(_SOURCE, "shuffle")(key, bound, places, len(places))
    return places


@dataclass(frozen=True)
class Sampler:
    """How edges of a relation are drawn. Its methods read through the caches of its `arrays`."""

    relation: Relation
    replace: bool = False
    weights: WeightTree | None = None
    timeline: Timeline | None = None
    latest: bool = False  # with a timeline: the last edges, not any that are early enough

    @property
    def arrays(self) -> list[RowSource]:
        weights = [self.weights.branches] if self.weights else []
        timeline = [self.timeline.times, self.timeline.order] if self.timeline else []
        return [self.relation.offsets, self.relation.columns, *weights, *timeline]

    def ranges(
        self, caches: Caches, rows: Array, fanout: int, moments: Array | None = None
    ) -> Array:
        """The first edge that each row draws from, and the one after its last."""
        relation, bounds = self.relation, np.empty((len(rows), 2), INT64)
        bounds[:, 0], bounds[:, 1] = rows, rows + 1
        found = caches[relation.offsets].take(bounds.reshape(-1), threads=1)
        ranges = found.astype(INT64, copy=False).reshape(-1, 2)
        begins, ends = ranges.T
        if not relation.trusted:
            wrong = np.flatnonzero((begins < 0) | (begins > ends) | (ends > relation.num_edges))
            if len(wrong):
                relation.check_offsets(ranges[wrong[0]], int(rows[wrong[0]]))
        if self.timeline and moments is not None:
            timelines.end_at(ranges, moments, caches[self.timeline.times])
            if self.latest and fanout != ALL:
                np.maximum(begins, ends - fanout, out=begins)
        return ranges

    def counts(self, ranges: Array, fanout: int) -> Array:
        """How many draws each row makes."""
        degrees: Array = ranges[:, 1] - ranges[:, 0]
        if fanout == ALL:
            return degrees
        return np.asarray((degrees > 0) * fanout if self.replace else np.minimum(degrees, fanout))

    def draw(
        self, caches: Caches, ranges: Array, keys: Array, fanout: int, offsets: Array, out: Array
    ) -> None:
        """Fill `out` from `offsets[i]` to `offsets[i + 1]` with the draws of row `i`."""
        if offsets[0] == offsets[-1]:
            return
        replace = self.replace and fanout != ALL
        if self.weights and fanout != ALL:
            self.weights.draw(caches[self.weights.branches], ranges, keys, offsets, replace, out)
            return
        longest = int((ranges[:, 1] - ranges[:, 0]).max())
        seen = np.empty(8 * fanout if 0 < fanout < longest and not replace else 0, INT64)
        routine(_SOURCE, "draw")(ranges, keys, offsets, len(keys), replace, seen, out)

    def positions(self, caches: Caches, offsets: Array, draws: Array) -> Array:
        """The edges that all the rows' draws stand for. The offsets may change to match."""
        if self.weights:
            return compact(offsets, draws)
        return caches[self.timeline.order].take(draws) if self.timeline else draws

    def sources(self, caches: Caches, positions: Array) -> Array:
        """The source of each of these edges, checked."""
        relation = self.relation
        sources = caches[relation.columns].take(positions)
        if not relation.trusted and len(sources):
            for at in (sources.argmin(), sources.argmax()):
                relation.check_columns(sources[at : at + 1], int(positions[at]))
        return sources
