"""Solvers are ordinary Python over tensors: `cg`, `richardson`, and CG written out by hand.

Under `@tg.jit` the handwritten loop is traced and planned once. `cg` is the same method from
`tg.solvers`, with its guards and preconditioners.
"""

import tiga as tg
from tiga.solvers import dot, linear_solve, vector_norm

__all__ = ["cg", "conjugate_gradients", "dot", "linear_solve", "richardson", "vector_norm"]


def cg(operator, rhs, **options):
    """Conjugate gradients, for `iterations` steps or to a `tolerance`; see `linear_solve`."""
    return linear_solve(operator, rhs, method="cg", **options)


def richardson(operator, rhs, *, iterations, relaxation=1.0, **options):
    """`iterations` steps of `x += relaxation * (rhs - operator(x))`."""
    return linear_solve(
        operator, rhs, method="richardson", iterations=iterations, relaxation=relaxation, **options
    )


class ShiftedLaplacian(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return dst.u - src.u

    def node(self, dst, total):
        return dst.u + total


@tg.jit
def conjugate_gradients(apply, b, tolerance, max_iterations):
    x, r, p, rho = tg.zeros_like(b), b, b, dot(b, b)
    for _ in range(max_iterations):
        if rho <= tolerance**2:
            break
        q = apply(p)
        alpha = rho / dot(p, q)
        x = x + alpha * p
        r = r - alpha * q
        next_rho = dot(r, r)
        p = r + next_rho / rho * p
        rho = next_rho
    return x


def main(side=32):
    """The largest error in recovering a known function on a grid."""
    graph, laplacian = tg.Graph.stencil((side, side)), ShiftedLaplacian()

    def apply(u):
        return laplacian(graph, ndata={"u": u})

    known = tg.arange(side * side, dtype=tg.float64).sin()
    x = conjugate_gradients(apply, apply(known), 1e-10, 200)
    error = abs(x - known).max().item()
    print(f"largest error {error:.1e}")
    return error


if __name__ == "__main__":
    main()
