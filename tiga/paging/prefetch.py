"""Reading ahead on threads."""

from __future__ import annotations

import contextvars
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(loads: Iterable[Callable[[], T]], depth: int) -> Generator[T]:
    """The result of each of `loads`, in order, with up to `depth` more running on threads.

    At most `depth + 1` are taken and not yet consumed, so that many buffers can be used in turn.
    A load's error is raised here. Close the generator before freeing the buffers.
    """
    loads = iter(loads)
    if not depth:
        yield from (load() for load in loads)
        return
    readers = ThreadPoolExecutor(depth, thread_name_prefix="tiga-reader")
    pending: deque[Future[T]] = deque()
    try:
        while True:
            for load in itertools.islice(loads, depth + 1 - len(pending)):
                pending.append(readers.submit(contextvars.copy_context().run, load))
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        readers.shutdown(cancel_futures=True)
