"""What a tile of rows does with one block of its edges, and with the states that result.

The code relies on the variables `row`, `first` and `count` of each row, and on `done` and `left`:
how many of its edges came before this block, and how many the block has.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tiga.compiler.ir import Node, argument, argument_like
from tiga.compiler.kernel import DST, EDGE, PARAM, SRC, STATE, Fold, Kernel
from tiga.compiler.ops.elementwise import (
    BOOL,
    FLOAT64,
    INT64,
    add,
    div,
    eq,
    exp,
    lt,
    mul,
    sub,
    where,
)
from tiga.compiler.ops.reductions import identity_of, is_chosen, max_, min_, sum_, widest
from tiga.compiler.ops.views import extend
from tiga.dtypes import NumpyDType, Shape
from tiga.kernels.runner import Layout
from tiga.kernels.triton.geometry import Geometry
from tiga.kernels.triton.products import ProductEmitter, outer_products
from tiga.kernels.triton.tiles import ONE, Place, Value, frame_of

States = dict[Node, Value]

_REDUCTIONS = {each.name: each for each in (sum_, max_, min_)}


class Folder(ProductEmitter):
    def __init__(self, kernel: Kernel, layout: Layout, geometry: Geometry) -> None:
        super().__init__(kernel)
        self.kernel, self.layout = kernel, layout
        self.by_row, self.by_edge = (geometry.rows, 1), (geometry.rows, geometry.lanes)
        self.merging = [fold for fold in kernel.folds if fold.merge]
        self.totals: dict[int, Value] = {}  # those in registers, one for each lane

    def of_rows(self, name: str, dtype: NumpyDType = INT64) -> Value:
        return Value((name,), self.by_row, dtype)

    def variable(self, node: Node, lead: Shape, start: Value, dtype: NumpyDType) -> Value:
        return self.each("{}", self.spread(self.convert(start, dtype), lead + frame_of(node.shape)))

    def update(self, variables: States, values: States, condition: Value) -> None:
        """All at once, because the values may be the variables."""
        chosen = {
            state: self.choose(condition, self.convert(value, old.dtype), old)
            for state, value in values.items()
            for old in [variables[state]]
        }
        for state, value in chosen.items():
            self.assign(variables[state], value)

    def bind(self, role: str, index: Value | None = None, mask: Value | None = None) -> None:
        for position, node in enumerate(self.kernel.inputs):
            if node.attr == role:
                self.places[node] = Place(f"in{position}", node.dtype, index, mask)

    def hoist(self) -> None:
        """Compute here, outside the loop over edges, what is the same for all those of a row."""
        varying = {node for node, roles in self.kernel.roles.items() if not roles <= {DST, PARAM}}
        roots = [step for fold in self.kernel.folds for step in fold.step]
        roots += self.kernel.edge_outputs
        for total in self.kernel.totals:
            factors = [x for pair in outer_products(total) for x in pair]
            roots += (factors or [*total.operands]) * total.per_edge
        fixed = []
        for node in self.needed(roots):
            for arg in self.operands(node) if node in varying else ():
                while arg.op.is_view:
                    arg = arg.args[0]
                fixed += [arg] * (arg not in varying)
        self.evaluate(fixed)

    def fold_block(self, running: States) -> States:
        """The block's own states for the folds that merge. The others go on in `running`."""
        kernel, lanes = self.kernel, {}
        for fold in self.merging:
            for state, start in zip(fold.state, self.evaluate(fold.initial), strict=True):
                lanes[state] = self.variable(state, self.by_edge, start, state.dtype)
        with self._edges() as (place, live):
            self.values.update(running | lanes)
            steps = self.evaluate([step for fold in kernel.folds for step in fold.step])
            for position, node in enumerate(kernel.edge_outputs, len(kernel.row_outputs)):
                target = Place(f"out{position}", node.dtype, place, live)
                self.store(target, node.shape, self.value_of(node))
            self.add_to_totals(live, per_edge=True)
            self.update(running | lanes, dict(zip(kernel.states, steps, strict=True)), live)
        if self.by_edge == self.by_row:
            return lanes
        return {s: x for fold in self.merging for s, x in self._join_lanes(fold, lanes).items()}

    @contextmanager
    def _edges(self) -> Iterator[tuple[Value, Value]]:
        """Each step's places in the edge arrays, and which of its lanes have an edge."""
        kernel, lanes, taken = self.kernel, self.by_edge[1], self.name()
        self.line(f"{taken} = tl.full((), 0, tl.int32)")
        # Columns are loaded a step ahead, so that a step waits for memory once and not twice.
        has_columns = kernel.reads_sources and self.layout is not Layout.BAND
        coming = self._listed("columns", *self._step(taken)) if has_columns else None
        with self.block(f"while {taken} < longest"):
            place, live = self._step(taken)
            if coming:
                inside_block = " + base - (row << shift)" * (self.layout is Layout.TILE)
                self.bind(SRC, self.each(f"{{}}.to(tl.int64){inside_block}", coming), live)
                self.assign(coming, self._listed("columns", *self._step(f"{taken} + {lanes}")))
            elif kernel.reads_sources:
                self.bind(SRC, self.each("{} - first + base", place), live)
            if self.layout is Layout.TILE and kernel.has_edge_values:
                place = self.each("{}.to(tl.int64)", self._listed("positions", place, live))
            self.bind(EDGE, place, live)
            yield place, live
            self.line(f"{taken} += {lanes}")

    def _step(self, taken: str) -> tuple[Value, Value]:
        lanes = self.by_edge[1]
        (at,) = self.let(f"{taken} + tl.arange(0, {lanes})[None, :]", (1, lanes), INT64).parts
        edge = f"first + count - 1 - done - {at}" if self.kernel.reverse else f"first + done + {at}"
        return self.let(edge, self.by_edge, INT64), self.let(f"{at} < left", self.by_edge, BOOL)

    def _listed(self, array: str, edge: Value, live: Value) -> Value:
        return self.each(f"tl.load({array} + {{}}, {live.parts[0]})", edge)

    def _join_lanes(self, fold: Fold, lanes: States) -> States:
        if fold.kind == "softmax":
            return self._join_softmax(fold, lanes)
        own, *counts = fold.state
        joined, best = self.reduce(_REDUCTIONS[fold.kind], lanes[own], 1), argument_like(own)
        with self.scope():
            self.values.update(lanes | {best: joined})
            ties = {x: self.value_of(where(is_chosen(own, best), x, 0)) for x in counts}
            return {own: joined} | {x: self.reduce(sum_, each, 1) for x, each in ties.items()}

    def _join_softmax(self, fold: Fold, lanes: States) -> States:
        own, weights, mean = fold.state
        top, total = (argument(x.shape, x.dtype, STATE) for x in (own, weights))
        scaled = mul(weights, where(eq(own, top), 1, exp(sub(own, top))))
        share = div(scaled, where(eq(total, 0), 1, total))
        with self.scope():
            self.values.update(lanes | {top: self.reduce(max_, lanes[own], 1)})
            self.values[total] = self.reduce(sum_, self.value_of(scaled), 1)
            part = self.value_of(mul(mean, extend(share, mean.ndim)))
            joined = [self.values[top], self.values[total], self.reduce(sum_, part, 1)]
        return dict(zip(fold.state, joined, strict=True))

    def merge(self, running: States, block: States, condition: Value) -> None:
        for fold in self.merging:
            assert fold.merge
            with self.scope():
                for state, left, right in zip(
                    fold.state, fold.merge.left, fold.merge.right, strict=True
                ):
                    self.values[left] = running[state]
                    self.values[right] = self.convert(block[state], right.dtype)
                merged = self.evaluate(fold.merge.merged)
            self.update(running, dict(zip(fold.state, merged, strict=True)), condition)

    def prune(self, running: States) -> None:
        """Leave the block without edges if none of them matters."""
        pruning = self.kernel.pruning
        assert pruning is not None
        shape, limit = pruning.score.shape, self.full(math.log(pruning.threshold), ONE, FLOAT64)
        negligible = self.variable(pruning.score, self.by_edge, self.full(1, ONE, BOOL), BOOL)
        with self._edges() as (_, live):
            score = self.convert(self.value_of(pruning.score), FLOAT64)
            gap = self.apply(sub, FLOAT64, score, running[pruning.maximum])
            is_small = self.masked(self.apply(lt, BOOL, gap, limit), live, 1)
            self.assign(negligible, self.apply(mul, BOOL, negligible, is_small))
        negligible = self.unpadded(negligible, shape, range(len(frame_of(shape))), 1)
        with self.block(f"if min_over({negligible.parts[0]}.to(tl.int32), None) != 0"):
            self.line("skipped += 1")
            self.line("left *= 0")
            self.line("longest *= 0")

    def open_totals(self) -> None:
        for position, total in enumerate(self.kernel.totals):
            if not (total.puts or outer_products(total)):
                dtype, lead = widest(total.value.dtype), (self.by_row, self.by_edge)[total.per_edge]
                shape = lead + frame_of(total.value.shape)
                start = identity_of(total.reduce.combine, dtype)
                self.totals[position] = self.full(start, shape, dtype)

    def add_to_totals(self, live: Value, per_edge: bool) -> None:
        for position, total in enumerate(self.kernel.totals):
            if total.per_edge != per_edge:
                continue
            if so_far := self.totals.get(position):
                value = self.convert(self.value_of(total.value), so_far.dtype)
                combined = self.apply(total.reduce.combine, so_far.dtype, so_far, value)
                self.assign(so_far, self.choose(live, combined, so_far))
            else:
                for column, row in outer_products(total):
                    self.add_outer_product(self._slot(position), column, row, live)
                for term in total.puts:
                    self._add_to_rows(self._slot(position), term, live)

    def _add_to_rows(self, table: Place, term: Node, live: Value) -> None:
        """One index at a time, with the sum of the lanes that have it, so there are no atomics."""
        count, row = term.shape[0], term.args[0]
        rows, index = self.evaluate(term.args)
        rows = self.spread(self.convert(rows, table.dtype), live.lead + frame_of(row.shape))
        waiting = self.spread(self.masked(index, live, count), live.lead)
        least = self.name()
        self.line(f"{least} = min_over({waiting.parts[0]}, None)")
        with self.block(f"while {least} < {count}"):
            now = self.let(f"tl.full({ONE}, 0, tl.int64) + {least}", ONE, INT64)
            chosen = self.apply(eq, BOOL, waiting, now)
            part = self.reduce(sum_, self.reduce(sum_, self.masked(rows, chosen, 0), 1), 0)
            place = replace(table, index=self.each(f"program * {count} + {{}}", now))
            before = self.load(place, row.shape)
            self.line("tl.debug_barrier()")  # several threads may have read the same element
            self.store(place, row.shape, self.apply(add, table.dtype, before, part))
            self.line("tl.debug_barrier()")
            self.assign(waiting, self.choose(chosen, self.full(count, ONE, INT64), waiting))
            self.line(f"{least} = min_over({waiting.parts[0]}, None)")

    def close_totals(self) -> None:
        for position, lanes in self.totals.items():
            total, slot = self.kernel.totals[position], self._slot(position)
            value = self.reduce(total.reduce, self.reduce(total.reduce, lanes, 1), 0)
            before = self.load(slot, total.value.shape)
            combined = self.apply(total.reduce.combine, slot.dtype, before, value)
            self.store(slot, total.value.shape, combined)

    def _slot(self, position: int) -> Place:
        """Each program has totals of its own, so there are no atomics."""
        program = self.let("program + tl.full((1, 1), 0, tl.int64)", ONE, INT64)
        return Place(f"total{position}", widest(self.kernel.totals[position].value.dtype), program)
