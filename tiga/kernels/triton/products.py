"""The matrix products of a layer in an edge function, as `tl.dot` over all the edges of a tile.

The IR has them as a broadcast product and a sum, which would take a matrix for every edge.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tiga.compiler.ir import ARGUMENT, Node, ordered
from tiga.compiler.kernel import PARAM, Total
from tiga.compiler.ops.elementwise import BOOL, FLOAT32, FLOAT64, add, cast, mul
from tiga.compiler.ops.reductions import sum_
from tiga.compiler.ops.views import broadcast, reshape
from tiga.dtypes import Shape, category
from tiga.kernels.triton.emitter import Emitter, Position
from tiga.kernels.triton.tiles import ONE, Place, Value, along, frame_of, padded

SHORTEST = 16  # of the axis that `tl.dot` sums over
_LARGEST_SLAB = 4096  # elements of a matrix in shared memory at once


@dataclass(frozen=True)
class _Product:
    vector: Node
    matrix: Node
    summed: int  # axes of the matrix
    kept: int


def _matrix_axes(node: Node) -> list[int] | None:
    axes = [axis for axis, length in enumerate(node.shape) if length != 1]
    is_large = len(axes) == 2 and all(padded(node.shape[axis]) >= SHORTEST for axis in axes)
    return axes if node.op is mul and node.dtype in (FLOAT32, FLOAT64) and is_large else None


def _vector(node: Node, repeated: int) -> Node | None:
    return node.args[0] if node.op is broadcast and node.args[0].shape[repeated] == 1 else None


def product(node: Node) -> _Product | None:
    """`node` as a vector times a matrix that all edges share, if it is that."""
    if node.op is not sum_ or len(node.attr) != 1 or not (axes := _matrix_axes(node.args[0])):
        return None
    (kept,), factors = set(axes) - set(node.attr), node.args[0].args
    for repeated, matrix in (factors, factors[::-1]):
        is_shared = all(x.attr == PARAM for x in ordered([matrix]) if x.op is ARGUMENT)
        if is_shared and (vector := _vector(repeated, kept)):
            return _Product(vector, matrix, node.attr[0], kept)
    return None


def outer_products(total: Total) -> list[tuple[Node, Node]]:
    """The columns and rows whose products `total` adds up, if it is a matrix's gradient."""
    return _terms(total.value) if total.per_edge and total.reduce is sum_ else []


def _terms(node: Node) -> list[tuple[Node, Node]]:
    if node.op is reshape or (node.op is cast and category(node.dtype) == "f"):
        return _terms(node.args[0])
    if node.op is add:
        left, right = map(_terms, node.args)
        return left + right if left and right else []
    if axes := _matrix_axes(node):
        for first, second in (node.args, node.args[::-1]):
            if (column := _vector(first, axes[1])) and (row := _vector(second, axes[0])):
                return [(column, row)]
    return []


class ProductEmitter(Emitter):
    def operands(self, node: Node) -> Sequence[Node]:
        return [found.vector] if (found := product(node)) else super().operands(node)

    def compute(self, node: Node) -> Value:
        if (found := product(node)) is None:
            return super().compute(node)
        length, (width,) = found.vector.size, frame_of(node.shape)
        lead = self.whole(found.vector).lead
        result = self.full(0, (math.prod(lead), width), node.dtype)
        with self._slabs(found.vector, width) as (start, slab):
            index: list[Position] = [None] * found.matrix.ndim
            index[found.summed] = rows = f"({start} + {along((slab, width), 0)})"
            index[found.kept] = along((slab, width), 1)
            matrix = self.read(found.matrix, index, (slab, width))
            matrix = self.masked(matrix, self.let(f"{rows} < {length}", (*ONE, slab, 1), BOOL), 0)
            matrix = self.reshape(self.spread(matrix, (*ONE, slab, width)), (slab, width))
            vectors = self._stacked(found.vector, start, slab, lead)
            self.line(f"{result.parts[0]} = {_dot(vectors, matrix, result)}")
        return self.reshape(result, (*lead, width))

    def add_outer_product(self, total: Place, column: Node, row: Node, live: Value) -> None:
        """Add it for the `live` edges to a total in memory: it may be too large for registers."""
        self.evaluate([column, row])
        (width,) = frame_of(row.shape)
        rows = self._stacked(row, "0", width, live.lead, live)
        with self._slabs(column, width) as (start, slab):
            columns, frame = self._stacked(column, start, slab, live.lead, live), (slab, width)
            columns = self.each("tl.permute({}, (1, 0))", columns, columns.shape[::-1])
            part = self.let(_dot(columns, rows, self.full(0, frame, row.dtype)), frame, row.dtype)
            down, across = f"({start} + {along(frame, 0)})", along(frame, 1)
            valid = [f"({down} < {column.size})", f"({across} < {row.size})"]
            where = (total, column.size * row.size, frame, f"{down} * {row.size} + {across}", valid)
            part = self.convert(self.reshape(part, ONE + frame), total.dtype)
            self.store_at(*where, self.apply(add, total.dtype, self.load_at(*where), part))
        self.line("tl.debug_barrier()")  # another thread may add to the same element next

    @contextmanager
    def _slabs(self, vector: Node, width: int) -> Iterator[tuple[str, int]]:
        """Where each part of the vector starts, and its length."""
        slab = max(_LARGEST_SLAB // width, SHORTEST)
        if vector.size <= slab:
            yield "0", padded(vector.size)
            return
        with self.block(f"for {(start := self.name())} in range(0, {vector.size}, {slab})"):
            yield start, slab

    def _stacked(
        self, vector: Node, start: str, slab: int, lead: Shape, live: Value | None = None
    ) -> Value:
        """A part of each edge's vector as a row of a matrix, with zeros where there is nothing."""
        at = f"({start} + {along((slab,), 0)})"
        position: Position = 0 if slab >= vector.size else at
        value = self.read(vector, [None if n == 1 else position for n in vector.shape], (slab,))
        if vector.size % slab:
            value = self.masked(value, self.let(f"{at} < {vector.size}", (*ONE, slab), BOOL), 0)
        value = self.masked(value, live, 0) if live else value
        return self.reshape(self.spread(value, (*lead, slab)), (math.prod(lead), slab))


def _dot(left: Value, right: Value, start: Value) -> str:
    """At full precision: the default would round float32 operands to ten bits."""
    operands = ", ".join(each.parts[0] for each in (left, right, start))
    return f'tl.dot({operands}, input_precision="ieee", out_dtype=tl.{start.dtype})'
