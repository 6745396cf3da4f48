import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RegularGridInterpolator

import tiga as tg
from tests.visualize.scenes import FRAME, X, Y
from tiga.visualize import Camera, gaussians, volume

RED, GREEN, BLUE = np.eye(3)
WHITE = {"cmap": [(1, 1, 1), (1, 1, 1)]}


def bell(dx, dy, covariance, opacity=1.0, cutoff=3):
    offsets = np.stack([dx, dy], -1)
    squared = (offsets @ np.linalg.inv(covariance) * offsets).sum(-1)
    alpha = opacity * np.exp(-squared / 2)
    return alpha * (squared <= cutoff**2) * (alpha >= 1 / 255)


def alpha(position, scale, **options):
    return gaussians([position], [RED], [scale], **FRAME, **options).to_numpy()[..., 0]


def test_a_round_gaussian_ends_at_the_cutoff_or_where_it_fades():
    covariance = 4 * np.eye(2)
    assert_allclose(alpha((0, 0, 0), 2), bell(X, Y, covariance), atol=1e-12)
    assert_allclose(alpha((0, 0, 5), 1, cutoff=1), bell(X, Y, covariance, cutoff=1), atol=1e-12)
    faint = alpha((0, 0, 0), 2, opacities=[0.05], cutoff=9)
    assert_allclose(faint, bell(X, Y, covariance, 0.05, 9), atol=1e-12)


@pytest.mark.parametrize("length", [1, 7])
def test_the_covariance_goes_through_the_jacobian_of_the_perspective(length):
    centre, scales, angle = np.array([3.0, -2, 2]), np.array([2, 0.5, 1.5]), 0.6
    cos, sin = math.cos(angle), math.sin(angle)
    axes = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) * scales

    def on_the_plane(point):
        return point[:2] * 10 / (10 - point[2])

    x, y = on_the_plane(centre)
    spread = np.transpose([on_the_plane(centre + 1e-7 * axis) - (x, y) for axis in axes.T]) / 1e-7
    about_z = length * np.array([[math.cos(angle / 2), 0, 0, math.sin(angle / 2)]])
    drawn = alpha(centre, scales, rotations=about_z)
    assert_allclose(drawn, bell(X - x, Y - y, spread @ spread.T), atol=1e-6)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_gaussians_blend_from_near_to_far(order):
    arrays = [[0, 0, 5], [0, 0, 0]], [RED, GREEN], [1, 3], [0.6, 0.8]
    *shapes, opacities = (np.array(each)[order] for each in arrays)
    image = gaussians(*shapes, opacities=opacities, background=BLUE, **FRAME).to_numpy()
    near, far = bell(X, Y, 4 * np.eye(2), 0.6), bell(X, Y, 9 * np.eye(2), 0.8)
    expected = np.stack([near, (1 - near) * far, (1 - near) * (1 - far)], -1)
    assert_allclose(image, expected, atol=1e-12)


def test_gaussians_that_are_left_out():
    assert alpha((0.25, 0.25, 0), 0.1).max() == pytest.approx(1)
    assert not alpha((0.25, 0.25, 0), 0.05).any()  # under a pixel across
    assert not alpha((0, 0, 11), 2).any()
    assert not alpha((0, 0, 0), 2, opacities=[1 / 256]).any()
    assert not alpha((0, 0, 0), 2, opacities=[0]).any()
    assert not alpha((30, 0, 9.9), 1).any()  # beside the camera, where the Jacobian blows up


def test_the_defaults_and_the_alias_of_gaussians():
    assert tg.visualize.splats is gaussians
    raster = gaussians([[1, 2, 3]], [GREEN], [0.1])
    assert raster.execution is None
    image = raster.to_numpy()
    assert image.shape == (512, 512, 3)
    assert_allclose([image[256, 256], image[0, 0]], [GREEN, [0, 0, 0]], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colors": [[255, 0, 0]]}, r"colors must be within \[0, 1\]"),
        ({"colors": RED}, "colors must have shape"),
        ({"scales": [0]}, "scales must be positive"),
        ({"scales": [np.inf]}, "scales must be finite"),
        ({"scales": [[1, 1]]}, "scales must have shape"),
        ({"rotations": [[0, 0, 0, 0]]}, "unit quaternions"),
        ({"rotations": [[1, 0, 0]]}, "rotations must have shape"),
        ({"opacities": [np.nan]}, "opacities must be within"),
        ({"cutoff": 0}, "cutoff must be positive"),
        ({"background": (2, 0, 0)}, "background must be within"),
    ],
)
def test_bad_gaussians(options, message):
    with pytest.raises(ValueError, match=message):
        gaussians([[0, 0, 0]], **{"colors": [RED], "scales": [1]} | options)


def along(start, end, density, **options):
    """The colour of the one ray from `start` towards `end`."""
    return volume(density, camera=Camera(start, end), width=1, height=1, **options).to_numpy()[0, 0]


@pytest.mark.parametrize(
    ("start", "end", "length"),
    [
        ((0.5, 0.5, 3), (0.5, 0.5, 0), 1),
        ((-1, -1, -1), (1, 1, 1), math.sqrt(3)),
        ((0.5, 0.25, 0.5), (0.5, 1, 0.5), 0.75),
        ((1.5, 0.5, 3), (1.5, 0.5, 0), 0),
        ((0.5, 0.5, 3), (0.5, 0.5, 4), 0),
    ],
)
@pytest.mark.parametrize(("shape", "steps"), [((3, 4, 5), 128), ((1, 1, 1), 1)])
def test_the_opacity_of_a_uniform_volume(start, end, length, shape, steps):
    color = along(start, end, np.full(shape, 0.2), steps=steps, cmap=[GREEN, RED], background=BLUE)
    through = math.exp(-0.2 * 8 * length)
    assert_allclose(color, [1 - through, 0, through], atol=1e-12)


def test_a_ray_gathers_trilinear_samples_in_order():
    grid = np.random.default_rng(0).uniform(1, 3, (3, 4, 5))
    entry, exit_ = np.array([0, 0.1, 0.9]), np.array([1, 0.8, 0.3])
    places = np.linspace(entry, exit_, 257)[1::2]
    density = RegularGridInterpolator([np.linspace(0, 1, n) for n in grid.shape], grid)(places)
    alphas = 1 - np.exp(-density * 0.7 * math.dist(entry, exit_) / 128)
    weights = alphas * np.cumprod(np.r_[1, 1 - alphas[:-1]])
    for limits in ({}, {"vmin": 1.8, "vmax": 2.2}):
        span = {"vmin": grid.min(), "vmax": grid.max()} | limits
        colors = tg.visualize.heatmap(tg.from_numpy(density[None]), **span).to_numpy()[0]
        drawn = along(2 * entry - exit_, exit_, tg.from_numpy(grid), scale=0.7, **limits)
        assert_allclose(drawn, weights @ colors)


def test_the_grids_axes_are_x_y_z():
    grid = np.zeros((9, 9, 9))
    grid[7, 4, 6] = 1
    front = Camera((0.5, -1.5, 0.5), (0.5, 0.5, 0.5), fov=90)
    image = volume(grid, camera=front, width=97, height=65, **WHITE).to_numpy()[..., 0]
    assert np.unravel_index(image.argmax(), image.shape) == (32 - 4, 48 + 6)


def test_the_whole_cube_is_framed_by_default():
    raster = volume(np.ones((2, 2, 2)), steps=1)
    assert raster.execution is None
    lit = raster.to_numpy().any(-1)
    assert lit.shape == (512, 512)
    assert lit.sum() == lit[9:-9, 9:-9].sum() > 512 * 512 / 4


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
def test_no_fog(value):
    assert_array_equal(along((2, 2, 2), (0, 0, 0), np.full((2, 2, 2), value), background=RED), RED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": np.ones((2, 2))}, r"\(X, Y, Z\)"),
        ({"density": np.ones((2, 0, 2))}, r"\(X, Y, Z\)"),
        ({"steps": 0}, "steps must be a positive integer"),
        ({"steps": True}, "steps must be a positive integer"),
        ({"scale": -1}, "scale must be positive"),
        ({"cmap": "fog"}, "unknown colormap"),
    ],
)
def test_bad_volumes(options, message):
    with pytest.raises(ValueError, match=message):
        volume(**{"density": np.ones((2, 2, 2))} | options)
