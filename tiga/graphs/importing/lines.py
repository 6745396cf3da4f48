"""A text file, plain or compressed, as blocks of whole lines."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from tiga.graphs.importing.job import Job
from tiga.kernels.threads import thread_count
from tiga.storage.budgets import MiB, format_bytes
from tiga.storage.files.io import named, traffic

MAX_LINE_BYTES = 1 * MiB
BOM = b"\xef\xbb\xbf"

_BLOCK_COST = 16  # a block, its copies, and what is parsed from it if all its lines are short
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n?|\n)")
_BLOCKS_SHARE = 2  # of a reader's memory; the decompressor has the rest
DECOMPRESSORS: dict[str, Callable[..., BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def numbered_lines(block: bytes, first: int) -> Iterator[tuple[int, bytes]]:
    return ((number, match[1]) for number, match in enumerate(_LINE.finditer(block), first))


class Lines:
    """Gives the first few lines one at a time, and then the rest in blocks."""

    def __init__(
        self, name: str, read: Callable[[int], bytes], block_bytes: int, threads: int
    ) -> None:
        self.name, self.block_bytes, self.threads = name, block_bytes, threads
        self.taken = 0  # by `next_line`
        self._blocks = self._cut(read)
        self._block, self._position = b"", 0

    def peek(self) -> bytes | None:
        """The next line, or None at the end."""
        match = self._match()
        return match and match[1]

    def next_line(self) -> bytes | None:
        if match := self._match():
            self._position = match.end()
            self.taken += 1
        return match and match[1]

    def blocks(self) -> Iterator[bytes]:
        """Each ends with a line break. A block is empty in place of a line that is too long."""
        if rest := self._block[self._position :]:
            yield rest
        yield from self._blocks

    def too_long(self, number: int) -> ValueError:
        return ValueError(
            f"{self.name}, line {number}: it is longer than the limit of "
            f"{format_bytes(MAX_LINE_BYTES)}; is this text, with one edge on each line?"
        )

    def _match(self) -> re.Match[bytes] | None:
        if self._position == len(self._block):
            if (block := next(self._blocks, None)) is None:
                return None
            if not block:
                raise self.too_long(self.taken + 1)
            self._block, self._position = block, 0
        return _LINE.match(self._block, self._position)

    def _cut(self, read: Callable[[int], bytes]) -> Iterator[bytes]:
        # A read is no longer than the limit, so only a line that began before it can be.
        begun = b""
        while data := read(self.block_bytes):
            if begun.endswith(b"\r") and not data.startswith(b"\n"):
                yield begun
                begun = b""
            room = MAX_LINE_BYTES - len(begun.removesuffix(b"\r"))
            if len(data) > room and not re.search(rb"[\r\n]", data[: room + 1]):
                yield b""
                return
            # A final CR waits, since it may be the first half of a CRLF.
            end = data.rfind(b"\n") + 1
            end = data.rfind(b"\r", end, -1) + 1 or end
            if end:
                yield begun + memoryview(data)[:end]
                begun = b""
            begun += data[end:]
        if begun:
            yield begun + b"\n"


@contextmanager
def open_lines(path: Path, job: Job) -> Iterator[Lines]:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    room = job.reader_bytes // _BLOCKS_SHARE
    threads = max(min(thread_count(), room // (2 * MiB)), 1)
    block_bytes = min(room // threads // _BLOCK_COST, MAX_LINE_BYTES)
    with (
        path.open("rb") as file,
        decompress(file) if decompress else file as stream,
        job.bar(f"reading {path.name}", path.stat().st_size or None, "B") as bar,
    ):
        position = 0

        def read(count: int) -> bytes:
            nonlocal position
            try:
                data: bytes = stream.read(count)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                if isinstance(error, OSError) and error.errno:  # the disk's fault, not the file's
                    raise named(error, path) from None
                raise ValueError(
                    f"{path} is damaged, or is not a {path.suffix} file ({error}); get a new copy"
                ) from error
            moved = file.tell() - position if file.seekable() else len(data)
            position += moved
            bar.update(moved)
            traffic.get().count(read=moved)
            return data

        yield Lines(str(path), read, block_bytes, threads)
