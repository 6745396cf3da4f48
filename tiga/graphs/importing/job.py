"""What the stages of one import share: the budget, scratch files, progress bars and the account."""

from __future__ import annotations

import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from tiga.graphs.importing.account import Account
from tiga.storage.budgets import MiB, format_bytes
from tiga.storage.memory.buffers import BufferManager, Workspace
from tiga.storage.memory.scratch import ScratchFile

SMALLEST_BUDGET = 1 * MiB
_OFFSET_BYTES = 8
_WHAT = "importing a graph"


class Bar(Protocol):
    def update(self, n: int) -> object: ...


class Job(Workspace):
    """Whatever is registered here is given back when the import ends, however it ends."""

    def __init__(self, memory: BufferManager, progress: bool | None, store: Path) -> None:
        super().__init__(memory, _WHAT)
        self._progress = progress
        self.account = Account()
        self.read_a_transpose = False  # whether a source is a store that has one
        self._free_bytes = shutil.disk_usage(store.absolute().parent).free
        self.most_rows = self._free_bytes // _OFFSET_BYTES
        budget = memory.available()
        if budget < SMALLEST_BUDGET:
            raise memory.ram.shortage(SMALLEST_BUDGET, _WHAT, "Give it that much or more")
        self.reader_bytes = min(budget // 4, 64 * MiB)
        """What the reader of a file may allocate."""
        self.chunk_bytes = min(budget // 16, 8 * MiB)
        """What one chunk may cost, with all the temporary arrays that are made from it."""
        # A stage has a chunk, and hands one on. These shares come from malloc, which may keep
        # what is freed, so they stay reserved to the end.
        self.reserve(self.reader_bytes + 2 * self.chunk_bytes)

    def too_many(self, rows: int) -> str:
        """Why a store cannot have more than `most_rows`."""
        needed, free = format_bytes(rows * _OFFSET_BYTES), format_bytes(self._free_bytes)
        return f"{rows} rows need {needed} of offsets, and the disk has {free} free"

    def scratch_file(self) -> ScratchFile:
        file = self.manager.scratch_file(self.what)
        self.callback(file.close)
        return file

    def bar(self, title: str, total: int | None, unit: str) -> AbstractContextManager[Bar]:
        from tqdm import tqdm

        hidden = None if self._progress is None else not self._progress
        bar: AbstractContextManager[Bar] = tqdm(
            desc=title, total=total, unit=unit, unit_scale=True, leave=False, disable=hidden
        )
        return bar
