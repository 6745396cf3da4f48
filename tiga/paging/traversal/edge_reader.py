"""Reading the edges of any row from C, on several threads, within a fixed amount of RAM."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, Self

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.threads import run_spans
from tiga.paging.caching.row_cache import RowCache
from tiga.paging.file_io import io_in_c
from tiga.paging.topology.pages import edge_chunks
from tiga.paging.topology.relations import Derived, Relation
from tiga.storage import shares
from tiga.storage.budgets import UNLIMITED, MiB
from tiga.storage.files.checksums import BLOCK_BYTES
from tiga.storage.files.handles import FileRows
from tiga.storage.files.io import traffic
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSource

UNREADABLE = -1  # as in edges.h
_WORTH_LOADING = 1 / 8  # reading that part of the bytes line by line takes as long as all at once
_READ_BUFFER = 2 * BLOCK_BYTES  # with less, a store's blocks are checked in Python
_LOADED_AT_ONCE = 4 * MiB

_copies = Derived[dict[RowSource, Block]]()


class Edges(NamedTuple):
    """Each row's neighbours, and fields with a value for each of them."""

    relation: Relation
    fields: Sequence[RowSource] = ()
    has_fixed_fields: bool = False  # they are Tiga's own, so nobody writes to them

    @property
    def arrays(self) -> list[RowSource]:
        return [self.relation.offsets, self.relation.columns, *self.fields]

    def room_to_read(self) -> int:
        """With less than this, one thread reads them many times more slowly."""
        sizes = (2 * max(min(x.nbytes, _READ_BUFFER), 2 * x.row_bytes) for x in self.arrays)
        return sum(sizes) + sum(x.read_scratch for x in self.arrays)


class EdgeReader:
    """A `with` block in which `cursors[thread]` is an `Edges *` of edges.h.

    At first it reads only the lines that are asked for, and keeps them in `room` bytes. Arrays
    that it loads whole serve later readers of the same relation too.
    """

    def __init__(self, edges: Edges, threads: int, room: int) -> None:
        self.edges, self._threads, self._room = edges, threads, room
        self._stack, self._bytes_read = ExitStack(), 0
        self.fits = sum(x.nbytes for x in edges.arrays if not x.resident) <= room

    def __enter__(self) -> Self:
        self._open(load=False)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def close(self) -> None:
        self._stack.close()

    @property
    def is_in_memory(self) -> bool:
        return not self._paged_bytes

    def load(self) -> None:
        """Read whole those arrays that fit, for work that needs much of them."""
        if self.may_load:
            self._stack.close()
            self._open(load=True)

    def load_if_worthwhile(self, growth: float, edges: int) -> None:
        """For work that will read that many `edges`, and multiply the rows read by `growth`."""
        if not self.may_load:
            return
        before = traffic.get().bytes_read
        for cursors in self._cursors:
            cursors.check()
        self._bytes_read += traffic.get().bytes_read - before
        by_rows = growth * self._bytes_read / self._paged_bytes
        if max(by_rows, edges / max(self.edges.relation.num_edges, 1)) > _WORTH_LOADING:
            self.load()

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
            arrays, room = self._in_memory(work, load)
            paged = [0 if x.resident and x.lent else x.nbytes for x in arrays]
            self._paged_bytes, self._cursors = sum(paged), []
            room = max(room - sum(x.read_scratch for x in arrays), 0)
            buffers = self._threads * max(sum(map(bool, paged)), 1)
            buffer = min(shares.CURSOR_BUFFERS(room) // buffers, _READ_BUFFER)
            room -= buffers * buffer
            for source, nbytes in zip(arrays, paged, strict=True):
                cache = RowCache(source, room * nbytes // max(self._paged_bytes, 1), buffer)
                stack.callback(cache.close)
                self._cursors.append(stack.enter_context(cache.cursors(self._threads)))
            self.cursors: Array = np.stack([each.addresses for each in self._cursors], axis=1)
            self.may_load = not load and not self.is_in_memory
            self._stack = stack.pop_all()

    def _in_memory(self, work: Workspace, load: bool) -> tuple[list[RowSource], int]:
        """The arrays, with those that are in RAM or may be loaded held there; the room left."""
        arrays, room = self.edges.arrays, self._room
        earlier, copies = _copies.get(self.edges.relation) or {}, {}
        all_fit = sum(x.nbytes for x in arrays) <= room
        for index, source in enumerate(arrays):
            available, copy = work.manager.available(), earlier.get(source)
            most = room if all_fit else shares.WHOLE_EDGE_ARRAY(room)
            if copy is None or copy.tier is not work.manager or not copy.resident:
                copy = None
            array = work.pin_leaving(copy or source, available - most)
            if array is None and load and source.nbytes <= most:
                array = work.pin(copy := _copy_of(source, work, self._threads))
            if array is not None:
                arrays[index] = InMemory(array)
                room -= min(max(available - work.manager.available(), 0), room)
            if copy and (index < 2 or self.edges.has_fixed_fields or isinstance(source, FileRows)):
                copies[source] = copy
        _copies.put(self.edges.relation, copies)
        return arrays, room


def _copy_of(source: RowSource, work: Workspace, threads: int) -> Block:
    """In RAM while `work` lasts, and then until anything else needs the room or the scope ends."""
    block = Block.create(work.manager, source.shape, source.dtype, room=UNLIMITED)
    block.stored, block.is_expendable, array = source, True, work.pin(block)
    assert array is not None
    flat, step = array.reshape(-1), _LOADED_AT_ONCE // source.dtype.itemsize
    with io_in_c(), work.manager.reserve(threads * source.read_scratch, work.what):
        run_spans(lambda begin, end: source.read(begin, flat[begin:end]), flat.size, step, threads)
    return block
