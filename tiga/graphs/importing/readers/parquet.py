"""Parquet files as tables, a few pages at a time however large their row groups are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tiga.graphs.importing.chunks import EDGE_BYTES, shown
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.overlap import ahead
from tiga.graphs.importing.readers.arrow import ArrowTable, arrow_errors
from tiga.graphs.importing.readers.parquet_pages import Pages, pages_of
from tiga.graphs.importing.tape import Tape
from tiga.graphs.importing.text.lines import SAMPLE_ROWS
from tiga.storage.budgets import KiB, MiB

_READ_BYTES = 64 * KiB
_LARGEST_SEARCHED = 2 * MiB  # of dictionaries, for their longest text
_OPEN_COLUMN_BYTES = 4 * _READ_BYTES  # beside its pages
_MOST_TEXT_ROWS = 1 << 15  # lengths may be uneven, and only their sum is known
_SAMPLE_BYTES = 256 * KiB


@contextmanager
def open_parquet(path: Path, job: Job) -> Iterator[ArrowTable]:
    with (
        arrow_errors(path, "is damaged, or is not Parquet"),
        pa.OSFile(str(path)) as file,
    ):
        yield _Parquet(path, file, job)


class _Parquet(ArrowTable):
    format = "Parquet"

    def __init__(self, path: Path, file: Any, job: Job) -> None:
        self.name, self._title, self._job = str(path), f"reading {path.name}", job
        self._bytes = file
        options = {"buffer_size": _READ_BYTES, "pre_buffer": False}
        self._file = pq.ParquetFile(file, page_checksum_verification=True, **options)
        self._metadata, self.schema = self._file.metadata, self._file.schema_arrow
        groups = range(self._metadata.num_row_groups)
        self._groups = [each for each in groups if self._metadata.row_group(each).num_rows]
        # A column of lists or records is stored as one for each of its leaves.
        counts = np.cumsum([0, *map(_leaf_count, self.schema.types)]).tolist()
        self._leaves = [list(range(a, b)) for a, b in pairwise(counts)]
        texts = [at for at in range(counts[-1]) if self._is_text(at)]
        self._coded = pq.ParquetFile(
            file, metadata=self._metadata, read_dictionary=texts, **options
        )

    def first_rows(self, at: int) -> Any:
        if not self._groups:
            return pa.array([], self.schema.types[at])
        parts: list[Any] = []
        for group in self._groups:
            count = min(max(_SAMPLE_BYTES // self._row_bytes(group, at), 8), SAMPLE_ROWS)
            parts.append(next(self._column(group, at, count)))
            is_coded = pa.types.is_dictionary(parts[-1].type)
            if len(parts[-1]) == count or sum(map(len, parts)) >= SAMPLE_ROWS or is_coded:
                break
        pa.default_memory_pool().release_unused()
        return pa.chunked_array(parts)

    def batches(self, columns: Sequence[int]) -> Iterator[Sequence[Any]]:
        for at in columns:
            if self.schema.names.count(name := self.schema.names[at]) > 1:
                raise ValueError(f"{self.name} has two columns named {shown(name)}; rename one")
        job = self._job
        with job.bar(self._title, self._metadata.num_rows, " rows") as bar:
            for group in self._groups:
                row_bytes = sum(self._row_bytes(group, at) for at in columns)
                step = max(
                    min(job.chunk_bytes // EDGE_BYTES, job.reader_bytes // 16 // row_bytes), 1
                )
                if any(self._is_text(leaf) for at in columns for leaf in self._leaves[at]):
                    step = min(step, _MOST_TEXT_ROWS)
                room = job.reader_bytes * 3 // 4
                readers = []
                for at in columns:
                    held = sum(self._pages(group, leaf).open_bytes for leaf in self._leaves[at])
                    room -= held + _OPEN_COLUMN_BYTES
                    reader = self._column(group, at, step)
                    readers.append(reader if room >= 0 else self._through_scratch(reader))
                with ahead(zip(*readers, strict=True)) as batches:
                    for arrays in batches:
                        yield arrays
                        bar.update(len(arrays[0]))

    def _column(self, group: int, at: int, step: int) -> Iterator[Any]:
        batches = self._file.reader.iter_batches(step, [group], self._leaves[at], use_threads=False)
        parts = (batch.column(0) for batch in batches)
        return _in_steps(parts, step) if self.schema.types[at].num_fields == 0 else parts

    def _through_scratch(self, arrays: Iterator[Any]) -> Iterator[Any]:
        """Reads a column now, so that its pages are not in memory with the others'."""
        tape, schema = Tape(self._job.scratch_file()), None
        for array in arrays:
            if pa.types.is_dictionary(array.type):
                array = array.dictionary_decode()
            batch = pa.record_batch([array], ["values"])
            tape.append(np.frombuffer(batch.serialize(), np.uint8))
            schema = batch.schema
        pa.default_memory_pool().release_unused()

        def read_back() -> Iterator[Any]:
            for message in tape:
                yield pa.ipc.read_record_batch(pa.py_buffer(message), schema).column(0)
            tape.close()

        return read_back()

    def _is_text(self, leaf: int) -> bool:
        column = self._metadata.schema.column(leaf)
        return bool(column.physical_type == "BYTE_ARRAY" and column.logical_type.type != "DECIMAL")

    def _stored_bytes(self, group: int, at: int) -> int:
        chunks = map(self._metadata.row_group(group).column, self._leaves[at])
        return sum(chunk.total_uncompressed_size for chunk in chunks)

    def _row_bytes(self, group: int, at: int) -> int:
        """About the most that a row takes once decoded, which its stored size does not show."""
        metadata = self._metadata.row_group(group)
        total = self._stored_bytes(group, at) // metadata.num_rows
        for leaf in self._leaves[at]:
            chunk, item = metadata.column(leaf), 8
            if self._is_text(leaf) and chunk.has_dictionary_page and len(self._leaves[at]) == 1:
                item += self._longest_in_dictionary(group, leaf)
            total += item * max(chunk.num_values // metadata.num_rows, 1)
        return int(total)

    def _pages(self, group: int, leaf: int) -> Pages:
        return pages_of(self._bytes, self._metadata.row_group(group).column(leaf))

    def _longest_in_dictionary(self, group: int, leaf: int) -> int:
        """Or, as a search takes two more copies of it, a few times the average of a large one."""
        page = self._pages(group, leaf).dictionary
        if page.size > _LARGEST_SEARCHED:
            return 4 * page.size // max(page.values, 1)
        column = next(
            self._coded.reader.iter_batches(1, [group], [leaf], use_threads=False)
        ).column(0)
        if not pa.types.is_dictionary(column.type):
            return 0
        return int(pc.max(pc.binary_length(column.dictionary)).as_py() or 0)


def _in_steps(parts: Iterator[Any], step: int) -> Iterator[Any]:
    """Arrow ends a batch early where a dictionary changes, and the columns have to keep in step."""
    waiting: list[Any] = []
    for part in parts:
        if not waiting and len(part) == step:
            yield part
            continue
        waiting.append(part)
        if sum(map(len, waiting)) >= step:
            whole = pa.concat_arrays(waiting)
            yield whole[:step]
            waiting = [whole[step:]] if len(whole) > step else []
    if waiting:
        yield pa.concat_arrays(waiting)


def _leaf_count(kind: Any) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        return _leaf_count(kind.storage_type)
    return sum(_leaf_count(kind.field(at).type) for at in range(kind.num_fields)) or 1
