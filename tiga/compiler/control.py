"""Loops as single operations, so that the IR does not grow with the count, backward either."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tiga.compiler.autodiff import backpropagate, pull_back
from tiga.compiler.ir import Bundle, Node, Nodes, Region, argument_like
from tiga.compiler.ops.elementwise import FLOAT64, INT64, add, lt, sub
from tiga.compiler.ops.views import constant, full_like
from tiga.dtypes import NumpyDType, Shape


@dataclass(frozen=True, eq=False)
class Steps:
    """The attribute of a loop. Its regions take the carried values, then the invariant ones."""

    body: Region
    condition: Region | None
    limit: int
    progress: Callable[[], object] | None = None  # is called after each step

    @property
    def carried(self) -> int:
        return len(self.body.results)

    @cached_property
    def body_and_condition(self) -> Region:
        """A step and then the test for the next one, which can share its kernels."""
        assert self.condition
        arguments, results = self.body.arguments, self.body.results
        return Region(arguments, results + self.condition(*results, *arguments[self.carried :]))


class Loop(Bundle):
    """Its results are the carried values, and then how many steps were taken."""

    dialect = "gf_control"

    def __call__(self, steps: Steps, arguments: Sequence[Node]) -> Nodes:
        return self.results(Node(self, tuple(arguments), (), FLOAT64, steps))

    def forms(self, node: Node) -> list[tuple[Shape, NumpyDType]]:
        return [*((x.shape, x.dtype) for x in node.attr.body.results), ((), INT64)]

    def regions(self, node: Node) -> list[Region]:
        return [region for region in (node.attr.condition, node.attr.body) if region]

    def attributes(self, node: Node) -> dict[str, int]:
        return {"max_iterations" if node.attr.condition else "iterations": node.attr.limit}

    def gradients(
        self, node: Node, cotangents: Mapping[int, Node], wanted: Sequence[int]
    ) -> dict[int, Node]:
        steps: Steps = node.attr
        moving = _influencing(steps.body, cotangents)
        step, places = _step_back(steps.body, moving, [i for i in wanted if i >= steps.carried])
        if not any(i in wanted for i in places):
            return {}
        count = self.results(node)[-1] if steps.condition else constant(steps.limit, (), INT64)
        seeds = [cotangents.get(i) or full_like(node.args[i], 0) for i in places]
        found = reverse(StepsBack(steps, step), count, node.args, seeds)
        return {i: gradient for i, gradient in zip(places, found, strict=True) if i in wanted}


def _influencing(body: Region, results: Iterable[int]) -> list[int]:
    """The carried values that a gradient reaches from these, in any number of steps.

    The others get no cotangent, not even zero: times an infinite slope, that would be NaN.
    """
    carried, reached, more = body.arguments[: len(body.results)], set[int](), set(results)
    while more:
        reached |= more
        seeds = [(body.results[i], argument_like(carried[i])) for i in more]
        more = {i for i, found in enumerate(backpropagate(seeds, carried)) if found} - reached
    return sorted(reached)


def _step_back(body: Region, moving: list[int], invariant: list[int]) -> tuple[Region, list[int]]:
    """From the cotangents after a step to those before it, and the arguments they belong to.

    An invariant value's cotangent is a running sum.
    """
    after = {i: argument_like(body.arguments[i]) for i in (*moving, *invariant)}
    seeds = [(body.results[i], after[i]) for i in moving]
    found = dict(zip(after, backpropagate(seeds, [body.arguments[i] for i in after]), strict=True))
    before = {i: found[i] or full_like(after[i], 0) for i in moving}
    before |= {i: add(after[i], term) for i in invariant if (term := found[i])}
    arguments = (*body.arguments, *(after[i] for i in before))
    return Region(arguments, tuple(before.values())), list(before)


@dataclass(frozen=True, eq=False)
class StepsBack:
    """The attribute of a reverse loop. `step` takes the body's arguments, then cotangents."""

    forward: Steps
    step: Region


class ReverseLoop(Bundle):
    """Carries cotangents from a loop's last step to its first.

    Which states it keeps and which it computes again is left to the executor, which has a budget.
    """

    dialect = "gf_control"

    def __call__(
        self, steps: StepsBack, count: Node, arguments: Sequence[Node], cotangents: Sequence[Node]
    ) -> Nodes:
        return self.results(Node(self, (count, *arguments, *cotangents), (), FLOAT64, steps))

    def forms(self, node: Node) -> list[tuple[Shape, NumpyDType]]:
        return [(x.shape, x.dtype) for x in node.attr.step.results]

    def regions(self, node: Node) -> list[Region]:
        return [node.attr.forward.body, node.attr.step]

    def gradients(
        self, node: Node, cotangents: Mapping[int, Node], wanted: Sequence[int]
    ) -> dict[int, Node]:
        given = tuple(map(argument_like, node.args))
        region = Region(given, _without_checkpoints(node.attr, *given))
        return pull_back(region, node.args, cotangents, wanted)


def _without_checkpoints(steps: StepsBack, count: Node, *values: Node) -> Nodes:
    """A reverse loop as plain loops that reach each state from the start: slow, but derivable."""
    body, carried, limit = steps.forward.body, steps.forward.carried, steps.forward.limit
    fixed, cotangents = values[: len(body.arguments)], values[len(body.arguments) :]
    left, *rest = (argument_like(x) for x in (count, *cotangents, *fixed))
    after, start = rest[: len(cotangents)], rest[len(cotangents) :]
    state = _counted(
        Region((argument_like(count), *body.arguments), body.results), limit, sub(left, 1), start
    )
    step = Region((left, *rest), steps.step(*state, *start[carried:], *after))
    return _counted(step, limit, count, (*cotangents, *fixed))


def _counted(body: Region, limit: int, count: Node, values: Sequence[Node]) -> Nodes:
    """The values after `count` steps. The body's first argument is the number of steps left."""
    left = body.arguments[0]
    counting = Region(body.arguments, (sub(left, 1), *body.results))
    condition = Region(body.arguments, (lt(0, left),))
    return while_(Steps(counting, condition, limit), (count, *values))[1:-1]


repeat = Loop("repeat")
while_ = Loop("while")
reverse = ReverseLoop("reverse")
