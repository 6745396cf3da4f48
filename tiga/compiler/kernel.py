"""The one kernel form: for each row, for each of its edges, evaluate and fold; then finish the row.

A kernel's nodes describe one row or one edge. Element-wise and reducing tensor kernels are the
same form without edges.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from tiga.compiler.ir import ARGUMENT, Node, Nodes, argument, in_order_of_use, ordered, substitute
from tiga.compiler.ops.elementwise import Elementwise, add, cast, where
from tiga.compiler.ops.lookups import Guard, puts_in
from tiga.compiler.ops.reductions import Reduce, identity_of, is_chosen, max_, sum_, widest
from tiga.compiler.ops.views import broadcast, constant, full_like, reshape
from tiga.compiler.products import OuterProduct, Product, outer_products, product
from tiga.dtypes import NumpyDType, Shape

# What an argument is indexed by: the row, the edge's column, the edge, or nothing.
DST, SRC, EDGE, PARAM = "dst", "src", "edge", "param"
STATE = "state"

BLOCK_EDGES = 128
"""A row is folded in blocks of this many edges, counted from its start.

Blocks merge in order and in double precision, and a page splits a row only between two of them.
The result is therefore accurate, and has the same bits however the work is divided.
"""

_COSTS = dict.fromkeys(("exp", "log", "tanh", "sigmoid", "splitmix"), 8)
_LIBRARY_CALLS = """pow sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc exp2
expm1 log2 log10 log1p cbrt hypot fmod"""
_COSTS |= dict.fromkeys(_LIBRARY_CALLS.split(), 64)
_BLOCKED_TERMS = 32  # of a product on a block of edges take as long as one addition elsewhere


@dataclass(frozen=True, eq=False)
class Merge:
    """Combines two states, in double precision."""

    left: Nodes
    right: Nodes
    merged: Nodes

    @classmethod
    @lru_cache(maxsize=256)
    def of(cls, reduce: Reduce, shape: Shape, dtype: NumpyDType) -> Merge:
        left, right = (argument(shape, widest(dtype), STATE) for _ in range(2))
        return cls((left,), (right,), (reduce.combine(left, right),))

    @classmethod
    def widened(cls, left: Nodes, right: Nodes, combined: Nodes) -> Merge:
        wide: dict[Node, Node] = {}
        for node in ordered([*left, *right, *combined]):
            args = tuple(wide[arg] for arg in node.args)
            if node.op is cast:
                wide[node] = cast(args[0], widest(node.dtype))
            else:
                attr = constant.element(node).item() if node.op is constant else node.attr
                wide[node] = Node(node.op, args, node.shape, widest(node.dtype), attr)
        return cls(*(tuple(wide[node] for node in nodes) for nodes in (left, right, combined)))


@dataclass(frozen=True, eq=False)
class Fold:
    """State that each edge of a row updates in turn."""

    kind: str  # "sum", "max", "min" and "softmax" have gradients that need no scan
    state: Nodes
    initial: Nodes
    step: Nodes  # the state after an edge, from the state before it and the kernel's inputs
    messages: Nodes = ()  # what one edge contributes, for the kinds named above
    merge: Merge | None = None  # None: not associative, so edges are taken strictly one by one
    commutative: bool = False

    @classmethod
    def of(cls, reduce: Reduce, message: Node) -> Fold:
        state = argument(message.shape, message.dtype, STATE)
        return cls(
            reduce.name,
            (state,),
            (full_like(state, identity_of(reduce.combine, state.dtype)),),
            (reduce.combine(state, message),),
            (message,),
            Merge.of(reduce, state.shape, state.dtype),
            commutative=True,
        )

    @classmethod
    def counting_ties(cls, extreme: Reduce, message: Node) -> Fold:
        """A minimum or maximum, and how many messages equal it. That saves its gradient a pass."""

        def combined(left: Nodes, right: Nodes) -> Nodes:
            best = extreme.combine(left[0], right[0])
            return best, add(*(where(is_chosen(x, best), ties, 0) for x, ties in (left, right)))

        state, other = (
            tuple(argument(message.shape, message.dtype, STATE) for _ in "vt") for _ in "lr"
        )
        start = (
            full_like(message, identity_of(extreme.combine, message.dtype)),
            full_like(message, 0),
        )
        step = combined(state, (message, full_like(message, 1)))
        merge = Merge.widened(state, other, combined(state, other))
        return cls(extreme.name, state, start, step, (message,), merge, commutative=True)


@dataclass(frozen=True, eq=False)
class Total:
    """A value reduced over all rows or all edges, and then over some of its own `axes`."""

    reduce: Reduce
    value: Node
    per_edge: bool = False
    axes: tuple[int, ...] = ()

    @cached_property
    def puts(self) -> list[Node]:
        """The terms of a table's gradient, if it is that. Each adds to one row of the total."""
        return puts_in(self.value) if self.per_edge and self.reduce is sum_ else []

    @cached_property
    def outer_products(self) -> list[OuterProduct]:
        """The terms of a matrix's gradient, if it is that."""
        return outer_products(self.value) if self.per_edge and self.reduce is sum_ else []

    @cached_property
    def operands(self) -> Nodes:
        """What is computed for it: its value, or else the row and the index of each put."""
        return tuple(arg for each in self.puts for arg in each.args) or (self.value,)


@dataclass(frozen=True, eq=False)
class Pruning:
    """Skip a tile of edges if exp(`score` - `maximum`) is below `threshold` on all of them."""

    score: Node
    maximum: Node
    threshold: float


@dataclass(frozen=True)
class LaunchSizes:
    """What the user asked of a GPU's programs. They change no result beyond rounding."""

    edges: int | None = None
    warps: int | None = None


@dataclass(frozen=True, eq=False)
class Kernel:
    """Its results are the row outputs, the edge outputs and the totals, in that order.

    In a row's results a state stands for its final value; in an edge's, for its value so far.
    """

    inputs: Nodes
    row_outputs: Nodes = ()
    edge_outputs: Nodes = ()
    totals: tuple[Total, ...] = ()
    folds: tuple[Fold, ...] = ()
    reverse: bool = False  # take each row's edges from last to first
    pruning: Pruning | None = None
    launch_sizes: LaunchSizes = field(default_factory=LaunchSizes)

    @cached_property
    def states(self) -> Nodes:
        return tuple(state for fold in self.folds for state in fold.state)

    @cached_property
    def results(self) -> Nodes:
        return (*self.row_outputs, *self.edge_outputs, *(total.value for total in self.totals))

    @cached_property
    def edge_roots(self) -> Nodes:
        steps = (step for fold in self.folds for step in fold.step)
        return (*steps, *self.edge_outputs, *(t.value for t in self.totals if t.per_edge))

    @cached_property
    def edge_operands(self) -> Nodes:
        """What is computed for each edge: `edge_roots`, with each total's `operands`."""
        steps = (step for fold in self.folds for step in fold.step)
        return (
            *steps,
            *self.edge_outputs,
            *(x for t in self.totals if t.per_edge for x in t.operands),
        )

    @cached_property
    def row_roots(self) -> Nodes:
        return (*self.row_outputs, *(t.value for t in self.totals if not t.per_edge))

    @cached_property
    def folded_row_inputs(self) -> list[int]:
        """The positions of the rows' own inputs that are needed before a row is finished."""
        used = set(ordered([*self.edge_roots, *(x for fold in self.folds for x in fold.initial)]))
        return [index for index, x in enumerate(self.inputs) if x.attr == DST and x in used]

    @cached_property
    def has_edges(self) -> bool:
        return bool(self.edge_roots)

    @cached_property
    def has_scalar_rows(self) -> bool:
        return all(node.size <= 1 for node in self.nodes)

    @cached_property
    def is_by_element(self) -> bool:
        """Whether it has no edges, and each of its rows is a single element."""
        return not self.has_edges and self.has_scalar_rows

    @cached_property
    def reads_sources(self) -> bool:
        return any(node.attr == SRC for node in self.inputs)

    @cached_property
    def has_edge_values(self) -> bool:
        return bool(self.edge_outputs) or any(node.attr == EDGE for node in self.inputs)

    @cached_property
    def takes_edges_in_any_order(self) -> bool:
        return all(fold.merge and fold.commutative for fold in self.folds) and not (
            set(self.states) & set(ordered(self.edge_outputs))
        )

    @cached_property
    def roles(self) -> dict[Node, frozenset[str]]:
        """For each node, the roles of the arguments that it depends on."""
        roles: dict[Node, frozenset[str]] = {}
        for node in self.nodes:
            own = frozenset([node.attr] if node.op is ARGUMENT else [])
            roles[node] = own.union(*(roles[arg] for arg in node.args))
        return roles

    @cached_property
    def products(self) -> dict[Node, Product]:
        """The products with a matrix that all rows and edges share, arguments first."""
        found = ((x, product(x, lambda each: self.roles[each] <= {PARAM})) for x in self.nodes)
        return {node: its for node, its in found if its}

    def _groups(self) -> Iterator[Sequence[Node]]:
        yield from (self.inputs, self.row_outputs, self.edge_outputs)
        yield [total.value for total in self.totals]
        for fold in self.folds:
            yield from (fold.state, fold.initial, fold.step)
            if fold.merge:
                yield from (fold.merge.left, fold.merge.right, fold.merge.merged)
        if self.pruning:
            yield self.pruning.score, self.pruning.maximum

    @cached_property
    def nodes(self) -> list[Node]:
        return list(in_order_of_use([node for group in self._groups() for node in group]))

    @cached_property
    def variables(self) -> list[Node]:
        """The constants that are passed at run time, so that a new value compiles nothing."""
        return [node for node in self.nodes if node.op is constant and not _is_literal(node)]

    @cached_property
    def key(self) -> Hashable:
        """Equal for kernels that render to the same code."""
        number = {node: index for index, node in enumerate(self.nodes)}
        variables = set(self.variables)
        form = (
            tuple(
                (
                    *(node.op, node.shape, node.dtype.char),
                    "variable" if node in variables else node.attr,
                    *(number[arg] for arg in node.args),
                )
                for node in self.nodes
            ),
            tuple(tuple(number[node] for node in group) for group in self._groups()),
            tuple((total.reduce, total.per_edge) for total in self.totals),
            tuple(fold.merge is None for fold in self.folds),
            self.reverse,
            self.pruning and self.pruning.threshold,
        )
        return frozenset([form])  # which, unlike a tuple, remembers its hash

    @cached_property
    def derived(self) -> dict[Hashable, Any]:
        """What later stages have worked out from the kernel alone."""
        return {}

    def interned(self) -> Kernel:
        """An equal kernel that was used before, if there is one, with all that is known of it."""
        kinds = [(fold.kind, fold.commutative, len(fold.messages)) for fold in self.folds]
        values = [repr(node.attr) for node in self.variables]
        axes = [total.axes for total in self.totals]
        first = _recent((self.key, self.launch_sizes, *kinds, *values, *axes))
        first[:] = first or [self]
        return first[0]

    def renamed(self, roles: Mapping[str, str]) -> Kernel:
        """A copy with arguments of its own, some of them in other `roles`."""
        fresh = {
            x: argument(x.shape, x.dtype, roles.get(x.attr, x.attr))
            for x in (*self.inputs, *self.states)
        }
        return replace(self.substituted(fresh), inputs=tuple(fresh[x] for x in self.inputs))

    @cached_property
    def cost(self) -> int:
        """Roughly how many additions one edge is worth, or one row if there are no edges."""
        nodes = (
            n for n in ordered(self.edge_operands or self.row_roots) if n.args and not n.op.is_view
        )
        costs = {node: node.size * _COSTS.get(node.op.name, 1) for node in nodes}
        blocked = {node.args[0] for node in self.products if self.has_edges}
        blocked |= {each.terms for total in self.totals for each in total.outer_products}
        costs |= {node: node.size // _BLOCKED_TERMS for node in blocked & costs.keys()}
        return sum(costs.values()) + (8 if self.has_edges else 1)

    def substituted(self, replacements: Mapping[Node, Node]) -> Kernel:
        """The kernel with other nodes in place of some arguments, except in `inputs`."""
        old = [*self.nodes, *(message for fold in self.folds for message in fold.messages)]
        new = dict(zip(old, substitute(old, replacements), strict=True))

        def each(nodes: Iterable[Node]) -> Nodes:
            return tuple(new[node] for node in nodes)

        return replace(
            self,
            row_outputs=each(self.row_outputs),
            edge_outputs=each(self.edge_outputs),
            totals=tuple(replace(total, value=new[total.value]) for total in self.totals),
            folds=tuple(
                replace(
                    fold,
                    state=each(fold.state),
                    initial=each(fold.initial),
                    step=each(fold.step),
                    messages=each(fold.messages),
                )
                for fold in self.folds
            ),
            pruning=(p := self.pruning) and Pruning(new[p.score], new[p.maximum], p.threshold),
        )

    @cached_property
    def used(self) -> set[Node]:
        """The nodes that the results depend on."""
        initial = (node for fold in self.folds for node in fold.initial)
        return set(ordered([*self.edge_roots, *self.row_roots, *initial]))

    def keeping(self, results: Iterable[int]) -> Kernel:
        """The kernel with only these results, and without the folds that they do not need."""
        kept, rows, edges = sorted(results), len(self.row_outputs), len(self.edge_outputs)
        if len(kept) == rows + edges + len(self.totals):
            return self
        needed, folds = [self.results[index] for index in kept], set[Fold]()
        while True:  # a scan's steps may read the state of another fold
            reached = set(ordered(needed))
            more = [f for f in self.folds if f not in folds and not reached.isdisjoint(f.state)]
            if not more:
                break
            folds.update(more)
            needed += [step for fold in more for step in fold.step]
        return replace(
            self,
            row_outputs=tuple(self.row_outputs[i] for i in kept if i < rows),
            edge_outputs=tuple(self.edge_outputs[i - rows] for i in kept if 0 <= i - rows < edges),
            totals=tuple(self.totals[i - rows - edges] for i in kept if i >= rows + edges),
            folds=tuple(fold for fold in self.folds if fold in folds),
        )

    @cached_property
    def guarded(self) -> tuple[Kernel, list[Node]]:
        """The kernel with a further total for each of its guards, the greatest fault; and those."""
        of_edges = set(ordered(self.edge_roots))
        guards = [x for x in self.nodes if isinstance(x.op, Guard) and x in self.used]
        faults = (Total(max_, x.args[1], x in of_edges, tuple(range(x.ndim))) for x in guards)
        return replace(self, totals=(*self.totals, *faults)) if guards else self, guards

    @cached_property
    def flattened(self) -> tuple[Kernel, int]:
        """A purely element-wise kernel as one over single elements, and how many a row had.

        It vectorises at any width, and one compilation serves all shapes.
        """
        shape, width = self.results[0].shape, self.results[0].size
        if self.has_edges or not shape or any(len(t.axes) != len(shape) for t in self.totals):
            return self, 1
        flat: dict[Node, Node] = {}
        for node in self.nodes:
            args = tuple(flat[arg] for arg in node.args)
            if node.op in (reshape, broadcast) and node.args[0].size == 1:
                flat[node] = args[0]
            elif (node.op is constant or node.attr == PARAM) and node.size == 1:
                flat[node] = Node(node.op, (), (), node.dtype, node.attr)
            elif node.shape == shape and (
                isinstance(node.op, Elementwise) or node.op is constant or node.attr == DST
            ):
                flat[node] = Node(node.op, args, (), node.dtype, node.attr)
            else:
                return self, 1
        if any(result.shape != shape for result in self.results):
            return self, 1
        inputs, outputs = (
            [flat[node] for node in nodes] for nodes in (self.inputs, self.row_outputs)
        )
        totals = tuple(Total(total.reduce, flat[total.value]) for total in self.totals)
        return Kernel(tuple(inputs), tuple(outputs), totals=totals), width


@lru_cache(maxsize=512)
def _recent(key: Hashable) -> list[Kernel]:
    return []


def _is_literal(node: Node) -> bool:
    return not isinstance(node.attr, complex) and str(node.attr) in _LITERALS


_LITERALS = frozenset(["0", "0.0", "1", "1.0", "False", "True", "inf", "-inf"])
