"""The IR as text, in MLIR's generic form."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tiga.compiler.ir import LEAF, RESULT, Bundle, Node, ordered
from tiga.compiler.kernel import Kernel
from tiga.compiler.message import Pass, message, result
from tiga.dtypes import NumpyDType, Shape


@dataclass(frozen=True)
class _Counts:
    num_src: int
    num_dst: int
    num_edges: int


def outline(roots: Sequence[Node], is_input: Callable[[Node], bool]) -> list[Node]:
    """A copy of an expression that refers to no data, so that it can be kept and printed later."""
    copies: dict[Node, Node] = {}
    for node in ordered(roots, is_input):
        if is_input(node):
            copies[node] = Node(LEAF, (), node.shape, node.dtype)
            continue
        copy = copies[node] = node.with_args(tuple(copies[arg] for arg in node.args))
        if node.op is message:
            traversal, relation = node.attr.traversal, node.attr.traversal.relation
            counts = _Counts(relation.num_src, relation.num_dst, relation.num_edges)
            copy.attr = Pass(node.attr.kernel, replace(traversal, relation=counts))
    return [copies[root] for root in roots]


def tensor_type(shape: Shape, dtype: NumpyDType) -> str:
    bits = dtype.itemsize * 8
    names = {"b": "i1", "i": f"i{bits}", "f": f"f{bits}", "c": f"complex<f{bits // 2}>"}
    return f"tensor<{''.join(f'{length}x' for length in shape)}{names[dtype.kind]}>"


def module_text(roots: Sequence[Node]) -> str:
    printer = _Printer()
    return "\n".join(printer.function("main", roots)) + "\n"


def kernel_text(kernel: Kernel) -> str:
    return "\n".join(['"gf.kernel"() (', *_Printer().kernel(kernel), ") : () -> ()"]) + "\n"


def semantic_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _type(node: Node) -> str:
    return tensor_type(node.shape, node.dtype)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


class _Printer:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def function(self, name: str, roots: Sequence[Node]) -> Iterator[str]:
        inputs = [node for node in ordered(roots) if node.op is LEAF]
        names = self._fresh(inputs)
        parameters = ", ".join(f"{names[node]}: {_type(node)}" for node in inputs)
        yield f"func.func @{name}({parameters}) -> ({', '.join(map(_type, roots))}) {{"
        yield from _indented(self._body(roots, names, "func.return"))
        yield "}"

    def region(self, arguments: Sequence[Node], results: Sequence[Node]) -> Iterator[str]:
        names = self._fresh(arguments)
        yield "{"
        yield f"^entry({', '.join(f'{names[node]}: {_type(node)}' for node in arguments)}):"
        yield from _indented(self._body(results, names, "gf.yield"))
        yield "}"

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        """Regions for the start of a row, an edge and the end of a row, then for each merge."""
        initial = [node for fold in kernel.folds for node in fold.initial]
        given = (*kernel.inputs, *kernel.states)
        regions = [(kernel.inputs, initial), (given, kernel.edge_roots), (given, kernel.row_roots)]
        merges = (fold.merge for fold in kernel.folds if fold.merge)
        regions += [((*merge.left, *merge.right), merge.merged) for merge in merges]
        for index, (arguments, results) in enumerate(regions):
            lines = list(self.region(arguments, results))
            yield from [*lines[:-1], lines[-1] + "," * (index < len(regions) - 1)]

    def _fresh(self, nodes: Iterable[Node]) -> dict[Node, str]:
        return {node: f"%{next(self._numbers)}" for node in nodes}

    def _body(self, roots: Sequence[Node], names: dict[Node, str], ending: str) -> Iterator[str]:
        for node in self._in_order_of_use(roots, names):
            if node.op is RESULT:
                names[node] = f"{names[node.args[0]]}#{node.attr}"
            else:
                yield from self._operation(node, names)
        operands = ", ".join(names[root] for root in roots)
        yield f'"{ending}"({operands}) : ({", ".join(map(_type, roots))}) -> ()'

    def _in_order_of_use(self, roots: Sequence[Node], names: dict[Node, str]) -> list[Node]:
        return [node for node in ordered(roots, names.__contains__) if node not in names]

    def _operation(self, node: Node, names: dict[Node, str]) -> Iterator[str]:
        names |= self._fresh([node])
        operands = ", ".join(names[arg] for arg in node.args)
        signature = f"({', '.join(map(_type, node.args))})"
        if not isinstance(node.op, Bundle):
            attribute = "" if node.attr is None else f" {{attr = {json.dumps(str(node.attr))}}}"
            call = f'"gf_tensor.{node.op.name}"({operands}){attribute}'
            yield f"{names[node]} = {call} : {signature} -> {_type(node)}"
            return
        kernel, traversal = node.attr.kernel, node.attr.traversal
        types = [_type(result(node, index)) for index in range(len(kernel.results))]
        roles = ", ".join(f'"{argument.attr}"' for argument in kernel.inputs)
        yield f'{names[node]}:{len(types)} = "gf.message"({operands}) ('
        yield from _indented(self.kernel(kernel))
        attributes = f"roles = [{roles}], transposed = {str(traversal.transposed).lower()}"
        yield f") {{{attributes}}} : {signature} -> ({', '.join(types)})"
