"""Radius graphs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from tiga.borrowed import fingerprint
from tiga.dtypes import Array, NumpyDType, Shape
from tiga.graphs.geometric.base import GeometricGraph, Roles, finite, lengths
from tiga.graphs.geometric.cells import Cell
from tiga.graphs.geometric.kdtree import Ball, Rows
from tiga.graphs.geometric.rules import Judge, Pairs, Rule, apply
from tiga.paging.execution.realize import readable
from tiga.paging.topology.relations import INT32, INT64, Relation
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.buffers import BufferManager, Workspace
from tiga.storage.rows import InMemory, RowSource, Window, spans
from tiga.storage.strided import page_bytes
from tiga.tensors.creation import adopt
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor

Edges = Iterator[tuple[Array, Array | None]]  # batches of sources, and of their images


class RadiusGraph(GeometricGraph):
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
        super().__init__(
            "radius", positions, positions, [*fields.values()], [metric, select, periodic]
        )
        if isinstance(cutoff, bool) or not isinstance(cutoff, Real) or not float(cutoff) > 0:
            raise ValueError(f"cutoff must be a positive number, not {cutoff!r}")
        for name, rule in {"metric": metric, "select": select}.items():
            if rule is not None and not callable(rule):
                raise TypeError(f"{name} is a function of (src, dst, edge) or None, not {rule!r}")
        for name, field in fields.items():
            if name == "position" or field.shape[:1] != (self.num_dst,):
                raise ValueError(
                    f"the field {name!r} needs one row for each of the {self.num_dst} points, "
                    "and a name other than 'position'"
                )
        self._cutoff: float = float(cutoff)
        self._exclude_self: bool = exclude_self
        self._fields: dict[str, Any] = {"position": positions, **fields}
        self._metric: Rule | None = metric
        self._select: Rule | None = select
        self._periodic: Any = periodic
        self._images: RowSource | None = None
        self._read_cell()

    @property
    def geometry(self) -> Roles:
        if self._inputs.have_changed():  # the images belong to the current edges
            self._search_now()
        nodes = self._fields if self._metric else {"position": self._sources}
        images = {} if self._images is None else {"image": self._tensor(self._images)}
        return {"src": nodes, "dst": nodes, "edge": images}

    def derived_edge_fields(self, values: Roles) -> dict[str, Any]:
        displacement = values["src"]["position"] - values["dst"]["position"]
        if self._periodic is not None:
            image, cell = values["edge"]["image"], self._vectors
            if is_torch(image) and isinstance(cell, Tensor):  # as in `reference`
                cell = cell.to_torch(copy=True)
            displacement = displacement - (
                image * cell if cell.ndim == 1 else (image[:, :, None] * cell).sum(1)
            )
        if self._metric is None:
            distance = lengths(displacement, self._dtype)
        else:
            distance = apply(self._metric, values, SimpleNamespace(displacement=displacement))
        return {"displacement": displacement, "distance": distance}

    def _like_positions(self, array: Array) -> Any:
        return self._handed_out(self._tensor(InMemory(np.ascontiguousarray(array))))

    def _read_cell(self) -> Cell | None:
        """The cell as it is now, whose `_vectors` the edges then use."""
        if (given := self._periodic) is None:
            return None
        is_tensor = isinstance(given, Tensor) or is_torch(given)
        values = adopt(given, "periodic").to_numpy() if is_tensor else np.array(given, self._dtype)
        cell = Cell(values, self._sources.shape[1])
        self._vectors: Any = given if is_tensor else self._like_positions(values)
        return cell

    def _search(self, work: Workspace) -> Relation:
        cell, points = self._read_cell(), finite(self._source_points, work)
        fields = {"position": points}
        for name, field in self._fields.items():
            if name != "position" and (self._metric or self._select):
                fields[name] = work.load(readable(adopt(field, name).node))
        judge, offsets = (
            Judge(fields, cell, self._like_positions),
            work.array(len(points) + 1, INT64),
        )
        offsets[:], degrees, most = 0, offsets[1:], None
        if self._metric:
            edges = self._by_metric(self._metric, judge, degrees, work)
        else:
            slack = _slack(points, self._cutoff, cell)
            ball = Ball(points, self._cutoff, slack, self._exclude_self, cell, work)
            ball.count(degrees)
            most = None if self._select else int(degrees.sum())
            edges = self._in_ball(ball, judge, degrees, work)
        columns = _collector(work.manager, most, INT64, ())
        images = _collector(work.manager, most if cell else 0, INT32, points.shape[1:])
        for some_sources, some_images in edges:
            columns.append(some_sources)
            if some_images is not None:
                images.append(some_images)
        stored = Block.create(work.manager, offsets.shape, INT64)
        stored.write(0, np.cumsum(offsets, out=offsets))
        found = Relation(self.num_src, stored, columns.finish(), trusted=True)
        return self._unless_unchanged(found, images.finish() if cell else None)

    def _unless_unchanged(self, found: Relation, images: RowSource | None) -> Relation:
        """Where every use must search, the same edges keep their relation, and so its transpose."""
        old = self._relation.offsets, self._relation.columns, self._images
        new = found.offsets, found.columns, images
        if self._inputs.are_opaque() and all(map(_is_same, old, new)):
            return self._relation
        self._images = images
        return found

    def _in_ball(self, ball: Ball, judge: Judge, degrees: Array, work: Workspace) -> Edges:
        batch = self._batch(work)
        for rows in ball.rows(degrees):
            kept = self._confirmed(rows, judge, degrees, batch)
            if kept.all():
                yield rows.sources, rows.images
            else:
                yield rows.sources[kept], None if rows.images is None else rows.images[kept]

    def _confirmed(self, rows: Rows, judge: Judge, degrees: Array, batch: int) -> Array:
        """Which edges stay. At the cutoff, `edge.distance` decides, in the points' precision."""
        kept = np.ones(len(rows.sources), np.bool_)
        for begin, end in spans(len(kept), batch):
            doubtful = rows.doubtful[begin:end]
            edges = np.arange(begin, end) if self._select else begin + np.flatnonzero(doubtful)
            if not len(edges):
                continue
            destinations = rows.first + rows.offsets.searchsorted(edges, "right") - 1
            images = None if rows.images is None else rows.images[edges]
            pairs = Pairs(rows.sources[edges], destinations, images)
            with np.errstate(over="ignore", under="ignore"):
                distances = lengths(judge.displacements(pairs), self._dtype)
                stays = (distances <= self._cutoff) | ~rows.doubtful[edges]
            kept[edges] = stays = self._selected(judge, pairs, distances, stays)
            np.subtract.at(degrees, destinations[~stays], 1)
        return kept

    def _by_metric(self, metric: Rule, judge: Judge, degrees: Array, work: Workspace) -> Edges:
        for span in spans(self.num_dst**2, self._batch(work)):
            destinations, sources = np.divmod(np.arange(*span), self.num_dst)
            with work.manager.workspace(work.what) as scratch:
                every = Pairs(sources, destinations, None)
                pairs, distances = judge.within(metric, self._cutoff, every, scratch)
                stays = (pairs.sources != pairs.destinations) | (not self._exclude_self)
                if pairs.images is not None:
                    stays |= pairs.images.any(1)
                pairs = pairs[self._selected(judge, pairs, distances, stays)]
                np.add.at(degrees, pairs.destinations, 1)
                yield pairs.sources, pairs.images

    def _selected(self, judge: Judge, pairs: Pairs, distances: Array, stays: Array) -> Array:
        if self._select and stays.any():
            stays[stays.copy()] = judge.selected(self._select, pairs[stays], distances[stays])
        return stays

    def _batch(self, work: Workspace) -> int:
        """How many pairs to judge together, with their memory reserved."""
        per_pair = 96 + 48 * self._sources.shape[1]
        if self._metric or self._select:
            per_pair += 2 * sum(x.nbytes for x in self._inputs.arrays[1:]) // max(self.num_dst, 1)
        batch = max(2, min(max(self.num_dst, 32) ** 2, 2 * page_bytes(work.manager) // per_pair))
        work.reserve(batch * per_pair)
        return int(batch)


def _slack(points: Array, cutoff: float, cell: Cell | None) -> float:
    """How far `edge.distance` may be from the tree's distance, by rounding."""
    if cutoff == math.inf or not points.size:
        return 0.0
    limits, steps = np.finfo(points.dtype), points.shape[1] + 4
    rounding = steps * float(limits.eps)
    slack = rounding * cutoff + float(limits.smallest_subnormal)
    if cell:  # a displacement is then the difference of longer vectors
        extent = max(float(points.max()), -float(points.min())) + float(abs(cell.lattice).max())
        slack += min(4 * rounding * extent, cutoff / 100) + 4 * steps * 2**-52 * extent
    return float(slack)


def _is_same(a: RowSource | None, b: RowSource | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.shape == b.shape and fingerprint(a) == fingerprint(b)


class _Filling:
    """Collects at most the rows of a block, which unlike a spool's stay in RAM if they fit."""

    def __init__(self, block: Block) -> None:
        self._block, self._count = block, 0

    def append(self, rows: Array) -> None:
        self._block.write(self._count * self._block.row_size, rows)
        self._count += len(rows)

    def finish(self) -> RowSource:
        shape = (self._count, *self._block.shape[1:])
        return self._block if shape == self._block.shape else Window(self._block, shape)


def _collector(
    memory: BufferManager, most: int | None, dtype: NumpyDType, row_shape: Shape
) -> Spool | _Filling:
    if most is None:
        return Spool(memory, dtype, row_shape)
    return _Filling(Block.create(memory, (most, *row_shape), dtype))
