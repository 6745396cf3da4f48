"""The reader of Parquet files."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.extras import require
from tiga.graphs.importing.chunks import (
    EDGE_BYTES,
    WEIGHT,
    Chunk,
    Ids,
    Locate,
    Origin,
    Request,
    as_weights,
    checked_integers,
    checked_strings,
    refuse_any,
    shown,
)
from tiga.graphs.importing.columns import choose_columns
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.strings import Strings
from tiga.storage.budgets import KiB

pa = require("pyarrow", "reading Parquet")
pq = require("pyarrow.parquet", "reading Parquet")

_READ_BYTES = 64 * KiB
# Sizes of strings are not known until they are decoded, and a dictionary hides them well.
_STRING_ROWS = 1 << 12


def read_parquet(path: Path, request: Request, job: Job) -> Iterator[Chunk]:
    try:
        with pq.ParquetFile(
            path, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield from _chunks(path, file, request, job)
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        raise ValueError(
            f"{path} is damaged, or is not Parquet ({error}); get a new copy"
        ) from error
    finally:
        pa.default_memory_pool().release_unused()


def _chunks(path: Path, file: Any, request: Request, job: Job) -> Iterator[Chunk]:
    schema, origin = file.schema_arrow, Origin(str(path), labelled=True)
    # pandas stores a data frame's index as a last column.
    names = [name for name in schema.names if not name.startswith("__index_level_")]
    chosen = [names[at] for at in choose_columns(str(path), names, len(names), request)]
    ids, weights = chosen[: request.id_columns], chosen[request.id_columns :]
    if repeated := [name for name in chosen if names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {shown(repeated[0])}; rename one")

    def chunk(batch: Any, first: int) -> Chunk:
        locate = partial(_locate, path, first)
        columns = {name: _plain(batch[name], name, locate) for name in chosen}
        fields = {}
        if weights:
            values = _numbers(columns[weights[0]], weights[0], path)
            fields[WEIGHT] = as_weights(values, request.weight_dtype, locate)
        return Chunk(tuple(_ids(columns[n], n, path, locate) for n in ids), fields, origin, locate)

    empty = chunk(pa.RecordBatch.from_pylist([], schema), 0)
    yield empty
    step = job.chunk_bytes // EDGE_BYTES
    if any(isinstance(each, Strings) for each in empty.ids):
        step = min(step, _STRING_ROWS)
    first = 0
    with job.bar(f"reading {path.name}", file.metadata.num_rows, " rows") as bar:
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(step, [group], sorted(set(chosen)), use_threads=False):
                yield chunk(batch, first)
                first += len(batch)
                bar.update(len(batch))


def _locate(path: Path, first: int, row: int) -> str:
    return f"{path}, row {first + row + 1}"


def _plain(column: Any, name: str, locate: Locate) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count:
        nulls = column.is_null().to_numpy(zero_copy_only=False)
        refuse_any(nulls, locate, lambda _: f"{shown(name)} is null; fill it in or drop the row")
    return column


def _ids(column: Any, name: str, path: Path, locate: Locate) -> Ids:
    if pa.types.is_integer(column.type):
        return checked_integers(column.to_numpy(), locate)
    texts = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()
    if column.type not in texts:
        raise ValueError(
            f"{path}: column {shown(name)} holds {column.type}, and ids are integers or strings; "
            "cast it, or pick others with `columns`"
        )
    if not len(column):
        return Strings.of([])
    column = column.cast(pa.string()) if column.type != pa.string() else column
    column.validate(full=True)
    _, offsets, text = column.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    strings = Strings(np.frombuffer(text, np.uint8), np.column_stack([bounds[:-1], bounds[1:]]))
    return checked_strings(strings, locate)


def _numbers(column: Any, name: str, path: Path) -> Array:
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # the direct cast rounds twice
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if not any(is_kind(column.type) for is_kind in kinds):
        raise ValueError(
            f"{path}: column {shown(name)} holds {column.type}, and a weight is a number; "
            "leave it out with `columns`"
        )
    return np.asarray(column.to_numpy(zero_copy_only=False))
