"""Arrays in users' files: `.npy`, Zarr and snapshots, read and written piece by piece."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import Shape
from tiga.storage import shares
from tiga.storage.files.atomic import staged_file
from tiga.storage.files.handles import OpenFile
from tiga.storage.files.io import StrPath
from tiga.storage.formats.metadata import require_numbers
from tiga.storage.formats.npy import NpyRows, write_npy
from tiga.storage.formats.sinks import CONVERSION_BYTES, OrderedSink
from tiga.storage.formats.snapshots import write_snapshot
from tiga.storage.formats.zarr_reader import ZarrRows, open_zarr
from tiga.storage.formats.zarr_writer import write_zarr
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSink, RowSource

if TYPE_CHECKING:
    import zarr

# A snapshot under one of these would be a file that its own program cannot read.
_OTHER_FORMATS = re.compile(
    r"\.(csv|tsv|tab|txt|json|jsonl|ndjson|xml|yaml|yml|html|md|xls|xlsx|ods|mtx|mm|edges|el|gfg"
    r"|parquet|pq|arrow|arrows|feather|ipc|orc|avro|lance|db|sqlite|sqlite3|duckdb|lmdb|tfrecord"
    r"|npz|pt|pth|ckpt|safetensors|gguf|onnx|pkl|pickle|joblib|fvecs|ivecs|rds|rdata|dta|sav"
    r"|h5|h5ad|hdf|hdf5|nc|nc4|mat|fits|nii|nrrd|n5|gml|graphml|gexf|dot"
    r"|zip|tar|tgz|gz|bz2|xz|zst|lz4|7z|png|jpg|jpeg|gif|tif|tiff|bmp|webp|exr|ppm|pgm|svg|pdf"
    r"|mp3|mp4|wav|flac|ply|obj|stl|xyz|vtk|vtu|vti|vdb)"
)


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
    if isinstance(store := source.store, zarr.storage.LocalStore):
        # The object may have old metadata, or a path that holds only in this working folder.
        return open_zarr(store.root.absolute() / source.path), False
    return ZarrRows(source), False


@contextmanager
def array_writer(
    path: StrPath, shape: Shape, dtype: DTypeLike, overwrite: bool = False, version: int = 0
) -> Iterator[RowSink]:
    """A sink for the elements in order. The file appears if all of them came and nothing failed.

    The suffix chooses `.npy` or `.zarr`. One of no other format gives a snapshot, with `version`.
    """
    shape, dtype = tuple(map(operator.index, shape)), np.dtype(dtype).newbyteorder("=")
    require_numbers(dtype, "the array")
    size, suffix = math.prod(shape), Path(path).suffix.lower()
    if _OTHER_FORMATS.fullmatch(suffix):
        raise ValueError(
            f"a tensor cannot be saved as {suffix}; name the file .npy, .zarr or, for a snapshot, "
            ".tga, or hand to_numpy() to a library for that format"
        )
    if dtype.name == "bfloat16" and suffix in (".npy", ".zarr"):
        raise TypeError(f"{suffix} has no bfloat16; save a snapshot (.tga), or cast to float32")
    with current_scope().memory.workspace(f"writing {path}") as work:
        share = shares.CONVERSION(work.manager.available())
        conversion_bytes = min(size * dtype.itemsize, share, CONVERSION_BYTES)
        work.reserve(conversion_bytes)
        if suffix == ".zarr":
            writing = write_zarr(path, shape, dtype, work, overwrite)
        else:
            new = work.enter_context(staged_file(path, overwrite=overwrite))
            write = write_npy if suffix == ".npy" else partial(write_snapshot, version=version)
            writing = write(new, shape, dtype)
        sink = OrderedSink(dtype, work.enter_context(writing), conversion_bytes, capacity=size)
        yield sink
        sink.require_count(size, f"an array of shape {shape}")
