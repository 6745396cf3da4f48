"""PageRank, by power iteration."""

from __future__ import annotations

import warnings
from typing import Any

from tiga.algorithms.checks import Progress, node_count, total
from tiga.dtypes import CPU, DType, as_dtype, float32
from tiga.graphs.graph import Graph
from tiga.messages.passing import MessagePassing
from tiga.paging.kept_tiles import expect_passes
from tiga.tensors.creation import full
from tiga.tensors.functions import maximum, where
from tiga.tensors.tensor import Tensor


class Spread(MessagePassing):
    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        return src.share

    def node(self, dst: Any, aggregate: Any, base: Any, damping: float) -> Any:  # type: ignore[override]
        return (base + damping * aggregate) / maximum(dst.degree, 1)


def pagerank(
    graph: Graph,
    *,
    damping: float = 0.85,
    iterations: int | None = None,
    tolerance: float = 1e-6,
    max_iterations: int = 200,
    dtype: DType = float32,
    progress: Progress = None,
) -> Tensor:
    """Unweighted ranks that sum to 1. A node without out-edges spreads its rank over all nodes.

    It runs exactly `iterations` steps, or else until a step changes the ranks by less than
    `tolerance` in the L1 norm.
    """
    nodes = node_count(graph, "pagerank")
    steps = max_iterations if iterations is None else iterations
    if not 0 <= damping <= 1 or not tolerance >= 0 or steps < 0:
        raise ValueError(
            "pagerank needs damping in [0, 1], and no negative tolerance or iterations"
        )
    if as_dtype(dtype).dtype.char not in "fd":
        raise TypeError(f"dtype is tg.float32 or tg.float64, not {dtype}")
    if not nodes:
        return full(0, 0, dtype=dtype)
    if steps > 1 and graph.device is CPU and not graph.is_distributed:
        expect_passes(graph.relation, as_dtype(dtype).dtype.itemsize)
    # Only what a node sends along each edge is kept, since its rank follows from that.
    degree, spread = graph.out_degree().astype(dtype).checkpoint(), Spread()
    share = 1 / nodes / maximum(degree, 1)
    for _ in range(steps):
        stranded = total(graph, where(degree == 0, share, 0))
        old, base = share, (1 - damping + damping * stranded) / nodes
        share = spread(graph, {"share": old}, {"degree": degree}, base=base, damping=damping)
        change = total(graph, (share - old).abs() * maximum(degree, 1)).item()
        if progress:
            progress()
        if iterations is None and change < tolerance:
            break
    else:
        if iterations is None:
            warnings.warn(f"pagerank did not converge in {steps} iterations", RuntimeWarning, 2)
    rank = (share * maximum(degree, 1)).checkpoint()
    rank.sum().item()  # computes it now; unlike `realize`, this lets it go to disk if it must
    return rank
