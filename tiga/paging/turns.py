"""Threads that each take the next item of a sequence, and wait for earlier ones only if asked."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tiga.kernels.threads import run_tasks

T = TypeVar("T")
Take = Callable[[int], T | None]
Work = Callable[[T, int, int], object]

_BUSY_SHARE = 0.85  # of its time; a thread that has less of a CPU is waiting for a disk
_SHORTEST_SAMPLE = 0.02  # seconds


class _AbandonedError(Exception):
    """Another thread has failed, and raises its own error."""


class Turns:
    """No thread hands an item to another, since waking one costs as much as reading a megabyte."""

    def __init__(self) -> None:
        self._taking, self._finishing = threading.Lock(), threading.Condition(threading.Lock())
        self._taken, self._unfinished, self._has_failed = 0, set[int](), False
        self._spares_may_start = threading.Event()

    def run(self, take: Take[T], work: Work[T], lanes: int, threads: int) -> None:
        """Call `work(take(lane), turn, lane)` until `take`, which runs alone, returns None.

        The lanes beyond `threads` join only if the others leave their CPUs idle.
        """

        def lane(index: int, _: int) -> None:
            try:
                # Ctrl-C may stop the lane that would call this one before it has begun.
                while index >= threads and not self._spares_may_start.wait(1) and self._unfinished:
                    pass
                with suppress(_AbandonedError):
                    self._work_through(take, work, index)
            except BaseException:
                with self._finishing:
                    self._has_failed = True
                    self._finishing.notify_all()
                raise
            finally:
                self._spares_may_start.set()

        run_tasks(lane, lanes, lanes)

    def wait_for(self, turn: int) -> None:
        """Until it and all before it are finished. The caller's own turn is a later one."""
        with self._finishing:
            self._finishing.wait_for(lambda: self._has_failed or min(self._unfinished) > turn)
        if self._has_failed:
            raise _AbandonedError

    def _work_through(self, take: Take[T], work: Work[T], lane: int) -> None:
        started, used = time.perf_counter(), time.thread_time()
        while not self._has_failed:
            with self._taking:
                if (item := take(lane)) is None:
                    return
                turn, self._taken = self._taken, self._taken + 1
                with self._finishing:
                    self._unfinished.add(turn)
            work(item, turn, lane)
            with self._finishing:
                self._unfinished.remove(turn)
                self._finishing.notify_all()
            elapsed = time.perf_counter() - started
            if elapsed > _SHORTEST_SAMPLE and time.thread_time() - used < _BUSY_SHARE * elapsed:
                self._spares_may_start.set()
