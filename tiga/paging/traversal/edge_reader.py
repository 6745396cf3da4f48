"""Reading the edges of any row from C, on several threads, within a fixed amount of RAM."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, Self

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.threads import run_spans
from tiga.paging.caching.row_cache import RowCache
from tiga.paging.checked_read import reading_in_c
from tiga.paging.topology.pages import edge_chunks
from tiga.paging.topology.relations import Relation
from tiga.storage import shares
from tiga.storage.budgets import KiB, MiB
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSource

UNREADABLE = -1  # as in edges.h
_BYTES_WORTH_A_MISS = 4 * KiB  # as many can be read in bulk while one row is fetched alone
_LOADED_AT_ONCE = 4 * MiB


class Edges(NamedTuple):
    """Each row's neighbours, and fields with a value for each of them."""

    relation: Relation
    fields: Sequence[RowSource] = ()

    @property
    def arrays(self) -> list[RowSource]:
        return [self.relation.offsets, self.relation.columns, *self.fields]


class EdgeReader:
    """A `with` block in which `cursors[thread]` is an `Edges *` of edges.h.

    At first it reads only the lines that are asked for, and keeps them in `room` bytes.
    """

    def __init__(self, edges: Edges, threads: int, room: int) -> None:
        self.edges, self._threads, self._room = edges, threads, room
        self._stack, self._may_load = ExitStack(), True

    def __enter__(self) -> Self:
        self._open(load=False)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    @property
    def is_in_memory(self) -> bool:
        return not self._paged_bytes

    @property
    def rows_worth_loading(self) -> int | None:
        """After this many rows `load` would have been quicker. None if it has nothing to do."""
        wanted = self._may_load and not self.is_in_memory
        return self._paged_bytes // _BYTES_WORTH_A_MISS if wanted else None

    def load(self) -> None:
        """Read whole those arrays that fit, for work that needs much of them."""
        if self._may_load and not self.is_in_memory:
            self._stack.close()
            self._open(load=True)
        self._may_load = False

    def check(self, status: int) -> None:
        """Raise the error behind what a C function returned, if that is UNREADABLE."""
        if status != UNREADABLE:
            return
        self._stack.close()  # raises if a read failed
        with closing(edge_chunks(self.edges.relation)) as chunks:
            for _ in chunks:  # raises at the first invalid offset or column
                pass
        raise self.edges.relation.invalid("it changed while it was read")

    def _open(self, load: bool) -> None:
        with ExitStack() as stack:
            work = stack.enter_context(current_scope().memory.workspace("reading the edges"))
            arrays, room = self.edges.arrays, self._room
            sizes = [x.nbytes for x in arrays]
            for index, source in enumerate(arrays):
                available, rest = work.manager.available(), sum(sizes)
                most = room if rest <= room else shares.WHOLE_EDGE_ARRAY(room)
                array = work.pin_leaving(source, available - most)
                if array is None and load and source.nbytes <= most:
                    array = _loaded(source, work, self._threads)
                if array is not None:
                    arrays[index], sizes[index] = InMemory(array), 0
                    room -= min(available - work.manager.available(), room)
            self._paged_bytes, columns = sum(sizes), []
            for source, size in zip(arrays, sizes, strict=True):
                cache = RowCache(source, room * size // max(self._paged_bytes, 1))
                stack.callback(cache.close)
                columns.append(stack.enter_context(cache.cursors(self._threads)).addresses)
            self.cursors: Array = np.stack(columns, axis=1)
            self._stack = stack.pop_all()


def _loaded(source: RowSource, work: Workspace, threads: int) -> Array:
    array = work.array(source.shape, source.dtype)
    flat, step = array.reshape(-1), _LOADED_AT_ONCE // source.dtype.itemsize
    with reading_in_c(), work.manager.reserve(threads * source.read_scratch, work.what):
        run_spans(lambda begin, end: source.read(begin, flat[begin:end]), flat.size, step, threads)
    return array
