"""Runs compiled kernels on a pool of threads, each over a range of rows with as many edges."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from tiga.compiler.kernel import Kernel
from tiga.compiler.ops.reductions import identity_of, widest
from tiga.compiler.ops.views import constant
from tiga.dtypes import Array, NumpyDType
from tiga.kernels.c.render import SLOT_BYTES, Rendered, render, slot_offsets
from tiga.kernels.runner import BAND_ROWS, SHARES, Build, Layout, Page, Runner
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import load_library
from tiga.storage.buffers import Workspace

_WORK_PER_THREAD = 1 << 19  # elements; for less, waking a thread costs more than it saves
_TASKS_PER_THREAD = 4
_LONGEST_TASK = 1 << 25  # elements; Ctrl-C is noticed only between tasks


@dataclass(frozen=True)
class _Compiled:
    rendered: Rendered
    function: Callable[..., int]


_compiled: dict[Hashable, _Compiled] = {}


class CRunner(Runner):
    backend = "cpu-c"

    def __init__(self, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> None:
        super().__init__(kernel, layout, index_dtype)
        key = (kernel.key, layout, index_dtype, os.environ.get("CC"), os.environ.get("TIGA_CFLAGS"))
        compile_ms = 0.0
        if (compiled := _compiled.get(key)) is None:
            rendered = render(kernel, layout, index_dtype)
            library = load_library(rendered.source)
            function = library.handle.kernel
            function.argtypes, function.restype = [ctypes.c_int64] * 5, ctypes.c_int64
            compiled, compile_ms = _Compiled(rendered, function), library.compile_ms
            _compiled[key] = compiled
        self._compiled = compiled
        self.build = Build(
            self.backend, {"c": compiled.rendered.source}, compile_ms, not compile_ms
        )

    def start(self, workspace: Workspace) -> None:
        kernel = self.kernel
        self._constants = _constants(kernel)
        self._offsets = slot_offsets([total.value for total in kernel.totals])
        carry_bytes = slot_offsets(kernel.states)[-1]
        scratch_bytes = self._compiled.rendered.scratch_bytes
        # Each thread has its scratch, then its totals, on cache lines of its own.
        pitch = -(-(scratch_bytes + self._offsets[-1]) // 64) * 64
        affordable = workspace.manager.available() // 4 // max(pitch, 1)
        self.threads = max(1, min(thread_count(), affordable))
        memory = workspace.array(self.threads * pitch + carry_bytes, np.uint8)
        self._partials = memory[: self.threads * pitch].reshape(self.threads, pitch)[
            :, scratch_bytes:
        ]
        self._base, self._pitch = _address(memory), pitch
        self._fixed = [_address(self._constants), self._base + self.threads * pitch]
        for total, partials in zip(kernel.totals, self._partial_totals(), strict=True):
            partials[...] = identity_of(total.reduce.combine, partials.dtype)

    def launch(self, page: Page) -> None:
        packed, work = self._pack(page)
        threads = max(1, min(self.threads, work // _WORK_PER_THREAD))
        # With totals, tasks run in rounds of one a thread, so that they add in a fixed order.
        # Each task sweeps all of the small blocks of a tile, so those tasks are few too.
        sweeps = page.tile is not None and len(page.tile.bounds) > 2
        has_totals = bool(self.kernel.totals)
        shares = 1 if has_totals or threads == 1 or sweeps else _TASKS_PER_THREAD
        bounds = self._bounds(page, threads * max(shares, work // threads // _LONGEST_TASK))
        pruned = [0] * (len(bounds) - 1)
        function, scratch_bytes = self._compiled.function, self._compiled.rendered.scratch_bytes

        def task(first: int, index: int, thread: int) -> None:
            scratch = self._base + (index if has_totals else thread) * self._pitch
            begin, end = bounds[first + index : first + index + 2]
            pruned[first + index] = function(
                ctypes.addressof(packed), begin, end, scratch, scratch + scratch_bytes
            )

        batch = threads if has_totals else len(pruned)
        for first in range(0, len(pruned), batch):
            run_tasks(partial(task, first), batch, threads)
        self.pruned_tiles += sum(pruned)

    def _pack(self, page: Page) -> tuple[ctypes.Array[ctypes.c_int64], int]:
        """The kernel's `page` argument, and roughly how many elements it will compute."""
        arrays, offsets, rows, tiling = (
            [*page.inputs, *page.outputs],
            page.offsets,
            page.rows,
            [0] * 4,
        )
        if tile := page.tile:
            arrays += tile.states
            offsets, rows = tile.bounds, rows * (tile.opens or tile.closes)
            tiling = [len(offsets) - 1, tile.shift, tile.opens, tile.closes]
        edges = 0 if offsets is None else int(offsets[-1] - offsets[0])
        values = [edges, page.resume, page.suspend, *tiling]
        values += (*map(_address, (offsets, page.columns, page.positions)), *self._fixed)
        values += map(_address, arrays)
        work = (edges + rows) * self.kernel.cost
        return (ctypes.c_int64 * len(values))(*values), work

    def totals(self) -> list[Array]:
        with np.errstate(all="ignore"):
            return [
                total.reduce.ufunc.reduce(partials, 0, partials.dtype).reshape(total.value.shape)
                for total, partials in zip(self.kernel.totals, self._partial_totals(), strict=True)
            ]

    def _partial_totals(self) -> list[Array]:
        return [
            self._partials[:, offset : offset + total.value.size * dtype.itemsize].view(dtype)
            for total, offset in zip(self.kernel.totals, self._offsets, strict=False)
            for dtype in [widest(total.value.dtype)]
        ]

    def _bounds(self, page: Page, tasks: int) -> list[int]:
        """Where each task starts, and the last one ends. No row belongs to two of them."""
        if page.tile:
            return [int(page.tile.shares[task * SHARES // tasks]) for task in range(tasks + 1)]
        offsets = page.offsets
        if offsets is None or tasks == 1 or not offsets[page.rows]:
            return [task * page.rows // tasks for task in range(tasks + 1)]
        offsets = offsets[: page.rows + 1]
        inner = offsets.searchsorted(np.arange(1, tasks) * offsets[-1] // tasks)
        if self.layout is Layout.BAND and page.rows > BAND_ROWS:
            inner -= inner % BAND_ROWS
        return [0, *inner.tolist(), page.rows]


@lru_cache(maxsize=256)
def _constants(kernel: Kernel) -> Array:
    slots = np.zeros((len(kernel.variables), SLOT_BYTES), np.uint8)
    for slot, node in zip(slots, kernel.variables, strict=True):
        slot.view(node.dtype)[0] = constant.element(node)
    return slots


def _address(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data
