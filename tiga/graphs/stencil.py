"""Neighbourhoods on a regular grid."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Literal

from tiga.storage.settings import positive_integer


@dataclass(frozen=True)
class Neighborhood:
    """The offsets within `radius` of a point, in any number of dimensions."""

    kind: Literal["von_neumann", "moore"]
    radius: int = 1
    include_center: bool = True

    def __post_init__(self) -> None:
        if self.kind not in ("von_neumann", "moore"):
            raise ValueError(f"a neighbourhood is 'von_neumann' or 'moore', not {self.kind!r}")
        positive_integer(self.radius, "radius")
        if not isinstance(self.include_center, bool):
            raise TypeError(f"include_center is True or False, not {self.include_center!r}")

    def offsets(self, ndim: int) -> tuple[tuple[int, ...], ...]:
        """In lexicographic order."""
        steps = range(-self.radius, self.radius + 1)
        found: list[tuple[int, ...]] = [()]
        for _ in range(positive_integer(ndim, "ndim")):
            longer = ((*start, step) for start, step in itertools.product(found, steps))
            found = [x for x in longer if self.kind == "moore" or sum(map(abs, x)) <= self.radius]
        return tuple(offset for offset in found if self.include_center or any(offset))


def von_neumann(radius: int = 1, *, include_center: bool = True) -> Neighborhood:
    """The offsets whose absolute components add up to at most `radius`."""
    return Neighborhood("von_neumann", radius, include_center)


def moore(radius: int = 1, *, include_center: bool = True) -> Neighborhood:
    """The offsets with no component larger than `radius`."""
    return Neighborhood("moore", radius, include_center)
