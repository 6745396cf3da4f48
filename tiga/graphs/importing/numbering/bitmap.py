"""Numbering integer ids that lie close together: two bits of memory for each value between."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.numbering.id_tape import IdTape
from tiga.kernels.toolchain import routine
from tiga.storage import shares
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.rows import spans

_WORD_BITS = 64
_WORD_BYTES = 16  # Word in bitmap.c
_SOURCE = Path(__file__).with_suffix(".c")


class BitmapNumbering:
    @staticmethod
    def suits(ids: IdTape, job: Job) -> bool:
        """Whether the bitmap leaves the sort half of the memory, and is not mostly air."""
        words = _word_count(ids)
        fits = words * _WORD_BYTES <= shares.NODE_TABLE(job.manager.available())
        return not ids.has_strings and fits and words <= ids.extent.count

    def __init__(self, ids: IdTape, writer: StoreWriter, job: Job) -> None:
        self._ids = ids
        self._words = job.array((_word_count(ids), 2), np.int64)
        self._words[:] = 0
        with job.bar("numbering nodes", ids.extent.count, " ids") as bar:
            for batch in ids.integers():
                routine(_SOURCE, "insert")(self._words, ids.lowest, batch, len(batch))
                bar.update(len(batch))
        self.count = 0
        for begin, end in spans(len(self._words), job.chunk_bytes // (32 * _WORD_BITS)):
            bits = self._words[begin:end, 0].astype("<u8")
            sizes = np.bitwise_count(bits).astype(np.int64)
            self._words[begin:end, 1] = self.count + np.cumsum(sizes) - sizes
            offsets = np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little"))
            writer.add_ids(ids.ids_of(offsets + (ids.lowest + begin * _WORD_BITS)))
            self.count += len(offsets)

    def rows(self) -> Generator[Array]:
        for batch in self._ids.integers():
            routine(_SOURCE, "replace_by_ranks")(self._words, self._ids.lowest, batch, len(batch))
            yield batch
        self._ids.close()


def _word_count(ids: IdTape) -> int:
    return (ids.highest - ids.lowest) // _WORD_BITS + 1 if ids.extent.count else 0
