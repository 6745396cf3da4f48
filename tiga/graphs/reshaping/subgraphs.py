"""`Graph.subgraph`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.arguments import elements
from tiga.graphs.reshaping.streams import Contents, EdgeCollector, edge_pages, finished
from tiga.paging.routines.gathering import reordered
from tiga.paging.topology.relations import INT64, Checked, index_dtype, positions
from tiga.storage.formats.gfg import NodeIds, TextColumn
from tiga.storage.formats.gfg.ids import IntegerIds, StringIds
from tiga.storage.formats.gfg.texts import BYTE
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import page_bytes
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor


def subgraph(old: Contents, nodes: Any, edges: Any) -> Contents:
    relation, attributes = old
    if nodes is not None and relation.num_src != relation.num_dst:
        raise ValueError(
            f"nodes= needs one set of nodes, but the graph has {relation.num_src} sources and "
            f"{relation.num_dst} destinations; choose its edges with edges="
        )
    node_mask = None if nodes is None else _mask(nodes, "node", relation.num_dst)
    edge_mask = None if edges is None else _mask(edges, "edge", relation.num_edges)
    symmetric = True if attributes.symmetric and edge_mask is None else None
    if node_mask is None:
        return _filtered(old, edge_mask).finish(relation.num_src, "subgraph", symmetric)

    numbers, count = _renumbered(node_mask)
    with current_scope().memory.workspace("subgraph") as work:
        sources = reordered(numbers, Checked(relation, "columns", relation.columns.dtype), work)
        collector = _filtered(old, edge_mask, (node_mask, sources))
    relation, attributes = collector.finish(count, "subgraph", symmetric)
    fields = {
        role: {
            name: rows if role == "edge" else _compressed(rows, node_mask)
            for name, rows in named.items()
        }
        for role, named in attributes.fields.items()
    }
    ids = _kept_ids(attributes.ids, node_mask)
    return Contents(relation, replace(attributes, ids=ids, fields=fields))


def _mask(value: Any, each: str, count: int) -> RowSource:
    if not (isinstance(value, Tensor | np.ndarray) or is_torch(value)):  # a list, a pandas series
        value = np.asarray(value, None if np.size(value) else bool)
    mask = elements(value, f"{each}s")
    if mask.dtype != bool:
        raise TypeError(
            f"{each}s is a mask of bool, with True for each {each} to keep, not {mask.dtype}"
        )
    if mask.shape != (count,):
        raise ValueError(f"{each}s has shape {mask.shape}, but the graph has {count} {each}s")
    return mask


def _filtered(
    old: Contents, edge_mask: RowSource | None, nodes: tuple[RowSource, RowSource] | None = None
) -> EdgeCollector:
    """`nodes` has the mask of the rows, and each edge's new source or -1."""
    collector = EdgeCollector(old)
    extras = [*([] if nodes is None else nodes[1:]), *([] if edge_mask is None else [edge_mask])]
    with closing(edge_pages(old.relation, [*old.edge_fields, *extras])) as pages:
        for extent, offsets, columns, values in pages:
            keep = np.ones(len(columns), bool) if edge_mask is None else values.pop()
            ends = offsets[1:]
            if nodes is not None:
                columns, kept_rows = (
                    values.pop(),
                    nodes[0].rows(extent.rows.start, extent.rows.stop),
                )
                keep = keep & (columns >= 0) & kept_rows.repeat(np.diff(offsets))
                ends = ends[kept_rows]
            chosen = np.flatnonzero(keep)
            if not extent.suspend:
                collector.end_rows(collector.count + chosen.searchsorted(ends))
            collector.add_edges(columns.take(chosen), (each.take(chosen, 0) for each in values))
    return collector


def _steps(*sources: RowSource) -> Iterator[list[Array]]:
    memory = current_scope().memory
    row_bytes = 32 + 2 * sum(each.row_bytes for each in sources)
    step = max(min(page_bytes(memory) // row_bytes, sources[0].shape[0]), 1)
    scratch = max(each.read_scratch for each in sources)
    with memory.reserve(step * row_bytes + scratch, "subgraph"):
        for span in spans(sources[0].shape[0], step):
            yield [each.rows(*span) for each in sources]


def _renumbered(mask: RowSource) -> tuple[Block, int]:
    """The new row of each node, or -1, and how many are kept."""
    numbers = Block.create(current_scope().memory, mask.shape, index_dtype(mask.size))
    done = count = 0
    for (kept,) in _steps(mask):
        numbers.write(done, np.where(kept, np.cumsum(kept) + (count - 1), -1))
        done, count = done + len(kept), count + int(np.count_nonzero(kept))
    return numbers, count


def _compressed(rows: RowSource, mask: RowSource) -> Block:
    spool = Spool(current_scope().memory, rows.dtype, rows.shape[1:])
    for values, kept in _steps(rows, mask):
        spool.append(values.compress(kept, 0))
    return finished(spool, rows.resident)


def _kept_ids(ids: NodeIds | None, mask: RowSource) -> NodeIds:
    """A graph without ids has its row numbers for them."""
    if not isinstance(ids, StringIds):
        values = ids.values if isinstance(ids, IntegerIds) else positions(mask.size)
        return IntegerIds(_compressed(values, mask), "the subgraph")
    memory, done = current_scope().memory, 0
    offsets, text = Spool(memory, INT64), Spool(memory, BYTE)
    offsets.append(np.zeros(1, INT64))
    for batch in ids.batches():
        kept = batch[mask.rows(done, done + len(batch))]
        offsets.append(text.count + np.cumsum(kept.lengths))
        text.append(kept.text)
        done += len(batch)
    return StringIds(TextColumn(offsets.finish(), text.finish(), "the subgraph"), "the subgraph")
