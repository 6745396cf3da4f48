"""Numbering strings, and integers too many to keep in memory.

A resident table gives each id a provisional number. When the table is full, an epoch ends: its
ids go to disk as a sorted run, and the table starts afresh. Merging the runs gives each id its
row. An epoch's map from numbers to rows is smaller than its table was, so it too is resident.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import Ids
from tiga.graphs.importing.id_tape import IdTape
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.string_runs import STRING_BYTES, Run, rank_runs, read
from tiga.graphs.importing.string_table import ENTRY_BYTES, MOST_ENTRIES, MOST_TEXT, StringTable
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.tape import Tape
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import spans

# With its sign flipped and its high byte first, an integer sorts as a string of eight bytes.
_SIGN = np.int64(-(2**63))
_SORTABLE = np.dtype(">i8")


@dataclass(frozen=True)
class _Epoch:
    batches: int
    run: Run
    numbers: ScratchFile  # the provisional number of each string in the run


class DictionaryNumbering:
    def __init__(self, ids: IdTape, writer: StoreWriter, job: Job) -> None:
        self._job, self._writer, self._of_strings = job, writer, ids.has_strings
        self._step = job.chunk_bytes // STRING_BYTES
        self._numbers = Tape(job.scratch_file())
        self._epochs = list(self._intern(ids))
        ids.close()
        self.count = rank_runs([epoch.run for epoch in self._epochs], self._store, job)
        largest = max(epoch.run.count for epoch in self._epochs)
        self._row_of = job.array(largest, np.int32 if self.count <= 2**31 else np.int64)

    def rows(self) -> Iterator[Array]:
        batches, row_of = iter(self._numbers), self._row_of
        for epoch in self._epochs:
            for begin, end in spans(epoch.run.count, self._step):
                numbers = read(epoch.numbers, np.int32, begin, end - begin)
                row_of[numbers] = epoch.run.final_ranks(np.arange(begin, end))
            yield from map(row_of.take, islice(batches, epoch.batches))
        self._numbers.close()

    def _intern(self, ids: IdTape) -> Iterator[_Epoch]:
        with (
            self._job.manager.workspace(self._job.what) as workspace,
            self._job.bar("numbering nodes", ids.count, " ids") as bar,
        ):
            table, batches = StringTable(workspace, *self._table_size(ids)), 0
            for strings in map(self._as_strings, ids):
                if not table.has_room_for(strings):
                    yield self._end_epoch(table, batches)
                    table.clear()
                    batches = 0
                self._numbers.append(table.intern(strings))
                batches += 1
                bar.update(len(strings))
            yield self._end_epoch(table, batches)

    def _table_size(self, ids: IdTape) -> tuple[int, int]:
        """Entries and bytes of text, in the proportion that the ids have."""
        most_ids, most_text = ids.largest_batch
        text_bytes = ids.text_bytes
        if not self._of_strings:
            most_text, text_bytes = most_ids * _SORTABLE.itemsize, ids.count * _SORTABLE.itemsize
        # Any one batch fits the empty table, since it gets that much on top of its share.
        room = self._job.manager.available() - most_ids * ENTRY_BYTES - most_text
        share = min(
            max(room, 0) * 0.95 / (ids.count * ENTRY_BYTES + text_bytes),
            (MOST_ENTRIES - most_ids) / ids.count,
            (MOST_TEXT - most_text) / text_bytes,
        )
        return (
            min(most_ids + int(share * ids.count), ids.count),
            min(most_text + int(share * text_bytes), text_bytes),
        )

    def _end_epoch(self, table: StringTable, batches: int) -> _Epoch:
        epoch, order = _Epoch(batches, Run(self._job), self._job.scratch_file()), table.sort()
        for begin, end in spans(len(order), self._step):
            numbers = order[begin:end].astype(np.int32)
            epoch.numbers.append(numbers)
            epoch.run.append(table.strings(numbers))
        return epoch

    def _as_strings(self, ids: Ids) -> Strings:
        if isinstance(ids, Strings):
            return ids
        if self._of_strings:
            return Strings.decimal(ids)
        text = (ids ^ _SIGN).astype(_SORTABLE).view(np.uint8)
        return Strings.packed(text, np.full(len(ids), _SORTABLE.itemsize, np.int32))

    def _store(self, ids: Strings) -> None:
        for piece in ids.pieces(self._job.chunk_bytes // 4, STRING_BYTES):
            if self._of_strings:
                self._writer.add_string_ids(piece.tolist())
            else:
                self._writer.add_integer_ids(piece.joined().view(_SORTABLE) ^ _SIGN)
