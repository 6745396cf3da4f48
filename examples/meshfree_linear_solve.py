"""Smooth noisy values on scattered points: solve (1 + strength L) u = noisy.

L is the Laplacian of a radius graph, so the positions alone decide who is coupled to whom.
"""

import numpy as np

import tiga as tg

RADIUS, STRENGTH = 0.1, 0.5


class ShiftedLaplacian(tg.MessagePassing):
    def edge(self, src, dst, edge, radius):
        return (1 - edge.distance / radius) * (dst.u - src.u)

    def node(self, dst, total, strength):
        return dst.u + strength * total


def smoothed(points, values):
    return tg.solvers.linear_solve(
        ShiftedLaplacian(),
        values,
        graph=tg.Graph.radius(points, RADIUS),
        field="u",
        params={"radius": RADIUS, "strength": STRENGTH},
        tolerance=1e-8,
        max_iterations=500,
    )


def main(count=1000):
    """The root mean square of the noise, before and after."""
    random = np.random.default_rng(0)
    points = random.random((count, 2))
    clean = np.cos(np.pi * points).prod(1)
    noisy = clean + random.normal(0, 0.2, count)
    smooth = smoothed(tg.from_numpy(points), tg.from_numpy(noisy)).to_numpy()
    before, after = (np.sqrt(np.mean((each - clean) ** 2)) for each in (noisy, smooth))
    print(f"noise: {before:.3f} before, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    main()
