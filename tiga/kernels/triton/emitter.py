"""Triton for the nodes of a tile of rows or edges.

A view becomes index arithmetic. That addresses memory if the view is of an input, and otherwise
moves a computed value between threads.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tiga.compiler.ir import Node, ordered
from tiga.compiler.ops.elementwise import BOOL, INT64, Elementwise, add, cast, eq
from tiga.compiler.ops.lookups import put, take
from tiga.compiler.ops.reductions import Reduce, cumsum, identity_of, widest
from tiga.compiler.ops.views import broadcast, concat, constant, permute, reshape, slice_
from tiga.dtypes import Shape
from tiga.kernels.triton.tiles import ONE, Place, Value, Writer, along, frame_of, scaled

Position = int | str | None
"""Where to read along a node's axis: all along an axis of the frame, at an expression, or at 0."""
Index = Sequence[Position]

_INT32 = np.dtype(np.int32)
_LONGEST_MOVE = 512  # elements; its code grows with their square, so more are computed anew


class Emitter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.values: ChainMap[Node, Value] = ChainMap()
        self._moved: ChainMap[tuple[Node, tuple[Position, ...], Shape], Value] = ChainMap()
        self.places: dict[Node, Place] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside is forgotten afterwards."""
        self.values, self._moved = self.values.new_child(), self._moved.new_child()
        yield
        self.values, self._moved = self.values.parents, self._moved.parents

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        with super().block(head), self.scope():
            yield

    def operands(self, node: Node) -> Sequence[Node]:
        """What `compute` reads of `node`."""
        return node.args[1:] if node.op is take else node.args

    def needed(self, roots: Sequence[Node]) -> list[Node]:
        """What has yet to be computed for `roots`, arguments first."""
        reached = set(roots)
        for node in reversed(nodes := ordered(roots, self.values.__contains__)):
            if node in reached and node not in self.values:
                reached.update(self.operands(node))
        return [node for node in nodes if node in reached and node not in self.values]

    def evaluate(self, roots: Sequence[Node]) -> list[Value]:
        for node in self.needed(roots):  # in order, because recursion would limit the depth
            if node.args and not node.op.is_view:
                self.whole(node)
        return [self.whole(root) for root in roots]

    def value_of(self, node: Node) -> Value:
        return self.evaluate([node])[0]

    def whole(self, node: Node) -> Value:
        if node not in self.values:
            self.values[node] = self.compute(node)
        return self.values[node]

    def compute(self, node: Node) -> Value:
        frame = frame_of(node.shape)
        if node in self.places:
            return self.load(self.places[node], node.shape)
        if node.op is constant:
            return self.full(node.attr, ONE, node.dtype)
        if _regroups(node) and self._stored(node) is None:
            return self._regrouped(node)
        if node.op.is_view:
            return self.read(node, natural(node.shape), frame)
        if isinstance(node.op, Reduce):
            return self._reduction(node, node.op)
        if node.op is cumsum:
            return self._cumsum(node)
        if node.op is concat:
            return self._concat(node)
        if node.op is take:
            return self._taken(node)
        if node.op is put:
            return self._put(node)
        return self.apply(node.op, node.dtype, *map(self.whole, node.args))

    def read(self, node: Node, index: Index, frame: Shape) -> Value:
        """The elements of `node` at `index`. A position out of range gives anything at all."""
        while node.op.is_view and not _regroups(node):
            node, index = node.args[0], _index_in_base(node, index, frame)
        if node.op is constant:
            return self.whole(node)
        place, is_plain = self._stored(node), not any(isinstance(each, str) for each in index)
        if is_plain and not (place and _regroups(node)):
            return self._arranged(self.whole(node), node.shape, index, frame)
        if place:
            at = self._flat(node.shape, index, frame).parts[0]
            return self.load_at(
                place, node.size, frame, at, [f"({at} >= 0) & ({at} < {node.size})"]
            )
        if (key := (node, tuple(index), frame)) not in self._moved:
            if node.op is cast or (isinstance(node.op, Elementwise) and node.size > _LONGEST_MOVE):
                args = (self.read(arg, index, frame) for arg in node.args)
                self._moved[key] = self.apply(node.op, node.dtype, *args)
            else:
                self._moved[key] = self._gathered(node, index, frame)
        return self._moved[key]

    def _stored(self, node: Node) -> Place | None:
        while node.op is reshape:
            node = node.args[0]
        return self.places.get(node)

    def _arranged(self, value: Value, shape: Shape, index: Index, frame: Shape) -> Value:
        """`value` with its axes at other places of a frame."""
        kept = [position for position, length in zip(index, shape, strict=True) if length != 1]
        targets = [position for position in kept if isinstance(position, int)]
        if len(value.shape) == 2 or targets == list(range(len(frame))):
            return value
        value = self.reshape(value, value.shape + (1,) * (2 + len(targets) - len(value.shape)))
        order = (0, 1, *(2 + targets.index(target) for target in sorted(targets)))
        if targets != sorted(targets):
            moved = tuple(value.shape[axis] for axis in order)
            value = self.each(f"tl.permute({{}}, {order})", value, moved)
        lengths = iter(value.shape[2:])
        new = tuple(next(lengths) if axis in targets else 1 for axis in range(len(frame)))
        spread = ", ".join(":" if axis in targets else "None" for axis in range(len(frame)))
        return self.each(f"{{}}[:, :, {spread}]", value, value.lead + new)

    def _flat(self, shape: Shape, index: Index, frame: Shape) -> Value:
        """The position in an array of `shape`, for each element of the frame."""
        terms = [
            scaled(_code(position, frame), math.prod(shape[axis + 1 :]))
            for axis, position in enumerate(index)
            if position is not None
        ]
        zeros = f"tl.full({ONE + frame}, 0, tl.int32)"
        return self.let(" + ".join([zeros, *terms]), ONE + frame, _INT32)

    def _gathered(self, node: Node, index: Index, frame: Shape) -> Value:
        value, own = self.whole(node), frame_of(node.shape)
        if math.prod(value.shape[2:]) == 1:
            return self.reshape(value, value.lead)
        lead, size, count = value.lead, math.prod(own), math.prod(frame)
        kept = [position for position, n in zip(index, node.shape, strict=True) if n != 1]
        at = self.each(f"{{}} & {size - 1}", self._flat(own, kept, frame))  # never out of range
        # Triton 3.6 fails to compile a gather whose result is longer than its source.
        turns = max(count // size, 1)
        at = self.reshape(at, (*ONE, turns, count // turns))
        at = self.spread(at, lead + at.shape[2:])
        value = self.reshape(self.spread(value, lead + own), (*lead, 1, size))
        value = self.spread(value, (*lead, turns, size))
        code = f"tl.gather({{}}, {at.parts[0]}, 3)"
        if node.dtype == BOOL:
            code = f"tl.gather({{}}.to(tl.int32), {at.parts[0]}, 3) != 0"
        return self.reshape(self.each(code, value, at.shape), lead + frame)

    def _regrouped(self, node: Node) -> Value:
        (base,), frame = node.args, frame_of(node.shape)
        if not node.size:
            return self.full(0, ONE, node.dtype)
        if math.prod(frame) == math.prod(frame_of(base.shape)) and all(
            math.prod(frame_of(shape)[1:]) == math.prod([n for n in shape if n != 1][1:])
            for shape in (node.shape, base.shape)
        ):  # all padding is at the end, before and after
            value = self.whole(base)
            value = self.spread(value, value.lead + frame_of(base.shape))
            return self.reshape(value, value.lead + frame)
        flat = self._flat(node.shape, natural(node.shape), frame).parts[0]
        index = [
            None if length == 1 else f"({flat} // {math.prod(base.shape[axis + 1 :])} % {length})"
            for axis, length in enumerate(base.shape)
        ]
        return self.read(base, index, frame)

    def _reduction(self, node: Node, reduce: Reduce) -> Value:
        (x,) = node.args
        axes = [frame_axis(x.shape, axis) for axis in node.attr]
        value = self.unpadded(self.whole(x), x.shape, axes, identity_of(reduce.combine, x.dtype))
        for axis in reversed(axes):
            value = self.reduce(reduce, value, 2 + axis)
        return self.reshape(value, value.lead + frame_of(node.shape))

    def _cumsum(self, node: Node) -> Value:
        (x,), (axis, reverse) = node.args, node.attr
        if x.shape[axis] == 1:
            return self.whole(x)
        axis = frame_axis(x.shape, axis)
        value = self.convert(self.unpadded(self.whole(x), x.shape, [axis], 0), widest(x.dtype))
        return self.convert(self.each(f"running_sum({{}}, {2 + axis}, {reverse})", value), x.dtype)

    def _taken(self, node: Node) -> Value:
        """Every lane's index is in range, whether or not the lane has an edge."""
        table, index = node.args[0], self.whole(node.args[1])
        place = self._stored(table)
        assert place
        if place.index:  # each row has a table of its own
            first = self.each(f"{{}} * {table.shape[0]}", place.index)
            index = self.apply(add, INT64, first, index)
        return self.load(replace(place, index=index), node.shape)

    def _put(self, node: Node) -> Value:
        frame, index = frame_of(node.shape), natural(node.shape)
        row = self.read(node.args[0], index[1:], frame)
        if index[0] is None:
            return row
        position = self.let(_code(index[0], frame), _only(frame, node.shape, 0), _INT32)
        return self.masked(row, self.apply(eq, BOOL, position, self.whole(node.args[1])), 0)

    def _concat(self, node: Node) -> Value:
        frame, index, axis = frame_of(node.shape), natural(node.shape), node.attr
        position, start, result = _code(index[axis], frame), 0, None
        for part in node.args:
            if length := part.shape[axis]:
                index[axis] = None if length == 1 else f"({position} - {start})"
                value = self.read(part, index, frame)
                if result:
                    reached = self.let(
                        f"{position} >= {start}", _only(frame, node.shape, axis), BOOL
                    )
                    value = self.choose(reached, value, result)
                result, start = value, start + length
        return result or self.full(0, ONE, node.dtype)


def frame_axis(shape: Shape, axis: int) -> int:
    return sum(length != 1 for length in shape[:axis])


def natural(shape: Shape) -> list[Position]:
    return [None if length == 1 else frame_axis(shape, axis) for axis, length in enumerate(shape)]


def _only(frame: Shape, shape: Shape, axis: int) -> Shape:
    """The shape of the positions along one axis."""
    return ONE + tuple(n if i == frame_axis(shape, axis) else 1 for i, n in enumerate(frame))


def _code(position: Position, frame: Shape) -> str:
    return along(frame, position) if isinstance(position, int) else position or "0"


def _regroups(node: Node) -> bool:
    """Whether it is a reshape that does more than move axes of length 1."""
    return node.op is reshape and (
        [n for n in node.shape if n != 1] != [n for n in node.args[0].shape if n != 1]
    )


def _index_in_base(view: Node, index: Index, frame: Shape) -> Index:
    shape = view.args[0].shape
    if view.op is broadcast:
        return [None if length == 1 else i for i, length in zip(index, shape, strict=True)]
    if view.op is permute:
        return [index[view.attr.index(axis)] for axis in range(len(shape))]
    if view.op is slice_:
        axis, chosen = view.attr
        moved = f"({chosen.start} + {scaled(_code(index[axis], frame), chosen.step)})"
        return [*index[:axis], None if shape[axis] == 1 else moved, *index[axis + 1 :]]
    long = (i for i, length in zip(index, view.shape, strict=True) if length != 1)
    return [None if length == 1 else next(long) for length in shape]
