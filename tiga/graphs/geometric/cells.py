"""Periodic cells."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tiga.dtypes import Array

_MOST_WRAPS = 1 << 28  # so that the image between any two points fits in int32
_MOST_IMAGES = 1 << 24


class Cell:
    """A lattice with one vector in each row, or a box with those lengths.

    The images to try grow with the skew, so it works in a squarer `basis` of the same lattice,
    which is `multiples` of the given vectors. That is in a `unit` near the cell's size.
    """

    def __init__(self, given: Array, dims: int) -> None:
        if given.shape not in ((dims,), (dims, dims)):
            raise ValueError(
                f"periodic has shape {given.shape}, but needs ({dims},) or ({dims}, {dims})"
            )
        self.lattice = (np.diag(given) if given.ndim == 1 else given).astype(np.float64)
        self.unit = math.ldexp(0.5, math.frexp(abs(self.lattice).max())[1])
        scaled = self.lattice / self.unit
        is_flat = not np.isfinite(scaled).all() or np.linalg.matrix_rank(scaled) < dims
        if is_flat or (given.ndim == 1 and given.min() <= 0):
            raise ValueError("periodic needs positive box lengths, or independent lattice vectors")
        self.multiples = _reduction(scaled)
        self.basis = np.ascontiguousarray(self.multiples @ scaled)
        self.inverse = np.ascontiguousarray(np.linalg.inv(self.basis))

    def wrapped(self, points: Array) -> tuple[Array, Array]:
        """The images inside the cell, in its unit, and the given vectors taken from each point."""
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = points.astype(np.float64) / self.unit
            shifts = np.floor(scaled @ self.inverse)
            return scaled - shifts @ self.basis, self.image_of(shifts)

    def image_of(self, shifts: Array) -> Array:
        """Multiples of the basis as multiples of the given vectors."""
        image = shifts @ self.multiples
        if not (abs(image) < _MOST_WRAPS).all():
            raise ValueError(
                f"a point is over {_MOST_WRAPS} cells from the origin; wrap the positions into "
                "the periodic cell, and check that both have the same units"
            )
        return np.asarray(image, np.int32)

    def nearest_shifts(self, differences: Array) -> Array:
        """For each difference, the nearest corner of the cell of the basis that it lies in."""
        fractions = differences / self.unit @ self.inverse
        best, corner = np.round(fractions), np.floor(fractions)
        least = np.linalg.norm((fractions - best) @ self.basis, axis=1)
        for shift in itertools.product((0, 1), repeat=len(self.basis)):
            length = np.linalg.norm((fractions - corner - shift) @ self.basis, axis=1)
            best = np.where((length < least)[:, None], corner + shift, best)
            least = np.minimum(least, length)
        return np.asarray(best)

    def shifts_within(self, radius: float) -> tuple[Array, Array]:
        """How far a ball of `radius` units reaches along each vector, and the largest shifts."""
        margins = radius * np.linalg.norm(self.inverse, axis=0) + 1e-6  # for rounding in `wrapped`
        if not math.prod(2 * x + 1 for x in margins.tolist()) <= _MOST_IMAGES:
            raise ValueError(
                f"the cutoff spans {margins.max():.3g} periodic cells, and each image within it "
                "would be an edge; lower it, and check that it has the units of the cell"
            )
        limits = np.floor(1 + margins + 1e-6).astype(np.int64)
        self.image_of(np.diag(limits))
        return margins, limits


def _reduction(lattice: Array) -> Array:
    """Whole multiples of the vectors that give a basis in which no vector can shorten another."""
    multiples, is_reduced = np.eye(len(lattice), dtype=np.int64), False
    while not is_reduced:
        is_reduced = True
        for i, j in itertools.permutations(range(len(lattice)), 2):
            longer, other = multiples[i] @ lattice, multiples[j] @ lattice
            if abs(overlap := longer @ other / (other @ other)) > 0.51:
                multiples[i] -= round(overlap) * multiples[j]
                is_reduced = False
    return multiples
