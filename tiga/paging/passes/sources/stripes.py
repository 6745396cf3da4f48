"""The states of a stripe: rows that take their edges block by block, and so all wait at once."""

from __future__ import annotations

from functools import lru_cache

from tiga.compiler.kernel import DST, Kernel
from tiga.dtypes import Array
from tiga.kernels.runner import Page, tile_state_dtypes
from tiga.paging.passes.memory import PassMemory
from tiga.paging.planning.plan import BufferSpec


def state_buffers(kernel: Kernel) -> list[BufferSpec]:
    """For the states that cannot wait in the memory of a result."""
    forms = zip(kernel.states, tile_state_dtypes(kernel), _results_to_wait_in(kernel), strict=True)
    return [
        BufferSpec(("state", index), DST, state.shape, dtype)
        for index, (state, dtype, result) in enumerate(forms)
        if result is None
    ]


def state_bytes(kernel: Kernel) -> int:
    return sum(buffer.row_bytes for buffer in state_buffers(kernel))


def states_of(page: Page, slot: int, memory: PassMemory) -> list[Array]:
    return [
        memory.buffers["state", index][slot] if result is None else page.outputs[result]
        for index, result in enumerate(_results_to_wait_in(memory.plan.workload.kernel))
    ]


@lru_cache(maxsize=16)  # each stripe asks
def _results_to_wait_in(kernel: Kernel) -> list[int | None]:
    """For each state, a row output of its shape and type, if one is left."""
    free = {index: (x.shape, x.dtype) for index, x in enumerate(kernel.row_outputs)}
    found = []
    for state, dtype in zip(kernel.states, tile_state_dtypes(kernel), strict=True):
        found.append(next((i for i, form in free.items() if form == (state.shape, dtype)), None))
        free = {index: form for index, form in free.items() if index != found[-1]}
    return found
