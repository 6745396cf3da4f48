"""Tables as Arrow batches, and as Parquet files."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from tiga.graphs.exporting.delimited import Progress
from tiga.graphs.exporting.table import Cells, Table, TextCells
from tiga.storage import shares
from tiga.storage.budgets import MiB
from tiga.storage.files.handles import NewFile
from tiga.storage.memory.scope import current_scope

_LARGEST_BATCH = 32 * MiB
_GROWTH = 6  # a batch, its temporaries and the pages that Arrow makes of it, over the batch


def batch_reader(table: Table) -> Any:
    """Its consumer may read on any thread, and after the present scope has ended."""
    import pyarrow as pa

    scope = current_scope()
    nbytes = min(_batch_bytes(), 4 * MiB)

    def batches() -> Iterator[Any]:
        for span in table.batches(nbytes):
            with scope.activated():
                batch = _record_batch(table, *span)
            yield batch

    return pa.RecordBatchReader.from_batches(_record_batch(table, 0, 0).schema, batches())


def write_parquet(file: NewFile, table: Table, progress: Progress) -> None:
    """A batch is a row group."""
    import pyarrow.parquet as pq

    nbytes, schema = _batch_bytes(), _record_batch(table, 0, 0).schema
    repetitive = [each.name for each in table.columns if each.codes is not None]
    with (
        current_scope().memory.reserve(nbytes * _GROWTH, "writing Parquet"),
        pq.ParquetWriter(_Stream(file), schema, use_dictionary=repetitive) as writer,
    ):
        for begin, end in table.batches(nbytes):
            writer.write_batch(_record_batch(table, begin, end))
            progress(end - begin)


def _batch_bytes() -> int:
    room = shares.OUTPUT_BATCHES(current_scope().memory.available())
    return max(min(room // _GROWTH, _LARGEST_BATCH), 1)


def _record_batch(table: Table, begin: int, end: int) -> Any:
    import pyarrow as pa

    arrays = [_array(each) for each in table.cells(begin, end)]
    return pa.record_batch(arrays, [each.name for each in table.columns])


def _array(cells: Cells) -> Any:
    import pyarrow as pa

    if isinstance(cells, TextCells):
        texts, missing = cells
        offsets = pa.array(texts.offsets()).cast(pa.int32()).buffers()[1]
        valid = None if missing is None else pa.py_buffer(np.packbits(~missing, bitorder="little"))
        return pa.StringArray.from_buffers(len(texts), offsets, pa.py_buffer(texts.text), valid)
    if cells.dtype.name == "bfloat16":  # Arrow has no bfloat16
        cells = cells.astype(np.float32)
    array = pa.array(cells.reshape(-1))
    for axis in range(cells.ndim - 1, 0, -1):
        kind, length = pa.list_(array.type, cells.shape[axis]), int(np.prod(cells.shape[:axis]))
        array = pa.Array.from_buffers(kind, length, [None], children=[array])
    return array


class _Stream(io.RawIOBase):
    def __init__(self, file: NewFile) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        return len(data)
