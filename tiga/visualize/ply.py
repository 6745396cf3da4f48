"""Points and meshes in PLY files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.storage.files.atomic import staged_file
from tiga.storage.files.io import StrPath
from tiga.tensors.creation import from_numpy
from tiga.visualize import arguments, ply_format
from tiga.visualize.colors import RGB, Colors
from tiga.visualize.ply_format import Column
from tiga.visualize.polygons import fans
from tiga.visualize.raster import eight_bit, heatmap


def load_ply(path: StrPath) -> tuple[Array, Array | None, dict[str, Array]]:
    """`(positions, faces, extras)` from a text or binary PLY file.

    Positions are float64 (N, 3). Faces are int64 (M, K), or None if there are none; polygons of
    mixed sizes become triangles. `extras` has each other vertex property, in its declared type.
    """
    data = Path(path).read_bytes()
    try:
        tables = ply_format.parse(data)
        vertex = tables.get("vertex", {})
        positions = _positions(vertex)
        faces = _faces(tables["face"], len(positions)) if "face" in tables else None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    others = (name for name in vertex if name not in ("x", "y", "z"))
    return positions, faces, {name: _by_row(vertex[name]) for name in others}


def _positions(vertex: dict[str, Column]) -> Array:
    if not vertex:
        raise ValueError("the mesh is empty: it has no vertices")
    if any(name not in vertex or vertex[name].sizes is not None for name in "xyz"):
        raise ValueError("its vertices do not have the properties x, y and z")
    return np.stack([vertex[name].values for name in "xyz"], axis=1, dtype=np.float64)


def _faces(face: dict[str, Column], vertices: int) -> Array:
    lists = {
        name: (each.values, each.sizes) for name, each in face.items() if each.sizes is not None
    }
    names = [name for name in lists if name in ("vertex_indices", "vertex_index")] or list(lists)
    if len(names) != 1:
        raise ValueError("its faces have no list named vertex_indices")
    corners, sizes = lists[names[0]]
    if sizes.min() < 3:
        raise ValueError(f"face {sizes.argmin()} has {sizes.min()} corners, and needs 3")
    is_vertex = (corners >= 0) & (corners < vertices) & (np.floor(corners) == corners)
    if len(wrong := corners[~is_vertex]):
        raise ValueError(
            f"the index {wrong[0]} is out of range: there are {vertices} vertices, counted from 0"
        )
    corners = corners.astype(np.int64)
    return corners.reshape(len(sizes), -1) if np.ptp(sizes) == 0 else fans(corners, sizes)


def _by_row(column: Column) -> Array:
    """Lists of one length are a matrix, and others are an array of arrays."""
    values, sizes = column.values.astype(column.declared), column.sizes
    if sizes is None:
        return values
    if np.ptp(sizes) == 0:
        return values.reshape(len(sizes), sizes[0])
    return np.fromiter(np.split(values, np.cumsum(sizes)[:-1]), object)


def export_ply(
    path: StrPath,
    positions: Any,
    *,
    faces: Any = None,
    values: Any = None,
    low: RGB | None = None,
    high: RGB | None = None,
    cmap: Colors | None = None,
) -> Path:
    """Write a binary little-endian PLY file with float32 coordinates, replacing any file there.

    With `values`, a vertex also has `red`, `green` and `blue`, as `heatmap` colours the values'
    range, and the value itself as `scalar_value`.
    """
    points = arguments.in_space(arguments.some_points(positions))
    fits = abs(points) <= np.finfo(np.float32).max
    arguments.require_all(fits, points, "positions", "within the range of float32")
    columns = dict(zip("xyz", points.T.astype("<f4"), strict=True))
    if values is not None:
        scalars = arguments.scalars(values, len(points))
        row = heatmap(
            from_numpy(scalars[None]), vmin=None, vmax=None, low=low, high=high, cmap=cmap
        )
        columns |= zip(("red", "green", "blue"), eight_bit(row.to_numpy()[0]).T, strict=True)
        columns["scalar_value"] = scalars.astype("<f4")
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    for name, column in columns.items():
        header.append(f"property {'uchar' if column.dtype == np.uint8 else 'float'} {name}")
    tables = [_interleaved(*columns.values())]
    if faces is not None:
        triangles = arguments.triangles(faces, len(points))
        header += [f"element face {len(triangles)}", "property list uchar int vertex_indices"]
        sizes = np.full(len(triangles), 3, np.uint8)
        tables.append(_interleaved(sizes, *triangles.T.astype("<i4")))
    with staged_file(path, overwrite=True) as new:
        new.write_bytes(b"".join(["\n".join([*header, "end_header", ""]).encode(), *tables]))
    return Path(path)


def _interleaved(*columns: Array) -> bytes:
    return np.rec.fromarrays(list(columns)).tobytes()
