"""What a pass derives from a graph or a field is kept for as long as a loop repeats that pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tiga.storage.rows import RowSource


@dataclass
class Loop:
    fixed: set[RowSource]
    is_steady: bool
    steps_done: int = 0
    spare: int | None = None  # bytes of the budget that no step has needed, less those kept
    derived: dict[Hashable, RowSource] = field(default_factory=dict)


_innermost: ContextVar[Loop | None] = ContextVar("loop", default=None)


@contextmanager
def looping_with(fixed: Iterable[RowSource], is_steady: bool = False) -> Iterator[Loop]:
    """In a loop that `is_steady`, no step needs more memory than the first two."""
    token = _innermost.set(loop := Loop(set(fixed), is_steady))
    try:
        yield loop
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


def settled_loop() -> Loop | None:
    """The loop that is running, if no later step should need more memory than those so far."""
    loop = _innermost.get()
    return loop if loop is not None and loop.is_steady and loop.steps_done >= 2 else None
