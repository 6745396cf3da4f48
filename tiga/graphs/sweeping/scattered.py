"""Rows that a C routine visits in an order of its own."""

from __future__ import annotations

import numpy as np

from tiga.graphs.sweeping.adjacency import Adjacency
from tiga.graphs.sweeping.job import NodeJob
from tiga.graphs.sweeping.sweep import read_in_parts
from tiga.paging.caching.row_cache import Cursors, RowCache
from tiga.paging.topology.relations import INT32, INT64
from tiga.storage import shares
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSource


class ScatteredRows:
    """`cursors[thread]` has two of `cursor.h`'s cursors: on int64 offsets, and on int32 columns.

    Rows that `fit` are read at once. Any others pass through a cache, in what the job spares.
    The routine must check what it reads.
    """

    def __init__(self, job: NodeJob, edges: Adjacency) -> None:
        self._job, self._relation = job, edges.relation
        offsets, columns = edges.relation.offsets, edges.relation.columns
        assert (offsets.dtype, columns.dtype) == (INT64, INT32)
        self._work = job.enter_context(current_scope().memory.workspace("reading the edges"))
        self.in_memory = self.fit(job, columns.size)
        if self.in_memory:
            offsets, columns = self._loaded(offsets), self._loaded(columns)
        self._opened = [self._open(offsets, shares.CACHED_OFFSETS), self._open(columns, shares.ALL)]
        self.cursors = np.stack([each.addresses for each in self._opened], axis=1)

    @staticmethod
    def fit(job: NodeJob, num_edges: int) -> bool:
        """Whether rows with that many edges fit in memory, beside the job's arrays."""
        return 8 * job.nodes + 4 * num_edges <= shares.WHOLE_ROWS(job.spare)

    def check(self, status: int) -> None:
        """Raise the cause, if a routine returned -1 because it could not read a row."""
        if status < 0:
            for cursors in self._opened:
                cursors.check()
            raise self._relation.invalid("its rows changed while they were read")

    def close(self) -> None:
        self._work.__exit__(None, None, None)

    def _loaded(self, source: RowSource) -> RowSource:
        if (array := self._work.pin(source)) is None:
            array = self._work.array(source.shape, source.dtype)
            with self._work.manager.reserve(source.read_scratch, self._work.what):
                read_in_parts(source, 0, array, self._job.threads)
        return InMemory(array)

    def _open(self, source: RowSource, share: shares.Share) -> Cursors:
        cache = RowCache(source, share(self._job.spare))
        self._work.callback(cache.close)
        return self._work.enter_context(cache.cursors(self._job.threads))
