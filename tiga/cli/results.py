"""`--out`: a value for every node, streamed to a file that appears whole or not at all."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tiga as tg
from tiga.cli.terminal import progress_bar
from tiga.dtypes import Array
from tiga.extras import require
from tiga.storage.files.atomic import staged_file
from tiga.storage.files.handles import NewFile
from tiga.storage.formats.npy import write_npy
from tiga.storage.rows import spans

_STEP = 1 << 14  # each row becomes several Python objects on its way to a CSV file
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NEGATIVE_NUMBER = re.compile(r"-([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$')


def chunks(values: tg.Tensor) -> Iterator[tuple[Array, Array]]:
    """Consecutive rows and their values; at least once, so that the type is always known."""
    count = values.shape[0]
    for begin, end in spans(count, _STEP) if count else [(0, 0)]:
        yield np.arange(begin, end), values[begin:end].to_numpy()


@dataclass
class Result:
    graph: tg.Graph
    values: tg.Tensor
    values_are_rows: bool  # as component labels are, which users know by their ids

    def columns(self) -> Iterator[tuple[Array, Array]]:
        """The ids and the values, a chunk at a time."""
        with progress_bar("writing", total=self.values.shape[0], unit_scale=True) as advance:
            for rows, values in chunks(self.values):
                named = self.graph.ids_of(values) if self.values_are_rows else values
                yield self.graph.ids_of(rows), named
                advance(len(rows))


@contextmanager
def result_writer(path: Path) -> Iterator[Callable[[Result], None]]:
    """Entering fails if the file cannot be written, before there is a result to lose."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        require("pyarrow", "writing Parquet")
    with staged_file(path, overwrite=True) as new:
        yield partial(_WRITERS[suffix], new)


def _write_csv(path: Path, result: Result) -> None:
    with NewFile(path) as file:
        file.write(b"id,value\n")
        for ids, values in result.columns():
            file.write("".join(map("{},{}\n".format, _cells(ids), _cells(values))).encode())


def _cells(column: Array) -> Iterator[str]:
    if column.dtype == np.float32:  # as a Python float it would gain meaningless digits
        return map(str, column)
    return map(csv_cell if column.dtype == object else str, column.tolist())


def csv_cell(text: str) -> str:
    """`text` as a CSV field that a spreadsheet shows and does not run."""
    if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


class _Stream(io.RawIOBase):
    def __init__(self, file: NewFile) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        return len(data)


def _write_parquet(path: Path, result: Result) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(values: Array) -> Any:
        return pa.array(values, pa.string() if values.dtype == object else None)

    tables = (pa.table({"id": column(i), "value": column(v)}) for i, v in result.columns())
    first = next(tables)
    with NewFile(path) as file, pq.ParquetWriter(_Stream(file), first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_npy(path: Path, result: Result) -> None:
    """The file holds numbers only, so a label stays a row number where ids are strings."""
    graph, values = result.graph, result.values
    named = result.values_are_rows and graph.ids_of(np.arange(0)).dtype != object
    with write_npy(path, values.shape, np.dtype(values.dtype)) as put:
        for _, chunk in chunks(values):
            put(np.ascontiguousarray(graph.ids_of(chunk) if named else chunk))


_WRITERS = {".csv": _write_csv, ".parquet": _write_parquet, ".npy": _write_npy}
SUFFIXES = tuple(_WRITERS)
