"""Finding the matrix products in a kernel, so that a back end can run them on many edges at once.

The IR has them as a broadcast product and a sum, which would take a matrix for every edge. That
form needs no rules of its own, and its gradients have it too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tiga.compiler.ir import Node
from tiga.compiler.ops.elementwise import FLOAT32, FLOAT64, add, cast, mul
from tiga.compiler.ops.reductions import sum_
from tiga.compiler.ops.views import broadcast, reshape, with_length
from tiga.dtypes import category

_SMALLEST_MATRIX = 128  # elements; with fewer, an edge's own loops are as fast
_LONGEST_AXIS = 4096  # a longer sum is no layer's, and is added in double precision


@dataclass(frozen=True, eq=False)
class Product:
    """Each edge's `count` vectors, times a matrix that all edges share."""

    vectors: Node
    matrix: Node
    summed: int  # axes of the matrix; along any others it only repeats
    kept: int

    @property
    def depth(self) -> int:
        return self.matrix.shape[self.summed]

    @property
    def width(self) -> int:
        return self.matrix.shape[self.kept]

    @property
    def count(self) -> int:
        return self.vectors.size // self.depth


@dataclass(frozen=True, eq=False)
class OuterProduct:
    """The sum of `count` columns times as many rows, as in the gradient of a product's matrix."""

    terms: Node
    columns: Node
    rows: Node
    count: int
    has_rows_first: bool  # as the factors were written; a gradient puts the cotangent first


def product(node: Node, is_shared: Callable[[Node], bool]) -> Product | None:
    """`node` as a product, if it is one."""
    if node.op is not sum_ or len(node.attr) != 1 or is_shared(node):
        return None
    (terms,), (summed,) = node.args, node.attr
    *leading, first, last = _matrix_axes(terms) or (-1, -1)
    if summed not in (first, last):
        return None
    kept = first + last - summed
    for repeated, matrix in (terms.args, terms.args[::-1]):
        own = matrix.args[0].shape if matrix.op is broadcast else matrix.shape
        is_one_matrix = is_shared(matrix) and all(own[axis] == 1 for axis in leading)
        if is_one_matrix and (vectors := _repeated_along(repeated, kept)):
            return Product(vectors, matrix, summed, kept)
    return None


def outer_products(node: Node, summed: tuple[int, ...] = ()) -> list[OuterProduct]:
    """The outer products that `node` is the sum of, if it is nothing else."""
    if axes := _matrix_axes(node):
        for first, second in (node.args, node.args[::-1]):
            columns, rows = _repeated_along(first, axes[-1]), _repeated_along(second, axes[-2])
            if columns and rows and axes[:-2] == summed:
                count = math.prod(node.shape[axis] for axis in summed)
                return [OuterProduct(node, columns, rows, count, second is node.args[0])]
    if summed:
        return []
    if node.op is sum_:
        return outer_products(node.args[0], node.attr)
    if node.op is reshape or (node.op is cast and category(node.dtype) == "f"):
        return outer_products(node.args[0])
    if node.op is add:
        left, right = map(outer_products, node.args)
        return left + right if left and right else []
    return []


def _matrix_axes(node: Node) -> tuple[int, ...]:
    """The long axes of a multiplication whose last two are a matrix's; otherwise none."""
    axes = tuple(axis for axis, length in enumerate(node.shape) if length != 1)
    if node.op is not mul or node.dtype not in (FLOAT32, FLOAT64) or len(axes) < 2:
        return ()
    height, width = (node.shape[axis] for axis in axes[-2:])
    if height * width < _SMALLEST_MATRIX:
        return ()
    count = node.size // (height * width)
    return axes if count and max(count, height, width) <= _LONGEST_AXIS else ()


def _repeated_along(node: Node, axis: int) -> Node | None:
    is_repeat = node.op is broadcast and node.args[0].shape == with_length(node.shape, axis, 1)
    return node.args[0] if is_repeat else None
