"""Opening compressed files so that all of one is read, or its damage is reported."""

from __future__ import annotations

import bz2
import gzip
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tiga.graphs.importing.account import listed
from tiga.graphs.importing.chunks import shown
from tiga.storage.budgets import KiB
from tiga.storage.files.io import named

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    ".bz2": bz2.BZ2Decompressor,
    ".xz": lzma.LZMADecompressor,
    ".zst": zstd.ZstdDecompressor,
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
_READ_BYTES = 64 * KiB


@contextmanager
def decompressed(file: IO[bytes], path: Path) -> Iterator[tuple[Callable[[int], bytes], str]]:
    """A function that reads the contents, and the name that they would have uncompressed."""
    suffix = path.suffix.lower()
    name = path.stem if suffix in SUFFIXES else path.name
    with ExitStack() as opened:
        source: Callable[[int], bytes] = file.read
        with _damage_explained(path):
            if suffix == ".gz":
                source = opened.enter_context(gzip.open(file)).read
            elif suffix == ".zip":
                member = _only_member(opened.enter_context(zipfile.ZipFile(file)), path)
                source, name = opened.enter_context(member).read, PurePosixPath(member.name).name
            elif suffix in _DECOMPRESSORS:
                source = _Streams(file, _DECOMPRESSORS[suffix], padded=suffix == ".xz").read

        def read(count: int) -> bytes:
            with _damage_explained(path):
                return source(count)

        yield read, name


@contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:  # the disk's fault, not the file's
            raise named(error, path) from None
        raise ValueError(
            f"{path} is damaged, or is not a {path.suffix} file ({error}); get a new copy"
        ) from error


def _only_member(archive: zipfile.ZipFile, path: Path) -> IO[bytes]:
    names = [
        each.filename
        for each in archive.infolist()
        if not each.is_dir() and not each.filename.startswith("__MACOSX/")
    ]
    if len(names) != 1:
        held = f"{len(names)} files ({listed(map(shown, names))})" if names else "no file"
        raise ValueError(f"{path} holds {held}, and should hold one; unpack it")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise ValueError(f"{path} cannot be read ({error}); unpack it") from error


class _Streams:
    """All the compressed streams in a file, one after another.

    `bz2.open` and `lzma.open` take a later stream that they cannot decode for the end of the file.
    """

    def __init__(self, file: IO[bytes], decompressor: Callable[[], Any], padded: bool) -> None:
        self._file, self._new, self._padded = file, decompressor, padded
        self._stream = decompressor()

    def read(self, count: int) -> bytes:
        parts = []
        while count:
            data = b""
            if self._stream.eof:
                if not (data := self._next_stream()):
                    break
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._file.read(_READ_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            parts.append(self._stream.decompress(data, count))
            count -= len(parts[-1])
        return b"".join(parts)

    def _next_stream(self) -> bytes:
        data: bytes = self._stream.unused_data or self._file.read(_READ_BYTES)
        while self._padded and data.startswith(b"\0"):
            data = data.lstrip(b"\0") or self._file.read(_READ_BYTES)
        return data
