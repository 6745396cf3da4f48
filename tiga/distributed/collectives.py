"""Moving and combining row sources between ranks, in messages that every budget has room for."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, zip_longest

import numpy as np

from tiga.compiler.ops.reductions import Reduce, widest
from tiga.distributed.team import Team
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSink, RowSource, front, spans


@dataclass(frozen=True)
class Route:
    """How many rows this rank sends to each rank, and receives from each."""

    name: str  # the same on all ranks
    sends: tuple[int, ...]
    receives: tuple[int, ...]

    def reversed(self) -> Route:
        return Route(f"the reverse of {self.name}", self.receives, self.sends)


def all_to_all(team: Team, route: Route, source: RowSource, sink: RowSink) -> None:
    """`source` has the rows for rank 0, then for rank 1 and so on. `sink` is filled likewise."""
    doing = f"exchanging {source.dtype} rows of shape {source.shape[1:]} for {route.name}"
    sent, received = (
        [source.row_size * rows for rows in (0, *accumulate(counts))]
        for counts in (route.sends, route.receives)
    )
    with team.collective(doing) as message_bytes, current_scope().memory.workspace(doing) as work:
        step = max(1, message_bytes // source.dtype.itemsize)
        outbox, inbox = (work.array(min(step, ends[-1]), source.dtype) for ends in (sent, received))
        work.reserve(source.read_scratch)
        for shift in range(1, team.size):  # in each round, every rank has one partner each way
            to, of = (team.rank + shift) % team.size, (team.rank - shift) % team.size
            lengths = sent[to + 1] - sent[to], received[of + 1] - received[of]
            pairs = zip_longest(*(spans(length, step) for length in lengths), fillvalue=(0, 0))
            for (begin, end), (first, last) in pairs:
                outgoing, incoming = outbox[: end - begin], inbox[: last - first]
                if outgoing.size:
                    source.read(sent[to] + begin, outgoing)
                team.exchange({to: outgoing}, {of: incoming})
                if incoming.size:
                    sink.write(received[of] + first, incoming)


def all_reduce(team: Team, ranks: range, reduce: Reduce, source: RowSource, sink: RowSink) -> None:
    """Each of `ranks` combines a part of every page and shares it, so all get the same bits."""
    doing = f"all_reduce with {reduce.name} of a {source.dtype} value of shape {source.shape}"
    mine, others = ranks.index(team.rank), [(i, p) for i, p in enumerate(ranks) if p != team.rank]
    with team.collective(doing) as message_bytes, current_scope().memory.workspace(doing) as work:
        wide = widest(source.dtype)
        step = max(1, min(source.size, message_bytes // wide.itemsize))
        buffer, terms = work.array(step, source.dtype), work.array(step + len(ranks), source.dtype)
        work.reserve(source.read_scratch + step * wide.itemsize)
        for begin, end in spans(source.size, step):
            source.read(begin, page := buffer[: end - begin])
            parts = np.array_split(page, len(ranks))
            table = front(terms, (len(ranks), len(parts[mine])))
            table[mine] = parts[mine]
            team.exchange({p: parts[i] for i, p in others}, {p: table[i] for i, p in others})
            with np.errstate(all="ignore"):
                parts[mine][...] = reduce.ufunc.reduce(table, 0, wide)
            team.exchange({p: parts[mine] for _, p in others}, {p: parts[i] for i, p in others})
            sink.write(begin, page)
