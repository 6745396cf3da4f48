"""Pictures of 512 by 512 pixels, from arrays of geometry to an array of colours.

Two renderers differ at the edge of each shape, so the check compares each quarter's mean colour.
"""

import math
from functools import partial

import numpy as np

import tiga as tg
from benchmarks.harness import Row

SIDE = 512
RADIUS = 2  # pixels
ENDS = (0.2, 0.3, 0.9), (0.9, 0.8, 0.3)
REACH = 1.02  # the geometry is a square just larger than the picture, which runs from -1 to 1


def _values(points):
    return 0.5 + 0.3 * points[:, 0] + 0.15 * np.sin(3 * points[:, 1])


def _cloud(workload):
    points = np.random.default_rng(0).uniform(-REACH, REACH, (workload.edges, 2))
    return points, _values(points)


def _surface(workload):
    from scipy.spatial import Delaunay

    ticks = np.linspace(-REACH, REACH, math.isqrt(workload.edges // 2) + 2)
    points = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    points += np.random.default_rng(0).normal(0, 1e-3, points.shape)
    return points, Delaunay(points).simplices, _values(points)


def _quarters(image):
    return lambda: image.reshape(2, SIDE // 2, 2, SIDE // 2, 3).mean(axis=(1, 3), dtype=float)


def _ours(render, geometry):
    camera = tg.visualize.Camera((0, 0, 1), (0, 0, 0), fov=90, up=(0, 1, 0))
    options = {"camera": camera, "cmap": ENDS, "vmin": 0, "vmax": 1}
    return lambda: _quarters(render(*geometry, **options).to_numpy())


def _matplotlib(draw):
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.figure import Figure

    def run():
        canvas = FigureCanvasAgg(Figure(figsize=(SIDE / 72, SIDE / 72), dpi=72))
        axes = canvas.figure.add_axes((0, 0, 1, 1), xlim=(-1, 1), ylim=(-1, 1))
        axes.axis("off")
        cmap = LinearSegmentedColormap.from_list("ends", ENDS)
        draw(axes, cmap=cmap, vmin=0, vmax=1, linewidths=0, antialiased=False)
        canvas.draw()
        return _quarters(np.asarray(canvas.buffer_rgba())[..., :3] / 255)

    return run


def particles(workload):
    return _ours(partial(tg.visualize.particles, point_radius=RADIUS), _cloud(workload))


def scatter(workload):
    points, values = _cloud(workload)
    return _matplotlib(
        lambda axes, **style: axes.scatter(*points.T, 4 * RADIUS**2, values, **style)
    )


def mesh(workload):
    return _ours(tg.visualize.mesh, _surface(workload))


def tripcolor(workload):
    points, faces, values = _surface(workload)
    return _matplotlib(
        lambda axes, **style: axes.tripcolor(*points.T, values, triangles=faces, **style)
    )


_row = partial(Row, needs=lambda workload: None, kinds=("512 x 512",))
ROWS = [
    _row("draw-particles", "Matplotlib scatter", particles, scatter, edges=10**6),
    _row("draw-mesh", "Matplotlib tripcolor", mesh, tripcolor, edges=10**5),
]
