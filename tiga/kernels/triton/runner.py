"""Runs kernels on a GPU: it chooses each page's schedule, and keeps what carries over."""

from __future__ import annotations

import itertools
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.kernel import BLOCK_EDGES, Kernel
from tiga.compiler.ops.reductions import identity_of, widest
from tiga.compiler.ops.views import constant
from tiga.dtypes import Array, NumpyDType
from tiga.extras import require
from tiga.kernels.runner import Allowance, Build, Degrees, Layout, Page, Runner, Schedule, Tile
from tiga.kernels.triton.geometry import prunes
from tiga.kernels.triton.render import CARRY_SLOTS, can_spread, render
from tiga.storage.memory.buffers import Workspace

if TYPE_CHECKING:
    from tiga.kernels.triton.toolchain import Program

Arguments = dict[str, float]

# Several times what a GPU runs at once. It is odd because the rows of generated graphs, taken at
# an even stride, have alike degrees.
_MOST_PROGRAMS = 32_767
_MOST_WARPS_WITH_TOTALS = 4096  # each program's totals are read back
_TILES_TO_FILL_A_GPU = 1024
_SKEW = 4  # a row with this many times the mean degree would keep the others waiting

_programs: dict[Hashable, Program] = {}


class TritonRunner(Runner):
    backend = "cuda-triton"

    def __init__(self, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> None:
        super().__init__(kernel, layout, index_dtype)
        require("triton", "running kernels on a GPU")
        from tiga.kernels.triton.toolchain import Program

        started, (device, target) = time.perf_counter(), self._target()
        kinds = tuple(fold.kind for fold in kernel.folds), kernel.takes_edges_in_any_order
        key = (kernel.key, kinds, kernel.launch_sizes, layout, index_dtype, device)
        if not (is_known := key in _programs):
            _programs[key] = self._prepared(Program(render(kernel, layout, index_dtype), target))
        self._program = _programs[key]
        self._geometry = self._program.rendered.geometry
        compile_ms = 0.0 if is_known else (time.perf_counter() - started) * 1e3
        self.build = Build(self.backend, self._program, compile_ms, is_known)
        self._note_schedule("rows" if layout is Layout.ROWS else "short rows")

    def _target(self) -> tuple[int | None, Any]:
        from triton.runtime import driver

        return driver.active.get_current_device(), driver.active.get_current_target()

    def _prepared(self, program: Program) -> Program:
        program.compiled()
        return program

    def _submit(self, programs: int, arguments: Arguments) -> None:
        self._program.launch(programs, arguments)

    def _note_schedule(self, family: str) -> None:
        rows, lanes, warps = self._geometry.rows, self._geometry.lanes, self._geometry.warps
        if (schedule := Schedule(family, rows, rows * lanes, warps)) not in self.build.schedules:
            self.build.schedules.append(schedule)

    def start(self, workspace: Workspace, allowance: Allowance) -> None:
        kernel, self._workspace = self.kernel, workspace
        self._room = allowance.nbytes // 2  # for the totals; as much again for long rows' states
        self._pruned: Any = None
        self._most_programs, self._programs_used, self._windows = _MOST_PROGRAMS, 1, 0
        if kernel.totals or prunes(kernel, self.layout):
            each = sum(t.value.size * widest(t.value.dtype).itemsize for t in kernel.totals) + 8
            most = min(self._room // each, _MOST_WARPS_WITH_TOTALS // self._geometry.warps)
            self._most_programs = max(most - 1, 0) | 1
        self._totals = self._rows_of([total.value for total in kernel.totals], self._most_programs)
        for total, slots in zip(kernel.totals, self._totals, strict=True):
            slots[...] = identity_of(total.reduce.combine, total.value.dtype)
        if prunes(kernel, self.layout):
            self._pruned = workspace.array(self._most_programs, np.int64)
            self._pruned[...] = 0
        self._fixed = _constants(kernel) | {"pruned": _address(self._pruned)}
        self._fixed |= _numbered("total", self._totals)
        self._fixed |= _numbered("carry", self._rows_of(kernel.states, CARRY_SLOTS))
        self._fixed |= _numbered("partial", [None] * len(kernel.states))

    def _rows_of(self, nodes: Sequence[Node], count: int) -> list[Array]:
        return [self._workspace.array((count, *x.shape), widest(x.dtype)) for x in nodes]

    def launch(self, page: Page) -> None:
        arguments = _numbered("in", page.inputs) | _numbered("out", page.outputs)
        arguments |= {"rows": page.rows, "resume": page.resume, "suspend": page.suspend}
        arguments |= {x: _address(getattr(page, x)) for x in ("offsets", "columns", "positions")}
        if self.layout is Layout.ROWS:
            self._run(page.rows, arguments)
        elif page.tile:
            self._launch_tile(page, page.tile, arguments)
        else:
            assert page.offsets is not None
            self._launch_edges(page.rows, page.degrees or Degrees.of(page.offsets), arguments)

    def _launch_tile(self, page: Page, tile: Tile, arguments: Arguments) -> None:
        arguments |= _numbered("state", tile.states) | {"shift": tile.shift}
        blocks = list(itertools.pairwise(tile.bounds.tolist()))
        for block, (begin, end) in enumerate(blocks):
            opens, closes = tile.opens and block == 0, tile.closes and block == len(blocks) - 1
            arguments |= {"base": block << tile.shift}
            arguments |= {"opens": opens, "resume": opens and page.resume}
            arguments |= {"closes": closes, "suspend": closes and page.suspend}
            for name, array in (("columns", page.columns), ("positions", page.positions)):
                arguments[name] = 0 if array is None else _address(array) + begin * array.itemsize
            longest = min(page.degrees.longest, end - begin) if page.degrees else end - begin
            self._launch_edges(page.rows, Degrees(end - begin, longest), arguments)

    def _launch_edges(self, rows: int, degrees: Degrees, arguments: Arguments) -> None:
        arguments["edges"], windows = degrees.edges, -(-degrees.edges // BLOCK_EDGES)
        step = self._room_for(windows) if self._should_spread(rows, degrees) else 0
        if not step:
            whole = {"spreads": 0, "gathers": 0, "low": 0, "high": windows, "turn": 0}
            self._run(rows, arguments | whole)
            return
        self._note_schedule("long rows")
        for turn, low in enumerate(range(0, windows, step)):
            high = min(low + step, windows)
            arguments |= {"gathers": 1, "low": low, "high": high, "turn": turn % 2}
            self._run(high - low, arguments | {"spreads": 1})
            self._run(rows, arguments | {"spreads": 0})

    def _should_spread(self, rows: int, degrees: Degrees) -> bool:
        if degrees.longest <= BLOCK_EDGES or not can_spread(self.kernel, self.layout):
            return False
        has_few_rows = rows < _TILES_TO_FILL_A_GPU * self._geometry.rows
        return has_few_rows or degrees.longest * rows > _SKEW * degrees.edges

    def _room_for(self, windows: int) -> int:
        """How many blocks' states `partial` holds, once it has grown for these if it can."""
        states, work = self.kernel.states, self._workspace
        if windows > self._windows:
            # It at least doubles, because the arrays that it outgrew stay until the pass ends.
            affordable = self._room // max(sum(x.nbytes for x in states), 1)
            if affordable > 2 * self._windows:
                self._windows = min(max(windows, 2 * self._windows), affordable)
                partials = [work.array((self._windows, *x.shape), x.dtype) for x in states]
                self._room -= sum(each.nbytes for each in partials)
                self._fixed |= _numbered("partial", partials)
        return self._windows

    def _run(self, items: int, arguments: Arguments) -> None:
        if programs := min(-(-items // self._geometry.rows), self._most_programs):
            self._programs_used = max(self._programs_used, programs)
            self._submit(programs, self._fixed | arguments | {"items": items})

    @property
    def pruned_tiles(self) -> int:  # type: ignore[override]
        return 0 if self._pruned is None else int(_on_host(self._pruned).sum())

    def totals(self) -> list[Array]:
        used = [_on_host(slots[: self._programs_used]) for slots in self._totals]
        with np.errstate(all="ignore"):
            return [
                np.asarray(total.reduce.ufunc.reduce(slots, 0, slots.dtype))
                for total, slots in zip(self.kernel.totals, used, strict=True)
            ]


class InterpretedRunner(TritonRunner):
    """The same code and schedules in Triton's interpreter, for pages in the host's memory."""

    def _target(self) -> tuple[int | None, Any]:
        from tiga.kernels.triton.toolchain import HOPPER

        return None, HOPPER

    def _prepared(self, program: Program) -> Program:
        return program

    def _submit(self, programs: int, arguments: Arguments) -> None:
        self._program.interpret(programs, arguments)


def _constants(kernel: Kernel) -> Arguments:
    arguments: Arguments = {}
    for position, node in enumerate(kernel.variables):
        value = constant.element(node).item()
        arguments |= {f"constant{position}_0": value.real, f"constant{position}_1": value.imag}
    return arguments


def _numbered(prefix: str, arrays: Iterable[Any]) -> Arguments:
    return {f"{prefix}{position}": _address(array) for position, array in enumerate(arrays)}


def _address(array: Any) -> int:
    if array is None:
        return 0
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def _on_host(array: Any) -> Array:
    return np.asarray(array if isinstance(array, np.ndarray) else array.cpu())
