"""Operations that combine elements along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tiga.compiler.ir import TRACED_ROWS, Node, Op
from tiga.compiler.ops.elementwise import (
    FLOAT32,
    FLOAT64,
    INT64,
    Elementwise,
    add,
    cast,
    common_dtype,
    conj,
    div,
    eq,
    maximum,
    minimum,
    mul,
    ne,
    where,
)
from tiga.compiler.ops.views import (
    broadcast,
    constant,
    extend,
    positions,
    reshape,
    swap_last_axes,
)
from tiga.dtypes import HALVES, Array, NumpyDType, Shape, category


def accumulator(dtype: NumpyDType) -> NumpyDType:
    """The type in which a few values of `dtype` are added."""
    return FLOAT32 if dtype.char in HALVES else INT64 if category(dtype) == "b" else dtype


def widest(dtype: NumpyDType) -> NumpyDType:
    """The type in which very many values of `dtype` are added."""
    return np.promote_types(dtype, FLOAT64) if category(dtype) in "fc" else dtype


def identity_of(combine: Op, dtype: NumpyDType) -> float:
    if combine is add:
        return 0
    if category(dtype) == "i":
        return int(np.iinfo(dtype).min if combine is maximum else np.iinfo(dtype).max)
    if category(dtype) == "b":
        return combine is minimum
    return -math.inf if combine is maximum else math.inf


class Reduce(Op):
    """The reduced axes stay, with length 1."""

    def __init__(self, name: str, combine: Elementwise, ufunc: np.ufunc) -> None:
        super().__init__(name)
        self.combine, self.ufunc = combine, ufunc

    def __call__(self, x: Node, axes: Sequence[int]) -> Node:
        axes = tuple(
            sorted(a for a in normalize_axis_tuple(tuple(axes), x.ndim) if x.shape[a] != 1)
        )
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
        if self.combine is not add:
            if category(x.dtype) == "c" or any(x.shape[axis] == 0 for axis in axes):
                error = TypeError if category(x.dtype) == "c" else ValueError
                raise error(f"{self.name} over axes {axes} is not defined for a {x}")
            return Node(self, (x,), shape, x.dtype, axes) if axes else x
        x = cast(x, INT64) if category(x.dtype) in "bi" else x
        if not axes:
            return x
        wide = cast(x, accumulator(x.dtype))
        return cast(Node(self, (wide,), shape, wide.dtype, axes), x.dtype)

    def meaning(self, node: Node, *args: Array) -> Array:
        axes = tuple(axis + 1 for axis in node.attr)
        total: Array = self.ufunc.reduce(args[0], axes, widest(node.dtype), keepdims=True)
        return total.astype(node.dtype)

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        x = node.args[0]
        if self.combine is add:
            return broadcast(cotangent, x.shape)
        chosen = is_chosen(x, node)
        return where(chosen, div(cotangent, sum_(chosen, node.attr)), 0)

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return bool(node.attr[0] >= axes)

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        return Node(self, args, node.shape[axes:], node.dtype, tuple(a - axes for a in node.attr))


class Cumsum(Op):
    def __call__(self, x: Node, axis: int, reverse: bool = False) -> Node:
        axis = normalize_axis_index(axis, x.ndim)
        x = cast(x, INT64) if category(x.dtype) in "bi" else x
        return Node(self, (x,), x.shape, x.dtype, (axis, reverse))

    def meaning(self, node: Node, *args: Array) -> Array:
        axis, reverse = node.attr
        flipped = (axis + 1,) if reverse else ()
        running = np.flip(args[0], flipped).cumsum(axis + 1, widest(node.dtype))
        return np.flip(running, flipped).astype(node.dtype)

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        return cumsum(cotangent, node.attr[0], not node.attr[1])

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return bool(node.attr[0] >= axes)

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        return cumsum(args[0], node.attr[0] - axes, node.attr[1])


class Matmul(Op):
    """The product of two matrices."""

    def __call__(self, a: Node, b: Node) -> Node:
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
            raise ValueError(f"matmul needs (m, k) and (k, n) matrices, not a {a} and a {b}")
        dtype = common_dtype([a, b])
        if category(dtype) == "b":
            raise TypeError(f"matmul is not defined for a {a} and a {b}")
        return Node(self, (cast(a, dtype), cast(b, dtype)), (a.shape[0], b.shape[1]), dtype)

    def meaning(self, node: Node, *args: Array) -> Array:
        product: Array = np.matmul(args[0], args[1], dtype=accumulator(node.dtype))
        return product.astype(node.dtype, copy=False)

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        adjoint = swap_last_axes(conj(node.args[1 - index]))
        return matmul(cotangent, adjoint) if index == 0 else matmul(adjoint, cotangent)

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return node.shape[0] == TRACED_ROWS  # anywhere else, BLAS is faster than fusing

    def is_shared(self, node: Node, axes: int, index: int) -> bool:
        return index == 1

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        return contract(*args)


sum_ = Reduce("sum", add, np.add)
max_ = Reduce("max", maximum, np.maximum)
min_ = Reduce("min", minimum, np.minimum)
cumsum = Cumsum("cumsum")
matmul = Matmul("matmul")
broadcast.adjoint = sum_


def is_chosen(x: Node, extreme: Node) -> Node:
    """Where `x` is what a minimum or maximum returned, which is NaN if `x` has one."""
    same = eq(x, extreme)
    return maximum(same, ne(x, x)) if category(x.dtype) == "f" else same


def without_axes(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def first_position(x: Node, extreme: Reduce, axis: int) -> Node:
    """Where along `axis` the first minimum or maximum is."""
    index = extend(positions(x.shape[axis]), x.ndim - axis)
    return min_(where(is_chosen(x, extreme(x, [axis])), index, x.shape[axis]), [axis])


def contract(a: Node, b: Node) -> Node:
    """`a @ b` with NumPy's rules for vectors and batches, as a product and a sum.

    It fuses into a kernel, where the matrices of one edge are too small for BLAS.
    """
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul cannot contract a {a} with a {b}")
    dtype = common_dtype([a, b])
    left, right = (cast(x, accumulator(dtype)) for x in (a, b))
    if b.ndim > 1:
        left = extend(left, a.ndim + 1)
        if a.ndim > 1 and b.ndim > 2:
            right = reshape(right, (*b.shape[:-2], 1, *b.shape[-2:]))
    terms = mul(left, right)
    axis = terms.ndim - min(b.ndim, 2)
    if terms.shape[axis] == 0:
        return constant(0, without_axes(terms.shape, [axis]), dtype)
    return cast(reshape(sum_(terms, [axis]), without_axes(terms.shape, [axis])), dtype)
