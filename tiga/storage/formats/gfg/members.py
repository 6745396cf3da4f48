"""The files of a store. Since v3 each has a companion with its block checksums."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

import numpy as np

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.storage.budgets import MiB
from tiga.storage.files.checksums import (
    BLOCK_BYTES,
    BlockHasher,
    CheckedBytes,
    hash_range,
    new_hash,
)
from tiga.storage.files.handles import (
    READ_FLAGS,
    Bytes,
    FileRows,
    NewFile,
    OpenFile,
    Recipe,
    changed,
    damaged,
    opened,
    outwait,
)
from tiga.storage.files.io import as_bytes
from tiga.storage.formats.gfg.manifest import MANIFEST, Seal, read_manifest
from tiga.storage.formats.sinks import OrderedSink
from tiga.storage.rows import spans

CHECKSUMS_SUFFIX = ".xxh3"
_CHECKSUM = np.dtype("<u8")

Progress = Callable[[int], object]
"""Called with the number of bytes just read."""


class Members:
    """A manifest and the open files that it names, all from one version of the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        while True:
            with opened(path, READ_FLAGS) as folder:
                try:
                    self._open_all(folder)
                    return
                except ValueError:
                    # An overwrite may have swapped the folder, and be emptying the one we hold.
                    if os.path.samestat(os.fstat(folder), path.stat()):
                        raise

    def _open_all(self, folder: int) -> None:
        self.files: dict[str, OpenFile] = {}
        self._data: dict[str, Bytes] = {}
        manifest_file = _open_inside(folder, self.path, MANIFEST)
        self.manifest = manifest = read_manifest(manifest_file)
        for name, size in dict.fromkeys(manifest.member_sizes()):
            file = self.files[name] = self._data[name] = _open_inside(folder, self.path, name)
            if manifest.seals is None:
                assert size is not None
                file.require_size(size)
                outwait(file.modified)
                continue
            seal, companion = manifest.seals[name], name + CHECKSUMS_SUFFIX
            file.require_size(seal.bytes)
            table = self.files[companion] = _open_inside(folder, self.path, companion)
            table.require_size(-(-seal.bytes // seal.block_bytes) * _CHECKSUM.itemsize)
            checksums = _Table(table, seal).read
            self._data[name] = CheckedBytes(file, seal.block_bytes, checksums, table=table)
        self.bytes_on_disk = manifest_file.size + sum(file.size for file in self.files.values())
        # Checksums tell stores apart by their contents; without them, only the file system can.
        stamps = None if manifest.seals else [file.stamp() for file in self.files.values()]
        self.identity = (manifest, stamps)

    def rows(self, name: str, shape: Shape, dtype: NumpyDType) -> FileRows:
        recipe = (Members.rows, (self, name, shape, dtype))
        return FileRows(self._data[name], shape, dtype.newbyteorder("<"), recipe)

    def read_through(self, name: str, progress: Progress | None = None) -> None:
        """Read a member for the sake of its checksums."""
        size = self.files[name].size
        buffer = memoryview(bytearray(min(size, MiB)))
        for begin, end in spans(size, MiB):
            self._data[name].read(begin, buffer[: end - begin])
            if progress:
                progress(end - begin)

    def __reduce__(self) -> Recipe:
        return _reopen, (self.path, self.identity)


def _reopen(path: Path, identity: object) -> Members:
    members = Members(path)
    if members.identity != identity:
        raise changed(path)
    return members


def _open_inside(folder: int, path: Path, name: str) -> OpenFile:
    """Follows no link, since a link could lead out of the store."""
    *parents, last = PurePosixPath(name).parts
    flags = READ_FLAGS | os.O_NOFOLLOW
    try:
        with ExitStack() as stack:
            for parent in parents:
                folder = os.open(parent, flags, dir_fd=folder)
                stack.callback(os.close, folder)
            return OpenFile(path / name, os.open(last, flags, dir_fd=folder))
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise ValueError(
                f"{path / name} is a symbolic link, and a store reads only its own files; "
                "copy the file into it"
            ) from None
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise OSError(error.errno, error.strerror, str(path / name)) from None
    if name == MANIFEST:
        raise ValueError(f"{path} is not a .gfg store, or is a damaged one: it has no {MANIFEST}")
    raise damaged(path, f"its file {name} is missing")


class _Table:
    """A member's block checksums, held to the manifest before the first is believed."""

    def __init__(self, file: OpenFile, seal: Seal) -> None:
        self._file, self._seal = file, seal
        self._trusted = False
        self._recent = 0, np.empty(0, _CHECKSUM)  # a scan asks for a few at a time

    def read(self, first: int, last: int) -> Array:
        start, known = self._recent
        if first < start or last > start + len(known):
            start, known = self._recent = first, self._from_file(first, last - first)
        return known[first - start : last - start]

    def _from_file(self, first: int, least: int) -> Array:
        if not self._trusted:
            state = new_hash()
            hash_range(state, self._file, 0, self._file.size)
            if state.hexdigest() != self._seal.checksum:
                raise damaged(self._file.path, "its block checksums are not the manifest's")
            self._trusted = True
        offset = first * _CHECKSUM.itemsize
        ahead = min(self._seal.block_bytes // 32, self._file.size - offset)  # small beside a block
        count = max(least, min(ahead, self._file.grain) // _CHECKSUM.itemsize) * _CHECKSUM.itemsize
        return np.frombuffer(self._file.take(offset, count), _CHECKSUM)


class TableWriter:
    """Writes the block checksums of the member at `path` as its bytes go by."""

    def __init__(self, path: Path, files: ExitStack, block_bytes: int = BLOCK_BYTES) -> None:
        self._file = files.enter_context(NewFile(path.with_name(path.name + CHECKSUMS_SUFFIX)))
        self._blocks, self._table = BlockHasher(block_bytes), new_hash()
        self._size, self._block_bytes = 0, block_bytes

    def update(self, data: memoryview) -> None:
        self._size += len(data)
        self._record(self._blocks.update(data))

    def finish(self) -> Seal:
        self._record(self._blocks.finish())
        return Seal(self._size, self._block_bytes, self._table.hexdigest())

    def _record(self, checksums: list[int]) -> None:
        if checksums:
            data = np.array(checksums, _CHECKSUM).tobytes()
            self._file.write(data)
            self._table.update(data)


class MemberWriter(OrderedSink):
    """A new member and its checksums. `files` closes them."""

    def __init__(
        self, path: Path, dtype: NumpyDType, files: ExitStack, block_bytes: int = BLOCK_BYTES
    ) -> None:
        file, table = files.enter_context(NewFile(path)), TableWriter(path, files, block_bytes)

        def put(values: Array) -> None:
            file.write(as_bytes(values))
            table.update(as_bytes(values))

        super().__init__(dtype.newbyteorder("<"), put)
        self.path, self.finish = path, table.finish

    def append(self, values: Array) -> None:
        self.write(self.count, values)

    def read_back(self) -> FileRows:
        """What has been written so far, as a vector."""
        return FileRows(OpenFile(self.path), (self.count,), self.dtype, (self.read_back, ()))


def seal_existing(path: Path, files: ExitStack) -> Seal:
    """Write the checksums of a member that a library made."""
    file, table = OpenFile(path), TableWriter(path, files)
    for begin, end in spans(file.size, BLOCK_BYTES):
        table.update(memoryview(file.take(begin, end - begin)))
    return table.finish()
