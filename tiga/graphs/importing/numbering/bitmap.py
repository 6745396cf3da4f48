"""Numbering integer ids that lie close together: two bits of memory for each value between."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.numbering.id_tape import IdTape
from tiga.paging.ranked_bitmap import WORD_BITS, WORD_BYTES, RankedBitmap, word_count
from tiga.storage import shares
from tiga.storage.formats.gfg import StoreWriter


class BitmapNumbering:
    @staticmethod
    def suits(ids: IdTape, job: Job) -> bool:
        """Whether the bitmap leaves the sort half of the memory, and is not mostly air."""
        words = _word_count(ids)
        fits = words * WORD_BYTES <= shares.NODE_TABLE(job.manager.available())
        return not ids.has_strings and fits and words <= ids.extent.count

    def __init__(self, ids: IdTape, writer: StoreWriter, job: Job) -> None:
        words = job.array((_word_count(ids), 2), np.int64)
        words[:] = 0
        self._ids, self._bitmap, self.count = ids, RankedBitmap(words, ids.lowest), 0
        with job.bar("numbering nodes", ids.extent.count, " ids") as bar:
            for batch in ids.integers():
                self.count += self._bitmap.insert(batch)
                bar.update(len(batch))
        self._bitmap.rank()
        for members in self._bitmap.members(np.empty(max(job.chunk_bytes // 32, WORD_BITS), int)):
            writer.add_ids(ids.ids_of(members))

    def rows(self) -> Generator[Array]:
        yield from map(self._bitmap.replace_by_ranks, self._ids.integers())
        self._ids.close()


def _word_count(ids: IdTape) -> int:
    return word_count(ids.highest - ids.lowest + 1) if ids.extent.count else 0
