"""Drawn batches that wait on disk for their turn."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.sampling.results import Results
from tiga.paging.passes.survey import disk_room
from tiga.paging.topology.relations import INT64
from tiga.pyg.loaders.batches import Batch, BatchMaker
from tiga.storage import shares
from tiga.storage.budgets import KiB
from tiga.storage.memory.scope import current_scope
from tiga.storage.memory.scratch import default_root, is_in_ram
from tiga.storage.rows import RowSource

_OBJECTS_OF_A_BATCH = 2 * KiB


class Spilled(NamedTuple):
    """A batch's arrays lie end to end, and then the rows that it wants of each wide field."""

    pickled: bytes
    place: int | Array  # in the file, or else the bytes for which that had no room
    arrays: list[int]  # their bounds in those bytes
    wanted: list[int]  # the same for the lists of rows
    whole_bytes: int  # once it is gathered


def spill_room() -> int:
    """How much of the disk a round may take."""
    memory = current_scope().memory
    if is_in_ram(memory.spill_dir or default_root()):
        return 0
    return min(shares.SPILLED_SAMPLES(memory.available()), disk_room() // 2)


class Spill:
    """Takes up to `spill_room` of the disk, and a share of the RAM for what stays of each batch."""

    def __init__(self, maker: BatchMaker, what: str) -> None:
        memory, room = current_scope().memory, spill_room()
        self.batches: list[Spilled] = []
        self._maker, self._file, self._disk_left = maker, memory.scratch_file(what), room
        self._reservation = memory.reserve(shares.SPILL_INDEX(memory.available()), what)
        self._ram_left = self._reservation.nbytes

    def add(self, batch: Batch, results: Results) -> bool:
        """Whether there is room for another."""
        buffers = list[pickle.PickleBuffer]()
        pickled = pickle.dumps(batch, protocol=5, buffer_callback=buffers.append)
        arrays = [np.frombuffer(each.raw(), np.uint8) for each in buffers]
        arrays += [np.ascontiguousarray(x, INT64).view(np.uint8) for x in self._maker.wanted(batch)]
        bounds = [0, *accumulate(map(len, arrays))]
        joined = np.concatenate(arrays, out=results.array((bounds[-1],), np.uint8))
        self._disk_left -= len(joined)
        place = self._file.append(joined) if self._disk_left >= 0 else joined
        own, wanted = bounds[: len(buffers) + 1], bounds[len(buffers) :]
        self.batches.append(Spilled(pickled, place, own, wanted, self._maker.whole_bytes(batch)))
        self._ram_left -= len(pickled) + _OBJECTS_OF_A_BATCH
        return min(self._ram_left, self._disk_left) > 0

    def load(self, spilled: Spilled, results: Results) -> Batch:
        """Its arrays are copied apart, so that keeping one does not keep the others."""
        joined, arrays = self._read(spilled, 0, spilled.arrays[-1], results), []
        for begin, end in pairwise(spilled.arrays):
            arrays.append(results.array((end - begin,), np.uint8))
            arrays[-1][...] = joined[begin:end]
        batch: Batch = pickle.loads(spilled.pickled, buffers=arrays)
        return batch

    def wanted(self, source: RowSource, results: Results) -> Iterator[Array]:
        """The rows that each batch needs of `source`, which several fields may share."""
        fields = [at for at, each in enumerate(self._maker.gathered_from) if each == source]
        for each, at in product(self.batches, fields):
            yield self._read(each, each.wanted[at], each.wanted[at + 1], results).view(INT64)

    def close(self) -> None:
        self._file.close()
        self._reservation.release()

    def _read(self, spilled: Spilled, begin: int, end: int, results: Results) -> Array:
        if not isinstance(spilled.place, int):
            return spilled.place[begin:end]
        self._file.read(spilled.place + begin, array := results.array((end - begin,), np.uint8))
        return array
