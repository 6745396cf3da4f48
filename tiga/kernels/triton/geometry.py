"""The size of the tile that a program of a GPU kernel works on."""

from __future__ import annotations

from dataclasses import dataclass

from tiga.compiler.kernel import Kernel
from tiga.kernels.runner import BAND_ROWS, Layout
from tiga.kernels.triton.products import outer_products, product

_ELEMENTS_PER_WARP = 512  # four 16-byte loads of float32 in flight for each thread
_MOST_ROWS_PER_WARP = 256
_MOST_EDGES_PER_WARP = 64  # each also takes registers for its 64-bit addresses
_MOST_LANES = 8
_MOST_WARPS = 8
_PRODUCT_EDGES = 32  # that share each slab of a matrix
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
    has_lanes = kernel.takes_edges_in_any_order and all(f.kind != "scan" for f in kernel.folds)
    most = _MOST_ROWS_PER_WARP if layout is Layout.ROWS else _MOST_EDGES_PER_WARP
    per_warp = _clamped(_ELEMENTS_PER_WARP // width, most)
    lanes = min(per_warp, _MOST_LANES) if has_lanes and layout is not Layout.ROWS else 1
    # The warps of a program wait for its longest row, and for each other at every exchange. One
    # warp is best, unless rows are all alike or share what they read.
    edges = per_warp * (_WIDE_PROGRAM if layout in (Layout.ROWS, Layout.BAND) else 1)
    least_warps = 1
    if any(map(product, kernel.nodes)) or any(map(outer_products, kernel.totals)):
        edges, least_warps = max(edges, _PRODUCT_EDGES), _WIDE_PROGRAM
    asked = kernel.launch_sizes
    rows = BAND_ROWS if prunes(kernel, layout) else (asked.edges or edges) // lanes
    needed = max(rows * lanes * width // _ELEMENTS_PER_WARP, rows * lanes // most)
    return Geometry(rows, lanes, asked.warps or max(_clamped(needed, _MOST_WARPS), least_warps))


def _clamped(count: int, most: int) -> int:
    return max(1, min(count, most))
