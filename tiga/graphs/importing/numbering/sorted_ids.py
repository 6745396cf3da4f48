"""Numbering integer ids that lie far apart, when a sorted array of them fits in memory."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.numbering.id_tape import IdTape
from tiga.kernels.toolchain import routine
from tiga.paging.sorting.external import Sorter
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import spans

_IDS_PER_BUCKET = 2
_ID_BYTES = 8 + 4 // _IDS_PER_BUCKET
_TEMPORARY_BYTES = 32  # for each id or bucket in a step
_SOURCE = Path(__file__).with_suffix(".c")


def distinct_if_few(ids: IdTape, job: Job) -> ScratchFile | None:
    """The distinct ids in ascending order, unless they would leave the edges' sort no room."""
    budget = job.manager.available()
    most = min(budget * 3 // 4 // _ID_BYTES, 2**32 - 2)
    distinct, previous = job.scratch_file(), None
    with (
        Sorter(job.manager, budget, [], job.what, ids.extent.count) as sorter,
        job.bar("numbering nodes", ids.extent.count, " ids") as bar,
    ):
        for batch in ids.integers():
            sorter.add(batch)
            bar.update(len(batch))
        for (keys,) in sorter.sorted():
            for begin, end in spans(len(keys), job.chunk_bytes // _TEMPORARY_BYTES):
                part = keys[begin:end]
                distinct.append(part[np.append(part[0] != previous, part[1:] != part[:-1])])
                previous = part[-1]
            if distinct.size // keys.itemsize > most:
                distinct.close()
                return None
    return distinct


class SortedNumbering:
    """A binary search, which an index on the leading bits shortens to a step or two."""

    def __init__(self, ids: IdTape, distinct: ScratchFile, writer: StoreWriter, job: Job) -> None:
        self._ids, self.count = ids, distinct.size // 8
        self._sorted = job.array(self.count, np.int64)
        distinct.read(0, self._sorted)
        distinct.close()
        for begin, end in spans(self.count, job.chunk_bytes // _TEMPORARY_BYTES):
            writer.add_ids(ids.ids_of(self._sorted[begin:end]))

        span = ids.highest - ids.lowest
        self._shift = min((span // max(self.count // _IDS_PER_BUCKET, 1)).bit_length(), 63)
        buckets = (span >> self._shift) + 1
        self._starts = job.array(buckets + 1, np.uint32)
        self._starts[-1] = self.count
        for begin, end in spans(buckets, job.chunk_bytes // _TEMPORARY_BYTES):
            firsts = (np.arange(begin, end) << self._shift) + ids.lowest  # wraps, and wraps back
            self._starts[begin:end] = self._sorted.searchsorted(firsts)

    def rows(self) -> Generator[Array]:
        replace_by_positions = routine(_SOURCE, "replace_by_positions")
        for batch in self._ids.integers():
            replace_by_positions(self._sorted, self._starts, self._shift, batch, len(batch))
            yield batch
        self._ids.close()
