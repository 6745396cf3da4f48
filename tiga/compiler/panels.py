"""A kernel that treats columns apart, as several kernels that each take a panel of the columns.

    cut the wide inputs into panels -> fold the edges once for each panel -> join, and finish rows

Only the work on edges has to treat columns apart, since the last step sees whole rows again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tiga.compiler.ir import ARGUMENT, Node, Nodes, argument, ordered, substitute
from tiga.compiler.kernel import DST, EDGE, PARAM, SRC, Fold, Kernel, Merge
from tiga.compiler.ops.elementwise import Elementwise
from tiga.compiler.ops.lookups import put, take
from tiga.compiler.ops.reductions import Reduce, cumsum
from tiga.compiler.ops.views import (
    Alias,
    broadcast,
    concat,
    constant,
    permute,
    reshape,
    slice_,
    with_length,
)
from tiga.dtypes import Shape

Axes = Mapping[Node, int]
"""For each node that is cut, the axis. Every panel has all of any other node."""


class Part(NamedTuple):
    """One panel of an array, on its way from one step to another."""

    name: int | str
    panel: int | None  # None if it is not cut


Key = int | Part
"""An array of a step. The whole kernel's inputs, and then its results, go by their numbers."""


class Step(NamedTuple):
    kernel: Kernel
    role: str | None  # what its rows count; None for a pass over the edges
    reads: tuple[Key, ...]
    writes: tuple[Key, ...]


@lru_cache(maxsize=256)
def cuts_of(kernel: Kernel) -> list[Cut]:
    """The ways to cut its widest source field, alone or with the next widest ones."""
    edges = _edge_work(kernel)
    links, found = _Links(edges), list[Axes]()
    sources = [x for x in kernel.inputs if x.attr == SRC and x in edges.used]
    sources.sort(key=lambda x: -x.nbytes)
    for axes in links.cuts_with(sources[0], {}) if sources else ():
        found.append(axes)
        for other in sources[1:]:
            if other not in found[-1] and (more := next(links.cuts_with(other, found[-1]), None)):
                found.append(more)
    return [Cut(kernel, edges, axes) for axes in found if axes.keys() & edges.results]


class Cut:
    """Each node in `axes` has `groups` equal groups there: single columns, or attention's heads.

    The `width` of a panel counts groups.
    """

    def __init__(self, kernel: Kernel, edges: Kernel, axes: Axes) -> None:
        self._kernel, self._edges, self._axes = kernel, edges, axes
        self.groups = _groups(axes)
        self.group_bytes = max(x.nbytes for x in axes if x in kernel.inputs) // self.groups
        self._narrowed: dict[tuple[int, bool], tuple[Kernel, list[int]]] = {}
        rows, first = len(kernel.row_outputs), len(kernel.inputs)
        is_of_edges = [False] * rows + [True] * len(kernel.edge_outputs)
        is_of_edges += [total.per_edge for total in kernel.totals]
        self._row_results = [n for n, x in enumerate(is_of_edges, first) if not x]
        self._edge_results: list[int | str] = [f"state {n}" for n in range(len(edges.row_outputs))]
        self._edge_results += [n for n, x in enumerate(is_of_edges, first) if x]

    def steps(self, width: int) -> list[Step]:
        """All of the kernel's work, in order."""
        widths = [min(width, self.groups - first) for first in range(0, self.groups, width)]
        inputs, last = enumerate(self._kernel.inputs), len(widths) - 1
        return [
            *(self._cutting(name, x, widths) for name, x in inputs if x in self._axes),
            *(self.folding(width, panel, panel == last) for panel, width in enumerate(widths)),
            *self._joining(widths),
        ]

    def keeps_products(self, width: int) -> bool:
        """Whether the same sums are matrix products in its panels, and so round as they did."""
        widths = {width, self.groups % width or width}
        kernels = self._edges, *(self._narrow(self._edges, each)[0] for each in widths)
        return len({tuple(x.depth for x in kernel.products.values()) for kernel in kernels}) == 1

    def folding(self, width: int, panel: int, is_last: bool) -> Step:
        """The pass over the edges for one panel. The last also gives the results that are whole."""
        edges, axes = self._edges, self._axes
        results = [n for n, x in enumerate(edges.results) if is_last or x in axes]
        if (width, is_last) not in self._narrowed:
            self._narrowed[width, is_last] = self._narrow(edges.keeping(results), width)
        kernel, inputs = self._narrowed[width, is_last]
        reads = (self._key(n, edges.inputs[n], panel) for n in inputs)
        writes = (self._key(self._edge_results[n], edges.results[n], panel) for n in results)
        return Step(kernel, None, tuple(reads), tuple(writes))

    def _narrow(self, kernel: Kernel, width: int) -> tuple[Kernel, list[int]]:
        """With the numbers of the inputs that it still reads."""
        inputs = {n: x for n, x in enumerate(kernel.inputs) if x in kernel.used}
        # The axes of a total that is cut are reduced after the join.
        totals = (replace(x, axes=()) if x.value in self._axes else x for x in kernel.totals)
        kernel = replace(kernel, inputs=tuple(inputs.values()), totals=tuple(totals))
        return _with_shapes(kernel, lambda node: self._shape(node, width)), list(inputs)

    def _key(self, name: int | str, value: Node, panel: int) -> Key:
        if value in self._axes:
            return Part(name, panel)
        return name if isinstance(name, int) else Part(name, None)

    def _shape(self, value: Node, width: int) -> Shape:
        if (axis := self._axes.get(value)) is None:
            return value.shape
        return with_length(value.shape, axis, value.shape[axis] // self.groups * width)

    def _cutting(self, name: int, value: Node, widths: Sequence[int]) -> Step:
        whole, axis = argument(value.shape, value.dtype, DST), self._axes[value]
        columns, step = range(value.shape[axis]), self._shape(value, widths[0])[axis]
        parts = tuple(slice_(whole, axis, columns[n : n + step]) for n in columns[::step])
        writes = tuple(Part(name, panel) for panel in range(len(widths)))
        return Step(Kernel((whole,), parts), value.attr, (name,), writes)

    def _joining(self, widths: Sequence[int]) -> Iterator[Step]:
        edges, first_total = self._edges, len(self._edges.results) - len(self._edges.totals)
        totals = [total for total in self._kernel.totals if total.per_edge]
        states, parts_of_states = dict[Node, Node](), dict[Key, Node]()
        for index, (name, value) in enumerate(zip(self._edge_results, edges.results, strict=True)):
            parts = {
                self._key(name, value, panel): argument(self._shape(value, n), value.dtype, DST)
                for panel, n in enumerate(widths)
            }
            inputs = tuple(parts.values())
            whole = concat(inputs, self._axes[value]) if value in self._axes else inputs[0]
            if isinstance(name, str):
                states[value], parts_of_states = whole, parts_of_states | parts
            elif value in self._axes and index < first_total:
                yield Step(Kernel(inputs, (whole,)), EDGE, tuple(parts), (name,))
            elif value in self._axes:
                total = replace(totals[index - first_total], value=whole, per_edge=False)
                yield Step(Kernel(inputs, totals=(total,)), PARAM, tuple(parts), (name,))
        if self._row_results:
            yield self._finishing(states, parts_of_states)

    def _finishing(self, states: Mapping[Node, Node], parts: Mapping[Key, Node]) -> Step:
        kernel = self._kernel
        roots, rows = substitute(kernel.row_roots, states), len(kernel.row_outputs)
        totals = zip((x for x in kernel.totals if not x.per_edge), roots[rows:], strict=True)
        used = set(ordered(roots))
        inputs = dict(parts)
        inputs.update((name, x) for name, x in enumerate(kernel.inputs) if x in used)
        finish = Kernel(
            tuple(inputs.values()),
            roots[:rows],
            totals=tuple(replace(total, value=value) for total, value in totals),
        )
        return Step(finish, DST, tuple(inputs), tuple(self._row_results))


def _with_shapes(kernel: Kernel, shape_of: Callable[[Node], Shape]) -> Kernel:
    new: dict[Node, Node] = {}
    for node in ordered(kernel.nodes):
        args = tuple(new[arg] for arg in node.args)
        new[node] = Node(node.op, args, shape_of(node), node.dtype, node.attr)

    def each(nodes: Nodes) -> Nodes:
        return tuple(new[node] for node in nodes)

    def fold_of(x: Fold) -> Fold:
        merge = x.merge and Merge(each(x.merge.left), each(x.merge.right), each(x.merge.merged))
        return Fold(x.kind, each(x.state), each(x.initial), each(x.step), (), merge, x.commutative)

    return replace(
        kernel,
        inputs=each(kernel.inputs),
        row_outputs=each(kernel.row_outputs),
        edge_outputs=each(kernel.edge_outputs),
        totals=tuple(replace(total, value=new[total.value]) for total in kernel.totals),
        folds=tuple(map(fold_of, kernel.folds)),
    )


def _edge_work(kernel: Kernel) -> Kernel:
    """The kernel up to its final states. It prunes nothing: panels would skip different edges."""
    needed = set(ordered(kernel.row_roots))
    return replace(
        kernel,
        row_outputs=tuple(state for state in kernel.states if state in needed),
        totals=tuple(total for total in kernel.totals if total.per_edge),
        pruning=None,
    )


def _groups(axes: Axes) -> int:
    return math.gcd(*(node.shape[axis] for node, axis in axes.items()))


class _Links:
    """Which other nodes have to be cut if one is."""

    def __init__(self, kernel: Kernel) -> None:
        # For each neighbour of a node: its axis for each of the node's, or None if it stays whole.
        self._links: dict[Node, list[tuple[Node, Mapping[int, int | None]]]] = defaultdict(list)
        for node in kernel.nodes:
            for index, arg in enumerate(node.args):
                self._link(node, arg, _axes_in_argument(node, index))
        for fold in kernel.folds:
            merge = (fold.merge.left, fold.merge.right, fold.merge.merged) if fold.merge else ()
            for state, *others in zip(fold.state, fold.initial, fold.step, *merge, strict=True):
                for other in others:
                    self._link(state, other, {axis: axis for axis in range(state.ndim)})

    def cuts_with(self, node: Node, axes: Axes) -> Iterator[Axes]:
        """`axes` with the node and all that it takes along, for each axis where that can be."""
        for axis in range(node.ndim):
            if (found := self._spread(node, axis, dict(axes))) and _groups(found) > 1:
                yield found

    def _link(self, node: Node, other: Node, axes: Mapping[int, int | None]) -> None:
        self._links[node].append((other, axes))
        self._links[other].append((node, {b: a for a, b in axes.items() if b is not None}))

    def _spread(self, start: Node, axis: int, axes: dict[Node, int]) -> Axes | None:
        pending = [(start, axis)]
        while pending:
            node, axis = pending.pop()
            if axes.get(node) == axis:
                continue
            if node in axes or not node.size or not (node.args or node.op in (ARGUMENT, constant)):
                return None
            axes[node] = axis
            for other, theirs in self._links[node]:
                if axis not in theirs:
                    return None
                if (their_axis := theirs[axis]) is not None:
                    pending.append((other, their_axis))
        return axes


def _axes_in_argument(node: Node, index: int) -> Mapping[int, int | None]:
    """For each axis that the operation treats apart: the argument's, or None if it has none."""
    op, arg, same = node.op, node.args[index], {axis: axis for axis in range(node.ndim)}
    if isinstance(op, Elementwise | Alias):
        return same
    if op is broadcast:
        return {n: n if arg.shape[n] == node.shape[n] else None for n in same}
    if op is permute:
        return dict(enumerate(node.attr))
    if op is reshape:  # two axes hold the same groups if as many elements come before each
        theirs = _long_axes(arg.shape)
        return {
            n: theirs[before] for before, n in _long_axes(node.shape).items() if before in theirs
        }
    if isinstance(op, Reduce):  # with a later axis cut, it might add in another order
        return {n: n for n in range(min(node.attr))}
    if op in (cumsum, slice_, concat):
        return {n: n for n in same if n != (node.attr if op is concat else node.attr[0])}
    if op is take:
        return {n: None if index else n + 1 for n in same}
    if op is put:
        return {n: None if index else n - 1 for n in same if n}
    return {}


def _long_axes(shape: Shape) -> dict[int, int]:
    """The axes of more than one element, by the product of the lengths before them."""
    return {math.prod(shape[:axis]): axis for axis, length in enumerate(shape) if length > 1}
