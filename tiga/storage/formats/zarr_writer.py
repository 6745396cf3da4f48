"""Writing a Zarr v3 array whose values arrive in C order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.storage.budgets import KiB, MiB
from tiga.storage.files.handles import NewFile
from tiga.storage.formats.sinks import Put
from tiga.storage.formats.zarr_reader import COPIES_PER_CHUNK
from tiga.storage.memory.buffers import Workspace
from tiga.storage.rows import Box, front, spans


@contextmanager
def write_zarr(path: Path, shape: Shape, dtype: NumpyDType, work: Workspace) -> Iterator[Put]:
    chunk_bytes = min(max(work.manager.available() // 32, KiB), MiB)
    chunk_shape = _consecutive_chunk(shape, chunk_bytes // dtype.itemsize)
    buffer = work.array(math.prod(chunk_shape), dtype)
    work.reserve(COPIES_PER_CHUNK * buffer.nbytes)
    yield _ChunkWriter(path, shape, chunk_shape, buffer).put


def _consecutive_chunk(shape: Shape, elements: int) -> Shape:
    """The largest chunk of at most `elements` that lie side by side in C order."""
    sides: list[int] = []
    for length in reversed(shape):
        sides.insert(0, max(min(length, elements), 1))
        elements //= max(length, 1)
    return tuple(sides)


class _ChunkWriter:
    """Zarr encodes into a dictionary, and we write the files, as we write all others."""

    def __init__(self, path: Path, shape: Shape, chunk_shape: Shape, buffer: Array) -> None:
        import zarr
        from zarr.codecs import ZstdCodec
        from zarr.storage import MemoryStore

        self._path, self._buffer, self._filled = path, buffer, 0
        self._encoded: dict[str, Any] = {}
        self._array = zarr.create_array(
            MemoryStore(self._encoded),
            shape=shape,
            chunks=chunk_shape,
            dtype=buffer.dtype,
            compressors=ZstdCodec(level=1, checksum=True),
            config={"write_empty_chunks": True},
            zarr_format=3,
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
