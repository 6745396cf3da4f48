"""Constants, and operations that only rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tiga.compiler.ir import Node, Op, row_axes
from tiga.dtypes import CPU, Array, Device, NumpyDType, Shape

Scalar = bool | int | float | complex


class Constant(Op):
    """One value at every position."""

    def __call__(self, value: Scalar, shape: Shape, dtype: NumpyDType) -> Node:
        if dtype.kind in "iu":
            count = 1 << 8 * dtype.itemsize
            least = -count // 2 if dtype.kind == "i" else 0
            if isinstance(value, complex) or not least <= value < least + count:
                raise ValueError(f"{value} does not fit in {dtype}")
            value = int(value)
        elif dtype.kind != "c" and isinstance(value, complex):
            raise TypeError(f"{value} does not fit in {dtype}")
        return Node(self, (), shape, dtype, bool(value) if dtype.kind == "b" else value)

    def element(self, node: Node) -> Array:
        with np.errstate(over="ignore"):
            return np.array(node.attr, node.dtype)

    def meaning(self, node: Node, *args: Array) -> Array:
        return np.broadcast_to(self.element(node), (1, *node.shape))

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return True


class Positions(Op):
    """0, 1, 2 and so on."""

    def __call__(self, length: int) -> Node:
        return Node(self, (), (length,), np.dtype(np.int64))

    def meaning(self, node: Node, *args: Array) -> Array:
        return np.arange(node.size)[None]


class View(Op):
    is_view = True

    def build(self, x: Node, shape: Shape, attr: object = None) -> Node:
        if x.op is constant and not x.traced:
            return constant(x.attr, shape, x.dtype)
        return Node(self, (x,), shape, x.dtype, attr)


class Reshape(View):
    def __call__(self, x: Node, shape: Sequence[int]) -> Node:
        asked = shape = tuple(shape)
        if shape.count(-1) == 1 and (rest := -math.prod(shape)) > 0:
            shape = tuple(x.size // rest if length == -1 else length for length in shape)
        if min(shape, default=0) < 0 or math.prod(shape) != x.size:
            raise ValueError(f"cannot reshape a {x} to {asked}")
        return x if shape == x.shape else self.build(x, shape)

    def meaning(self, node: Node, *args: Array) -> Array:
        return args[0].reshape(len(args[0]), *node.shape)

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        return reshape(cotangent, node.args[0].shape)

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return row_axes(node.args[0].shape, math.prod(node.shape[:axes])) is not None

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        return reshape(args[0], node.shape[axes:])


class Permute(View):
    def __call__(self, x: Node, order: Sequence[int]) -> Node:
        if len(order) != x.ndim:
            raise ValueError(f"{tuple(order)} does not name each axis of a {x} once")
        order = normalize_axis_tuple(tuple(order), x.ndim)
        shape = tuple(x.shape[axis] for axis in order)
        long_axes = [axis for axis in order if x.shape[axis] != 1]
        return reshape(x, shape) if long_axes == sorted(long_axes) else self.build(x, shape, order)

    def meaning(self, node: Node, *args: Array) -> Array:
        return args[0].transpose(0, *(axis + 1 for axis in node.attr))

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        return permute(cotangent, [node.attr.index(axis) for axis in range(node.ndim)])

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return bool(node.attr[:axes] == tuple(range(axes)))

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        return permute(args[0], [axis - axes for axis in node.attr[axes:]])


class Broadcast(View):
    """The argument has as many axes as the result."""

    adjoint: Callable[[Node, Sequence[int]], Node]  # the sum, which is built on views and sets it

    def __call__(self, x: Node, shape: Sequence[int]) -> Node:
        shape = tuple(shape)
        if shape == x.shape:
            return x
        padded = (1,) * (len(shape) - x.ndim) + x.shape
        if len(padded) != len(shape) or any(
            new < 0 or old not in (1, new) for old, new in zip(padded, shape, strict=True)
        ):
            raise ValueError(f"cannot broadcast a {x} to {shape}")
        x = reshape(x, padded)
        return x if shape == padded else self.build(x, shape)

    def meaning(self, node: Node, *args: Array) -> Array:
        return np.broadcast_to(args[0], (len(args[0]), *node.shape))

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        before = node.args[0].shape
        return self.adjoint(cotangent, [a for a in range(node.ndim) if before[a] != node.shape[a]])

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return node.args[0].shape[:axes] in (node.shape[:axes], (1,) * axes)

    def is_shared(self, node: Node, axes: int, index: int) -> bool:
        return node.args[0].shape[:axes] != node.shape[:axes]

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        return broadcast(reshape(args[0], node.args[0].shape[axes:]), node.shape[axes:])


class Slice(View):
    """The positions in a range, along one axis."""

    def __call__(self, x: Node, axis: int, chosen: range) -> Node:
        if chosen == range(x.shape[axis]):
            return x
        if len(chosen) < 2:
            chosen = range(chosen.start, chosen.start + 1) if chosen else range(0)
        return self.build(x, with_length(x.shape, axis, len(chosen)), (axis, chosen))

    def meaning(self, node: Node, *args: Array) -> Array:
        axis, chosen = node.attr
        return args[0].take(np.array(chosen, np.int64), axis + 1)

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        axis, chosen = node.attr
        if not chosen:
            return pad(cotangent, axis, 0, node.args[0].shape[axis])  # it may be a collective
        if chosen.step < 0:
            chosen, cotangent = chosen[::-1], flip(cotangent, axis)
        if chosen.step > 1:
            apart = reshape(cotangent, (*node.shape[: axis + 1], 1, *node.shape[axis + 1 :]))
            apart = pad(apart, axis + 1, 0, chosen.step - 1)
            apart = reshape(apart, with_length(node.shape, axis, len(chosen) * chosen.step))
            cotangent = slice_(apart, axis, range(chosen[-1] - chosen[0] + 1))
        return pad(cotangent, axis, chosen[0], node.args[0].shape[axis] - chosen[-1] - 1)

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return bool(node.attr[0] >= axes)

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        return slice_(args[0], node.attr[0] - axes, node.attr[1])


class Concat(Op):
    """Parts of one dtype, end to end."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # Adding the lengths up anew for each part's gradient would be quadratic.
        self._bounds: WeakKeyDictionary[Node, list[int]] = WeakKeyDictionary()

    def __call__(self, parts: Sequence[Node], axis: int) -> Node:
        first, shape = parts[0], joined_shape(parts, axis)
        if any(part.dtype != first.dtype for part in parts):
            raise TypeError("the parts to join need a cast to one dtype")
        axis = normalize_axis_index(axis, first.ndim)
        return first if len(parts) == 1 else Node(self, tuple(parts), shape, first.dtype, axis)

    def meaning(self, node: Node, *args: Array) -> Array:
        rows = max(map(len, args))
        parts = [np.broadcast_to(part, (rows, *part.shape[1:])) for part in args]
        return np.concatenate(parts, node.attr + 1)

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        if node not in self._bounds:
            self._bounds[node] = [0, *accumulate(part.shape[node.attr] for part in node.args)]
        return slice_(cotangent, node.attr, range(*self._bounds[node][index : index + 2]))

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return bool(node.attr >= axes)

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        return concat(args, node.attr - axes)


class Alias(View):
    """The same value, marked for autograd."""

    def __call__(self, x: Node) -> Node:
        return Node(self, (x,), x.shape, x.dtype)

    def meaning(self, node: Node, *args: Array) -> Array:
        return args[0]

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node | None:
        return cotangent

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return self is not checkpoint

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        return self(args[0])


class Transfer(Op):
    """The same value on another device."""

    moves = True

    def __call__(self, x: Node, device: Device) -> Node:
        return Node(self, (x,), x.shape, x.dtype, str(device), device)

    def meaning(self, node: Node, *args: Array) -> Array:
        return args[0]

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        return transfer(cotangent, node.args[0].device or CPU)


constant = Constant("constant")
positions = Positions("positions")
reshape = Reshape("reshape")
permute = Permute("permute")
broadcast = Broadcast("broadcast")
slice_ = Slice("slice")
concat = Concat("concat")
transfer = Transfer("transfer")
alias = Alias("alias")
detach = Alias("detach", differentiable=False)
checkpoint = Alias("checkpoint")


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def joined_shape(parts: Sequence[Node], axis: int) -> Shape:
    first = parts[0]
    axis = normalize_axis_index(axis, first.ndim)
    others = with_length(first.shape, axis, 0)
    for part in parts:
        if part.ndim != first.ndim or with_length(part.shape, axis, 0) != others:
            raise ValueError(f"cannot join a {first} and a {part} along axis {axis}")
    return with_length(first.shape, axis, sum(part.shape[axis] for part in parts))


def full_like(x: Node, value: Scalar) -> Node:
    return constant(value, x.shape, x.dtype)


def flip(x: Node, axis: int) -> Node:
    return slice_(x, axis, range(x.shape[axis])[::-1])


def pad(x: Node, axis: int, before: int, after: int) -> Node:
    head, tail = (constant(0, with_length(x.shape, axis, n), x.dtype) for n in (before, after))
    return concat([head] * bool(before) + [x] + [tail] * bool(after), axis)


def swap_last_axes(x: Node) -> Node:
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def extend(x: Node, ndim: int) -> Node:
    """`x` with axes of length 1 at the end, so that it broadcasts along the features."""
    return reshape(x, x.shape + (1,) * (ndim - x.ndim))
