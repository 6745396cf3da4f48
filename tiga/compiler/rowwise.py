"""From expressions over whole arrays to the same expressions on one row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from tiga.compiler.ir import (
    ARGUMENT,
    TRACED_ROWS,
    Node,
    Op,
    argument,
    is_row_local,
    ordered,
    row_axes,
)
from tiga.compiler.kernel import DST, EDGE, PARAM
from tiga.dtypes import NumpyDType


class EachRow(Op):
    """A field that a traced function brings along: its argument has a row for each real row."""

    def __call__(self, values: Node) -> Node:
        return Node(self, (values,), (TRACED_ROWS, *values.shape[1:]), values.dtype, is_traced=True)

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return True


each_row = EachRow("each_row")


class Rowwise:
    """Translates the nodes for which `inside` holds. Those they read become kernel inputs."""

    def __init__(self, rows: int, inside: Callable[[Node], bool]) -> None:
        self.rows, self._inside = rows, inside
        self._translated: dict[Node, Node] = {}
        self.inputs: dict[tuple[Node, str], Node] = {}

    def bind(self, node: Node, per_row: Node) -> None:
        self._translated[node] = per_row

    def translate(self, roots: Iterable[Node]) -> tuple[Node, ...]:
        roots = tuple(roots)
        pending, found = list(roots), set[Node]()
        while pending:
            node = pending.pop()
            if node.op is each_row:
                inner = argument(node.shape[1:], node.dtype, EDGE)
                self.bind(node, self.inputs.setdefault((node.args[0], EDGE), inner))
            elif node not in found and node not in self._translated and self._inside(node):
                found.add(node)
                pending += [arg for arg, shared in self._arguments(node) if not shared]
        for node in sorted(found, key=lambda node: node.serial):
            args = [self._read(arg, shared) for arg, shared in self._arguments(node)]
            self._translated[node] = node.op.per_row(node, self._axes(node), *args)
        return tuple(self._read(root, shared=False) for root in roots)

    def _axes(self, node: Node) -> int:
        axes = row_axes(node.shape, self.rows)
        assert axes is not None
        return axes

    def _arguments(self, node: Node) -> list[tuple[Node, bool]]:
        axes = self._axes(node)
        return [(arg, node.op.is_shared(node, axes, i)) for i, arg in enumerate(node.args)]

    def _read(self, node: Node, shared: bool) -> Node:
        if not shared and node in self._translated:
            return self._translated[node]
        role = PARAM if shared else DST
        if (node, role) not in self.inputs:
            shape = node.shape if shared else node.shape[self._axes(node) :]
            self.inputs[node, role] = argument(shape, node.dtype, role)
        return self.inputs[node, role]


class RowCount(int):
    """The first length of a traced value: the real count as a number, `TRACED_ROWS` in a shape."""


def placeholder(
    shape: Sequence[int], dtype: NumpyDType, role: str, requires_grad: bool = False
) -> Node:
    """What a traced function sees in place of a field whose rows have `shape`."""
    shape = (TRACED_ROWS, *shape)
    return Node(ARGUMENT, (), shape, dtype, role, requires_grad=requires_grad, is_traced=True)


def traced_region() -> Rowwise:
    """Translates what a traced function returned, once its placeholders are bound."""
    return Rowwise(TRACED_ROWS, _comes_from_fields)


def _comes_from_fields(node: Node) -> bool:
    if not is_row_local(node, TRACED_ROWS):
        raise TypeError(
            "a tensor with one row for each edge or node must be passed as a field; "
            "for a constant one, use ones_like or zeros_like"
        )
    return True


def instantiate(root: Node, values: Mapping[Node, Node], rows: int) -> Node:
    """A traced expression, rebuilt with real values of `rows` rows for its placeholders."""
    rebuilt = dict(values)
    for node in ordered([root], lambda x: x.op is each_row or not row_axes(x.shape, TRACED_ROWS)):
        axes = row_axes(node.shape, TRACED_ROWS)
        if node.op is each_row:
            rebuilt[node] = node.args[0]
        elif axes is not None and node not in rebuilt and _comes_from_fields(node):
            shape = (*node.shape[: axes - 1], rows, *node.shape[axes:])
            args = tuple(rebuilt.get(arg, arg) for arg in node.args)
            rebuilt[node] = Node(node.op, args, shape, node.dtype, node.attr)
    return rebuilt[root]
