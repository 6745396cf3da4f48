"""Graphs with explicit edges. Each is produced page by page, into memory or into a store."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tiga.dtypes import CPU, Array, Device, NumpyDType
from tiga.graphs.attributes import EdgeOrder
from tiga.paging.topology import relations
from tiga.paging.topology.building import (
    CsrSink,
    RelationBuilder,
    is_in_memory,
    layout_room,
    sort_edges,
)
from tiga.paging.topology.device_sorting import Types, sorted_on, transposed_on
from tiga.paging.topology.pages import degree_chunks, edge_chunks
from tiga.paging.topology.relations import INT64, Relation
from tiga.storage import shares
from tiga.storage.device import blocks as device_blocks
from tiga.storage.device.memory import device_tier
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import page_bytes

_TEMPORARY_BYTES = 64  # for each element of a page, while NumPy works out its edges


@dataclass
class Recipe:
    """A relation that has yet to be written: its counts, and what writes it."""

    num_src: int
    num_dst: int
    num_edges: int
    write: Callable[[CsrSink], None]
    dtype: NumpyDType = INT64
    order: RowSource | None = None  # once it is written: where each edge came from
    sort_on: Callable[[Device, Types], Relation | None] | None = None

    @property
    def nbytes(self) -> int:
        return (self.num_dst + 1 + self.num_edges) * self.dtype.itemsize

    def in_memory(self, device: Device) -> Relation:
        """In that of a GPU, if it can sort the edges itself."""
        if self.sort_on and (relation := self.sort_on(device, Types(self.dtype, INT64))):
            self.order, relation.order = relation.order, None
            return relation
        room = shares.RESULT(current_scope().memory.available())
        builder = RelationBuilder(self.num_src, self.num_dst, self.num_edges, self.dtype, room)
        self.write(builder)
        return builder.relation


def _pages(count: int, width: int = 1) -> Iterator[tuple[int, int]]:
    """Spans of `count` items of `width` elements, with room reserved for working on one."""
    memory = current_scope().memory
    step = max(1, min(count, 2 * page_bytes(memory) // (_TEMPORARY_BYTES * max(width, 1))))
    with memory.reserve(step * width * _TEMPORARY_BYTES, "building a graph"):
        yield from spans(count, step)


def copy_of(relation: Relation) -> Recipe:
    return joined([relation], relation.columns.dtype)


def joined(blocks: Sequence[Relation], dtype: NumpyDType) -> Recipe:
    """The relations along a diagonal."""

    def write(sink: CsrSink) -> None:
        first_source = 0
        for block in blocks:
            with closing(degree_chunks(block)) as chunks:
                for degrees in chunks:
                    sink.add_degrees(degrees)
            for begin, end in _pages(block.num_edges):
                block.check_columns(columns := block.columns.rows(begin, end), begin)
                sink.add_columns(columns + np.int64(first_source) if first_source else columns)
            first_source += block.num_src

    num_src, num_dst, num_edges = (
        sum(getattr(block, count) for block in blocks)
        for count in ("num_src", "num_dst", "num_edges")
    )
    return Recipe(
        num_src, num_dst, num_edges, write, np.promote_types(dtype, relations.index_dtype(num_src))
    )


def joined_order(parts: Sequence[tuple[EdgeOrder, int]]) -> EdgeOrder:
    """The edge order of graphs side by side, from the order and the edge count of each."""
    if any(order is None for order, _ in parts):
        return None
    if all(order == "identity" for order, _ in parts):
        return "identity"
    shape, first = (sum(count for _, count in parts),), 0
    joint = Block.create(current_scope().memory, shape, INT64, room=layout_room(True))
    for order, count in parts:
        source = order if isinstance(order, RowSource) else relations.positions(count)
        for begin, end in _pages(count):
            joint.write(first + begin, source.rows(begin, end) + np.int64(first))
        first += count
    return joint


def regular(num_nodes: int, degree: int) -> Recipe:
    def write(sink: CsrSink) -> None:
        for begin, end in _pages(num_nodes):
            sink.add_degrees(np.full(end - begin, degree))
        for begin, end in _pages(num_nodes * degree):
            sink.add_columns(np.arange(begin, end) % num_nodes)

    return Recipe(num_nodes, num_nodes, num_nodes * degree, write)


def stencil(dims: Sequence[int], offsets: Sequence[Sequence[int]], periodic: bool) -> Recipe:
    nodes, steps = math.prod(dims), np.array(offsets, np.int64).reshape(len(offsets), len(dims))

    def write(sink: CsrSink) -> None:
        for begin, end in _pages(nodes, len(steps)):
            sources = np.zeros((end - begin, len(steps)), np.int64)
            inside = np.ones(sources.shape, bool)
            points = np.unravel_index(np.arange(begin, end), dims)
            for length, point, step in zip(dims, points, steps.T, strict=True):
                moved = point[:, None] + step
                if periodic:
                    moved %= length
                else:
                    inside &= (moved >= 0) & (moved < length)
                sources *= length
                sources += moved
            sink.add_degrees(inside.sum(1))
            sink.add_columns(sources[inside])

    kept = (math.prod(max(n - abs(s), 0) for n, s in zip(dims, o, strict=True)) for o in offsets)
    return Recipe(nodes, nodes, nodes * len(offsets) if periodic else sum(kept), write)


def sequences(bounds: Array, causal: bool, dtype: NumpyDType) -> Recipe:
    """A triangular or dense block for each pair of neighbouring `bounds`."""
    lengths, nodes = np.diff(bounds), int(bounds[-1])
    starts = np.concatenate(
        [[0], np.cumsum(lengths * (lengths + 1) // 2 if causal else lengths**2)]
    )

    def write(sink: CsrSink) -> None:
        for begin, end in _pages(nodes):
            block = bounds.searchsorted(rows := np.arange(begin, end), "right") - 1
            sink.add_degrees(rows - bounds[block] + 1 if causal else lengths[block])
        for begin, end in _pages(int(starts[-1])):
            block = starts.searchsorted(edges := np.arange(begin, end), "right") - 1
            local = edges - starts[block]
            sink.add_columns(
                bounds[block]
                + (relations.lower_columns(local) if causal else local % lengths[block])
            )

    return Recipe(nodes, nodes, int(starts[-1]), write, dtype)


def _sorted(
    chunks: Callable[[], Iterator[tuple[Array, Array]]],
    sort_on: Callable[[Device, Types], Relation | None],
    counts: tuple[int, int, int],
    dtype: NumpyDType,
    room: int,
) -> Recipe:
    order = Block.create(current_scope().memory, (counts[2],), INT64, room=room)
    wide_enough = np.promote_types(dtype, relations.index_dtype(counts[0]))
    return Recipe(
        *counts,
        lambda sink: sort_edges(chunks(), *counts, sink, order),
        wide_enough,
        order,
        sort_on,
    )


def from_coordinates(src: RowSource, dst: RowSource, num_src: int, num_dst: int) -> Recipe:
    def chunks() -> Iterator[tuple[Array, Array]]:
        return ((src.rows(*span), dst.rows(*span)) for span in _pages(src.size))

    def sort_on(device: Device, types: Types) -> Relation | None:
        return sorted_on(device, src, dst, (num_src, num_dst), types, "from_coo")

    counts = (num_src, num_dst, src.size)
    return _sorted(chunks, sort_on, counts, src.dtype, layout_room(is_in_memory(src)))


def transpose_of(relation: Relation) -> Recipe:
    def chunks() -> Iterator[tuple[Array, Array]]:
        return ((rows, columns) for columns, rows in edge_chunks(relation))

    def sort_on(device: Device, types: Types) -> Relation | None:
        return transposed_on(device, relation, types)

    counts, columns = (relation.num_dst, relation.num_src, relation.num_edges), relation.columns
    return _sorted(chunks, sort_on, counts, columns.dtype, layout_room(is_in_memory(columns)))


def extremes(index: RowSource) -> tuple[int, int]:
    """The smallest and largest entry, or (0, -1) if there is none."""
    if index.device is not CPU and index.size:
        with device_tier(index.device).workspace("checking an index") as work:
            if (there := work.pin(index)) is not None:
                low, high = device_blocks.extremes(there, work).tolist()
                return low, high
    pages = (index.rows(*span) for span in _pages(index.size))
    lows, highs = zip(
        *[(int(page.min()), int(page.max())) for page in pages] or [(0, -1)], strict=True
    )
    return min(lows), max(highs)
