"""The IR of each stage as MLIR operations."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tiga.compiler.expression import Expression
from tiga.compiler.fusion import Step, schedule
from tiga.compiler.ir import LEAF, RESULT, Bundle, Node, Region, in_order_of_use, ordered
from tiga.compiler.kernel import Kernel
from tiga.compiler.message import Pass, Topology, Traversal, message
from tiga.compiler.mlir import (
    FUNCTION,
    FUSED,
    KERNEL,
    LAUNCH,
    PAGES,
    RELATION,
    Block,
    Module,
    Operation,
    Symbol,
    text,
)
from tiga.compiler.ops import indexing, reductions, views
from tiga.dtypes import NumpyDType, Shape

_ATTRIBUTES: dict[type, Callable[[Node], Mapping[str, Any]]] = {
    views.Constant: lambda node: {"value": views.constant.element(node)},
    views.Permute: lambda node: {"order": node.attr},
    views.Slice: lambda node: {
        "axis": node.attr[0],
        "start": node.attr[1].start,
        "step": node.attr[1].step,
    },
    views.Concat: lambda node: {"axis": node.attr},
    views.Transfer: lambda node: {"device": node.attr},
    reductions.Reduce: lambda node: {"axes": node.attr},
    reductions.Cumsum: lambda node: {"axis": node.attr[0], "reverse": node.attr[1]},
    indexing.Rank: lambda node: {"largest": node.attr},
}


@dataclass(frozen=True, eq=False)
class _Counts:
    """Stands for a relation. Two graphs of the same size stay two."""

    num_src: int
    num_dst: int
    num_edges: int


class _Outlined(Bundle):
    """Stands for a loop or a solve, whose own attribute would keep its graphs alive."""

    def __init__(self, node: Node, op: Bundle, regions: Sequence[Region]) -> None:
        self.name, self.differentiable = op.name, op.differentiable
        self.dialect = op.dialect  # type: ignore[misc]
        self._forms, self._regions, self._attributes = op.forms(node), regions, op.attributes(node)

    def forms(self, node: Node) -> Sequence[tuple[Shape, NumpyDType]]:
        return self._forms

    def regions(self, node: Node) -> Sequence[Region]:
        return self._regions

    def attributes(self, node: Node) -> Mapping[str, Any]:
        return self._attributes


def outline(roots: Sequence[Node], is_input: Callable[[Node], object]) -> list[Node]:
    """A copy of an expression that refers to no data, so that it can be kept and printed later."""
    return outline_of(Expression(roots, is_input))


def outline_of(expression: Expression) -> list[Node]:
    known = _outlines(expression.form) if expression.is_complete else []
    known[:] = known or _copied(expression, {})
    return known


@lru_cache(maxsize=512)
def _outlines(form: Hashable) -> list[Node]:
    return []


def _copied(expression: Expression, counts: dict[Topology, _Counts]) -> list[Node]:
    copies: dict[Node, Node] = {}
    for node in expression.nodes:
        form = node.shape, node.dtype
        if node in expression.given:
            copies[node] = Node(LEAF, (), *form, None, node.device, node.requires_grad)
            continue
        op, attr = node.op, node.attr
        if op is message:
            old = attr.traversal.relation
            new = counts.setdefault(old, _Counts(old.num_src, old.num_dst, old.num_edges))
            attr = Pass(attr.kernel, attr.traversal.over(new, attr.traversal.paging))
        elif isinstance(op, Bundle):
            regions = [_copied_region(each, counts) for each in op.regions(node)]
            op, attr = _Outlined(node, op, regions), None
        copies[node] = Node(op, tuple(copies[arg] for arg in node.args), *form, attr, node.device)
    return [copies[root] for root in expression.roots]


def _copied_region(region: Region, counts: dict[Topology, _Counts]) -> Region:
    given = region.arguments
    nodes = _copied(Expression([*given, *region.results], _is_input), counts)
    return Region(tuple(nodes[: len(given)]), tuple(nodes[len(given) :]))


def _is_input(node: Node) -> bool:
    return node.op is LEAF


def module_text(expression: Sequence[Node]) -> str:
    """An outline as it was traced."""
    return text(_Traced().module(expression))


def fused_text(expression: Sequence[Node], widest_row: int) -> str:
    """An outline as the steps that fusion cuts it into."""
    return text(_Fused(widest_row).module(expression))


def task_text(expression: Sequence[Node], widest_row: int) -> str:
    """Those steps as launches of named kernels, each waiting for its operands."""
    return text(_Tasks(widest_row).module(expression))


def kernel_text(kernel: Kernel) -> str:
    return text([_kernel(KERNEL, kernel)])


def iteration_text(kernel: Kernel, plan: Mapping[str, Any]) -> str:
    """A kernel inside the loop over pages that the planner chose for it."""
    return text([Operation(PAGES, (), (), plan, [Block((), [_kernel(KERNEL, kernel)], ())])])


def semantic_hash(expression: Sequence[Node]) -> str:
    return hashlib.sha256(module_text(expression).encode()).hexdigest()


def block(arguments: Sequence[Node], results: Sequence[Node]) -> Block:
    """The work for one row or one edge."""
    return _Traced().block(arguments, results)


def _kernel(name: str, kernel: Kernel, **attributes: Any) -> Operation:
    """Regions for the start of a row, an edge and the end of a row; then merges and pruning."""
    given = (*kernel.inputs, *kernel.states)
    regions = [
        block(kernel.inputs, [node for fold in kernel.folds for node in fold.initial]),
        block(given, kernel.edge_roots),
        block(given, kernel.row_roots),
        *(block((*m.left, *m.right), m.merged) for fold in kernel.folds if (m := fold.merge)),
    ]
    attributes["roles"] = [node.attr for node in kernel.inputs]
    attributes["folds"] = [
        {
            "kind": fold.kind,
            "states": len(fold.state),
            "associative": fold.merge is not None,
            "commutative": fold.commutative,
        }
        for fold in kernel.folds
    ]
    attributes["totals"] = [
        {"kind": total.reduce.name, "per_edge": total.per_edge, "axes": total.axes}
        for total in kernel.totals
    ]
    attributes["reverse"] = kernel.reverse
    if kernel.pruning:
        regions.append(block(given, [kernel.pruning.score, kernel.pruning.maximum]))
        attributes["prune_below"] = float(kernel.pruning.threshold)
    return Operation(name, (), (), attributes, regions)


class _Traced:
    """One operation for each node."""

    def __init__(self) -> None:
        self._symbols: list[Operation] = []
        self._relations: dict[Topology, Symbol] = {}

    def module(self, roots: Sequence[Node]) -> Module:
        body = self.block(list(filter(_is_input, ordered(roots))), roots)
        return [*self._symbols, Operation(FUNCTION, (), (), {"sym_name": "main"}, [body])]

    def block(self, arguments: Sequence[Node], results: Sequence[Node]) -> Block:
        operations, outputs = [], dict[Node, Sequence[Node]]()

        def value(node: Node) -> Node:
            return outputs[node.args[0]][node.attr] if node.op is RESULT else node

        for node in in_order_of_use(results, arguments):
            if node.op is not RESULT:
                outputs[node] = node.op.results(node) if isinstance(node.op, Bundle) else [node]
                operation = self._operation(node)
                operands = [value(arg) for arg in node.args]
                operations.append(replace(operation, operands=operands, results=outputs[node]))
        return Block(arguments, operations, [value(node) for node in results])

    def _operation(self, node: Node) -> Operation:
        op, name = node.op, f"{node.op.dialect}.{node.op.name}"
        if op is message:
            return _kernel(name, node.attr.kernel, **self._traversal(node.attr.traversal))
        regions = op.regions(node) if isinstance(op, Bundle) else ()
        attributes = _ATTRIBUTES.get(type(op), op.attributes)(node)
        return Operation(
            name, (), (), attributes, [self.block(x.arguments, x.results) for x in regions]
        )

    def _traversal(self, traversal: Traversal) -> dict[str, Any]:
        relation = traversal.relation
        if relation not in self._relations:
            name = f"graph{len(self._relations)}"
            self._relations[relation] = Symbol(name)
            self._symbols.append(Operation(RELATION, (), (), {"sym_name": name, **vars(relation)}))
        return {
            "relation": self._relations[relation],
            "transposed": traversal.transposed,
            "deterministic": traversal.deterministic,
        }


class _Fused(_Traced):
    """One operation for each step."""

    def __init__(self, widest_row: int) -> None:
        super().__init__()
        self._widest_row = widest_row

    def block(self, arguments: Sequence[Node], results: Sequence[Node]) -> Block:
        operations, same = [], dict[Node, Node]()
        for step in schedule(Expression(results, _is_input), self._widest_row):
            first, outputs = step.outputs[0], step.outputs
            if step.kernel:
                operation = self._step(step, step.kernel)
            elif step.bundles:
                (bundle,) = step.bundles
                assert isinstance(bundle.op, Bundle)
                operation, used = self._operation(bundle), {x.attr: x for x in outputs}
                outputs = [used.get(x.attr, x) for x in bundle.op.results(bundle)]
            elif first.op is RESULT:  # a second name for one
                same[first] = step.inputs[0]
                continue
            else:
                operation = self._operation(first)
            operands = [same.get(node, node) for node in step.inputs]
            operations.append(replace(operation, operands=operands, results=outputs))
        return Block(arguments, operations, [same.get(node, node) for node in results])

    def _extent(self, step: Step) -> dict[str, Any]:
        return self._traversal(step.traversal) if step.traversal else {"rows": step.rows}

    def _step(self, step: Step, kernel: Kernel) -> Operation:
        return _kernel(FUSED, kernel, **self._extent(step))


class _Tasks(_Fused):
    def _step(self, step: Step, kernel: Kernel) -> Operation:
        name = f"kernel{sum(each.name == KERNEL for each in self._symbols)}"
        attributes = {"kernel": Symbol(name), **self._extent(step)}
        self._symbols.append(_kernel(KERNEL, kernel, sym_name=name))
        return Operation(LAUNCH, (), (), attributes)
