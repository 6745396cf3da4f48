"""Keeping ranks in step.

Before data moves, each rank tells the others what it is about to do. A rank that has failed or
taken another branch is noticed there, with a reason, and not as a hang or as garbled rows.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiga.distributed.placement import check_rank
from tiga.distributed.transports import NeighborTransport, listed
from tiga.dtypes import Array
from tiga.storage.memory.scope import current_scope
from tiga.storage.strided import page_bytes

_LONGEST_NOTE = 1 << 20  # bytes
_LONGEST_ERROR = 4096  # characters
_SHARED_ERRORS = {kind.__name__: kind for kind in (ValueError, TypeError, MemoryError, OSError)}


@dataclass
class Intent:
    """What a rank is doing, in words that must be the same on all."""

    doing: str


class _Note(NamedTuple):
    doing: str | None  # None: the rank is leaving
    error_kind: str = ""
    error: str = ""


class Flow(NamedTuple):
    """The data that a rank has moved, without the notes that keep it in step."""

    bytes_sent: int = 0
    bytes_received: int = 0
    messages_sent: int = 0


class Team:
    def __init__(self, transport: NeighborTransport) -> None:
        if not isinstance(transport, NeighborTransport):
            raise TypeError(
                f"a transport has rank, world_size and exchange, which {transport!r} has not"
            )
        check_rank(transport.rank, transport.world_size)
        self.transport, self.rank, self.size = transport, transport.rank, transport.world_size
        self.flow, self.seconds = Flow(), 0.0
        self._failure: str | None = None  # why no later message could be trusted

    @contextmanager
    def together(self, doing: str) -> Iterator[Intent]:
        """Local work that either succeeds on every rank or raises on every rank."""
        intent = Intent(doing)
        try:
            yield intent
        except Exception as error:
            kinds = (name for name, kind in _SHARED_ERRORS.items() if isinstance(error, kind))
            self._compare(_Note(doing, next(kinds, "RuntimeError"), str(error)[:_LONGEST_ERROR]))
            raise
        self._agree(intent.doing)

    @contextmanager
    def collective(self, doing: str) -> Iterator[int]:
        """Messages that all ranks take part in. Gives the most bytes that one should have."""
        started = time.perf_counter()
        message_bytes = self._agree(doing)
        with self._in_transit():
            yield message_bytes
        self.seconds += time.perf_counter() - started

    def leave(self, error: BaseException) -> None:
        """Tell the others, if they can still be told, that this rank is not going on."""
        with suppress(OSError, RuntimeError):
            self._compare(_Note(None, type(error).__name__, str(error)[:_LONGEST_ERROR]))
        self._failure = self._failure or repr(error)

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        """Contiguous arrays of any dtype, by rank. Only inside a `collective`."""
        self._carry(sends, receives)
        sent = [data.nbytes for data in sends.values() if data.size]
        self.flow = Flow(
            self.flow.bytes_sent + sum(sent),
            self.flow.bytes_received + sum(into.nbytes for into in receives.values()),
            self.flow.messages_sent + len(sent),
        )

    def swapped(self, table: Array) -> Array:
        """Row `p` of `table` goes to rank `p`, and row `p` of the result comes from it."""
        result = np.array(table, order="C")
        others = [peer for peer in range(self.size) if peer != self.rank]
        self._carry(*({peer: x[peer : peer + 1] for peer in others} for x in (table, result)))
        return result

    def gathered(self, values: Sequence[int]) -> Array:
        """A few integers from each rank, with a row for each."""
        return self.swapped(np.tile(np.array(values, np.int64), (self.size, 1)))

    def _carry(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        self.transport.exchange(_as_messages(sends), _as_messages(receives))

    @contextmanager
    def _in_transit(self) -> Iterator[None]:
        if self._failure:
            raise RuntimeError(f"the ranks can no longer communicate, after: {self._failure}")
        try:
            yield
        except BaseException as error:
            self._failure = repr(error)
            raise

    def _agree(self, doing: str) -> int:
        notes, message_bytes = self._compare(_Note(doing))
        for rank, note in enumerate(notes):
            if note.error_kind:
                kind = _SHARED_ERRORS.get(note.error_kind, RuntimeError)
                raise kind(f"on rank {rank}: {note.error}")
        if len(set(notes)) > 1:
            ranks = defaultdict(list)
            for rank, note in enumerate(notes):
                ranks[note.doing].append(rank)
            raise ValueError(
                "all ranks must make the same calls in the same order, but they differ:"
                + "".join(f"\n  {listed(each)}: {doing}" for doing, each in ranks.items())
            )
        return message_bytes

    def _compare(self, note: _Note) -> tuple[list[_Note], int]:
        """Every rank's note, and their smallest page. Notes that are all alike do not travel."""
        text = json.dumps(note).encode()
        with self._in_transit():
            header = digest(text), len(text), page_bytes(current_scope().memory)
            digests, lengths, pages = self.gathered(header).T
            notes = [note] * self.size
            if (digests != header[0]).any():
                notes = self._all_notes(text, int(lengths.max()))
            for rank, each in enumerate(notes):
                if each.doing is None:
                    raise RuntimeError(f"rank {rank} failed with {each.error_kind}: {each.error}")
        return notes, int(pages.min())

    def _all_notes(self, text: bytes, longest: int) -> list[_Note]:
        if longest > _LONGEST_NOTE:
            raise ConnectionError("a message is not one of Tiga's; give it a transport of its own")
        padded = np.frombuffer(text.ljust(longest), np.uint8)
        texts = self.swapped(np.tile(padded, (self.size, 1)))
        return [_Note(*json.loads(each.tobytes())) for each in texts]


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def _as_messages(arrays: Mapping[int, Array]) -> dict[int, Array]:
    return {p: x.reshape(-1, copy=False).view(np.uint8) for p, x in arrays.items() if x.size}
