"""The pictures of docs/gallery.md. `python -m examples.gallery FOLDER` draws them all."""

import sys
import tempfile
from pathlib import Path

import numpy as np

import tiga as tg
from examples import fem_poisson_2d
from tiga.cli import inspect_main


class Diffuse(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return src.heat - dst.heat

    def node(self, dst, inflow):
        return dst.heat + 0.2 * inflow


def heat(path, side=160, steps=(60, 540)):
    """A hot ring and a hot bar on an insulated plate, after more and more steps."""
    y, x = np.mgrid[: 1 : side * 1j, : 1 : side * 1j]
    ring = abs(np.hypot(x - 0.38, y - 0.4) - 0.2) < 0.06
    bar = (abs(x - 0.8) < 0.06) & (abs(y - 0.65) < 0.22)
    graph, diffuse = tg.Graph.stencil((side, side)), Diffuse()

    def step(heat):
        return diffuse(graph=graph, src={"heat": heat}, dst={"heat": heat})

    plates = [tg.tensor((ring | bar).ravel(), dtype=tg.float32)]
    for count in steps:
        plates.append(tg.repeat(plates[-1], step, iterations=count))
    strip = tg.concat([plate.reshape(side, side) for plate in plates], axis=1)
    tg.visualize.heatmap(strip, cmap="inferno").save(path)
    return [plate.to_numpy() for plate in plates]


def fem(path, cells=20):
    """The solution of Poisson's equation as a surface, beside the same surface's edges."""
    points, triangles = fem_poisson_2d.mesh(cells)
    u = fem_poisson_2d.solution(points, triangles).to_numpy()
    surface = np.column_stack([points, u / 2])
    camera = tg.visualize.Camera(position=(1, -0.9, 1.1), target=(0.5, 0.5, 0.14))
    options = {"camera": camera, "width": 400, "height": 320, "cmap": "magma"}
    views = [
        tg.visualize.mesh(surface, triangles, u + 0.3, wireframe=wireframe, **options).pixels
        for wireframe in (False, True)  # 0.3 sets the rim off from the background, which is 0
    ]
    tg.visualize.Raster(tg.concat(views, axis=1)).save(path)
    return points, u


class Crowding(tg.MessagePassing):
    def edge(self, src, dst, edge, reach):
        return 1 - edge.distance / reach


def particles(path, count=6000, reach=0.08):
    """A spiral of particles, each coloured by how closely its neighbours surround it."""
    random = np.random.default_rng(0)
    radius = random.random(count) ** 0.7
    angle = 5 * radius + np.pi * random.integers(2, size=count) + random.normal(0, 0.3, count)
    positions = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])
    graph = tg.Graph.radius(tg.from_numpy(positions), reach)
    crowding = Crowding()(graph=graph, src={}, dst={}, reach=reach)
    camera = tg.visualize.Camera.auto(positions, margin=1)
    tg.visualize.particles(
        positions, (2 + crowding).log(), camera=camera, width=400, height=400, cmap="magma"
    ).save(path)
    return positions, crowding.to_numpy()


def degrees(path, nodes=50_000, edges=400_000):
    """Links that start anywhere, and end at a few popular nodes far more often than at others."""
    random = np.random.default_rng(0)
    ends = (nodes * random.random((edges, 2)) ** [1, 3]).astype(np.int64)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "links.gfg")
        tg.import_edges([(ends[:, 0], ends[:, 1])], store, num_nodes=nodes)
        return inspect_main([str(store), "--plot", str(path)])  # tiga-inspect links.gfg --plot ...


if __name__ == "__main__":
    for draw in (heat, fem, particles, degrees):
        draw(Path(sys.argv[1] if sys.argv[1:] else ".", f"{draw.__name__}.png"))
