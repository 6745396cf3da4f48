"""Torch modules inside edge functions. Torch is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tiga.extras import require

if TYPE_CHECKING:
    import torch

    from tiga.messages.nn import TracedModule

__all__ = ["trace"]


def trace(
    module: torch.nn.Module, *, block_e: int | None = None, num_warps: int | None = None
) -> TracedModule:
    """Wrap `module` so that an edge function can call it and have it fused into the kernel.

    Its parameters get their gradients from Torch's autograd as usual. On a GPU, each program of
    the kernel takes `block_e` edges at a time with `num_warps` warps. They change no result
    beyond rounding.
    """
    require("torch", "tg.nn.trace")
    from tiga.messages.nn import TracedModule

    return TracedModule(module, block_e, num_warps)
