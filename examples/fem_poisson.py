"""Solve -u'' = sin(pi x) on an uneven mesh of [0, 1], with u = 0 at both ends.

Each linear element is a pair of edges, so the stiffness matrix is a `MessagePassing`.
"""

import numpy as np

import tiga as tg


class Stiffness(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return edge.conductivity * (dst.u - src.u) / abs(dst.x - src.x)


def chain(count):
    """Each node's edges from its two neighbours, and the element that each edge belongs to."""
    left = np.arange(count - 1)
    graph = tg.Graph.from_coo(np.r_[left, left + 1], np.r_[left + 1, left])
    return graph, tg.from_numpy(np.r_[left, left]).gather(graph.edge_order)


def solution(x, conductivity, f):
    """At the nodes `x`, for a conductivity in each element and a source at each node."""
    graph, element = chain(len(x))
    inside = (x > x[0]) & (x < x[-1])
    return tg.solvers.solve(
        Stiffness(),
        f * np.gradient(x),
        graph=graph,
        field="u",
        src={"x": x},
        dst={"x": x},
        edge={"conductivity": conductivity.gather(element)},
        projection=lambda u: tg.where(inside, u, 0),
    )


def main(elements=100):
    """The largest difference from the closed form."""
    x = np.linspace(0, 1, elements + 1) ** 1.5
    result = solution(x, tg.ones(elements, dtype=tg.float64), np.sin(np.pi * x))
    error = abs(result.solution - np.sin(np.pi * x) / np.pi**2).max().item()
    print(f"{result.iterations.item()} iterations, largest error {error:.2e}")
    return error


if __name__ == "__main__":
    main()
