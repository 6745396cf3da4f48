"""Scattered rows of any source: taken by an index from Python, or visited by cursors from C."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from tiga.compiler.ops.indexing import check_bounds
from tiga.dtypes import Array
from tiga.kernels.backends import chosen_backend
from tiga.kernels.oracle import OracleRunner
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.paging.caching import popular
from tiga.paging.caching.lines import CacheMemory, filled_by
from tiga.paging.caching.reader import LARGEST_BUFFER, Readers, place_of, window_and_gap
from tiga.paging.ranked_bitmap import WORD_BITS, RankedBitmap
from tiga.storage import shares
from tiga.storage.budgets import KiB, MiB, power_of_two
from tiga.storage.files.io import traffic
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.pool import address_of
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans

_SOURCE = Path(__file__).with_suffix(".c")
_VISITOR_BYTES = 192
REQUEST_BYTES = 16  # a key and a target
_NUMPY_REQUEST_BYTES = 40  # a row, its place, and the temporaries that cut them into reads
_TASK_ROWS, _TASK_BYTES = 4096, 4 * MiB
_FEWEST_ROWS = 256  # misses that are worth a thread
_HIT_BYTES = 128 * KiB  # at least: narrow hits take less time than the call


def task_rows(source: RowSource) -> int:
    """How many rows one call of C takes."""
    return max(min(_TASK_BYTES // max(source.row_bytes, 1), _TASK_ROWS), 1)


class RowCache:
    """Reads rows of `source` anywhere, and keeps those most used in up to `room` bytes.

    That memory is taken from the current scope's budget at the first use, and between uses it is
    given up if the budget needs it. Several threads may use the cache at once.

    In place of a size, `room` may be what an earlier cache of the same rows has filled.
    `read_buffer` is for a caller that has planned the size of a thread's buffer.
    """

    def __init__(
        self, source: RowSource, room: int | CacheMemory, read_buffer: int | None = None
    ) -> None:
        if not isinstance(room, CacheMemory):
            room = CacheMemory(current_scope().memory, room)
        self.source, self._kept, self._memory = source, room, room.manager
        self._read_buffer = read_buffer

    def pin(self, work: Workspace, threads: int) -> None:
        """Keep its memory while `work` lasts, also between uses by that many threads."""
        if self.source.size and work.pin(self.source) is None:
            self._kept.lines(self.source, work, threads, self._buffer_bytes(threads))

    def expect(self, indices: Iterable[Array], threads: int) -> None:
        """Keep just the rows that these indices use most, read in one sweep. No other thread may
        be using the cache. If the budget takes them away, it goes back to learning from its uses.
        """
        source, rows = self.source, self.source.shape[0]
        if chosen_backend() is OracleRunner:  # which keeps no rows
            return
        if rows > shares.USE_COUNTS(min(self._kept.room, self._memory.available())):
            return
        self._kept.drop()
        with self._memory.workspace("keeping popular rows") as work:
            lines = self._kept.lines(
                source, work, threads, self._buffer_bytes(threads), chosen=True
            )
            words, data = lines.chosen_arrays()
            most = len(data) // source.row_bytes
            if len(data) < rows or not popular.choose(indices, most, data[:rows], words):
                self._kept.drop()
                return
            step = max(shares.STREAM_BUFFER(self._memory.available()) // 8, WORD_BITS)
            for part in RankedBitmap(words).members(work.array(step, np.int64)):
                out, data = np.split(data, [len(part) * source.row_bytes])
                self.take(part, out, threads)
            lines.cache.chosen = address_of(words)

    def close(self) -> None:
        """Free its memory, as soon as no thread uses it."""
        self._kept.drop()

    def take(self, index: Array, out: Array | None = None, threads: int | None = None) -> Array:
        """`source[index]`: in the contiguous `out`, or else in an array that is the caller's."""
        if out is None:
            out = self._memory.lend((len(index), *self.source.shape[1:]), self.source.dtype)
        self.take_all([index], [out], threads)
        return out

    def take_all(
        self, indices: Sequence[Array], outs: Sequence[Array], threads: int | None = None
    ) -> None:
        """`take` for several indices, whose misses are read together in the order of the file."""
        source, count = self.source, sum(map(len, indices))
        for index, out in zip(indices, outs, strict=True):
            check_bounds(index, source.shape[0], "gather")
            assert out.flags.c_contiguous and out.nbytes == len(index) * source.row_bytes
        if not count * source.row_bytes:
            return
        if chosen_backend() is OracleRunner:
            for index, out in zip(indices, outs, strict=True):
                self._take_in_numpy(index, out.reshape(len(index), *source.shape[1:]))
            return
        step = task_rows(source)
        threads = min(
            threads or thread_count(), -(-count // min(step, _FEWEST_ROWS)), self._most_threads()
        )
        with self._memory.workspace("taking rows") as work:
            cursors = self._cursors(threads, work)
            if cursors.readers:
                cursors.readers.never_read_ahead()
            most = shares.MISSED_ROWS(self._memory.available()) // REQUEST_BYTES
            most = min(most, power_of_two(2 * count - 1))  # rounded up, for the pool of buffers
            most = min(most, (1 << 62) // source.shape[0])  # so that a key fits 63 bits
            requests = _Requests(cursors, max(most, 1), step, work)
            for index, out in zip(indices, outs, strict=True):
                requests.add(index, address_of(out), source.row_bytes)
            requests.read_misses()

    @contextmanager
    def cursors(self, count: int) -> Iterator[Cursors]:
        """That many cursors for C, which `cursor.h` describes. They keep the cache in memory."""
        with self._memory.workspace("reading scattered rows") as work:
            cursors = self._cursors(count, work)
            yield cursors
            cursors.check()

    def _take_in_numpy(self, index: Array, out: Array) -> None:
        """For the back end that needs no compiler. It joins reads as C does, but keeps no rows."""
        source, row_bytes = self.source, self.source.row_bytes
        window, gap = window_and_gap(source, self._buffer_bytes(1))
        each = _NUMPY_REQUEST_BYTES + row_bytes
        affordable = shares.MISSED_ROWS(self._memory.available()) // each
        step = max(min(task_rows(source), len(index), affordable), 1)
        scratch = step * each + window + row_bytes + source.read_scratch
        with self._memory.reserve(scratch, "taking rows"):
            for begin, end in spans(len(index), step):
                places = begin + index[begin:end].argsort()
                starts = index[places].astype(np.int64) * row_bytes
                is_far = (np.diff(starts) - row_bytes > gap) | (np.diff(starts // window) != 0)
                for run in np.split(places, np.flatnonzero(is_far) + 1):
                    first, last = int(index[run[0]]), int(index[run[-1]])
                    out[run] = source.rows(first, last + 1)[index[run] - first]

    def _most_threads(self) -> int:
        """Each needs a buffer for a row, and what only Python can read is read by one at a time."""
        source = self.source
        if source.resident:
            return thread_count()
        affordable = shares.READ_BUFFERS(self._memory.available()) // source.row_bytes
        return max(affordable, 1) if place_of(source).file else 1

    def _buffer_bytes(self, threads: int) -> int:
        room = self._read_buffer or shares.READ_BUFFERS(self._memory.available()) // threads
        return min(room, LARGEST_BUFFER)

    def _cursors(self, count: int, work: Workspace) -> Cursors:
        source = self.source
        array = work.pin(source) if source.size else np.empty(source.shape, source.dtype)
        if array is not None:
            return Cursors(filled_by(array), None, count, work)
        room = self._buffer_bytes(count)
        lines = self._kept.lines(source, work, count, room)
        readers = Readers(source, work, count, room, lines.line_bytes, lines.sector, lines.known)
        return Cursors(lines.cache, readers, count, work)


class Cursors:
    """`cursors[i]` is a `Cursor *`, and `addresses` has all of them."""

    def __init__(
        self, cache: ctypes.Structure, readers: Readers | None, count: int, work: Workspace
    ) -> None:
        self._cache, self.readers = cache, readers
        first = address_of(work.array(count * _VISITOR_BYTES, np.uint8))
        self._addresses = range(first, first + count * _VISITOR_BYTES, _VISITOR_BYTES)
        self.addresses = np.array(self._addresses, np.int64)
        shared = ctypes.addressof(readers.shared) if readers else None
        for number, address in enumerate(self._addresses):
            own = (readers.files[number], readers.buffers[number]) if readers else (-1, None)
            routine(_SOURCE, "enter")(address, ctypes.addressof(cache), shared, *own)
        work.callback(self._leave)

    def __len__(self) -> int:
        return len(self._addresses)

    def __getitem__(self, number: int) -> int:
        return self._addresses[number]

    def check(self) -> None:
        """Raise the error that a read has met, if any, and count the bytes read so far."""
        if self.readers:
            traffic.get().count(read=sum(map(routine(_SOURCE, "collect_traffic"), self._addresses)))
            self.readers.check()

    def _leave(self) -> None:
        for address in self._addresses:
            routine(_SOURCE, "leave")(address)


class _Requests:
    """Up to `capacity` rows that are asked for. Hits are copied at once, and misses wait."""

    def __init__(self, cursors: Cursors, capacity: int, step: int, work: Workspace) -> None:
        self._cursors, self._step, self._bits = cursors, step, (capacity - 1).bit_length()
        self._keys, self._targets = work.array((2, capacity), np.int64)
        self._count, self._misses = 0, list[int]()

    def add(self, index: Array, out: int, row_bytes: int) -> None:
        while len(index):
            if self._count == len(self._keys):
                self.read_misses()
            part, index = np.split(index, [len(self._keys) - self._count])
            self._copy_hits(part, out, row_bytes)
            out += len(part) * row_bytes

    def _tasks(self, count: int, most: int, fewest: int) -> list[tuple[int, int]]:
        """At least one for each thread, if they are not too short for that."""
        return list(spans(count, min(max(-(-count // len(self._cursors)), fewest, 1), most)))

    def _copy_hits(self, index: Array, out: int, row_bytes: int) -> None:
        step = max(self._step, _HIT_BYTES // row_bytes)
        first, parts = self._count, self._tasks(len(index), step, _HIT_BYTES // row_bytes)
        self._count += len(index)
        self._keys[first : self._count] = index

        def copy(part: int, thread: int) -> None:
            begin, end = parts[part]
            requests = self._keys, self._targets, self._bits, first + begin, first + end
            target = out + begin * row_bytes
            misses = routine(_SOURCE, "copy_hits")(self._cursors[thread], *requests, target)
            self._misses.append(misses)

        run_tasks(copy, len(parts), len(self._cursors))

    def read_misses(self) -> None:
        keys, parts = (
            self._keys[: self._count],
            self._tasks(sum(self._misses), self._step, _FEWEST_ROWS),
        )
        self._count, self._misses = 0, []

        def read(part: int, thread: int) -> None:
            some, cursor = keys[slice(*parts[part])], self._cursors[thread]
            assert self._cursors.readers
            self._cursors.readers.expect(some >> self._bits)
            requests = some, len(some), self._targets, self._bits
            if not routine(_SOURCE, "copy_misses")(cursor, *requests):
                raise _ReadFailedError

        if parts:
            keys.sort()
            with suppress(_ReadFailedError):
                run_tasks(read, len(parts), len(self._cursors))
        self._cursors.check()


class _ReadFailedError(Exception):
    """Stops the other threads. The cursors have the cause."""
