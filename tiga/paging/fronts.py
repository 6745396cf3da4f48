"""The first rows of the files that each step of a loop reads, kept in the budget that is unused.

They are clean copies, so between passes whatever needs their memory can have it without a write.
"""

from __future__ import annotations

from functools import partial

from tiga.dtypes import Array, NumpyDType
from tiga.kernels.threads import run_spans, thread_count
from tiga.paging.invariants import Loop, once_a_loop, settled_loop
from tiga.paging.sizing import LARGEST_PAGE
from tiga.paging.topology.relations import Checked, Relation, index_dtype
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, Window


class Fronts:
    """Pins them for `work`, unless that would leave it less than `free`."""

    def __init__(self, loop: Loop, work: Workspace, free: int) -> None:
        self._loop, self._work, self._free = loop, work, free

    @classmethod
    def of_the_loop(cls, work: Workspace, free: int) -> Fronts | None:
        """If one is running under the user's own budget, and has shown how much of it it needs."""
        loop, ram = settled_loop(), work.manager.ram
        if loop is None or ram.limit is None or not current_scope().explicit:
            return None
        if loop.spare is None:
            loop.spare = ram.limit * 63 // 64 - ram.peak
        return cls(loop, work, free)

    def offsets(self, relation: Relation) -> Array | None:
        return self._checked(relation, "offsets", index_dtype(relation.num_edges + 1))

    def columns(self, relation: Relation) -> Array | None:
        return self._checked(relation, "columns", relation.columns.dtype)

    def rows(self, source: RowSource) -> Array | None:
        if not source.grain:
            return None
        block = once_a_loop(("front", source), partial(self._keep, source))
        return self._work.pin_leaving(block, self._free)

    def _checked(self, relation: Relation, part: str, dtype: NumpyDType) -> Array | None:
        return self.rows(once_a_loop((relation, part), partial(Checked, relation, part, dtype)))

    def _keep(self, source: RowSource) -> Block:
        memory, scratch = self._work.manager, source.read_scratch
        assert self._loop.spare is not None
        room = min(self._loop.spare, memory.available() - self._free)
        # malloc may hold on to each reader's scratch.
        readers = max(min(thread_count(), room // 32 // max(scratch, 1)), 1)
        count = min(source.shape[0], max(room - readers * scratch, 0) // max(source.row_bytes, 1))
        block = Block.create(memory, (count, *source.shape[1:]), source.dtype, room=room)
        if block.nbytes:
            with memory.workspace("keeping a part of a file") as work:
                array = work.load(block).reshape(-1)
                work.reserve(readers * scratch)
                _read_on_threads(source, array, readers)
        block.stored = Window(source, block.shape)
        self._loop.spare -= block.nbytes
        return block


def _read_on_threads(source: RowSource, out: Array, threads: int) -> None:
    """Touching new memory can cost several times as much as the reading."""
    step = max(LARGEST_PAGE, source.grain) // out.itemsize
    run_spans(lambda begin, end: source.read(begin, out[begin:end]), len(out), step, threads)
