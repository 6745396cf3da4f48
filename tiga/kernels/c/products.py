"""C for the matrix products of an edge function, which `products.c` runs on blocks of edges.

The kernel still takes its edges one by one, but it works ahead: when it has used up a block, it
computes the products of the next edges, across rows. That takes a stage for each layer. A stage
writes its layer's vectors for all edges of the block, and multiplies them at once.
"""

from __future__ import annotations

import ctypes
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tiga.compiler.ir import Node, ordered
from tiga.compiler.kernel import DST, PARAM, STATE, Kernel, Total
from tiga.compiler.ops.elementwise import BOOL
from tiga.compiler.products import OuterProduct, Product
from tiga.dtypes import NumpyDType
from tiga.kernels.c.emitter import Emitter, Variable
from tiga.kernels.c.scalars import c_type, is_computed
from tiga.kernels.toolchain import load_library

_REALS = {"f32": "float", "f64": "double"}
_TILE_ROWS = 6  # as in `products.c`
_MOST_EDGES = 8 * _TILE_ROWS
_BLOCK_BYTES = 256 << 10  # so that a block stays in the L2 cache
_TERMS_IN_NARROW_SUM = 1024  # outer products, before their sum moves to double precision


@dataclass(frozen=True)
class _Stage:
    kept: list[Node]  # what it computes for its products, or for later stages too
    products: list[Node]


@dataclass(frozen=True)
class _OuterSum:
    """An `outer_sum` of `products.h`. Its columns are the cotangent, which may be sparse."""

    name: str
    of: OuterProduct
    columns: Node
    rows: Node


class ProductEmitter(Emitter):
    """`slot` is an edge's place in the block, and `filled` is how many edges that has."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.edge_operands = _edge_operands(kernel)
        self._products = _edge_products(kernel)
        self.stages = _stages(kernel, self._products, self.edge_operands)
        self._staged = [node for stage in self.stages for node in (*stage.kept, *stage.products)]
        tiles = _BLOCK_BYTES // max(_TILE_ROWS * sum(node.nbytes for node in self._staged), 1)
        self.block_edges = min(max(tiles, 1) * _TILE_ROWS, _MOST_EDGES)
        self._matrices: dict[Node, Variable] = {}
        self._buffers: dict[Node, Variable] = {}
        self._outer_sums: dict[Total, list[_OuterSum]] = {}

    @contextmanager
    def with_products(self, totals: Sequence[Variable]) -> Iterator[None]:
        """Around the loops over rows. What depends on parameters alone has been computed."""
        self._shared = self.variables
        self._matrices = {node: self._copy_matrix(x) for node, x in self._products.items()}
        self._buffers = {x: self.declare((self.block_edges, x.size), x.dtype) for x in self._staged}
        if self.stages:
            self.line("i64 slot = 0, filled = 0;")
        for total in self.kernel.totals:
            self._outer_sums[total] = list(map(self._open_sum, total.outer_products))
        yield
        for total, target in zip(self.kernel.totals, totals, strict=True):
            for each in self._outer_sums[total]:
                self._move_sum(each, target)

    def _padded(self, height: int, width: int, dtype: NumpyDType) -> Variable:
        """Zeros, in rows of an odd number of cache lines, so that a column uses all cache sets."""
        pitch = (-(-width * dtype.itemsize // 128) * 128 + 64) // dtype.itemsize
        matrix = self.declare((height, pitch), dtype)
        with self.loops(matrix.shape) as index:
            self.line(matrix.store(index, "0"))
        return matrix

    # Products.

    def _copy_matrix(self, product: Product) -> Variable:
        source = product.matrix
        matrix = self._padded(product.depth, product.width, source.dtype)
        with self.block():
            self.prepare([source])
            with self.loops((product.depth, product.width)) as at:
                index = ["0"] * source.ndim
                index[product.summed], index[product.kept] = at
                self.line(matrix.store(at, self.expression(source, index)))
        is_finite = _call("all_finite", source, matrix.name, math.prod(matrix.shape))
        self.line(f"int {matrix.name}_finite = {is_finite};")
        return matrix

    def _multiply(self, node: Node, vectors: Variable, results: Variable, edges: str) -> None:
        product, matrix = self._products[node], self._matrices[node]
        left = vectors.name, f"{edges} * {product.count}", product.depth
        right = matrix.name, matrix.shape[1], f"{matrix.name}_finite"
        self.line(f"{_call('multiply', node, *left, *right, results.name, product.width)};")

    def prepare(self, roots: Sequence[Node], keep: bool = False) -> None:
        """A product that no block has, such as one of a reducer's state, is multiplied alone."""
        for node in ordered(roots, self.variables.__contains__) if self._matrices else ():
            if node in self._matrices and node not in self.variables:
                vectors = self._in_memory(self._products[node].vectors)
                self.variables[node] = self.declare(node.shape, node.dtype)
                self._multiply(node, vectors, self.variables[node], "1")
        super().prepare(roots, keep)

    def _in_memory(self, node: Node) -> Variable:
        self.prepare([node])
        copy = self.declare(node.shape, node.dtype)
        self.assign(copy, node)
        return copy

    def fill_block(self, each_edge: Callable[[bool], AbstractContextManager[None]]) -> None:
        """`each_edge(is_first_stage)` is a loop over the slots, which binds each edge's inputs."""
        inside, self.variables = self.variables, ChainMap(dict(self._shared))
        for stage in self.stages:
            with each_edge(stage is self.stages[0]):
                for node in stage.kept:
                    self.prepare([node])
                    self.assign(self._in_slot(node), node)
                    self.variables[node] = self._in_slot(node)
            for node in stage.products:
                vectors = self._buffers[self._products[node].vectors]
                self._multiply(node, vectors, self._buffers[node], "filled")
            self.variables.update({x: self._in_slot(x) for x in (*stage.kept, *stage.products)})
        self.variables = inside

    def read_slot(self) -> None:
        self.variables.update({node: self._in_slot(node) for node in self._buffers})

    def _in_slot(self, node: Node) -> Variable:
        buffer = self._buffers[node]
        return replace(buffer, name=f"({buffer.name} + slot * {node.size})", shape=node.shape)

    # Sums of outer products.

    def _open_sum(self, outer: OuterProduct) -> _OuterSum:
        columns, rows = (outer.columns, outer.rows)[:: -1 if outer.has_rows_first else 1]
        height, width, dtype = columns.size // outer.count, rows.size // outer.count, rows.dtype
        total, block = self._padded(height, width, dtype), min(height, width, _MOST_EDGES)
        waiting = self.declare((block, height), dtype), self._padded(block, width, dtype)
        fields = height, width, total.shape[1], block, total.name, *(x.name for x in waiting)
        name = f"{total.name}_outer"
        self.line(f"outer_sum_{c_type(dtype)} {name} = {{{', '.join(map(str, fields))}}};")
        return _OuterSum(name, outer, columns, rows)

    def add_outer_products(self, total: Total, target: Variable) -> None:
        for each in self._outer_sums[total]:
            factors = [self._in_memory(x).name for x in (each.columns, each.rows)]
            terms = _call("add_outer", each.rows, f"&{each.name}", *factors, each.of.count)
            with self.block(f"if ({terms} >= {_TERMS_IN_NARROW_SUM})"):
                self._move_sum(each, target)

    def _move_sum(self, each: _OuterSum, target: Variable) -> None:
        """Add it to the total, in double precision, and start again from zero."""
        height, width = (x.size // each.of.count for x in (each.columns, each.rows))
        steps = (1, height) if each.of.has_rows_first else (width, 1)
        self.line(_call("move_sum", each.rows, f"&{each.name}", target.name, *steps) + ";")


def _edge_operands(kernel: Kernel) -> list[Node]:
    """What is computed for each edge. Of an outer product, that is only the factors."""
    totals = [total for total in kernel.totals if total.outer_products]
    factors = [
        x for total in totals for each in total.outer_products for x in (each.columns, each.rows)
    ]
    rest = replace(kernel, totals=tuple(t for t in kernel.totals if t not in totals))
    return [*rest.edge_operands, *factors]


def _edge_products(kernel: Kernel) -> dict[Node, Product]:
    """Those that only finish a row are left alone: fusion must not change a tensor's bits."""
    needed = set(ordered(kernel.edge_roots)) if kernel.products else ()
    return {node: product for node, product in kernel.products.items() if node in needed}


def _stages(kernel: Kernel, products: dict[Node, Product], roots: Sequence[Node]) -> list[_Stage]:
    """The products that differ from edge to edge but not by a state, and those that they need."""
    roles = kernel.roles
    ahead = [x for x in products if STATE not in roles[x] and not roles[x] <= {DST, PARAM}]
    layer: dict[Node, int] = {}  # how many products lie before it, on its longest path
    for node in ordered(ahead):
        layer[node] = max((layer[arg] for arg in node.args), default=0) + (node in products)
    by_stage = [
        [x for x in layer if x in products and layer[x] == number + 1]
        for number in range(max(layer.values(), default=0))
    ]
    vectors = [[products[x].vectors for x in each] for each in by_stage]
    stages, done = [], set[Node]()
    for number, multiplied in enumerate(by_stage):
        # What later code reads of a stage's work is kept, but a comparison is cheaper to repeat.
        work = set(ordered(vectors[number], done.__contains__)) - done
        own = {x for x in work if is_computed(x) and x.dtype != BOOL and not roles[x] <= {PARAM}}
        done.update(multiplied)
        later = [*roots, *(x for each in vectors[number + 1 :] for x in each)]
        read = own.intersection(ordered(later, (done | own).__contains__))
        kept = sorted({*read, *vectors[number]} - done, key=lambda node: node.serial)
        done.update(kept)
        stages.append(_Stage(kept, multiplied))
    return stages


def _call(routine: str, like: Node, *arguments: object) -> str:
    return f"products_{c_type(like.dtype)}->{routine}({', '.join(map(str, arguments))})"


def link_products(kernel: Kernel, library: ctypes.CDLL) -> None:
    """Give a compiled kernel the routines that it calls."""
    for name in _types(kernel):
        pointer = ctypes.c_void_p.in_dll(library, f"products_{name}")
        pointer.value = ctypes.addressof(ctypes.c_void_p.in_dll(_library(name), "table"))


def declarations(kernel: Kernel) -> list[str]:
    """What the kernel's source must say of those routines."""
    return [
        f"{_header(name)}const routines_{name} *products_{name};\n#undef REAL\n#undef NAMED"
        for name in _types(kernel)
    ]


def _types(kernel: Kernel) -> list[str]:
    outer = (each.terms for total in kernel.totals for each in total.outer_products)
    return sorted({c_type(node.dtype) for node in (*_edge_products(kernel), *outer)})


@cache
def _header(name: str) -> str:
    macros = f"#define REAL {_REALS[name]}\n#define NAMED(x) x##_{name}\n"
    return macros + Path(__file__).with_suffix(".h").read_text()


@cache
def _library(name: str) -> ctypes.CDLL:
    return load_library(_header(name) + Path(__file__).with_suffix(".c").read_text()).handle
