"""A system's method as a staged loop, which is also how the executor runs a retained solve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from weakref import WeakKeyDictionary

from tiga.compiler.control import Steps, repeat, while_
from tiga.compiler.implicit import Contract, System, require, solve
from tiga.compiler.ir import Node, Region, argument_like
from tiga.dtypes import float64
from tiga.paging.replay import replay
from tiga.paging.steps import BUNDLES, Run
from tiga.solvers.methods import METHODS, Problem, State
from tiga.storage.rows import RowSource
from tiga.tensors.creation import zeros_like
from tiga.tensors.functions import maximum, where
from tiga.tensors.regions import trace_regions
from tiga.tensors.tensor import Tensor


class Solver:
    """A system, with the values that its maps read."""

    def __init__(self, system: System, values: Sequence[Node]) -> None:
        self.system, self.values = system, values
        self._dot = cache(system.dot)  # a product that is needed twice is taken once

    def project(self, v: Tensor) -> Tensor:
        return self._map(self.system.projection, v)

    def apply(self, v: Tensor) -> Tensor:
        return self.project(self._map(self.system.operator, v))

    def precondition(self, v: Tensor) -> Tensor:
        if (region := self.system.preconditioner).results[0] is region.arguments[0]:
            return v  # which has been projected already
        return self.project(self._map(region, v))

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return Tensor(*self._dot(a.node, b.node))

    def norm(self, v: Tensor) -> Tensor:
        return self.dot(v, v).astype(float64).sqrt().detach()

    def iterate(self, b: Tensor, x: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """From the guess `x`: the last iterate, the steps taken, and the residual norm to reach."""
        contract, length = self.system.contract, self.norm(b := self.project(b))
        threshold = maximum(contract.rtol * length, contract.tolerance)
        if x is None:
            x, r = zeros_like(b), b
        else:
            x = where(length == 0, 0, x) if contract.stops_early else x
            r = b - self.apply(x)
        problem = Problem(self.apply, self.precondition, self.dot, contract.relaxation)
        x = x + 0 * self.norm(r)  # a NaN ends the loop before its first step, but must show
        start, step = METHODS[contract.method](problem, x, r)

        def goes_on(x: Tensor, r: Tensor, rho: Tensor, *_: Tensor) -> Tensor:
            return (self.norm(r) > threshold) & (rho != 0)

        def tested_step(*state: Tensor) -> State:
            """The test is part of the step, where CG has the residual's norm already."""
            return (*(state := step(*state[:-1])), goes_on(*state))

        if contract.stops_early:
            x, *_, count = _loop((*start, goes_on(*start)), tested_step, contract)
        else:
            x, *_, count = _loop(start, step, contract)
        return x, count, threshold

    def judged(self, b: Tensor, guess: Tensor) -> list[Node]:
        """A solve's results. Rounding can let the running residual pass and the true one fail."""
        x, count, threshold = self.iterate(b, guess)
        residual = self.norm(self.project(b) - self.apply(x))
        converged = residual - threshold <= 0  # and not if both are infinite
        return [x.node, converged.node, count.node, residual.node]

    def _map(self, region: Region, v: Tensor) -> Tensor:
        return Tensor(*region(v.node, *self.values))


def _loop(start: State, step: Callable[..., State], contract: Contract) -> State:
    """The last state, then the number of steps. To stop early, a state ends in whether to go on."""
    nodes, limit = [each.node for each in start], contract.max_iterations
    (body, test), outer = trace_regions(
        nodes, lambda *state: [each.node for each in step(*state)], lambda *state: [state[-1].node]
    )
    loop, condition = (while_, test) if contract.stops_early else (repeat, None)
    return tuple(map(Tensor, loop(Steps(body, condition, limit), (*nodes, *outer))))


_lowered: WeakKeyDictionary[System, Region] = WeakKeyDictionary()


def _solve(node: Node, inputs: list[RowSource], run: Run) -> list[RowSource]:
    if (system := node.attr) not in _lowered:

        def loops(b: Tensor, guess: Tensor, *values: Tensor) -> list[Node]:
            return Solver(system, [each.node for each in values]).judged(b, guess)

        (_lowered[system],), _ = trace_regions(list(map(argument_like, node.args)), loops)
    return replay(_lowered[system])(inputs, run)


def _require(node: Node, inputs: list[RowSource], run: Run) -> list[RowSource]:
    value, converged, residual_norm = inputs
    require.check(node.attr[0], converged.whole(), residual_norm.whole())
    return [value]


BUNDLES.update({solve: _solve, require: _require})
