"""All ids on disk, in input order, and what they turn out to be: integers, or strings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.account import listed
from tiga.graphs.importing.chunks import INT64_RANGE, Ids, Locate, refuse_any, shown
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.tape import Tape
from tiga.graphs.importing.text.cells import Cells

SIGN = np.int64(-(2**63))
_NULL_ADVICE = "drop the row, or pass missing=[] if that is a node's name"


@dataclass
class Extent:
    """How many strings there are, and their bytes at most: in all, and in the largest batch."""

    count: int = 0
    text_bytes: int = 0
    batch_count: int = 0
    batch_bytes: int = 0

    def add(self, count: int, text_bytes: int) -> None:
        self.count, self.text_bytes = self.count + count, self.text_bytes + text_bytes
        self.batch_count = max(self.batch_count, count)
        self.batch_bytes = max(self.batch_bytes, text_bytes)


@dataclass
class _Side:
    """The ids that have one prefix."""

    prefix: bytes
    has_words: bool = False
    null: str | None = None  # the error for the first id that is spelled like a missing value


class IdTape:
    """Batches of ids, those of nodes before those of edges.

    One id that is no whole number, be it the very last, makes all of them strings. So `1.0` stays
    as it is written until then.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._nodes, self._edges = Tape(job.scratch_file()), Tape(job.scratch_file())
        self._sides: list[_Side] = []
        self._names: set[bytes] = set()  # that are spelled like missing values
        self._lowest, self._highest = 2**64, INT64_RANGE[0]
        self.extent = Extent()

    def append(self, ids: Ids, prefix: bytes, locate: Locate, of_nodes: bool) -> None:
        if all(side.prefix != prefix for side in self._sides):
            self._sides.append(_Side(prefix))
        tag = [side.prefix for side in self._sides].index(prefix)
        side, tape = self._sides[tag], self._nodes if of_nodes else self._edges
        if isinstance(ids, Cells):
            ids = self._judged(ids, side, locate)
        elif isinstance(ids, Strings):
            side.has_words = True
        if isinstance(ids, Strings):
            lengths = ids.lengths
            tape.append(text := ids.joined(), tag)
            tape.append(lengths.astype(np.uint8) if lengths.max() < 256 else lengths)
            # As a number, 1e9 may be spelled with more digits.
            text_bytes = len(text) if side.has_words else max(len(text), 20 * len(ids))
        else:
            lowest, highest = self._cover(ids)
            tape.append(ids.astype(np.int32) if max(-lowest, highest) < 2**31 else ids, tag)
            text_bytes = len(ids) * max(len(str(lowest)), len(str(highest)))
        self.extent.add(len(ids), text_bytes + len(prefix) * len(ids))

    def finish(self) -> None:
        for side in self._sides:
            if side.null and not side.has_words:
                raise ValueError(side.null)
        if self._names:
            names = listed(map(shown, sorted(self._names)))
            self._job.account.note("ids", f"{names} taken as the name of a node, not as missing")

    @property
    def has_strings(self) -> bool:
        is_too_wide = self._is_unsigned and self._lowest < 0
        return is_too_wide or any(side.has_words or side.prefix for side in self._sides)

    @property
    def _is_unsigned(self) -> bool:
        return self._highest not in INT64_RANGE

    # Integers are numbered by their keys: int64 values that have the same order.
    @property
    def lowest(self) -> int:
        return self._lowest + int(SIGN) * self._is_unsigned

    @property
    def highest(self) -> int:
        return self._highest + int(SIGN) * self._is_unsigned

    def ids_of(self, keys: Array) -> Array:
        return (keys ^ SIGN).view(np.uint64) if self._is_unsigned else keys

    def integers(self) -> Iterator[Array]:
        """The keys of each batch."""
        for _, ids in self._batches():
            assert isinstance(ids, np.ndarray)
            yield ids.view(np.int64) ^ SIGN if self._is_unsigned else ids

    def strings(self) -> Iterator[Strings]:
        for side, ids in self._batches():
            yield (ids if isinstance(ids, Strings) else Strings.decimal(ids)).prefixed(side.prefix)

    def close(self) -> None:
        self._nodes.close()
        self._edges.close()

    def _batches(self) -> Iterator[tuple[_Side, Ids]]:
        for arrays in (self._nodes.tagged(), self._edges.tagged()):
            for tag, array in arrays:
                side = self._sides[tag]
                if array.dtype != np.uint8:
                    yield side, array.astype(np.int64) if array.itemsize < 8 else array
                    continue
                strings = Strings.packed(array, next(arrays)[1])
                cells = Cells(strings.text, strings.spans)
                numbers = None if side.has_words else cells.whole_numbers()
                yield side, strings if numbers is None else numbers

    def _judged(self, ids: Cells, side: _Side, locate: Locate) -> Ids:
        """Integers if they are plain ones, since those can be spelled again."""
        if not side.has_words and (numbers := ids.whole_numbers(plain=True)) is not None:
            return numbers
        marked, sure = ids.nulls()
        others = ids

        def cause(at: int) -> str:
            return f"the id {shown(ids.item(at))} stands for a missing value; {_NULL_ADVICE}"

        if marked.any():
            refuse_any(sure, locate, cause)
            first = int(marked.argmax())
            side.null = side.null or f"{locate(first)}: among numbers, {cause(first)}"
            self._names.update(ids[marked].tolist())
            others = ids[~marked]
        if not side.has_words and len(others):
            if (numbers := others.whole_numbers()) is None:
                side.has_words = True
            else:
                self._cover(numbers)
        return ids

    def _cover(self, ids: Array) -> tuple[int, int]:
        lowest, highest = int(ids.min()), int(ids.max())
        self._lowest, self._highest = min(self._lowest, lowest), max(self._highest, highest)
        return lowest, highest
