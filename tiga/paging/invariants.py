"""What a pass derives from a graph or a field is kept for as long as a loop repeats that pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tiga.storage.rows import RowSource


@dataclass
class _Loop:
    fixed: set[RowSource]
    derived: dict[Hashable, RowSource] = field(default_factory=dict)


_innermost: ContextVar[_Loop | None] = ContextVar("loop", default=None)


@contextmanager
def looping_with(fixed: Iterable[RowSource]) -> Iterator[None]:
    token = _innermost.set(_Loop(set(fixed)))
    try:
        yield
    finally:
        _innermost.reset(token)


def is_invariant(source: RowSource) -> bool:
    """Whether a loop is running that reads `source` in every step."""
    loop = _innermost.get()
    return loop is not None and source in loop.fixed


def once_a_loop(key: Hashable, derive: Callable[[], RowSource]) -> RowSource:
    """Outside a loop nothing is kept, since the owner of borrowed memory may change it."""
    if (loop := _innermost.get()) is None:
        return derive()
    if key not in loop.derived:
        loop.derived[key] = derive()
    return loop.derived[key]
