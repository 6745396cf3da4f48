"""Choosing elements: basic indexing, top-k, rows of a table, and the early check of an index."""

from __future__ import annotations

import operator
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from tiga.compiler.ir import ARGUMENT, TRACED_ROWS, Node, RowMixingError, ordered
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.elementwise import add, mul
from tiga.compiler.ops.indexing import check_bounds, gather, rank
from tiga.compiler.ops.lookups import in_range
from tiga.compiler.ops.views import extend, full_like, permute, positions, reshape, slice_
from tiga.compiler.rowwise import each_row, instantiate, placeholder
from tiga.paging.execution.records import value_of
from tiga.storage import shares
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import spans
from tiga.storage.strided import underlying
from tiga.tensors.tracing import UntraceableError, active_trace, traced_rows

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


def traced_gather(table: Node, index: Node) -> Node:
    """A kernel holds its table whole, so rows of a large one are gathered first, as a field."""
    rows, trace = gather(table, index), active_trace.get()
    if not trace or table.nbytes <= shares.KERNEL_TABLE(current_scope().memory.available()):
        return rows
    read = [x for x in ordered([index], lambda x: not x.traced) if x.op in (ARGUMENT, each_row)]
    if len({x.attr for x in read}) != 1 or not all(x in trace.fields for x in read):
        return rows
    # The index of a node without edges may be anything, so it is the kernel that checks.
    chosen = instantiate(index, trace.fields, trace.fields[read[0]].shape[0])
    chosen = ew.minimum(ew.maximum(ew.cast(chosen, ew.INT64), 0), table.shape[0] - 1)
    field = placeholder(table.shape[1:], table.dtype, read[0].attr, table.requires_grad)
    trace.fields[field] = gather(table, chosen)
    is_valid = ew.le(0, in_range(index, table.shape[0], "gather: index"))
    return ew.where(extend(is_valid, field.ndim), field, full_like(field, 0))


def check_known_index(index: Node, rows: int, what: str) -> None:
    """Check an index that is in memory now. Any other is checked when it is read."""
    if (value := value_of(index)) is not None and underlying(value).resident:
        for span in spans(index.size, _INDICES_AT_ONCE):
            check_bounds(value.rows(*span), rows, what)
