"""What a pass derives from a graph or a field is kept for as long as a loop repeats that pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tiga.dtypes import Array
from tiga.storage.blocks import Block
from tiga.storage.buffers import Workspace
from tiga.storage.rows import RowSource, Window
from tiga.storage.scope import current_scope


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


def kept_front(source: RowSource, work: Workspace, free: int) -> Array | None:
    """The first rows of a file that every step reads, in the part of the budget that is unused.

    They are a clean copy, so after `work` whatever needs their memory can have it without a write.
    None are given if that would leave less than `free`, as in a step that needs more than expected.
    """
    loop, scope = _innermost.get(), current_scope()
    if loop is None or not loop.is_steady or loop.steps_done < 2 or not source.grain:
        return None
    if not scope.explicit or (limit := scope.memory.ram.limit) is None:
        return None

    def front() -> RowSource:
        if loop.spare is None:
            loop.spare = limit * 63 // 64 - scope.memory.ram.peak
        room = max(min(loop.spare, scope.memory.available() - free) - source.read_scratch, 0)
        shape = (min(source.shape[0], room // max(source.row_bytes, 1)), *source.shape[1:])
        block = Block(scope.memory, shape, source.dtype, stored=Window(source, shape))
        if block.nbytes:
            block.restore()
            loop.spare -= block.nbytes
        return block

    return work.pin_leaving(once_a_loop(("front", source), front), free)
