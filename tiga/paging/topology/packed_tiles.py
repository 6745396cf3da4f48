"""A whole relation as tiles whose entries are packed, and reading them a piece at a time."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.runner import FRAME, PACKED, SHARES, Tile
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.paging.read_ahead import read_ahead
from tiga.paging.topology.pages import Extent
from tiga.paging.topology.relations import INT64
from tiga.paging.topology.row_order import order_bytes
from tiga.storage import shares
from tiga.storage.budgets import MiB
from tiga.storage.files.direct import ALIGNMENT
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import BufferManager, Workspace
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import RowSink, RowSource, Window, spans

ENTRY = np.dtype(np.uint32)
PACKED_BYTES = 3  # of a usual entry
LONGEST_FRAME = 24 + FRAME * ENTRY.itemsize  # with its header
SHORTEST_BUFFER = 2 * ALIGNMENT + LONGEST_FRAME  # has whole sectors for a frame, wherever it starts

_SOURCE = Path(__file__).with_name("packing.c")
_COUNTED_TOGETHER = 1 << 19  # sources, whose counts stay in the cache while every stripe goes by
_NOTHING = np.empty(0, PACKED)


def frame_count(edges: int) -> int:
    return -(-edges // FRAME)


def pack(entries: Array, edges: int, out: Array, frames: Array) -> Array:
    """The first `edges` entries, packed into `out` and padded to whole sectors.

    `entries` has room for whole frames. `frames` gets where each starts, and then the end.
    """
    count = frame_count(edges)
    entries[edges : count * FRAME] = entries[max(edges - 1, 0)]
    frames[count:] = nbytes = routine(_SOURCE, "pack")(entries, count, out, frames)
    return out[: nbytes + -nbytes % ALIGNMENT]


class Piece(NamedTuple):
    """Consecutive frames of a stripe. `bounds` and `frames` count from its own start."""

    block: int  # of sources, that the first tile has
    bounds: Array
    frames: Array
    packed: Array


class Stripe:
    """The order of one stripe's rows, if they are sorted, and then its packed entries.

    If they are on disk, spare memory may have their front.
    """

    def __init__(self, extent: Extent, packed: Block, is_sorted: bool) -> None:
        self.extent, self.packed, self._front, self.is_sorted = extent, packed, packed, is_sorted

    @property
    def bytes_on_disk(self) -> int:
        """That a pass would have to read."""
        return self.packed.nbytes - self._front.nbytes * self._front.resident

    def keep_front(self, memory: BufferManager, part: float) -> None:
        """Copy that part into memory that is free, if none is there."""
        nbytes = int(self.packed.nbytes * part)
        nbytes -= nbytes % ALIGNMENT
        if self._front.resident or not nbytes:
            return
        with memory.workspace("keeping tiles") as work:
            with lock:
                if not memory.ram.fits(nbytes):
                    return
                front = Block.create(memory, (nbytes,), PACKED, room=nbytes)
                front.stored, front.is_expendable = Window(self.packed, front.shape), True
                array = work.load(front)
            self.packed.read(0, array)
            self._front = front

    def read_order(self, buffer: Array) -> Array:
        order = buffer[: order_bytes(len(self.extent.rows))]
        (self._front if self._front.nbytes >= len(order) else self.packed).read(0, order)
        return order

    def pieces(
        self, bounds: Array, frames: Array, buffers: Sequence[Array], callers: int = 1
    ) -> Generator[Piece]:
        """Cuts some tiles into one or more pieces, each valid until the next.

        None is longer than a buffer, so that what is read is still in the cache when it is used.
        With several buffers, later pieces are read meanwhile if they must come from the disk.
        """
        if bounds[0] == bounds[-1]:
            yield Piece(0, np.zeros(1, INT64), frames, _NOTHING)
            return
        file = self.packed.located() if self.bytes_on_disk else None
        if not isinstance(file, ScratchFile) or not buffers[1:] or file.is_cached(file.size - 1):
            buffers = buffers[:1]  # a copy is best made by the thread that uses it
        with self._front as front:
            loads = self._loads(bounds, frames, front, buffers)
            yield from read_ahead(loads, len(buffers) - 1, callers)

    def _loads(
        self, bounds: Array, frames: Array, front: Array | None, buffers: Sequence[Array]
    ) -> Iterator[Callable[[], Piece]]:
        def load(first: int, stop: int, start: int, end: int, buffer: Array | None) -> Piece:
            low, high = max(first * FRAME, bounds[0]), min(stop * FRAME, bounds[-1])
            after, closing = bounds.searchsorted((low + 1, high)).tolist()
            part = bounds[after - 1 : closing + 1] - first * FRAME
            part[0], part[-1] = low - first * FRAME, high - first * FRAME
            packed = kept[start:end] if buffer is None else self.packed.rows(start, end, buffer)
            return Piece(after - 1, part, frames[first : stop + 1] - start, packed)

        kept, turns = _NOTHING if front is None else front, itertools.cycle(buffers)
        first, last = int(bounds[0]) // FRAME, frame_count(int(bounds[-1]))
        longest = len(buffers[0]) - len(buffers[0]) % ALIGNMENT
        while first < last:
            start, end, buffer = int(frames[first]), int(frames[last]), None
            if frames[first + 1] <= len(kept):
                end = min(start + longest, len(kept))
            else:
                start -= start % ALIGNMENT  # whole sectors can come straight from the disk
                end, buffer = min(end + -end % ALIGNMENT, start + longest), next(turns)
            stop = min(int(frames.searchsorted(end, "right")) - 1, last)
            yield partial(load, first, stop, start, end, buffer)
            first = stop


@dataclass
class PackedTiles:
    """The width of the first sources that they served sets the shift."""

    shift: int
    blocks: int
    stripes: list[Stripe]
    tables: RowSource  # for each stripe: the shares of its rows, its tiles' bounds, its frames
    _last_reader: weakref.ref[BufferManager] | None = None

    @property
    def rows(self) -> int:
        return max(len(stripe.extent.rows) for stripe in self.stripes)

    @property
    def edges(self) -> int:
        return max(len(stripe.extent.edges) for stripe in self.stripes)

    @property
    def has_sorted_rows(self) -> bool:
        return any(stripe.is_sorted for stripe in self.stripes)

    def tile(self, stripe: int, buffer: Array, states: Sequence[Array] = ()) -> Tile:
        """All of a stripe's tiles. `buffer` takes a row of the tables."""
        (table,) = self.tables.rows(stripe, stripe + 1, buffer)
        frames = SHARES + self.blocks + 2
        bounds = table[SHARES + 1 : frames]
        return Tile(self.shift, bounds, table[: SHARES + 1], states, frames=table[frames:])

    def part_to_keep(self, memory: BufferManager) -> float:
        """Of each stripe on disk, for a pass that has all of its own memory.

        An equal part of each keeps the disk and the CPUs busy together. A first pass keeps
        nothing, since there may be no second.
        """
        last_reader, self._last_reader = self._last_reader, weakref.ref(memory)
        if memory.ram.limit is None or not last_reader or last_reader() is not memory:
            return 0
        spare = shares.LOOP_CEILING(memory.ram.limit) - memory.ram.used
        absent = sum(x.packed.nbytes for x in self.stripes if x.bytes_on_disk == x.packed.nbytes)
        return min(max(spare, 0) / max(absent, 1), 1)

    def count_sources(self, num_src: int, counts: RowSink, work: Workspace) -> None:
        """Write each source's number of edges. No two threads have the same sources."""
        room = shares.STREAM_BUFFER(work.manager.available())
        together = min(_COUNTED_TOGETHER, room // INT64.itemsize)
        groups = list(spans(self.blocks, max(together >> self.shift, 1)))
        affordable = shares.PAGES(work.manager.available()) // (2 * room + self.tables.row_bytes)
        threads = max(min(thread_count(), len(groups), affordable), 1)
        buffers = [
            (
                work.array(groups[0][1] << self.shift, INT64),
                work.array(self.tables.row_size, INT64),
                work.array(max(min(room, MiB), SHORTEST_BUFFER), PACKED),
            )
            for _ in range(threads)
        ]
        count = routine(_SOURCE, "count_sources")

        def task(group: int, thread: int) -> None:
            (first, last), (sums, table, buffer) = groups[group], buffers[thread]
            sums[...] = 0
            for number, stripe in enumerate(self.stripes):
                tile = self.tile(number, table)
                assert tile.frames is not None
                for piece in stripe.pieces(tile.bounds[first : last + 1], tile.frames, [buffer]):
                    tiles, into = len(piece.bounds) - 1, sums[piece.block << self.shift :]
                    count(piece.packed, piece.frames, piece.bounds, tiles, self.shift, into)
            counts.write(first << self.shift, sums[: num_src - (first << self.shift)])

        run_tasks(task, len(groups), threads)
