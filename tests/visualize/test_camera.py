import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tiga.visualize import Camera

CUBE = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
FIT = 1 / math.sin(math.radians(22.5))  # the distance from which a unit sphere fills the view


def offset(camera):
    return np.subtract(camera.position, camera.target)


def test_where_points_project():
    camera = Camera([0, -4, 0], np.zeros(3))
    assert camera == Camera((0, -4, 0), (0, 0, 0), fov=45.0, up=(0, 0, 1))
    points = np.array([[0, 0, 0], [1, 0, 2], [1, 4, 2], [0, -5, 0], [1, -4, 0]])
    ndc, depth, visible = camera.world_to_ndc(points)
    half = 4 * math.tan(math.radians(22.5))
    assert_allclose(ndc[:3] * half, [[0, 0], [1, 2], [0.5, 1]])
    assert_allclose(depth, [4, 4, 8, -1, 0])
    assert visible.tolist() == [True, True, True, False, False]
    assert np.isfinite(ndc).all()


@pytest.mark.parametrize(
    ("position", "up", "top"),
    [((0, 0, 1), (0, 0, 1), (0, 1, 0)), ((0, 1, 0), (0, 3, 0), (0, 0, 1))],
)
def test_looking_along_up(position, up, top):
    ndc, _, _ = Camera(position, (0, 0, 0), 90, up).world_to_ndc([top])
    assert_allclose(ndc, [[0, 1]], atol=1e-12)


def test_a_plane_is_seen_from_above_with_y_up():
    points = [[2, 5], [8, 5], [5, 6], [5, 4]]
    camera = Camera.auto(points)
    assert_allclose([camera.target, offset(camera)], [[5, 5, 0], [0, 0, 1.2 * 3 * FIT]])
    assert np.sign(camera.world_to_ndc(points)[0]).tolist() == [[-1, 0], [1, 0], [0, 1], [0, -1]]
    assert_allclose(offset(Camera.auto(points, fov=60, margin=2)), [0, 0, 12])


def test_a_slab_is_seen_from_its_flat_side():
    turn, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))
    direction = offset(Camera.auto(CUBE * [3, 0.2, 2] @ turn + 7))
    assert_allclose(np.cross(direction, turn[1]), 0, atol=1e-9)


@pytest.mark.parametrize("points", [CUBE, np.random.default_rng(0).random((500, 3)), [[1, 2, 3]]])
def test_a_cloud_without_a_flat_side_is_seen_along_a_diagonal(points):
    direction = offset(Camera.auto(points))
    assert_allclose(direction / np.linalg.norm(direction), [3**-0.5] * 3)


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_every_point_is_in_the_picture(size):
    points = size * np.random.default_rng(1).exponential(size=(200, 3))
    for camera in (Camera.auto(points, margin=1), Camera.from_angles(-70, 200, positions=points)):
        ndc, _, visible = camera.world_to_ndc(points)
        assert visible.all()
        assert 0.4 < abs(ndc).max() <= 1


def test_angles():
    default = Camera.from_angles()
    assert (default.target, default.fov) == ((0, 0, 0), 45)
    assert_allclose(default.position, 1.2 * FIT * np.array([3**0.5 / 4, -0.75, 0.5]))
    placed = Camera.from_angles(0, 90, positions=CUBE + 1, distance=5, fov=30)
    assert_allclose([*placed.position, placed.fov], [1, 6, 1, 30])


@pytest.mark.parametrize("pole", [90, -90])
def test_the_picture_does_not_jump_at_a_pole(pole):
    at, near = (Camera.from_angles(pole * share, 20).world_to_ndc(CUBE) for share in (1, 0.99999))
    assert_allclose(at[0], near[0], atol=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Camera((1, 1, 1), (1, 1, 1)), "must differ"),
        (lambda: Camera((1, 1), (0, 0, 0)), "position must have shape"),
        (lambda: Camera((1, 1, np.nan), (0, 0, 0)), "finite"),
        (lambda: Camera((1, 1, 1), (0, 0, 0), fov=180), "between 0 and 180"),
        (lambda: Camera((1, 1, 1), (0, 0, 0), up=(0, 0, 0)), "direction"),
        (lambda: Camera.auto(np.zeros((0, 3))), "empty"),
        (lambda: Camera.auto(CUBE, margin=0), "margin must be positive"),
        (lambda: Camera.auto(CUBE, fov=0), "between 0 and 180"),
        (lambda: Camera.from_angles(np.inf), "elevation"),
        (lambda: Camera.from_angles(distance=-1), "distance must be positive"),
        (lambda: Camera.from_angles().world_to_ndc([1, 2, 3]), r"\(N, 3\)"),
    ],
)
def test_bad_cameras(make, message):
    with pytest.raises(ValueError, match=message):
        make()
