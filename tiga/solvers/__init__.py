"""Matrix-free linear solvers, whose operator is a `MessagePassing` or any function of a tensor."""

from tiga.compiler.implicit import ConvergenceError
from tiga.solvers.linear import SolveResult, linear_solve, solve
from tiga.solvers.vectors import dot, vector_norm

__all__ = ["ConvergenceError", "SolveResult", "dot", "linear_solve", "solve", "vector_norm"]
