"""What users pass, checked, as contiguous arrays on the host."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np

from tiga.dtypes import Array, Shape
from tiga.tensors.operands import is_torch


def _on_host(value: Any, name: str) -> Array:
    if is_torch(value):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value  # NumPy has no bfloat16
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def floats(value: Any, name: str, *shapes: Shape) -> Array:
    """In float64, and of one of `shapes` if any are given."""
    array = np.asarray(_on_host(value, name), np.float64, order="C")
    if shapes and array.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, not {array.shape}"
        )
    return array


def require_all(holds: Array | np.bool_, array: Array, name: str, rule: str) -> None:
    """Names the first element that breaks the rule."""
    if not holds.all():
        place = np.argwhere(~holds)[0].tolist()
        raise ValueError(f"{name} must be {rule}, but {name}{place} is {array[tuple(place)]}")


def finite(value: Any, name: str, *shapes: Shape) -> Array:
    array = floats(value, name, *shapes)
    require_all(np.isfinite(array), array, name, "finite")
    return array


def fractions(value: Any, name: str, *shapes: Shape) -> Array:
    array = floats(value, name, *shapes)
    require_all((array >= 0) & (array <= 1), array, name, "within [0, 1]")
    return array


def number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def positive(value: object, name: str) -> float:
    if (result := number(value, name)) <= 0:
        raise ValueError(f"{name} must be positive, not {value!r}")
    return result


def points(value: Any, name: str = "positions") -> Array:
    array = finite(value, name)
    if array.ndim != 2 or array.shape[1] not in (2, 3):
        raise ValueError(f"{name} must have shape (N, 2) or (N, 3), not {array.shape}")
    return array


def some_points(value: Any) -> Array:
    if not len(array := points(value)):
        raise ValueError("positions is empty; at least one point is needed")
    return array


def in_space(positions: Array) -> Array:
    """Points of the plane lie at z = 0."""
    return positions if positions.shape[1] == 3 else np.pad(positions, ((0, 0), (0, 1)))


def scalars(values: Any, count: int) -> Array:
    """One for each point, all 1 by default. They need not be finite."""
    if values is None:
        return np.ones(count)
    return floats(values, "values", (count,), (count, 1)).reshape(count)


def triangles(faces: Any, vertices: int) -> Array:
    array = _on_host(faces, "faces")
    if array.ndim != 2 or array.shape[1] != 3:
        raise ValueError(f"faces must be triangles, of shape (M, 3), not {array.shape}")
    is_vertex = (array >= 0) & (array < vertices) & (np.floor(array) == array)
    require_all(is_vertex, array, "faces", f"indices in the range [0, {vertices})")
    return np.ascontiguousarray(array, np.int64)
