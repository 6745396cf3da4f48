"""Conjugate gradients written by hand. Under `@tg.jit` its loop is traced and planned once.

`tg.solvers` has the same method with guards, preconditioners and an implicit gradient.
"""

import tiga as tg
from tiga.solvers import dot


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
