"""The NumPy back end. It defines what a kernel means, and the others are tested against it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tiga.compiler.ir import Node, ordered
from tiga.compiler.kernel import BLOCK_EDGES, DST, EDGE, PARAM, SRC, Fold, Kernel
from tiga.compiler.ops.lookups import take
from tiga.compiler.ops.reductions import identity_of, widest
from tiga.dtypes import Array, NumpyDType
from tiga.kernels.runner import BAND_ROWS, FRAME, Allowance, Build, Layout, Page, Runner, Tile
from tiga.storage.budgets import MiB
from tiga.storage.memory.buffers import Workspace
from tiga.storage.rows import spans

Values = dict[Node, Array]

_LANES, _GROUPS, _BIAS = 16, 16, 1 << 12  # of a packed frame


def evaluate(roots: Sequence[Node], given: Mapping[Node, Array], count: int) -> list[Array]:
    """`roots` for `count` rows. Each given array has that many rows, or one that they share."""
    values = dict(given)
    with np.errstate(all="ignore"):
        for node in ordered(roots):
            if node not in values:
                values[node] = node.op.meaning(node, *(values[arg] for arg in node.args))
    return [np.broadcast_to(values[root], (count, *root.shape)) for root in roots]


def _merged(fold: Fold, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    assert fold.merge
    arguments = zip((*fold.merge.left, *fold.merge.right), (*left, *right), strict=True)
    given = {node: array.astype(node.dtype) for node, array in arguments}
    return evaluate(fold.merge.merged, given, len(left[0]))


def unpacked(frame: Array) -> Array:
    """The entries of one packed frame, which `c/unpacking.h` describes."""
    header, widths, words = np.split(frame, [8, 8 + _GROUPS])
    (first, mask), differences = header.view(np.uint32), []
    for group in np.split(words.reshape(-1, _LANES, 4), widths.cumsum()[:-1]):
        bits = np.unpackbits(group.swapaxes(0, 1), bitorder="little").reshape(_LANES, 8, -1)
        differences.append((bits @ (1 << np.arange(bits.shape[2]))).T - _BIAS)
    return np.asarray((first + np.cumsum(differences)) & mask, np.uint32)


def _entries(columns: Array, tile: Tile) -> Iterator[tuple[int, int, Array]]:
    """Runs of entries of one block each: the block, where the run starts, and its entries."""
    for block, (first, last) in enumerate(itertools.pairwise(tile.bounds.tolist())):
        if tile.frames is None:
            yield block, first, columns[first:last].astype(np.int64)
            continue
        for top in range(first - first % FRAME, last, FRAME):
            frame = unpacked(columns[slice(*tile.frames[top // FRAME :][:2])])
            yield block, max(first, top), frame[max(first - top, 0) : last - top].astype(np.int64)


class OracleRunner(Runner):
    backend, unpacks_tiles = "python-oracle", True

    def __init__(self, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> None:
        super().__init__(kernel, layout, index_dtype)
        self.build = Build(self.backend, cache_hit=False)

    def start(self, workspace: Workspace, allowance: Allowance) -> None:
        self._carried: Values = {}
        self._totals = [
            np.full(
                t.value.shape, identity_of(t.reduce.combine, t.value.dtype), widest(t.value.dtype)
            )
            for t in self.kernel.totals
        ]
        tables = {x.args[0] for x in self.kernel.nodes if x.op is take and x.args[0].attr == PARAM}
        tables |= {
            x for total in self.kernel.totals for x in (*total.puts, total.value) if total.puts
        }
        row_bytes = 2 * sum(node.nbytes for node in self.kernel.nodes if node not in tables) + 64
        self._batch = max(1, min(4 * MiB, allowance.nbytes) // row_bytes)
        workspace.reserve(self._batch * row_bytes)

    def totals(self) -> list[Array]:
        return self._totals

    def launch(self, page: Page) -> None:
        if page.tile is not None:
            self._launch_tile(page, page.tile)
            return
        batch = BAND_ROWS if self.layout is Layout.BAND and self.kernel.pruning else self._batch
        for begin, end in spans(page.rows, batch):
            rows, states = np.arange(begin, end), {}
            if page.offsets is not None:
                before = self._carried if page.resume else self._initial(page, rows)
                states = self._fold(page, rows, page.offsets[begin : end + 1], before)
            self._finish(page, rows, states)

    def _launch_tile(self, page: Page, tile: Tile) -> None:
        assert page.columns is not None
        stored = dict(zip(self.kernel.states, tile.states, strict=True))
        batches = [np.arange(*span) for span in spans(page.rows, self._batch)]
        for rows in batches * tile.opens:
            for state, value in self._initial(page, rows).items():
                stored[state][rows] = value
        for block, first, entries in _entries(page.columns, tile):
            columns = (block << tile.shift) + entries % (1 << tile.shift)
            positions = None if page.positions is None else page.positions[first:]
            edges = replace(page, columns=columns, positions=positions)
            touched, starts = np.unique(entries >> tile.shift, return_index=True)
            offsets = np.append(starts, len(entries))
            for begin, end in spans(len(touched), self._batch):
                rows = touched[begin:end]
                before = {state: array[rows] for state, array in stored.items()}
                for state, value in self._fold(
                    edges, rows, offsets[begin : end + 1], before
                ).items():
                    stored[state][rows] = value
        for rows in batches * tile.closes:
            states = {state: array[rows] for state, array in stored.items()}
            for fold in self.kernel.folds * page.resume:
                left, right = ([each[s] for s in fold.state] for each in (self._carried, states))
                states |= zip(fold.state, _merged(fold, left, right), strict=True)
            self._finish(page, rows, states)

    def _initial(self, page: Page, rows: Array) -> Values:
        first = [node for fold in self.kernel.folds for node in fold.initial]
        start = evaluate(first, self._row_values(page, rows), len(rows))
        return dict(zip(self.kernel.states, start, strict=True))

    def _row_values(self, page: Page, rows: Array) -> Values:
        inputs = zip(self.kernel.inputs, page.inputs, strict=True)
        return {
            node: array[None] if node.attr == PARAM else array[rows]
            for node, array in inputs
            if node.attr in (PARAM, DST)
        }

    def _edge_values(self, page: Page, rows: Array, edges: Array) -> tuple[Values, Array]:
        places = {EDGE: edges if page.positions is None else page.positions[edges]}
        if page.columns is not None and self.layout is Layout.BAND:
            assert page.offsets is not None
            places[SRC] = page.columns[rows] + edges - page.offsets[rows]
        elif page.columns is not None:
            places[SRC] = page.columns[edges]
        inputs = zip(self.kernel.inputs, page.inputs, strict=True)
        values = {node: array[places[node.attr]] for node, array in inputs if node.attr in places}
        return values | self._row_values(page, rows), places[EDGE]

    def _fold(self, page: Page, rows: Array, offsets: Array, before: Values) -> Values:
        """The rows' states after their edges: all rows at once, one position after another."""
        kernel, degrees, initial = self.kernel, np.diff(offsets), self._initial(page, rows)
        merged = {s for fold in kernel.folds if fold.merge for s in fold.state}
        states = {
            s: x.astype(widest(s.dtype) if s in merged else s.dtype) for s, x in before.items()
        }
        for begin, end in spans(int(degrees.max()), BLOCK_EDGES):
            busy = np.flatnonzero(degrees > begin)
            edges = [
                (active, offsets[active + 1] - 1 - at if kernel.reverse else offsets[active] + at)
                for at in range(begin, end)
                for active in [np.flatnonzero(degrees > at)]
            ]
            if self._can_skip(page, rows, edges, states):
                self.pruned_tiles += 1
                continue
            block = states | {state: initial[state].copy() for state in merged}
            for active, positions in edges:
                self._step(page, rows, active, positions, block)
            for fold in kernel.folds:
                if fold.merge:
                    left, right = ([x[s][busy] for s in fold.state] for x in (states, block))
                    for state, value in zip(fold.state, _merged(fold, left, right), strict=True):
                        states[state][busy] = value
        return states

    def _step(self, page: Page, rows: Array, active: Array, edges: Array, states: Values) -> None:
        kernel = self.kernel
        values, positions = self._edge_values(page, rows[active], edges)
        values |= {state: array[active] for state, array in states.items()}
        results = iter(evaluate(kernel.edge_operands, values, len(edges)))
        for state in kernel.states:
            states[state][active] = next(results)
        for output in page.outputs[len(kernel.row_outputs) :]:
            output[positions] = next(results)
        self._add_to_totals(results, per_edge=True)

    def _can_skip(
        self, page: Page, rows: Array, edges: list[tuple[Array, Array]], states: Values
    ) -> bool:
        pruning = self.kernel.pruning
        if pruning is None or self.layout is not Layout.BAND:
            return False
        for active, positions in edges:
            values, _ = self._edge_values(page, rows[active], positions)
            (scores,) = evaluate([pruning.score], values, len(positions))
            if not (scores - states[pruning.maximum][active] < math.log(pruning.threshold)).all():
                return False
        return True

    def _finish(self, page: Page, rows: Array, states: Values) -> None:
        if page.suspend:
            self._carried = states
            return
        given = {s: x.astype(s.dtype) for s, x in states.items()} | self._row_values(page, rows)
        results = iter(evaluate(self.kernel.row_roots, given, len(rows)))
        for output in page.outputs[: len(self.kernel.row_outputs)]:
            output[rows] = next(results)
        self._add_to_totals(results, per_edge=False)

    def _add_to_totals(self, operands: Iterator[Array], per_edge: bool) -> None:
        totals = zip(self.kernel.totals, self._totals, strict=True)
        chosen = [(total, so_far) for total, so_far in totals if total.per_edge == per_edge]
        with np.errstate(all="ignore"):
            for total, so_far in chosen:
                ufunc = total.reduce.ufunc
                for _ in total.puts:
                    rows, index = next(operands), next(operands)
                    ufunc.at(so_far, index, rows)
                if not total.puts:
                    ufunc(so_far, ufunc.reduce(next(operands), 0, so_far.dtype), out=so_far)
