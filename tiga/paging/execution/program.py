"""A program: the steps of an expression, by the numbers of its nodes. It holds no data."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tiga.compiler import fusion
from tiga.compiler.expression import Expression
from tiga.compiler.ir import Node
from tiga.compiler.kernel import Kernel
from tiga.dtypes import Device
from tiga.paging.execution.pairs import is_wide_gather
from tiga.paging.routines.views import VIEWS
from tiga.storage import shares
from tiga.storage.memory.scope import ExecutionScope

Numbers = tuple[int, ...]


class Step(NamedTuple):
    """Computes `outputs` from `inputs`: by `kernel`, as results of a bundle, or by a routine."""

    outputs: Numbers
    inputs: Numbers
    finishes: Numbers  # the nodes that no later step needs
    scope: int
    device: Device
    kernel: Kernel | None
    rows: int
    messages: Numbers  # the message nodes that the kernel serves
    bundle: int | None
    is_view: bool
    nbytes: int  # of its inputs and outputs
    is_read_once: bool  # a product that one kernel reads, row by row, and that nothing else wants
    kind: str  # in words, for reports


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: Numbers
    fused: Numbers  # the nodes that no step names, since they are inside its kernels
    gathers_wide_rows: bool


def widest_row(scope: ExecutionScope) -> int:
    """The most elements in a row of a kernel."""
    return max(shares.WIDEST_ROW(scope.memory.available()), 16)


def program_of(
    expression: Expression,
    widest_row: int,
    kept: Numbers = (),
    scopes: Numbers = (),
    ram: int | None = None,
) -> Program:
    """Fused once for all expressions of one form.

    The `kept` nodes get values too. `scopes` numbers each node's scope from 1, or has 0 for a node
    that takes its reader's; the roots' is 1, and has a budget of `ram`.
    """
    known = _recent((expression.form, widest_row, kept, scopes, ram))
    if not known:
        nodes = expression.nodes
        own = {node: scope for node, scope in zip(nodes, scopes, strict=False) if scope}
        wanted = [nodes[n] for n in kept]
        steps = fusion.schedule(expression, widest_row, wanted, own, 1, ram or math.inf)
        read_once = fusion.products_read_once(steps) - {*wanted, *expression.roots}
        known.append(_numbered(steps, expression.number, expression.roots, read_once))
    return known[0]


@lru_cache(maxsize=512)
def _recent(key: Hashable) -> list[Program]:
    return []


def _kind(step: fusion.Step) -> str:
    if step.traversal:
        return "pass over reversed edges" if step.traversal.transposed else "pass over edges"
    if step.kernel:
        return "pass over rows"
    op = (step.bundles or step.outputs)[0].op
    return "view" if op in VIEWS else op.name


def _numbered(
    steps: Sequence[fusion.Step],
    number: Mapping[Node, int],
    roots: Collection[Node],
    read_once: Collection[Node],
) -> Program:
    def numbers(nodes: Collection[Node]) -> Numbers:
        return tuple(number[node] for node in nodes)

    last = {node: step for step in steps for node in (*step.outputs, *step.inputs, *step.bundles)}
    finished: dict[fusion.Step, list[Node]] = {step: [] for step in steps}
    for node in last.keys() - set(roots):
        finished[last[node]].append(node)
    numbered = (
        Step(
            numbers(step.outputs),
            numbers(step.inputs),
            numbers(finished[step]),
            step.scope,
            step.device,
            step.kernel,
            step.rows,
            numbers(step.bundles) if step.kernel else (),
            None if step.kernel or not step.bundles else number[step.bundles[0]],
            not step.kernel and not step.bundles and step.outputs[0].op in VIEWS,
            sum(node.nbytes for node in (*step.inputs, *step.outputs)),
            step.outputs[0] in read_once,
            _kind(step),
        )
        for step in steps
    )
    return Program(
        tuple(numbered),
        numbers(roots),
        numbers(number.keys() - last.keys() - set(roots)),
        any(is_wide_gather(step.outputs[0]) for step in steps),
    )
