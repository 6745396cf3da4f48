"""A result that stays in the column panels that it was computed in."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from tiga.dtypes import Array, Shape
from tiga.paging.passes.segments import Segments
from tiga.storage import shares
from tiga.storage.budgets import MiB
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource
from tiga.storage.strided import SMALLEST_GAP

_JOINED_AT_ONCE = 8 * MiB  # more would leave the cache between panels, and less takes more reads


class Panelled(RowSource):
    """Its panels, side by side along `axis`. Joining them while they are read costs a small part of
    writing them out again. A line is all the elements from that axis on.
    """

    def __init__(self, panels: Sequence[Segments], shape: Shape, axis: int) -> None:
        self.shape, self.dtype, self._panels = shape, panels[0].dtype, panels
        self.read_scratch = shares.PANEL_BUFFER(current_scope().memory.available())
        self.grain = len(panels) * SMALLEST_GAP
        self._widths = [math.prod(panel.shape[axis:]) for panel in panels]
        *self._firsts, self._width = accumulate(self._widths, initial=0)

    def read(self, start: int, out: Array) -> None:
        flat, widest = out.reshape(-1, copy=False), max(self._widths)
        while len(flat):
            # What is yet to be filled serves as a buffer, for as long as it is the larger one.
            in_place = len(flat) // (self._width + widest)
            lines = max(in_place, self.read_scratch // (widest * flat.itemsize))
            block, flat = np.split(flat, [self._block_size(start, len(flat), lines)])
            lines = len(block) // self._width
            if lines <= 1:
                for panel, position, columns in self._parts(start, block):
                    panel.read(position, columns)
            else:
                size = lines * widest
                buffer = flat[-size:] if lines <= in_place else np.empty(size, self.dtype)
                for panel, position, columns in self._parts(start, block):
                    panel.read(position, part := buffer[: columns.size].reshape(columns.shape))
                    _whole_rows(columns)[...] = _whole_rows(part)
                del buffer, part  # before the next one is made
            start += len(block)

    def write(self, start: int, values: Array) -> None:
        flat = values.reshape(-1)
        lines = self.read_scratch // (max(self._widths) * flat.itemsize)
        while len(flat):
            block, flat = np.split(flat, [self._block_size(start, len(flat), lines)])
            for panel, position, columns in self._parts(start, block):
                panel.write(position, columns)
            start += len(block)

    def _block_size(self, start: int, left: int, lines: int) -> int:
        """Of at most so many whole lines, or else of a part of one."""
        width = self._width
        if start % width or left < width:
            return min(width - start % width, left)
        most = _JOINED_AT_ONCE // (width * self.dtype.itemsize)
        return width * max(min(lines, most, left // width), 1)

    def _parts(self, start: int, block: Array) -> Iterator[tuple[Segments, int, Array]]:
        """Each panel that has columns of the block, with where they start in it."""
        line, skip = divmod(start, self._width)
        lines = block.reshape(-1, min(len(block), self._width))
        for panel, first, width in zip(self._panels, self._firsts, self._widths, strict=True):
            begin, end = max(first, skip), min(first + width, skip + lines.shape[1])
            if begin < end:
                yield panel, line * width + begin - first, lines[:, begin - skip : end - skip]


def _whole_rows(matrix: Array) -> Array:
    """Each row as one element, which NumPy copies several times as quickly."""
    return matrix.view(f"V{matrix.shape[1] * matrix.itemsize}")
