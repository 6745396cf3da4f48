"""A kernel as one C function: the loops over rows and edges, around the emitter's statements.

    i64 kernel(const i64 *page, i64 begin, i64 end, char *scratch, char *totals)

`page` holds the values named in `PAGE_FIELDS`, then the address of each input, output and state.
`begin` and `end` are rows. The result is the number of tiles pruned.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tiga.compiler.ir import Node, ordered
from tiga.compiler.kernel import BLOCK_EDGES, DST, EDGE, PARAM, SRC, Fold, Kernel
from tiga.compiler.ops.reductions import identity_of, widest
from tiga.dtypes import HALVES, NumpyDType, Shape
from tiga.kernels.c.emitter import Variable
from tiga.kernels.c.prefetching import (
    packed_prefetches,
    prefetches,
    row_prefetches,
    state_prefetches,
    states_are_near,
)
from tiga.kernels.c.products import ProductEmitter, declarations
from tiga.kernels.c.scalars import c_type, inlined_operations, is_computed, literal, stored_type
from tiga.kernels.runner import BAND_ROWS, ENTRIES_AHEAD, PACKED, Layout, tile_state_dtypes

PAGE_FIELDS = (
    *("edges", "resume", "suspend", "tiles", "shift", "opens", "closes", "narrow"),
    *("offsets", "columns", "positions", "frames", "constants", "carry"),
)
SLOT_BYTES = 16  # the largest element; constants, carried states and totals use it as their pitch

_LANES = 256
_WIDENED_ROWS = 1024  # whose offsets become int64 together, if they are narrower
_LONGEST_DIRECT_RUN = 8
_GROUP, _DENSE_GROUP = 8, 64  # of packed entries
# The optimizer's time grows faster than the code, and with the square of the values that it keeps
# in registers. A kernel past either limit gets only the passes that take linear time.
_MOST_OPERATIONS, _MOST_CONSTANTS = 3000, 200
_LIGHTLY_OPTIMIZED = """#ifdef __clang__
#pragma clang optimize off
#else
#pragma GCC optimize ("Og")
#endif"""


@dataclass(frozen=True)
class Rendered:
    source: str
    scratch_bytes: int


def render(kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> Rendered:
    renderer = _Renderer(kernel, layout, index_dtype)
    headers = ["prelude.h", *["unpacking.h"] * renderer.is_packed]
    pragmas = [_LIGHTLY_OPTIMIZED] * _is_long(kernel)
    parts = [*pragmas, *map(_header, headers), *declarations(kernel), *renderer.lines, ""]
    return Rendered("\n".join(parts), renderer.scratch_bytes)


def _is_long(kernel: Kernel) -> bool:
    operations = sum(map(inlined_operations, kernel.nodes))
    return operations > _MOST_OPERATIONS or len(kernel.variables) > _MOST_CONSTANTS


def slot_offsets(nodes: Sequence[Node]) -> list[int]:
    """Where each of `nodes` starts in a buffer that holds them all, and then its size."""
    sizes = (node.size * widest(node.dtype).itemsize for node in nodes)
    return [0, *itertools.accumulate(-(-size // SLOT_BYTES) * SLOT_BYTES for size in sizes)]


@cache
def _header(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


class _Renderer(ProductEmitter):
    def __init__(self, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> None:
        super().__init__(kernel)
        self.layout, self.index_type = layout, c_type(index_dtype)
        self.is_packed = index_dtype == PACKED
        self.merging = [fold for fold in kernel.folds if fold.merge]
        with self.block(
            "i64 kernel(const i64 *page, i64 begin, i64 end, char *scratch, char *totals)"
        ):
            self._unpack()
            self._hoist([*self.edge_operands, *kernel.row_roots], {PARAM})
            with self.with_products(self.totals):
                {
                    Layout.ROWS: self._rows,
                    Layout.CSR: self._csr,
                    Layout.BAND: self._band,
                    Layout.TILE: self._tile,
                }[layout]()
            self.line("return pruned;")

    def _unpack(self) -> None:
        kernel = self.kernel
        types = ["i64"] * 8 + ["const i64 *", f"const {self.index_type} *"]
        types += ["const i32 *", "const i64 *", "const char *", "char *"]
        for position, (name, kind) in enumerate(zip(PAGE_FIELDS, types, strict=True)):
            self.line(f"{kind} {name} = ({kind})page[{position}];".replace("* ", "*"))
        self.line("i64 pruned = 0;")
        outputs = (*kernel.row_outputs, *kernel.edge_outputs)
        arrays = [(f"const {stored_type(x.dtype)}", f"in{i}") for i, x in enumerate(kernel.inputs)]
        arrays += [(stored_type(x.dtype), f"out{i}") for i, x in enumerate(outputs)]
        is_tile = self.layout is Layout.TILE
        arrays += [
            (stored_type(x), f"state{i}") for i, x in enumerate(tile_state_dtypes(kernel))
        ] * is_tile
        # The outputs' memory may hold a tile's states, or the elements that they replace.
        restrict = "" if is_tile or kernel.is_by_element else "restrict "
        for position, (kind, name) in enumerate(arrays, len(PAGE_FIELDS)):
            self.line(f"{kind} *{restrict}{name} = ({kind} *)page[{position}];")
        in_registers = not _is_long(kernel)
        for slot, node in enumerate(kernel.variables):
            self.variables[node] = _in_buffer("constants", slot * SLOT_BYTES, (), node.dtype)
            if in_registers:
                self._bind_scalar(node, self.variables[node])
        self._bind(PARAM, "0")
        offsets = slot_offsets([total.value for total in kernel.totals])
        self.totals = [
            _in_buffer("totals", offset, total.value.shape, widest(total.value.dtype))
            for total, offset in zip(kernel.totals, offsets, strict=False)
        ]
        self.carry = {
            state: _in_buffer("carry", offset, state.shape, widest(state.dtype))
            for state, offset in zip(kernel.states, slot_offsets(kernel.states), strict=False)
        }

    def _bind_scalar(self, node: Node, stored: Variable) -> None:
        local = self.variables[node] = self.declare((), node.dtype)
        self.line(local.store((), stored.load(["0"] * len(stored.shape))))

    def _bind(self, role: str, row: str) -> None:
        for position, node in enumerate(self.kernel.inputs):
            if node.attr == role:
                self.variables[node] = _row_of(f"in{position}", row, node)
                if node.size == 1:
                    self._bind_scalar(node, self.variables[node])

    def _hoist(self, roots: Sequence[Node], roles: set[str]) -> None:
        """Compute here, outside the loops to come, what depends on `roles` alone."""
        fixed = [
            arg
            for node in ordered(roots)
            if not self.kernel.roles[node] <= roles
            for arg in node.args
            if self.kernel.roles[arg] <= roles
        ]
        for index, node in enumerate(fixed):
            while node.op.is_view:
                node = fixed[index] = node.args[0]
        self.prepare([node for node in fixed if is_computed(node)], keep=True)

    # The four loop nests.

    def _rows(self) -> None:
        with self._each_row():
            self._bind(DST, "row")
            self._finish_row()

    @contextmanager
    def _each_row(self) -> Iterator[None]:
        """Rows of single elements are vectorised across. Each lane then has its own totals."""
        if not self.kernel.has_scalar_rows:
            with self.block("for (i64 row = begin; row < end; row++)"):
                yield
            return
        totals, self.totals = self.totals, []
        lanes = [self.declare((_LANES,), total.dtype) for total in totals]
        for total, lane in zip(self.kernel.totals, lanes, strict=True):
            with self.loops(lane.shape) as index:
                start = identity_of(total.reduce.combine, lane.dtype)
                self.line(lane.store(index, literal(start, lane.dtype)))
            name = lane.at(["(row - first)"])
            self.totals.append(Variable(name, total.value.shape, lane.dtype, is_array=False))
        with self.block(f"for (i64 first = begin; first < end; first += {_LANES})"):
            self.line(f"i64 last = minimum_i64(first + {_LANES}, end);")
            with self.block("SIMD for (i64 row = first; row < last; row++)"):
                yield
        for total, target, lane in zip(self.kernel.totals, totals, lanes, strict=True):
            with self.loops(lane.shape, independent=False) as index:
                self.accumulate(target, ["0"] * len(target.shape), total.reduce, lane.load(index))
        self.totals = totals

    def _csr(self) -> None:
        """Rows may have only a few edges, so all that can be is done outside their loop."""
        self.line(f"i64 longest_short = resume || suspend ? -1 : {BLOCK_EDGES};")
        with (
            self._totals_in_registers(),
            self.block(f"for (i64 top = begin; top < end; top += {_WIDENED_ROWS})"),
        ):
            self.line(f"i64 bottom = minimum_i64(top + {_WIDENED_ROWS}, end);")
            self.line(f"i64 local[{_WIDENED_ROWS + 1}];")
            self.line("const i64 *bounds = row_bounds(offsets, narrow, top, bottom, local);")
            with self._rows_to_bottom():
                for statement in row_prefetches(self.kernel):
                    self.line(statement)
                self._start_row()
                if not self.stages:  # beside products, a short way saves less than it compiles
                    with self.block("if (__builtin_expect(count <= longest_short, 1))"):
                        self._edges("0", "count")
                with self.block("" if self.stages else "else"):
                    self._long_row()
                self._finish_row()

    @contextmanager
    def _totals_in_registers(self) -> Iterator[None]:
        stored = self.totals
        kept = {x: self.declare(x.shape, x.dtype) for x in stored if math.prod(x.shape) == 1}
        self.totals = [kept.get(x, x) for x in stored]
        for total, local in kept.items():
            self.copy(local, total)
        yield
        for total, local in kept.items():
            self.copy(total, local)

    def _long_row(self) -> None:
        wide = self._wide_states()
        with self.block("if (resume)"):
            self._copy_all(self._states() | wide, self.carry)
        self._blocks(wide)
        self._suspend_or_narrow(wide)

    def _suspend_or_narrow(self, wide: dict[Node, Variable]) -> None:
        with self.block("if (suspend)"):
            self._copy_all(self.carry, self._states() | wide)
            self.line("continue;")
        self._copy_all(self._states(), wide)

    def _tile(self) -> None:
        dtypes = zip(self.kernel.states, tile_state_dtypes(self.kernel), strict=True)
        stored = {
            state: replace(
                _row_of(f"state{i}", "row", state), dtype=dtype, packed=dtype.char in HALVES
            )
            for i, (state, dtype) in enumerate(dtypes)
        }
        with self.block("if (opens) for (i64 row = begin; row < end; row++)"):
            self._start_row()
            self._copy_all(stored, self._states())
        with self._packed_tiles() if self.is_packed else self._tiles():
            for name, row in (("low", "begin"), ("high", "end")):
                search = f"search_{'u32' if self.is_packed else self.index_type}"
                self.line(f"i64 {name} = {search}(columns, part, {row} << shift);")
            self._tile_entries(stored)
        with self.block(
            "if (closes && (resume || suspend)) for (i64 row = begin; row < end; row++)"
        ):
            self._start_row()
            wide = self._wide_states()
            with self.block("if (resume)"):
                self._copy_all(wide, self.carry)
            with self.block():
                self.variables.update(stored)
                self._merge(wide)
            self._suspend_or_narrow(wide)
            self._copy_all(stored, self._states())
        with self.block("if (closes && !suspend)"), self._totals_in_registers(), self._each_row():
            self._start_row()
            self._copy_all(self._states(), stored)
            self._finish_row()

    @contextmanager
    def _tiles(self) -> Iterator[None]:
        """For each tile. `part` has its entries' bounds, and source fields start at its block."""
        self.line("i64 mask = ((i64)1 << shift) - 1;")
        with self.block("for (const i64 *part = offsets; part < offsets + tiles; part++)"):
            with self.block("if (part > offsets)"):
                for number, x in enumerate(self.kernel.inputs):
                    if x.attr == SRC:
                        self.line(f"in{number} += (i64){x.size} << shift;")
            yield

    @contextmanager
    def _packed_tiles(self) -> Iterator[None]:
        """For each part of a tile that one frame has, with the frame's entries as `columns`."""
        self.line(f"u32 entries[FRAME + {ENTRIES_AHEAD}] ALIGNED = {{0}};")
        self.line("const u8 *packed = columns;")
        self.line("i64 unpacked = -1;")
        with self._tiles():
            self.line("i64 tile_begin = part[0], tile_end = part[1];")
            self.line("i64 sweep = mask / (tile_end - tile_begin + 1) + 1;")
            with self.block("for (i64 top = tile_begin & -FRAME; top < tile_end; top += FRAME)"):
                self.line("const i64 *span = frames + top / FRAME;")
                self.line("if (top != unpacked) unpack_frame(packed + span[0], entries);")
                self.line("unpacked = top;")
                self.line("const u32 *columns = entries;")
                self.line("const u8 *next_frame = packed + span[1];")
                self.line("i64 before = top - tile_begin, left = tile_end - top;")
                self.line("i64 part[] = {maximum_i64(-before, 0), minimum_i64(left, FRAME)};")
                yield

    def _tile_entries(self, stored: dict[Node, Variable]) -> None:
        """Those from `low` to `high`."""
        self.line("i64 first = low;")
        if not all(variable.dtype == widest(variable.dtype) for variable in stored.values()):
            self._runs_of_entries(stored)
            return
        if self.is_packed:
            self._groups_of_entries(stored)
        with self.block("for (; first < high; first++)"):
            self._entry(stored)

    def _groups_of_entries(self, stored: dict[Node, Variable]) -> None:
        """An entry takes so few instructions that prefetches and tests have to be shared."""
        is_dense = f"first + {_DENSE_GROUP} <= high && {states_are_near(_DENSE_GROUP)}"
        with self.block(f"while (first + {_GROUP} <= high)"):
            if not self.stages:  # products take their edges in order
                with self.block(f"if ({is_dense})"):
                    self._dense_group(stored)
                    self.line("continue;")
            self.line(f"i64 until = minimum_i64(first + {_DENSE_GROUP}, high - {_GROUP - 1});")
            with self.block("while (first < until)"):
                self._prefetch_packed(_GROUP)
                with self.block(f"for (int k = 0; k < {_GROUP}; k++, first++)"):
                    self._entry(stored)

    def _dense_group(self, stored: dict[Node, Variable]) -> None:
        """Neighbours often have the same row, and the second would wait for the first one's store.

        So they are taken in strides, or folded in registers if all have the same.
        """
        for statement in packed_prefetches(self.kernel, _DENSE_GROUP, is_dense=True):
            self.line(statement)
        with self.block(f"if ((columns[first] ^ columns[first + {_DENSE_GROUP - 1}]) <= mask)"):
            self.line(f"i64 row = columns[first] >> shift, count = {_DENSE_GROUP};")
            self._start_row()
            self._edges("0", "count")
            self._merge(stored)
        with (
            self.block(f"else ROLLED for (i64 lane = first; lane < first + {_GROUP}; lane++)"),
            self.block(f"for (int k = 0; k < {_DENSE_GROUP}; k += {_GROUP})"),
        ):
            self.line("i64 first = lane + k;")
            self._entry(stored)
        self.line(f"first += {_DENSE_GROUP};")

    def _prefetch_packed(self, entries: int) -> None:
        for statements in (packed_prefetches, state_prefetches) * self.is_packed:
            for statement in statements(self.kernel, entries):
                self.line(statement)

    def _entry(self, stored: dict[Node, Variable]) -> None:
        self.line("i64 row = columns[first] >> shift, count = 1;")
        self._start_row()
        if all(state.dtype == variable.dtype for state, variable in stored.items()):
            self.variables.update(stored)
            self._edges("0", "1")
        else:
            self._edges("0", "1")
            self._merge(stored)

    def _runs_of_entries(self, stored: dict[Node, Variable]) -> None:
        """States that wait in single precision take a row's entries together, to round less."""
        with self.block("for (i64 count; first < high; first += count)"):
            self.line("i64 row = columns[first] >> shift;")
            self._prefetch_packed(1)
            self._start_row()
            same_row = "first + count < high && columns[first + count] >> shift == row"
            self.line(f"for (count = 1; {same_row};) count++;")
            with self.block(f"if (__builtin_expect(count <= {_LONGEST_DIRECT_RUN}, 1))"):
                self.variables.update(stored)
                self._edges("0", "count")
            with self.block("else"):
                self._copy_all(self._states(), stored)
                wide = self._wide_states()
                self._blocks(wide)
                self._copy_all(stored, wide)

    def _band(self) -> None:
        kernel = self.kernel
        tables = {s: self.declare((BAND_ROWS, s.size), widest(s.dtype)) for s in kernel.states}
        wide = {
            state: Variable(
                f"({table.name} + (row - top) * {state.size})", state.shape, table.dtype
            )
            for state, table in tables.items()
        }
        with self.block(f"for (i64 top = begin; top < end; top += {BAND_ROWS})"):
            self.line(f"i64 bottom = minimum_i64(top + {BAND_ROWS}, end), longest = 0;")
            self.line("const i64 *bounds = offsets + top;")
            with self._rows_to_bottom():
                self.line("longest = maximum_i64(longest, count);")
                self._start_row()
                self._copy_all(wide, self._states())
                with self.block("if (resume)"):
                    self._copy_all(wide, self.carry)
            with self.block(f"for (i64 done = 0; done < longest; done += {BLOCK_EDGES})"):
                self._prune(wide)
                with self._rows_to_bottom():
                    self.line("if (done >= count) continue;")
                    self._start_row()
                    self._edges("done", f"minimum_i64(done + {BLOCK_EDGES}, count)")
                    self._merge(wide)
            with self._rows_to_bottom():
                with self.block("if (suspend)"):
                    self._copy_all(self.carry, wide)
                    self.line("continue;")
                self._bind(DST, "row")
                self.variables.update(wide)
                self._finish_row()

    def _prune(self, wide: dict[Node, Variable]) -> None:
        if (pruning := self.kernel.pruning) is None:
            return
        self.line("int negligible = 1;")
        with self._rows_to_bottom():
            self._bind(DST, "row")
            stop = f"minimum_i64(done + {BLOCK_EDGES}, count)"
            with self.block(f"for (i64 n = done; negligible && n < {stop}; n++)"):
                self._start_edge()
                self.prepare([pruning.score])
                with self.loops(pruning.score.shape, independent=False) as index:
                    score, top = self.expression(pruning.score, index), wide[pruning.maximum]
                    limit = math.log(pruning.threshold)
                    self.line(f"negligible &= {score} - {top.load(index)} < {limit!r};")
        self.line("if (negligible) { pruned++; continue; }")

    # The parts that they share.

    @contextmanager
    def _rows_to_bottom(self) -> Iterator[None]:
        with self.block("for (i64 row = top; row < bottom; row++)"):
            self.line("i64 first = bounds[row - top], count = bounds[row - top + 1] - first;")
            yield

    def _states(self) -> dict[Node, Variable]:
        return {state: self.variables[state] for state in self.kernel.states}

    def _start_row(self) -> None:
        self._bind(DST, "row")
        self._hoist(self.edge_operands, {PARAM, DST})
        for state in self.kernel.states:
            self.variables[state] = self.declare(state.shape, state.dtype)
        self._initialize(self.kernel.folds)

    def _initialize(self, folds: Sequence[Fold]) -> None:
        for fold in folds:
            self.prepare(fold.initial)
            for state, value in zip(fold.state, fold.initial, strict=True):
                self.assign(self.variables[state], value)

    def _wide_states(self) -> dict[Node, Variable]:
        states = [state for fold in self.merging for state in fold.state]
        wide = {state: self.declare(state.shape, widest(state.dtype)) for state in states}
        self._copy_all(wide, {state: self.variables[state] for state in states})
        return wide

    def _copy_all(self, targets: dict[Node, Variable], sources: dict[Node, Variable]) -> None:
        for state, source in sources.items():
            self.copy(targets[state], source)

    def _blocks(self, wide: dict[Node, Variable]) -> None:
        with self.block(f"for (i64 done = 0; done < count; done += {BLOCK_EDGES})"):
            self._initialize(self.merging)
            self._edges("done", f"minimum_i64(done + {BLOCK_EDGES}, count)")
            self._merge(wide)

    def _merge(self, wide: dict[Node, Variable]) -> None:
        for fold in self.merging:
            assert fold.merge
            with self.block():
                targets = [wide[state] for state in fold.state]
                partial = [self.variables[state] for state in fold.state]
                self.variables.update(zip(fold.merge.left, targets, strict=True))
                self.variables.update(zip(fold.merge.right, partial, strict=True))
                self.prepare(fold.merge.merged)
                self.update(targets, fold.merge.merged)

    def _edges(self, begin: str, end: str) -> None:
        kernel = self.kernel
        with self.block(f"for (i64 n = {begin}, stop = {end}; n < stop; n++)"):
            self._start_edge()
            if self.stages:
                self._take_from_block()
            else:
                self._prefetch("first + count")
            self.prepare(self.edge_operands)
            for position, node in enumerate(kernel.edge_outputs, len(kernel.row_outputs)):
                self.assign(_row_of(f"out{position}", "place", node), node)
            self._add_to_totals(per_edge=True)
            steps = [step for fold in kernel.folds for step in fold.step]
            self.update([self.variables[state] for state in kernel.states], steps)

    def _prefetch(self, stop: str) -> None:
        if not self.is_packed:  # those entries prefetch in groups
            for line in prefetches(self.kernel, self.layout, self._column("ahead"), stop):
                self.line(line)

    def _take_from_block(self) -> None:
        """Give this edge its products. If the block is used up, the next one starts with it."""
        left, find_row = "stop - n", ""  # where rows do not follow each other, it ends with its row
        if self.layout is Layout.CSR and not self.kernel.reverse:
            left, find_row = (
                "bounds[bottom - top] - edge",
                "while (bounds[at - top + 1] <= next) at++;",
            )
        elif self.layout is Layout.TILE and not self.kernel.reverse:
            left, find_row = "high - edge", "at = columns[next] >> shift;"
        following = f"start {'-' if self.kernel.reverse else '+'} slot"

        @contextmanager
        def each_edge(is_first_stage: bool) -> Iterator[None]:
            with self.block("for (slot = 0; slot < filled; slot++)"):
                self.line(f"i64 row = rows[slot], edge = {following};")
                self._bind(DST, "row")
                self._bind_edge()
                if is_first_stage:
                    self._prefetch("edge + 1")
                yield

        with self.block("if (++slot >= filled)"):
            self.line(f"i64 start = edge, at = row, rows[{self.block_edges}];")
            self.line(f"filled = minimum_i64({left}, {self.block_edges});")
            with self.block("for (slot = 0; slot < filled; slot++)"):
                self.line(f"i64 next = {following}; {find_row}")
                self.line("rows[slot] = at;")
            self.fill_block(each_edge)
            self.line("slot = 0;")
        self.read_slot()

    def _start_edge(self) -> None:
        self.line(f"i64 edge = first + {'count - 1 - n' if self.kernel.reverse else 'n'};")
        self._bind_edge()

    def _bind_edge(self) -> None:
        column = self._column("edge")
        is_moved = self.layout is Layout.TILE and self.kernel.has_edge_values
        self.line(f"i64 place = {'positions[edge]' if is_moved else 'edge'};")
        if self.kernel.reads_sources:
            self.line(f"i64 column = {column};")
        self._bind(SRC, "column")
        self._bind(EDGE, "place")

    def _column(self, edge: str) -> str:
        return {
            Layout.BAND: f"(columns[row] + {edge} - first)",
            Layout.TILE: f"(columns[{edge}] & mask)",
        }.get(self.layout, f"(i64)columns[{edge}]")

    def _finish_row(self) -> None:
        self.prepare(self.kernel.row_roots)
        for position, node in enumerate(self.kernel.row_outputs):
            self.assign(_row_of(f"out{position}", "row", node), node)
        self._add_to_totals(per_edge=False)

    def _add_to_totals(self, per_edge: bool) -> None:
        for total, target in zip(self.kernel.totals, self.totals, strict=True):
            if total.per_edge != per_edge:
                continue
            if total.outer_products:
                self.add_outer_products(total, target)
                continue
            terms = [(x.args[0], [self.expression(x.args[1], ())]) for x in total.puts]
            for value, row in terms or [(total.value, [])]:
                with self.loops(value.shape) as index:
                    code = self.expression(value, index)
                    self.accumulate(target, [*row, *index], total.reduce, code)


def _row_of(array: str, row: str, node: Node) -> Variable:
    start = array if row == "0" else f"({array} + {row} * {node.size})"
    return Variable(start, node.shape, node.dtype, packed=node.dtype.char in HALVES)


def _in_buffer(buffer: str, offset: int, shape: Shape, dtype: NumpyDType) -> Variable:
    start = f"(({stored_type(dtype)} *)({buffer} + {offset}))"
    return Variable(start, shape, dtype, packed=dtype.char in HALVES)
