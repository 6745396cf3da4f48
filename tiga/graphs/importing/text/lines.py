"""A text file as blocks of whole lines, whose start can be looked at first."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tiga.graphs.importing.job import Job
from tiga.graphs.importing.tape import Tape
from tiga.graphs.importing.text.compression import decompressed
from tiga.kernels.threads import thread_count
from tiga.storage.budgets import KiB, MiB, format_bytes
from tiga.storage.files.io import traffic

STDIN = Path("-")
MAX_LINE_BYTES = 1 * MiB
SAMPLE_ROWS = 1000
BOM = b"\xef\xbb\xbf"
LINE = re.compile(rb"([^\r\n]*+)(?:\r\n?|\n)")

_BLOCK_COST = 16  # two blocks, their copies, and what is parsed from them if all lines are short
_BLOCKS_SHARE = 2  # of a reader's memory; the decompressor has the rest
_SAMPLE_BYTES = 128 * KiB
_FEWEST_SAMPLED = 2
_MOST_COMMENTS = 200
_BLANK_LINES = re.compile(rb"(?:[\r\n]++|[ \t,;|]++[\r\n])*+")
_BLANKS_AND_COMMENTS = re.compile(rb"(?:[\r\n]++|[ \t,;|]*+(?:[#%][^\r\n]*+)?[\r\n])*+")
_MARKED = re.compile(rb"[ \t]*+[#%]")


class Line(NamedTuple):
    number: int
    text: bytes
    offset: int  # of its first byte in the file
    end: int  # and of the next line's

    @property
    def is_marked(self) -> bool:
        """Whether it starts like a comment."""
        return bool(_MARKED.match(self.text))


class Start(NamedTuple):
    """A place to read on from."""

    offset: int = 0
    number: int = 1

    @staticmethod
    def at(line: Line) -> Start:
        return Start(line.offset, line.number)

    @staticmethod
    def after(line: Line) -> Start:
        return Start(line.end, line.number + 1)


@dataclass(frozen=True)
class Head:
    """The first lines that are not blank. Of a great many comments it has only the first."""

    lines: list[Line]
    is_whole_file: bool

    @cached_property
    def unmarked(self) -> list[Line]:
        return [line for line in self.lines if not line.is_marked]


def count_lines(block: bytes, begin: int, end: int) -> int:
    breaks = (block.count(each, begin, end) for each in (b"\n", b"\r", b"\r\n"))
    return next(breaks) + next(breaks) - next(breaks)


class Lines:
    """Reads the `head` when it is made. What that took is kept on `tape`, since it may be long."""

    def __init__(
        self,
        name: str,
        read: Callable[[int], bytes],
        tape: Tape,
        block_bytes: int,
        threads: int = 1,
        plain_name: str = "",
        is_file: bool = False,
    ) -> None:
        self.name, self.block_bytes, self.threads = name, block_bytes, threads
        self.is_file = is_file  # and no pipe, whose reads may wait for ever
        self.suffix = Path(plain_name).suffix.lower()  # without that of the compression
        self._blocks, self._tape = self._cut(read), tape
        self.head = self._read_head()

    def blocks(self, offset: int) -> Iterator[bytes]:
        """Each ends with a line break. A block is empty in place of a line that is too long."""
        for block in chain((each.tobytes() for each in self._tape), self._blocks):
            if offset < len(block) or not block:
                yield block[offset:]
            offset = max(offset - len(block), 0)

    def numbered(self, start: Start) -> Iterator[tuple[int, bytes]]:
        number = start.number
        for block in self.blocks(start.offset):
            if not block:
                raise self.too_long(number)
            yield from enumerate(lines := block.splitlines(), number)
            number += len(lines)

    def too_long(self, number: int) -> ValueError:
        return ValueError(
            f"{self.name}, line {number}: it is longer than the limit of "
            f"{format_bytes(MAX_LINE_BYTES)}; is this text, with one edge on each line?"
        )

    def _read_head(self) -> Head:
        lines: list[Line] = []
        number, offset, comments, size = 1, 0, 0, [0, 0]  # the bytes of rows, and of comments
        for block in self._blocks:
            if not block:
                raise self.too_long(number)
            self._tape.append(np.frombuffer(block, np.uint8))
            position = 0
            while True:
                has_room = comments < _MOST_COMMENTS and size[True] < _SAMPLE_BYTES
                gap = (_BLANK_LINES if has_room else _BLANKS_AND_COMMENTS).match(block, position)
                assert gap
                number += count_lines(block, position, gap.end())
                if not (match := LINE.match(block, gap.end())):
                    break
                position = match.end()
                line = Line(
                    number, match[1].removeprefix(BOM), offset + gap.end(), offset + position
                )
                number += 1
                if not line.text.strip(b" \t,;|") or (line.is_marked and not has_room):
                    continue
                lines.append(line)
                comments += line.is_marked
                size[line.is_marked] += len(line.text)
                rows = len(lines) - comments
                if rows == SAMPLE_ROWS or (size[False] > _SAMPLE_BYTES and rows >= _FEWEST_SAMPLED):
                    return Head(lines, is_whole_file=False)
            offset += len(block)
        return Head(lines, is_whole_file=True)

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
    room = job.reader_bytes // _BLOCKS_SHARE
    threads = max(min(thread_count(), room // (2 * MiB)), 1)
    block_bytes = min(room // threads // _BLOCK_COST, MAX_LINE_BYTES)
    is_stdin = path == STDIN
    size = None if is_stdin else path.stat().st_size or None
    tape = Tape(job.scratch_file())
    with (
        nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as file,
        decompressed(file, path) as (source, plain_name),
        job.bar(f"reading {path.name}", size, "B") as bar,
    ):
        position = 0

        def read(count: int) -> bytes:
            nonlocal position
            data = source(count)
            moved = max(file.tell() - position, 0) if size else len(data)
            position += moved
            bar.update(moved)
            traffic.get().count(read=moved)
            return data

        name = "standard input" if is_stdin else str(path)
        yield Lines(name, read, tape, block_bytes, threads, plain_name, is_file=bool(size))
    tape.close()
