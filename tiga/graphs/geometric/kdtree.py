"""A k-d tree within the budget, and searches in it on all threads. The work is in `kdtree.c`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.geometric.cells import Cell
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.paging.topology.relations import INT64
from tiga.storage import shares
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.pool import address_of
from tiga.storage.rows import spans

_SOURCE = Path(__file__).with_suffix(".c")
_FAN, _LEAF = 8, 16  # as in the C
_TASK = 1024  # queries
_PIECE = 1024  # points that NumPy converts at a time
_MOST_EDGES = 1 << 22  # in a batch; enough that its queries share the tree's cache lines
_KEPT_EDGES = 32  # for each point, on average, from counting them until they are listed
_SMALLEST, _LARGEST = 1e-130, 1e140  # between these, no difference has a square that does not fit


class Tree:
    """Of `points`, or of their images inside `cell`, which are then in the cell's unit."""

    def __init__(
        self, points: Array, work: Workspace, cell: Cell | None = None, extreme: bool = False
    ) -> None:
        self.count, self.dims = count, dims = points.shape
        self._depth = depth = (max(count - 1, 0) // _LEAF).bit_length()
        self.order = work.array(count, np.int64)
        self.wraps = work.array(points.shape, np.int32) if cell else None
        coordinates = work.array((dims, count + _LEAF), np.float64)
        boxes = work.array((2, dims, (2 << depth) + _FAN), np.float64)
        least = work.array(2 << depth, np.int64)
        coordinates[:, count:] = boxes[:] = 0  # the padding is measured, then ignored
        with work.manager.reserve(min(count, _PIECE) * 40 * dims, work.what):
            for begin, end in spans(count, _PIECE):
                piece = points[begin:end]
                if cell and self.wraps is not None:
                    piece, self.wraps[begin:end] = cell.wrapped(piece)
                coordinates[:, begin:end], self.order[begin:end] = piece.T, np.arange(begin, end)
                extreme = extreme or _is_extreme(piece)
        self.extreme = extreme
        self._struct = _struct(count, dims, depth, extreme, coordinates, self.order, *boxes, least)
        self._build()

    def call(self, name: str, *arguments: Array | int | None) -> None:
        routine(_SOURCE, name)(self._struct, *arguments)

    def _build(self) -> None:
        """The top levels one at a time, until there is a subtree for each thread."""
        threads = thread_count()
        top = min((threads - 1).bit_length(), (self.count // (8 * _TASK)).bit_length())
        for level in range(top + 1):
            first, levels = 1 << level, 1 if level < top else self._depth + 1

            def build(index: int, _: int, first: int = first, levels: int = levels) -> None:
                self.call("build", first + index, levels)

            run_tasks(build, first, threads)

    def places(self, work: Workspace) -> Array:
        """Where each point is in the tree's order."""
        places = work.array(self.count, np.int64)
        for begin, end in spans(self.count, _PIECE):
            places[self.order[begin:end]] = np.arange(begin, end)
        return places


def nearest(points: Array, candidates: Array, k: int, exclude_self: bool, work: Workspace) -> Block:
    """The `k` nearest candidates of each point, nearest first, with ties to the lower index.

    A batch of points is searched for in a tree's order, so that each finds its nodes in the cache.
    """
    is_own = points is candidates
    pieces = () if is_own else (points[slice(*span)] for span in spans(len(points), _PIECE))
    tree = Tree(candidates, work, extreme=any(map(_is_extreme, pieces)))
    places = tree.places(work) if is_own else None
    heaps = _for_each_thread(work, 2 * k, len(points))
    batch = _batch(work, 8 * k + 32 * tree.dims + 32, min(len(points), _MOST_EDGES // k))
    queries, chosen = work.array((batch, tree.dims), np.float64), work.array((batch, k), np.int64)

    def search(begin: int, end: int, scratch: Workspace) -> Array:
        queries[: end - begin] = points[begin:end]
        if places is None:
            rows = Tree(queries[: end - begin], scratch).order
        else:
            scratch.reserve(24 * (end - begin))
            rows = tree.order[np.sort(places[begin:end])] - begin
        first_self = begin if exclude_self else -1
        _on_threads(
            lambda i, j, thread: tree.call(
                "nearest", queries, rows[i:j], j - i, first_self, k, heaps[thread], chosen
            ),
            len(rows),
            len(heaps),
        )
        return chosen[: end - begin].reshape(-1)

    columns = Block.create(
        work.manager, (len(points) * k,), INT64, room=shares.NEIGHBOURS(work.manager.available())
    )
    for begin, end in spans(len(points), batch):
        with work.manager.workspace(work.what) as scratch:
            columns.write(begin * k, search(begin, end, scratch))
    return columns


@dataclass(frozen=True)
class Rows:
    """The edges into consecutive points from `first` on. It is valid until the next is made."""

    first: int
    offsets: Array
    sources: Array
    images: Array | None
    doubtful: Array  # whether an edge is so near the cutoff that it may not be one


class Ball:
    """A search for all pairs within `cutoff + slack`. Those past `cutoff - slack` are doubtful."""

    def __init__(
        self,
        points: Array,
        cutoff: float,
        slack: float,
        exclude_self: bool,
        cell: Cell | None,
        work: Workspace,
    ) -> None:
        self._tree = tree = Tree(points, work, cell)
        self._work, self._queries = work, _for_each_thread(work, tree.dims, tree.count)
        sure, reach = (x / (cell.unit if cell else 1) for x in (cutoff - slack, cutoff + slack))
        self._tables: tuple[Array | None, ...] = (None,) * 7  # the struct only points to them
        self._starts: Array | None = None
        bits = 0
        if cell:
            margins, limits = cell.shifts_within(reach)
            widths = np.array([int(2 * limit).bit_length() for limit in limits])
            if (bits := int(widths.sum())) + tree.count.bit_length() > 62:
                raise ValueError(f"{tree.dims} dimensions are too many for a periodic search")
            self._tables = cell.basis, cell.inverse, margins, limits, widths, cell.multiples
            self._tables += (tree.wraps,)
        bounds = (sure, reach) if tree.extreme else (sure * abs(sure), reach * reach)
        self._struct = _struct(*bounds, exclude_self, bits, *self._tables)

    def count(self, degrees: Array) -> None:
        """With memory to spare, it keeps the edges that it meets, so `rows` need not search."""
        tree, work, threads = self._tree, self._work, len(self._queries)
        share = _KEPT_EDGES * tree.count // threads
        if 8 * share * threads <= shares.FOUND_EDGES(work.manager.available()):
            self._starts = work.array(tree.count, np.int64)
        else:
            share = 0
        self._keys = work.array(share * threads + 1, np.int64)
        rooms = share * (np.arange(threads)[:, None] + np.arange(2))

        def count(begin: int, end: int, thread: int) -> None:
            outputs = degrees, self._keys, rooms[thread], self._starts
            tree.call("count_within", self._struct, begin, end, self._queries[thread], *outputs)

        _on_threads(count, tree.count, threads)

    def rows(self, degrees: Array) -> Iterator[Rows]:
        """In batches of whole rows. The caller may change the degrees of those that it has had."""
        tree, work = self._tree, self._work
        places, edge_bytes = tree.places(work), 9 + (0 if tree.wraps is None else 4 * tree.dims)
        # As much again is for the caller to drop edges, and each fourth edge may start a row.
        most = min(max(int(degrees.sum()), 4 * tree.count), _MOST_EDGES)
        size = max(_batch(work, 2 * edge_bytes + 16, most), int(degrees.max(initial=0)))
        work.reserve(size * (edge_bytes + 16))
        sources, doubtful = work.array(size, np.int64), work.array(size, np.bool_)
        images = None if tree.wraps is None else work.array((size, tree.dims), np.int32)

        def listed(first: int) -> Rows:
            offsets = np.cumulative_sum(degrees[first:][: size // 4 + 1], include_initial=True)
            offsets = offsets[: offsets.searchsorted(size, "right")]
            ordered = np.sort(places[first : first + len(offsets) - 1])
            rest = self._keys, self._starts, first, offsets, sources, doubtful, images
            _on_threads(
                lambda i, j, thread: tree.call(
                    "list_within", self._struct, ordered[i:j], j - i, self._queries[thread], *rest
                ),
                len(ordered),
                len(self._queries),
            )
            used = slice(offsets[-1])
            kept_images = None if images is None else images[used]
            return Rows(first, offsets, sources[used], kept_images, doubtful[used])

        first = 0
        while first < tree.count:
            yield (rows := listed(first))
            first += len(rows.offsets) - 1


def _is_extreme(points: Array) -> bool:
    if points.dtype != np.float64:
        return False
    sizes = abs(points)
    return bool(((sizes > _LARGEST) | ((sizes < _SMALLEST) & (sizes != 0))).any())


def _batch(work: Workspace, item_bytes: int, most: int) -> int:
    return max(1, min(most, shares.NEIGHBOURS(work.manager.available()) // item_bytes))


def _for_each_thread(work: Workspace, length: int, queries: int) -> Array:
    """Room for that many doubles, on cache lines of their own."""
    return work.array((min(thread_count(), queries // _TASK + 1), length + 16), np.float64)


def _on_threads(task: Callable[[int, int, int], None], count: int, threads: int) -> None:
    parts = list(spans(count, _TASK))
    run_tasks(lambda part, thread: task(*parts[part], thread), len(parts), threads)


def _struct(*members: Array | float | None) -> Array:
    """A C struct of doubles, int64 values and pointers. It does not keep the arrays alive."""
    values = [
        address_of(x) if isinstance(x, np.ndarray) else 0 if x is None else x for x in members
    ]
    layout = "".join("d" if isinstance(x, float) else "q" for x in values)
    return np.frombuffer(struct.pack(layout, *values), np.int64).copy()
