"""Matrix products of any size, block by block through BLAS."""

from __future__ import annotations

import numpy as np

from tiga.compiler.ops.reductions import accumulator, widest
from tiga.dtypes import Array, NumpyDType, Shape
from tiga.paging.outputs import Output
from tiga.paging.routines import tall
from tiga.progress import SHARE_ONLY, progress_bar
from tiga.storage import shares
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, front, spans
from tiga.storage.strided import Strided, boxes, view_at, write_box


class _Operand:
    """Hands out blocks that BLAS can take as they are. A transpose stays one."""

    def __init__(self, source: RowSource, block: Shape, dtype: NumpyDType, work: Workspace) -> None:
        self._view = view = Strided.of(source)
        self._by_columns = abs(view.strides[0]) < abs(view.strides[1]) and view.strides[0] != 0
        usable = source.dtype == dtype and min(view.strides) == 1
        self._last: tuple[Shape, Array] | None = None
        keep_free = shares.LEFT_BY_OPERAND(work.manager.available())
        self._array = work.pin_leaving(view.base, keep_free) if usable else None
        if self._array is None:
            work.reserve(view.read_scratch)
            self._buffer = work.array(block, dtype)

    def block(self, corner: Shape, extent: Shape) -> Array:
        if self._array is not None:
            return view_at(self._array, self._view.offset_of(corner), extent, self._view.strides)
        if self._last is None or self._last[0] != corner:
            buffer = self._buffer
            block = front(buffer, extent[::-1]).T if self._by_columns else front(buffer, extent)
            self._view.read_box(corner, block)
            self._last = corner, block
        return self._last[1]


def matmul(a: RowSource, b: RowSource, output: Output) -> None:
    if product := tall.Product.of(a, b):
        product.store(output)
    elif not tall.sum_over_rows(a, b, output):
        _by_blocks(a, b, output)


def _by_blocks(a: RowSource, b: RowSource, output: Output) -> None:
    memory, dtype = current_scope().memory, accumulator(a.dtype)
    (rows, inner), columns = a.shape, b.shape[1]
    room = shares.MATMUL_BLOCKS(memory.available() - output.bytes_to_hold) // dtype.itemsize
    sizes = [rows, inner, columns]
    while (sizes[0] + sizes[2]) * sizes[1] + 3 * sizes[0] * sizes[2] > room and max(sizes) > 1:
        largest = sizes.index(max(sizes))
        sizes[largest] = -(-sizes[largest] // 2)
    m, k, n = sizes
    sink = output.open(in_order=n == columns)
    bar = progress_bar("matmul", total=rows * inner * columns, bar_format=SHARE_ONLY)
    with (
        memory.workspace("a block of a matrix product") as work,
        np.errstate(all="ignore"),
        bar as advance,
    ):
        product = work.array((m, n), dtype)
        sums = work.array((m, n), widest(dtype)) if k < inner else product
        rounded = work.array((m, n), a.dtype) if dtype != a.dtype else product
        left, right = _Operand(a, (m, k), dtype, work), _Operand(b, (k, n), dtype, work)
        for (i, j), extent in boxes(output.shape, (m, n)):
            block, total = front(product, extent), front(sums, extent)
            for begin, end in spans(inner, k):
                blocks = (
                    left.block((i, begin), (extent[0], end - begin)),
                    right.block((begin, j), (end - begin, extent[1])),
                )
                np.matmul(*blocks, out=block)
                advance(block.size * (end - begin))
                if k < inner:
                    np.add(total if begin else 0, block, out=total)
            if total.dtype != a.dtype:
                front(rounded, extent)[...] = total
                total = front(rounded, extent)
            write_box(sink, output.shape, (i, j), total)
