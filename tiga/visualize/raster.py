"""`Raster`, a picture whose pixels are a lazy tensor, and `heatmap`, which makes one."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.extras import require
from tiga.storage.files.atomic import staged_file
from tiga.storage.files.io import StrPath
from tiga.storage.settings import positive_integer
from tiga.tensors.tensor import Tensor
from tiga.visualize.colors import RGB, Colormap, Colors, color_range


class Raster:
    """An RGB picture, top row first, that is computed when it is looked at.

    `pixels` has shape (height, width, 3), or (height * width, 3), and then a side that is not
    given is 512. A notebook shows a raster that ends a cell.
    """

    def __init__(self, pixels: Tensor, width: int | None = None, height: int | None = None) -> None:
        _check_float_tensor(pixels, "pixels")
        rows, columns = pixels.shape[:2] if pixels.ndim == 3 else (512, 512)
        self.pixels = pixels
        self.width = positive_integer(columns if width is None else width, "width")
        self.height = positive_integer(rows if height is None else height, "height")
        shapes = (self.height, self.width, 3), (self.height * self.width, 3)
        if pixels.shape not in shapes:
            raise ValueError(
                f"pixels must have shape {shapes[0]} or {shapes[1]}, not {pixels.shape}"
            )

    def __repr__(self) -> str:
        return f"Raster(width={self.width}, height={self.height})"

    def realize(self) -> Raster:
        """Compute the pixels now, and keep them."""
        self.pixels.realize()
        return self

    def prepare(self) -> Callable[[], Tensor]:
        """`Tensor.prepare` of the pixels."""
        return self.pixels.prepare()

    @property
    def execution(self) -> dict[str, Any] | None:
        """What ran to compute the pixels, or None if nothing has."""
        return self.pixels.execution

    def mlir(self, *, verify: bool = False) -> str:
        """`Tensor.mlir` of the pixels."""
        return self.pixels.mlir(verify=verify)

    def generated_code(self, kind: str | None = None) -> str | None:
        """`Tensor.generated_code` of the pixels."""
        return self.pixels.generated_code(kind)

    def to_numpy(self, *, clip: bool = True) -> Array:
        """A (height, width, 3) copy. `clip` limits it to [0, 1], and makes NaN black."""
        image = self.pixels.to_numpy().reshape(self.height, self.width, 3)
        return np.fmin(np.fmax(image, 0, out=image), 1, out=image) if clip else image

    def save(self, path: StrPath) -> Path:
        """Write an image in the format that the suffix names, replacing any file there."""
        pillow = require("PIL.Image", "saving a picture")
        kind = pillow.registered_extensions().get(Path(path).suffix.lower())
        if kind not in pillow.SAVE:
            raise ValueError(f"{path} does not end in an image suffix, such as .png or .jpg")
        with staged_file(path, overwrite=True) as new:
            new.write_bytes(self._encoded(kind))
        return Path(path)

    def show(self, **imshow_options: Any) -> None:
        """Open the picture with Matplotlib, whose `imshow` gets the options."""
        pyplot = require("matplotlib.pyplot", "showing a picture")
        pyplot.imshow(self.to_numpy(), **imshow_options)
        pyplot.axis("off")
        pyplot.show()

    def _repr_png_(self) -> bytes:
        return self._encoded("PNG")

    def _encoded(self, kind: str) -> bytes:
        image = require("PIL.Image", "encoding a picture").fromarray(eight_bit(self.to_numpy()))
        image.save(file := io.BytesIO(), kind)
        return file.getvalue()


def eight_bit(colors: Array) -> Array:
    return np.asarray(np.rint(colors * 255), np.uint8)


def heatmap(
    values: Tensor,
    *,
    vmin: float | None = 0.0,
    vmax: float | None = 1.0,
    low: RGB | None = None,
    high: RGB | None = None,
    cmap: Colors | None = None,
) -> Raster:
    """A pixel for each element of a matrix, as one lazy, differentiable tensor expression.

    `cmap` is a name from `colormaps()`, evenly spaced colours or (position, colour) stops; it is
    viridis by default. Without it, `low` and `high` choose a ramp of two colours, which goes on
    past `vmin` and `vmax`. A limit that is None is taken from the finite values.
    """
    _check_float_tensor(values, "values")
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"values must be a matrix with elements, but has shape {values.shape}")
    return Raster(Colormap.of(cmap, low, high)(values, *color_range(values, vmin, vmax)))


def _check_float_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tg.Tensor, not a {type(value).__module__}.{type(value).__name__}; "
            "wrap it with tg.from_torch, tg.from_numpy or tg.tensor"
        )
    if value.dtype.dtype.kind != "f":
        raise TypeError(f"{name} must hold floats, not {value.dtype}; use .astype(tg.float32)")
