"""Particles and triangles, drawn on the host into a field of numbers that `heatmap` colours.

The field is zero where nothing is drawn.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.toolchain import routine
from tiga.tensors.creation import from_numpy
from tiga.visualize import arguments
from tiga.visualize.camera import CameraLike, View
from tiga.visualize.colors import RGB, Colors
from tiga.visualize.raster import Raster, heatmap

_SOURCE = Path(__file__).with_suffix(".c")


def particles(
    positions: Any,
    values: Any = None,
    *,
    camera: CameraLike = "auto",
    width: int = 512,
    height: int = 512,
    point_radius: float = 2.0,
    vmin: float | None = None,
    vmax: float | None = None,
    low: RGB | None = None,
    high: RGB | None = None,
    cmap: Colors | None = None,
) -> Raster:
    """Points as discs of `point_radius` pixels, coloured as by `heatmap`.

    A pixel shows the value of the nearest disc on it, or without `values` the number of discs.
    A point whose value is not finite is left out.
    """
    points = arguments.points(positions)
    scalars = arguments.scalars(values, len(points))
    radius = np.array([arguments.positive(point_radius, "point_radius")])
    view = View(camera, points, width, height)
    centres, depths, visible = view.project(points)
    shown = np.flatnonzero(visible & np.isfinite(scalars))
    discs = (each.take(shown, axis=0) for each in (centres, scalars, depths))
    field = np.zeros((height, width))
    nearest = None if values is None else np.full_like(field, np.inf)
    routine(_SOURCE, "discs")(field, width, height, *discs, len(shown), radius, nearest)
    return heatmap(from_numpy(field), vmin=vmin, vmax=vmax, low=low, high=high, cmap=cmap)


def delaunay(
    positions: Any,
    values: Any = None,
    *,
    camera: CameraLike = "auto",
    width: int = 512,
    height: int = 512,
    vmin: float | None = None,
    vmax: float | None = None,
    low: RGB | None = None,
    high: RGB | None = None,
    cmap: Colors | None = None,
    wireframe: bool = False,
) -> Raster:
    """Scattered points as the `mesh` of their Delaunay triangles.

    Points of the plane are triangulated there, and points in space as the camera sees them.
    """
    points = arguments.points(positions)
    scalars = arguments.scalars(values, len(points))
    view = View(camera, points, width, height)
    if points.shape[1] == 2:
        faces = _triangulate(points, "points")
    else:
        pixels, _, visible = view.project(points)
        seen = np.flatnonzero(visible)
        faces = seen[_triangulate(pixels[seen], "points in front of the camera")]
    field = _paint(view, points, faces, scalars, wireframe)
    return heatmap(from_numpy(field), vmin=vmin, vmax=vmax, low=low, high=high, cmap=cmap)


def mesh(
    positions: Any,
    faces: Any,
    values: Any = None,
    *,
    camera: CameraLike = "auto",
    width: int = 512,
    height: int = 512,
    wireframe: bool = False,
    vmin: float | None = None,
    vmax: float | None = None,
    low: RGB | None = None,
    high: RGB | None = None,
    cmap: Colors | None = None,
) -> Raster:
    """Triangles, or their edges, painted from far to near and coloured as by `heatmap`.

    Each has the mean of its corners' finite values. One that has no such value, or has a corner
    behind the camera, is left out.
    """
    points = arguments.points(positions)
    triangles = arguments.triangles(faces, len(points))
    scalars = arguments.scalars(values, len(points))
    field = _paint(View(camera, points, width, height), points, triangles, scalars, wireframe)
    return heatmap(from_numpy(field), vmin=vmin, vmax=vmax, low=low, high=high, cmap=cmap)


def _triangulate(points: Array, what: str) -> Array:
    from scipy.spatial import Delaunay, QhullError

    if len(points) < 3:
        raise ValueError(f"a triangulation needs 3 {what}, and there are {len(points)}")
    try:
        # Far from the origin, as in map coordinates, Qhull would merge close points.
        return np.asarray(Delaunay(points - points.mean(axis=0)).simplices)
    except QhullError:
        raise ValueError(f"the {what} lie on one line, so they have no triangles") from None


def _paint(view: View, points: Array, faces: Array, scalars: Array, wireframe: bool) -> Array:
    pixels, depths, visible = view.project(points)
    known = np.isfinite(scalars)
    faces = faces[visible[faces].all(axis=1) & known[faces].any(axis=1)]
    faces = faces[np.argsort(-depths[faces].sum(axis=1), kind="stable")]
    means = scalars[faces].mean(axis=1, where=known[faces])
    field = np.zeros((view.height, view.width))
    draw = routine(_SOURCE, "outlines" if wireframe else "triangles")
    draw(field, view.width, view.height, pixels.take(faces, axis=0), means, len(faces))
    return field
