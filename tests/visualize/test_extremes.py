"""Geometry of any size, anywhere around the picture. `make sanitize` runs this too."""

import numpy as np
import pytest

from tests.visualize.scenes import ABOVE
from tiga.visualize import Camera, gaussians, mesh, particles, volume


@pytest.mark.parametrize("seed", range(20))
def test_colours_stay_in_range(seed):
    random = np.random.default_rng(seed)

    def sizes(*shape):
        return 10.0 ** random.choice([-60, -9, -1, 0, 0, 0, 1, 1, 19, 60], shape)

    points = random.integers(-20, 21, (60, 3)) / 2 * sizes(60, 3)
    faces, values = random.integers(60, size=(60, 3)), random.random(60)
    frame = dict(zip(("width", "height"), random.integers(1, 12, 2), strict=True), camera=ABOVE)
    near_the_cube = Camera(random.integers(-1, 4, 3) / 2, (0.5, 0.5, 0.25))
    for raster in (
        particles(points, values, point_radius=sizes(), **frame),
        particles(points, point_radius=sizes(), **frame),
        mesh(points, faces, values, **frame),
        mesh(points, faces, values, wireframe=True, **frame),
        gaussians(points, random.random((60, 3)), sizes(60, 3), cutoff=sizes(), **frame),
        volume(sizes(*random.integers(1, 4, 3)), steps=5, **frame | {"camera": near_the_cube}),
    ):
        assert abs(raster.to_numpy(clip=False) - 0.5).max() < 0.5 + 1e-9
