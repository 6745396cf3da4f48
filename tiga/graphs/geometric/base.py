"""What radius and kNN graphs share: positions, and edges that are found again when those move."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from tiga.borrowed import uninterrupted
from tiga.dtypes import Array, NumpyDType
from tiga.graphs.arguments import common_device
from tiga.graphs.geometric.changes import Inputs
from tiga.graphs.graph import Graph, GraphSchema
from tiga.paging.execution.realize import readable
from tiga.paging.topology.relations import Relation, runs
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.tensors.creation import adopt
from tiga.tensors.functions import where
from tiga.tensors.operands import is_torch
from tiga.tensors.prepared import staleness_checks
from tiga.tensors.tensor import Tensor

Roles = Mapping[str, Mapping[str, Any]]


class GeometricGraph(Graph, ABC):
    """Its edges depend on `arrays`, beside the points, and on all that `others` can reach."""

    provided_edge_fields = ("displacement", "distance")

    def __init__(
        self, kind: str, sources: Any, destinations: Any, arrays: list[Any], others: list[Any]
    ) -> None:
        given = {id(x): x for x in (sources, destinations, *arrays)}
        followed = [adopt(x, "each of positions and fields") for x in given.values()]
        self._inputs = Inputs(followed, others)
        self._source_points = followed[0]
        self._destination_points = followed[sources is not destinations]
        ends = self._source_points, self._destination_points
        num_src, num_dst = map(_count_points, ends)
        schema = GraphSchema(num_src, num_dst, f"geometric_{kind}", "dynamic", f"procedural_{kind}")
        device = common_device(positions=destinations, candidates=sources)
        super().__init__(schema, runs(0, 0), device=device)
        self._sources, self._destinations = sources, destinations
        self._dtype = np.result_type(*(each.dtype.dtype for each in ends))
        self.from_torch = is_torch(destinations)

    @property
    @uninterrupted
    def relation(self) -> Relation:
        if self._inputs.have_changed() or self._inputs.are_opaque():
            self._search_now()
        return self._relation

    @property
    def num_edges(self) -> int | None:
        return None if self._inputs.have_changed() else self.relation.num_edges

    @property
    def geometry(self) -> Roles:
        return {"src": {"position": self._sources}, "dst": {"position": self._destinations}}

    def derived_edge_fields(self, values: Roles) -> dict[str, Any]:
        displacement = values["src"]["position"] - values["dst"]["position"]
        return {"displacement": displacement, "distance": lengths(displacement, self._dtype)}

    @abstractmethod
    def _search(self, work: Workspace) -> Relation: ...

    def _search_now(self) -> None:
        counts = map(_count_points, (self._source_points, self._destination_points))
        if tuple(counts) != (self.num_src, self.num_dst):
            raise ValueError("the number of positions has changed; make a new graph")
        with current_scope().memory.workspace("searching for neighbours") as work:
            found = self._search(work)
        if found is not self._relation:  # whoever holds the old edges keeps their inputs
            self._relation, self._inputs = found, copy.copy(self._inputs)
            staleness_checks.put(found, self._inputs.check)
        self._inputs.record()  # afterwards, since a rule may count its calls


def lengths(vectors: Any, dtype: NumpyDType) -> Any:
    """Of NumPy, Torch or traced vectors. Coinciding points get a gradient of zero, not NaN.

    A vector whose squares would overflow or underflow is measured in a unit near its own size.
    """
    is_numpy, limits = isinstance(vectors, np.ndarray), np.finfo(dtype)
    choose: Any = np.where if is_numpy else where
    tiny, size = float(limits.tiny), abs(vectors if is_numpy else vectors.detach()).sum(-1)
    fits = (size > (tiny / float(limits.eps)) ** 0.5) & (size < float(limits.max) ** 0.5 / 2)
    unit = choose(fits, 1.0, choose(size < tiny, tiny, choose(size > 1 / tiny, 1 / tiny, size)))
    scaled = vectors * (1 / unit)[:, None]
    squares = (scaled * scaled).sum(-1)
    return unit * choose(squares == 0, 0.0, choose(squares == 0, 1.0, squares) ** 0.5)


def finite(positions: Tensor, work: Workspace) -> Array:
    points = work.load(readable(positions.node))
    if points.size and not np.isfinite([points.min(), points.max()]).all():
        raise ValueError("positions must be finite, but some are NaN or infinite")
    return points


def _count_points(points: Tensor) -> int:
    if points.dtype.dtype.kind != "f":
        raise TypeError(f"positions must be floats, not {points.dtype.dtype}")
    if points.ndim != 2 or not points.shape[1]:
        raise ValueError(f"positions must have shape (points, dimensions), not {points.shape}")
    return points.shape[0]
