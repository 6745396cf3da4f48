"""A radius graph's `metric` and `select`, which are asked about batches of real pairs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.geometric.base import Roles
from tiga.graphs.geometric.cells import Cell
from tiga.storage.memory.buffers import Workspace
from tiga.tensors.creation import adopt

Rule = Callable[[Any, Any, Any], Any]

_DEEPEST_SHELL, _MOST_IMAGES_OF_A_PAIR = 64, 1 << 14


@dataclass(frozen=True)
class Pairs:
    """Possible edges. In a periodic cell, each takes its `images` of the cell's vectors away."""

    sources: Array
    destinations: Array
    images: Array | None

    def __getitem__(self, key: Any) -> Pairs:
        images = None if self.images is None else self.images[key]
        return Pairs(self.sources[key], self.destinations[key], images)


def apply(rule: Rule, values: Roles, edge: object) -> Any:
    return rule(SimpleNamespace(**values["src"]), SimpleNamespace(**values["dst"]), edge)


class _WatchedEdge(SimpleNamespace):
    """Notes whether the displacement was looked at."""

    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("displacement", "__dict__"):
            self.was_read = True
        return super().__getattribute__(name)


class Judge:
    """Measures pairs, and asks the rules about them in the library that `lend` converts to."""

    def __init__(
        self, fields: Mapping[str, Array], cell: Cell | None, lend: Callable[[Array], Any]
    ) -> None:
        self._fields, self._cell, self._lend = fields, cell, lend
        self._reads_displacement = False
        self._farthest = 0.0  # of the images that the metric has accepted, in cells

    def displacements(self, pairs: Pairs) -> Array:
        """As `edge.displacement` computes them."""
        points = self._fields["position"]
        displacement: Array = points[pairs.sources] - points[pairs.destinations]
        if self._cell and pairs.images is not None:
            displacement -= (pairs.images @ self._cell.lattice).astype(points.dtype)
        return displacement

    def distances(self, metric: Rule, pairs: Pairs) -> Array:
        edge = _WatchedEdge(displacement=self._lend(self.displacements(pairs)))
        answer = self._ask(metric, "metric", "float", pairs, edge)
        self._reads_displacement = edge.was_read
        return answer

    def selected(self, select: Rule, pairs: Pairs, distances: Array) -> Array:
        edge = {"displacement": self.displacements(pairs), "distance": distances}
        lent = SimpleNamespace(**{name: self._lend(x) for name, x in edge.items()})
        return self._ask(select, "select", "bool", pairs, lent)

    def within(
        self, metric: Rule, cutoff: float, pairs: Pairs, work: Workspace
    ) -> tuple[Pairs, Array]:
        """Those of the pairs, or of their images, that `metric` accepts, and their distances.

        Images are tried in growing shells, until all that it accepted lie well inside them.
        """
        if (cell := self._cell) is None:
            distances = self.distances(metric, pairs)
            return pairs[distances <= cutoff], distances[distances <= cutoff]
        differences = self.displacements(pairs).astype(np.float64)
        fractions, nearest = (
            differences / cell.unit @ cell.inverse,
            cell.nearest_shifts(differences),
        )
        found: list[tuple[Array, Array, Array]] = []

        def accept(which: Array, shifts: Array) -> None:
            images = cell.image_of(shifts)
            distances = self.distances(metric, replace(pairs[which], images=images))
            kept = np.flatnonzero(distances <= cutoff)
            work.reserve(len(kept) * (64 + 24 * images.shape[1]))
            found.append((which[kept], images[kept], distances[kept]))
            self._farthest = abs(fractions[which] - shifts)[kept].max(initial=self._farthest)

        accept(np.arange(len(nearest)), nearest)
        if self._reads_displacement:  # else the metric cannot tell one image from another
            for depth, shell in enumerate(_shells(differences.shape[1])):
                for shifts in (np.floor(fractions) + shift for shift in shell):
                    if len(new := np.flatnonzero((shifts != nearest).any(1))):
                        accept(new, shifts[new])
                if self._farthest < 0.75 * depth + 0.5:
                    break
        which, images, distances = (np.concatenate(part) for part in zip(*found, strict=True))
        order = np.argsort(which, kind="stable")
        return replace(pairs[which[order]], images=images[order]), distances[order]

    def _ask(self, rule: Rule, name: str, wanted: str, pairs: Pairs, edge: object) -> Array:
        values = {
            role: {field: self._lend(array[rows]) for field, array in self._fields.items()}
            for role, rows in (("src", pairs.sources), ("dst", pairs.destinations))
        }
        array = adopt(apply(rule, values, edge), f"the result of {name}").to_numpy()
        if array.dtype.kind != wanted[0]:
            raise TypeError(f"{name} must return {wanted} values, not {array.dtype}")
        if array.shape != pairs.sources.shape:
            raise ValueError(
                f"{name} must return one value a pair, {pairs.sources.shape}, not {array.shape}"
            )
        return array


def _shells(dims: int) -> Iterator[Iterator[tuple[int, ...]]]:
    """The corners of the unit cube, then the points around those, and so on."""
    for depth in itertools.count():
        if depth > _DEEPEST_SHELL or (depth > 2 and (2 * depth) ** dims > _MOST_IMAGES_OF_A_PAIR):
            raise ValueError(
                f"the metric accepts images that are about {depth} cells away, and each would "
                "be an edge; it must grow with the displacement along every vector of the cell"
            )
        cube = itertools.product(range(-depth, depth + 2), repeat=dims)
        yield (shift for shift in cube if min(shift) == -depth or max(shift) == depth + 1)
