"""Each row's edges in order of time, so that those up to a moment are a range."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.reshaping.streams import edge_records
from tiga.paging.caching.row_cache import RowCache
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology.relations import INT64, Relation, positions
from tiga.storage import shares
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Appender, RowSource

_WHAT = "sorting edges by time"


class Timeline:
    """`order` has the edges' positions by row and then by time, and `times` has their times."""

    def __init__(self, relation: Relation, times: RowSource) -> None:
        memory, count = current_scope().memory, relation.num_edges
        with Job(current_scope(), 24 * count, _WHAT), memory.workspace(_WHAT) as work:
            room = shares.LAYOUT(memory.available())
            self.times, self.order = (
                Block.create(memory, (count,), INT64, room=room) for _ in "ab"
            )
            budget, columns = shares.TWO_SORTS(memory.available()), [((), INT64)] * 2
            by_row = work.enter_context(Sorter(memory, budget, columns, _WHAT, count))
            with Sorter(memory, budget, columns, _WHAT, count) as by_time:
                with closing(edge_records(relation, [times, positions(count)])) as records:
                    for _, rows, moments, places in records:
                        by_time.add(moments.astype(INT64), rows, places)
                for moments, rows, places in by_time.sorted():
                    by_row.add(rows, moments, places)
            add_times, add_order = Appender(self.times), Appender(self.order)
            for _, moments, places in by_row.sorted():
                add_times(moments)
                add_order(places)


def end_at(ranges: Array, moments: Array, times: RowCache) -> None:
    """Shorten each range to the edges that are no later than its moment, by a binary search."""
    low, high = ranges[:, 0].copy(), ranges[:, 1]
    while len(unsettled := np.flatnonzero(low < high)):
        middle = (low[unsettled] + high[unsettled]) // 2
        is_later = times.take(middle, threads=1) > moments[unsettled]
        high[unsettled[is_later]] = middle[is_later]
        low[unsettled[~is_later]] = middle[~is_later] + 1
