"""Threads that each take the next item of a sequence, and wait for earlier ones only if asked."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from tiga.kernels.threads import run_tasks

T = TypeVar("T")


class _AbandonedError(Exception):
    """Another thread has failed, and raises its own error."""


class Turns:
    """No thread hands an item to another: waking one costs as much as reading a megabyte."""

    def __init__(self) -> None:
        self._taking, self._finishing = threading.Lock(), threading.Condition(threading.Lock())
        self._taken, self._unfinished, self._has_failed = 0, set[int](), False

    def run(
        self, take: Callable[[int], T | None], work: Callable[[T, int, int], object], lanes: int
    ) -> None:
        """Call `work(take(lane), turn, lane)` until `take`, which runs alone, returns None."""

        def lane(index: int, _: int) -> None:
            try:
                while not self._has_failed:
                    with self._taking:
                        if (item := take(index)) is None:
                            return
                        turn, self._taken = self._taken, self._taken + 1
                        with self._finishing:
                            self._unfinished.add(turn)
                    work(item, turn, index)
                    with self._finishing:
                        self._unfinished.remove(turn)
                        self._finishing.notify_all()
            except _AbandonedError:
                pass
            except BaseException:
                with self._finishing:
                    self._has_failed = True
                    self._finishing.notify_all()
                raise

        run_tasks(lane, lanes, lanes)

    def wait_for(self, turn: int) -> None:
        """Until it and all before it are finished. The caller's own turn is a later one."""
        with self._finishing:
            self._finishing.wait_for(lambda: self._has_failed or min(self._unfinished) > turn)
        if self._has_failed:
            raise _AbandonedError
