"""Copying between a tile in memory and a tensor in any tier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiga.dtypes import Shape
from tiga.language.memory import elements, overwrite, writable
from tiga.storage.device.blocks import filled
from tiga.storage.strided import Strided
from tiga.tensors.creation import adopt
from tiga.tensors.operands import integers
from tiga.tensors.tensor import Tensor


def load(tile: Any, tensor: Any, offsets: Sequence[int]) -> None:
    """Fill `tile` from `tensor`, starting at `offsets`. What lies past the tensor's edge is 0."""
    tile, tensor = adopt(tile, "the tile"), adopt(tensor, "the tensor")
    corner, extent = _placed(tile, tensor, offsets)
    source, target = _box(elements(tensor), corner, extent), writable(tile)
    origin = (0,) * tile.ndim
    overwrite(_box(target, origin, extent), source)
    for axis, (inside, length) in enumerate(zip(extent, tile.shape, strict=True)):
        if inside < length:
            margin = (*extent[:axis], length - inside, *tile.shape[axis + 1 :])
            zeros = Strided.of(filled(np.zeros((), target.dtype), margin))
            overwrite(_box(target, (*origin[:axis], inside, *origin[axis + 1 :]), margin), zeros)


def store(tensor: Any, tile: Any, offsets: Sequence[int]) -> None:
    """Write `tile` into `tensor`, starting at `offsets`, as far as the tensor's edge.

    Lazy values that read the tensor are computed first, so they keep their meaning.
    """
    tile, tensor = adopt(tile, "the tile"), adopt(tensor, "the tensor")
    corner, extent = _placed(tile, tensor, offsets)
    source = _box(elements(tile), (0,) * tile.ndim, extent)
    overwrite(_box(writable(tensor), corner, extent), source)


def load_tile(tile: Any, tensor: Any, position: Sequence[int]) -> None:
    """`load`, at a position in the grid of tiles that covers the tensor."""
    load(tile, tensor, _offsets(tile, position))


def store_tile(tensor: Any, tile: Any, position: Sequence[int]) -> None:
    """`store`, at a position in the grid of tiles that covers the tensor."""
    store(tensor, tile, _offsets(tile, position))


def _offsets(tile: Any, position: Sequence[int]) -> Shape:
    position = integers([position])
    lengths = (1,) * len(position) + adopt(tile, "the tile").shape
    return tuple(at * lengths[axis] for axis, at in enumerate(position, -len(position)))


def _placed(tile: Tensor, tensor: Tensor, offsets: Sequence[int]) -> tuple[Shape, Shape]:
    """The tile's corner in the tensor, and its clipped extent along the tensor's last axes."""
    corner = integers([offsets])
    if tile.dtype != tensor.dtype:
        raise TypeError(f"the tile is a {tile.node}, but of a {tensor.node}; use astype")
    if len(corner) != tensor.ndim or tile.ndim > tensor.ndim:
        raise ValueError(
            f"a tile of shape {tile.shape} at {corner} does not match the axes of a {tensor.node}"
        )
    if not all(0 <= at < length for at, length in zip(corner, tensor.shape, strict=True)):
        raise ValueError(f"a tile at {corner} is out of bounds of a {tensor.node}")
    axes = range(-tile.ndim, 0)
    return corner, tuple(min(tile.shape[axis], tensor.shape[axis] - corner[axis]) for axis in axes)


def _box(view: Strided, corner: Shape, extent: Shape) -> Strided:
    strides = view.strides[len(corner) - len(extent) :]
    return Strided(view.base, extent, strides, view.offset_of(corner))
