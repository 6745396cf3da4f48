import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import Delaunay

import tiga as tg
from tests.visualize.scenes import ABOVE, FRAME, GRAY, SIDE, X, Y, field
from tiga.visualize import Camera, delaunay, heatmap, mesh, particles

CENTRE = SIDE // 2, SIDE // 2
TRIANGLE = np.array([[-6.1, -4.2, 0], [7.3, -2.9, 0], [0.4, 8.1, 0]])
RENDERERS = {
    "particles": particles,
    "delaunay": delaunay,
    "mesh": lambda positions, *values, **options: mesh(positions, [[0, 1, 2]], *values, **options),
}
each_renderer = pytest.mark.parametrize("render", RENDERERS.values(), ids=RENDERERS)


def covered(points, faces, values):
    """The mean value of the triangle under each pixel, by barycentric coordinates."""
    expected, pixels = np.zeros_like(X), np.stack([X, Y, np.ones_like(X)], -1)
    for face in faces:
        weights = pixels @ np.linalg.inv(np.c_[points[face, :2], np.ones(3)])
        expected[(weights > 0).all(-1)] = values[face].mean()
    return expected


@pytest.mark.parametrize("radius", [None, 0.9, 7.5, 1e30])
def test_density_counts_the_discs_on_each_pixel(radius):
    points = np.random.default_rng(0).uniform(-13, 13, (9, 2))
    options = {"point_radius": radius} if radius else {}
    distances = 2 * np.hypot(X[..., None] - points[:, 0], Y[..., None] - points[:, 1])
    drawn = field(particles(points, **FRAME, **GRAY, **options))
    assert_array_equal(drawn, (distances <= (radius or 2)).sum(-1))


def test_a_point_lands_where_perspective_puts_it_in_a_wide_picture():
    options = {"camera": ABOVE, "width": 60, "height": 40, "point_radius": 1e-3}
    drawn = field(particles([[3.1, 1.1, 5], [0, 0, 11], [1e200, 0, 0]], **options, **GRAY))
    assert np.argwhere(drawn).tolist() == [[15, 42]]  # 4.4 pixels up and 12.4 to the right


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0]])
def test_the_nearest_particle_with_a_finite_value_shows(order):
    points = np.array([[0, 0, 1], [0, 0, 2], [0, 0, 3], [0, 0, 4]])
    values = np.array([7, 3, np.nan, np.inf])
    assert field(particles(points[order], values[order], **FRAME, **GRAY))[CENTRE] == 3


def test_no_particles_and_no_faces_are_a_blank_picture():
    assert not field(particles(np.zeros((0, 3)), **FRAME, **GRAY)).any()
    assert not field(mesh(TRIANGLE, np.zeros((0, 3), int), **FRAME, **GRAY)).any()


@pytest.mark.parametrize("seed", range(3))
def test_triangles_cover_their_pixels_with_their_mean(seed):
    random = np.random.default_rng(seed)
    points, values = random.uniform(-14, 14, (30, 2)), random.uniform(1, 9, 30)
    faces = random.integers(10, size=(12, 3)) + np.array([0, 10, 20])
    drawn = field(mesh(points, faces, values, **FRAME, **GRAY))
    assert_allclose(drawn, covered(points, faces, values), atol=1e-6)
    drawn = field(delaunay(points, values, **FRAME, **GRAY))
    assert_allclose(drawn, covered(points, Delaunay(points).simplices, values), atol=1e-6)


@pytest.mark.parametrize("step", [0.25, 0.5, 1.5])
def test_shared_edges_through_pixel_centres_leave_no_holes(step):
    grid = np.mgrid[-11.25:12:step, -11.25:12:step].reshape(2, -1).T
    assert (field(delaunay(grid, **FRAME, **GRAY)) == 1).all()


@pytest.mark.parametrize("faces", [[[0, 1, 2], [3, 4, 5]], [[5, 4, 3], [2, 1, 0]]])
def test_the_nearer_triangle_hides_the_other(faces):
    points, values = np.r_[TRIANGLE, TRIANGLE / 4 + [0, 0, 2]], [2, 2, 2, 8, 8, 8]
    above = field(mesh(points, faces, values, **FRAME, **GRAY))
    assert (above[CENTRE], set(above.flat)) == (8, {0, 2, 8})
    below = field(mesh(points, faces, values, **FRAME | {"camera": (-90, 0)}, **GRAY))
    assert set(below.flat) == {0, 2}


@pytest.mark.parametrize("name", ["mesh", "delaunay"])
def test_values_that_are_not_finite_are_left_out(name):
    assert field(RENDERERS[name](TRIANGLE, [2, np.nan, 6], **FRAME, **GRAY))[CENTRE] == 4
    assert not field(RENDERERS[name](TRIANGLE, [np.inf, np.nan, -np.inf], **FRAME, **GRAY)).any()


def test_a_triangle_with_a_corner_behind_the_camera_is_left_out():
    points = np.r_[TRIANGLE, [[1, 1, 12]]]
    expected = covered(points, [[0, 1, 2]], np.ones(3))
    assert_array_equal(field(mesh(points, [[0, 1, 2], [0, 1, 3]], **FRAME, **GRAY)), expected)
    assert_array_equal(field(delaunay(points[::-1], **FRAME, **GRAY)), expected)


def test_points_in_space_are_triangulated_as_the_camera_sees_them():
    wall = TRIANGLE[:, [0, 2, 1]]  # from above, a line
    front = Camera((0, -10, 0), (0, 0, 0), fov=90)
    drawn = field(delaunay(wall, **FRAME | {"camera": front}, **GRAY))
    assert_array_equal(drawn, covered(TRIANGLE, [[0, 1, 2]], np.ones(3)))


def test_map_coordinates_keep_their_triangles():
    points, values = np.split(np.random.default_rng(0).random((50, 3)), [2], axis=1)
    near, far = (
        field(delaunay(points + at, values, width=50, height=50, **GRAY)) for at in (0, 1e7)
    )
    assert_array_equal(near, far)


@pytest.mark.parametrize("name", ["mesh", "delaunay"])
@pytest.mark.parametrize("reach", [6.25, 1e9])
def test_a_wireframe_is_the_edges(name, reach):
    corner = [[-4.25, -4.25], [reach, -4.25], [-4.25, reach]]
    drawn = field(RENDERERS[name](corner, wireframe=True, **FRAME, **GRAY))
    lines = (X == -4.25) | (Y == -4.25) | (reach - 4.25 == X + Y)
    edges = lines & (np.minimum(X, Y) >= -4.25) & (reach >= np.maximum(X, Y))
    assert not drawn[~edges].any()
    assert drawn.sum() >= edges.sum() - 3  # a line stops short of its last pixel


@each_renderer
def test_the_defaults_are_a_lazy_heatmap_of_the_fields_range(render):
    raster = render(TRIANGLE[:, :2], [3, 4, 8])
    assert (raster.width, raster.height, raster.execution) == (512, 512, None)
    drawn = field(render(TRIANGLE[:, :2], [3, 4, 8], camera=Camera.auto(TRIANGLE[:, :2]), **GRAY))
    expected = heatmap(tg.from_numpy(drawn), vmax=drawn.max())
    assert_allclose(raster.to_numpy(), expected.to_numpy(), atol=1e-9)


@each_renderer
def test_colours_and_angles(render):
    options = {"low": (0, 0, 1), "high": (1, 0, 0), "width": 64, "height": 64}
    image = render(TRIANGLE, camera=(50, 10), **options).to_numpy()
    assert np.unique(image.reshape(-1, 3), axis=0).tolist() == [[0, 0, 1], [1, 0, 0]]
    camera = Camera.from_angles(50, 10, positions=TRIANGLE)
    assert_array_equal(render(TRIANGLE, camera=camera, **options).to_numpy(), image)


def test_an_upright_picture_holds_a_wide_subject():
    drawn = field(particles([[-5, 0], [5, 0]], width=20, height=90, point_radius=0.1, **GRAY))
    assert drawn.sum() == 2


@pytest.mark.parametrize(
    "convert",
    [
        tg.from_numpy,
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_any_kind_of_array(convert):
    arrays = TRIANGLE.round(), np.array([[0, 1, 2]]), np.array([1.0, 2, 6])
    expected = field(mesh(*arrays, **FRAME, **GRAY))  # some pixels lie exactly on an edge
    assert expected[CENTRE] == 3
    assert_array_equal(field(mesh(*map(convert, arrays), **FRAME, **GRAY)), expected)


@each_renderer
@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([np.zeros((3, 4))], {}, r"\(N, 2\) or \(N, 3\)"),
        ([[[0, 0], [1, np.nan], [0, 1]]], {}, r"positions\[1, 1\] is nan"),
        ([TRIANGLE, [1, 2]], {}, r"values must have shape \(3,\)"),
        ([TRIANGLE], {"width": 0}, "width must be a positive integer"),
        ([TRIANGLE], {"height": 2.5}, "height must be a positive integer"),
        ([TRIANGLE], {"camera": "top"}, "camera must be"),
        ([TRIANGLE], {"camera": (1, 2, 3)}, "camera must be"),
        ([TRIANGLE], {"vmin": 2, "vmax": 1}, "less than vmax"),
    ],
)
def test_bad_arguments(render, arrays, options, message):
    with pytest.raises(ValueError, match=message):
        render(*arrays, **options)


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: particles(TRIANGLE, point_radius=0), ValueError, "point_radius"),
        (lambda: particles(np.zeros((0, 2))), ValueError, "empty"),
        (lambda: particles(TRIANGLE * 1j), TypeError, "real numbers"),
        (
            lambda: mesh(TRIANGLE, [[0, 1, 3]]),
            ValueError,
            r"range \[0, 3\), but faces\[0, 2\] is 3",
        ),
        (lambda: mesh(TRIANGLE, [[0, 1, -1]]), ValueError, "range"),
        (lambda: mesh(TRIANGLE, [[0, 1, 1.5]]), ValueError, "indices"),
        (lambda: mesh(TRIANGLE, [[0, 1, 2, 0]]), ValueError, "triangles"),
        (lambda: delaunay(TRIANGLE[:2, :2]), ValueError, "needs 3 points"),
        (lambda: delaunay([[0, 0], [1, 1], [2, 2]]), ValueError, "one line"),
    ],
)
def test_bad_geometry(draw, error, message):
    with pytest.raises(error, match=message):
        draw()
