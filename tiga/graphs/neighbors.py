"""Searching for neighbours, a bounded batch of pairs at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.storage.memory.buffers import Workspace
from tiga.storage.rows import spans

_SLACK = 1 + 1e-3  # the tree only proposes pairs; the points' own precision decides on them


def lengths(vectors: Array) -> Array:
    """As `edge.distance` computes them."""
    squares: Array = (vectors * vectors).sum(-1)
    return np.sqrt(squares)


class Cell:
    """A periodic lattice, with one vector in each row."""

    def __init__(self, lattice: Array) -> None:
        self.lattice = lattice.astype(np.float64)
        # The images to try grow with the skew, so work in a squarer basis of the same lattice.
        self._multiples = _reduction(self.lattice)
        self._basis = self._multiples @ self.lattice
        self._inverse = np.linalg.inv(self._basis)
        self._heights = 1 / lengths(self._inverse.T)
        self._is_box = not np.count_nonzero(np.triu(self._basis @ self._basis.T, 1))
        self.farthest = lengths(self._basis).sum() / 2  # no nearest image is farther away

    def wrapped(self, points: Array) -> Array:
        inside: Array = points - np.floor(points @ self._inverse) @ self._basis
        return inside

    def images_near(self, points: Array, radius: float) -> Iterator[tuple[Array, Array]]:
        """Each translate of the wrapped points that is within `radius` of the cell, by index."""
        fractions, margin = points @ self._inverse, radius / self._heights + 1e-9
        for shift in _shifts(np.ceil(margin)):
            moved = fractions + shift
            if len(near := np.flatnonzero(((moved > -margin) & (moved < 1 + margin)).all(1))):
                yield near, points[near] + shift @ self._basis

    def nearest_image(self, differences: Array, radius: float) -> Array:
        """The lattice multiples that shorten each difference most, if to `radius` or less."""
        rounded = best = np.round(differences @ self._inverse)
        shortest = lengths(differences - best @ self._basis)
        reach = np.floor(min(radius, shortest.max(initial=0)) / self._heights + 0.5)
        for shift in _shifts(reach) if reach.any() and not self._is_box else ():
            length = lengths(differences - (rounded + shift) @ self._basis)
            best = np.where((length < shortest)[:, None], rounded + shift, best)
            shortest = np.minimum(shortest, length)
        return np.asarray(best @ self._multiples, np.int32)


def _reduction(lattice: Array) -> Array:
    """Whole multiples of the vectors that give a basis in which no vector can shorten another."""
    multiples, is_reduced = np.eye(len(lattice)), False
    while not is_reduced:
        is_reduced = True
        for i, j in itertools.permutations(range(len(lattice)), 2):
            longer, other = multiples[i] @ lattice, multiples[j] @ lattice
            if abs(overlap := longer @ other / (other @ other)) > 0.51:
                multiples[i] -= np.round(overlap) * multiples[j]
                is_reduced = False
    return multiples


def _shifts(reach: Array) -> Iterator[Array]:
    return map(np.array, itertools.product(*(range(-int(n), int(n) + 1) for n in reach)))


@dataclass(frozen=True)
class Pairs:
    """Candidate edges, sorted by destination and then by source."""

    sources: Array
    destinations: Array


def _tree(points: Array, work: Workspace) -> Any:
    from scipy.spatial import cKDTree

    work.reserve(len(points) * (8 * points.shape[1] + 40))
    return cKDTree(points)


def all_pairs(count: int, batch: int) -> Iterator[Pairs]:
    for span in spans(count * count, batch):
        destinations, sources = np.divmod(np.arange(*span), count)
        yield Pairs(sources, destinations)


def close_pairs(
    points: Array, cutoff: float, cell: Cell | None, batch: int, work: Workspace
) -> Iterator[Pairs]:
    """All pairs within `cutoff`, and a few more, in batches that end with a whole row."""
    from scipy.spatial import cKDTree

    rounding = 4 * float(np.finfo(points.dtype).eps) * float(np.abs(points).max(initial=0))
    radius = min(cutoff, cell.farthest if cell else np.inf) * _SLACK + rounding * points.shape[1]
    tree = _tree(cell.wrapped(points) if cell else points, work)

    def queries(rows: range) -> Iterator[tuple[Array, Array]]:
        chosen = tree.data[rows.start : rows.stop]
        return cell.images_near(chosen, radius) if cell else iter([(np.arange(len(rows)), chosen)])

    for begin, end in spans(len(points), batch):
        counts = np.ones(end - begin, np.int64)
        for near, images in queries(range(begin, end)):
            counts[near] += tree.query_ball_point(images, radius, return_length=True)
        cuts = np.flatnonzero(np.diff((np.cumsum(counts) - counts) // (batch // 2 + 1))) + 1
        for first, last in itertools.pairwise([0, *cuts.tolist(), end - begin]):
            excess = max(int(counts[first:last].sum()) - batch, 0)
            with work.manager.reserve(64 * excess, "the neighbours of one point"):
                keys = []
                for near, images in queries(range(begin + first, begin + last)):
                    found = cKDTree(images).sparse_distance_matrix(
                        tree, radius, output_type="ndarray"
                    )
                    keys.append((near[found["i"]] + begin + first) * len(points) + found["j"])
                ordered = np.sort(np.concatenate(keys))
                ordered = ordered[np.diff(ordered, prepend=-1) != 0]  # one pair for all images
                for span in spans(len(ordered), batch):
                    destinations, sources = np.divmod(ordered[slice(*span)], len(points))
                    yield Pairs(sources, destinations)


def nearest(
    points: Array, candidates: Array, k: int, exclude_self: bool, batch: int, work: Workspace
) -> Iterator[Array]:
    """The `k` nearest candidates of each point, nearest first, with ties to the lower index."""
    tree = _tree(candidates, work)

    def search(rows: Array, fetched: int) -> Array:
        fetched = min(fetched, len(candidates))
        if len(rows) > 1 and len(rows) * fetched > batch:
            return np.concatenate([search(half, fetched) for half in np.array_split(rows, 2)])
        queries = points[rows].astype(np.float64)
        found = tree.query(queries, fetched)[1].reshape(len(rows), fetched)
        squares = ((tree.data[found] - queries[:, None]) ** 2).sum(-1)
        farthest = squares.max(1)
        if exclude_self:
            squares[found == rows[:, None]] = np.inf
        best = np.lexsort((found, squares))[:, :k]
        chosen: Array = np.take_along_axis(found, best, 1)
        # If the last one chosen is as far as any that was fetched, a tie may lie beyond.
        unsure = squares[np.arange(len(rows)), best[:, -1]] * (1 + 1e-12) >= farthest
        if fetched < len(candidates) and unsure.any():
            chosen[unsure] = search(rows[unsure], 2 * fetched)
        return chosen

    for span in spans(len(points), max(1, batch // (k + 2))):
        yield search(np.arange(*span), k + 1 + exclude_self)
