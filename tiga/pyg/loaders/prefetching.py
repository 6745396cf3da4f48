"""Preparing items on threads, in groups, as far ahead of their consumer as there is room."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from tiga.kernels.threads import Errand, outlast

T = TypeVar("T")
U = TypeVar("U")

_LARGEST_GROUP = 256


class Turn:
    """Keeps a context open for as long as any thread has work: what they need of the budget.

    It may close on another thread than it opened on, so it has context variables of its own.
    """

    def __init__(self, open_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._open_context, self._variables = open_context, copy_context()
        self._stack, self._lock, self._users = ExitStack(), threading.Lock(), 0

    def join(self) -> None:
        with self._lock:
            if not self._users:
                self._variables.run(self._stack.enter_context, self._open_context())
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.close()

    def close(self) -> None:
        """For work that was cancelled, and so never leaves."""
        self._variables.run(self._stack.close)


class Group(NamedTuple, Generic[T]):
    items: list[T]
    sizes: list[int]


@dataclass(frozen=True)
class Prefetcher:
    """Items under way take at most `room` bytes, apart from the one that the consumer waits for."""

    threads: ThreadPoolExecutor
    turn: Turn
    depth: int  # groups at once
    room: int
    group_room: int

    def map(
        self,
        prepare: Callable[[Group[T]], Sequence[U]],
        items: Iterable[T],
        size: Callable[[T], int],
        takes_all: bool = False,
    ) -> Generator[U]:
        """The result for each item, in order. An error of `prepare` is raised here.

        Unless the consumer `takes_all`, the lead grows with what has been consumed, so a loop
        that ends early wastes little.
        """
        consumed = 4 * _LARGEST_GROUP if takes_all else 0
        groups = self._groups(items, size, consumed)
        errands, ready, sizes = deque[Errand[Sequence[U]]](), deque[U](), deque[int]()

        def may_start(group: Group[T]) -> bool:
            return not sizes or (
                len(errands) < self.depth
                and len(sizes) + len(group.sizes) <= 2 + consumed // 2
                and sum(sizes) - sizes[0] + sum(group.sizes) <= self.room
            )

        try:
            upcoming = next(groups, None)
            while upcoming or sizes:
                while upcoming and may_start(upcoming):
                    errands.append(self.start(partial(prepare, upcoming)))
                    sizes.extend(upcoming.sizes)
                    upcoming = next(groups, None)
                if not ready:
                    ready.extend(errands[0].result())
                    errands.popleft()
                sizes.popleft()
                consumed += 1
                yield ready.popleft()
        finally:
            outlast(errands)
            ready.clear()

    def start(self, task: Callable[[], U]) -> Errand[U]:
        def run() -> U:
            try:
                return task()
            finally:
                self.turn.leave()

        self.turn.join()
        return Errand(self.threads, run)

    def _groups(
        self, items: Iterable[T], size: Callable[[T], int], first: int
    ) -> Iterator[Group[T]]:
        group = Group[T]([], [])
        for number, item in enumerate(items, first):
            group.items.append(item)
            group.sizes.append(size(item))
            is_full = sum(group.sizes) + max(group.sizes) > self.group_room
            if is_full or len(group.items) > min(number // 4, _LARGEST_GROUP):
                yield group
                group = Group([], [])
        if group.items:
            yield group
