"""Tensors that PyG makes only to scatter them, to scatter into them, or to add loops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tiga.pyg import expressions as ex
from tiga.pyg.dispatch import Rule, rule
from tiga.pyg.tensors import Deferred, tag_of
from tiga.tensors.creation import arange


def _filled(fill: Any, lengths: Sequence[Any], dtype: torch.dtype, device: Any) -> Deferred:
    shape = tuple(lengths[0] if len(lengths) == 1 and isinstance(lengths[0], Sequence) else lengths)
    make = partial(ex.filled, shape, fill, dtype, device := torch.device(device))
    return Deferred.of(("filled", fill), make, shape, dtype, device)


def _node_range(count: int, device: Any, shape: Sequence[int] | None = None) -> Deferred:
    """`arange(count)`, perhaps as each row of a matrix."""
    shape, device = shape or (count,), torch.device(device)

    def make() -> torch.Tensor:
        numbers = ex.in_torch(arange(count, device=ex.native_device(device)))
        return numbers if len(shape) == 1 else numbers.repeat(shape[0], 1)

    return Deferred.of(("range", count), make, shape, torch.int64, device)


def _new(
    fill: Any, x: Any, *lengths: Any, dtype: Any = None, device: Any = None, **more: Any
) -> Any:
    return None if more else _filled(fill, lengths, dtype or x.dtype, device or x.device)


rule("new_zeros")(partial(_new, 0))
rule("new_ones")(partial(_new, 1))


@rule("new_full")
def _new_full(x: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    return _new(fill_value, x, size, **options) if isinstance(fill_value, int | float) else None


@rule("view")
def _range_as_row(x: Any, *shape: Any, **options: Any) -> Any:
    is_whole = tag_of(x)[0] == "range" and x.ndim == 1 and shape == (1, -1)
    return _node_range(len(x), x.device, (1, len(x))) if is_whole else None


@rule("repeat")
def _range_as_loops(x: Any, *times: Any, **options: Any) -> Any:
    is_loops = tag_of(x)[0] == "range" and x.shape[:-1] in ((), (1,)) and times == (2, 1)
    return _node_range(x.shape[-1], x.device, (2, x.shape[-1])) if is_loops else None


def _constant(fill: int, *lengths: Any, dtype: Any = None, device: Any = None, **more: Any) -> Any:
    dtype, device = dtype or torch.get_default_dtype(), device or torch.get_default_device()
    return None if more else _filled(fill, lengths, dtype, device)


def _arange(*bounds: Any, device: Any = None, **more: Any) -> Any:
    if more or list(map(type, bounds)) != [int, int] or not bounds[0] == 0 <= bounds[1]:
        return None
    return _node_range(bounds[1], device or torch.get_default_device())


FUNCTIONS: dict[Any, Rule] = {
    torch.zeros: partial(_constant, 0),
    torch.ones: partial(_constant, 1),
    torch.arange: _arange,
}
"""Those that take no tensor, and so are seen only inside a converted layer."""
