"""The weights that algorithms take, of edges and of nodes. On a placed graph, the owned ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from tiga.algorithms.checks import total
from tiga.dtypes import float64
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping.nodes import owned_range
from tiga.storage.rows import RowSource
from tiga.tensors.creation import adopt, from_numpy, from_source, full
from tiga.tensors.tensor import Tensor

SAFE_SUM = 1e300
"""Dividing by a sum of weights between this and its inverse neither overflows nor underflows."""


def checked_weights(
    graph: Graph, weight: Any, algorithm: str, *, allow_infinite: bool = False, whole: bool = False
) -> Tensor:
    """The edge field of that name, or the array, once no value in it is negative or NaN.

    With `whole`, it has all edges of a placed graph.
    """
    edges = range(graph.relation.num_edges) if whole else owned_range(graph, "edge")
    if isinstance(weight, str):
        rows = _edge_field(graph, weight)
        weight = from_source(rows) if whole else graph.fields("edge")[weight]
    weights = _vector(graph, weight, "weight", len(edges), "edge")
    _check_least(graph, weights, algorithm)
    if not allow_infinite:
        _finite_largest(graph, weights, algorithm)
    return weights


def node_distribution(graph: Graph, weights: Any, name: str) -> Tensor:
    """Weights for all rows, or a mapping from some ids to theirs, as float64 that sums to 1."""
    if isinstance(weights, Mapping):
        weights = _by_row(graph, weights)
    elif isinstance(weights, Set | str):
        raise TypeError(f"{name} needs a weight for each id, as from dict.fromkeys(ids, 1)")
    values = _vector(graph, weights, name, len(owned_range(graph)), "node")
    _check_least(graph, values, name)
    if not (largest := _finite_largest(graph, values, name)):
        raise ValueError(f"{name} is zero for every node; give at least one a positive weight")
    scaled = values.astype(float64) / largest  # so that the sum cannot overflow
    shares: Tensor = scaled / total(graph, scaled).item()
    return shares.checkpoint()


def _edge_field(graph: Graph, name: str) -> RowSource:
    if name not in (fields := graph.attributes.fields["edge"]):
        advice = f"it has {', '.join(map(repr, fields))}" if fields else "import one with weights"
        raise ValueError(f"the graph has no edge field {name!r}; {advice}")
    if ("edge", name) in graph.attributes.categories:
        raise TypeError(f"the edge field {name!r} holds texts, which cannot be weights")
    return fields[name]


def _by_row(graph: Graph, weights: Mapping[Any, Any]) -> Tensor:
    rows, owned = graph.rows_of(list(weights)), owned_range(graph)
    is_mine = (rows >= owned.start) & (rows < owned.stop)
    values = from_numpy(np.array(list(weights.values()), np.float64)[is_mine])
    return values.segment_sum(from_numpy(rows[is_mine] - owned.start), len(owned))


def _vector(graph: Graph, value: Any, name: str, count: int, each: str) -> Tensor:
    """One real number for each edge or node, on the graph's device."""
    vector = adopt(np.array(value) if isinstance(value, list | tuple) else value, name)
    if vector.shape != (shape := (count,)):
        raise ValueError(f"{name} has shape {vector.shape}, but needs {shape}: one for each {each}")
    if vector.node.dtype.kind == "c":
        raise ValueError(f"{name} must hold real numbers, not {vector.dtype}")
    vector = vector.detach() if vector.requires_grad else vector
    return vector if vector.device == graph.device else vector.to(graph.device)


def _check_least(graph: Graph, weights: Tensor, user: str) -> None:
    if not (least := _extreme(graph, weights, "min")) >= 0:
        raise ValueError(f"{user} takes no negative or NaN weights, but one is {least}")


def _finite_largest(graph: Graph, weights: Tensor, user: str) -> float:
    if (largest := _extreme(graph, weights, "max")) == math.inf:
        raise ValueError(f"{user} needs finite weights, but one is inf")
    return largest


def _extreme(graph: Graph, weights: Tensor, which: str) -> float:
    """The "min" or "max" of all ranks' weights. A rank without any counts as one with a zero."""
    mine = weights.astype(float64) if len(weights) else full(1, 0, dtype=float64)
    return float(graph.all_reduce(getattr(mine, which)(), which).item())
