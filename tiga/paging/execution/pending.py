"""The part of an expression that has no value yet, and the program that computes it."""

from __future__ import annotations

from collections.abc import Sequence

from tiga.compiler.expression import Expression
from tiga.compiler.ir import ARGUMENT, RESULT, Node
from tiga.compiler.message import message, result
from tiga.compiler.ops import views
from tiga.compiler.ops.reductions import matmul
from tiga.paging.execution.program import Program, program_of, widest_row
from tiga.paging.execution.records import record, records_of, value_of
from tiga.storage.memory.scope import ExecutionScope, current_scope


class StagedValueError(TypeError):
    """Python looked at a value that a loop's body has only while the loop runs."""


class Pending:
    """Hold the ledger's lock while making one: another thread may be finishing the same nodes."""

    def __init__(self, roots: Sequence[Node]) -> None:
        more = list(roots)
        roots = []
        while more:
            roots = [*roots, *more]
            self.expression = Expression(roots, value_of)
            self.records = records_of(self.expression.nodes)
            kept, more = self._also_wanted()
        self.scope: ExecutionScope = record(roots[0]).scope or current_scope()
        self.scopes, numbers = [None, self.scope], []
        for each in self.records:
            if each.scope not in self.scopes:
                self.scopes.append(each.scope)
            numbers.append(self.scopes.index(each.scope))
        width = widest_row(self.scope)
        self.program: Program = program_of(
            self.expression, width, kept, tuple(numbers), self.scope.memory.ram.limit
        )

    def _also_wanted(self) -> tuple[tuple[int, ...], list[Node]]:
        """The numbers of the nodes that should get values too, and further roots.

        A value is kept if a user still holds it and it would take another pass to compute again.
        So are the final states of a pass that has a gradient.
        """
        nodes, given, number = self.expression.nodes, self.expression.given, self.expression.number
        roots, costly, kept, more = set(self.expression.roots), set[Node](), [], []
        states: dict[tuple[Node, int], Node | None] = {}
        for node, its in zip(nodes, self.records, strict=True):
            if node.op is ARGUMENT:
                raise StagedValueError(
                    "a value inside a staged loop has no elements yet, so Python cannot look at "
                    "them; carry it out of the loop"
                )
            if node in given:
                continue
            if its.companions:
                more += [x for x in its.companions() if x not in roots and not value_of(x)]
            if node.op is message and node.requires_grad and not its.is_transient:
                states |= dict.fromkeys((node, n) for n in range(len(node.attr.kernel.states)))
            if node.op is RESULT and (node.args[0], node.attr) in states:
                states[node.args[0], node.attr] = node
            if node.op is RESULT or node.op is matmul or not costly.isdisjoint(node.args):
                if its.tensor and its.tensor() is not None and not node.op.is_view:
                    kept.append(number[node])
                else:
                    costly.add(node)
        for (node, index), state in states.items():
            if state:
                kept.append(number[state])
            elif not value_of(state := result(node, index)):
                more.append(state)
        return tuple(kept), list(dict.fromkeys(more))

    def viewed(self, node: Node, only_reshaped: bool = False) -> list[int]:
        """The numbers of `node` and, in turn, of what it is a view of, while those are pending."""
        chain = [self.expression.number[node]]
        while node not in self.expression.given and node.op.is_view:
            if only_reshaped and node.op is not views.reshape:
                break
            chain.append(self.expression.number[node := node.args[0]])
        return chain
