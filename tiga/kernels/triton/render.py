"""A kernel as one Triton function, whose programs take turns at the tiles of a page.

A tile's items are rows, which fold their blocks of edges one after another and then finish. Where
that would leave a hub to one program, a launch with `spreads` comes first. Its items are the whole
blocks of all rows, and it writes their states to `partial`. The rows, now with `gathers`, merge
those in order and fold only their last few edges. Both ways give the same bits.

Blocks are found without a list of them. Window w is at edge w * BLOCK_EDGES, and the whole blocks
of a row belong to the first windows among its edges. A launch takes the windows from `low` to
`high`, as many as `partial` holds. A row that goes on waits in `carry`, as it does between pages.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tiga.compiler.kernel import BLOCK_EDGES, DST, PARAM, Kernel
from tiga.compiler.ops.elementwise import BOOL, INT64
from tiga.compiler.ops.reductions import widest
from tiga.dtypes import NumpyDType, category
from tiga.kernels.runner import Layout, tile_state_dtypes
from tiga.kernels.triton.folding import Folder, States
from tiga.kernels.triton.geometry import Geometry, choose_geometry, prunes
from tiga.kernels.triton.scalars import converted, part_count, stored_type
from tiga.kernels.triton.tiles import ONE, Place

CARRY_SLOTS = 3  # two that ranges of windows take in turn, and the last for pages
VECTOR_BYTES = 16

_HEADER = """import triton.language as tl

from tiga.kernels.triton.prelude import *


@jit
"""
_MERGES_IN_FLIGHT = 4  # a hub's merges wait for each other, but their loads need not


@dataclass(frozen=True)
class Rendered:
    source: str
    signature: dict[str, str]  # the type of each parameter, by name
    vectors: frozenset[str]  # the arrays whose rows are multiples of `VECTOR_BYTES`
    geometry: Geometry


def render(kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> Rendered:
    trial = _Renderer(kernel, layout, index_dtype, Geometry(2, 1, 1))  # to measure its values
    geometry = choose_geometry(kernel, layout, trial.widest)
    renderer = _Renderer(kernel, layout, index_dtype, geometry)
    head = f"{_HEADER}def kernel({', '.join(renderer.signature)}):"
    source = "\n".join([head, *renderer.lines, ""])
    return Rendered(source, renderer.signature, frozenset(renderer.vectors), geometry)


def can_spread(kernel: Kernel, layout: Layout) -> bool:
    """Whether the blocks of a row need nothing from each other."""
    are_independent = all(fold.merge for fold in kernel.folds) and not prunes(kernel, layout)
    return are_independent and layout is not Layout.ROWS


class _Renderer(Folder):
    def __init__(
        self, kernel: Kernel, layout: Layout, index_dtype: NumpyDType, geometry: Geometry
    ) -> None:
        super().__init__(kernel, layout, geometry)
        self.can_spread = can_spread(kernel, layout)
        self.signature: dict[str, str] = {}
        self.vectors: set[str] = set()
        self._declare(index_dtype)
        self.line("program = tl.program_id(0).to(tl.int64)")
        if prunes(kernel, layout):
            self.line("skipped = tl.load(pruned + program)")
        self.open_totals()
        self.line(f"top = program * {geometry.rows}")
        if self.can_spread:
            self._keep_to_windows()
        with self.block("while top < items"):
            self.line(f"row = top + tl.arange(0, {geometry.rows})[:, None]")
            self.line("live = row < items")
            self.bind(DST, self.of_rows("row"), self.of_rows("live", BOOL))
            if layout is Layout.ROWS:
                self._finish("live")
            else:
                self._tile()
            self.line(f"top += tl.num_programs(0) * {geometry.rows}")
        self.close_totals()
        if prunes(kernel, layout):
            self.line("tl.store(pruned + program, skipped)")

    def _declare(self, index_dtype: NumpyDType) -> None:
        kernel, layout = self.kernel, self.layout
        numbers = ["items"] + ["edges", "resume", "suspend"] * (layout is not Layout.ROWS)
        numbers += ["spreads", "gathers", "rows", "low", "high", "turn"] * self.can_spread
        numbers += ["shift", "base", "opens", "closes"] * (layout is Layout.TILE)
        self.signature |= dict.fromkeys(numbers, "i64")
        if layout is not Layout.ROWS:
            self.signature |= {"offsets": "*i64", "columns": f"*{stored_type(index_dtype)}"}
        if layout is Layout.TILE:
            self.signature["positions"] = "*i32"
        if prunes(kernel, layout):
            self.signature["pruned"] = "*i64"
        self._arrays("in", [(x.size, x.dtype) for x in kernel.inputs])
        self._arrays("out", [(x.size, x.dtype) for x in kernel.row_outputs + kernel.edge_outputs])
        self._arrays("total", [(t.value.size, widest(t.value.dtype)) for t in kernel.totals])
        self._arrays("carry", [(x.size, widest(x.dtype)) for x in kernel.states])
        self._arrays("partial", [(x.size, x.dtype) for x in kernel.states] * self.can_spread)
        if layout is Layout.TILE:
            dtypes = zip(kernel.states, tile_state_dtypes(kernel), strict=True)
            self._arrays("state", [(x.size, dtype) for x, dtype in dtypes])
        self.bind(PARAM)
        for position, node in enumerate(kernel.variables):
            kind = "int64" if category(node.dtype) in "bi" else "float64"
            names = [f"constant{position}_{part}" for part in range(part_count(node.dtype))]
            self.signature |= dict.fromkeys(names, "i64" if kind == "int64" else "fp64")
            parts = [f"tl.full({ONE}, {name}, tl.{kind})" for name in names]
            self.values[node] = self.let(converted(parts, node.dtype), ONE, node.dtype)

    def _arrays(self, prefix: str, rows: Sequence[tuple[int, NumpyDType]]) -> None:
        for position, (size, dtype) in enumerate(rows):
            self.signature[name := f"{prefix}{position}"] = f"*{stored_type(dtype)}"
            if size * dtype.itemsize % VECTOR_BYTES == 0:
                self.vectors.add(name)

    def _keep_to_windows(self) -> None:
        """Skip the rows of other launches' windows, or the time would be quadratic."""
        for name, bound in (("low", "top += {}"), ("high", "items = {} + 1")):
            is_inside = f"({name} != 0) & ({name} * {BLOCK_EDGES} < edges)"
            with self.block(f"if (gathers != spreads) & {is_inside}"):
                row = self._row_at(f"tl.full({ONE}, {name}, tl.int64)", f"is_set({name})")
                self.line(bound.format(f"max_over({row}, None)"))

    def _row_at(self, window: str, mask: str) -> str:
        """The row that has the first edge of each window."""
        edge = f"{window} * {BLOCK_EDGES}"
        if self.layout is Layout.TILE:
            return f"tl.load(columns + {edge}, {mask}, 0).to(tl.int64) >> shift"
        return f"search(offsets, rows + 1, {edge} + 1) - 1"

    def _tile(self) -> None:
        kernel = self.kernel
        self._locate()
        self.hoist()
        running = {
            state: self.variable(state, self.by_row, start, widest(x) if fold.merge else x)
            for fold in kernel.folds
            for state, start in zip(fold.state, self.evaluate(fold.initial), strict=True)
            for x in [state.dtype]
        }
        if running:
            self._restore(running)
        self.line(f"left = tl.minimum(stop - done, {BLOCK_EDGES}).to(tl.int32)")
        self.line("longest = max_over(left, None)")
        with self.block("while longest > 0"):
            self._block(running)
            self.line(f"done += {BLOCK_EDGES}")
            self.line(f"left = tl.minimum(stop - done, {BLOCK_EDGES}).to(tl.int32)")
            self.line("longest = max_over(left, None)")
        if running:
            self._save(running)
        if kernel.row_roots:
            self.values.update({s: self.convert(x, s.dtype) for s, x in running.items()})
            closes = " & is_set(closes)" * (self.layout is Layout.TILE)
            self.line(f"finishes = ends & ~is_set(suspend){closes}")
            self._finish("finishes")

    def _locate(self) -> None:
        """Find each item's row, and which of its edges to fold: those from `done` to `stop`."""
        is_tile = self.layout is Layout.TILE
        if self.can_spread:
            self.line("window = low + row")
            with self.block("if spreads != 0"):
                self.line(f"row = {self._row_at('window', 'live')}")
        if is_tile:
            self.line("first = search(columns, edges, row << shift)")
            self.line("count = search(columns, edges, (row + 1) << shift) - first")
            self.line("live &= (count > 0) | is_set(opens + closes)")
        else:
            self.line("first = tl.load(offsets + row, live, 0)")
            self.line("count = tl.load(offsets + row + 1, live, 0) - first")
        if self.layout is Layout.BAND:
            self.line("base = tl.load(columns + row, live).to(tl.int64)")
        if not self.can_spread:
            self.line("done, stop, ends = count * 0, count, live")
            return
        self.line(f"opening = (first + {BLOCK_EDGES - 1}) // {BLOCK_EDGES}")
        self.line(f"closing = opening + count // {BLOCK_EDGES} * gathers")
        self.line("is_row = live & ~is_set(spreads)")
        self.line("ends = is_row & (closing <= high) & ((closing > low) | ~is_set(low))")
        self.line("pauses = is_row & (opening < high) & (closing > high)")
        self.line("is_block = live & is_set(spreads) & (window < closing)")
        self.line("live = ends | pauses | is_block")
        self.line(f"done = (tl.where(is_block, window, closing) - opening) * {BLOCK_EDGES}")
        self.line(f"stop = tl.where(is_block, done + {BLOCK_EDGES}, tl.where(ends, count, done))")

    def _restore(self, running: States) -> None:
        """Bring the rows' states up to their first edge to fold."""
        if self.layout is Layout.TILE:
            with self.block("if opens == 0"):
                self._load(running, "state", "row", "live")
        if not self.can_spread:
            with self.block("if resume != 0"):
                self._load(running, "carry", f"row * 0 + {CARRY_SLOTS - 1}", "live")
            return
        with self.block("if (resume + low != 0) & (spreads == 0)"):
            self.line("continues = opening < low")
            slot = f"tl.where(continues, turn, {CARRY_SLOTS - 1})"
            self._load(running, "carry", slot, "live & (continues | is_set(resume))")
        with self.block("if gathers != spreads"):
            self.line("begin = tl.maximum(opening, low) - low")
            self.line("end = tl.where(live, tl.minimum(closing, high) - low, begin)")
            self.line("blocks = max_over(end - begin, None)")
            with (
                self.block("while blocks > 0"),
                self.block(f"for _ in range({_MERGES_IN_FLIGHT})"),
            ):
                places = self._places("partial", "begin", "begin < end")
                block = {s: self.load(x, s.shape) for s, x in zip(running, places, strict=True)}
                assert places[0].mask
                self.merge(running, block, places[0].mask)
                self.line("begin += 1")
                self.line("blocks -= 1")

    def _block(self, running: States) -> None:
        if prunes(self.kernel, self.layout):
            self.prune(running)
        if not (block := self.fold_block(running)):
            return
        if self.can_spread:
            with self.block("if spreads != 0"):
                self._store(block, "partial", "window - low", "is_block")
            with self.block("else"):
                self.merge(running, block, self.let("left > 0", self.by_row, BOOL))
        else:
            self.merge(running, block, self.let("left > 0", self.by_row, BOOL))

    def _save(self, running: States) -> None:
        self.line("tl.debug_barrier()")  # every thread has read what is overwritten from here on
        if self.layout is Layout.TILE:
            with self.block("if closes == 0"):
                self._store(running, "state", "row", "ends")
        if self.can_spread:
            with self.block("if suspend + gathers != 0"):
                slot = f"tl.where(pauses, 1 - turn, {CARRY_SLOTS - 1})"
                self._store(running, "carry", slot, "pauses | (ends & is_set(suspend))")
        else:
            with self.block("if suspend != 0"):
                self._store(running, "carry", f"row * 0 + {CARRY_SLOTS - 1}", "live")

    def _places(self, prefix: str, index: str, mask: str) -> list[Place]:
        states = self.kernel.states
        dtypes = {
            "carry": [widest(state.dtype) for state in states],
            "partial": [state.dtype for state in states],
            "state": tile_state_dtypes(self.kernel),
        }[prefix]
        where = self.let(index, self.by_row, INT64), self.let(mask, self.by_row, BOOL)
        return [Place(f"{prefix}{i}", dtype, *where) for i, dtype in enumerate(dtypes)]

    def _load(self, running: States, prefix: str, index: str, mask: str) -> None:
        places = self._places(prefix, index, mask)
        found = {s: self.load(place, s.shape) for s, place in zip(running, places, strict=True)}
        assert places[0].mask
        self.update(running, found, places[0].mask)

    def _store(self, states: States, prefix: str, index: str, mask: str) -> None:
        places = self._places(prefix, index, mask)
        for (state, value), place in zip(states.items(), places, strict=True):
            self.store(place, state.shape, value)

    def _finish(self, condition: str) -> None:
        row, mask = self.of_rows("row"), self.of_rows(condition, BOOL)
        values = self.evaluate(self.kernel.row_outputs)
        for position, (node, value) in enumerate(zip(self.kernel.row_outputs, values, strict=True)):
            self.store(Place(f"out{position}", node.dtype, row, mask), node.shape, value)
        self.add_to_totals(mask, per_edge=False)
