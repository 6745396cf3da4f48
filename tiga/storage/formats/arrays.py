"""Arrays in users' files: `.npy`, Zarr and snapshots, read and written piece by piece."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import Shape
from tiga.storage.files.atomic import staged, staged_file
from tiga.storage.files.handles import OpenFile
from tiga.storage.files.io import StrPath
from tiga.storage.formats.metadata import require_numbers
from tiga.storage.formats.npy import NpyRows, write_npy
from tiga.storage.formats.sinks import CONVERSION_BYTES, OrderedSink
from tiga.storage.formats.snapshots import write_snapshot
from tiga.storage.formats.zarr_reader import ZarrRows, is_zarr_array, open_zarr
from tiga.storage.formats.zarr_writer import write_zarr
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSink, RowSource

if TYPE_CHECKING:
    import zarr


def open_array(source: StrPath | zarr.Array[Any]) -> tuple[RowSource, bool]:
    """The rows of a `.npy` file or a Zarr array, and whether the value has their axes reversed.

    It has when a `.npy` file is in Fortran order.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        if path.is_dir():
            return open_zarr(path), False
        rows = NpyRows(OpenFile(path))
        return rows, rows.transposed
    import zarr

    if not isinstance(source, zarr.Array):
        raise TypeError(
            f"open_array takes a .npy or Zarr path, or a zarr.Array, not {type(source).__name__}"
        )
    return ZarrRows(source), False


@contextmanager
def array_writer(
    path: StrPath, shape: Shape, dtype: DTypeLike, overwrite: bool = False, version: int = 0
) -> Iterator[RowSink]:
    """A sink for the elements in order. The file appears if all of them came and nothing failed.

    The suffix chooses `.npy` or `.zarr`; any other gives a snapshot, which also keeps `version`.
    """
    shape, dtype = tuple(map(operator.index, shape)), np.dtype(dtype).newbyteorder("=")
    require_numbers(dtype, "the array")
    size, suffix = math.prod(shape), Path(path).suffix.lower()
    with current_scope().memory.workspace(f"writing {path}") as work:
        share = work.manager.available() // 64
        conversion_bytes = min(size * dtype.itemsize, share, CONVERSION_BYTES)
        work.reserve(conversion_bytes)
        if suffix == ".zarr":
            staging = staged(path, overwrite=overwrite, kind="a Zarr array", is_same_kind=_is_zarr)
            writing = write_zarr(work.enter_context(staging), shape, dtype, work)
        else:
            new = work.enter_context(staged_file(path, overwrite=overwrite))
            write = write_npy if suffix == ".npy" else partial(write_snapshot, version=version)
            writing = write(new, shape, dtype)
        sink = OrderedSink(dtype, work.enter_context(writing), conversion_bytes, capacity=size)
        yield sink
        sink.require_count(size, f"an array of shape {shape}")


def _is_zarr(path: Path) -> bool:
    return path.is_dir() and (is_zarr_array(path) or not any(path.iterdir()))
