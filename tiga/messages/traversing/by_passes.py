"""A traversal with a pass over all the edges for each round: on any device, ranks and budget."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tiga.compiler.ir import Node, ordered, substitute
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.lookups import NO_FAULT, Guard
from tiga.compiler.ops.reductions import identity_of
from tiga.compiler.ops.views import extend
from tiga.dtypes import category
from tiga.graphs.sweeping.nodes import owned_range
from tiga.kernels.c.sending import Order
from tiga.messages import reducers
from tiga.messages.binding import Fields
from tiga.messages.passing import MessagePassing
from tiga.messages.traversing.request import Request
from tiga.paging.execution.realize import realize
from tiga.paging.traversal.frontier_pass import NOT_A_NUMBER
from tiga.tensors.creation import adopt, arange, from_numpy, full, ones
from tiga.tensors.functions import where
from tiga.tensors.tensor import Tensor, wrap


def by_passes(request: Request) -> Tensor:
    values, frontier = request.values, _mask(request)
    visited = frontier if request.order is Order.BREADTH_FIRST else None
    one_round = _Round(request)
    for _ in itertools.count() if request.rounds is None else range(request.rounds):
        if not _count(request, frontier):
            break
        best = one_round.best_messages(values, frontier, visited)
        if category(values.node.dtype) == "f" and _count(request, best != best):
            raise ValueError(NOT_A_NUMBER)
        frontier = (best > values if request.is_maximum else best < values).checkpoint()
        values = where(frontier, best, values).checkpoint()
        visited = None if visited is None else (visited | frontier).checkpoint()
        realize([x.node for x in (values, frontier, visited) if x is not None], hold=False)
        if request.progress:
            request.progress()
    return values


class _Round(MessagePassing):
    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request, dtype = request, request.values.dtype
        self.reducer = reducers.max() if request.is_maximum else reducers.min()
        worst = identity_of(ew.maximum if request.is_maximum else ew.minimum, dtype.dtype)
        self.worst = full((), worst, dtype=dtype)

    def best_messages(self, values: Tensor, frontier: Tensor, visited: Tensor | None) -> Tensor:
        request = self.request
        src, dst = {**request.ndata, "is sending": frontier}, {**request.ndata}
        level = None if visited is None else self._common_value(values, frontier)
        if level is None:
            src["value"] = values
        if visited is not None:
            dst["is open"] = ~visited
        best = self(request.graph, src, dst, request.edge, level=level)
        return adopt(best, "the messages").detach()

    def edge(self, src: Any, dst: Any, edge: Any, level: Any) -> Any:  # type: ignore[override]
        request, is_sent = self.request, src["is sending"]
        if request.order is Order.BREADTH_FIRST:
            is_sent = is_sent & dst["is open"]
        own = {name: src[name] for name in request.ndata}
        own["value"] = src.value if level is None else where(is_sent, level, level)
        theirs = {name: dst[name] for name in request.ndata}
        message = request.message(Fields("src", own), Fields("dst", theirs), edge)
        return where(is_sent, wrap(_faulting_only(is_sent.node, message.node)), self.worst)

    def _common_value(self, values: Tensor, frontier: Tensor) -> Tensor | None:
        """That of all the frontier, if it has one. A pass then reads one byte of each source."""
        candidates = where(frontier, values, self.worst)
        mine = getattr(candidates, self.reducer.name)() if len(values) else self.worst
        best = self.request.graph.all_reduce(mine, self.reducer.name)
        return None if _count(self.request, frontier & (values != best)) else best


def _faulting_only(is_sent: Node, message: Node) -> Node:
    """The message, without errors such as a division by zero on edges that send nothing."""
    faults = (x.args[1] for x in ordered([message]) if isinstance(x.op, Guard) and x.traced)
    for fault in reversed(list(dict.fromkeys(faults))):
        masked = ew.where(extend(is_sent, fault.ndim), fault, NO_FAULT)
        (message,) = substitute([message], {fault: masked})
    return message


def _mask(request: Request) -> Tensor:
    rows, owned, device = request.frontier, owned_range(request.graph), request.graph.device
    if isinstance(rows, Tensor):
        return rows
    if len(rows) == 1:
        is_it: Tensor = arange(owned.start, owned.stop, device=device) == rows.item()
        return is_it
    mine = from_numpy(np.unique(rows[(rows >= owned.start) & (rows < owned.stop)]) - owned.start)
    mask: Tensor = ones(len(mine), device=device).segment_sum(mine.to(device), len(owned)) > 0
    return mask


def _count(request: Request, mask: Tensor) -> int:
    return int(request.graph.all_reduce(mask.sum()).item())
