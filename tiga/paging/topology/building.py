"""Building relations within the budget: from pages, by sorting edges, and by transposing."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from typing import Protocol

import numpy as np

from tiga.dtypes import CPU, Array, Device, NumpyDType
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology.degrees import DegreeCounter
from tiga.paging.topology.device_sorting import Types, transposed_on
from tiga.paging.topology.pages import edge_chunks
from tiga.paging.topology.relations import INT64, Derived, Relation, index_dtype
from tiga.progress import SHARE_ONLY, progress_bar
from tiga.storage import shares
from tiga.storage.device.blocks import is_on
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.memory.scratch import free_bytes
from tiga.storage.rows import Appender, RowSink, RowSource

_transposes = Derived[Relation]()


class CsrSink(Protocol):
    """Takes a relation in row order. A store's writer is one."""

    def add_degrees(self, degrees: Array) -> None: ...
    def add_columns(self, columns: Array) -> None: ...


class RelationBuilder:
    """A `CsrSink` whose result is in managed blocks, in RAM if they take at most `room`."""

    def __init__(
        self, num_src: int, num_dst: int, num_edges: int, dtype: NumpyDType, room: int
    ) -> None:
        memory = current_scope().memory
        self._offsets = Block.create(memory, (num_dst + 1,), INT64, room=room)
        self._columns = Block.create(memory, (num_edges,), dtype, room=room - self._offsets.nbytes)
        self._offsets.write(0, np.zeros(1, INT64))
        self._append_columns = Appender(self._columns)
        self._rows = self._counted = 0
        self.relation = Relation(num_src, self._offsets, self._columns, trusted=True)

    def add_degrees(self, degrees: Array) -> None:
        if len(degrees):
            ends = np.cumsum(degrees, dtype=np.int64) + self._counted
            self._offsets.write(self._rows + 1, ends)
            self._rows, self._counted = self._rows + len(ends), int(ends[-1])

    def add_columns(self, columns: Array) -> None:
        self._append_columns(columns)


def sort_edges(
    chunks: Iterable[tuple[Array, Array]],
    num_src: int,
    num_dst: int,
    num_edges: int,
    into: CsrSink,
    order: RowSink | None = None,
) -> None:
    """Group (source, destination) chunks by destination, stably. `order` gets where each was."""
    scope = current_scope()
    dtypes = [index_dtype(num_src)] + [index_dtype(num_edges)] * (order is not None)
    columns = [((), dtype) for dtype in dtypes]
    with (
        Job(scope, 16 * num_edges, "sorting edges"),
        progress_bar("sorting edges", total=2 * num_edges, bar_format=SHARE_ONLY) as advance,
        Sorter(
            scope.memory, shares.SORT(scope.memory.available()), columns, "sorting edges", num_edges
        ) as sorter,
    ):
        for sources, destinations in chunks:
            places = range(sorter.count, sorter.count + len(sources))
            extra = [np.arange(places.start, places.stop, dtype=each) for each in dtypes[1:]]
            sorter.add(destinations, sources, *extra)
            advance(len(sources))
        degrees, done = DegreeCounter(num_dst, into.add_degrees), 0
        for destinations, sources, *extra in sorter.sorted():
            degrees.add(destinations)
            into.add_columns(sources)
            if order is not None:
                order.write(done, extra[0])
            done += len(sources)
            advance(len(sources))
        degrees.finish()


def is_in_memory(source: RowSource) -> bool:
    """In RAM, or on its GPU."""
    return is_on(source, source.device)


def layout_room(in_memory: bool) -> int:
    """The RAM for one derived array: a share of it if the original is there too."""
    share = shares.LAYOUT if in_memory else shares.LAYOUT_OF_FILE
    return share(current_scope().memory.available())


def disk_has_room(nbytes: int) -> bool:
    """For a layout that is only a cache, with some to spare: it must never be why a job fails."""
    memory = current_scope().memory
    return memory.disk.fits(4 * nbytes) and free_bytes(memory.spill_dir) > 2 * nbytes


def sorted_relation(
    chunks: Iterable[tuple[Array, Array]], shape: tuple[int, int, int], room: int, with_order: bool
) -> Relation:
    """A relation of the engine's own. `shape` counts the sources, destinations and edges."""
    num_src, _, num_edges = shape
    builder = RelationBuilder(*shape, index_dtype(num_src), room)
    order = None
    if with_order:
        order = Block.create(
            current_scope().memory, (num_edges,), index_dtype(num_edges), room=room
        )
    sort_edges(chunks, *shape, builder, order)
    builder.relation.order = order
    return builder.relation


def has_transpose(relation: Relation, with_order: bool) -> bool:
    """Whether `transposed` would have nothing to build."""
    known = (relation.mirror and relation.mirror(), _transposes.get(relation))
    return any(each and (each.order is not None or not with_order) for each in known)


def transposed(relation: Relation, with_order: bool, device: Device = CPU) -> Relation:
    """The relation with its endpoints swapped. It is built once, on `device` if it fits there."""
    if relation.mirror and ((mirror := relation.mirror()).order is not None or not with_order):
        return mirror
    known = _transposes.get(relation)
    if known is None or (with_order and known.order is None):
        _transposes.put(relation, known := None)  # so that its memory serves the new one
        order = index_dtype(relation.num_edges) if with_order else None
        known = transposed_on(device, relation, Types(index_dtype(relation.num_dst), order))
        _transposes.put(relation, known := known or _transposed_by_host(relation, with_order))
    return known


def _transposed_by_host(relation: Relation, with_order: bool) -> Relation:
    shape = relation.num_dst, relation.num_src, relation.num_edges
    with closing(edge_chunks(relation)) as chunks:
        swapped = ((rows, columns) for columns, rows in chunks)
        room = layout_room(is_in_memory(relation.columns))
        return sorted_relation(swapped, shape, room, with_order)
