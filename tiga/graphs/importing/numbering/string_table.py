"""A resident table that numbers distinct strings as they come, and then sorts them."""

from __future__ import annotations

import secrets
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.strings import Strings
from tiga.kernels.toolchain import routine
from tiga.storage.memory.buffers import Workspace

SOURCE = Path(__file__).with_suffix(".c")
ENTRY_BYTES = 20  # two hash slots and an offset, beside the string itself
MOST_ENTRIES = 1 << 25  # one pass of the sort over these takes a fraction of a second
MOST_TEXT = (1 << 31) - 1
_SORT_STACK = (128, 4)  # Range in the C file; two for each halving, and those of a small range


class StringTable:
    def __init__(self, workspace: Workspace, entries: int, text_bytes: int) -> None:
        self._slots = workspace.array((entries, 2), np.int64)
        self._offsets = workspace.array(entries + 1, np.int32)
        self._text = workspace.array(text_bytes, np.uint8)
        self._seed = secrets.randbits(63)  # no file can be built to collide; results do not vary
        self.clear(0)

    def clear(self, expected: int = MOST_ENTRIES) -> None:
        """Use only as much of the table as `expected` strings need, to stay in the cache."""
        self._used = self._slots[:expected]
        self._used[:] = 0
        self._offsets[0] = self.size = 0

    def intern(self, strings: Strings) -> Array:
        """The number of each string, until the table is full. A new one gets the next number."""
        numbers, size = np.empty(len(strings), np.int32), np.array([self.size])
        count = routine(SOURCE, "intern")(
            *(strings.text, strings.spans, len(strings), numbers, self._used, self._used.size),
            *(self._text, len(self._text), self._offsets, size, self._seed),
        )
        self.size = int(size[0])
        return numbers[:count]

    def sort(self) -> Array:
        """The numbers, by ascending string. This overwrites the hash slots: `clear` comes next."""
        stack, height = np.zeros(_SORT_STACK, np.int64), 1
        stack[0, 1] = self.size
        while height:
            height = routine(SOURCE, "sort_some")(
                self._text, self._offsets, self._slots, stack, height, self._seed
            )
        return self._slots[: self.size, 1]

    def strings(self, numbers: Array) -> Strings:
        spans = np.column_stack([self._offsets.take(numbers), self._offsets.take(numbers + 1)])
        return Strings(self._text, spans)
