"""Colormaps: from a number to a colour, as a tensor expression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tiga.dtypes import Array, float32, float64
from tiga.tensors.creation import tensor
from tiga.tensors.functions import concat, maximum, minimum, where
from tiga.tensors.tensor import Tensor
from tiga.visualize import arguments

RGB = Sequence[float]
Colors = str | Sequence[RGB] | Sequence[tuple[float, RGB]]

# Red, green and blue of Matplotlib's colormaps at eight evenly spaced stops.
_CHANNELS = {
    "viridis": (
        (0.267004, 0.275191, 0.212395, 0.153364, 0.122312, 0.288921, 0.626579, 0.993248),
        (0.004874, 0.194905, 0.359683, 0.497000, 0.633153, 0.758394, 0.854645, 0.906157),
        (0.329415, 0.496005, 0.551710, 0.557724, 0.530398, 0.428426, 0.223353, 0.143936),
    ),
    "magma": (
        (0.001462, 0.135053, 0.372116, 0.594508, 0.828886, 0.973381, 0.997341, 0.987053),
        (0.000466, 0.068391, 0.092816, 0.175701, 0.262229, 0.461520, 0.733545, 0.991438),
        (0.013866, 0.315000, 0.499053, 0.501241, 0.430644, 0.361965, 0.505167, 0.749504),
    ),
    "plasma": (
        (0.050383, 0.325150, 0.546157, 0.723444, 0.859750, 0.955470, 0.994495, 0.940015),
        (0.029803, 0.006915, 0.038954, 0.196158, 0.360588, 0.533093, 0.740880, 0.975158),
        (0.527975, 0.639512, 0.647010, 0.538981, 0.406917, 0.285490, 0.166335, 0.131326),
    ),
    "inferno": (
        (0.001462, 0.155850, 0.397674, 0.621685, 0.832299, 0.961293, 0.981173, 0.988362),
        (0.000466, 0.044559, 0.083257, 0.164184, 0.283913, 0.488716, 0.759135, 0.998364),
        (0.013866, 0.325338, 0.433183, 0.388781, 0.257383, 0.084289, 0.156863, 0.644924),
    ),
    "jet": (
        (0.000000, 0.000000, 0.000000, 0.249842, 0.717900, 1.000000, 1.000000, 0.500000),
        (0.000000, 0.064706, 0.645098, 1.000000, 1.000000, 0.726943, 0.189542, 0.000000),
        (0.500000, 1.000000, 1.000000, 0.717900, 0.249842, 0.000000, 0.000000, 0.000000),
    ),
    "coolwarm": (
        (0.229806, 0.404421, 0.603162, 0.786721, 0.930669, 0.967317, 0.884643, 0.705673),
        (0.298718, 0.534643, 0.731527, 0.844807, 0.818877, 0.657471, 0.410017, 0.015556),
        (0.753683, 0.932002, 0.999565, 0.939810, 0.759146, 0.538160, 0.322507, 0.150233),
    ),
    "gray": (tuple(stop / 7 for stop in range(8)),) * 3,
}


def colormaps() -> tuple[str, ...]:
    """The names that `cmap=` takes."""
    return tuple(_CHANNELS)


@dataclass(frozen=True)
class Colormap:
    """Linear between `stops`. Past the ends it keeps their colours if it `clamps`."""

    stops: Array
    colors: Array
    clamps: bool = True

    @classmethod
    def of(cls, cmap: Colors | None, low: RGB | None = None, high: RGB | None = None) -> Colormap:
        if cmap is not None:
            return cls._named(cmap) if isinstance(cmap, str) else cls._listed(cmap)
        viridis = cls._named("viridis")
        if low is None and high is None:
            return viridis
        ends = [
            arguments.fractions(viridis.colors[0] if low is None else low, "low", (3,)),
            arguments.fractions(viridis.colors[-1] if high is None else high, "high", (3,)),
        ]
        return cls(np.array([0.0, 1.0]), np.array(ends), clamps=False)

    @classmethod
    def _named(cls, name: str) -> Colormap:
        if name not in _CHANNELS:
            raise ValueError(f"unknown colormap {name!r}; choose from {', '.join(_CHANNELS)}")
        return cls(np.linspace(0, 1, 8), np.column_stack(_CHANNELS[name]))

    @classmethod
    def _listed(cls, entries: Any) -> Colormap:
        try:
            (length,) = {len(entry) for entry in entries}
        except (TypeError, ValueError):
            length = 0
        if length not in (2, 3) or len(entries) < 2:
            raise ValueError(
                "cmap must be a name, at least two RGB colours, or at least two (position, RGB) "
                f"stops, not {entries!r}"
            )
        count = len(entries)
        stops, colors = (
            zip(*entries, strict=True) if length == 2 else (np.linspace(0, 1, count), entries)
        )
        places = arguments.fractions(stops, "cmap's positions", (count,))
        if (np.diff(places) <= 0).any():
            raise ValueError(f"cmap's positions must be strictly increasing, not {places.tolist()}")
        return cls(places, arguments.fractions(colors, "cmap's colours", (count, 3)))

    def __call__(self, values: Tensor, vmin: float, vmax: float) -> Tensor:
        """The colours, along a new last axis. The expression's size is the same for any map."""
        dtype = float64 if values.dtype == float64 else float32
        constant = partial(tensor, dtype=dtype, device=values.device)
        # A row for each value, so that one kernel serves pictures of every size.
        shade = (values.reshape(-1, 1, 1).astype(dtype) - vmin) / (vmax - vmin)
        progress = (shade - constant(self.stops[:-1, None])) / constant(
            np.diff(self.stops)[:, None]
        )
        if self.clamps:
            progress = minimum(maximum(progress, 0), 1)
        change = (progress * constant(np.diff(self.colors, axis=0))).sum(1)
        return (change + constant(self.colors[0])).reshape(*values.shape, 3)


def color_range(values: Tensor, vmin: float | None, vmax: float | None) -> tuple[float, float]:
    """The values at the two ends of a colormap. One that is None comes from the finite values."""
    low = None if vmin is None else arguments.number(vmin, "vmin")
    high = None if vmax is None else arguments.number(vmax, "vmax")
    if low is not None and high is not None:
        if low >= high:
            raise ValueError(f"vmin must be less than vmax, but they are {vmin} and {vmax}")
        return low, high
    least, most = _finite_extremes(values)
    if least == most:  # a constant is measured from zero, so that it shows
        least, most = (min(least, 0), max(most, 0)) if most else (0, 1)
    if low is not None:
        return low, most if most > low else low + max(1, abs(low))
    if high is not None:
        return least if least < high else high - max(1, abs(high)), high
    return least, most


def _finite_extremes(values: Tensor) -> tuple[float, float]:
    flat = values.detach().reshape(-1)
    finite = abs(flat) < np.inf
    ends = where(finite, flat, np.inf).min(), where(finite, flat, -np.inf).max()
    least, most = concat([end.reshape(1) for end in ends]).tolist()  # together, for one pass
    return (least, most) if least <= most else (0, 0)
