"""Zarr arrays as row sources.

A chunk can only be decoded whole, and pages cut across chunks. So a chunk that a read needs only
a part of is kept as a block, within the budget, until the rest of it has been read too.
"""

from __future__ import annotations

import itertools
import math
import operator
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tiga.dtypes import Array
from tiga.storage import shares
from tiga.storage.files.handles import Recipe, changed, damaged
from tiga.storage.files.io import traffic
from tiga.storage.formats.metadata import require_numbers
from tiga.storage.formats.zarr_files import METADATA_FILES, Inventory, is_zarr_array
from tiga.storage.formats.zarr_writer import COPIES_PER_CHUNK, WRITTEN_SHAPE, written_shape
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Box, InMemory, RowSource, pieces

if TYPE_CHECKING:
    import zarr

Index = tuple[int, ...]


def open_zarr(path: Path) -> ZarrRows:
    import zarr

    if not is_zarr_array(path):
        raise ValueError(f"{path} is not a Zarr array; in a Zarr group, name the array's folder")
    try:
        array = zarr.open_array(path, mode="r")
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} cannot be opened as a Zarr array: {error}") from error
    return ZarrRows(array)


@dataclass
class _Kept:
    block: Block
    unread: int


@dataclass
class _Cache:
    """Partly read chunks, oldest first. A forked child starts one of its own."""

    owner: int = field(default_factory=os.getpid)
    lock: threading.Lock = field(default_factory=threading.Lock)
    chunks: dict[Index, _Kept] = field(default_factory=dict)


class ZarrRows(RowSource):
    def __init__(self, array: zarr.Array[Any]) -> None:
        self._decoder = _Decoder(array)
        require_numbers(array.dtype, self._decoder.name)
        self.shape, self.dtype = array.shape, array.dtype.newbyteorder("=")
        self._chunk_shape = array.chunks  # of a sharded array, the inner chunks
        self.grain = math.prod(self._chunk_shape) * self.dtype.itemsize
        self.read_scratch = COPIES_PER_CHUNK * self.grain
        self._cache = _Cache()
        # A scan in C order has this many chunks under way: all those beside its slowest axis.
        counts = [-(-n // step) for n, step in zip(self.shape, self._chunk_shape, strict=True)]
        slowest = next((i for i, step in enumerate(self._chunk_shape) if step > 1), len(counts))
        self._under_way = max(math.prod(counts[slowest + 1 :]), 1)

    def read(self, start: int, out: Array) -> None:
        if not 0 <= start <= self.size - out.size:
            raise IndexError(f"elements {start} to {start + out.size} are outside {self.shape}")
        for box, piece in pieces(self.shape, start, out):
            touched = (
                range(side.start // step, -(-side.stop // step))
                for side, step in zip(box, self._chunk_shape, strict=True)
            )
            for index in itertools.product(*touched):
                chunk = _Chunk(self._decoder, self._box_of(index))
                shared = _overlap(box, chunk.box)
                target = piece[_relative(shared, box) or ...]  # () would give a scalar
                if shared == chunk.box:
                    target[...] = chunk.decode()
                else:
                    self._read_part(index, chunk, _relative(shared, chunk.box), target)

    def _box_of(self, index: Index) -> Box:
        sides = zip(index, self._chunk_shape, self.shape, strict=True)
        return tuple(slice(at * step, min((at + 1) * step, length)) for at, step, length in sides)

    def _read_part(self, index: Index, chunk: _Chunk, part: Box, target: Array) -> None:
        if self._cache.owner != os.getpid():
            self._cache = _Cache()
        cache = self._cache
        with cache.lock:  # also while decoding, or two prefetching threads would both decode
            kept = cache.chunks.pop(index, None)
            if kept is None or not (kept.block.resident or kept.block.has_spill_file):
                values = chunk.decode()
                target[...] = values[part]
                unread = kept.unread if kept else chunk.size
                with suppress(MemoryError):  # with no room in any tier, decode it again next time
                    kept = _Kept(self._keep(chunk, values), unread)
            else:
                rows = kept.block.rows(part[0].start, part[0].stop)
                target[...] = rows[(slice(None), *part[1:])]
            if kept and kept.unread > target.size:
                kept.unread -= target.size
                cache.chunks[index] = kept
            if len(cache.chunks) > 4 * self._under_way:  # each page in flight ends in some chunks
                del cache.chunks[next(iter(cache.chunks))]

    def _keep(self, chunk: _Chunk, values: Array) -> Block:
        """In RAM if all the chunks under way fit there, since they would evict one another."""
        memory = current_scope().memory
        room = shares.DECODED_CHUNKS(memory.available()) // self._under_way
        block = Block.create(memory, chunk.shape, chunk.dtype, room=room)
        block.write(0, values)
        block.stored = chunk  # so that eviction drops it, and does not write it out
        return block

    def __reduce__(self) -> Recipe:
        return _reattach, (self._decoder.array, self._decoder.stamp)


def _reattach(array: zarr.Array[Any], stamp: object) -> ZarrRows:
    rows = ZarrRows(array)
    if rows._decoder.stamp != stamp:
        raise changed(rows._decoder.name)
    return rows


class _Decoder:
    def __init__(self, array: zarr.Array[Any]) -> None:
        from zarr.storage import LocalStore

        self.array, store = array, array.store
        folder = store.root / array.path if isinstance(store, LocalStore) else None
        self.name = str(folder or array.store_path)
        self._inventory = folder and Inventory(folder, array)
        self.stamp = self._inventory and self._inventory.digest
        self._written = written_shape(array)

    def decode(self, box: Box) -> Array:
        corner = tuple(side.start for side in box)
        index = tuple(map(operator.floordiv, corner, self.array.shards or self.array.chunks))
        key = self.array.metadata.encode_chunk_key(index)
        try:
            values = np.asarray(self.array[box])
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            fault = f"the chunk at {corner} cannot be decoded ({error})"
            raise damaged(self.name, fault) from error
        finally:
            files = (key, *METADATA_FILES)
            if self._inventory and not all(map(self._inventory.is_unchanged, files)):
                raise changed(self.name)
        was_written = self._written is not None and all(map(operator.lt, corner, self._written))
        if was_written and not self._exists(key):
            raise damaged(
                self.name,
                f"its chunk {key} is missing (if another program dropped it for holding only "
                f"zeros, set the array's attribute {WRITTEN_SHAPE!r} to None)",
            )
        traffic.get().count(read=values.nbytes)
        return values

    def _exists(self, key: str) -> bool:
        from zarr.core.sync import sync

        if self._inventory:
            return self._inventory.had(key)
        return sync((self.array.store_path / key).exists())


class _Chunk(RowSource):
    def __init__(self, decoder: _Decoder, box: Box) -> None:
        self._decoder, self.box = decoder, box
        self.shape = tuple(side.stop - side.start for side in box)
        self.dtype = decoder.array.dtype.newbyteorder("=")

    def decode(self) -> Array:
        return self._decoder.decode(self.box)

    def read(self, start: int, out: Array) -> None:
        InMemory(self.decode()).read(start, out)


def _overlap(one: Box, other: Box) -> Box:
    sides = zip(one, other, strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides)


def _relative(inner: Box, outer: Box) -> Box:
    sides = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in sides)
