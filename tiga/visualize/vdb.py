"""Points as a grid of voxels in an OpenVDB file."""

from __future__ import annotations

import importlib
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tiga.storage.files.atomic import staged_file
from tiga.storage.files.io import StrPath
from tiga.visualize import arguments


def export_vdb(path: StrPath, positions: Any, values: Any, *, voxel_size: float = 0.05) -> Path:
    """Write a float grid named `density`, replacing any file there. It needs OpenVDB.

    A voxel holds the mean of its points' finite values, or their number if `values` is None.
    """
    points = arguments.in_space(arguments.some_points(positions))
    scalars = arguments.scalars(values, len(points))
    size = arguments.positive(voxel_size, "voxel_size")
    nearest = np.floor(points / size + 0.5)
    arguments.require_all(abs(nearest) < 2**31, points, "positions", "within 2^31 voxels of 0")
    openvdb = _openvdb()

    known = np.isfinite(scalars)
    voxels, owners = np.unique(nearest[known].astype(np.int32), axis=0, return_inverse=True)
    totals = np.bincount(owners.reshape(-1), scalars[known])
    contents = totals if values is None else totals / np.bincount(owners.reshape(-1))
    grid = openvdb.FloatGrid()
    grid.name, grid.transform = "density", openvdb.createLinearTransform(voxelSize=size)
    # Not `copyFromArray`: it needs the whole bounding box in memory, and crashes under NumPy 2.
    accessor = grid.getAccessor()
    for voxel, content in zip(voxels.tolist(), contents.tolist(), strict=True):
        accessor.setValueOn(tuple(voxel), content)
    with staged_file(path, overwrite=True) as new:
        openvdb.write(str(new), grids=[grid])
    return Path(path)


def _openvdb() -> ModuleType:
    for name in ("pyopenvdb", "openvdb"):  # it was renamed
        with suppress(ModuleNotFoundError):
            return importlib.import_module(name)
    raise ModuleNotFoundError(
        "export_vdb needs pyopenvdb, which pip cannot bring; install conda-forge's "
        "openvdb or Debian's python3-openvdb, or use export_ply",
        name="pyopenvdb",
    )
