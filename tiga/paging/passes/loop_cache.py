"""What a loop keeps from step to step, since its graph and its fixed inputs stay the same."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial

from tiga.dtypes import Array
from tiga.kernels.threads import run_spans, thread_count
from tiga.paging.planning.tuning import tuning
from tiga.paging.topology.relations import Checked, Relation, index_dtype
from tiga.storage import shares
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import BufferManager, Workspace
from tiga.storage.rows import RowSource, Window


class LoopCache:
    """Values derived from the `fixed` inputs, and the first rows of the files that steps read."""

    def __init__(self, fixed: Iterable[RowSource]) -> None:
        self.fixed = set(fixed)
        self._derived: dict[Hashable, RowSource] = {}
        self._spare: int | None = None  # bytes that no step has needed, less those kept

    def use_spare_budget(self, memory: BufferManager) -> None:
        """Call it once no later step should need more memory than those so far."""
        if memory.ram.limit is not None:
            self._spare = shares.LOOP_CEILING(memory.ram.limit) - memory.ram.peak

    def once(self, key: Hashable, derive: Callable[[], RowSource]) -> RowSource:
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    def checked(self, relation: Relation, name: str) -> RowSource:
        """The offsets or the columns, checked as they are read. Offsets narrow if they can."""
        dtype = index_dtype(relation.num_edges + 1) if name == "offsets" else relation.columns.dtype
        return self.once((relation, name), partial(Checked, relation, name, dtype))

    def first_rows(self, source: RowSource, work: Workspace) -> Array | None:
        """As many as the spare budget holds, pinned for `work`.

        They are a clean copy, so between passes whatever needs their memory can have it at once.
        """
        if self._spare is None or not source.grain:
            return None
        return work.pin(
            self.once(("first rows", source), partial(self._read, source, work.manager))
        )

    def _read(self, source: RowSource, memory: BufferManager) -> Block:
        assert self._spare is not None
        room, scratch = min(self._spare, memory.available()), source.read_scratch
        readers = max(min(thread_count(), shares.READER_SCRATCH(room) // max(scratch, 1)), 1)
        count = min(source.shape[0], max(room - readers * scratch, 0) // max(source.row_bytes, 1))
        block = Block.create(memory, (count, *source.shape[1:]), source.dtype, room=room)
        if block.nbytes:
            with memory.workspace("keeping a part of a file") as work:
                out = work.load(block).reshape(-1)
                work.reserve(readers * scratch)
                # On threads, since touching new memory can cost more than the reading.
                step = max(tuning.get().largest_page, source.grain) // out.itemsize
                run_spans(
                    lambda low, high: source.read(low, out[low:high]), len(out), step, readers
                )
        block.stored = Window(source, block.shape)
        self._spare -= block.nbytes
        return block
