"""The external sort: records in any number, ordered by an integer key within a budget.

Records collect in a table. A full table is sorted and written out as a run, while the sort's spare
table takes the next records. To merge runs, we read from each the records up to a common key and
sort that batch with the same radix sort, which is faster than a heap and uses every thread.
"""

from __future__ import annotations

import contextvars
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import Self

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.threads import thread_count
from tiga.paging.sorting.radix import LARGEST_BUCKET, TAG_BYTES, Column, Table, row_bytes, sort_rows
from tiga.storage.budgets import KiB, MiB, format_bytes
from tiga.storage.memory.buffers import Buffer, BufferManager
from tiga.storage.rows import spans

_KEY: Column = ((), np.dtype(np.int64))
_FEWEST_ROWS = 4  # two runs, with a row of each in the batch and a key of each read ahead
_BUDGET_PER_THREAD = 8 * MiB
_BUCKET_COUNTS_SHARE = 64  # the radix sort's counts take less than this fraction of its tables
_LARGEST_CHUNK = 16 * MiB
_SMALLEST_READ = 32 * KiB
_FAN_IN = range(8, 129)


class Sorter:
    """Sorts records stably. A record is a key and one row of each of `columns`.

    `what` names the job in errors. `expected` is the number of records, if it is known.
    """

    def __init__(
        self,
        memory: BufferManager,
        budget: int,
        columns: Sequence[Column],
        what: str,
        expected: int | None = None,
    ) -> None:
        self._memory, self._what, self._expected = memory, what, expected or 0
        self._columns = [_KEY, *columns]
        self._record_bytes = sum(map(row_bytes, self._columns))
        self._threads = max(min(thread_count(), budget // _BUDGET_PER_THREAD), 1)
        self._capacity = self._rows_within(budget)
        self._table: Table | None = None
        self._spare: Table | None = None
        self._tags: Buffer | None = None
        self._counts = memory.reserve(0, what)
        self._filled = 0
        self._runs: list[_Run] = []
        self._writer: ThreadPoolExecutor | None = None
        self._writes: list[Future[None]] = []
        self.count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Give back all memory and scratch files."""
        if self._writer is not None:
            self._writer.shutdown(cancel_futures=True)
        self._writes.clear()
        for held in (self._table, self._spare, self._tags, self._counts):
            if held is not None:
                held.release()
        self._table = self._spare = self._tags = None
        while self._runs:
            self._runs.pop().close()

    def add(self, keys: Array, *payloads: Array) -> None:
        record = (keys, *payloads)
        if [each.shape for each in record] != [(len(keys), *shape) for shape, _ in self._columns]:
            raise ValueError(f"{self._what}: the records do not have the columns declared")
        done = 0
        while done < len(keys):
            table = self._table_with_room(len(keys) - done)
            count = min(len(keys) - done, table.capacity - self._filled, self._chunk_rows)
            table.put(self._filled, [each[done : done + count] for each in record])
            self._filled += count
            done += count
        self.count += done

    def sorted(self) -> Iterator[list[Array]]:
        """Yield `[keys, *payloads]` in chunks, each valid until the next. Call it once."""
        if self._runs:
            self._spill()
            self._finish_writes()
            self._merge_down_to(self._fan_in)
            yield from self._merged(self._runs)
        elif self._filled:
            table = self._sort(self._filled)
            for begin, end in spans(self._filled, self._chunk_rows):
                yield table.rows(begin, end)

    def _rows_within(self, budget: int) -> int:
        """The length of the table and of its spare, given the radix sort's own scratch."""
        per_row = 2 * self._record_bytes
        as_one_bucket = min(budget // (per_row + TAG_BYTES), LARGEST_BUCKET)
        if as_one_bucket < _FEWEST_ROWS:
            needed = format_bytes(_FEWEST_ROWS * (per_row + TAG_BYTES))
            raise MemoryError(
                f"{self._what} needs {needed} of RAM to sort its rows, and has "
                f"{format_bytes(max(budget, 0))}. Raise the budget"
            )
        tags = self._threads * LARGEST_BUCKET * TAG_BYTES
        return max(as_one_bucket, (budget - budget // _BUCKET_COUNTS_SHARE - tags) // per_row)

    @property
    def _chunk_rows(self) -> int:
        return max(_LARGEST_CHUNK // self._record_bytes, _FAN_IN[-1])

    @property
    def _batch_rows(self) -> int:
        return min(self._capacity // 2, self._chunk_rows)

    @property
    def _fan_in(self) -> int:
        affordable = self._batch_rows * self._record_bytes // _SMALLEST_READ
        return min(max(affordable, _FAN_IN[0]), _FAN_IN[-1], self._batch_rows)

    def _table_with_room(self, wanted: int) -> Table:
        table = self._table
        if table is not None and self._filled == self._capacity:
            self._spill()
        elif table is None or self._filled == table.capacity:
            # There is no spare yet, so the old table and the new one fit the budget together.
            length = max(self._expected, self._filled + wanted, 4 * self._filled)
            self._table = self._new_table(min(length, self._capacity))
            if table is not None:
                for begin, end in spans(self._filled, self._chunk_rows):
                    self._table.put(begin, table.rows(begin, end))
                table.release()
        assert self._table is not None
        return self._table

    def _new_table(self, length: int) -> Table:
        return Table(self._memory, self._columns, length, self._what)

    def _sort(self, count: int) -> Table:
        """Sort the table's first rows. The first sort is the largest, and sizes the scratch."""
        assert self._table is not None
        if self._spare is None or self._tags is None:
            self._spare = self._new_table(count)
            threads = 1
            if count > LARGEST_BUCKET:
                threads = self._threads
                self._counts.resize(2 * count * self._record_bytes // _BUCKET_COUNTS_SHARE)
            shape = (threads, min(count, LARGEST_BUCKET) * TAG_BYTES)
            self._tags = Buffer(self._memory, shape, np.uint8, self._what)
        return sort_rows(self._table, self._spare, 0, count, self._tags.array)

    def _spill(self) -> None:
        self._finish_writes()
        table = self._sort(self._filled)
        if table is self._table:
            self._table, self._spare = self._spare, self._table
        run = _Run(self._memory, self._columns, self._filled, self._what)
        self._runs.append(run)
        self._writer = self._writer or ThreadPoolExecutor(1, thread_name_prefix="tiga-sort")
        for begin, end in spans(self._filled, self._chunk_rows):
            in_scope = contextvars.copy_context().run
            self._writes.append(self._writer.submit(in_scope, run.append, table.rows(begin, end)))
        self._filled = 0

    def _finish_writes(self) -> None:
        while self._writes:
            self._writes.pop(0).result()

    def _merge_down_to(self, fan_in: int) -> None:
        """Merge neighbours, which keeps the order of ties, and no more of them than needed."""
        runs, at = self._runs, 0
        while len(runs) > fan_in:
            if at + 1 >= len(runs):
                at = 0
            group = runs[at : at + min(fan_in, len(runs) - fan_in + 1)]
            length = sum(run.length for run in group)
            runs.insert(at, _Run(self._memory, self._columns, length, self._what))
            for rows in self._merged(group):
                runs[at].append(rows)
            at += 1
            del runs[at : at + len(group)]

    def _merged(self, runs: list[_Run]) -> Iterator[list[Array]]:
        assert self._table is not None and self._spare is not None
        # A batch uses the front of both tables, which leaves the back for keys read ahead.
        share = max(self._batch_rows * 3 // 4 // len(runs), 1)
        windows = self._spare.keys[-share * len(runs) :].reshape(len(runs), share)
        readers = [_Reader(run, window) for run, window in zip(runs, windows, strict=True)]
        while readers:
            count = 0
            for reader, ready in _next_batch(readers, self._batch_rows - windows.size):
                if ready:
                    reader.take(self._table.rows(count, count + ready))
                    count += ready
            readers = [reader for reader in readers if reader.taken < reader.run.length]
            yield self._sort(count).rows(0, count)
        for run in runs:
            run.close()


def _next_batch(readers: list[_Reader], spare: int) -> Iterator[tuple[_Reader, int]]:
    """How many records of each run come before all the rest: at most its window, and `spare`."""
    for reader in readers:
        reader.read_ahead()
    while True:
        # Everything up to the earliest end of a window is known. A later run keeps its ties with
        # that key, since the run that ends there may have more of them on disk.
        bound, first = min((reader.keys[-1], index) for index, reader in enumerate(readers))
        counts = [
            reader.passed + int(reader.keys.searchsorted(bound, "right" if at <= first else "left"))
            for at, reader in enumerate(readers)
        ]
        # In input that is partly in order, one dense run would otherwise keep every batch small.
        if sum(counts) > spare or not readers[first].pass_window():
            return zip(readers, counts, strict=True)


class _Run:
    """Sorted records in a scratch file, one column after another."""

    def __init__(
        self, memory: BufferManager, columns: Sequence[Column], length: int, what: str
    ) -> None:
        self.length, self._written = length, 0
        self._row_bytes = [row_bytes(column) for column in columns]
        self._starts = [0, *accumulate(length * size for size in self._row_bytes)]
        self._file = memory.scratch_file(what, self._starts[-1])

    def append(self, rows: Sequence[Array]) -> None:
        for column, values in enumerate(rows):
            self._file.write(self._offset(column, self._written), values)
        self._written += len(rows[0])

    def read(self, column: int, row: int, out: Array) -> None:
        self._file.read(self._offset(column, row), out)

    def close(self) -> None:
        self._file.close()

    def _offset(self, column: int, row: int) -> int:
        return self._starts[column] + row * self._row_bytes[column]


class _Reader:
    """A position in a run, with the next `keys` in memory."""

    def __init__(self, run: _Run, window: Array) -> None:
        self.run, self._window = run, window
        self.keys = window[:0]
        self.taken = 0
        self.passed = 0  # records that come before the window, and are not taken yet

    def read_ahead(self) -> None:
        kept = len(self.keys)
        wanted = min(len(self._window), self.run.length - self.taken)
        if 2 * kept <= wanted:  # so the kept keys do not overlap their new place
            self._window[:kept] = self.keys
            self.keys = self._window[:wanted]
            self.run.read(0, self.taken + kept, self.keys[kept:])

    def pass_window(self) -> bool:
        """Move the window on to the keys after it, if there are any."""
        start = self.taken + self.passed + len(self.keys)
        if start < self.run.length:
            self.passed, self.keys = start - self.taken, self._window[: self.run.length - start]
            self.run.read(0, start, self.keys)
        return start < self.run.length

    def take(self, rows: Sequence[Array]) -> None:
        """Fill `rows` with the next records."""
        count, passed, self.passed = len(rows[0]), self.passed, 0
        self.run.read(0, self.taken, rows[0][:passed])
        rows[0][passed:], self.keys = self.keys[: count - passed], self.keys[count - passed :]
        for column in range(1, len(rows)):
            self.run.read(column, self.taken, rows[column])
        self.taken += count
