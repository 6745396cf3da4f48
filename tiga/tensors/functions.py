"""Operations on several tensors. Given only Torch tensors, as in `reference`, they are Torch's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops import views
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor, as_node, as_operand, wrap
from tiga.tensors.tracing import active_trace


def _eager(name: str, operands: Sequence[Any]) -> Callable[..., Tensor] | None:
    """Torch's function of that name, if the operands are Torch's and nothing is being traced."""
    is_native = active_trace.get() or any(isinstance(x, Tensor) for x in operands)
    return (
        getattr(sys.modules["torch"], name)
        if not is_native and any(map(is_torch, operands))
        else None
    )


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where the bool `condition` holds, and `y` elsewhere."""
    if eager := _eager("where", [condition, x, y]):
        return eager(condition, x, y)
    return wrap(ew.where(*map(as_operand, (condition, x, y))))


def _extremum(op: ew.Elementwise, x: Any, y: Any) -> Tensor:
    if eager := _eager(op.name, [x, y]):
        return eager(*map(sys.modules["torch"].as_tensor, (x, y)))
    return wrap(op(as_operand(x), as_operand(y)))


def maximum(x: Any, y: Any) -> Tensor:
    """The larger of each pair of elements; NaN if either is. A tie halves the gradient."""
    return _extremum(ew.maximum, x, y)


def minimum(x: Any, y: Any) -> Tensor:
    """The smaller of each pair of elements; NaN if either is. A tie halves the gradient."""
    return _extremum(ew.minimum, x, y)


def concat(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """The tensors end to end along `axis`."""
    if eager := _eager("cat", tensors):
        return eager(list(tensors), axis)
    if not len(tensors):
        raise ValueError("concat needs at least one tensor")
    parts = [as_node(each) for each in tensors]
    views.joined_shape(parts, axis)  # so that an error shows the parts as they were given
    dtype = ew.common_dtype(parts)
    return wrap(views.concat([ew.cast(part, dtype) for part in parts], axis))
