"""Writing a Zarr array whose values arrive in C order, and knowing such an array again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.storage import shares
from tiga.storage.budgets import KiB, MiB
from tiga.storage.files.atomic import staged
from tiga.storage.files.handles import NewFile
from tiga.storage.files.io import StrPath
from tiga.storage.formats.metadata import is_shape
from tiga.storage.formats.sinks import Put
from tiga.storage.formats.zarr_files import (
    array_at,
    consolidating_group,
    group_format,
    parts_of_array,
)
from tiga.storage.memory.buffers import Workspace
from tiga.storage.rows import Box, front, spans

if TYPE_CHECKING:
    import zarr

COPIES_PER_CHUNK = 4  # compressed, decoded, zarr's result, and what the allocator keeps
WRITTEN_SHAPE = "tiga_written_shape"
"""The attribute which says that every chunk within this shape has a file."""


@contextmanager
def write_zarr(
    path: StrPath, shape: Shape, dtype: NumpyDType, work: Workspace, overwrite: bool
) -> Iterator[Put]:
    chunk_bytes = max(shares.ZARR_CHUNK(work.manager.available()), KiB)
    chunk_shape = _consecutive_chunk(shape, chunk_bytes // dtype.itemsize)
    buffer = work.array(math.prod(chunk_shape), dtype)
    work.reserve(COPIES_PER_CHUNK * buffer.nbytes)
    with staged(path, overwrite=overwrite, kind="a Zarr array", parts_of=parts_of_array) as new:
        options = _options_for(Path(path).resolve(), shape)
        yield _ChunkWriter(new, shape, chunk_shape, buffer, options).put


def _options_for(target: Path, shape: Shape) -> dict[str, Any]:
    """An array has its group's version, and keeps what the user said of the one it replaces."""
    from zarr.codecs import Crc32cCodec, ZstdCodec

    if group := consolidating_group(target):
        raise FileExistsError(
            f"the Zarr group {group} has consolidated metadata, which would describe a new "
            f"{target.name} wrongly; save under another name, and consolidate it again"
        )
    old = array_at(target)
    attributes = {**({} if old is None else old.attrs), WRITTEN_SHAPE: list(shape)}
    options: dict[str, Any] = {"attributes": attributes}
    if (group_format(target.parent) or (3 if old is None else old.metadata.zarr_format)) == 2:
        return options | {
            "zarr_format": 2,
            "compressors": {"id": "zstd", "level": 1, "checksum": True},
        }
    if old is not None and old.ndim == len(shape):
        options["dimension_names"] = getattr(old.metadata, "dimension_names", None)
    return options | {"zarr_format": 3, "compressors": (ZstdCodec(level=1), Crc32cCodec())}


def written_shape(array: zarr.Array[Any]) -> Shape | None:
    """The shape within which Tiga wrote every chunk, or None for another program's array."""
    if WRITTEN_SHAPE in array.attrs:
        shape = array.attrs[WRITTEN_SHAPE]
        is_valid = isinstance(shape, list) and is_shape(shape) and len(shape) == array.ndim
        return tuple(shape) if is_valid else None  # type: ignore[arg-type]
    # The first release left no attribute, but nothing else chooses its codec and its chunks.
    codecs: Any = array.metadata.to_dict().get("codecs", ())
    zstd = {"name": "zstd", "configuration": {"level": 1, "checksum": True}}
    if list(codecs)[1:] != [zstd] or array.fill_value:
        return None
    count, shape = math.prod(array.chunks), array.shape
    nbytes = count * array.dtype.itemsize
    is_sized = KiB // 2 <= nbytes <= MiB or array.chunks == shape
    return shape if is_sized and array.chunks == _consecutive_chunk(shape, count) else None


def _consecutive_chunk(shape: Shape, elements: int) -> Shape:
    """The largest chunk of at most `elements` that lie side by side in C order."""
    sides: list[int] = []
    for length in reversed(shape):
        sides.insert(0, max(min(length, elements), 1))
        elements //= max(length, 1)
    return tuple(sides)


class _ChunkWriter:
    """Zarr encodes into a dictionary, and we write the files, as we write all others."""

    def __init__(
        self, path: Path, shape: Shape, chunk_shape: Shape, buffer: Array, options: dict[str, Any]
    ) -> None:
        import zarr
        from zarr.storage import MemoryStore

        self._path, self._buffer, self._filled = path, buffer, 0
        self._encoded: dict[str, Any] = {}
        self._array = zarr.create_array(
            MemoryStore(self._encoded),
            shape=shape,
            chunks=chunk_shape,
            dtype=buffer.dtype,
            config={"write_empty_chunks": True},
            **options,
        )
        self._boxes: Iterator[Box] = itertools.product(
            *(
                itertools.starmap(slice, spans(*axis))
                for axis in zip(shape, chunk_shape, strict=True)
            )
        )
        self._box = next(self._boxes, None)
        self._write_files()

    def put(self, values: Array) -> None:
        while values.size:
            assert self._box is not None
            chunk = front(self._buffer, tuple(side.stop - side.start for side in self._box))
            count = min(chunk.size - self._filled, values.size)
            self._buffer[self._filled : self._filled + count] = values[:count]
            self._filled, values = self._filled + count, values[count:]
            if self._filled == chunk.size:
                self._array[self._box] = chunk
                self._write_files()
                self._box, self._filled = next(self._boxes, None), 0

    def _write_files(self) -> None:
        while self._encoded:
            key, data = self._encoded.popitem()
            (self._path / key).parent.mkdir(parents=True, exist_ok=True)
            with NewFile(self._path / key) as file:
                file.write(data.as_numpy_array().data.cast("B"))
