"""A stripe whose rows are sorted by degree: they are folded in their places, and finished in their
own order. Only the states and the fields that folding reads are moved, and no kernel knows of it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tiga.compiler.kernel import DST, Kernel
from tiga.dtypes import Array
from tiga.kernels.runner import PACKED, SHARES, Page, tile_state_dtypes
from tiga.paging.passes.memory import PassMemory
from tiga.paging.planning.plan import BufferSpec
from tiga.paging.topology.row_order import ORDER_HEADER, to_places, to_rows
from tiga.storage.files.direct import ALIGNMENT


def sorting_buffers(kernel: Kernel) -> list[BufferSpec]:
    fields = [(name, kernel.inputs[name]) for name in kernel.folded_row_inputs]
    states = enumerate(zip(kernel.states, tile_state_dtypes(kernel), strict=True))
    return [
        BufferSpec("order", DST, (), PACKED, ORDER_HEADER + ALIGNMENT),
        *(BufferSpec(("sorted field", name), DST, x.shape, x.dtype) for name, x in fields),
        *(BufferSpec(("sorted state", i), DST, x.shape, dtype) for i, (x, dtype) in states),
    ]


def page_to_fold(page: Page, order: Array, memory: PassMemory, slot: int) -> Page:
    """By place, with all the edges. It finishes no row."""
    assert page.tile
    inputs, buffers = list(page.inputs), memory.buffers
    for name in memory.plan.workload.kernel.folded_row_inputs:
        inputs[name] = to_places(order, inputs[name], buffers["sorted field", name][slot])
    states = [buffers["sorted state", index][slot] for index in range(len(page.tile.states))]
    return replace(page, inputs=inputs, tile=page.tile._replace(states=states, closes=False))


def page_to_finish(page: Page, order: Array, folded: Page) -> Page:
    """By row, with the folded states and no edges."""
    assert page.tile and folded.tile
    for by_place, by_row in zip(folded.tile.states, page.tile.states, strict=True):
        to_rows(order, page.rows, by_place, by_row)
    shares = np.arange(SHARES + 1) * page.rows // SHARES
    tile = page.tile._replace(bounds=page.tile.bounds[:1], shares=shares, opens=False)
    return replace(folded, inputs=page.inputs, tile=tile)
