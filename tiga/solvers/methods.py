"""The iterative methods. Each takes a guess and its residual, and returns a state and its step.

A state begins with the iterate `x`, its running residual `r`, and a scalar `rho` that becomes zero
when the method has broken down. From then on, a step changes nothing.

Residuals and directions are in multiples of a `unit` near the first residual's largest element,
so that their products neither overflow nor underflow. Only `x` has its true size.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass

from tiga.tensors.creation import ones
from tiga.tensors.functions import where
from tiga.tensors.tensor import Tensor

State = tuple[Tensor, ...]
Iteration = tuple[State, Callable[..., State]]

_ORTHOGONAL = 1e-7  # a cosine


@dataclass(frozen=True)
class Problem:
    """The operator `A` and the preconditioner `M` are both followed by `project`."""

    project: Callable[[Tensor], Tensor]
    A: Callable[[Tensor], Tensor]
    M: Callable[[Tensor], Tensor]
    dot: Callable[[Tensor, Tensor], Tensor]
    measure: Callable[[Tensor], tuple[Tensor, Tensor]]  # a unit, and the length in that unit
    relaxation: float


def cg(problem: Problem, x: Tensor, r: Tensor, unit: Tensor) -> Iteration:
    """Conjugate gradients, for an operator that is Hermitian and positive definite."""
    A, M, dot = problem.A, problem.M, problem.dot

    def step(x: Tensor, r: Tensor, rho: Tensor, p: Tensor) -> State:
        q = A(p)
        alpha = _ratio(rho, dot(p, q))
        r = r - alpha * q
        z = M(r)
        next_rho = _unless_stalled(alpha, dot(r, z))
        return x + unit * (alpha * p), r, next_rho, z + _ratio(next_rho, rho) * p

    z = M(r)
    return (x, r, dot(r, z), z), step


def bicgstab(problem: Problem, x: Tensor, r: Tensor, unit: Tensor) -> Iteration:
    """Van der Vorst's method for any operator, preconditioned from the right."""
    A, M, dot, shadow = problem.A, problem.M, problem.dot, r

    def step(x: Tensor, r: Tensor, rho: Tensor, p: Tensor) -> State:
        y = M(p)
        v = A(y)
        alpha = _ratio(rho, dot(shadow, v))
        s = r - alpha * v
        z = M(s)
        t = A(z)
        u = alpha.detach() * t  # the operator's size cancels, so that it is never squared
        overlap, square = dot(u, s), dot(u, u)
        # Where no step along `t` helps, any other keeps the recurrence alive.
        is_stalled = abs(overlap) < _ORTHOGONAL * abs(square).sqrt() * abs(dot(s, s)).sqrt()
        omega = where(is_stalled, alpha, alpha.detach() * _ratio(overlap, square))
        r = s - omega * t
        next_rho = _unless_stalled(omega, dot(shadow, r))
        beta = _ratio(next_rho, rho) * _ratio(alpha, omega)
        return x + unit * (alpha * y + omega * z), r, next_rho, r + beta * (p - omega * v)

    return (x, r, dot(shadow, r), r), step


def richardson(problem: Problem, x: Tensor, r: Tensor, unit: Tensor) -> Iteration:
    """Damped corrections by the residual. With a diagonal preconditioner it is Jacobi's method."""

    def step(x: Tensor, r: Tensor, rho: Tensor) -> State:
        correction = problem.relaxation * problem.M(r)
        return x + unit * correction, r - problem.A(correction), rho

    return (x, r, ones((), device=x.device)), step


METHODS = {method.__name__: method for method in (cg, bicgstab, richardson)}


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, or zero where `b` has vanished. Neither it nor its gradient divides by zero."""
    vanished = abs(b) < sys.float_info.min
    return where(vanished, 0, a / where(vanished, 1, b))


def _unless_stalled(step_length: Tensor, value: Tensor) -> Tensor:
    return where(abs(step_length) > 0, value, 0)
