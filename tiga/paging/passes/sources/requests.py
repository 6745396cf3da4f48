"""Which rows pages request of each block of sources, and where a page then finds them.

`seen` is the scratch of `requests.c`: two int64 for each of a power of two of entries.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.toolchain import routine
from tiga.paging.topology.relations import INT64
from tiga.storage.files.io import Traffic
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import spans

_SOURCE = Path(__file__).with_suffix(".c")


class Requests:
    """For each block a chain of lists, of which the last is its row of `lists`.

    A full list goes to `file`, and ends with the place that is set aside there for the next one.
    """

    def __init__(self, block_rows: int, lists: Array, file: ScratchFile, traffic: Traffic) -> None:
        self._block_rows, self._lists, self._file, self._traffic = block_rows, lists, file, traffic
        blocks, self._capacity = len(lists), lists.shape[1] - 1
        self._lengths, self._full_lists = np.zeros((2, blocks), INT64)
        lists[:, -1], self._next_place = np.arange(blocks), blocks

    def counts(self) -> Array:
        """Of each block's requests so far."""
        counts: Array = self._full_lists * self._capacity + self._lengths
        return counts

    def add(self, columns: Array, seen: Array) -> None:
        """Those of one page."""
        request, edge = routine(_SOURCE, "request"), 0
        tables = *_cleared(seen), self._block_rows, self._lists, self._capacity, self._lengths
        while edge < len(columns):
            edge = request(columns, columns.dtype == INT64, edge, len(columns), *tables)
            block = columns.item(edge - 1) // self._block_rows
            if self._lengths[block] == self._capacity:
                self._write_list(block)

    def batches(self, block: int, buffer: Array) -> Iterator[Array]:
        """The block's requests in order, as rows of it. Each batch is valid until the next."""
        capacity, place = self._capacity, block
        for first, last in spans(self._full_lists.item(block), (len(buffer) - 1) // capacity):
            for start in range(0, (last - first) * capacity, capacity):
                full = buffer[start : start + capacity + 1]  # the next one covers its link
                self._file.read(place * full.nbytes, full)
                self._traffic.count(read=full.nbytes)
                place = full.item(-1)
            yield buffer[: (last - first) * capacity]
        yield self._lists[block, : self._lengths[block]]

    def _write_list(self, block: int) -> None:
        full = self._lists[block]
        place, full[-1] = full.item(-1), self._next_place
        self._file.write(place * full.nbytes, full)
        self._traffic.count(written=full.nbytes)
        self._next_place += 1
        self._full_lists[block] += 1
        self._lengths[block] = 0


def renumber(columns: Array, seen: Array, block_rows: int, places: Array, out: Array) -> None:
    """Each of a page's requests takes the next place of its block, in the order that `add` had."""
    tables = *_cleared(seen), block_rows, places
    routine(_SOURCE, "renumber")(columns, columns.dtype == INT64, len(columns), *tables, out)


def _cleared(seen: Array) -> tuple[Array, int]:
    seen[...] = -1
    return seen, len(seen).bit_length() - 1
