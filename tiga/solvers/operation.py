"""A solve as an operation of the IR. No other part of the solvers sees the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from tiga.compiler.implicit import DEFAULT_RTOL, Contract, ConvergenceError, System, require, solve
from tiga.compiler.ir import Node, Region
from tiga.graphs.graph import Graph
from tiga.solvers.iteration import Iteration, SolveResult
from tiga.solvers.methods import Problem
from tiga.solvers.vectors import measure, wide_dot
from tiga.tensors.regions import implement, trace_regions
from tiga.tensors.tensor import Tensor

__all__ = ["DEFAULT_RTOL", "Contract", "ConvergenceError", "Solver"]


class Solver:
    """A traced system, with the values that its maps read."""

    def __init__(self, system: System, values: Sequence[Node]) -> None:
        self._system, self._values = system, values
        self._dot = cache(system.dot)  # a product that is needed twice is taken once

    @classmethod
    def traced(
        cls, contract: Contract, like: Tensor, graph: Graph | None, *maps: Callable[..., Tensor]
    ) -> Solver:
        """`maps` are in the order of `System`."""
        vector = [like.node]
        (dot,), _ = trace_regions(vector * 2, lambda a, b: [wide_dot(a, b, graph).node])
        (size,), _ = trace_regions(vector, lambda v: [each.node for each in measure(v, graph)])
        regions, values = trace_regions(vector, *(lambda v, f=f: [f(v).node] for f in maps))
        return cls(System(contract, dot, size, *regions), values)

    def project(self, v: Tensor) -> Tensor:
        return self._map(self._system.projection, v)

    def apply(self, v: Tensor) -> Tensor:
        return self.project(self._map(self._system.operator, v))

    def unrolled(self, b: Tensor, guess: Tensor | None) -> Tensor:
        """The solution as staged loops, whose gradient is that of their steps."""
        if not self._system.contract.stops_early:
            return self._iteration(b).last_iterate(guess)
        results = tuple(each.node for each in self._iteration(b).judged(guess))
        return Tensor(require(results[0], results, "linear_solve"))

    def retained(self, b: Tensor, guess: Tensor) -> SolveResult:
        """The results of one operation, whose gradient is that of the equation."""
        return SolveResult(*map(Tensor, solve(self._system, b.node, guess.node, self._values)))

    def _iteration(self, b: Tensor) -> Iteration:
        def dot(a: Tensor, b: Tensor) -> Tensor:
            return Tensor(*self._dot(a.node, b.node))

        def size(v: Tensor) -> tuple[Tensor, Tensor]:
            unit, length = self._system.measure(v.node)
            return Tensor(unit), Tensor(length)

        contract = self._system.contract
        maps = self.project, self.apply, self._precondition
        return Iteration(Problem(*maps, dot, size, contract.relaxation), contract, b)

    def _precondition(self, v: Tensor) -> Tensor:
        if (region := self._system.preconditioner).results[0] is region.arguments[0]:
            return v  # which has been projected already
        return self.project(self._map(region, v))

    def _map(self, region: Region, v: Tensor) -> Tensor:
        return Tensor(*region(v.node, *self._values))


def _as_loops(system: System, b: Tensor, guess: Tensor, *values: Tensor) -> list[Node]:
    solver = Solver(system, [each.node for each in values])
    return [
        each.node
        for each in solver._iteration(b).judged(guess if system.contract.has_guess else None)
    ]


implement(solve, _as_loops)
