"""Tables that come as Arrow batches: data frames and queries here, and Parquet in `parquet`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tiga.graphs.importing.chunks import EDGE_BYTES, Locate, Values, shown
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers import arrow_columns
from tiga.graphs.importing.readers.tables import Batch, Wanted
from tiga.graphs.importing.sniffing.evidence import Column, Sample
from tiga.graphs.importing.sniffing.names import is_unnamed
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.text.lines import SAMPLE_ROWS
from tiga.storage.rows import spans

MOST_SAMPLED_COLUMNS = 64
_LONGEST_SAMPLED = 100  # bytes of each text


class ArrowTable(ABC):
    """`schema` and `name` are set before `sample` is asked for."""

    name: str
    format: str
    schema: Any

    @abstractmethod
    def first_rows(self, at: int) -> Any:
        """Up to `SAMPLE_ROWS` values of a column."""

    @abstractmethod
    def batches(self, columns: Sequence[int]) -> Iterator[Sequence[Any]]:
        """Consecutive parts of those columns, each of a size that the reader's memory can take."""

    @cached_property
    def sample(self) -> Sample:
        indexes = (self.schema.pandas_metadata or {}).get("index_columns", [])
        columns = []
        for at, field in enumerate(self.schema):
            rows: list[str] = []
            if at < MOST_SAMPLED_COLUMNS or field.name in indexes:  # pandas puts those last
                rows = arrow_columns.sampled(self.first_rows(at), _LONGEST_SAMPLED)
            is_key = field.name in indexes and len(indexes) > 1
            is_index = not is_key and (field.name in indexes or is_unnamed(field.name))
            kind = arrow_columns.kind_of(field.type)
            columns.append(Column(field.name, at, rows, kind, is_index, is_key))
        is_empty = not any(column.rows for column in columns)
        return Sample(self.name, columns, reasons=[("format", self.format)], is_whole=is_empty)

    def read(self, wanted: Wanted) -> Iterator[Batch]:
        groups = [(each,) if isinstance(each, int) else each for each in wanted.fields]
        weights = [] if wanted.weight is None else [wanted.weight]
        places = sorted({*wanted.ids, *weights, *chain.from_iterable(groups)})
        names, first = self.schema.names, 0
        for arrays in self.batches(places):
            columns, locate = dict(zip(places, arrays, strict=True)), partial(self._locate, first)
            weight = None
            for at in weights:
                missing = wanted.weight_may_be_missing
                weight = arrow_columns.weights_of(columns[at], names[at], locate, missing)
            fields = [
                arrow_columns.values_of(columns[each], names[each], locate)
                if isinstance(each, int)
                else _side_by_side([(columns[at], names[at]) for at in each], locate)
                for each in wanted.fields
            ]
            ids = tuple(arrow_columns.ids_of(columns[at], names[at], locate) for at in wanted.ids)
            yield Batch(ids, weight, fields, locate)
            first += len(arrays[0])

    def _locate(self, first: int, row: int) -> str:
        return f"{self.name}, row {first + row + 1}"


def _side_by_side(columns: Sequence[tuple[Any, str]], locate: Locate) -> Values:
    parts = []
    for column, name in columns:
        values = arrow_columns.values_of(column, name, locate)
        if column.null_count == len(column):
            values = np.full(len(column), np.nan, np.float32)
        if isinstance(values, Strings) or values.dtype.kind not in "biuf":
            raise ValueError(
                f"{locate(0)}: {shown(name)} is part of a matrix, and holds no numbers"
            )
        parts.append(values)
    return np.stack(parts, axis=1)


class ArrowStream(ArrowTable):
    """Batches of whatever size their maker chose, which are read in slices."""

    def __init__(
        self, name: str, format: str, schema: Any, batches: Iterable[Any], job: Job
    ) -> None:
        self.name, self.format, self.schema, self._job = name, format, schema, job
        self._rest = iter(batches)
        self._first: list[Any] = []
        while (
            sum(map(len, self._first)) < SAMPLE_ROWS
            and (batch := next(self._rest, None)) is not None
        ):
            self._first.append(batch)

    def first_rows(self, at: int) -> Any:
        parts = [batch.column(at)[:SAMPLE_ROWS] for batch in self._first]
        if pa.types.is_dictionary(self.schema.types[at]):  # each batch may have its own
            parts = parts[:1]
        return pa.chunked_array(parts, self.schema.types[at])[:SAMPLE_ROWS]

    def batches(self, columns: Sequence[int]) -> Iterator[Sequence[Any]]:
        with self._job.bar("reading", None, " rows") as bar:
            while (
                batch := self._first.pop(0) if self._first else next(self._rest, None)
            ) is not None:
                arrays = [_takeable(batch.column(at)) for at in columns]
                for begin, end in spans(len(batch), self._job.chunk_bytes // EDGE_BYTES):
                    yield from self._halved([each[begin:end] for each in arrays])
                bar.update(len(batch))

    def _halved(self, arrays: list[Any]) -> Iterator[Sequence[Any]]:
        count = len(arrays[0])
        if count > 1 and sum(map(_decoded_bytes, arrays)) > self._job.reader_bytes // 8:
            yield from self._halved([each[: count // 2] for each in arrays])
            yield from self._halved([each[count // 2 :] for each in arrays])
        else:
            yield arrays


def _takeable(column: Any) -> Any:
    """The same, with a dictionary that need not be converted again for each slice."""
    if pa.types.is_dictionary(column.type) and column.dictionary.type == pa.string_view():
        return pa.DictionaryArray.from_arrays(
            column.indices, column.dictionary.cast(pa.large_string())
        )
    return column


def _decoded_bytes(column: Any) -> int:
    """`nbytes` counts a text that many rows share only once, and all the texts that views skip."""
    if column.type in (pa.string_view(), pa.binary_view()):
        views = np.frombuffer(column.buffers()[1], np.int32, 4 * len(column), 16 * column.offset)
        return int(views[::4].sum()) + views.nbytes
    if pa.types.is_dictionary(column.type):
        texts = column.dictionary
        if not arrow_columns.is_text(texts.type) or not len(texts):
            return 16 * len(column)
        width = 8 if texts.type in (pa.large_string(), pa.large_binary()) else 4
        bounds = np.frombuffer(
            texts.buffers()[1], f"i{width}", len(texts) + 1, width * texts.offset
        )
        codes = column.indices.fill_null(0).to_numpy().astype(np.int64)
        return int((bounds[codes + 1] - bounds[codes]).sum()) + 8 * len(column)
    return int(column.nbytes)


@contextmanager
def arrow_errors(name: object, trouble: str) -> Iterator[None]:
    """Turns Arrow's errors into a ValueError, and gives back what its allocator kept."""
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        raise ValueError(f"{name} {trouble} ({error})") from error
    finally:
        pa.default_memory_pool().release_unused()


@contextmanager
def open_stream(source: Any, job: Job) -> Iterator[ArrowTable]:
    """Anything with `__arrow_c_stream__`."""
    name = f"the {type(source).__name__}"
    with (
        arrow_errors(name, "cannot be read as a table"),
        pa.RecordBatchReader.from_stream(source) as reader,
    ):
        yield ArrowStream(name, "a table in memory", reader.schema, reader, job)


@contextmanager
def open_ipc(path: Path, job: Job) -> Iterator[ArrowTable]:
    """An Arrow or Feather file. A batch is decoded whole, so it is reserved."""
    with arrow_errors(path, "is damaged, or is not an Arrow file"), pa.OSFile(str(path)) as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)
        count = reader.num_record_batches if is_file else 0

        def reserved(batches: Iterable[Any]) -> Iterator[Any]:
            what = f"a batch of {path}"
            with job.manager.reserve(file.size() // count if count else 0, what) as room:
                for batch in batches:
                    room.resize(max(2 * batch.nbytes - job.reader_bytes // 2, 0))
                    yield batch

        batches = reserved(map(reader.get_batch, range(count)) if is_file else reader)
        yield ArrowStream(str(path), "Arrow", reader.schema, batches, job)
