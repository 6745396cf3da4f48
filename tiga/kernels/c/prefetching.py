"""Asking now for the rows of a later edge: waiting for them is most of a kernel's time."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tiga.compiler.kernel import EDGE, SRC, Kernel
from tiga.kernels.runner import ENTRIES_AHEAD, Layout, tile_state_dtypes

_CACHE_LINE = 64
_MOST_LINES = 16  # of one row; the hardware fetches those after them
_LINES_IN_FLIGHT = 256
_FEWEST_EDGES_AHEAD = 8
_STREAM_BYTES_AHEAD = 2048
_ENTRIES_PER_SWEEP = 3  # a cached tile usually has more for each line of its sources
_DENSE_ENTRIES_PER_SWEEP = 4  # and one with dense groups more still
_NEAR_ROWS = 32  # between two entries, on average


def row_prefetches(kernel: Kernel) -> Iterator[str]:
    """The statements for one row of CSR. The hardware does not look far enough ahead."""
    streams = [(f"in{i}", x.nbytes) for i, x in enumerate(kernel.inputs) if x.attr == EDGE]
    for name, nbytes in [("columns", "sizeof *columns")] * kernel.reads_sources + streams:
        yield f"PREFETCH({name}, first * {nbytes} + {_STREAM_BYTES_AHEAD}, TO_L1);"


def packed_prefetches(kernel: Kernel, entries: int, is_dense: bool = False) -> Iterator[str]:
    """The statements for so many packed entries from `first` on.

    They fetch their part of the next frame and of the next block of sources, which is so small
    that it arrives whole during the one before.
    """
    for skip in range(0, 3 * entries, _CACHE_LINE):
        yield f"PREFETCH(next_frame, 3 * first + {skip}, TO_L2);"
    for entry in range(0, entries, _DENSE_ENTRIES_PER_SWEEP if is_dense else _ENTRIES_PER_SWEEP):
        row = f"(mask + 1 + (before + first + {entry}) * sweep)"
        for name, nbytes in _sources(kernel):
            longest = entry and _CACHE_LINE // (entries * nbytes)  # sweep that stays in one line
            guard = f"if (sweep > {longest}) " * bool(longest)
            yield f"{guard}PREFETCH({name}, {row} * {nbytes}, TO_L1);"


def state_prefetches(kernel: Kernel, entries: int) -> Iterator[str]:
    """For so many later packed entries. The states go all the way to L1: each is written at once,
    and a store that misses there holds up those behind it.
    """
    for entry in range(ENTRIES_AHEAD - entries, ENTRIES_AHEAD):
        for name, row, nbytes in _rows_of_a_tile(kernel, f"first + {entry}"):
            yield from (f"PREFETCH({name}, {row} * {nbytes} + {x}, TO_L1);" for x in _lines(nbytes))


def states_are_near(entries: int) -> str:
    """Whether so many later entries have rows so close together that the hardware fetches them."""
    first, last = (f"columns[first + {ENTRIES_AHEAD - back}]" for back in (entries, 1))
    return f"({last} - {first}) >> shift <= {_NEAR_ROWS * entries}"


def prefetches(kernel: Kernel, layout: Layout, column_ahead: str, stop: str) -> Iterator[str]:
    """The statements for one edge. `column_ahead` is the column of the edge called `ahead`.

    The loop's edges lie before `stop`, so how far ahead it may look is known outside it.
    """
    if layout is Layout.BAND or not (sources := _sources(kernel)):
        return
    is_tile = layout is Layout.TILE
    rows = [(name, column_ahead, nbytes) for name, nbytes in sources]
    rows += _rows_of_a_tile(kernel, "ahead") if is_tile else []
    lines = [
        (name, f"{row} * {nbytes} + {at}") for name, row, nbytes in rows for at in _lines(nbytes)
    ]
    distance = max(_FEWEST_EDGES_AHEAD, _LINES_IN_FLIGHT // max(len(lines), 1))
    if is_tile:
        yield f"i64 ahead = edge + {min(distance, ENTRIES_AHEAD)};"
    else:
        yield f"i64 ahead = edge + minimum_i64({distance}, edges - ({stop}));"
    yield from (f"PREFETCH({name}, {offset}, TO_BEST_CACHE);" for name, offset in lines)


def _sources(kernel: Kernel) -> list[tuple[str, int]]:
    return [(f"in{i}", x.nbytes) for i, x in enumerate(kernel.inputs) if x.attr == SRC and x.size]


def _rows_of_a_tile(kernel: Kernel, entry: str) -> list[tuple[str, str, int]]:
    """In a tile, states and edge values are scattered too."""
    states = enumerate(zip(kernel.states, tile_state_dtypes(kernel), strict=True))
    values = [(f"in{i}", x) for i, x in enumerate(kernel.inputs) if x.attr == EDGE]
    values += [(f"out{i}", x) for i, x in enumerate(kernel.edge_outputs, len(kernel.row_outputs))]
    row = f"(i64)(columns[{entry}] >> shift)"
    return [(f"state{i}", row, x.size * dtype.itemsize) for i, (x, dtype) in states] + [
        (name, f"(i64)positions[{entry}]", x.nbytes) for name, x in values
    ]


def _lines(nbytes: int) -> list[int]:
    """A byte in each cache line of a row."""
    may_straddle = math.gcd(nbytes, _CACHE_LINE) < min(nbytes, _CACHE_LINE)
    return [*range(0, nbytes, _CACHE_LINE), *[nbytes - 1] * may_straddle][:_MOST_LINES]
