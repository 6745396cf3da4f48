"""Block checksums (XXH3, 64 bits): computed while writing, checked while reading."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tiga.dtypes import Array
from tiga.storage.budgets import KiB, MiB
from tiga.storage.files.handles import OpenFile, damaged
from tiga.storage.files.io import in_c, traffic
from tiga.storage.rows import spans

if TYPE_CHECKING:
    from xxhash import xxh3_64

BLOCK_BYTES = 128 * KiB
READ_SCRATCH = 32 * KiB
_STEP = MiB  # read this much, then hash it while it is still in the cache
_MOST_CHECKSUMS = 2048  # read at once
_SHORTEST_LONG_READ = 3  # blocks
_LONG_READ_BLOCKS = frozenset(KiB << doublings for doublings in range(8))


def new_hash(data: bytes | memoryview = b"") -> xxh3_64:
    import xxhash

    return xxhash.xxh3_64(data)


def _checksums(blocks: memoryview, size: int) -> list[int]:
    """Of whole blocks. Past 64 KiB xxhash gives up the GIL, which is slow to get back."""
    from xxhash import xxh3_64_intdigest

    starts, half = range(0, len(blocks), size), size // 2
    if size <= BLOCK_BYTES // 2:
        return [xxh3_64_intdigest(blocks[at : at + size]) for at in starts]
    states = [new_hash(blocks[at : at + half]) for at in starts]
    for state, at in zip(states, starts, strict=True):
        state.update(blocks[at + half : at + size])
    return [state.intdigest() for state in states]


class BlockHasher:
    """Takes a stream in pieces of any size, and gives the checksum of each block that ends."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = self._room = block_bytes
        self._hash = new_hash()

    def update(self, data: memoryview) -> list[int]:
        checksums = []
        while len(data):
            if self._room == self._block_bytes < BLOCK_BYTES:
                whole = len(data) - len(data) % self._room
                checksums += _checksums(data[:whole], self._room)
                data = data[whole:]
            part, data = data[: self._room], data[self._room :]
            self._hash.update(part)
            self._room -= len(part)
            if not self._room:
                checksums += self.finish()
        return checksums

    def finish(self) -> list[int]:
        if self._room == self._block_bytes:
            return []
        checksum = self._hash.intdigest()
        self._hash.reset()
        self._room = self._block_bytes
        return [checksum]


class CheckedBytes:
    """A file from `origin` to its end. `checksums(a, b)` gives those of blocks a to b.

    If they lie in a file of their own, that is `table`.

    The bytes asked for go straight to the caller's memory and are hashed there. The rest of a
    block that is read in part passes through a small buffer.
    """

    def __init__(
        self,
        file: OpenFile,
        block_bytes: int,
        checksums: Callable[[int, int], Sequence[int] | Array],
        origin: int = 0,
        table: OpenFile | None = None,
    ) -> None:
        self.file, self.origin, self._checksums = file, origin, checksums
        self.block_bytes, self.table = block_bytes, table
        self.size = file.size - origin
        self.read_scratch = min(self.size, READ_SCRATCH)
        self.grain = min(self.size, block_bytes, _STEP)
        # A huge block holds many pages, and hashing all of it for each would be quadratic.
        self._passed_huge_blocks: set[int] = set()
        self._read = file.read if block_bytes > _STEP else file.read_unguarded

    def read(self, offset: int, into: memoryview) -> None:
        done, call = 0, in_c.get()
        if call and self.block_bytes in _LONG_READ_BLOCKS:
            done = self._read_long(partial(call, "read_checked"), offset, into)
        if done < len(into):
            self._read_by_block(offset + done, into[done:])

    def _read_long(self, reader: Callable[..., int], offset: int, into: memoryview) -> int:
        """Returns how many bytes it read. It leaves the file's short last block, and any fault."""
        size = self.block_bytes
        done, wanted = 0, min(len(into), self.size - self.size % size - offset)
        while wanted - done >= _SHORTEST_LONG_READ * size:
            first, skip = divmod(offset + done, size)
            part = into[done : min(wanted, done + _MOST_CHECKSUMS * size - skip)]
            expected = self.expected(first, first - (-(skip + len(part)) // size))
            start, target = self.origin + first * size, np.frombuffer(part, np.uint8)
            if not reader(self.file.descriptor, size, start, skip, target, len(part), expected):
                break
            traffic.get().count(read=len(expected) * size)
            done += len(part)
        return done

    def expected(self, first: int, last: int) -> Array:
        return np.asarray(self._checksums(first, last), np.uint64)

    def _read_by_block(self, offset: int, into: memoryview) -> None:
        size, end = self.block_bytes, offset + len(into)
        blocks = range(offset // size, -(-end // size))
        step = max(min(_STEP // size, _MOST_CHECKSUMS // 8), 1)
        for first in blocks[::step]:
            last = min(first + step, blocks.stop)
            low, high = max(first * size, offset), min(last * size, end)
            self._read(self.origin + low, into[low - offset : high - offset])
            expected = self.expected(first, last).tolist()
            whole = range(-(-low // size), high // size if size <= _STEP else 0)
            data = into[whole.start * size - offset :][: len(whole) * size]
            passed = _checksums(data, size) == expected[whole.start - first :][: len(whole)]
            others = sorted({first, last - 1}.difference(whole)) if passed else range(first, last)
            for block in others:
                if block not in self._passed_huge_blocks:
                    self._check(block, expected[block - first], offset, into)

    def _check(self, block: int, expected: int, offset: int, data: memoryview) -> None:
        """`data` holds the bytes from `offset` on, which cover the block or a part of it."""
        begin = block * self.block_bytes
        end = min(begin + self.block_bytes, self.size)
        low, high = max(begin, offset), min(end, offset + len(data))
        state = new_hash()
        self._hash_from_file(state, begin, low)
        state.update(data[low - offset : high - offset])
        self._hash_from_file(state, high, end)
        if state.intdigest() != expected:
            where = f"bytes {self.origin + begin} to {self.origin + end}"
            raise damaged(self.file.path, f"block {block} ({where}) fails its checksum")
        if self.block_bytes > _STEP:
            self._passed_huge_blocks.add(block)

    def _hash_from_file(self, state: xxh3_64, begin: int, end: int) -> None:
        if begin < end:
            hash_range(state, self.file, self.origin + begin, self.origin + end)


def hash_range(state: xxh3_64, file: OpenFile, begin: int, end: int) -> None:
    scratch = memoryview(bytearray(min(end - begin, READ_SCRATCH)))
    for low, high in spans(end - begin, READ_SCRATCH):
        file.read_unguarded(begin + low, scratch[: high - low])
        state.update(scratch[: high - low])
