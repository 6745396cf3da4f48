"""Gaussians and volumes, which are blended on the host from near to far."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.storage.settings import positive_integer
from tiga.tensors.creation import from_numpy
from tiga.visualize import arguments
from tiga.visualize.camera import CameraLike, View
from tiga.visualize.colors import RGB, Colormap, Colors, color_range
from tiga.visualize.raster import Raster

_SOURCE = Path(__file__).with_suffix(".c")
_UNIT_CUBE = np.array(list(itertools.product((0.0, 1.0), repeat=3)))


def gaussians(
    positions: Any,
    colors: Any,
    scales: Any,
    *,
    rotations: Any = None,
    opacities: Any = None,
    camera: CameraLike = "auto",
    width: int = 512,
    height: int = 512,
    cutoff: float = 3.0,
    background: RGB = (0, 0, 0),
) -> Raster:
    """Gaussians in space, each projected to an ellipse that ends at `cutoff` standard deviations.

    `scales` are standard deviations, (N,) or (N, 3), along axes that the (w, x, y, z) quaternions
    `rotations` turn. Those behind the camera, under a pixel across or fainter than 1/255 are
    left out.
    """
    points = arguments.points(positions)
    count = len(points)
    rgb = arguments.fractions(colors, "colors", (count, 3))
    alphas = arguments.fractions(
        np.ones(count) if opacities is None else opacities, "opacities", (count,)
    )
    axes = _principal_axes(scales, rotations, count)
    reach = np.full(count, arguments.positive(cutoff, "cutoff"))
    behind = arguments.fractions(background, "background", (3,))
    view = View(camera, points, width, height)

    centres, depths, visible = view.project(points)
    spread = _jacobians(view, centres, np.where(visible, depths, 1)) @ axes
    (xx, xy), (_, yy) = np.einsum("nik,njk->ijn", spread, spread)
    longest = np.sqrt((xx + yy) / 2 + np.hypot((xx - yy) / 2, xy))
    shown = np.flatnonzero(visible & (2 * reach * longest >= 1))
    splats = np.column_stack([centres, xx, xy, yy, reach, alphas, rgb])
    splats = splats.take(shown[np.argsort(depths[shown], kind="stable")], axis=0)
    light = _no_light(view)
    routine(_SOURCE, "splats")(light, width, height, splats, len(splats))
    return _over(light, behind)


def _principal_axes(scales: Any, rotations: Any, count: int) -> Array:
    """R diag(scales), whose product with its transpose is the covariance."""
    from scipy.spatial.transform import Rotation

    deviations = arguments.finite(scales, "scales", (count,), (count, 3))
    arguments.require_all(deviations > 0, deviations, "scales", "positive")
    turns = np.eye(3)
    if rotations is not None:
        quaternions = arguments.finite(rotations, "rotations", (count, 4))
        arguments.require_all(quaternions.any(axis=1), quaternions, "rotations", "unit quaternions")
        turns = Rotation.from_quat(np.roll(quaternions, -1, axis=1)).as_matrix()
    return turns * (deviations[:, None, None] if deviations.ndim == 1 else deviations[:, None])


def _jacobians(view: View, centres: Array, depths: Array) -> Array:
    """How each centre's pixel moves as the centre moves in space: (N, 2, 3)."""
    # Far outside the picture the linear map would stretch a Gaussian across all of it.
    slopes = np.clip(centres - view.middle, -1.3 * view.middle, 1.3 * view.middle)
    moves = view.focal_length * view.axes[:2] - slopes[:, :, None] * view.axes[2]
    return np.asarray(moves / depths[:, None, None])


def volume(
    density: Any,
    *,
    camera: CameraLike = "auto",
    width: int = 512,
    height: int = 512,
    steps: int = 128,
    cmap: Colors | None = "viridis",
    vmin: float | None = None,
    vmax: float | None = None,
    scale: float = 8.0,
    background: RGB = (0, 0, 0),
) -> Raster:
    """A glowing fog: a grid (X, Y, Z) that fills the unit cube, sampled `steps` times on each ray.

    A step of length dt has the colour of its density, and the opacity 1 - exp(-density * scale *
    dt). Where the density is negative or not finite, there is no fog.
    """
    grid = arguments.floats(density, "density")
    if grid.ndim != 3 or not grid.size:
        raise ValueError(f"density must be a grid of shape (X, Y, Z), not {grid.shape}")
    positive_integer(steps, "steps")
    absorption = np.array([arguments.positive(scale, "scale")])
    behind = arguments.fractions(background, "background", (3,))
    view, colormap = View(camera, _UNIT_CUBE, width, height), Colormap.of(cmap)
    low, high = color_range(from_numpy(grid), vmin, vmax)

    stops = np.column_stack([low + colormap.stops * (high - low), colormap.colors])
    eye, shape = np.array(view.camera.position), np.maximum(grid.shape, 2)
    grid = np.ascontiguousarray(np.broadcast_to(np.where(np.isfinite(grid), grid, 0), shape))
    light, march = _no_light(view), routine(_SOURCE, "march")
    scene = eye, grid, shape, stops, len(stops), steps, absorption
    run_tasks(
        lambda row, _: march(light[row], view.rays(row), width, *scene), height, thread_count()
    )
    return _over(light, behind)


def _no_light(view: View) -> Array:
    """Red, green and blue so far, and the share of what lies behind that gets through."""
    return np.full((view.height, view.width, 4), (0.0, 0.0, 0.0, 1.0))


def _over(light: Array, background: Array) -> Raster:
    return Raster(from_numpy(light[..., :3]) + from_numpy(light[..., 3:]) * background)
