"""The gradient of an expression as another one, for native and for Torch values alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tiga.compiler import autodiff
from tiga.compiler.implicit import require
from tiga.compiler.ir import Node
from tiga.paging.execution.records import has_value, record, value_of


def gradients(
    seeds: Sequence[tuple[Node, Node]], targets: Sequence[Node], policy: str = "auto"
) -> tuple[list[Node | None], autodiff.CheckpointPlan]:
    """What it computes on the way is not kept. What it computes again has the original's scope."""
    found, plan, made = autodiff.gradients(seeds, targets, policy, has_value)
    for node in made:
        its = record(node)
        its.is_transient, its.scope = True, record(node.origin).scope if node.origin else None
        if node.op is require:  # a solve that has run and failed need not wait to say so
            verdict = [_known(each) for each in node.args[1:]]
            if None not in verdict:
                require.check(node.attr[0], *(each.whole() for each in verdict))
    return found, plan


def _known(node: Node) -> Any:
    """The value of what the node is a copy or another name of, if that has one."""
    while (value := value_of(node.origin or node)) is None and node.op.is_view and node.args:
        node = node.args[0]
    return value
