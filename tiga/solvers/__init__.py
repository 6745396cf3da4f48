"""Matrix-free linear solvers, whose operator is a `MessagePassing` or any function of a tensor."""

from tiga.solvers.iteration import SolveResult
from tiga.solvers.linear import linear_solve, solve
from tiga.solvers.operation import ConvergenceError
from tiga.solvers.vectors import dot, vector_norm

__all__ = ["ConvergenceError", "SolveResult", "dot", "linear_solve", "solve", "vector_norm"]
