"""Perspective: where a point lands in the picture, and which ray a pixel sees."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tiga.dtypes import Array
from tiga.storage.settings import positive_integer
from tiga.visualize import arguments

_Y, _Z = (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)
_MARGIN = 1.2
_ISOTROPIC = 0.6  # from this ratio of least to greatest variance, a cloud has no flat side
_NEAREST = 1e-9  # of the distance to the target; anything nearer counts as behind the camera


@dataclass(frozen=True)
class Camera:
    """A perspective camera at `position` that looks at `target`.

    `fov` is the vertical field of view in degrees. A camera that looks along `up` has the y axis
    at the top of its picture, or the z axis if it looks along y.
    """

    position: Sequence[float]
    target: Sequence[float]
    fov: float = 45.0
    up: Sequence[float] = _Z

    def __post_init__(self) -> None:
        for name in ("position", "target", "up"):
            vector = arguments.finite(getattr(self, name), name, (3,))
            object.__setattr__(self, name, tuple(vector.tolist()))
        _half_angle(self.fov)
        if self.position == self.target:
            raise ValueError(f"position and target must differ, but both are {self.target}")
        if not any(self.up):
            raise ValueError("up must be a direction, not (0, 0, 0)")

    @classmethod
    def auto(cls, positions: Any, *, fov: float = 45.0, margin: float = _MARGIN) -> Camera:
        """A camera `margin` times as far away as it takes to see the points' bounding sphere.

        It looks down on a plane, along the axis of least variance at points in space, and along
        a diagonal if they spread alike in all directions.
        """
        points = arguments.some_points(positions)
        target, distance = _framing(points, fov, arguments.positive(margin, "margin"))
        direction = np.array(_Z) if points.shape[1] == 2 else _flat_side(points)
        up = _Y if abs(direction[2]) > 0.9 else _Z
        return cls(target + distance * direction, target, fov, up)

    @classmethod
    def from_angles(
        cls,
        elevation: float = 30.0,
        azimuth: float = -60.0,
        *,
        positions: Any = None,
        distance: float | None = None,
        fov: float = 45.0,
    ) -> Camera:
        """A camera `elevation` degrees above the xy plane and `azimuth` degrees round from x.

        It frames `positions`, or else the unit sphere, unless `distance` is given.
        """
        rise = math.radians(arguments.number(elevation, "elevation"))
        turn = math.radians(arguments.number(azimuth, "azimuth"))
        points = np.zeros((1, 3)) if positions is None else arguments.some_points(positions)
        target, fitting = _framing(points, fov, _MARGIN)
        away = fitting if distance is None else arguments.positive(distance, "distance")
        outward = np.array([math.cos(turn), math.sin(turn), 0])
        direction = math.cos(rise) * outward + math.sin(rise) * np.array(_Z)
        up = -direction[2] * outward if abs(elevation) == 90 else _Z  # no jump at the poles
        return cls(target + away * direction, target, fov, up)

    def world_to_ndc(self, points_xyz: Any) -> tuple[Array, Array, Array]:
        """`(ndc, depth, visible)` of shapes (N, 2), (N,) and (N,).

        `ndc` runs right and up, with y from -1 to 1 across the picture and x on the same scale.
        `depth` is along the line of sight. A point is `visible` if it is in front of the camera;
        the `ndc` of any other means nothing.
        """
        points = arguments.in_space(arguments.points(points_xyz, "points_xyz"))
        local = (points - self.position) @ _axes(self).T
        depth = np.ascontiguousarray(local[:, 2])
        visible = depth > _NEAREST * math.dist(self.position, self.target)
        half_height = np.where(visible, depth, 1) * math.tan(_half_angle(self.fov))
        return local[:, :2] / half_height[:, None], depth, visible


CameraLike = Camera | Literal["auto"] | tuple[float, float]


class View:
    """A camera with a picture. Pixel (x, y) covers x to x + 1 and y to y + 1 from the top left."""

    def __init__(self, camera: CameraLike, subject: Array, width: int, height: int) -> None:
        self.width = positive_integer(width, "width")
        self.height = positive_integer(height, "height")
        self.camera = camera if isinstance(camera, Camera) else self._aimed(camera, subject)
        self.axes = _axes(self.camera) * [[1], [-1], [1]]  # right, down, forward
        self.middle = np.array([width, height]) / 2
        self.focal_length = height / 2 / math.tan(_half_angle(self.camera.fov))  # in pixels

    def _aimed(self, choice: object, subject: Array) -> Camera:
        if isinstance(choice, str) and choice == "auto":
            camera = Camera.auto(subject)
        elif isinstance(choice, tuple | list) and len(choice) == 2:
            camera = Camera.from_angles(*choice, positions=subject)
        else:
            raise ValueError(
                f'camera must be "auto", a Camera or (elevation, azimuth), not {choice!r}'
            )
        if self.width >= self.height:
            return camera
        # In an upright picture it is the width that must hold the subject.
        wider = math.atan(math.tan(_half_angle(camera.fov)) * self.height / self.width)
        return Camera(camera.position, camera.target, 2 * math.degrees(wider), camera.up)

    def project(self, points: Array) -> tuple[Array, Array, Array]:
        """As `Camera.world_to_ndc`, in pixels."""
        ndc, depth, visible = self.camera.world_to_ndc(points)
        return self.middle + ndc * [self.height / 2, -self.height / 2], depth, visible

    def rays(self, row: int) -> Array:
        """Unit vectors through the centres of a row's pixels."""
        local = np.full((self.width, 3), self.focal_length)
        local[:, 0] = np.arange(self.width) + 0.5 - self.middle[0]
        local[:, 1] = row + 0.5 - self.middle[1]
        return _unit(local @ self.axes)


def _half_angle(fov: float) -> float:
    if not 0 < arguments.number(fov, "fov") < 180:
        raise ValueError(f"fov must be between 0 and 180 degrees, not {fov}")
    return math.radians(fov) / 2


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def _axes(camera: Camera) -> Array:
    """The rows are right, up and forward."""
    forward = _unit(np.subtract(camera.target, camera.position))
    sides = np.cross(forward, _unit(np.array([camera.up, _Y, _Z])))
    right = _unit(next(side for side in sides if np.linalg.norm(side) > 1e-9))
    return np.array([right, np.cross(right, forward), forward])


def _framing(points: Array, fov: float, margin: float) -> tuple[Any, float]:
    """The centre of a bounding sphere, and the distance to look at it from."""
    coordinates = np.ascontiguousarray(arguments.in_space(points).T)  # NumPy is slow on short rows
    centre = (coordinates.min(axis=1) + coordinates.max(axis=1)) / 2
    radius = math.sqrt(np.square(coordinates - centre[:, None]).sum(axis=0).max()) or 1
    return centre, margin * radius / math.sin(_half_angle(fov))


def _flat_side(points: Array) -> Array:
    variances, axes = np.linalg.eigh(np.cov(points.T, bias=True))
    if variances[0] >= _ISOTROPIC * variances[2]:
        return _unit(np.ones(3))
    thinnest = axes[:, 0]
    return np.asarray(thinnest * np.sign(thinnest[abs(thinnest).argmax()]))
