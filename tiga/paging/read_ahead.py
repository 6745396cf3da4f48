"""Reading ahead on threads."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from tiga.kernels.threads import Errand, outlast, pool

T = TypeVar("T")


def read_ahead(loads: Iterable[Callable[[], T]], depth: int, callers: int = 1) -> Generator[T]:
    """The result of each of `loads`, in order, with up to `depth` more running on threads.

    At most `depth + 1` are taken and not yet consumed, so that many buffers can be used in turn.
    A load's error is raised here. Close the generator before freeing the buffers.
    So many `callers` may do this at once without waiting for each other's threads.
    """
    loads = iter(loads)
    if not depth:
        yield from (load() for load in loads)
        return
    readers, pending = pool("reader", depth * callers), deque[Errand[T]]()
    try:
        while True:
            for load in itertools.islice(loads, depth + 1 - len(pending)):
                pending.append(Errand(readers, load))
            if not pending:
                return
            result = pending[0].result()
            pending.popleft()
            yield result
    finally:
        outlast(pending)
