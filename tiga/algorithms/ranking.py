"""PageRank, by power iteration."""

from __future__ import annotations

import math
import warnings
from typing import Any

from tiga.algorithms.checks import Progress, node_count, total
from tiga.borrowed import uninterrupted
from tiga.dtypes import DType, as_dtype, float32, float64
from tiga.graphs.graph import Graph
from tiga.messages.passing import MessagePassing
from tiga.tensors.creation import full
from tiga.tensors.functions import maximum, where
from tiga.tensors.tensor import Tensor

_STEPS_WITHOUT_A_BOUND = 200


class Spread(MessagePassing):
    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        return src.share.astype(float64)  # at a hub, rounding errors would all lean one way

    def node(self, dst: Any, aggregate: Any, base: Any, damping: float) -> Any:  # type: ignore[override]
        return ((base + damping * aggregate) / maximum(dst.degree, 1)).astype(dst.degree.dtype)


def pagerank(
    graph: Graph,
    *,
    damping: float = 0.85,
    iterations: int | None = None,
    tolerance: float = 1e-6,
    max_iterations: int | None = None,
    dtype: DType = float32,
    progress: Progress = None,
) -> Tensor:
    """Unweighted ranks that sum to 1. A node without out-edges spreads its rank over all nodes.

    It runs exactly `iterations` steps, or else until a step changes the ranks by less than
    `tolerance` in the L1 norm, rounding to `dtype` aside. It warns if `max_iterations` end it.
    """
    nodes = node_count(graph, "pagerank")
    steps = max_iterations if iterations is None else iterations
    if not 0 <= damping <= 1 or not tolerance >= 0 or (steps or 0) < 0:
        raise ValueError(
            "pagerank needs damping in [0, 1], and no negative tolerance or iterations"
        )
    if as_dtype(dtype).dtype.char not in "fd":
        raise TypeError(f"dtype is tg.float32 or tg.float64, not {dtype}")
    if not nodes:
        return full(0, 0, dtype=dtype)
    if steps is None:
        steps = _enough_steps(damping, tolerance)
    enough = tolerance if iterations is None else 0
    rank, change = _iterate(graph, damping, steps, enough, dtype, progress)
    if iterations is None and not change < tolerance:
        message = f"pagerank did not converge in {steps} iterations; raise max_iterations"
        warnings.warn(message, RuntimeWarning, 2)
    return rank


@uninterrupted
def _iterate(
    graph: Graph, damping: float, steps: int, tolerance: float, dtype: DType, progress: Progress
) -> tuple[Tensor, float]:
    """The ranks, and the last step's change."""
    if steps > 1:
        graph.expect_passes(as_dtype(dtype).dtype.itemsize)
    # Only what a node sends along each edge is kept, since its rank follows from that.
    nodes, degree, spread = graph.num_dst, graph.out_degree().astype(dtype).checkpoint(), Spread()
    share, change = 1 / nodes / maximum(degree, 1), 2.0
    for _ in range(steps):
        stranded = total(graph, where(degree == 0, share, 0).astype(float64))
        old, base = share, (1 - damping + damping * stranded) / nodes
        share = spread(graph, {"share": old}, {"degree": degree}, base=base, damping=damping)
        measured = total(graph, (share - old).abs() * maximum(degree, 1)).item()
        change = min(measured, damping * change)  # a step shrinks it so; any more is rounding
        if progress:
            progress()
        if change < tolerance:
            break
    rank = (share * maximum(degree, 1)).checkpoint()
    rank.sum().item()  # computes it now; unlike `realize`, this lets it go to disk if it must
    return rank, change


def _enough_steps(damping: float, tolerance: float) -> int:
    """The change starts at 2 or less, and each step multiplies it by `damping` or less."""
    if not (0 < damping < 1 and 0 < tolerance < 2):
        return _STEPS_WITHOUT_A_BOUND
    return math.ceil((math.log(tolerance) - math.log(2)) / math.log(damping)) + 2
