"""Operations whose pattern of access is data: gather, the segment reductions, and ranking."""

from __future__ import annotations

import numpy as np

from tiga.compiler.ir import Node, Op
from tiga.compiler.ops.elementwise import INT64, add, cast, div, maximum, where
from tiga.compiler.ops.lookups import BoundsError, in_range, take
from tiga.compiler.ops.reductions import (
    Reduce,
    accumulator,
    identity_of,
    is_chosen,
    max_,
    min_,
    sum_,
    widest,
)
from tiga.dtypes import Array, category


def check_bounds(index: Array, rows: int, what: str) -> None:
    if index.size and not 0 <= index.min() <= index.max() < rows:
        bad = index[(index < 0) | (index >= rows)][0]
        raise BoundsError(f"{what}: index {bad} is outside the range [0, {rows})")


def _check_operands(name: str, x: Node, index: Node) -> None:
    if index.dtype.kind != "i" or index.dtype.itemsize < 4:
        raise TypeError(f"{name} of a {x} needs an int32 or int64 index, not a {index}")
    if x.ndim == 0 or index.ndim != 1:
        raise ValueError(f"{name} needs rows and a vector of indices, not a {x} and a {index}")


class Gather(Op):
    def __call__(self, x: Node, index: Node) -> Node:
        _check_operands(self.name, x, index)
        if index.size and not x.shape[0]:
            raise BoundsError(f"gather: a {x} has no rows for a {index} to choose")
        return Node(self, (x, index), index.shape + x.shape[1:], x.dtype)

    def meaning(self, node: Node, *args: Array) -> Array:
        return np.asarray(args[0].take(args[1][0], axis=1))

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        return segment_sum(cotangent, node.args[1], node.args[0].shape[0])

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return node.traced  # anywhere else, the table need not fit in memory

    def is_shared(self, node: Node, axes: int, index: int) -> bool:
        return index == 0

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        table, index = args
        return take(table, in_range(index, table.shape[0], "gather: index"))


class Segment(Op):
    """Reduces the rows that have the same index. A segment without rows is the identity."""

    def __init__(self, reduce: Reduce) -> None:
        super().__init__(f"segment_{reduce.name}")
        self.reduce = reduce

    def __call__(self, x: Node, index: Node, count: int) -> Node:
        _check_operands(self.name, x, index)
        if index.shape[0] != x.shape[0]:
            raise ValueError(f"{self.name} needs an index for each row of a {x}, not a {index}")
        if index.size and not count:
            raise BoundsError(f"{self.name}: there is no segment for the rows of a {x}")
        if category(x.dtype) == "c" and self.reduce.combine is not add:
            raise TypeError(f"{self.name} is not defined for a {x}")
        wide = cast(x, accumulator(x.dtype)) if self.reduce.combine is add else x
        result = Node(self, (wide, index), (count, *x.shape[1:]), wide.dtype)
        return cast(result, x.dtype) if category(x.dtype) == "f" else result

    def meaning(self, node: Node, *args: Array) -> Array:
        identity = identity_of(self.reduce.combine, node.dtype)
        result = np.full(node.shape, identity, widest(node.dtype))
        self.reduce.ufunc.at(result, args[1][0], args[0][0])
        return result[None].astype(node.dtype)

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        x, segments = node.args
        if self.reduce.combine is add:
            return gather(cotangent, segments)
        chosen = is_chosen(x, gather(node, segments))
        ties = maximum(segment_sum(chosen, segments, node.shape[0]), 1)
        return where(chosen, gather(div(cotangent, ties), segments), 0)


class Rank(Op):
    """The positions of the `k` largest or smallest elements of the last axis, best first.

    Equal elements keep their order, and NaN counts as larger than any number.
    """

    def __call__(self, x: Node, k: int, largest: bool) -> Node:
        if category(x.dtype) == "c":
            raise TypeError(f"topk is not defined for a {x}")
        if x.ndim == 0 or not 0 <= k <= x.shape[-1]:
            raise ValueError(f"a {x} has no top {k}")
        return Node(self, (x,), (*x.shape[:-1], k), INT64, largest)

    def keys(self, node: Node, values: Array) -> Array:
        """int64 keys whose ascending order is the wanted one."""
        if category(values.dtype) == "f":
            numbers = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0)
            bits = numbers.view(np.int64)
            keys: Array = bits ^ (bits >> 63 & np.iinfo(np.int64).max)
        else:
            keys = values.astype(np.int64)
        return ~keys if node.attr else keys

    def meaning(self, node: Node, *args: Array) -> Array:
        return np.argsort(self.keys(node, args[0]), kind="stable")[..., : node.shape[-1]]


gather = Gather("gather")
segment_sum = Segment(sum_)
segment_max = Segment(max_)
segment_min = Segment(min_)
rank = Rank("topk")
