"""Threads that each take the next item of a sequence, and wait for earlier ones only if asked."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from tiga.kernels.threads import run_tasks

T = TypeVar("T")
Bell = SimpleQueue[None]
Take = Callable[[int], T | None]
Work = Callable[[T, int, int], object]

_BUSY_SHARE = 0.85  # of its time; a thread that has less of a CPU is waiting for a disk
_HICCUP = 0.01  # seconds that it may lose besides, to the scheduler or the GIL


class _AbandonedError(Exception):
    """Another thread has failed, and raises its own error."""


class Turns:
    """No thread hands an item to another, since waking one costs as much as reading a megabyte.

    It uses no `Condition` or `Event`: they are written in Python, so Ctrl-C can leave them locked.
    """

    def __init__(self) -> None:
        self._taking, self._taken, self._unfinished = threading.Lock(), 0, set[int]()
        self._has_failed = self._spares_may_start = False
        self._awaiting_turns: set[Bell] = set()
        self._spares: set[Bell] = set()

    def run(self, take: Take[T], work: Work[T], lanes: int, threads: int) -> None:
        """Call `work(take(lane), turn, lane)` until `take`, which runs alone, returns None.

        The lanes beyond `threads` join only if the others leave their CPUs idle.
        """

        def lane(index: int, _: int) -> None:
            with suppress(_AbandonedError):
                if index >= threads:
                    self._wait_until(lambda: self._spares_may_start, self._spares)
                self._work_through(take, work, index)
                self._call_spares()

        run_tasks(lane, lanes, lanes, on_error=self._fail)

    def wait_for(self, turn: int) -> None:
        """Until it and all before it are finished. The caller's own turn is a later one."""
        self._wait_until(lambda: min(self._unfinished.copy()) > turn, self._awaiting_turns)

    def _work_through(self, take: Take[T], work: Work[T], lane: int) -> None:
        started, used = time.perf_counter(), time.thread_time()
        while not self._has_failed:
            with self._taking:
                if (item := take(lane)) is None:
                    return
                turn, self._taken = self._taken, self._taken + 1
                self._unfinished.add(turn)
            work(item, turn, lane)
            self._unfinished.remove(turn)
            _ring(self._awaiting_turns)
            elapsed = time.perf_counter() - started
            if time.thread_time() - used + _HICCUP < _BUSY_SHARE * elapsed:
                self._call_spares()

    def _call_spares(self) -> None:
        self._spares_may_start = True
        _ring(self._spares)

    def _fail(self) -> None:
        self._has_failed = True
        _ring(self._spares | self._awaiting_turns)

    def _wait_until(self, is_ready: Callable[[], bool], waiting: set[Bell]) -> None:
        waiting.add(bell := Bell())
        while not (self._has_failed or is_ready()):
            with suppress(Empty):  # a second Ctrl-C may stop the ringing
                bell.get(timeout=1)
        waiting.remove(bell)
        if self._has_failed:
            raise _AbandonedError


def _ring(bells: set[Bell]) -> None:
    for bell in bells.copy():
        bell.put(None)
