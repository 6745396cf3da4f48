"""Expressions of gathered rows as passes over a graph, so that the rows are never written.

Two index vectors are the ends of edges. `(z[a] * z[b]).sum(-1)` is then a value for each edge, and
a segment reduction of such a product, as in its gradient, is a fold.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from tiga.compiler.ir import Node, argument, is_row_local, ordered, substitute
from tiga.compiler.kernel import DST, EDGE, PARAM, SRC, Fold, Kernel
from tiga.compiler.message import Traversal, message
from tiga.compiler.ops.indexing import Segment, check_bounds, gather, segment_max, segment_sum
from tiga.compiler.ops.reductions import Reduce
from tiga.compiler.ops.views import Alias
from tiga.compiler.rowwise import Rowwise
from tiga.dtypes import CPU, Array, category
from tiga.paging.execution.records import has_value, leaf, value_of
from tiga.paging.routines.views import in_reading_order
from tiga.paging.topology.building import is_in_memory, layout_room, sorted_relation
from tiga.paging.topology.device_sorting import Types, sorted_on
from tiga.paging.topology.relations import Relation, index_dtype
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import spans
from tiga.storage.strided import page_bytes

_LEAST_BYTES = 8 << 20  # of gathered rows; fewer are quicker to write than their index is to sort
_LEAST_ROW_BYTES = 32
_MOST_NODES = 128  # in one kernel
_MOST_ROWS_PER_PAIR = 4  # the pass visits every row of its table, chosen or not

End = tuple[Node, int]  # an index, and the number of rows that it chooses from


def is_wide_gather(node: Node) -> bool:
    return node.op is gather and node.nbytes >= max(_LEAST_BYTES, _LEAST_ROW_BYTES * node.shape[0])


class Pairwise:
    """A reduction of an expression with a row for each pair. It is false if no pass would help."""

    def __init__(self, node: Node, widest_row: int) -> None:
        self._node, self.inputs = node, list[Node]()
        is_segment = isinstance(node.op, Segment)
        if not (is_segment or isinstance(node.op, Reduce)) or not node.args:
            return
        value, count = node.args[0] if is_segment else node, node.args[0].shape[0]
        if not count or (inside := _built_on_gathers(value, count, widest_row)) is None:
            return
        region = Rowwise(count, inside.__contains__)
        (self._value,) = region.translate([value])
        self._ends: dict[Hashable, End] = {}  # the destinations, then the sources
        if is_segment:
            self._role((node.args[1], node.shape[0]))
        self._read: list[tuple[Node, Node, str]] = []
        for (outer, role), inner in region.inputs.items():
            if role != PARAM:
                rows, role = _unmarked(outer), EDGE
                if _is_pending_gather(rows, count):
                    role = self._role((rows.args[1], rows.args[0].shape[0]))
                    outer = outer if role == EDGE else rows.args[0]
            self._read.append((inner, outer, role))
        spared, moved = (
            sum(inner.nbytes for inner, _, role in self._read if role in roles)
            for roles in ((SRC, DST), (EDGE,))
        )
        ends = list(self._ends.values())
        if spared > 2 * moved and (is_segment or ends[0][1] <= _MOST_ROWS_PER_PAIR * count):
            self.inputs = [x for _, x, _ in self._read] + [index for index, _ in ends]

    def __bool__(self) -> bool:
        return bool(self.inputs)

    def _role(self, end: End) -> str:
        key = _identity(end[0]), end[1]
        if len(self._ends) < 2:
            self._ends.setdefault(key, end)
        return dict(zip(self._ends, (DST, SRC), strict=False)).get(key, EDGE)

    def as_pass(self) -> Node:
        """The same value, once the `inputs` have theirs."""
        node, ends = self._node, list(self._ends.values())
        relation = _relation(ends[-1], ends[0])
        assert relation.order
        order, values, renamed = leaf(relation.order), {}, {}
        for inner, outer, role in self._read:
            known = leaf(value_of(outer), outer.device)
            renamed[inner] = new = argument(inner.shape, inner.dtype, role)
            if role == EDGE:
                known = gather(leaf(value_of(outer).reshape((order.size, *inner.shape))), order)
            values[new] = known
        (value,) = substitute([self._value], renamed)
        edges = Traversal(relation, device=node.device or CPU)
        if isinstance(node.op, Segment):
            return message(Kernel((), folds=(Fold.of(node.op.reduce, value),)), values, edges)[0]
        (by_edge,) = message(Kernel((), edge_outputs=(value,)), values, edges)
        scatter = segment_sum if category(node.dtype) in "fc" else segment_max  # of one row each
        return scatter(by_edge, order, order.size)


def _unmarked(node: Node) -> Node:
    while isinstance(node.op, Alias) and not has_value(node):
        node = node.args[0]
    return node


def _identity(index: Node) -> Hashable:
    """Equal for the same view of a value, however often it was taken."""
    index = index.origin or index
    if not (index.op.is_view and index.args):
        return index
    base = _identity(index.args[0])
    return base if isinstance(index.op, Alias) else (index.op, index.attr, index.shape, base)


def _is_pending_gather(node: Node, count: int) -> bool:
    return node.op is gather and node.shape[0] == count and not has_value(node)


def _built_on_gathers(root: Node, count: int, widest_row: int) -> set[Node] | None:
    """What a kernel would compute on the way to `root`, if that reads wide gathered rows."""

    def is_outside(node: Node) -> bool:
        if node.shape[:1] != (count,) or has_value(node) or not is_row_local(node, count):
            return True
        return node.size == count and node is not root and not node.op.is_view

    nodes = ordered([root], is_outside)
    inside = {node for node in nodes if not is_outside(node)}
    fits = len(inside) <= _MOST_NODES and max(node.size for node in nodes) <= widest_row * count
    rows = (_unmarked(node) for node in nodes)
    is_wide = any(_is_pending_gather(x, count) and is_wide_gather(x) for x in rows)
    return inside if fits and is_wide else None


def _relation(sources: End, destinations: End) -> Relation:
    ends = [(in_reading_order(value_of(index)), rows) for index, rows in (sources, destinations)]
    count, memory = sources[0].size, current_scope().memory
    counts, device = (sources[1], destinations[1]), destinations[0].device or CPU
    types = Types(index_dtype(counts[0]), index_dtype(count))
    if relation := sorted_on(device, ends[0][0], ends[1][0], counts, types, "gather"):
        return relation

    def edges() -> Iterator[tuple[Array, Array]]:
        step = max(1, min(count, page_bytes(memory) // 32))
        with memory.reserve(32 * step + sum(x.read_scratch for x, _ in ends), "reading an index"):
            for span in spans(count, step):
                pages = [index.rows(*span) for index, _ in ends]
                for page, (_, rows) in zip(pages, ends, strict=True):
                    check_bounds(page, rows, "gather")
                yield pages[0], pages[1]

    room = layout_room(is_in_memory(ends[0][0]))
    return sorted_relation(edges(), (*counts, count), room, with_order=True)
