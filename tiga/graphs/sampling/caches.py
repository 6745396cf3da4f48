"""The arrays that sampling reads at random, each behind a cache with its part of the room."""

from __future__ import annotations

from collections.abc import Iterable

from tiga.dtypes import Array
from tiga.graphs.sampling.results import Results
from tiga.kernels.threads import thread_count
from tiga.paging.caching.row_cache import RowCache
from tiga.storage import shares
from tiga.storage.budgets import KiB
from tiga.storage.memory.buffers import Workspace
from tiga.storage.rows import RowSource

_SMALLEST_ROOM = 16 * KiB


class Caches:
    """Sources that are in memory are pinned by `work`, and the others divide a share of RAM.

    `spare` is the memory that the shares of sampling are parts of, and `left` what the caches
    leave of it.
    """

    def __init__(
        self,
        sources: Iterable[RowSource],
        work: Workspace,
        share: shares.Share = shares.SAMPLING_CACHES,
    ) -> None:
        memory, distinct = work.manager, dict.fromkeys(sources, 0)
        free = shares.LEFT_BY_TABLE(memory.available())
        self.paged = [x for x in distinct if x.size and work.pin_leaving(x, free) is None]
        one_read = _SMALLEST_ROOM + max(
            (x.read_scratch + 2 * x.row_bytes for x in self.paged), default=0
        )
        self._for_reads = max(shares.SAMPLING_READS(memory.available()), one_read)
        self.readers = self._for_reads // one_read  # threads that may take rows at once
        self.spare = max(memory.available() - self._for_reads, 0)
        rooms = distinct | _rooms(self.paged, share(self.spare))
        self.left = self.spare - sum(rooms.values())
        self._partial = {each for each in self.paged if rooms[each] < _whole(each)}
        self.are_whole = not self._partial
        self.results = Results()
        self._caches = {source: RowCache(source, room) for source, room in rooms.items()}

    def __getitem__(self, source: RowSource) -> RowCache:
        return self._caches[source]

    def pin(self, work: Workspace, threads: int) -> None:
        """Otherwise they count as available, and a read from one could push out another."""
        with work.manager.reserve(min(self._for_reads, work.manager.available()), work.what):
            for source in self.paged:
                self._caches[source].pin(work, threads)

    def expect(self, source: RowSource, indices: Iterable[Array]) -> None:
        """Those are all that will be read of `source`."""
        if source in self._partial:
            self[source].expect(indices, min(thread_count(), self.readers))

    def close(self) -> None:
        self.results.close()
        for each in self._caches.values():
            each.close()


def _rooms(sources: list[RowSource], room: int) -> dict[RowSource, int]:
    """Small sources fit whole, and the others get parts in proportion to their sizes."""
    rooms, unserved = {}, sum(each.nbytes for each in sources)
    for source in sorted(sources, key=lambda each: each.nbytes):
        whole = _whole(source)
        is_small = whole <= shares.WHOLE_CACHE(room)
        rooms[source] = whole if is_small else min(whole, room * source.nbytes // unserved)
        room, unserved = room - rooms[source], unserved - source.nbytes
    return rooms


def _whole(source: RowSource) -> int:
    return source.nbytes + source.nbytes // 16 + _SMALLEST_ROOM


def whole_room(sources: Iterable[RowSource]) -> int:
    """What caches would take that keep all of those sources that are in files."""
    return sum(_whole(each) for each in set(sources) if not each.resident)
