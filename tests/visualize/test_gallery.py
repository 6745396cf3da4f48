import numpy as np
from numpy.testing import assert_allclose
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist

from examples import fem_poisson_2d, gallery


def size_of_picture(path):
    with Image.open(path) as image:
        assert len(image.getcolors(1 << 24)) > 20
        return image.size


def test_heat(tmp_path):
    start, _, end = gallery.heat(tmp_path / "heat.png", side=30, steps=(2, 5))
    expected = start.reshape(30, 30)
    for _ in range(7):
        expected = expected + 0.2 * ndimage.laplace(expected)
    assert_allclose(end, expected.ravel(), atol=1e-6)
    assert size_of_picture(tmp_path / "heat.png") == (90, 30)


def test_fem(tmp_path):
    points, u = gallery.fem(tmp_path / "fem.png", cells=8)
    assert_allclose(u, fem_poisson_2d.exact(points), atol=0.05)
    assert size_of_picture(tmp_path / "fem.png") == (800, 320)


def test_particles(tmp_path):
    positions, crowding = gallery.particles(tmp_path / "particles.png", count=300, reach=0.2)
    weights = np.maximum(1 - cdist(positions, positions) / 0.2, 0)
    assert_allclose(crowding, weights.sum(axis=1) - 1, atol=1e-9)
    assert size_of_picture(tmp_path / "particles.png") == (400, 400)


def test_degrees(tmp_path, capsys):
    assert gallery.degrees(tmp_path / "degrees.png", nodes=100, edges=800) == 0
    assert "mean 8.00" in capsys.readouterr().out
    assert size_of_picture(tmp_path / "degrees.png") == (1050, 675)
