"""PageRank, by power iteration."""

from __future__ import annotations

import math
import warnings
from typing import Any

from tiga.algorithms.checks import Progress, computed, node_count, total
from tiga.algorithms.weights import SAFE_SUM, checked_weights, node_distribution
from tiga.borrowed import uninterrupted
from tiga.dtypes import DType, as_dtype, float32, float64, int16, uint8
from tiga.graphs.arguments import count
from tiga.graphs.graph import Graph
from tiga.messages.passing import MessagePassing
from tiga.tensors.control import staged_loop
from tiga.tensors.creation import full
from tiga.tensors.functions import concat, minimum, where
from tiga.tensors.tensor import Tensor

_STEPS_WITHOUT_A_BOUND = 200
_LARGEST_CHANGE = 2  # between two sets of ranks, in the L1 norm
_SAFE_IN_FLOAT32 = 1e15  # a degree: any rank that matters keeps its digits when divided by it
_NARROW_TYPES = {uint8: 255, int16: 32_767}


class Spread(MessagePassing):
    """From each node's share, which is its rank over its degree, to its next share."""

    def __init__(self, dtype: DType) -> None:
        super().__init__()
        self.dtype = dtype

    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        return src.share.astype(float64)  # at a hub, rounding errors would all lean one way

    def node(self, dst: Any, aggregate: Any, restart: Any, damping: float) -> Any:  # type: ignore[override]
        rank = restart * getattr(dst, "preference", 1) + damping * aggregate
        return (rank / _divisor(dst.degree)).astype(self.dtype)


class WeightedSpread(Spread):
    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        return src.share * edge.weight.astype(float64)


def pagerank(
    graph: Graph,
    *,
    damping: float = 0.85,
    iterations: int | None = None,
    tolerance: float = 1e-6,
    max_iterations: int | None = None,
    weight: Any = None,
    personalization: Any = None,
    dtype: DType = float32,
    progress: Progress = None,
) -> Tensor:
    """Ranks that sum to 1: the share of its time that a random walk spends at each node.

    The walk leaves a node along an edge in proportion to `weight`, an edge field's name or an
    array. It restarts with probability `1 - damping`, or if it cannot leave, at a node chosen in
    proportion to `personalization`: an array, or a mapping from ids. Both are even by default.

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
    steps = count(steps, "iterations")
    enough = tolerance if iterations is None else 0
    rank, change = _iterate(graph, damping, steps, enough, weight, personalization, dtype, progress)
    if iterations is None and not change < tolerance:
        message = f"pagerank did not converge in {steps} iterations; raise max_iterations"
        warnings.warn(message, RuntimeWarning, 2)
    return rank


@uninterrupted
def _iterate(
    graph: Graph,
    damping: float,
    steps: int,
    tolerance: float,
    weight: Any,
    personalization: Any,
    dtype: DType,
    progress: Progress,
) -> tuple[Tensor, float]:
    """The ranks, and the last step's change."""
    dst, edge, parts = {}, {}, graph.num_dst
    if personalization is not None:
        dst["preference"], parts = node_distribution(graph, personalization, "personalization"), 1
    if weight is None:
        if steps > 1:
            graph.expect_passes(as_dtype(dtype).dtype.itemsize)
        spread, degree = Spread(dtype), _plain_degree(graph, dtype)
    else:
        edge["weight"] = checked_weights(graph, weight, "pagerank")
        degree = graph.out_degree(edge["weight"]).checkpoint()
        spread = WeightedSpread(_share_dtype(graph, degree, dtype))
    dst["degree"] = degree
    # Only what a node sends along each edge is kept, since its rank follows from that.
    share = 1 / graph.num_dst / _divisor(degree.astype(spread.dtype))

    def step(old: Tensor, stranded: Tensor, change: Tensor) -> tuple[Tensor, ...]:
        restart = (1 - damping + damping * stranded) / parts
        share = spread(graph, {"share": old}, dst, edge, restart=restart, damping=damping)
        moved = total(graph, (share - old).abs() * _divisor(degree)).astype(float64)
        # A step shrinks the change by `damping`; any more is rounding.
        return share, _stranded(graph, share, degree), minimum(moved, damping * change)

    def goes_on(share: Tensor, stranded: Tensor, change: Tensor) -> Tensor:
        return change >= min(tolerance, _LARGEST_CHANGE)

    change = full((), _LARGEST_CHANGE, dtype=float64, device=graph.device)
    start = share, _stranded(graph, share, degree), change
    share, _, change = staged_loop(start, goes_on, step, steps, progress)
    return computed((share * _divisor(degree)).astype(dtype)), change.item()


def _stranded(graph: Graph, share: Tensor, degree: Tensor) -> Tensor:
    """The rank of the nodes that no edge leaves."""
    return total(graph, where(degree == 0, share, 0).astype(float64))


def _divisor(degree: Any) -> Any:
    return where(degree == 0, 1, degree)


def _plain_degree(graph: Graph, dtype: DType) -> Tensor:
    """Kept in as few bytes as hold it, since the rest of the budget keeps edges."""
    degree = graph.out_degree()
    beyond = concat([total(graph, degree > most)[None] for most in _NARROW_TYPES.values()])
    fitting = (
        each for each, count in zip(_NARROW_TYPES, beyond.tolist(), strict=True) if not count
    )
    return degree.astype(next(fitting, dtype)).checkpoint()


def _share_dtype(graph: Graph, degree: Tensor, dtype: DType) -> DType:
    """The ranks' own, unless dividing them by these weighted degrees needs a wider one."""
    if _are_within(graph, degree, _SAFE_IN_FLOAT32):
        return dtype
    if not _are_within(graph, degree, SAFE_SUM):
        raise ValueError(
            f"the weights out of a node add up to more than {SAFE_SUM} or to less than "
            f"{1 / SAFE_SUM:g}, too far for float64; scale them towards 1"
        )
    return float64


def _are_within(graph: Graph, degree: Tensor, factor: float) -> bool:
    """Whether each degree is 0, or within that factor of 1."""
    return not total(graph, (degree > factor) | (_divisor(degree) < 1 / factor)).item()


def _enough_steps(damping: float, tolerance: float) -> int:
    """Each step multiplies the change by `damping` or less."""
    if not (0 < damping < 1 and 0 < tolerance < _LARGEST_CHANGE):
        return _STEPS_WITHOUT_A_BOUND
    return math.ceil((math.log(tolerance) - math.log(_LARGEST_CHANGE)) / math.log(damping)) + 2
