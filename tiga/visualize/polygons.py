"""Faces as files list them: all the corners in a row, and how many belong to each face."""

from __future__ import annotations

import numpy as np

from tiga.dtypes import Array


def fans(corners: Array, sizes: Array) -> Array:
    """Each polygon as the triangles that meet at its first corner, in order."""
    firsts = np.repeat(np.cumsum(sizes) - sizes, sizes - 2)
    seconds = np.arange(len(firsts)) + 2 * np.repeat(np.arange(len(sizes)), sizes - 2) + 1
    return np.asarray(corners[np.column_stack([firsts, seconds, seconds + 1])])
