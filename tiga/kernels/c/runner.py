"""Runs compiled kernels on a pool of threads, each over a range of rows with as many edges."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tiga.compiler.kernel import Kernel
from tiga.compiler.ops.reductions import identity_of, widest
from tiga.compiler.ops.views import constant
from tiga.dtypes import Array, NumpyDType
from tiga.kernels.c.products import link_products
from tiga.kernels.c.render import PAGE_FIELDS, SLOT_BYTES, Rendered, render, slot_offsets
from tiga.kernels.runner import (
    BAND_ROWS,
    SHARES,
    SMALL_SCRATCH,
    Allowance,
    Build,
    Layout,
    Page,
    Runner,
    Scratch,
)
from tiga.kernels.threads import run_tasks
from tiga.kernels.toolchain import load_library
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.pool import address_of, addresses_of
from tiga.storage.settings import setting

_WORK_PER_THREAD = 1 << 19  # elements; for less, waking a thread costs more than it saves
_TASKS_PER_THREAD = 4
_LONGEST_TASK = 1 << 25  # elements; Ctrl-C is noticed only between tasks
_SmallScratch = ctypes.c_char * (SMALL_SCRATCH + 64)


@dataclass(frozen=True)
class _Source:
    rendered: Rendered
    total_offsets: list[int]
    scratch: Scratch


_sources: dict[Hashable, _Source] = {}
_compiled: dict[Hashable, Callable[..., int]] = {}


def _source(kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> _Source:
    if (source := _sources.get(key := (kernel.key, layout, index_dtype))) is None:
        rendered = render(kernel, layout, index_dtype)
        totals = slot_offsets([total.value for total in kernel.totals])
        # Each launch has its scratch, then its totals, on cache lines of its own.
        each = -(-(rendered.scratch_bytes + totals[-1]) // 64) * 64
        source = _Source(rendered, totals, Scratch(each, slot_offsets(kernel.states)[-1]))
        _sources[key] = source
    return source


class CRunner(Runner):
    backend = "cpu-c"
    is_compiled_c = works_in_place = takes_any_offsets = unpacks_tiles = True

    def __init__(self, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> None:
        super().__init__(kernel, layout, index_dtype)
        self._source, compile_ms = _source(kernel, layout, index_dtype), 0.0
        text = self._source.rendered.source
        if (
            function := _compiled.get(key := (text, setting("CC"), setting("TIGA_CFLAGS")))
        ) is None:
            library = load_library(text)
            link_products(kernel, library.handle)
            function = library.handle.kernel
            function.argtypes, function.restype = [ctypes.c_int64] * 5, ctypes.c_int64
            _compiled[key], compile_ms = function, library.compile_ms
        self._function = function
        self.build = Build(self.backend, {"c": text}, compile_ms, not compile_ms)
        if "constants" not in kernel.derived:
            kernel.derived["constants"] = _constants(kernel)
        self._constants = kernel.derived["constants"]

    @classmethod
    def scratch(cls, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> Scratch:
        return _source(kernel, layout, index_dtype).scratch

    def start(self, workspace: Workspace, allowance: Allowance) -> None:
        self._threads, self._scratches, nbytes = allowance
        if nbytes:
            self._memory: Any = workspace.array(nbytes, np.uint8)
            start = address_of(self._memory)
        else:
            self._memory = _SmallScratch()
            start = ctypes.addressof(self._memory)
        self._skip, self._scratch_bytes = -start % 64, self._source.scratch.each
        self._base = start + self._skip
        if self.kernel.totals:
            for total, partials in zip(self.kernel.totals, self._partial_totals(), strict=True):
                partials[...] = identity_of(total.reduce.combine, partials.dtype)

    def launch(self, page: Page) -> None:
        packed, work = self._pack(page)
        function, to_totals = self._function, self._source.rendered.scratch_bytes
        address = ctypes.addressof(packed)
        threads = max(1, min(self._threads, work // _WORK_PER_THREAD))
        if page.scratch is not None or (threads == 1 and work <= _LONGEST_TASK):
            scratch = self._base + (page.scratch or 0) * self._scratch_bytes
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
            scratch = self._base + (index if has_totals else thread) * self._scratch_bytes
            begin, end = bounds[first + index : first + index + 2]
            pruned[first + index] = function(address, begin, end, scratch, scratch + to_totals)

        batch = threads if has_totals else len(pruned)
        for first in range(0, len(pruned), batch):
            run_tasks(partial(task, first), batch, threads)
        self.pruned_tiles += sum(pruned)

    def repeater(self, page: Page) -> Callable[[Sequence[Array]], None]:
        """Launches pages like this one, given their offsets, columns, inputs and outputs."""
        (packed, work), rows, outputs = self._pack(page), page.rows, 2 + len(page.inputs)
        first, address = PAGE_FIELDS.index("offsets"), ctypes.addressof(packed)

        def on_threads(arrays: Sequence[Array]) -> None:
            self.launch(Page(rows, arrays[2:outputs], arrays[outputs:], arrays[0], arrays[1]))

        def at_once(arrays: Sequence[Array]) -> None:
            found: list[Any] = addresses_of(arrays)
            packed[first : first + 2], packed[len(PAGE_FIELDS) :] = found[:2], found[2:]
            self._function(address, 0, rows, self._base, 0)

        return at_once if work < 2 * _WORK_PER_THREAD else on_threads

    def _pack(self, page: Page) -> tuple[ctypes.Array[ctypes.c_int64], int]:
        """The kernel's `page` argument, and roughly how many elements it will compute."""
        arrays, offsets, rows = [*page.inputs, *page.outputs], page.offsets, page.rows
        tiling, frames = [0] * 4, None
        if tile := page.tile:
            arrays += tile.states
            offsets, frames, rows = tile.bounds, tile.frames, rows * (tile.opens or tile.closes)
            tiling = [len(offsets) - 1, tile.shift, tile.opens, tile.closes]
        edges = 0 if offsets is None else offsets.item(-1) - offsets.item(0)
        is_narrow = offsets is not None and offsets.itemsize == 4
        values = [edges, page.resume, page.suspend, *tiling, is_narrow]
        addresses = addresses_of([offsets, page.columns, page.positions, frames, *arrays])
        carry = self._base + self._scratches * self._scratch_bytes
        values += *addresses[:4], ctypes.addressof(self._constants), carry, *addresses[4:]
        return (ctypes.c_int64 * len(values))(*values), (edges + rows) * self.kernel.cost

    def totals(self) -> list[Array]:
        """In the first scratch, since a table's gradient may be too large to copy."""
        totals = []
        with np.errstate(all="ignore"):
            for total, partials in zip(self.kernel.totals, self._partial_totals(), strict=True):
                for other in partials[1:]:
                    total.reduce.ufunc(partials[0], other, out=partials[0])
                partials[1:] = identity_of(total.reduce.combine, partials.dtype)
                totals.append(partials[0].reshape(total.value.shape))
        return totals

    def _partial_totals(self) -> Iterator[Array]:
        """For each total, a row from each scratch."""
        for total, offset in zip(self.kernel.totals, self._source.total_offsets, strict=False):
            start, dtype = self._source.rendered.scratch_bytes + offset, widest(total.value.dtype)
            shape, strides = (
                (self._scratches, total.value.size),
                (self._scratch_bytes, dtype.itemsize),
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
