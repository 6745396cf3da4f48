"""Sorted runs of distinct strings on disk, and their merge, which tells each string its rank."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.strings import Strings
from tiga.kernels.toolchain import routine
from tiga.storage import shares
from tiga.storage.budgets import KiB
from tiga.storage.memory.scratch import ScratchFile

STRING_BYTES = 64  # what a string costs in temporary arrays and objects, beside its text
_SOURCE = Path(__file__).with_suffix(".c")
_SMALLEST_WINDOW = 16 * KiB


class Run:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.lengths, self.text = job.scratch_file(), job.scratch_file()
        self.ranks = job.scratch_file()  # in the result of the merge that read this run
        self.merged_into: Run | None = None  # that result, unless it was the last
        self.count = self.longest = 0

    def append(self, strings: Strings) -> None:
        for piece in strings.pieces(self._job.chunk_bytes // 4, STRING_BYTES):
            self.lengths.append(piece.lengths)
            self.text.append(piece.joined())
            self.count += len(piece)
            self.longest = max(self.longest, int(piece.lengths.max()))

    def final_ranks(self, positions: Array) -> Array:
        """The ranks among all strings of those at `positions`, which ascend."""
        ranks, done = np.empty(len(positions), np.int64), 0
        while done < len(positions):
            first = int(positions[done])
            window = read(self.ranks, np.int64, first, min(len(positions), self.count - first))
            end = int(positions.searchsorted(first + len(window)))
            ranks[done:end] = window[positions[done:end] - first]
            done = end
        return self.merged_into.final_ranks(ranks) if self.merged_into else ranks


def read(file: ScratchFile, dtype: type[np.generic], first: int, count: int) -> Array:
    values = np.empty(count, dtype)
    file.read(first * values.itemsize, values)
    return values


def rank_runs(runs: Sequence[Run], emit: Callable[[Strings], None], job: Job) -> int:
    """Emit the distinct strings in ascending order and count them. `final_ranks` then works."""
    batch_bytes = shares.MERGED_IDS(job.manager.available())
    window_bytes = max(_SMALLEST_WINDOW, *(run.longest for run in runs))
    fan_in = max(batch_bytes // window_bytes, 2)
    while len(runs) > fan_in:
        merged = Run(job)
        _merge(runs[:fan_in], merged.append, batch_bytes, job)
        for run in runs[:fan_in]:
            run.merged_into = merged
        runs = [*runs[fan_in:], merged]
    return _merge(runs, emit, batch_bytes, job)


def _merge(runs: Sequence[Run], emit: Callable[[Strings], None], batch_bytes: int, job: Job) -> int:
    """Take from each run the strings up to a common one, and merge that batch in memory."""
    readers = [_Reader(run, batch_bytes // len(runs)) for run in runs]
    entries = sum(reader.most_strings for reader in readers)
    text_bytes = sum(reader.most_text for reader in readers)
    total = 0
    with (
        job.manager.workspace(job.what) as workspace,
        job.bar("sorting ids", sum(run.count for run in runs), " ids") as bar,
    ):
        workspace.reserve(entries * STRING_BYTES + 3 * text_bytes)
        while readers := [reader for reader in readers if reader.read_ahead()]:
            bound = min(reader.window.item(-1) for reader in readers)
            parts = [(reader.run, part) for reader in readers if len(part := reader.take(bound))]
            batch, ranks = _union([part for _, part in parts])
            for (run, part), each in zip(parts, ranks, strict=True):
                run.ranks.append(total + each)
                bar.update(len(part))
            emit(batch)
            total += len(batch)
    for run in runs:
        run.lengths.close()
        run.text.close()
    return total


def _union(parts: list[Strings]) -> tuple[Strings, list[Array]]:
    """The distinct strings of sorted parts, in order, and where each part's are among them."""
    if len(parts) == 1:
        return parts[0], [np.arange(len(parts[0]))]
    bounds = np.cumsum([0, *map(len, parts)])
    text = np.concatenate([part.text[part.spans[0, 0] : part.spans[-1, 1]] for part in parts])
    strings = Strings.packed(text, np.concatenate([part.lengths for part in parts]))
    ranks, distinct = np.empty(len(strings), np.int64), np.empty_like(strings.spans)
    heap = np.empty((len(parts), 2), np.int64)
    count = routine(_SOURCE, "merge")(
        text, strings.spans, bounds, len(parts), heap, ranks, distinct
    )
    return Strings(text, distinct[:count]), np.split(ranks, bounds[1:-1])


class _Reader:
    """A position in a run, with a `window` of the next strings in memory."""

    def __init__(self, run: Run, nbytes: int) -> None:
        self.run = run
        self.most_strings = min(nbytes // 32, run.count)
        self.most_text = min(max(nbytes, run.longest), run.text.size)
        self.window = Strings.of([])
        self._last_read = self._taken = self._text_taken = 0

    def read_ahead(self) -> bool:
        """Refill the window if half of it is gone. Returns whether any strings are left."""
        if 2 * len(self.window) <= self._last_read:
            count = min(self.most_strings, self.run.count - self._taken)
            lengths = read(self.run.lengths, np.int32, self._taken, count)
            lengths = lengths[: np.cumsum(lengths).searchsorted(self.most_text, "right")]
            text = read(self.run.text, np.uint8, self._text_taken, int(lengths.sum()))
            self.window, self._last_read = Strings.packed(text, lengths), len(lengths)
        return len(self.window) > 0

    def take(self, bound: bytes) -> Strings:
        """The strings up to and including `bound`."""
        count = bisect.bisect_right(range(len(self.window)), bound, key=self.window.item)
        part, self.window = self.window[:count], self.window[count:]
        self._taken += count
        self._text_taken += int(part.lengths.sum())
        return part
