"""The memory of a row cache: how its room is divided, and what `lines.h` is told of it."""

from __future__ import annotations

import ctypes
import weakref
from itertools import accumulate

import numpy as np

from tiga.dtypes import Array
from tiga.paging.caching.reader import place_of
from tiga.paging.ranked_bitmap import WORD_BYTES, word_count
from tiga.storage import shares
from tiga.storage.budgets import KiB, power_of_two
from tiga.storage.files.checksums import CheckedBytes
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import BufferManager, Workspace
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.pool import address_of
from tiga.storage.rows import RowSource, spans

_BYTE = np.dtype(np.uint8)
_SHORTEST_SECTOR = 2 * KiB  # a shorter read takes no less time
_LINE_OF_PYTHON = 32 * KiB  # the same for a source that only Python can read
# A frontier in a road map is in thousands of places, so a small cache keeps parts of sectors.
_ENOUGH_LINES, _SHORTEST_LINE = 2048, 512
_WIDE_ROW = 64  # bytes, from which a row is worth a slot of its own
_SLOT_BYTES, _HINT_BYTES = 16, 4
_HINTS_PER_SLOT = 8  # at most; lines that share a hint push each other out
_MOST_SLOTS = 1 << 28  # that a hint can name


class _Cache(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rows", "row_bytes", "shift")),
        *((name, ctypes.c_int64) for name in ("lines", "slot_count", "hint_mask")),
        *((name, ctypes.c_void_p) for name in ("slots", "hints", "data", "chosen")),
        ("apart", ctypes.c_char * 64),
        ("steps", ctypes.c_int64),
        ("filled", ctypes.c_int64),
    )


class _Droppable(Block):
    """Memory whose contents are lost when it is evicted."""

    def evict(self) -> None:
        self._drop_memory()

    spill = evict


def filled_by(array: Array) -> _Cache:
    """A cache that has every row, because it is the array itself."""
    rows = len(array)
    return _Cache(rows, array[:1].nbytes, 0, rows, rows, data=address_of(array), filled=rows)


class CacheMemory:
    """Up to `room` bytes of a budget. They are taken at the first use, and given up between uses
    if the budget needs them."""

    def __init__(self, manager: BufferManager, room: int) -> None:
        self.manager, self.room = manager, room
        self._kept: tuple[Lines, Block] | None = None

    def drop(self) -> None:
        self._kept = None

    def lines(
        self, source: RowSource, work: Workspace, readers: int, buffer: int, chosen: bool = False
    ) -> Lines:
        """Pinned. They start anew if they were evicted, or would leave the readers no room."""

        def needed(line_bytes: int) -> int:
            return source.read_scratch + readers * (buffer + 2 * line_bytes)

        with lock:
            kept = self._kept
            if kept and work.pin_leaving(kept[1], needed(kept[0].line_bytes)) is not None:
                return kept[0]
            kept = self._kept = None
            spare = shares.ROW_CACHE(max(self.manager.available() - needed(source.row_bytes), 0))
            lines = Lines(source, min(self.room, spare), readers, chosen)
            block = _Droppable.create(self.manager, (lines.nbytes,), _BYTE, room=spare)
            memory = work.pin(block)
            assert memory is not None
            lines.settle_in(memory)
            self._kept = lines, block
            return lines


class Lines:
    """An empty cache for a source that is not resident. It takes `nbytes`, at most `room`.

    If its rows are to be `chosen`, it has a bitmap in place of slots.
    """

    def __init__(self, source: RowSource, room: int, readers: int, chosen: bool) -> None:
        place, rows, row_bytes = place_of(source), source.shape[0], source.row_bytes
        self._checked = place.checked
        self.known: int | None = None
        self.sector, known = _sectors(place.checked, shares.SECTOR_CHECKSUMS(room))
        if place.file:
            longest = min(self.sector, max(room // _ENOUGH_LINES, _SHORTEST_LINE))
        else:
            longest = max(_LINE_OF_PYTHON, source.grain)
        longest = min(longest, shares.CACHE_LINE(room // readers))
        line_rows = 1 if chosen or row_bytes >= _WIDE_ROW else power_of_two(longest // row_bytes)
        self.line_bytes, lines = line_rows * row_bytes, -(-rows // line_rows)
        room -= 8 * known + 4 * 64
        slots, hints = (0, 0) if chosen else _slots(lines, self.line_bytes, room)
        self.cache = _Cache(rows, row_bytes, line_rows.bit_length() - 1, lines, slots)
        self.cache.hint_mask = power_of_two(2 * hints - 1) - 1
        sizes = 8 * known, _SLOT_BYTES * slots, _HINT_BYTES * hints, self.line_bytes * slots
        if chosen:
            words = WORD_BYTES * word_count(rows)
            sizes = 8 * known, words, 0, max(room - words, 0)
        self._known_count = known
        *self._starts, self.nbytes = accumulate((size + -size % 64 for size in sizes), initial=0)

    def chosen_arrays(self) -> tuple[Array, Array]:
        """The words of the bitmap, and the bytes for its rows. They last while this is pinned."""
        memory, (_, words, _, data) = self._memory(), self._starts
        assert memory is not None
        count = word_count(self.cache.rows)
        return memory[words:].view(np.int64)[: 2 * count].reshape(count, 2), memory[data:]

    def settle_in(self, memory: Array) -> None:
        """The lines themselves are left untouched, and take no RAM until they are filled."""
        _, slots, hints, data = self._starts
        memory[:data] = 0
        self._memory = weakref.ref(memory)
        cache, base = self.cache, address_of(memory)
        cache.slots, cache.hints, cache.data = base + slots, base + hints, base + data
        if self._checked and self._known_count:
            self.known = base
            if self.sector == self._checked.block_bytes:
                known = memory[:slots].view(np.uint64)
                for begin, end in spans(self._known_count, max(self._known_count // 64, 512)):
                    known[begin:end] = self._checked.expected(begin, end)


def _sectors(checked: CheckedBytes | None, room: int) -> tuple[int, int]:
    """The size of the parts of a file whose checksums are kept, and their number."""
    sector = _SHORTEST_SECTOR
    while checked:
        if (count := -(-checked.size // sector)) * 8 <= room:
            return sector, count
        if sector >= checked.grain:
            break
        sector *= 2
    return sector, 0


def _slots(lines: int, line_bytes: int, room: int) -> tuple[int, int]:
    """How many slots and hints fit."""
    slot_bytes = line_bytes + _SLOT_BYTES
    if lines * slot_bytes <= room:
        return lines, 0
    fewest = room // (slot_bytes + _HINTS_PER_SLOT * _HINT_BYTES)
    if fewest < 1:
        return 0, 0
    hints = min(lines, power_of_two(_HINTS_PER_SLOT * fewest))
    return min((room - _HINT_BYTES * hints) // slot_bytes, _MOST_SLOTS), hints
