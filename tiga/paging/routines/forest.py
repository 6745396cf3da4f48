"""A spanning forest in one pass over the edges, even if the rows do not fit in memory.

Union-find runs on one block of rows at a time, last block first. What a block cannot settle
becomes an edge between earlier rows, in a scratch list that only shrinks.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.toolchain import routine
from tiga.paging.topology import relations
from tiga.paging.topology.pages import edge_chunks
from tiga.paging.topology.relations import INT64, Relation
from tiga.storage import shares
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import page_bytes

_SOURCE = Path(__file__).with_suffix(".c")


def spanning_forest(relation: Relation) -> RowSource:
    """For each row an earlier row of its component, or itself if it is the component's first."""
    memory, count = current_scope().memory, relation.num_dst
    forest = Block.create(memory, (count,), INT64, room=shares.REUSED_VALUE(memory.available()))
    with memory.workspace("finding components") as work:
        rows = relations.positions(count)
        work.reserve(rows.read_scratch)
        step = max(1, min(count, shares.NODE_TABLE(memory.available()) // 8))
        buffer, edges = work.array(step, INT64), _pairs_of(relation)
        for begin, end in reversed(list(spans(count, step))):
            parents, left = rows.rows(begin, end, buffer), Spool(memory, INT64, (2,))
            with closing(edges):
                for pairs in edges:
                    left.append(
                        pairs[: routine(_SOURCE, "join")(parents, begin, pairs, len(pairs))]
                    )
            routine(_SOURCE, "flatten")(parents, begin, len(parents))
            forest.write(begin, parents)
            edges = _pages_of(left.finish())
    return forest


def _pairs_of(relation: Relation) -> Generator[Array]:
    with closing(edge_chunks(relation)) as chunks:
        yield from (np.stack(ends, axis=1, dtype=np.int64) for ends in chunks)


def _pages_of(pairs: RowSource) -> Generator[Array]:
    memory = current_scope().memory
    with memory.workspace("finding components") as work:
        step = max(1, min(pairs.shape[0], page_bytes(memory) // pairs.row_bytes))
        buffer = work.array((step, 2), INT64)
        yield from (pairs.rows(*span, buffer) for span in spans(pairs.shape[0], step))
