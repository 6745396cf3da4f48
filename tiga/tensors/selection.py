"""Choosing elements: basic indexing, top-k, and the early check of an index."""

from __future__ import annotations

import operator
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from tiga.compiler.ir import TRACED_ROWS, Node, RowMixingError
from tiga.compiler.ops.elementwise import add, mul
from tiga.compiler.ops.indexing import check_bounds, gather, rank
from tiga.compiler.ops.views import permute, positions, reshape, slice_
from tiga.paging.execution.records import value_of
from tiga.storage.rows import spans
from tiga.storage.strided import underlying
from tiga.tensors.tracing import UntraceableError, traced_rows

_INDICES_AT_ONCE = 1 << 15


def select(x: Node, key: Any) -> Node:
    """`x[key]` for integers, slices, `None` and one `...`."""
    parts = list(key) if isinstance(key, tuple) else [key]
    used = sum(part is not None and part is not ... for part in parts)
    dots = [at for at, part in enumerate(parts) if part is ...] or [len(parts)]
    if used > x.ndim or len(dots) > 1:
        raise IndexError(f"{key!r} has too many indices for a {x}")
    parts[dots[0] : dots[0] + 1] = [slice(None)] * (x.ndim - used)
    chosen, shape, axes = x, [], iter(range(x.ndim))
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        axis = next(axes)
        whole = range(x.shape[axis])
        if x.traced and len(whole) == TRACED_ROWS:
            rows = range(traced_rows() or 0)
            if not isinstance(part, slice) or rows[part] != rows:
                raise RowMixingError("indexing mixes values along the first axis")
            shape.append(len(kept := whole))
        elif isinstance(part, slice):
            shape.append(len(kept := whole[part]))
        elif (
            isinstance(part, bool) or not hasattr(part, "__index__") or getattr(part, "shape", None)
        ):
            raise UntraceableError(
                f"indexing with a {type(part).__name__} is not supported; use gather or tg.where"
            )
        elif -len(whole) <= (at := operator.index(part)) < len(whole):
            kept = range(whole[at], whole[at] + 1)
        else:
            raise IndexError(f"index {at} is outside axis {axis} of a {x}")
        chosen = slice_(chosen, axis, kept)
    return reshape(chosen, shape)


def top_k(x: Node, k: int, axis: int, largest: bool) -> tuple[Node, Node]:
    axis = normalize_axis_index(axis, x.ndim)
    order = [{axis: x.ndim - 1, x.ndim - 1: axis}.get(each, each) for each in range(x.ndim)]
    lines = permute(x, order)
    indices = flat = rank(lines, k, largest)
    if x.ndim > 1 and k:
        starts = mul(positions(indices.size // k), lines.shape[-1])
        flat = add(indices, reshape(starts, (*lines.shape[:-1], 1)))
    values = reshape(gather(reshape(lines, [x.size]), reshape(flat, [flat.size])), indices.shape)
    return permute(values, order), permute(indices, order)


def check_known_index(index: Node, rows: int, what: str) -> None:
    """Check an index that is in memory now. Any other is checked when it is read."""
    if (value := value_of(index)) is not None and underlying(value).resident:
        for span in spans(index.size, _INDICES_AT_ONCE):
            check_bounds(value.rows(*span), rows, what)
