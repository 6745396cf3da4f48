"""Solve -div(k grad u) = f on the unit square with linear triangles, and never assemble a matrix.

The operator gathers each triangle's three unknowns, multiplies them by its own small matrix, and
adds the results back. Run it as `python examples/fem_poisson_2d.py`.
"""

import math
from itertools import pairwise

import numpy as np

import tiga as tg


def mesh(cells):
    """The points (N, 2) and triangles (T, 3) of `cells` x `cells` squares, each cut in two."""
    ticks = np.linspace(0, 1, cells + 1)
    points = np.stack(np.meshgrid(ticks, ticks), -1).reshape(-1, 2)
    corner = np.arange(len(points)).reshape(cells + 1, -1)[:-1, :-1].reshape(-1, 1, 1)
    return points, (corner + np.array([[0, 1, cells + 2], [0, cells + 2, cells + 1]])).reshape(
        -1, 3
    )


def exact(points):
    """The function to find. Its harmonic part gives the boundary values that are not zero."""
    x, y = points.T
    return np.sin(np.pi * x) * np.sin(np.pi * y) + x * y


def source(points):
    return 2 * np.pi**2 * np.sin(np.pi * points).prod(1)


class Elements:
    """The triangles of a mesh, with the stiffness matrix (T, 3, 3) of each."""

    def __init__(self, points, triangles):
        self.count, self.corners = len(points), tg.from_numpy(triangles.reshape(-1))
        at = self.gather(tg.from_numpy(points))
        sides = tg.concat([at[:, 2:], at[:, :2]], 1) - tg.concat([at[:, 1:], at[:, :1]], 1)
        self.area = abs(sides[:, 0, 0] * sides[:, 1, 1] - sides[:, 0, 1] * sides[:, 1, 0]) / 2
        self.stiffness = (sides[:, :, None] * sides[:, None]).sum(3) / (
            4 * self.area[:, None, None]
        )

    def gather(self, values):
        """From a value for each point to one for each corner of each triangle."""
        return values.gather(self.corners).reshape(-1, 3, *values.shape[1:])

    def scatter(self, local):
        return local.reshape(-1).segment_sum(self.corners, self.count)

    def load(self, f):
        """The integral of `f`, which is linear on each triangle, against each basis function."""
        local = self.gather(f)
        return self.scatter(self.area[:, None] * (local + local.sum(1, keepdims=True)) / 12)


def solution(points, triangles, conductivity=1.0):
    """The value at each point. `conductivity` is a number, or has one for each triangle."""
    elements = Elements(points, triangles)
    stiffness = (conductivity * elements.stiffness.T).T
    inside = ((points > 0) & (points < 1)).all(1)

    def operator(u):
        return elements.scatter((stiffness * elements.gather(u)[:, None]).sum(2))

    result = tg.solvers.solve(
        operator,
        elements.load(tg.from_numpy(source(points))),
        initial=np.where(inside, 0, exact(points)),
        projection=lambda u: tg.where(inside, u, 0),
        rtol=1e-10,
    )
    assert result.converged
    return result.solution


def main(sizes=(8, 16, 32, 64)):
    """The order at which the largest error falls, from each mesh to the next."""
    errors = []
    for cells in sizes:
        points, triangles = mesh(cells)
        errors.append(abs(solution(points, triangles) - exact(points)).max().item())
        print(f"{len(triangles):5} triangles: largest error {errors[-1]:.2e}")
    return [math.log2(coarse / fine) for coarse, fine in pairwise(errors)]


if __name__ == "__main__":
    print("orders:", ", ".join(f"{order:.2f}" for order in main()))
