"""A set of integers that numbers its members in order, in two bits for each possible one."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from tiga.dtypes import Array
from tiga.kernels.toolchain import routine
from tiga.storage.rows import spans

WORD_BITS, WORD_BYTES = 64, 16  # a `Word` of ranked_bitmap.h

_SOURCE = Path(__file__).with_suffix(".c")


def word_count(values: int) -> int:
    return -(-values // WORD_BITS)


class RankedBitmap:
    """`words` has two int64 for each word. Values are int64, from `lowest` on, and not checked."""

    def __init__(self, words: Array, lowest: int = 0) -> None:
        self._words, self._lowest = words, lowest

    def insert(self, values: Array) -> int:
        """Returns how many of them are new."""
        return routine(_SOURCE, "insert")(self._words, self._lowest, values, len(values))

    def rank(self) -> None:
        """Number the members, once all are there."""
        routine(_SOURCE, "rank_words")(self._words, len(self._words))

    def replace_by_ranks(self, members: Array) -> Array:
        routine(_SOURCE, "replace_by_ranks")(self._words, self._lowest, members, len(members))
        return members

    def members(self, buffer: Array) -> Iterator[Array]:
        """In order, in parts of `buffer`, which holds those of a word at least."""
        list_members = routine(_SOURCE, "list_members")
        for begin, end in spans(len(self._words), len(buffer) // WORD_BITS):
            yield buffer[: list_members(self._words, self._lowest, begin, end, buffer)]
