"""The size of the tile that a program of a GPU kernel works on."""

from __future__ import annotations

from dataclasses import dataclass

from tiga.compiler.kernel import Kernel
from tiga.kernels.runner import BAND_ROWS, Layout
from tiga.kernels.triton.products import SHORTEST, dots, outer_products

_ELEMENTS_PER_WARP = 512  # four 16-byte loads of float32 in flight for each thread
_MOST_ROWS_PER_WARP = 256
_MOST_EDGES_PER_WARP = 64  # each also takes registers for its 64-bit addresses
_MOST_LANES = 8
_MOST_WARPS = 8
_PRODUCT_ELEMENTS = 4096  # in a tile whose edges share each slab of a matrix
_WIDE_PROGRAM = 4  # warps


@dataclass(frozen=True)
class Geometry:
    """Each of `rows` rows takes `lanes` edges at a step, and keeps a state for each lane."""

    rows: int
    lanes: int
    warps: int


def prunes(kernel: Kernel, layout: Layout) -> bool:
    return kernel.pruning is not None and layout is Layout.BAND


def choose_geometry(kernel: Kernel, layout: Layout, width: int) -> Geometry:
    """For a kernel whose widest value has `width` elements, a power of two.

    Only `lanes` affects the order in which a row is folded. It depends on neither the page nor
    the user's sizes, so the bits of a row do not either.
    """
    most = _MOST_ROWS_PER_WARP if layout is Layout.ROWS else _MOST_EDGES_PER_WARP
    edges, least_warps = _clamped(_ELEMENTS_PER_WARP // width, most), 1
    # The warps of a program wait for its longest row, and for each other at every exchange. One
    # warp is best, unless the rows are all alike or share what they read.
    sums_matrices = any(map(outer_products, kernel.totals))
    if sums_matrices or dots(kernel):
        edges, least_warps = _clamped(_PRODUCT_ELEMENTS // width, most), _WIDE_PROGRAM
        edges = max(edges, SHORTEST * sums_matrices)
    elif layout in (Layout.ROWS, Layout.BAND):
        edges = _clamped(_WIDE_PROGRAM * _ELEMENTS_PER_WARP // width, _WIDE_PROGRAM * most)
    has_lanes = kernel.takes_edges_in_any_order and all(f.kind != "scan" for f in kernel.folds)
    lanes = min(edges, _MOST_LANES) if has_lanes and layout is not Layout.ROWS else 1
    asked = kernel.launch_sizes
    rows = BAND_ROWS if prunes(kernel, layout) else (asked.edges or edges) // lanes
    needed = max(rows * lanes * width // _ELEMENTS_PER_WARP, rows * lanes // most, least_warps)
    return Geometry(rows, lanes, asked.warps or min(needed, _MOST_WARPS))


def _clamped(count: int, most: int) -> int:
    return max(1, min(count, most))
