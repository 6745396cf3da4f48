"""A scene whose geometry can be worked out by hand."""

import numpy as np

import tiga as tg

SIDE = 40
# From 10 above the origin it sees 10 to each side, so a unit of the plane z = 0 is 2 pixels.
ABOVE = tg.visualize.Camera((0, 0, 10), (0, 0, 0), fov=90, up=(0, 1, 0))
FRAME = {"camera": ABOVE, "width": SIDE, "height": SIDE}
GRAY = {"cmap": "gray", "vmin": 0, "vmax": 10}

# Where the centre of each pixel lies on that plane.
X, Y = np.meshgrid((np.arange(SIDE) + 0.5) / 2 - 10, 10 - (np.arange(SIDE) + 0.5) / 2)


def field(raster):
    """The numbers that were drawn with `GRAY`."""
    assert isinstance(raster, tg.visualize.Raster)
    return (10 * raster.to_numpy()[..., 0]).round(6)
