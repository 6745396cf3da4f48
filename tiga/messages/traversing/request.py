"""A call of `traverse`, checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.graph import Graph
from tiga.kernels.c.sending import Order
from tiga.messages.binding import Named
from tiga.tensors.creation import full
from tiga.tensors.tensor import Tensor, as_node, is_operand, wrap
from tiga.tensors.tracing import UntraceableError, active_trace


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]
    graph: Graph
    values: Tensor
    frontier: Tensor | Array  # a mask, or rows
    is_maximum: bool
    order: Order
    rounds: int | None
    ndata: Named
    edge: Named
    progress: Callable[[], object] | None

    def message(self, src: Any, dst: Any, edge: Any) -> Tensor:
        """The user's function as it is traced, with a result of the values' dtype."""
        sent, dtype = self.function(src, dst, edge), self.values.dtype
        if (trace := active_trace.get()) and trace.is_random:
            raise UntraceableError("a traversal may send along an edge twice, so it cannot draw")
        if not is_operand(sent):
            raise TypeError(f"the function must return a tensor, not {type(sent).__name__}")
        if type(sent) in (bool, int, float) and np.result_type(dtype.dtype, sent) == dtype.dtype:
            return full((), sent, dtype=dtype)
        message = wrap(as_node(sent))
        if message.ndim > 1:
            raise ValueError(
                f"a traversal sends one number along an edge, not {message.node.shape[1:]}"
            )
        if not np.can_cast(message.node.dtype, dtype.dtype):
            raise TypeError(
                f"the messages are {message.dtype.name}, which values of {dtype.name} cannot "
                "hold; convert one or the other with astype"
            )
        return message.astype(dtype)
