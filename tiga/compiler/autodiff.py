"""Reverse-mode differentiation, and the choice of what a backward pass keeps from the forward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiga.compiler.ir import RESULT, Bundle, Node, Region, argument_like, next_serial, ordered
from tiga.compiler.ops.elementwise import Elementwise, add
from tiga.compiler.ops.views import alias, checkpoint, transfer
from tiga.dtypes import CPU, category

POLICIES = ("auto", "save", "recompute")


def backpropagate(seeds: Iterable[tuple[Node, Node]], targets: Sequence[Node]) -> list[Node | None]:
    """The cotangent of each target, given (node, cotangent) seeds; None where none arrives."""
    cotangents: dict[Node, Node] = {}
    of_results: dict[Node, dict[int, Node]] = defaultdict(dict)
    for node, cotangent in seeds:
        _accumulate(cotangents, _original(node), cotangent)
    path = _between(targets, cotangents)
    reached = {*path, *targets}
    for node in reversed(path):
        wanted = [i for i, arg in enumerate(node.args) if _original(arg) in reached]
        found: dict[int, Node | None] = {}
        if isinstance(node.op, Bundle) and node in of_results:
            found |= node.op.gradients(node, of_results[node], wanted)
        elif node.op is RESULT and node in cotangents:
            _accumulate(of_results[node.args[0]], node.attr, cotangents[node])
        elif node in cotangents:
            found = {i: node.op.gradient(node, cotangents[node], i) for i in wanted}
        for index, gradient in found.items():
            if gradient is not None:
                _accumulate(cotangents, _original(node.args[index]), gradient)
    return [cotangents.get(target) for target in targets]


def pull_back(
    region: Region, values: Sequence[Node], cotangents: Mapping[int, Node], wanted: Sequence[int]
) -> dict[int, Node]:
    """The cotangents of a region's `wanted` arguments at `values`, from those of some results."""
    seeds = {i: argument_like(region.results[i]) for i in cotangents}
    targets = [region.arguments[i] for i in wanted]
    found = backpropagate(((region.results[i], seeds[i]) for i in seeds), targets)
    reached = {i: gradient for i, gradient in zip(wanted, found, strict=True) if gradient}
    backward = Region((*region.arguments, *seeds.values()), tuple(reached.values()))
    return dict(zip(reached, backward(*values, *cotangents.values()), strict=True))


def _accumulate(sums: dict[Any, Node], key: object, term: Node) -> None:
    sums[key] = add(sums[key], term) if key in sums else term


def _original(node: Node) -> Node:
    return node.origin or node


def _between(targets: Sequence[Node], outputs: Iterable[Node]) -> list[Node]:
    """The nodes through which a gradient flows from an output to a target, arguments first."""
    oldest = min((target.serial for target in targets), default=0)
    seen, pending = set(outputs), list(outputs)
    while pending:
        for arg in map(_original, pending.pop().args):
            if arg not in seen and arg.serial >= oldest:
                seen.add(arg)
                pending.append(arg)
    reached, path = set(targets), []
    for node in sorted(seen, key=lambda node: node.serial):
        carries_gradient = node.op.differentiable and category(node.dtype) in "fc"
        if carries_gradient and any(_original(arg) in reached for arg in node.args):
            reached.add(node)
            path.append(node)
    return path


@dataclass(frozen=True)
class CheckpointPlan:
    """The forward values that a backward pass reads, and how many it computes again."""

    policy: str
    saved: int
    saved_bytes: int
    recomputed: int


def _beside(node: Node, cotangent: Node) -> Node:
    """The cotangent on its node's device, although it may be a constant, which has none."""
    device = node.device or CPU
    if (cotangent.device or CPU) == device:
        return cotangent
    if cotangent.device:
        return transfer(cotangent, device)
    return Node(alias, (cotangent,), cotangent.shape, cotangent.dtype, None, device)


def gradients(
    seeds: Sequence[tuple[Node, Node]],
    targets: Sequence[Node],
    policy: str,
    has_value: Callable[[Node], bool],
) -> tuple[list[Node | None], CheckpointPlan, list[Node]]:
    """`backpropagate`, with each forward value that it uses saved or recomputed by `policy`.

    "auto" recomputes element-wise work, which fuses into the backward kernels, and saves the rest.
    It also returns the nodes that exist only for this backward pass.
    """
    if policy not in POLICIES:
        raise ValueError(f"checkpoint is one of {', '.join(POLICIES)}, not {policy!r}")
    first_backward = next_serial()
    found = backpropagate(((x, _beside(x, cotangent)) for x, cotangent in seeds), targets)
    results = [each and _beside(x, each) for x, each in zip(targets, found, strict=True)]
    given = {*targets, *(cotangent for _, cotangent in seeds)}

    def is_forward(node: Node) -> bool:
        return (node.args[0] if node.op is RESULT else node).serial < first_backward

    def is_input(node: Node) -> bool:
        return node in given or not node.args

    def is_saved(node: Node) -> bool:
        if not is_forward(node) or is_input(node):
            return False
        if node.op is checkpoint or (not node.requires_grad and has_value(node)):
            return True
        if policy == "recompute" or node.op.is_view:
            return False
        return policy == "save" or has_value(node) or not isinstance(node.op, Elementwise)

    rebuilt: dict[Node, Node] = {}
    saved, made, recomputed = [], [], 0
    for node in ordered(filter(None, results), lambda node: is_input(node) or is_saved(node)):
        if is_input(node):
            rebuilt[node] = node
        elif is_saved(node):
            rebuilt[node] = node if node.op is checkpoint else checkpoint(node)
            saved.append(node.nbytes)
        else:
            origin = _original(node) if is_forward(node) else None
            rebuilt[node] = node.with_args(tuple(map(rebuilt.__getitem__, node.args)), origin)
            made.append(rebuilt[node])
            recomputed += bool(origin) and not node.op.is_view
    plan = CheckpointPlan(policy, len(saved), sum(saved), recomputed)
    return [result and rebuilt[result] for result in results], plan, made
