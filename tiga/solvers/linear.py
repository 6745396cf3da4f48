"""`linear_solve` and `solve`: the same iteration, with two meanings of its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tiga.borrowed import uninterrupted
from tiga.graphs.graph import Graph
from tiga.messages.passing import MessagePassing
from tiga.solvers.arguments import Call, Map, Named
from tiga.solvers.iteration import SolveResult
from tiga.solvers.operation import Solver
from tiga.storage.memory.scope import current_scope
from tiga.tensors.creation import zeros_like
from tiga.tensors.regions import is_staging, run_if_collective
from tiga.tensors.tensor import Tensor, wrap


class _Verdict(Tensor):
    """So that `if result.converged` works. It runs the solve."""

    def __bool__(self) -> bool:
        return bool(self.item())


@uninterrupted
def linear_solve(
    operator: MessagePassing | Map,
    rhs: Any,
    *,
    method: str = "cg",
    graph: Graph | None = None,
    field: str | None = None,
    src: Named | None = None,
    dst: Named | None = None,
    edge: Named | None = None,
    params: Named | None = None,
    iterations: int | None = None,
    tolerance: float | None = None,
    rtol: float | None = None,
    max_iterations: int | None = None,
    initial: Any = None,
    preconditioner: Map | None = None,
    relaxation: float = 1.0,
    projection: Map | None = None,
) -> Any:
    """The `x` with `operator(x) = rhs`. Its gradient is that of the steps taken.

    The norm of its residual is within `tolerance`, or within `rtol` of that of `rhs`; or else
    computing it raises `ConvergenceError`. With `iterations`, it is the iterate after exactly that
    many steps. `projection` zeroes the constrained unknowns, which keep their `initial` values.
    """
    if iterations is not None and (tolerance is not None or rtol is not None):
        raise ValueError("iterations is a fixed count; with a tolerance, pass max_iterations")
    call = Call(rhs, initial, graph)
    solver = call.solver(
        call.contract(
            method, iterations, max_iterations, relaxation, tolerance=tolerance, rtol=rtol
        ),
        operator=call.bound(operator, field, src=src, dst=dst, edge=edge, params=params),
        projection=projection,
        preconditioner=preconditioner,
    )
    held, rhs, guess = _homogeneous(call, solver, projection is not None)
    x = solver.unrolled(rhs, guess)
    return _results(call, [x if held is None else held + x])[0]


@uninterrupted
def solve(
    operator: MessagePassing | Map,
    rhs: Any,
    *,
    method: str = "cg",
    graph: Graph | None = None,
    field: str | None = None,
    src: Named | None = None,
    dst: Named | None = None,
    edge: Named | None = None,
    params: Named | None = None,
    iterations: int | None = None,
    tolerance: float | None = None,
    rtol: float | None = None,
    max_iterations: int | None = None,
    initial: Any = None,
    preconditioner: Map | None = None,
    relaxation: float = 1.0,
    projection: Map | None = None,
    adjoint_rtol: float | None = None,
    adjoint_preconditioner: Map | None = None,
) -> SolveResult:
    """`linear_solve` with a verdict in place of its error, and the gradient of the equation.

    That gradient is an adjoint solve. It raises `ConvergenceError` unless both have converged.
    """
    call = Call(rhs, initial, graph)
    tolerances = {"tolerance": tolerance, "rtol": rtol, "adjoint_rtol": adjoint_rtol}
    solver = call.solver(
        call.contract(method, iterations, max_iterations, relaxation, **tolerances),
        operator=call.bound(operator, field, src=src, dst=dst, edge=edge, params=params),
        projection=projection,
        preconditioner=preconditioner,
        **({"adjoint_preconditioner": adjoint_preconditioner} if adjoint_preconditioner else {}),
    )
    held, rhs, guess = _homogeneous(call, solver, projection is not None)
    x, converged, *rest = solver.retained(rhs, zeros_like(rhs) if guess is None else guess)
    x, verdict, steps, length = _results(call, [x if held is None else held + x, converged, *rest])
    verdict = _Verdict(converged.node) if isinstance(verdict, Tensor) else verdict
    return SolveResult(x, verdict, steps, length.detach())


def _homogeneous(
    call: Call, solver: Solver, is_constrained: bool
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """The values that the constraints hold, and the rhs and the guess for the other unknowns."""
    if not is_constrained or call.initial is None:
        return None, call.rhs, call.initial
    free = solver.project(call.initial)
    held = call.initial - free
    return held, call.rhs - solver.apply(held), free


def _results(call: Call, results: Sequence[Tensor]) -> Sequence[Any]:
    """Torch tensors, computed now, if the call had any and is no part of a program."""
    roots, captured = [each.node for each in results], list(call.trace.captured.values())
    if captured and not is_staging():
        from tiga.tensors.torch_bridge import run

        return run(roots, captured, current_scope())
    call.trace.refuse_torch_gradients(roots)
    run_if_collective(roots)
    return [wrap(root) for root in roots]
