"""Numbering strings, and integers too many to keep in memory.

The strings are dealt into buckets by a hash, a stripe of them at a time. Each bucket is then
numbered by itself, on a thread, in a table that stays near the cache. Its distinct strings go to
disk as a sorted run; a bucket that overflows its table gives several. Merging the runs gives each
string its row, and undoing the deal puts the rows in the order of the input.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.numbering.id_tape import Extent
from tiga.graphs.importing.numbering.string_runs import STRING_BYTES, Run, rank_runs
from tiga.graphs.importing.numbering.string_table import (
    ENTRY_BYTES,
    MOST_ENTRIES,
    MOST_TEXT,
    SOURCE,
    StringTable,
)
from tiga.graphs.importing.overlap import ahead, run_all
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.tape import ScratchVector, Tape
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.storage.budgets import MiB
from tiga.storage.formats.gfg import Texts
from tiga.storage.rows import spans

_MOST_BUCKETS = 256  # as in string_table.c
_SPARE_BYTES = 16  # SHORT there
_LONGEST_STRIPE = 1 << 21
_IDS_IN_A_BUCKET = 1 << 20
_SHORTEST_SEGMENT = 1 << 14  # of one bucket in a stripe; each costs a few calls and reads
_DEALING_BYTES = 13  # for each string of a stripe, beside three copies of its text
_BUDGET_PER_THREAD = 16 * MiB
_MOST_THREADS = 4  # they share the job's memory for chunks


class _Stripe(NamedTuple):
    bounds: Array  # where each bucket's strings and bytes begin in the files, and where they end
    batches: Array  # the lengths of those that it was made of


@dataclass(frozen=True)
class _Epoch:
    """One filling of a table."""

    segments: list[tuple[int, int]]  # the places of the strings that it numbered
    run: Run
    numbers: ScratchVector  # the provisional number of each string in the run


def as_texts(strings: Strings) -> Texts:
    return Texts(strings.joined(), strings.lengths.astype(np.int64))


class DictionaryNumbering:
    """Calls `emit` with the distinct strings in ascending order."""

    def __init__(
        self, batches: Iterable[Strings], extent: Extent, emit: Callable[[Strings], None], job: Job
    ) -> None:
        self._job, self._extent = job, extent
        self._text = ScratchVector(job.scratch_file(), np.uint8)
        self._lengths = ScratchVector(job.scratch_file(), np.int32)
        self._bucket_of = Tape(job.scratch_file())
        self._rows = ScratchVector(job.scratch_file(), np.int32)  # provisional numbers at first
        self._longest = 0
        self._stripes = list(self._deal(batches))
        self._buckets = len(self._stripes[0].bounds) - 1
        most = job.manager.available() // _BUDGET_PER_THREAD
        self._threads = max(min(thread_count(), self._buckets, most, _MOST_THREADS), 1)
        self._step = job.chunk_bytes // self._threads // STRING_BYTES
        epochs = self._number_buckets()
        self._text.close()
        self._lengths.close()

        def emit_in_pieces(strings: Strings) -> None:
            for piece in strings.pieces(job.chunk_bytes // 4, STRING_BYTES):
                emit(piece)

        self.count = rank_runs([epoch.run for epoch in epochs], emit_in_pieces, job)
        self._renumber(epochs)

    def rows(self) -> Generator[Array]:
        """The rows of each batch."""
        most = max(int(stripe.batches.sum()) for stripe in self._stripes)
        with self._job.manager.workspace(self._job.what) as workspace:
            buffer = workspace.array(most, self._rows.dtype)
            workspace.reserve(most)
            for stripe, bucket_of in zip(self._stripes, self._bucket_of, strict=True):
                first, done = stripe.bounds[0, 0], 0
                self._rows.read(int(first), dealt := buffer[: len(bucket_of)])
                places = stripe.bounds[:, 0] - first
                for count in stripe.batches.tolist():
                    rows = np.empty(count, np.int64)
                    routine(SOURCE, "collect")(
                        bucket_of[done:], count, places, dealt, dealt.itemsize == 8, rows
                    )
                    done += count
                    yield rows
        self._rows.close()
        self._bucket_of.close()

    def _deal(self, batches: Iterable[Strings]) -> Iterator[_Stripe]:
        job, extent, seed = self._job, self._extent, secrets.randbits(63)
        average = extent.text_bytes // max(extent.count, 1) + 1
        available = job.manager.available()
        # A stripe of rows is read back beside the sort of the edges, so it takes a small share.
        most = min(
            available * 3 // 4 // (_DEALING_BYTES + 3 * average), available // 64, _LONGEST_STRIPE
        )
        most = max(min(most, extent.count), extent.batch_count)
        room = max(min(most * average, MOST_TEXT // 2), extent.batch_bytes)
        buckets = max(
            min(extent.count // _IDS_IN_A_BUCKET, most // _SHORTEST_SEGMENT, _MOST_BUCKETS), 1
        )
        with (
            job.manager.workspace(job.what) as workspace,
            job.bar("grouping ids", extent.count, " ids") as bar,
        ):
            (dealt_text, dealt_lengths), *buffers = (
                (workspace.array(room + _SPARE_BYTES, np.uint8), workspace.array(most, np.int32))
                for _ in range(3)
            )
            bucket_of = workspace.array(most, np.uint8)
            with ahead(_in_stripes(batches, buffers)) as stripes:
                for text, lengths, counts in stripes:
                    count, bounds = len(lengths), np.empty((buckets + 1, 2), np.int64)
                    routine(SOURCE, "deal")(
                        *(text, lengths, count, buckets, seed),
                        *(bucket_of, dealt_text, dealt_lengths, bounds),
                    )
                    bounds += len(self._lengths), len(self._text)
                    self._longest = max(self._longest, int(lengths.max(initial=0)))
                    writes = [
                        partial(self._text.append, dealt_text[: len(text)]),
                        partial(self._lengths.append, dealt_lengths[:count]),
                        partial(self._bucket_of.append, bucket_of[:count]),
                    ]
                    run_all(writes, count)
                    bar.update(count)
                    yield _Stripe(bounds, np.array(counts, np.int32))

    def _number_buckets(self) -> list[_Epoch]:
        job, epochs = self._job, [list[_Epoch]() for _ in range(self._buckets)]
        entries, text_bytes = self._table_size()
        expected = entries
        with (
            job.manager.workspace(job.what) as workspace,
            job.bar("numbering ids", self._buckets, " buckets") as bar,
        ):
            tables = [StringTable(workspace, entries, text_bytes) for _ in range(self._threads)]

            def number(bucket: int, thread: int) -> None:
                nonlocal expected
                epochs[bucket] += self._number_bucket(bucket, tables[thread], expected)
                # The others have about as many distinct strings.
                expected = 3 * sum(each.run.count for each in epochs[bucket]) // 2 + 1024
                bar.update(1)

            run_tasks(number, self._buckets, self._threads)
        return [epoch for each in epochs for epoch in each]

    def _table_size(self) -> tuple[int, int]:
        """Entries and bytes of text for each thread, in the proportion that the strings have."""
        sizes = sum(np.diff(stripe.bounds, axis=0) for stripe in self._stripes)
        count, text_bytes = (int(each) + 1 for each in np.max(sizes, axis=0))
        room = self._job.manager.available() // self._threads - self._longest
        share = min(
            max(room, 0) * 0.9 / (count * ENTRY_BYTES + text_bytes),
            MOST_ENTRIES / count,
            (MOST_TEXT - self._longest) / text_bytes,
            1,
        )
        return max(int(share * count), 1), max(int(share * text_bytes), self._longest)

    def _number_bucket(self, bucket: int, table: StringTable, expected: int) -> Iterator[_Epoch]:
        segments: list[tuple[int, int]] = []
        table.clear(expected)
        for first, strings in self._strings_of(bucket):
            while True:
                numbers = table.intern(strings)
                self._rows.write(first, numbers)
                segments.append((first, first + len(numbers)))
                if len(numbers) == len(strings):
                    break
                first, strings = first + len(numbers), strings[len(numbers) :]
                yield self._end_epoch(table, segments)
                segments = []
                table.clear()
        yield self._end_epoch(table, segments)

    def _strings_of(self, bucket: int) -> Iterator[tuple[int, Strings]]:
        """Some at a time, with the place of the first."""
        most_bytes = max(self._job.chunk_bytes // self._threads // 2, self._longest)
        for stripe in self._stripes:
            (first, byte), (end, _) = stripe.bounds[bucket : bucket + 2].tolist()
            while first < end:
                lengths = self._lengths.rows(first, min(first + self._step, end))
                if (size := int(lengths.sum())) > most_bytes:
                    lengths = lengths[: np.cumsum(lengths).searchsorted(most_bytes, "right")]
                    size = int(lengths.sum())
                yield first, Strings.packed(self._text.rows(byte, byte + size), lengths)
                first, byte = first + len(lengths), byte + size

    def _end_epoch(self, table: StringTable, segments: list[tuple[int, int]]) -> _Epoch:
        numbers = ScratchVector(self._job.scratch_file(), np.int32)
        epoch, order = _Epoch(segments, Run(self._job), numbers), table.sort()
        for begin, end in spans(len(order), self._step):
            numbers.append(part := order[begin:end].astype(np.int32))
            epoch.run.append(table.strings(part))
        return epoch

    def _renumber(self, epochs: list[_Epoch]) -> None:
        """Replace each provisional number by its row. A map is smaller than its table was."""
        numbers = self._rows
        if self.count > 2**31:
            self._rows = ScratchVector(self._job.scratch_file(), np.int64)
        with self._job.manager.workspace(self._job.what) as workspace:
            largest = max(epoch.run.count for epoch in epochs)
            maps = workspace.array((self._threads, largest), self._rows.dtype)

            def renumber(index: int, thread: int) -> None:
                epoch, row_of = epochs[index], maps[thread]
                for begin, end in spans(epoch.run.count, self._step):
                    ranks = epoch.run.final_ranks(np.arange(begin, end))
                    row_of[epoch.numbers.rows(begin, end)] = ranks
                epoch.numbers.close()
                for begin, end in epoch.segments:
                    provisional = np.empty(end - begin, np.int32)
                    numbers.read(begin, provisional)
                    self._rows.write(begin, row_of.take(provisional))

            run_tasks(renumber, len(epochs), self._threads)


def _in_stripes(
    batches: Iterable[Strings], buffers: list[tuple[Array, Array]]
) -> Iterator[tuple[Array, Array, list[int]]]:
    """Whole batches end to end, in each buffer in turn: their text, lengths and counts."""
    turns = cycle(buffers)
    (text, lengths), counts, count, size = next(turns), list[int](), 0, 0
    for batch in batches:
        nbytes = int(batch.lengths.sum())
        if count + len(batch) > len(lengths) or size + nbytes > len(text) - _SPARE_BYTES:
            yield text[:size], lengths[:count], counts
            (text, lengths), counts, count, size = next(turns), [], 0, 0
        batch.joined(out=text[size : size + nbytes])
        lengths[count : count + len(batch)] = batch.lengths
        counts.append(len(batch))
        count, size = count + len(batch), size + nbytes
    yield text[:size], lengths[:count], counts
