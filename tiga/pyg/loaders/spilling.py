"""Drawn batches that wait on disk for their turn."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array, NumpyDType
from tiga.graphs.sampling.results import Results
from tiga.paging.passes.survey import disk_room
from tiga.paging.topology.relations import INT64, index_dtype
from tiga.pyg.loaders.batches import Batch, BatchMaker
from tiga.storage import shares
from tiga.storage.budgets import KiB
from tiga.storage.memory.scope import current_scope
from tiga.storage.memory.scratch import default_root, is_in_ram
from tiga.storage.rows import RowSource

_OBJECTS_OF_A_BATCH = 3 * KiB


class _Part(NamedTuple):
    """Some of a batch's bytes, which hold an array of `dtype` as one of `stored`."""

    begin: int
    end: int
    dtype: NumpyDType
    stored: NumpyDType


class Spilled(NamedTuple):
    """A batch's arrays lie end to end, and then the rows that it wants of each wide field."""

    pickled: bytes
    place: int | Array  # in the file, or else the bytes for which that had no room
    arrays: list[_Part]
    wanted: list[_Part]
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
        arrays = [*map(_elements, buffers), *self._maker.wanted(batch)]
        parts, end = [], 0
        for array in arrays:
            stored = _narrowest(array)
            parts.append(_Part(end, end := end + len(array) * stored.itemsize, array.dtype, stored))
        joined = results.array((end,), np.uint8)
        for array, part in zip(arrays, parts, strict=True):
            joined[part.begin : part.end].view(part.stored)[...] = array
        self._disk_left -= len(joined)
        place = self._file.append(joined) if self._disk_left >= 0 else joined
        own, wanted = parts[: len(buffers)], parts[len(buffers) :]
        self.batches.append(Spilled(pickled, place, own, wanted, self._maker.whole_bytes(batch)))
        self._ram_left -= len(pickled) + _OBJECTS_OF_A_BATCH
        return min(self._ram_left, self._disk_left) > 0

    def load(self, spilled: Spilled, results: Results) -> Batch:
        """Its arrays are copied apart, so that keeping one does not keep the others."""
        joined, arrays = self._read(spilled, 0, spilled.arrays[-1].end, results), []
        for begin, end, dtype, stored in spilled.arrays:
            arrays.append(results.array(((end - begin) // stored.itemsize,), dtype))
            arrays[-1][...] = joined[begin:end].view(stored)
        batch: Batch = pickle.loads(spilled.pickled, buffers=arrays)
        return batch

    def wanted(self, source: RowSource, results: Results) -> Iterator[Array]:
        """The rows that each batch needs of `source`, which several fields may share."""
        fields = [at for at, each in enumerate(self._maker.gathered_from) if each == source]
        for each, at in product(self.batches, fields):
            begin, end, _, stored = each.wanted[at]
            yield self._read(each, begin, end, results).view(stored)

    def close(self) -> None:
        self._file.close()
        self._reservation.release()

    def _read(self, spilled: Spilled, begin: int, end: int, results: Results) -> Array:
        if not isinstance(spilled.place, int):
            return spilled.place[begin:end]
        self._file.read(spilled.place + begin, array := results.array((end - begin,), np.uint8))
        return array


def _elements(buffer: pickle.PickleBuffer) -> Array:
    """Integers of 64 bits as such, and anything else as bytes."""
    view = memoryview(buffer)
    return np.frombuffer(buffer.raw(), INT64 if view.format == INT64.char else np.uint8)


def _narrowest(array: Array) -> NumpyDType:
    """Most of a batch is numbers of nodes and edges, which seldom need all their bits."""
    if array.dtype != INT64:
        return array.dtype
    return index_dtype(int(array.view(np.uint64).max(initial=0)) + 1)  # a negative one is huge
