"""Threads that each take the next page, and wait for earlier pages only where the order matters."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from tiga.kernels.threads import run_tasks

T = TypeVar("T")
Wakeup = SimpleQueue[None]
Take = Callable[[int], T | None]
Work = Callable[[T, int, int], object]

_BUSY_SHARE = 0.85  # of its time; a thread that has less of a CPU is waiting for a disk
_HICCUP = 0.01  # seconds that it may lose besides, to the scheduler or the GIL


class _AbandonedError(Exception):
    """Another thread has failed, and raises its own error."""


class PageOrder:
    """No thread hands a page to another, since waking one costs as much as reading a megabyte.

    It uses no `Condition` or `Event`: they are written in Python, so Ctrl-C can leave them locked.
    """

    def __init__(self) -> None:
        self._taking, self._taken, self._unfinished = threading.Lock(), 0, set[int]()
        self._has_failed = self._spares_may_start = False
        self._waiting: set[Wakeup] = set()
        self._spares: set[Wakeup] = set()

    def run(self, take: Take[T], work: Work[T], slots: int, threads: int) -> None:
        """Call `work(take(slot), number, slot)` until `take`, which runs alone, returns None.

        Each slot has a thread. Those beyond `threads` join only if the others leave CPUs idle.
        """

        def thread(index: int, _: int) -> None:
            with suppress(_AbandonedError):
                if index >= threads:
                    self._wait_until(lambda: self._spares_may_start, self._spares)
                self._work_through(take, work, index)
                self._call_spares()

        run_tasks(thread, slots, slots, on_error=self._fail)

    def wait_for(self, number: int) -> None:
        """Until that page and all before it are finished. The caller's own is a later one."""
        self._wait_until(lambda: min(self._unfinished.copy()) > number, self._waiting)

    def _work_through(self, take: Take[T], work: Work[T], slot: int) -> None:
        started, used = time.perf_counter(), time.thread_time()
        while not self._has_failed:
            with self._taking:
                if (page := take(slot)) is None:
                    return
                number, self._taken = self._taken, self._taken + 1
                self._unfinished.add(number)
            work(page, number, slot)
            self._unfinished.remove(number)
            _wake(self._waiting)
            elapsed = time.perf_counter() - started
            if time.thread_time() - used + _HICCUP < _BUSY_SHARE * elapsed:
                self._call_spares()

    def _call_spares(self) -> None:
        self._spares_may_start = True
        _wake(self._spares)

    def _fail(self) -> None:
        self._has_failed = True
        _wake(self._spares | self._waiting)

    def _wait_until(self, is_ready: Callable[[], bool], waiting: set[Wakeup]) -> None:
        waiting.add(wakeup := Wakeup())
        while not (self._has_failed or is_ready()):
            with suppress(Empty):  # a second Ctrl-C may stop `_wake`
                wakeup.get(timeout=1)
        waiting.remove(wakeup)
        if self._has_failed:
            raise _AbandonedError


def _wake(wakeups: set[Wakeup]) -> None:
    for wakeup in wakeups.copy():
        wakeup.put(None)
