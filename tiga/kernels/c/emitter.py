"""C for the nodes of one row or one edge: small arrays of fixed shape.

A node with one consumer becomes part of that consumer's expression, and a view becomes index
arithmetic. Only what would otherwise be computed twice gets a variable.
"""

from __future__ import annotations

import itertools
import math
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tiga.compiler.ir import Node, ordered
from tiga.compiler.ops.elementwise import add, cast
from tiga.compiler.ops.lookups import put, take
from tiga.compiler.ops.reductions import Reduce, cumsum, identity_of, widest
from tiga.compiler.ops.views import broadcast, concat, constant, permute, reshape, slice_
from tiga.dtypes import NumpyDType, Shape
from tiga.kernels.c.scalars import PACKINGS, apply, c_type, is_computed, literal

Index = Sequence[str]

_LARGEST_LOCAL = 4096  # bytes; larger variables live in the thread's scratch, not on its stack
_LONGEST_NARROW_SUM = 512
_DEEPEST_EXPRESSION = 64  # operations; Python and the C compiler both recurse into one


@dataclass(frozen=True)
class Variable:
    name: str
    shape: Shape
    dtype: NumpyDType
    is_array: bool = True
    packed: bool = False  # as it is in memory; a local float16 or bfloat16 is a rounded float

    def at(self, index: Index) -> str:
        if not self.is_array:
            return self.name
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        terms = [
            i if s == 1 else f"{i} * {s}" for i, s in zip(index, strides, strict=True) if i != "0"
        ]
        return f"{self.name}[{' + '.join(terms) or 0}]"

    def load(self, index: Index, dtype: NumpyDType | None = None) -> str:
        code = self._converted("unpack", self.at(index))
        return code if dtype in (None, self.dtype) else apply(cast, self.dtype, dtype, code)

    def store(self, index: Index, value: str) -> str:
        return f"{self.at(index)} = {self._converted('pack', value)};"

    def _converted(self, way: str, code: str) -> str:
        return f"{way}_{PACKINGS[self.dtype.char]}({code})" if self.packed else code


class Emitter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scratch_bytes = 0
        self.variables: ChainMap[Node, Variable] = ChainMap()
        self._depth = 0
        self._names = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        self.variables = self.variables.new_child()
        yield
        self.variables = self.variables.parents
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loops(self, shape: Shape, independent: bool = True) -> Iterator[list[str]]:
        index = ["0" if length == 1 else f"k{next(self._names)}" for length in shape]
        nest = [(name, length) for name, length in zip(index, shape, strict=True) if name != "0"]
        with ExitStack() as stack:
            for name, length in nest:
                simd = "SIMD " if independent and name == nest[-1][0] else ""
                head = f"{simd}for (i64 {name} = 0; {name} < {length}; {name}++)"
                stack.enter_context(self.block(head))
            yield index

    def declare(self, shape: Shape, dtype: NumpyDType) -> Variable:
        name, size, kind = f"v{next(self._names)}", math.prod(shape), c_type(dtype)
        nbytes = size * max(dtype.itemsize, 4)
        if size == 1:
            self.line(f"{kind} {name};")
        elif nbytes <= _LARGEST_LOCAL:
            self.line(f"{kind} {name}[{max(size, 1)}];")
        else:
            self.line(f"{kind} *restrict {name} = ({kind} *)(scratch + {self.scratch_bytes});")
            self.scratch_bytes += -(-nbytes // 64) * 64
        return Variable(name, shape, dtype, is_array=size != 1)

    def copy(self, target: Variable, source: Variable) -> None:
        with self.loops(target.shape) as index:
            self.line(target.store(index, source.load(index, target.dtype)))

    def assign(self, target: Variable, node: Node) -> None:
        with self.loops(node.shape) as index:
            self.line(target.store(index, self.expression(node, index)))

    def accumulate(self, target: Variable, at: Index, reduce: Reduce, value: str) -> None:
        dtype = target.dtype
        self.line(target.store(at, apply(reduce.combine, dtype, dtype, target.load(at), value)))

    def update(self, targets: Sequence[Variable], values: Sequence[Node]) -> None:
        """Assign all of `values` at once, although they may read the targets."""
        late = []
        for position, (target, value) in enumerate(zip(targets, values, strict=True)):
            is_read_later = any(self._reads(later, target) for later in values[position + 1 :])
            if is_read_later or self._reads(value, target, elsewhere=True):
                late.append((target, self.declare(target.shape, target.dtype)))
                target = late[-1][1]
            self.assign(target, value)
        for target, temporary in late:
            self.copy(target, temporary)

    def _reads(self, node: Node, target: Variable, elsewhere: bool = False) -> bool:
        """Whether the expression reads `target`; with `elsewhere`, at another index."""
        if node in self.variables:
            return self.variables[node] is target and not elsewhere
        return any(self._reads(a, target, elsewhere and not node.op.is_view) for a in node.args)

    def prepare(self, roots: Sequence[Node], keep: bool = False) -> None:
        """Emit the variables that the expressions for `roots` need; with `keep`, theirs too."""
        nodes = [n for n in ordered(roots, self.variables.__contains__) if n not in self.variables]
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        repeated = {node for node in nodes if uses[node] > 1} | (set(roots) if keep else set())
        flat = set[Node]()
        for node in reversed(nodes):
            if node.op is broadcast or (node.op.is_view and node in repeated):
                repeated.add(node.args[0])
            if node.op is reshape and not _only_moves_ones(node):
                flat.add(node.args[0])
            if node.op in (take, put):
                flat.add(node.args[1])
        depths: dict[Node, int] = {}
        for node in nodes:
            depth = 1 + max((depths.get(arg, 0) for arg in node.args), default=0)
            if isinstance(node.op, Reduce):
                self.variables[node] = self._reduction(node, node.op)
            elif node.op is cumsum:
                self.variables[node] = self._cumsum(node)
            elif node.op is concat:
                self.variables[node] = self._concat(node)
            elif (
                node in flat
                or (node in repeated and is_computed(node))
                or depth > _DEEPEST_EXPRESSION
            ):
                variable = self.declare(node.shape, node.dtype)
                self.assign(variable, node)
                self.variables[node] = variable
            else:
                depths[node] = depth

    def expression(self, node: Node, index: Index) -> str:
        if node in self.variables:
            variable = self.variables[node]
            return variable.load(index if variable.shape else (), node.dtype)
        if node.op is constant:
            return literal(node.attr, node.dtype)
        if node.op is take:
            return self.expression(node.args[0], [self.expression(node.args[1], ()), *index])
        if node.op is put:
            row, chosen = (
                self.expression(node.args[0], index[1:]),
                self.expression(node.args[1], ()),
            )
            return f"({chosen} == {index[0]} ? {row} : 0)"
        if not node.op.is_view:
            args = (self.expression(arg, index) for arg in node.args)
            return apply(node.op, node.args[-1].dtype, node.dtype, *args)
        (base,) = node.args
        if node.op is reshape and not _only_moves_ones(node):
            stored = self.variables[base]
            shape = node.shape if stored.shape else ()
            view = Variable(stored.name, shape, stored.dtype, stored.is_array, stored.packed)
            return view.load(index, node.dtype)
        return self.expression(base, _index_in_base(node, index))

    def _reduction(self, node: Node, reduce: Reduce) -> Variable:
        (x,) = node.args
        is_long_sum = reduce.combine is add and x.size > _LONGEST_NARROW_SUM * node.size
        result = self.declare(node.shape, widest(node.dtype) if is_long_sum else node.dtype)
        identity = literal(identity_of(reduce.combine, result.dtype), result.dtype)
        last = max(axis for axis, length in enumerate(x.shape) if length != 1)
        if last in node.attr and x.shape[last] >= 8:
            self._reduce_by_lanes(node, reduce, result, last, identity)
            return result
        with self.loops(node.shape) as index:
            self.line(result.store(index, identity))
        with self.loops(x.shape, independent=last not in node.attr) as index:
            kept = ["0" if axis in node.attr else i for axis, i in enumerate(index)]
            self.accumulate(result, kept, reduce, self.expression(x, index))
        return result

    def _reduce_by_lanes(
        self, node: Node, reduce: Reduce, result: Variable, last: int, identity: str
    ) -> None:
        """Reduce the contiguous axis in a fixed number of lanes, so the order never varies."""
        (x,) = node.args
        width = 16 if x.shape[last] >= 128 else 8
        chunks, tail = divmod(x.shape[last], width)
        others = tuple(
            n if axis in node.attr and axis != last else 1 for axis, n in enumerate(x.shape)
        )
        with self.loops(node.shape, independent=False) as kept, self.block():
            lanes = self.declare((width,), result.dtype)
            with self.loops((width,)) as lane:
                self.line(lanes.store(lane, identity))
            with self.loops(others, independent=False) as outer:
                index = [i if i != "0" else j for i, j in zip(kept, outer, strict=True)]
                for count, first, length in ((chunks, 0, width), (bool(tail), chunks, tail)):
                    if count:
                        with self.loops((count, length), independent=length > 1) as (chunk, k):
                            index[last] = f"(({first} + {chunk}) * {width} + {k})"
                            self.accumulate(lanes, [k], reduce, self.expression(x, index))
            while (width := width // 2) > 0:
                with self.loops((width,)) as (k,):
                    self.accumulate(lanes, [k], reduce, lanes.load([f"{k} + {width}"]))
            self.line(result.store(kept, lanes.load(["0"])))

    def _cumsum(self, node: Node) -> Variable:
        axis, reverse = node.attr
        result, length = self.declare(node.shape, node.dtype), node.shape[axis]
        lines = tuple(1 if i == axis else n for i, n in enumerate(node.shape))
        with self.loops(lines, independent=False) as index, self.block():
            running = self.declare((), widest(node.dtype))
            self.line(running.store((), "0"))
            with self.loops((length,), independent=False) as (k,):
                index[axis] = f"({length - 1} - {k})" if reverse else k
                self.line(f"{running.name} += {self.expression(node.args[0], index)};")
                self.line(result.store(index, running.load((), node.dtype)))
        return result

    def _concat(self, node: Node) -> Variable:
        result, axis, offset = self.declare(node.shape, node.dtype), node.attr, 0
        for part in node.args:
            with self.loops(part.shape) as index:
                at = [f"({i} + {offset})" if n == axis else i for n, i in enumerate(index)]
                self.line(result.store(at, self.expression(part, index)))
            offset += part.shape[axis]
        return result


def _only_moves_ones(node: Node) -> bool:
    return [n for n in node.shape if n != 1] == [n for n in node.args[0].shape if n != 1]


def _index_in_base(view: Node, index: Index) -> Index:
    shape = view.args[0].shape
    if view.op is broadcast:
        return ["0" if length == 1 else i for i, length in zip(index, shape, strict=True)]
    if view.op is permute:
        return [index[view.attr.index(axis)] for axis in range(len(shape))]
    if view.op is slice_:
        axis, chosen = view.attr
        moved = f"({chosen.start} + {index[axis]} * {chosen.step})"
        return [*index[:axis], moved, *index[axis + 1 :]]
    long = (i for i, length in zip(index, view.shape, strict=True) if length != 1)
    return ["0" if length == 1 else next(long) for length in shape]
