"""A linear solve as one operation, whose gradient is another solve and keeps no iterates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from tiga.compiler.autodiff import backpropagate, pull_back
from tiga.compiler.ir import Bundle, Node, Nodes, Region, argument_like, substitute
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.elementwise import BOOL, FLOAT64, INT64
from tiga.compiler.ops.views import detach, full_like
from tiga.dtypes import NumpyDType, Shape

SOLUTION, CONVERGED, ITERATIONS, RESIDUAL_NORM = range(4)


class ConvergenceError(RuntimeError):
    """The gradient of a solve was asked for, and it or its adjoint has not converged."""


@dataclass(frozen=True)
class Contract:
    """How to iterate. The residual's norm should end within `tolerance`, or `rtol` of the rhs's."""

    method: str
    max_iterations: int
    stops_early: bool
    tolerance: float
    rtol: float
    relaxation: float
    adjoint_rtol: float | None = None


@dataclass(frozen=True, eq=False)
class System:
    """The attribute of a solve. Each map takes a vector, then every value that any map reads.

    The equation is `projection(rhs - operator(x)) = 0`, for an `x` that the projection keeps.
    """

    contract: Contract
    dot: Region  # of two vectors: over all ranks, and in double precision
    operator: Region
    projection: Region
    preconditioner: Region
    adjoint_preconditioner: Region | None = None

    def adjoint(self) -> System:
        """The system of the conjugate transpose, under the same constraints."""
        contract, preconditioner = self.contract, self.adjoint_preconditioner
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
        return [each for each in (system.dot, *maps, system.adjoint_preconditioner) if each]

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
        if node.saved:  # it has run, so there is no need to wait with the refusal
            require.check("solve", node.saved[CONVERGED].whole(), node.saved[RESIDUAL_NORM].whole())
        cotangent = require(cotangents[SOLUTION], results, "solve")
        scale = _scale(system, rhs, cotangent, values)
        adjoint = self(system.adjoint(), ew.mul(cotangent, scale), full_like(rhs, 0), values)
        multiplier = ew.div(require(adjoint[SOLUTION], adjoint, "adjoint solve"), scale)

        places, at = [i - 1 for i in wanted if i >= 2], (results[SOLUTION], *values)
        found = pull_back(system.operator, at, {0: ew.neg(multiplier)}, places)
        return {i + 1: x for i, x in found.items()} | ({0: multiplier} if 0 in wanted else {})


def _scale(system: System, rhs: Node, cotangent: Node, values: Sequence[Node]) -> ew.Operand:
    """What gives the cotangent the length of the rhs, or at least 1.

    An absolute tolerance then asks as much of it. Without that, a small loss would get no gradient.
    """
    if not system.contract.tolerance or system.contract.adjoint_rtol is not None:
        return 1
    free = (system.projection(detach(each), *values) for each in (rhs, cotangent))
    wanted, given = (ew.abs_(*system.dot(*each, *each)) for each in free)
    return detach(ew.where(ew.eq(given, 0), 1, ew.sqrt(ew.div(ew.maximum(wanted, 1), given))))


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
        return dict(cotangents) if 0 in wanted else {}

    def check(self, what: str, converged: object, residual_norm: object) -> None:
        if not converged:
            prefix = "" if what == "solve" else "adjoint_"
            raise ConvergenceError(
                f"the {what} did not converge (its residual norm is {residual_norm:.3g}), so there "
                f"is no implicit gradient; raise max_iterations or {prefix}rtol, pass a better "
                f"{prefix}preconditioner, or differentiate the steps with linear_solve"
            )


solve = Solve("solve")
require = Require("require")
