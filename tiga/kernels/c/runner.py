"""Runs compiled kernels on a pool of threads, each over a range of rows with as many edges."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tiga.compiler.kernel import Kernel
from tiga.compiler.ops.reductions import identity_of, widest
from tiga.compiler.ops.views import constant
from tiga.dtypes import Array, NumpyDType
from tiga.kernels.c.render import SLOT_BYTES, Rendered, render, slot_offsets
from tiga.kernels.runner import BAND_ROWS, SHARES, Build, Layout, Page, Runner
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import load_library
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.pool import address_of

_WORK_PER_THREAD = 1 << 19  # elements; for less, waking a thread costs more than it saves
_TASKS_PER_THREAD = 4
_LONGEST_TASK = 1 << 25  # elements; Ctrl-C is noticed only between tasks
_LARGEST_UNRESERVED = 4096  # bytes, which do not grow with the data
_SmallScratch = ctypes.c_char * (_LARGEST_UNRESERVED + 64)


@dataclass(frozen=True)
class _Compiled:
    rendered: Rendered
    function: Callable[..., int]
    total_offsets: list[int]
    carry_bytes: int


_compiled: dict[Hashable, _Compiled] = {}


class CRunner(Runner):
    backend = "cpu-c"
    is_compiled_c = works_in_place = takes_any_offsets = True

    def __init__(self, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> None:
        super().__init__(kernel, layout, index_dtype)
        key = (kernel.key, layout, index_dtype, os.environ.get("CC"), os.environ.get("TIGA_CFLAGS"))
        compile_ms = 0.0
        if (compiled := _compiled.get(key)) is None:
            rendered = render(kernel, layout, index_dtype)
            library = load_library(rendered.source)
            function = library.handle.kernel
            function.argtypes, function.restype = [ctypes.c_int64] * 5, ctypes.c_int64
            totals = slot_offsets([total.value for total in kernel.totals])
            compiled = _Compiled(rendered, function, totals, slot_offsets(kernel.states)[-1])
            _compiled[key], compile_ms = compiled, library.compile_ms
        self._compiled = compiled
        # Each thread has its scratch, then its totals, on cache lines of its own.
        self.scratch_bytes = (
            -(-(compiled.rendered.scratch_bytes + compiled.total_offsets[-1]) // 64) * 64
        )
        self.build = Build(
            self.backend, {"c": compiled.rendered.source}, compile_ms, not compile_ms
        )

    def start(self, workspace: Workspace) -> None:
        kernel, compiled = self.kernel, self._compiled
        self.threads = thread_count()
        if self.threads * self.scratch_bytes + compiled.carry_bytes > _LARGEST_UNRESERVED:
            affordable = workspace.manager.available() // 4 // max(self.scratch_bytes, 1)
            self.threads = max(1, min(self.threads, affordable))
        self.make_scratches(self.threads, workspace)
        if "constants" not in kernel.derived:
            kernel.derived["constants"] = _constants(kernel)
        self._constants = kernel.derived["constants"]

    def make_scratches(self, count: int, workspace: Workspace) -> None:
        nbytes = count * self.scratch_bytes + self._compiled.carry_bytes
        if nbytes <= _LARGEST_UNRESERVED:
            self._memory: Any = _SmallScratch()
            start = ctypes.addressof(self._memory)
        else:
            start = address_of(memory := workspace.array(nbytes, np.uint8))
            self._memory = memory
        self._scratches, self._skip = count, -start % 64
        self._base = start + self._skip
        if self.kernel.totals:
            for total, partials in zip(self.kernel.totals, self._partial_totals(), strict=True):
                partials[...] = identity_of(total.reduce.combine, partials.dtype)

    def launch(self, page: Page) -> None:
        packed, work = self._pack(page)
        function, to_totals = self._compiled.function, self._compiled.rendered.scratch_bytes
        address = ctypes.addressof(packed)
        threads = max(1, min(self.threads, work // _WORK_PER_THREAD))
        if page.scratch is not None or (threads == 1 and work <= _LONGEST_TASK):
            scratch = self._base + (page.scratch or 0) * self.scratch_bytes
            self.pruned_tiles += function(address, 0, page.rows, scratch, scratch + to_totals)
            return
        # With totals, tasks run in rounds of one a thread, so that they add in a fixed order.
        # Each task sweeps all of the small blocks of a tile, so those tasks are few too.
        sweeps = page.tile is not None and len(page.tile.bounds) > 2
        has_totals = bool(self.kernel.totals)
        shares = 1 if has_totals or threads == 1 or sweeps else _TASKS_PER_THREAD
        bounds = self._bounds(page, threads * max(shares, work // threads // _LONGEST_TASK))
        pruned = [0] * (len(bounds) - 1)

        def task(first: int, index: int, thread: int) -> None:
            scratch = self._base + (index if has_totals else thread) * self.scratch_bytes
            begin, end = bounds[first + index : first + index + 2]
            pruned[first + index] = function(address, begin, end, scratch, scratch + to_totals)

        batch = threads if has_totals else len(pruned)
        for first in range(0, len(pruned), batch):
            run_tasks(partial(task, first), batch, threads)
        self.pruned_tiles += sum(pruned)

    def _pack(self, page: Page) -> tuple[ctypes.Array[ctypes.c_int64], int]:
        """The kernel's `page` argument, and roughly how many elements it will compute."""
        arrays, offsets, rows = [*page.inputs, *page.outputs], page.offsets, page.rows
        tiling = [0] * 4
        if tile := page.tile:
            arrays += tile.states
            offsets, rows = tile.bounds, rows * (tile.opens or tile.closes)
            tiling = [len(offsets) - 1, tile.shift, tile.opens, tile.closes]
        edges = 0 if offsets is None else offsets.item(-1) - offsets.item(0)
        is_narrow = offsets is not None and offsets.itemsize == 4
        values = [edges, page.resume, page.suspend, *tiling, is_narrow]
        values += map(_address, (offsets, page.columns, page.positions))
        values += (
            ctypes.addressof(self._constants),
            self._base + self._scratches * self.scratch_bytes,
        )
        values += map(_address, arrays)
        return (ctypes.c_int64 * len(values))(*values), (edges + rows) * self.kernel.cost

    def totals(self) -> list[Array]:
        with np.errstate(all="ignore"):
            return [
                total.reduce.ufunc.reduce(partials, 0, partials.dtype).reshape(total.value.shape)
                for total, partials in zip(self.kernel.totals, self._partial_totals(), strict=True)
            ]

    def _partial_totals(self) -> Iterator[Array]:
        """For each total, a row from each scratch."""
        for total, offset in zip(self.kernel.totals, self._compiled.total_offsets, strict=False):
            start, dtype = self._compiled.rendered.scratch_bytes + offset, widest(total.value.dtype)
            shape, strides = (
                (self._scratches, total.value.size),
                (self.scratch_bytes, dtype.itemsize),
            )
            yield np.ndarray(shape, dtype, self._memory, self._skip + start, strides)

    def _bounds(self, page: Page, tasks: int) -> list[int]:
        """Where each task starts, and the last one ends. No row belongs to two of them."""
        if page.tile:
            return [int(page.tile.shares[task * SHARES // tasks]) for task in range(tasks + 1)]
        offsets = page.offsets
        if offsets is None or tasks == 1 or offsets[page.rows] == offsets[0]:
            return [task * page.rows // tasks for task in range(tasks + 1)]
        offsets = offsets[: page.rows + 1]
        first, last = offsets.item(0), offsets.item(-1)
        shares = first + np.arange(1, tasks) * (last - first) // tasks
        inner = offsets.searchsorted(shares.astype(offsets.dtype))
        if self.layout is Layout.BAND and page.rows > BAND_ROWS:
            inner -= inner % BAND_ROWS
        return [0, *inner.tolist(), page.rows]


def _constants(kernel: Kernel) -> ctypes.Array[ctypes.c_int64]:
    slots = np.zeros((len(kernel.variables), SLOT_BYTES), np.uint8)
    for slot, node in zip(slots, kernel.variables, strict=True):
        slot.view(node.dtype)[0] = constant.element(node)
    return (ctypes.c_int64 * (slots.size // 8)).from_buffer_copy(slots.tobytes())


def _address(array: Array | None) -> int:
    return 0 if array is None else address_of(array)
