"""How each operation that is no kernel is computed within the budget.

A routine takes the node, the values of its arguments and its output.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from tiga.compiler.ir import Node, Op, argument
from tiga.compiler.kernel import BLOCK_EDGES, EDGE, SRC, Fold, Kernel
from tiga.compiler.message import Traversal
from tiga.compiler.ops import indexing, reductions, views
from tiga.compiler.ops.indexing import Segment, check_bounds
from tiga.compiler.ops.reductions import Reduce, widest
from tiga.dtypes import CPU, Array
from tiga.paging.outputs import Output
from tiga.paging.passes.kernel_pass import KernelPass
from tiga.paging.passes.reports import PassReport
from tiga.paging.routines import blas, gathering
from tiga.paging.routines import device as device_routines
from tiga.paging.routines.views import Sources, in_reading_order
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology import relations
from tiga.paging.topology.building import is_in_memory, layout_room, sorted_relation
from tiga.paging.topology.device_sorting import Types, sorted_on
from tiga.paging.topology.relations import INT64, Relation, index_dtype
from tiga.storage import shares
from tiga.storage.device.blocks import is_on
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, Window, front, spans
from tiga.storage.strided import (
    Strided,
    boxes,
    copy_rows,
    copy_tiles,
    page_bytes,
    write_box,
)

_WIDEST_STRIP = 1 << 12  # elements


def _concat(node: Node, parts: Sources, output: Output) -> None:
    lines, memory = math.prod(node.shape[: node.attr]), current_scope().memory
    is_on_device = output.device is not CPU and all(is_on(x, output.device) for x in parts)
    if lines > 1 and node.nbytes // lines <= page_bytes(memory) and not is_on_device:
        _concat_lines(lines, parts, output)
        return
    in_order = lines == 1
    sink, done = output.open(in_order=in_order), 0
    for part in parts:
        if in_order:
            copy_rows(in_reading_order(part), sink, done * math.prod(node.shape[node.attr + 1 :]))
        elif part.size:
            copy_tiles(part, sink, node.shape, views.with_length((0,) * node.ndim, node.attr, done))
        done += part.shape[node.attr]


def _concat_lines(lines: int, parts: Sources, output: Output) -> None:
    """Join short lines in memory, since a part by itself would take a write for each."""
    blocks = [in_reading_order(x).reshape((lines, x.size // lines)) for x in parts if x.size]
    sink, memory = output.open(), current_scope().memory
    width = sum(block.row_size for block in blocks)
    step = max(1, min(lines, 2 * page_bytes(memory) // (width * output.dtype.itemsize)))
    with memory.workspace("concat") as work:
        work.reserve(max(block.read_scratch for block in blocks))
        joined = work.array((step, width), output.dtype)
        buffer = work.array((step, max(block.row_size for block in blocks)), output.dtype)
        for begin, end in spans(lines, step):
            page, done = joined[: end - begin], 0
            for block in blocks:
                page[:, done : done + block.row_size] = block.rows(begin, end, buffer)
                done += block.row_size
            sink.write(begin * width, page)


def _wide_reduction(node: Node, inputs: Sources, output: Output) -> PassReport:
    """A reduction whose rows are too long for a kernel: each element becomes an edge."""
    assert isinstance(node.op, Reduce)
    order = [axis for axis in range(node.ndim) if axis not in node.attr] + list(node.attr)
    (x,) = inputs
    elements = in_reading_order(Strided.of(x).permuted(order)).reshape((x.size,))
    return _fold_rows(
        node.op, elements, EDGE, relations.runs(node.size, x.size // node.size), output
    )


def _matmul(node: Node, inputs: Sources, output: Output) -> None:
    a, b = inputs
    if not device_routines.matmul(a, b, output):
        blas.matmul(a, b, output)


def _gather(node: Node, inputs: Sources, output: Output) -> None:
    x, index = map(in_reading_order, inputs)
    if device_routines.gather(x, index, output):
        return
    memory = current_scope().memory
    if x.row_bytes <= page_bytes(memory) // 2:
        gathering.gather(x, index, output.open)
        return
    sink = output.open()
    with memory.reserve(index.read_scratch, "reading an index"):
        for place in range(index.size):  # each row is many pages by itself
            check_bounds(row := index.rows(place, place + 1), x.shape[0], "gather")
            copy_rows(Window(x, x.shape[1:], row.item() * x.row_size), sink, place * x.row_size)


def _segment(node: Node, inputs: Sources, output: Output) -> PassReport:
    assert isinstance(node.op, Segment)
    x, index = map(in_reading_order, inputs)
    count, memory = index.shape[0], current_scope().memory

    def edges() -> Iterator[tuple[Array, Array]]:
        step = max(1, min(count, page_bytes(memory) // 32))
        with memory.reserve(32 * step + index.read_scratch, "reading an index"):
            for begin, end in spans(count, step):
                segments = index.rows(begin, end)
                check_bounds(segments, node.shape[0], node.op.name)
                yield np.arange(begin, end), segments

    counts, types = (count, node.shape[0]), Types(index_dtype(count), None)
    relation = sorted_on(output.device, None, index, counts, types, node.op.name)
    if relation is None:
        room = layout_room(is_in_memory(index))
        relation = sorted_relation(edges(), (*counts, count), room, with_order=False)
    # A page may have to hold a whole block of edges, so wide rows go strip by strip.
    width = max(1, min(_WIDEST_STRIP, 2 * page_bytes(memory) // BLOCK_EDGES // x.dtype.itemsize))
    if x.row_size <= width:
        return _fold_segments(node.op, x, relation, output)
    rows, sink = Strided.of(x.reshape((count, x.row_size))), output.open(in_order=False)
    for begin, end in spans(x.row_size, width):
        strip = Output((node.shape[0], end - begin), node.dtype, device=output.device)
        report = _fold_segments(node.op, rows.sliced(1, range(begin, end)), relation, strip)
        assert strip.value
        copy_tiles(strip.value, sink, (node.shape[0], x.row_size), (0, begin))
    return report


def _fold_segments(op: Segment, x: RowSource, relation: Relation, output: Output) -> PassReport:
    if gathering.fits_in_memory(x) if output.device is CPU else is_on(x, output.device):
        return _fold_rows(op.reduce, x, SRC, relation, output)
    with current_scope().memory.workspace(op.name) as work:
        grouped = gathering.reordered(x, relation.columns, work)
        return _fold_rows(op.reduce, grouped, EDGE, relation, output)


def _fold_rows(
    reduce: Reduce, values: RowSource, role: str, relation: Relation, output: Output
) -> PassReport:
    value = argument(values.shape[1:], values.dtype, role)
    fold = Fold.of(reduce, value)
    kernel = Kernel((value,), fold.state, folds=(fold,))
    memory, edges = current_scope().memory, Traversal(relation, device=output.device)
    return KernelPass(kernel, relation.num_dst, memory, edges, output.device).run(
        [values], [output]
    )


def _cumsum(node: Node, inputs: Sources, output: Output) -> None:
    """Adds strictly in order and in double precision, so the size of a page changes no bit."""
    (axis, reverse), memory, wide = node.attr, current_scope().memory, widest(node.dtype)
    shape = (math.prod(node.shape[:axis]), node.shape[axis], math.prod(node.shape[axis + 1 :]))
    source = Strided.of(in_reading_order(inputs[0]).reshape(shape))
    tile, room = [1, 1, 1], page_bytes(memory) // wide.itemsize
    for each in (2, 1, 0):
        tile[each] = max(1, min(shape[each], room // math.prod(tile)))
    sink = output.open(in_order=tile[1] == shape[1] or (not reverse and tile[2] == shape[2]))
    with memory.workspace("cumsum") as work, np.errstate(all="ignore"):
        work.reserve(source.read_scratch)
        sums, rounded = work.array(tuple(tile), wide), work.array(tuple(tile), node.dtype)
        carried = work.array((tile[0], tile[2]), wide)
        for (a, c), (outer, inner) in boxes(shape[::2], tile[::2]):
            carry = front(carried, (outer, inner))
            carry[...] = 0
            for begin, end in spans(shape[1], tile[1]):
                corner = (a, shape[1] - end if reverse else begin, c)
                extent = (outer, end - begin, inner)
                source.read_box(corner, front(sums, extent))
                running = front(sums, extent)[:, :: -1 if reverse else 1]
                running[:, 0] += carry
                np.cumsum(running, axis=1, out=running)
                carry[...] = running[:, -1]
                front(rounded, extent)[...] = front(sums, extent)
                write_box(sink, shape, corner, front(rounded, extent))


def _rank(node: Node, inputs: Sources, output: Output) -> None:
    source, memory, k = in_reading_order(inputs[0]), current_scope().memory, node.shape[-1]
    length, sink = source.shape[-1], output.open()
    step = max(1, min(source.size, page_bytes(memory) // 48))
    lines = source.reshape((source.size // length, length))
    with memory.reserve(48 * step + source.read_scratch, "topk"):
        if length <= step:
            for begin, end in spans(lines.shape[0], step // length):
                sink.write(begin * k, indexing.rank.meaning(node, lines.rows(begin, end)).copy())
            return
        elements = source.reshape((source.size,))
        for line in range(lines.shape[0]):
            with Sorter(memory, shares.SORT(memory.available()), [((), INT64)], "topk") as sorter:
                for begin, end in spans(length, step):
                    keys = indexing.rank.keys(
                        node, elements.rows(line * length + begin, line * length + end)
                    )
                    worst = np.partition(keys, k - 1)[k - 1] if k < len(keys) else keys.max()
                    candidates = np.flatnonzero(keys <= worst)
                    sorter.add(keys[candidates], candidates + begin)
                done = 0
                for _, places in sorter.sorted():
                    sink.write(line * k + done, places[: k - done])
                    if (done := done + len(places)) >= k:
                        break


ROUTINES: dict[Op, Callable[[Node, Sources, Output], PassReport | None]] = {
    views.concat: _concat,
    views.transfer: lambda node, x, output: copy_rows(in_reading_order(x[0]), output.open()),
    reductions.cumsum: _cumsum,
    reductions.matmul: _matmul,
    indexing.gather: _gather,
    indexing.rank: _rank,
    **dict.fromkeys((reductions.sum_, reductions.max_, reductions.min_), _wide_reduction),
    **dict.fromkeys((indexing.segment_sum, indexing.segment_max, indexing.segment_min), _segment),
}
