"""Torch modules inside edge functions."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from tiga.compiler.kernel import LaunchSizes
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import active_trace


class TracedModule(torch.nn.Module):
    """Joins its inputs along the features and applies `module`: eagerly, or inside a kernel.

    A module whose `forward` takes several inputs gets them one by one.
    """

    def __init__(self, module: torch.nn.Module, block_e: int | None, num_warps: int | None) -> None:
        super().__init__()
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"trace takes a torch.nn.Module, not {type(module).__name__}")
        if block_e is not None and not _is_power_of_two(block_e, 16, 1024):
            raise ValueError(f"block_e is a power of two from 16 to 1024, not {block_e!r}")
        if num_warps is not None and not _is_power_of_two(num_warps, 1, 32):
            raise ValueError(f"num_warps is a power of two from 1 to 32, not {num_warps!r}")
        self.module, self.block_e, self.num_warps = module, block_e, num_warps
        parameters = inspect.signature(module.forward).parameters.values()
        self._joins = (
            sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) < 2
        )

    def forward(self, *inputs: Any) -> Any:
        if trace := active_trace.get():
            before = trace.launch_sizes
            trace.launch_sizes = LaunchSizes(
                self.block_e or before.edges, self.num_warps or before.warps
            )
        if not self._joins or (len(inputs) == 1 and not isinstance(inputs[0], Tensor)):
            return self.module(*inputs)
        return self.module(torch.cat([x.unsqueeze(-1) if x.ndim == 1 else x for x in inputs], -1))


def _is_power_of_two(value: object, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high and value.bit_count() == 1
