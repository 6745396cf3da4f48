"""Products of matrices with very many rows and few columns, as in a Linear layer and its gradient.

Each of Tiga's threads reads a few rows and multiplies them while they are in its cache. BLAS's own
threads stay idle meanwhile: they would spin on the cores that read, write and run kernels.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from queue import SimpleQueue
from typing import Any

import numpy as np

from tiga.compiler.ops.elementwise import FLOAT64
from tiga.dtypes import Array
from tiga.kernels.threads import run_spans, run_tasks, thread_count
from tiga.paging.outputs import Output
from tiga.progress import SHARE_ONLY, Advance, progress_bar
from tiga.storage import shares
from tiga.storage.budgets import KiB
from tiga.storage.memory.buffers import Buffer
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import Strided, copy_rows

_FEWEST_ROWS = 16  # in one call of BLAS, which packs the small matrix anew each time
_PAGE = 512 * KiB  # for one thread
_PARTS_PER_THREAD = 4
_TALL = 8  # times the bytes of the small matrix


class _OneBlasThread:
    """While any thread is inside. The limit is the whole process's."""

    def __init__(self) -> None:
        self._lock, self._inside, self._limits = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._limits.enter_context(_blas().limit(limits=1))
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limits.close()


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_one_blas_thread = _OneBlasThread()


class _Pages:
    """Reads the same rows of some matrices, for several threads at once."""

    def __init__(self, sources: list[RowSource], step: int, threads: int) -> None:
        memory, what = current_scope().memory, "a page of a matrix product"
        self._sources, self.step, self.threads = sources, step, threads
        self._scratch = memory.reserve(threads * max(x.read_scratch for x in sources), what)
        self._free: SimpleQueue[list[Buffer]] = SimpleQueue()
        for _ in range(threads):
            self._free.put([Buffer(memory, (step, x.row_size), x.dtype, what) for x in sources])

    @classmethod
    def of(cls, sources: list[RowSource], small_bytes: int) -> _Pages | None:
        """None if they are not tall, or if they or the small matrix leave no room for pages."""
        available = current_scope().memory.available()
        if any(x.dtype.char not in "fd" or _is_scattered(x) or not x.size for x in sources):
            return None
        room, row_bytes = shares.TALL_PAGES(available), sum(x.row_bytes for x in sources)
        least = _FEWEST_ROWS * row_bytes + max(x.read_scratch for x in sources) // 2
        threads = min(thread_count(), room // max(least, small_bytes // 2))
        if not threads or sources[0].shape[0] * row_bytes < _TALL * small_bytes:
            return None
        step = min(room // threads, max(_PAGE, 2 * small_bytes)) // row_bytes
        return cls(sources, max(step, _FEWEST_ROWS), threads)

    @contextmanager
    def rows(self, begin: int, end: int) -> Iterator[list[Array]]:
        buffers = self._free.get()
        try:
            with ExitStack() as pins, np.errstate(all="ignore"):
                wholes = [pins.enter_context(x.pin()) for x in self._sources]
                yield [
                    x.rows(begin, end, buffer.array) if whole is None else whole[begin:end]
                    for x, whole, buffer in zip(self._sources, wholes, buffers, strict=True)
                ]
        finally:
            self._free.put(buffers)


def _is_scattered(source: RowSource) -> bool:
    return isinstance(source, Strided) and abs(source.strides[0]) < abs(source.strides[1])


def _is_large(nbytes: int) -> bool:
    return nbytes > shares.WHOLE_PRODUCT(current_scope().memory.available())


class Product(RowSource):
    """A tall matrix times a small one, multiplied when it is read, and so never stored."""

    def __init__(self, pages: _Pages, rows: int, small: RowSource) -> None:
        self.shape, self.dtype = (rows, small.shape[1]), small.dtype
        self._room = current_scope().memory.reserve(small.nbytes, "a matrix")
        self._pages, self._small = pages, small.whole()
        self._advance: Advance = lambda count=1: None

    @classmethod
    def of(cls, a: RowSource, b: RowSource) -> Product | None:
        """None unless `a @ b` is of that kind."""
        is_large = b.size and _is_large(a.shape[0] * max(a.row_bytes, b.row_bytes))
        pages = _Pages.of([a], b.nbytes) if is_large else None
        return cls(pages, a.shape[0], b) if pages else None

    def store(self, output: Output) -> None:
        with progress_bar("matmul", total=self.shape[0], bar_format=SHARE_ONLY) as self._advance:
            copy_rows(self, output.open())

    def read(self, start: int, out: Array) -> None:
        flat, width, pages = out.reshape(-1), self.shape[1], self._pages
        # A pass over single elements may start or end inside a row.
        head = min(-start % width, flat.size)
        tail = (flat.size - head) % width
        whole, first = flat[head : flat.size - tail].reshape(-1, width), (start + head) // width

        def multiply(begin: int, end: int) -> None:
            with pages.rows(first + begin, first + end) as (rows,):
                np.matmul(rows, self._small, out=whole[begin:end])
            self._advance(end - begin)

        with _one_blas_thread:
            run_spans(multiply, len(whole), pages.step, pages.threads)
            for at, part in (
                (start, flat[:head]),
                (start + flat.size - tail, flat[flat.size - tail :]),
            ):
                if part.size:
                    with pages.rows(at // width, at // width + 1) as (rows,):
                        part[:] = (rows[0] @ self._small)[at % width :][: part.size]


def sum_over_rows(a: RowSource, b: RowSource, output: Output) -> bool:
    """`a @ b`, if `a` is the transpose of a tall matrix and `b` is tall. Whether that was so."""
    shape, count = output.shape, b.shape[0]
    if not _is_large(a.nbytes + b.nbytes):
        return False
    # A page's product, and its sum in double precision.
    nbytes = shape[0] * shape[1] * (a.dtype.itemsize + FLOAT64.itemsize)
    tall = Strided.of(a).permuted((1, 0))
    if (pages := _Pages.of([tall, b], nbytes)) is None:
        return False
    memory = current_scope().memory
    most = shares.MATMUL_BLOCKS(memory.available() - output.bytes_to_hold) // nbytes
    # Parts, not threads, have the sums, so that timing changes no bit.
    parts = list(spans(count, -(-count // max(1, min(most, _PARTS_PER_THREAD * pages.threads)))))
    bar = progress_bar("matmul", total=count, bar_format=SHARE_ONLY)
    with memory.workspace("a matrix product") as work, _one_blas_thread, bar as advance:
        products, sums = (work.array((len(parts), *shape), each) for each in (a.dtype, FLOAT64))
        sums[...], has_failed = 0, threading.Event()

        def add_up(part: int, thread: int) -> None:
            first, last = parts[part]
            for begin, end in spans(last - first, pages.step):
                if has_failed.is_set():
                    return
                with pages.rows(first + begin, first + end) as (left, right):
                    sums[part] += np.matmul(left.T, right, out=products[part])
                advance(end - begin)

        run_tasks(add_up, len(parts), pages.threads, has_failed.set)
        with np.errstate(all="ignore"):
            for each in sums[1:]:
                sums[0] += each
            products[0] = sums[0]
        output.open().write(0, products[0])
    return True
