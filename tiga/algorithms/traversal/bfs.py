"""Breadth-first search. The engine pushes from a small frontier and pulls into a large one."""

from __future__ import annotations

from typing import Any

import numpy as np

from tiga.algorithms.checks import Progress, checked_row, own_rows
from tiga.borrowed import uninterrupted
from tiga.dtypes import int32, int64
from tiga.graphs.graph import Graph
from tiga.messages.traversing import traverse
from tiga.tensors.functions import where
from tiga.tensors.tensor import Tensor

UNREACHABLE = 2**63 - 1


def one_hop_more(src: Any, dst: Any, edge: Any) -> Any:
    return src.value + 1


@uninterrupted
def bfs(graph: Graph, source: int, *, progress: Progress = None) -> Tensor:
    """The fewest edges on a path from row `source`; the largest int64 if there is none."""
    rows, source = own_rows(graph, "bfs"), checked_row(graph, source)
    dtype = int32 if graph.num_dst < 2**31 else int64  # half the RAM, for nearly any graph
    never = int(np.iinfo(dtype.dtype).max)
    hops = where(rows == source, 0, never).astype(dtype)
    hops = traverse(one_hop_more, graph, hops, source, order="breadth-first", progress=progress)
    return where(hops == never, UNREACHABLE, hops.astype(int64)).checkpoint()
