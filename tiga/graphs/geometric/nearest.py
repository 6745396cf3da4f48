"""kNN graphs."""

from __future__ import annotations

from typing import Any

from tiga.graphs.geometric import kdtree
from tiga.graphs.geometric.base import GeometricGraph, finite
from tiga.paging.topology.relations import Relation, runs
from tiga.storage.memory.buffers import Workspace
from tiga.storage.settings import positive_integer


class NearestGraph(GeometricGraph):
    def __init__(self, positions: Any, k: int, candidates: Any, exclude_self: bool | None) -> None:
        super().__init__("knn", positions if candidates is None else candidates, positions, [], [])
        self._k = positive_integer(k, "k")
        self._exclude_self = candidates is None if exclude_self is None else bool(exclude_self)
        if self._sources.shape[1] != positions.shape[1]:
            raise ValueError(
                f"candidates of shape {tuple(self._sources.shape)} do not match "
                f"positions of shape {tuple(positions.shape)}"
            )
        if self._k > self.num_src - self._exclude_self and self.num_dst:
            raise ValueError(
                f"k is {k}, but a point has only {self.num_src - self._exclude_self} candidates"
            )

    def _search(self, work: Workspace) -> Relation:
        points = finite(self._destination_points, work)
        is_own = self._sources is self._destinations
        candidates = points if is_own else finite(self._source_points, work)
        columns = kdtree.nearest(points, candidates, self._k, self._exclude_self, work)
        return Relation(self.num_src, runs(self.num_dst, self._k).offsets, columns, trusted=True)
