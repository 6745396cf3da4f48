"""Radius and kNN graphs: edges that follow from positions, and are found again when those move."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.graphs import neighbors
from tiga.graphs.arguments import common_device
from tiga.graphs.graph import Graph, GraphSchema
from tiga.graphs.neighbors import Cell, Pairs
from tiga.paging.executor import readable
from tiga.paging.topology.degrees import DegreeCounter
from tiga.paging.topology.relations import INT32, INT64, Relation, runs
from tiga.storage.memory.blocks import Spool
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope, positive_integer
from tiga.storage.rows import spans
from tiga.storage.strided import borrowed, page_bytes
from tiga.tensors.creation import adopt
from tiga.tensors.functions import where
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor

Rule = Callable[[Any, Any, Any], Any]
Roles = Mapping[str, Mapping[str, Any]]

_HASHED_ROWS = 4096


class _GeometricGraph(Graph, ABC):
    provided_edge_fields = ("displacement", "distance")

    def __init__(self, kind: str, sources: Any, destinations: Any, others: list[Any]) -> None:
        num_src, num_dst = (_check_points(each)[0] for each in (sources, destinations))
        schema = GraphSchema(num_src, num_dst, f"geometric_{kind}", "dynamic", f"procedural_{kind}")
        device = common_device(positions=destinations, candidates=sources)
        super().__init__(schema, runs(0, 0), device=device)
        self._sources, self._destinations = sources, destinations
        self._watched = list({id(x): x for x in (sources, destinations, *others)}.values())
        self._searched: list[int | None] | None = None
        self.from_torch = is_torch(destinations)

    @property
    def _snapshot(self) -> list[int | None]:
        return [_fingerprint(each) for each in self._watched]

    @property
    def relation(self) -> Relation:
        if (snapshot := self._snapshot) != self._searched:
            with current_scope().memory.workspace("searching for neighbours") as work:
                self._relation = self._search(work)
            self._searched = snapshot
        return self._relation

    @property
    def num_edges(self) -> int | None:
        return self._relation.num_edges if self._snapshot == self._searched else None

    @property
    def geometry(self) -> Roles:
        return {"src": {"position": self._sources}, "dst": {"position": self._destinations}}

    def derived_edge_fields(self, values: Roles) -> dict[str, Any]:
        displacement = values["src"]["position"] - values["dst"]["position"]
        return {"displacement": displacement, "distance": _length(displacement)}

    @abstractmethod
    def _search(self, work: Workspace) -> Relation: ...


class NearestGraph(_GeometricGraph):
    def __init__(self, positions: Any, k: int, candidates: Any, exclude_self: bool | None) -> None:
        super().__init__("knn", positions if candidates is None else candidates, positions, [])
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
        points = _finite(self._destinations, work)
        candidates = points if self._sources is self._destinations else _finite(self._sources, work)
        columns, batch = Spool(work.manager, INT64), _batch(points, work)
        for chosen in neighbors.nearest(
            points, candidates, self._k, self._exclude_self, batch, work
        ):
            columns.append(chosen.reshape(-1))
        return Relation(
            self.num_src, runs(self.num_dst, self._k).offsets, columns.finish(), trusted=True
        )


class RadiusGraph(_GeometricGraph):
    _cutoff: float
    _exclude_self: bool
    _fields: dict[str, Any]
    _metric: Rule | None
    _select: Rule | None
    _periodic: Any

    def __init__(
        self,
        positions: Any,
        cutoff: float,
        exclude_self: bool,
        fields: Mapping[str, Any],
        metric: Rule | None,
        select: Rule | None,
        periodic: Any,
    ) -> None:
        super().__init__("radius", positions, positions, [*fields.values(), periodic])
        if isinstance(cutoff, bool) or not isinstance(cutoff, Real) or not float(cutoff) > 0:
            raise ValueError(f"cutoff must be a positive number, not {cutoff!r}")
        for name, rule in {"metric": metric, "select": select}.items():
            if rule is not None and not callable(rule):
                raise TypeError(f"{name} is a function of (src, dst, edge) or None, not {rule!r}")
        for name, field in fields.items():
            if name == "position" or adopt(field, f"the field {name!r}").shape[:1] != (
                self.num_dst,
            ):
                raise ValueError(
                    f"the field {name!r} needs one row for each of the {self.num_dst} points, "
                    "and a name other than 'position'"
                )
        self._cutoff, self._exclude_self = float(cutoff), exclude_self
        self._fields, self._metric, self._select = {"position": positions, **fields}, metric, select
        if periodic is not None and not isinstance(periodic, Tensor) and not is_torch(periodic):
            periodic = self._like_positions(
                np.array(periodic, adopt(positions, "positions").node.dtype)
            )
        self._periodic = periodic
        self._cell()

    def _like_positions(self, array: Array) -> Any:
        return self._handed_out(self._tensor(borrowed(array)))

    def _cell(self) -> Cell | None:
        if self._periodic is None:
            return None
        given, size = adopt(self._periodic, "periodic").to_numpy(), self._sources.shape[1]
        if given.shape not in ((size,), (size, size)):
            raise ValueError(
                f"periodic has shape {given.shape}, but needs ({size},) or ({size}, {size})"
            )
        lattice = (np.diag(given) if given.ndim == 1 else given).astype(np.float64)
        is_flat = not np.isfinite(lattice).all() or np.linalg.matrix_rank(lattice) < size
        if is_flat or (given.ndim == 1 and given.min() <= 0):
            raise ValueError("periodic needs positive box lengths, or independent lattice vectors")
        return Cell(lattice)

    @property
    def geometry(self) -> Roles:
        self.relation  # noqa: B018  # the images belong to the current edges
        nodes = self._fields if self._metric else {"position": self._sources}
        images = {} if self._periodic is None else {"image": self._tensor(self._images)}
        return {"src": nodes, "dst": nodes, "edge": images}

    def derived_edge_fields(self, values: Roles) -> dict[str, Any]:
        displacement = values["src"]["position"] - values["dst"]["position"]
        if self._periodic is not None:
            image, cell = values["edge"]["image"], self._periodic
            if is_torch(image) and isinstance(cell, Tensor):  # as in `reference`
                cell = cell.to_torch(copy=True)
            displacement = displacement - (
                image * cell if cell.ndim == 1 else (image[:, :, None] * cell).sum(1)
            )
        if self._metric is None:
            return {"displacement": displacement, "distance": _length(displacement)}
        return {
            "displacement": displacement,
            "distance": _apply(self._metric, values, displacement=displacement),
        }

    def _search(self, work: Workspace) -> Relation:
        memory, cell, points = work.manager, self._cell(), _finite(self._sources, work)
        batch = _batch(points, work)
        offsets, columns = Spool(memory, INT64), Spool(memory, INT64)
        images, total = Spool(memory, INT32, points.shape[1:]), np.zeros(1, np.int64)
        offsets.append(total)

        def add_degrees(degrees: Array) -> None:
            offsets.append(ends := total + degrees.cumsum())
            total[:] = ends[-1]

        degrees = DegreeCounter(self.num_dst, add_degrees)
        if self._metric:
            candidates = neighbors.all_pairs(len(points), batch)
        else:
            candidates = neighbors.close_pairs(points, self._cutoff, cell, batch, work)
        for pairs, image in self._accepted(candidates, points, cell, work):
            degrees.add(pairs.destinations)
            columns.append(pairs.sources)
            if image is not None:
                images.append(image)
        degrees.finish()
        self._images = images.finish()
        return Relation(self.num_src, offsets.finish(), columns.finish(), trusted=True)

    def _accepted(
        self, candidates: Iterator[Pairs], points: Array, cell: Cell | None, work: Workspace
    ) -> Iterator[tuple[Pairs, Array | None]]:
        fields = {"position": points}
        if self._metric or self._select:
            fields = {
                name: work.load(readable(adopt(x, name).node)) for name, x in self._fields.items()
            }
        for pairs in candidates:
            displacement, image = points[pairs.sources] - points[pairs.destinations], None
            if cell:
                image = cell.nearest_image(displacement, math.inf if self._metric else self._cutoff)
                displacement -= (image @ cell.lattice).astype(points.dtype)
            if self._metric:
                distance = self._ask(self._metric, "f", pairs, fields, displacement=displacement)
            else:
                distance = neighbors.lengths(displacement)
            keep = distance <= self._cutoff
            if self._exclude_self:
                keep &= pairs.sources != pairs.destinations
            if self._select and keep.any():
                near = Pairs(pairs.sources[keep], pairs.destinations[keep])
                edge = {"displacement": displacement[keep], "distance": distance[keep]}
                keep[keep.copy()] = self._ask(self._select, "b", near, fields, **edge)
            yield (
                Pairs(pairs.sources[keep], pairs.destinations[keep]),
                image if image is None else image[keep],
            )

    def _ask(
        self, rule: Rule, kind: str, pairs: Pairs, fields: Mapping[str, Array], **edge: Array
    ) -> Array:
        """Run `metric` or `select` on real pairs, in the library that the positions came from."""
        values = {
            role: {name: self._like_positions(array[rows]) for name, array in fields.items()}
            for role, rows in (("src", pairs.sources), ("dst", pairs.destinations))
        }
        answer = _apply(rule, values, **{name: self._like_positions(x) for name, x in edge.items()})
        name, wanted = ("metric", "float") if kind == "f" else ("select", "bool")
        array = adopt(answer, f"the result of {name}").to_numpy()
        if array.dtype.kind != kind:
            raise TypeError(f"{name} must return {wanted} values, not {array.dtype}")
        if array.shape != pairs.sources.shape:
            raise ValueError(
                f"{name} must return one value a pair, {pairs.sources.shape}, not {array.shape}"
            )
        return array


def _fingerprint(value: Any) -> int | None:
    """A hash of an array that its owner may change. It costs far less than a search.

    Torch's version counter would not do: it misses changes through `.data` and through NumPy.
    """
    import xxhash

    array = value
    if is_torch(value):
        array = value.numpy(force=True) if value.is_cpu else adopt(value, "a field").to_numpy()
    if not isinstance(array, np.ndarray):
        return None
    digest = xxhash.xxh3_64()
    for span in spans(len(array), _HASHED_ROWS):
        digest.update(array[slice(*span)].tobytes())
    return digest.intdigest()


def _apply(rule: Rule, values: Roles, **edge: Any) -> Any:
    return rule(
        SimpleNamespace(**values["src"]), SimpleNamespace(**values["dst"]), SimpleNamespace(**edge)
    )


def _length(vectors: Any) -> Any:
    """Coinciding points get a gradient of zero, not NaN."""
    squares = (vectors * vectors).sum(-1)
    return where(squares == 0, 0.0, where(squares == 0, 1.0, squares).sqrt())


def _check_points(points: Any) -> tuple[int, ...]:
    node = adopt(points, "positions").node
    if node.dtype.kind != "f":
        raise TypeError(f"positions must be floats, not {node.dtype}")
    if node.ndim != 2 or not node.shape[1]:
        raise ValueError(f"positions must have shape (points, dimensions), not {node.shape}")
    return node.shape


def _finite(positions: Any, work: Workspace) -> Array:
    points = work.load(readable(adopt(positions, "positions").node))
    if points.size and not np.isfinite([points.min(), points.max()]).all():
        raise ValueError("positions must be finite, but some are NaN or infinite")
    return points


def _batch(points: Array, work: Workspace) -> int:
    """How many pairs to look at together, with their memory reserved."""
    per_pair = 96 + 48 * points.shape[1]
    batch = max(2, min(len(points) ** 2, 2 * page_bytes(work.manager) // per_pair))
    work.reserve(batch * per_pair)
    return int(batch)
