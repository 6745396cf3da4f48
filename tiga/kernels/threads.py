"""The threads that run kernels."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable, Reversible
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from tiga.storage.budgets import cgroup_settings
from tiga.storage.rows import spans
from tiga.storage.settings import integer_setting

T = TypeVar("T")


def thread_count() -> int:
    """`TIGA_NUM_THREADS`, or else the number of CPUs that this process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return integer_setting("TIGA_NUM_THREADS") or min([usable or 1, *cpu_quotas()])


@cache
def cpu_quotas(root: Path = Path("/")) -> tuple[int, ...]:
    """The CPU time that each cgroup around this process allows, rounded up to whole CPUs."""
    quotas = []
    for group in cgroup_settings("cpu", ("max", "cfs_quota_us", "cfs_period_us"), root):
        words = " ".join(group.values()).split()  # v2 has both numbers in one file
        if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no quota
            quotas.append(-(-int(words[0]) // int(words[1])))
    return tuple(quotas)


def run_spans(task: Callable[[int, int], object], count: int, step: int, threads: int) -> None:
    """Call `task(begin, end)` for each `step` of `count` items."""
    parts = list(spans(count, step))
    run_tasks(lambda part, _: task(*parts[part]), len(parts), threads)


def run_tasks(
    task: Callable[[int, int], object],
    count: int,
    threads: int,
    on_error: Callable[[], None] = lambda: None,
) -> None:
    """Call `task(index, thread)` for each index below `count`, on the caller and its helpers.

    No task is still running when this returns or raises, so its buffers can be reused. `on_error`
    can tell long tasks to end, after one has failed or on Ctrl-C.
    """
    indices = iter(range(count))

    def stop() -> None:
        on_error()
        for _ in indices:  # leave the other threads nothing to start
            pass

    def work(thread: int) -> None:
        try:
            for index in indices:
                task(index, thread)
        except BaseException:
            stop()
            raise

    helpers: list[Errand[None]] = []
    try:
        for thread in range(1, min(threads, count)):
            helpers.append(Errand(pool("kernel", threads - 1), partial(work, thread)))
        work(0)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except BaseException:
        stop()
        raise
    finally:
        outlast(helpers)


class Errand(Generic[T]):
    """A call on a pool's thread. Once it is over, the pool refers to none of its data.

    A bare future's function and result stay alive until the thread next runs, and so would the
    values that the caller believes it has freed.
    """

    def __init__(self, threads: ThreadPoolExecutor, function: Callable[[], T]) -> None:
        self._call = [(contextvars.copy_context(), function)]
        self._result, self._error = list[T](), list[BaseException]()
        self._future = threads.submit(self._run)
        self.cancel = self._future.cancel

    def _run(self) -> None:
        try:
            context, function = self._call.pop()
            self._result.append(context.run(function))
        except BaseException as error:
            self._error.append(error)

    def result(self) -> T:
        """Wait for it. This can be asked once."""
        self._future.result()
        if self._error:
            raise self._error.pop()
        return self._result.pop()

    def abandon(self) -> None:
        """Cancel it, or wait for it and drop what it gave."""
        if not self.cancel():
            self._future.result()
        for each in (self._call, self._result, self._error):
            each.clear()


def outlast(errands: Reversible[Errand[Any]]) -> None:
    """Abandon them, even on Ctrl-C, since they have pointers into the caller's buffers."""
    try:
        for errand in reversed(errands):  # those that have not started are the last
            errand.abandon()
    except BaseException:
        outlast(errands)
        raise


@cache
def pool(purpose: str, workers: int) -> ThreadPoolExecutor:
    """Threads that last, and that all passes share."""
    return ThreadPoolExecutor(workers, thread_name_prefix=f"tiga-{purpose}")


os.register_at_fork(after_in_child=pool.cache_clear)  # threads do not survive a fork
