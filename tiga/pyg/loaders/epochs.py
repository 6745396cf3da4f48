"""One pass of a loader: how drawing and gathering share its threads and its memory.

They usually run side by side. If both read files that are too large for that, they take turns in
rounds: many batches are drawn and spilled, and then they are gathered. Each stage then has all the
memory for its caches, and gathering knows beforehand which rows are worth keeping.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice, starmap
from typing import Any

from tiga.dtypes import Array
from tiga.graphs.sampling.caches import Caches, whole_room
from tiga.pyg.loaders.batches import Batch, BatchMaker, NoRoomError, Order
from tiga.pyg.loaders.prefetching import Group, Prefetcher, Turn
from tiga.pyg.loaders.spilling import Spill, Spilled, spill_room
from tiga.storage import shares
from tiga.storage.budgets import MiB
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource

_WHAT = "preparing batches"
_GROUP_IN_MEMORY = 4 * MiB  # with no file to sweep, a group only spares small batches some calls


class Epoch:
    """`depth` is how many groups of batches each stage may have under way."""

    def __init__(
        self, maker: BatchMaker, schedule: Iterable[Array], workers: int, depth: int
    ) -> None:
        self._maker, self._workers, self._depth = maker, workers, depth
        self._orders = starmap(Order, enumerate(schedule))
        self._unspilled = deque[Order]()  # taken from `_orders`, and in no round yet

    def batches(self) -> Generator[Any]:
        """Closing it stops the threads and frees the memory."""
        scope = current_scope()
        with scope.memory.workspace(_WHAT) as work:
            work.callback(scope.drain)
            work.reserve(shares.KEPT_BY_MALLOC(scope.memory.available()))
            whole = (
                self._in_rounds() if self._gains_by_rounds() else self._side_by_side(self._orders)
            )
            yield from map(self._maker.finished, work.enter_context(closing(whole)))

    def _gains_by_rounds(self) -> bool:
        room = shares.SAMPLING_CACHES(current_scope().memory.available())
        needs = whole_room(self._maker.drawn_from), whole_room(self._maker.gathered_from)
        return sum(needs) > room and min(needs) > shares.WHOLE_CACHE(room) and _can_spill()

    def _side_by_side(self, orders: Iterable[Order]) -> Generator[Batch]:
        maker = self._maker
        with self._stage(
            [*maker.drawn_from, *maker.gathered_from], shares.SAMPLING_CACHES
        ) as stage:
            caches = stage.caches
            drawing = stage.prefetcher(shares.SAMPLES(caches.spare), groups=1)
            gathering = stage.prefetcher(shares.BATCHES(caches.spare), groups=2)
            with closing(self._drawn(orders, drawing, caches)) as drawn:
                yield from gathering.map(
                    lambda group: maker.gather(group.items, caches), drawn, maker.whole_bytes
                )

    def _in_rounds(self) -> Generator[Batch]:
        """The first batch comes by itself, since a script may want only that."""
        yield from self._side_by_side(islice(self._orders, 1))
        while _can_spill():
            self._unspilled.extend(islice(self._orders, 1))
            if not self._unspilled:
                return
            with closing(Spill(self._maker, _WHAT)) as spill:
                self._draw_round(spill)
                yield from self._gather_round(spill)
        yield from self._side_by_side(chain(self._unspilled, self._orders))

    def _draw_round(self, spill: Spill) -> None:
        """Until the spill is full. What was drawn beyond that is drawn again in the next round."""

        def orders() -> Iterator[Order]:
            yield from list(self._unspilled)
            for order in self._orders:
                self._unspilled.append(order)
                yield order

        sources, free = self._maker.drawn_from, current_scope().memory.available()
        fits = whole_room(sources) <= shares.LONE_CACHES(free - shares.SAMPLING_READS(free))
        with self._stage(sources, shares.LONE_CACHES if fits else shares.SWEPT_CACHES) as stage:
            drawing = stage.prefetcher(shares.LONE_PREFETCH(stage.caches.left), groups=2)
            with closing(self._drawn(orders(), drawing, stage.caches, takes_all=True)) as drawn:
                for batch in drawn:
                    self._unspilled.popleft()
                    if not spill.add(batch, stage.caches.results):
                        return

    def _gather_round(self, spill: Spill) -> Generator[Batch]:
        maker = self._maker
        with self._stage(maker.gathered_from, shares.LONE_CACHES) as stage:
            caches = stage.caches
            # The model runs meanwhile, so it keeps the room that it has without rounds.
            most = caches.spare - shares.SAMPLING_CACHES(caches.spare)
            gathering = stage.prefetcher(shares.LONE_PREFETCH(min(caches.left, most)), groups=2)
            with Job(current_scope(), caches.spare, _WHAT):
                for source in dict.fromkeys(maker.gathered_from):
                    caches.expect(source, spill.wanted(source, caches.results))

            def gather(group: Group[Spilled]) -> list[Batch]:
                drawn = [spill.load(each, caches.results) for each in group.items]
                return maker.gather(drawn, caches)

            yield from gathering.map(gather, spill.batches, lambda each: each.whole_bytes)

    def _drawn(
        self, orders: Iterable[Order], drawing: Prefetcher, caches: Caches, takes_all: bool = False
    ) -> Generator[Batch]:
        """A group that outgrows its room is given up. Its batches are drawn as they are due."""
        maker = self._maker

        def draw(group: Group[Order]) -> Sequence[Batch | Order]:
            try:
                return maker.draw(group.items, caches, sum(group.sizes))
            except NoRoomError:
                return group.items

        ahead = drawing.map(draw, orders, lambda _: maker.drawing_bytes or drawing.room, takes_all)
        with closing(ahead):
            for each in ahead:
                if isinstance(each, Order):
                    yield from drawing.start(partial(maker.draw, [each], caches)).result()
                else:
                    yield each

    @contextmanager
    def _stage(self, sources: list[RowSource], share: shares.Share) -> Iterator[_Stage]:
        with current_scope().memory.workspace(_WHAT) as work:
            caches = work.enter_context(closing(Caches(sources, work, share)))
            yield _Stage(caches, work, min(self._workers, caches.readers), self._depth)


def _can_spill() -> bool:
    """A shorter round would not pay for filling the caches again."""
    return spill_room() >= current_scope().memory.available()


class _Stage:
    """Threads that read through `caches`, for as long as `work` lasts."""

    def __init__(self, caches: Caches, work: Workspace, workers: int, depth: int) -> None:
        self.caches, self._work, self._depth = caches, work, depth
        scope, claim = current_scope(), shares.SAMPLES(caches.spare) // 8

        @contextmanager
        def reading() -> Iterator[None]:
            """A model's large jobs wait for this one, and may then use the caches' room."""
            with Job(scope, claim, _WHAT), scope.memory.workspace(_WHAT) as pins:
                caches.pin(pins, workers)
                yield

        self._turn = work.enter_context(closing(Turn(reading)))
        self._threads = work.enter_context(ThreadPoolExecutor(workers, "tiga-loader"))

    def prefetcher(self, room: int, groups: int) -> Prefetcher:
        """One large group sweeps a file less often than two small ones, but uses fewer threads."""
        self._work.reserve(room)
        self.caches.results.room += room
        group_room = min(room // 2, _GROUP_IN_MEMORY) if self.caches.are_whole else room // groups
        return Prefetcher(self._threads, self._turn, self._depth, room, group_room)
