"""The edges of an `edge_index`, and the sets that layers derive from them. Each is built once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from tiga.borrowed import fingerprint
from tiga.dtypes import CPU, Array, Device, int64
from tiga.graphs.attributes import Attributes
from tiga.graphs.graph import Graph, GraphSchema
from tiga.graphs.reshaping.streams import Contents, EdgeCollector, EdgePage, edge_pages
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import value_of
from tiga.paging.topology.relations import Relation, positions
from tiga.storage.formats.gfg import NodeIds
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource
from tiga.tensors.creation import arange, from_source, full
from tiga.tensors.functions import maximum, minimum, where
from tiga.tensors.tensor import Tensor

T = TypeVar("T")

SOURCE, TARGET = 0, 1
"""The ends of an edge, as the rows of an `edge_index`."""

_MOST_SELECTIONS = 1024


class Edges:
    """Edges sorted by target, which remember the order that the caller sees them in."""

    ids: NodeIds | None = None

    def __init__(
        self,
        relation: Relation,
        order: Callable[[Edges], Tensor | None],
        origin: Callable[[], RowSource] | None = None,
    ) -> None:
        self.relation, self.count = relation, relation.num_edges
        self._order, self._origin = order, origin
        self._cache: dict[Hashable, object] = {}
        self._selections: dict[Hashable, Edges] = {}

    @classmethod
    def of(cls, graph: Graph) -> Edges:
        """In the order that the graph was given them, if it knows that, and otherwise its own."""
        known = graph.attributes.edge_order
        order = from_source(known) if isinstance(known, RowSource) else None
        edges = cls(graph.relation, partial(_known, order))
        edges.ids = graph.attributes.ids
        return edges

    @cached_property
    def order(self) -> Tensor | None:
        """Where the caller sees each edge; None if that is where it is."""
        order = self._order(self) if self.count else None
        return None if order is None else from_source(stored(order))

    @cached_property
    def origin(self) -> Tensor:
        """Where each edge is in the set that this one was derived from, or -1 for a new loop."""
        assert self._origin
        return from_source(self._origin())

    @cached_property
    def extent(self) -> tuple[int, int]:
        """One more than the largest source, and than the largest target."""
        if not self.count:
            return 0, 0
        columns, offsets = from_source(self.relation.columns), from_source(self.relation.offsets)
        return int(columns.max().item()) + 1, int((offsets < self.count).astype(int64).sum().item())

    def graph(self, num_src: int, num_dst: int, device: Device) -> Graph:
        """An `edge_index` does not say how many nodes there are, so each use of it does."""
        schema = GraphSchema(num_src, num_dst, origin="derived")
        return Graph(schema, self._sized(num_src, num_dst), device=device)

    def check_nodes(self, end: int, count: int) -> None:
        if count < (self.relation.num_src, self.relation.num_dst)[end] and count < self.extent[end]:
            raise IndexError(
                f"edge_index has the node {self.extent[end] - 1}, but the tensor that it indexes "
                f"has {count} rows"
            )

    def in_degree(self, num_dst: int) -> Tensor:
        offsets = from_source(self._sized(self.relation.num_src, num_dst).offsets)
        return offsets[1:] - offsets[:-1]

    def reversed(self) -> Edges:
        return self._once("reversed", self._reversed)

    def with_loops(self, count: int) -> Edges:
        """These edges, then one more loop on each of the first `count` nodes."""
        return self._once(("with loops", count), partial(self._with_loops, count))

    def loops(self, wanted: bool) -> Edges:
        """Only the loops, or all but the loops."""

        def keep(page: EdgePage) -> Array:
            return np.asarray((page.columns == page.destinations()) == wanted)

        return self._once(("loops", wanted), partial(self._selected, keep, ())) or self

    def selected(self, mask: RowSource) -> Edges:
        """Those that a mask in this set's own order keeps."""
        key, recent = fingerprint(mask), self._selections
        chosen = recent.pop(key, None) or self._selected(lambda page: page.values[-1], [mask])
        if chosen is None:
            return self
        recent[key] = chosen
        # There is room for a partition, such as by relation, but not for each epoch's random mask.
        while (
            len(recent) > _MOST_SELECTIONS or sum(x.count for x in recent.values()) > 2 * self.count
        ):
            del recent[next(iter(recent))]
        return chosen

    def _once(self, key: Hashable, derive: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = derive()
        return self._cache[key]  # type: ignore[return-value]

    def _sized(self, num_src: int, num_dst: int) -> Relation:
        if (num_src, num_dst) == (self.relation.num_src, self.relation.num_dst):
            return self.relation
        return self._once((num_src, num_dst), partial(self._resized, num_src, num_dst))

    def _resized(self, num_src: int, num_dst: int) -> Relation:
        old = self.relation
        self.check_nodes(SOURCE, num_src)
        self.check_nodes(TARGET, num_dst)
        rows = minimum(arange(num_dst + 1, device=CPU), old.num_dst)
        offsets = stored(from_source(old.offsets).gather(rows))
        return Relation(num_src, offsets, old.columns, old.name, old.trusted)

    def _detached(self) -> Edges:
        """For a derived set to hold, since a ring of references would keep their files alive."""
        return Edges(self.relation, self._order, self._origin)

    def _places(self, origin: Tensor) -> Tensor:
        return origin if self.order is None else self.order.gather(origin)

    def _reversed(self) -> Edges:
        old, parent = self.relation, self._detached()
        flipped = Graph(GraphSchema(old.num_src, old.num_dst), old).transpose()
        origin = flipped.attributes.edge_order
        assert isinstance(origin, RowSource)
        return Edges(flipped.relation, lambda new: parent._places(new.origin), lambda: origin)

    def _with_loops(self, count: int) -> Edges:
        old, parent = self.relation, self._detached()
        sized = self._sized(max(old.num_src, count), max(old.num_dst, count))

        def order(new: Edges) -> Tensor | None:
            if not parent.count:
                return None
            node = from_source(new.relation.columns).astype(int64)
            return where(
                new.origin < 0, node + parent.count, parent._places(maximum(new.origin, 0))
            )

        return _derived(partial(_add_loops, count=count), sized, order)

    def _selected(
        self, keep: Callable[[EdgePage], Array], read: Sequence[RowSource]
    ) -> Edges | None:
        """None if all are kept."""
        parent = self._detached()

        def order(new: Edges) -> Tensor | None:
            if parent.order is None:
                return None
            places = parent._places(new.origin)
            is_kept = full((new.count,), 1, dtype=int64, device=CPU).segment_sum(
                places, parent.count
            )
            return is_kept.cumsum(0).gather(places) - 1

        chosen = _derived(partial(_filter, keep=keep, read=read), self.relation, order)
        return None if chosen.count == self.count else chosen


def _known(order: Tensor | None, _: Edges) -> Tensor | None:
    """Unlike a lambda this pickles, as a loader must that is sent to another process."""
    return order


def stored(value: Tensor) -> RowSource:
    """It is Tiga's own value, so it may go to disk under any eviction policy."""
    realize([node := value.node], hold=False)
    source: RowSource = value_of(node)
    return source


def _derived(
    build: Callable[[Contents], EdgeCollector],
    old: Relation,
    order: Callable[[Edges], Tensor | None],
) -> Edges:
    """Most layers have no values for the edges, so the origins take a second pass, on demand."""

    def built(**fields: RowSource) -> Contents:
        attributes = Attributes(fields={"edge": fields})
        with Job(current_scope(), old.columns.nbytes, "deriving a graph"):
            return build(Contents(old, attributes)).finish(old.num_src, "a layer", None)

    return Edges(built().relation, order, lambda: built(at=positions(old.num_edges)).edge_fields[0])


def _filter(
    old: Contents, keep: Callable[[EdgePage], Array], read: Sequence[RowSource]
) -> EdgeCollector:
    collector, fields = EdgeCollector(old), old.edge_fields
    with closing(edge_pages(old.relation, [*fields, *read])) as pages:
        for page in pages:
            chosen = np.flatnonzero(keep(page))
            if not page.extent.suspend:
                collector.end_rows(collector.count + chosen.searchsorted(page.offsets[1:]))
            collector.add_edges(
                page.columns[chosen], (x[chosen] for x in page.values[: len(fields)])
            )
    return collector


def _add_loops(old: Contents, count: int) -> EdgeCollector:
    collector = EdgeCollector(old)
    with closing(edge_pages(old.relation, old.edge_fields)) as pages:
        for extent, offsets, columns, values in pages:
            rows, ends = np.arange(extent.rows.start, extent.rows.stop), offsets[1:]
            gains = (rows < count) & (not extent.suspend)
            if not extent.suspend:
                collector.end_rows(collector.count + ends + np.cumsum(gains))
            collector.add_edges(
                np.insert(columns.astype(np.int64), ends[gains], rows[gains]),
                (np.insert(each, ends[gains], -1) for each in values),
            )
    return collector
