"""Letting the stages of an import work at the same time."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from tiga.kernels.threads import run_tasks, thread_count

_MOST_THREADS = 4
_ROWS_WORTH_A_THREAD = 1 << 15
_Item = TypeVar("_Item")


@contextmanager
def ahead(items: Iterable[_Item]) -> Iterator[Iterator[_Item]]:
    """The same items, each made on another thread while the one before is used.

    So an item must stay valid after the next is made, and making one must not wait for long.
    """
    source, context = iter(items), contextvars.copy_context()
    if thread_count() == 1:
        yield source
        return

    def make() -> tuple[_Item, ...]:
        return next(((item,) for item in source), ())

    with ThreadPoolExecutor(1, thread_name_prefix="tiga-import") as maker:

        def taken() -> Iterator[_Item]:
            coming = maker.submit(context.run, make)
            while made := coming.result():
                coming = maker.submit(context.run, make)
                yield made[0]

        yield taken()


def run_all(tasks: Sequence[Callable[[], object]], rows: int) -> None:
    """Side by side, if each has enough `rows` to work on."""
    threads = min(thread_count(), _MOST_THREADS) if rows >= _ROWS_WORTH_A_THREAD else 1
    run_tasks(lambda index, _: tasks[index](), len(tasks), threads)
