"""A method's steps as staged loops, and the verdict on where they end."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from tiga.dtypes import float64, int64
from tiga.solvers.methods import METHODS, Problem, State
from tiga.tensors.control import staged_loop
from tiga.tensors.creation import full
from tiga.tensors.functions import maximum, where
from tiga.tensors.tensor import Tensor

if TYPE_CHECKING:
    from tiga.compiler.implicit import Contract


class SolveResult(NamedTuple):
    """What `solve` returns: four tensors, of which the last three have no axes."""

    solution: Any
    converged: Any
    iterations: Any
    residual_norm: Any


class Iteration:
    """The way to the solution for one right-hand side."""

    def __init__(self, problem: Problem, contract: Contract, b: Tensor) -> None:
        self.problem, self.contract, self.b = problem, contract, problem.project(b)
        self._size = unit, length = problem.measure(self.b.detach())
        self._threshold = maximum(contract.rtol * length * unit, contract.tolerance)

    def last_iterate(self, guess: Tensor | None) -> Tensor:
        """After the fixed number of steps."""
        x, r, unit, _ = self._start(guess)
        start, step = METHODS[self.contract.method](self.problem, x, r * (1 / unit), unit)
        last: Tensor = staged_loop(start, None, step, self.contract.max_iterations)[0]
        return last

    def judged(self, guess: Tensor | None) -> SolveResult:
        """Where the steps end, with the verdict of the true residual."""
        limit = self.contract.max_iterations
        count = full((), 0 if self.contract.stops_early else limit, dtype=int64)
        if self.contract.stops_early:
            x, r, unit, length = self._start(guess)
            state = x, r, unit, length, count, (unit * length > self._threshold) & (count < limit)
            x, _, unit, length, count, _ = staged_loop(state, _goes_on, self._round, limit)
        else:
            _, unit, length = self._residual(x := self.last_iterate(guess))
        norm = (unit * length).detach()
        return SolveResult(x, (norm <= self._threshold) & (norm < math.inf), count, norm)

    def _start(self, x: Tensor | None) -> State:
        """A NaN allows no step, but must show in the iterate."""
        if x is None:
            zero = (0 * self._size[1]).astype(self.b.dtype)
            return zero.broadcast_to(self.b.shape), self.b, *self._size
        x = where(self._size[1] == 0, 0, x) if self.contract.stops_early else x
        r, unit, length = self._residual(x)
        return x + 0 * length, r, unit, length

    def _residual(self, x: Tensor) -> State:
        r = self.b - self.problem.A(x)
        return r, *self.problem.measure(r.detach())

    def _round(self, x: Tensor, r: Tensor, unit: Tensor, length: Tensor, *rest: Tensor) -> State:
        """Steps until the running residual passes, or the method breaks down.

        Rounding can carry that residual below the true one. So another round starts from the true
        one, for as long as that fails and has fallen.
        """
        limit, unit = self.contract.max_iterations, unit.detach()
        start, step = METHODS[self.contract.method](self.problem, x, r * (1 / unit), unit)
        threshold = self._threshold / unit

        def tested(state: State, count: Tensor) -> State:
            """The test is part of the step, where CG has the residual's norm already."""
            _, r, rho, *_ = state
            norm = self.problem.dot(r, r).astype(float64).sqrt().detach()
            fails = (norm > threshold) & (norm < math.inf)
            return *state, count, fails & (rho != 0) & (count < limit)

        x, *_, count, _ = staged_loop(
            tested(start, rest[0]),
            _goes_on,
            lambda *state: tested(step(*state[:-2]), state[-2] + 1),
            limit,
        )
        r, new_unit, new_length = self._residual(x)
        has_fallen = new_unit / unit * new_length < length
        goes_on = (new_unit * new_length > self._threshold) & has_fallen & (count < limit)
        return x, r, new_unit, new_length, count, goes_on


def _goes_on(*state: Tensor) -> Tensor:
    return state[-1]
