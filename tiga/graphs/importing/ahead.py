"""Letting one stage of an import work while the next does."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from tiga.kernels.threads import thread_count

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
