"""The matrix products of a layer in an edge function, as `tl.dot` over all the edges of a tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tiga.compiler.ir import Node
from tiga.compiler.kernel import Kernel, Total
from tiga.compiler.ops.elementwise import BOOL, add
from tiga.compiler.products import Product
from tiga.dtypes import Shape
from tiga.kernels.triton.emitter import Emitter, Position
from tiga.kernels.triton.tiles import ONE, Place, Value, along, frame_of, padded

SHORTEST = 16  # of the axis that `tl.dot` sums over
_LARGEST_SLAB = 4096  # elements of a matrix in shared memory at once


def dots(kernel: Kernel) -> dict[Node, Product]:
    """The products that `tl.dot` takes: one vector for each edge, and no short axis."""
    return {
        node: each
        for node, each in kernel.products.items()
        if each.count == 1 and padded(min(each.depth, each.width)) >= SHORTEST
    }


def outer_products(total: Total) -> list[tuple[Node, Node]]:
    """The columns and rows whose products `total` adds up, if `tl.dot` takes them all."""
    pairs = [(each.columns, each.rows) for each in total.outer_products if each.count == 1]
    are_long = all(padded(vector.size) >= SHORTEST for pair in pairs for vector in pair)
    return pairs if are_long and len(pairs) == len(total.outer_products) else []


class ProductEmitter(Emitter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._dots = dots(kernel)

    def operands(self, node: Node) -> Sequence[Node]:
        return [found.vectors] if (found := self._dots.get(node)) else super().operands(node)

    def compute(self, node: Node) -> Value:
        if (found := self._dots.get(node)) is None:
            return super().compute(node)
        length, (width,) = found.vectors.size, frame_of(node.shape)
        lead = self.whole(found.vectors).lead
        result = self.full(0, (math.prod(lead), width), node.dtype)
        with self._slabs(found.vectors, width) as (start, slab):
            index: list[Position] = [None] * found.matrix.ndim
            index[found.summed] = rows = f"({start} + {along((slab, width), 0)})"
            index[found.kept] = along((slab, width), 1)
            matrix = self.read(found.matrix, index, (slab, width))
            matrix = self.masked(matrix, self.let(f"{rows} < {length}", (*ONE, slab, 1), BOOL), 0)
            matrix = self.reshape(self.spread(matrix, (*ONE, slab, width)), (slab, width))
            vectors = self._stacked(found.vectors, start, slab, lead)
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
