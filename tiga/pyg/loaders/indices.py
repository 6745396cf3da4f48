"""The nodes and links that callers give a loader, as checked row sources."""

from __future__ import annotations

from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.explicit import extremes
from tiga.graphs.sampling.caches import Caches
from tiga.paging.topology.relations import INT64
from tiga.pyg.loaders.fields import INPUTS, Field, source_of
from tiga.pyg.loaders.graphs import checked_times
from tiga.storage.memory.blocks import Spool
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import page_bytes


def checked_nodes(nodes: RowSource, count: int, name: str) -> RowSource:
    if nodes.size and nodes.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {nodes.dtype}")
    low, high = extremes(nodes)
    if low < 0 or high >= count:
        raise IndexError(f"{name} has {low if low < 0 else high}, outside the {count} nodes")
    return nodes


def nodes_in(mask: RowSource) -> RowSource:
    """Where a mask is true. Many are kept on disk."""
    memory = current_scope().memory
    with memory.workspace("reading a mask") as work:
        step = max(min(page_bytes(memory) // 16, mask.size), 1)
        work.reserve(16 * step + mask.read_scratch)
        buffer, nodes = work.array(step, mask.dtype), Spool(memory, INT64)
        for begin, end in spans(mask.size, step):
            nodes.append(begin + np.flatnonzero(mask.rows(begin, end, buffer)))
        return nodes.finish()


def check_length(value: Any, count: int, name: str) -> None:
    if value is not None and len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but there are {count} inputs")


def times_of(value: Any, count: int, name: str) -> RowSource | None:
    check_length(value, count, name)
    return None if value is None else checked_times(source_of(value, name), name)


def input_fields(**values: Any) -> list[Field]:
    return [Field.of(name, x, 0, (INPUTS, None)) for name, x in values.items() if x is not None]


def integers(source: RowSource, index: Array, caches: Caches) -> Array:
    return caches[source].take(index, threads=1).astype(INT64, copy=False)
