"""A linear solve as one operation, whose gradient is another solve and keeps no iterates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from tiga.compiler.autodiff import backpropagate, pull_back
from tiga.compiler.ir import Bundle, Node, Nodes, Region, argument_like, substitute
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.elementwise import BOOL, FLOAT64, INT64
from tiga.compiler.ops.views import constant, detach, full_like
from tiga.dtypes import NumpyDType, Shape

SOLUTION, CONVERGED, ITERATIONS, RESIDUAL_NORM = range(4)
DEFAULT_RTOL = {16: 1e-2, 32: 1e-5, 64: 1e-8}  # by the bits of a real number


class ConvergenceError(RuntimeError):
    """A solution or its gradient was asked for, and the true residual missed the tolerance."""


@dataclass(frozen=True)
class Contract:
    """How to iterate. The residual's norm should end within `tolerance`, or `rtol` of the rhs's."""

    method: str
    max_iterations: int
    stops_early: bool
    has_guess: bool  # else it is zero
    relaxation: float
    tolerance: float
    rtol: float
    adjoint_rtol: float | None = None


@dataclass(frozen=True, eq=False)
class System:
    """The attribute of a solve. Each map takes a vector, then every value that any map reads.

    The equation is `projection(rhs - operator(x)) = 0`, for an `x` that the projection keeps.
    """

    contract: Contract
    dot: Region  # of two vectors: over all ranks, and in double precision
    measure: Region  # of one vector: a power of two near its peak, and its length in that unit
    operator: Region
    projection: Region
    preconditioner: Region
    adjoint_preconditioner: Region | None = None

    def adjoint(self) -> System:
        """The system of the conjugate transpose, under the same constraints."""
        contract = replace(self.contract, has_guess=False)
        preconditioner = self.adjoint_preconditioner
        if contract.adjoint_rtol is not None:
            contract = replace(contract, tolerance=0.0, rtol=contract.adjoint_rtol)
        if preconditioner is None and contract.method == "cg":
            preconditioner = self.preconditioner
        return replace(
            self,
            contract=contract,
            operator=_transposed(self.operator, "operator"),
            preconditioner=preconditioner or _transposed(self.preconditioner, "preconditioner"),
            adjoint_preconditioner=self.preconditioner,
        )


def _transposed(linear: Region, what: str) -> Region:
    vector, *others = linear.arguments
    cotangent = argument_like(vector)
    (found,) = backpropagate([(linear.results[0], cotangent)], [vector])
    if found is None:
        raise ValueError(f"the {what} has no adjoint, since no gradient reaches its argument")
    return Region((cotangent, *others), substitute([found], {vector: full_like(vector, 0)}))


class Solve(Bundle):
    """Its arguments are the right-hand side, a first guess, and the values that the maps read."""

    dialect = "gf_linalg"

    def __call__(self, system: System, rhs: Node, guess: Node, values: Sequence[Node]) -> Nodes:
        return self.results(Node(self, (rhs, detach(guess), *values), (), FLOAT64, system))

    def forms(self, node: Node) -> list[tuple[Shape, NumpyDType]]:
        (x,) = node.attr.operator.results
        return [(x.shape, x.dtype), ((), BOOL), ((), INT64), ((), FLOAT64)]

    def regions(self, node: Node) -> list[Region]:
        system: System = node.attr
        maps = system.operator, system.projection, system.preconditioner
        return [*filter(None, (system.dot, system.measure, *maps, system.adjoint_preconditioner))]

    def attributes(self, node: Node) -> dict[str, bool | int | float | str]:
        return {key: x for key, x in asdict(node.attr.contract).items() if x is not None}

    def gradients(
        self, node: Node, cotangents: Mapping[int, Node], wanted: Sequence[int]
    ) -> dict[int, Node]:
        """With `adjoint(m) = cotangent`: `m` for the rhs, and that of `-m · operator(x)` else."""
        if SOLUTION not in cotangents:
            return {}
        system: System = node.attr
        (rhs, _, *values), results = node.args, self.results(node)
        cotangent = require(cotangents[SOLUTION], results, "solve")
        unit, stretch = _scales(system, rhs, cotangent, values)
        scaled = ew.mul(ew.mul(cotangent, ew.div(1, unit)), stretch)
        adjoint = self(system.adjoint(), scaled, full_like(rhs, 0), values)
        solved = require(adjoint[SOLUTION], adjoint, "adjoint solve")
        multiplier = ew.mul(ew.mul(solved, ew.div(1, stretch)), unit)

        places, at = [i - 1 for i in wanted if i >= 2], (results[SOLUTION], *values)
        found = pull_back(system.operator, at, {0: ew.neg(multiplier)}, places)
        return {i + 1: x for i, x in found.items()} | ({0: multiplier} if 0 in wanted else {})


def _scales(system: System, rhs: Node, cotangent: Node, values: Sequence[Node]) -> Nodes:
    """The cotangent's unit, and the factor that then gives it the length of the rhs.

    An absolute tolerance then asks as much of it. Without that, a small loss would get no gradient.
    A rhs that is hardly above the tolerance asks too little, so the length has a floor.
    """
    tolerance = system.contract.tolerance
    if not tolerance or system.contract.adjoint_rtol is not None:
        return (constant(1, (), FLOAT64),) * 2
    free = (system.projection(detach(each), *values) for each in (rhs, cotangent))
    size, (unit, length) = (system.measure(*each) for each in free)
    usual = DEFAULT_RTOL[8 * ew.real_dtype(rhs.dtype).itemsize]
    wanted = ew.maximum(ew.mul(*size), max(min(1, tolerance / usual), 100 * tolerance))
    return detach(unit), detach(ew.where(ew.eq(length, 0), 1, ew.div(wanted, length)))


class Require(Bundle):
    """Its first argument, if the solve that its attribute names has converged."""

    dialect = "gf_linalg"

    def __call__(self, value: Node, solved: Nodes, what: str) -> Node:
        arguments = value, solved[CONVERGED], detach(solved[RESIDUAL_NORM])
        return self.results(Node(self, arguments, (), FLOAT64, (what, value.shape, value.dtype)))[0]

    def forms(self, node: Node) -> list[tuple[Shape, NumpyDType]]:
        return [node.attr[1:]]

    def attributes(self, node: Node) -> dict[str, str]:
        return {"converged": node.attr[0]}

    def gradients(
        self, node: Node, cotangents: Mapping[int, Node], wanted: Sequence[int]
    ) -> dict[int, Node]:
        """A gradient may not need the value, and must be refused all the same."""
        if 0 not in wanted:
            return {}
        return {0: self.results(node.with_args((cotangents[0], *node.args[1:])))[0]}

    def check(self, what: str, converged: object, residual_norm: object) -> None:
        if not converged:
            raise ConvergenceError(
                f"the {what} did not converge: the norm of its true residual is "
                f"{residual_norm:.3g}, which misses the tolerance. {_ADVICE[what]}"
            )


_FORWARD_ADVICE = (
    "CG needs a symmetric, positive definite operator; for any other, pass method='bicgstab'. "
    "Otherwise raise max_iterations or the tolerance, pass a preconditioner, or solve in float64. "
    "With iterations=, linear_solve gives the last iterate"
)
_ADVICE = {
    "linear_solve": _FORWARD_ADVICE,
    "solve": f"So it has no gradient. {_FORWARD_ADVICE}",
    "adjoint solve": "Raise max_iterations or adjoint_rtol, or pass an adjoint_preconditioner",
}


solve = Solve("solve")
require = Require("require")
