"""Work on the edges that join the same pair of nodes, for graphs and for the importer.

Edges come and go in chunks of `[sources, destinations, *fields]`, each valid until the next.
`columns` has the row shape and dtype of each field. `room` is the RAM for one external sort; two
are at work at once, also when one function feeds another.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array, category
from tiga.graphs.reshaping.combining import combined
from tiga.paging.sorting.external import Sorter
from tiga.paging.sorting.radix import Column, row_bytes
from tiga.paging.topology.relations import INT64, index_dtype
from tiga.storage import shares
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import spans

Chunk = Sequence[Array]

_WHAT = "sorting edges by their pairs"
_WORD: Column = ((), INT64)
_LONGEST_STEP = 1 << 16  # its temporaries stay in the cache


class Census(NamedTuple):
    loops: int
    duplicates: int
    """Edges that repeat the source and destination of another."""
    symmetric: bool


def undirected(
    chunks: Iterable[Chunk], columns: Sequence[Column], num_nodes: int, room: int | None = None
) -> Generator[Chunk]:
    """Each edge and its reverse, grouped by destination, otherwise in the order given.

    An edge and a later reverse with equal fields are one undirected edge, and a loop stays single.
    So a pair that has `a` edges one way and `b` the other ends with `max(a, b)` each way.
    """
    return _undirected(chunks, columns, num_nodes, _Sorts(columns, room))


def simple(
    chunks: Iterable[Chunk],
    columns: Sequence[Column],
    num_src: int,
    num_dst: int,
    combine: Sequence[str],
    loops: bool = False,
    room: int | None = None,
) -> Generator[Chunk]:
    """One edge for each pair, by destination and then source. `combine` has a rule for each field.

    Loops are dropped unless `loops`.
    """
    sorts, key = _Sorts(columns, room), _PairKey(num_dst, num_src)

    def keyed() -> Iterator[Chunk]:
        for chunk in sorts.in_steps(chunks):
            src, dst, *fields = chunk if loops else _where(chunk[0] != chunk[1], chunk)
            yield [*key.pack(dst, src), *fields]

    def merged() -> Generator[Chunk]:
        with sorts:
            ordered = sorts.by(key.words, keyed(), columns)
            for keys, fields in combined(_with_starts(ordered, key.words), key.words, combine):
                dst, src = key.unpack(keys)
                yield [src, dst, *fields]

    return merged()


def census(chunks: Iterable[Chunk], num_src: int, num_dst: int, room: int | None = None) -> Census:
    """A graph whose sources are not its destinations has no loops, and is not symmetric."""
    count, is_square = max(num_src, num_dst), num_src == num_dst
    key = _PairKey(count, 2 * count)
    loops = duplicates = balance = 0
    symmetric, last_pair = is_square, None

    def keyed() -> Iterator[Chunk]:
        for src, dst, *_ in sorts.in_steps(chunks):
            yield key.pack(
                np.minimum(src, dst), 2 * np.maximum(src, dst, dtype=INT64) + (src > dst)
            )

    with _Sorts([], room) as sorts:
        for keys, starts in _with_starts(sorts.by(key.words, keyed(), []), key.words):
            duplicates += len(starts) - int(np.count_nonzero(starts))
            low, rest = key.unpack(keys)
            pair = [low, rest >> 1]
            is_loop = pair[0] == pair[1]
            loops += int(np.count_nonzero(is_loop)) * is_square
            steps = (1 - 2 * (rest & 1)) * ~is_loop
            after = balance + np.cumsum(steps)
            symmetric &= not (after - steps)[_starts(pair, last_pair)].any()
            balance, last_pair = int(after[-1]), [each[-1] for each in pair]
    return Census(loops, duplicates, symmetric and not balance)


def _undirected(
    chunks: Iterable[Chunk], columns: Sequence[Column], num_nodes: int, sorts: _Sorts
) -> Generator[Chunk]:
    memory, end = current_scope().memory, ((), index_dtype(num_nodes))
    spools = [Spool(memory, dtype, shape) for shape, dtype in (end, end, *columns)]
    key = _PairKey(num_nodes, num_nodes)
    words = key.words + bool(columns)

    def keyed() -> Iterator[Chunk]:
        for chunk in sorts.in_steps(chunks):
            src, dst, *fields = chunk
            places = np.arange(spools[0].count, spools[0].count + len(src))
            for spool, values in zip(spools, chunk, strict=True):
                spool.append(values)
            pair = key.pack(np.minimum(src, dst), np.maximum(src, dst))
            digest = [_digest(fields)] if fields else []
            yield _where(src != dst, [*pair, *digest, 2 * places + (src > dst)])

    with sorts:
        repeats = _repeats(_with_starts(sorts.by(words, keyed(), [_WORD]), words))
        dropped = Spool(memory, INT64)
        for (places,) in sorts.by(1, repeats, []):
            dropped.append(places)
        edges = [spool.finish() for spool in spools]
        doubled = _doubled(edges, dropped.finish(), sorts.step // 2 + 1)
        del spools[:], edges, dropped
        for dst, src, *fields in sorts.by(1, doubled, [end, *columns]):
            yield [src, dst, *fields]


def _repeats(groups: Iterable[tuple[Chunk, Array]]) -> Iterator[Chunk]:
    """The places of the edges that an earlier edge of their group has already given as its reverse.

    Those are the edges that bring the group's count of one direction less the other nearer to 0.
    """
    balance = 0
    for (*_, tags), starts in groups:
        steps = 1 - 2 * (tags & 1)
        before = np.cumsum(steps) - steps
        before -= np.concatenate([[-balance], before[starts]])[np.cumsum(starts)]
        balance = int(before[-1] + steps[-1])
        yield [tags[before * steps < 0] >> 1]


def _doubled(edges: Sequence[Block], dropped: Block, step: int) -> Iterator[Chunk]:
    """`[destinations, sources, *fields]` of each edge that is not dropped, and of its reverse."""
    done = 0
    for begin, end in spans(edges[0].shape[0], step):
        src, dst, *fields = (each.rows(begin, end) for each in edges)
        places = dropped.rows(done, min(done + end - begin, dropped.size))
        places = places[: places.searchsorted(end)]
        done += len(places)
        wanted = np.stack([np.ones(len(src), bool), src != dst], 1)
        wanted[places - begin] = False
        chosen = np.flatnonzero(wanted)
        ends = np.stack([dst, src], 1).reshape(-1)
        yield [ends[chosen], ends[chosen ^ 1], *(each.take(chosen >> 1, 0) for each in fields)]


def _digest(fields: Sequence[Array]) -> Array:
    """63 bits of each edge's fields, which tell apart the edges of one pair. NaN equals NaN."""
    digest = np.zeros(len(fields[0]), np.uint64)
    for field in fields:
        values = np.ascontiguousarray(field).reshape(len(field), -1)
        if category(values.dtype) in "fc":
            values = values.view(values.real.dtype)
            values = np.where(np.isnan(values), np.nan, values + 0)  # -0.0 + 0 is 0.0
        salts = _mixed(np.arange(1, values.shape[1] + 1, dtype=np.uint64))
        words = _mixed(values.view(f"u{values.itemsize}") ^ salts)
        digest = _mixed(digest + words.sum(1, dtype=np.uint64))
    return (digest >> 1).view(INT64)


def _mixed(words: Array) -> Array:
    """SplitMix64's finalizer."""
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> 31)


def _where(mask: Array, chunk: Chunk) -> Chunk:
    if mask.all():
        return chunk
    chosen = np.flatnonzero(mask)
    return [each.take(chosen, 0) for each in chunk]


def _starts(keys: Chunk, previous: Sequence[int] | None) -> Array:
    """Whether each record's keys differ from those before it."""
    starts = np.zeros(len(keys[0]), bool)
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    starts[0] = previous != [key[0] for key in keys]
    return starts


def _with_starts(ordered: Iterable[Chunk], words: int) -> Iterator[tuple[Chunk, Array]]:
    previous = None
    for chunk in ordered:
        starts, previous = _starts(chunk[:words], previous), [key[-1] for key in chunk[:words]]
        yield chunk, starts


class _PairKey:
    """Two numbers as a sort key: one word if they fit in it, else two."""

    def __init__(self, majors: int, minors: int) -> None:
        self._shift = max(minors - 1, 0).bit_length()
        self.words = 1 if majors << self._shift <= 1 << 63 else 2

    def pack(self, major: Array, minor: Array) -> Chunk:
        major = major.astype(INT64, copy=False)
        return [major << self._shift | minor] if self.words == 1 else [major, minor]

    def unpack(self, keys: Chunk) -> Chunk:
        if self.words == 2:
            return keys[:2]
        return [keys[0] >> self._shift, keys[0] & (1 << self._shift) - 1]


class _Sorts(ExitStack):
    """Stable external sorts, and the memory for working on `step` records between them."""

    def __init__(self, columns: Sequence[Column], room: int | None) -> None:
        super().__init__()
        self._memory = current_scope().memory
        self._room = shares.TWO_SORTS(self._memory.available()) if room is None else room
        self._temporaries = 128 + 12 * sum(map(row_bytes, columns))
        self.step = min(max(self._room // 4 // self._temporaries, 1), _LONGEST_STEP)

    def __enter__(self) -> _Sorts:
        self.enter_context(self._memory.reserve(self.step * self._temporaries, _WHAT))
        return self

    def in_steps(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            for begin, end in spans(len(chunk[0]), self.step):
                yield [each[begin:end] for each in chunk]

    def by(self, words: int, chunks: Iterable[Chunk], payload: Sequence[Column]) -> Iterator[Chunk]:
        """Records in the order of their first `words` columns, by one sort for each."""
        for word in reversed(range(words)):
            chunks = self._by_word(word, chunks, [*[_WORD] * (words - 1), *payload])
        return self.in_steps(chunks)

    def _by_word(self, word: int, chunks: Iterable[Chunk], rest: list[Column]) -> Iterator[Chunk]:
        with self.enter_context(Sorter(self._memory, self._room, rest, _WHAT)) as sorter:
            for chunk in chunks:
                sorter.add(chunk[word], *chunk[:word], *chunk[word + 1 :])
            for key, *others in sorter.sorted():
                yield [*others[:word], key, *others[word:]]
