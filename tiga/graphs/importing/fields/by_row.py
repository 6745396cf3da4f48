"""`node_fields`: arrays and tables that have one row for each node, in order, and no ids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tiga.dtypes import DTYPES
from tiga.graphs.importing.chunks import shown
from tiga.graphs.importing.fields.field_tape import FieldTape
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.edge_list import TextTable
from tiga.graphs.importing.readers.sources import file_format, is_path, open_arrow
from tiga.graphs.importing.readers.tables import Table, Wanted
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing.evidence import Kind
from tiga.graphs.importing.text.lines import open_lines
from tiga.paging.execution.realize import realize
from tiga.storage.formats.gfg import StoreWriter
from tiga.storage.rows import spans
from tiga.tensors.creation import adopt, open_array
from tiga.tensors.tensor import Tensor


def write_node_fields(
    fields: Mapping[str, Any], request: Request, writer: StoreWriter, job: Job
) -> int:
    """Returns the number of rows, which all must have."""
    counts = {}
    request = replace(
        request, columns=None, header=None, attributes=None, format=None, id_columns=0
    )
    for name, source in fields.items():
        if is_path(source) and file_format(Path(source), request) == "array":
            source = open_array(source)
        if hasattr(source, "to_frame"):  # a series is a stream of values, not of rows
            source = source.to_frame()
        if is_path(source) or hasattr(type(source), "__arrow_c_stream__"):
            counts[name] = _write_table(name, source, request, writer, job)
        else:
            counts[name] = _write_array(name, source, writer, job)
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{shown(name)} has {count}" for name, count in counts.items())
        raise ValueError(f"node_fields need one row for each node, and {found}")
    return next(iter(counts.values()))


def _write_array(name: str, source: Any, writer: StoreWriter, job: Job) -> int:
    what = f"the node field {name!r}"
    array = np.asarray(source) if isinstance(source, list | tuple) else source
    if isinstance(array, np.ndarray) and array.ndim and array.dtype.name not in DTYPES:
        return _write_converted(name, array, writer, job)
    value: Tensor = adopt(array, what)
    if not value.shape:
        raise ValueError(f"{what} is a scalar, and needs a row for each node")
    node = value.node
    field = writer.field("node", name, node.shape[1:], node.dtype)
    if node.size:
        realize([node], {node: field})
    else:
        field.append(np.empty(node.shape, node.dtype))
    job.account.note("node field", f"{shown(name)}: {node.dtype}, of shape {node.shape}")
    return node.shape[0]


def _write_converted(name: str, array: Any, writer: StoreWriter, job: Job) -> int:
    """An array of text, of times, or of integers of a width that tensors lack."""
    import pyarrow as pa

    from tiga.graphs.importing.readers.arrow_columns import values_of

    def locate(_: int) -> str:
        return f"the node field {name!r}"

    tape = FieldTape("node", name, job)
    for begin, end in spans(len(array), max(job.chunk_bytes // (16 * array[:1].nbytes + 256), 1)):
        part = array[begin:end]
        values = values_of(pa.array(part.reshape(-1), from_pandas=True), name, locate)
        tape.append(values.reshape(*part.shape), locate)
    return _write_tape(tape, writer)


def _write_table(name: str, source: Any, request: Request, writer: StoreWriter, job: Job) -> int:
    """All its columns but an index are one field."""
    tape = FieldTape("node", name, job)
    with _opened(source, request, job) as table:
        sample = table.sample
        columns = tuple(each.position for each in sample.columns if not each.is_index)
        if sample.dialect and not sample.has_header and sample.columns[0].kind is Kind.TEXT:
            raise ValueError(
                f"{sample.name}: its first line may be a header or a value; "
                "read it into a data frame, and pass that"
            )
        for batch in table.read(Wanted(fields=[columns[0] if len(columns) == 1 else columns])):
            tape.append(batch.fields[0], batch.locate)
        job.account.read(Path(sample.name).name, sample.reasons)
    return _write_tape(tape, writer)


@contextmanager
def _opened(source: Any, request: Request, job: Job) -> Iterator[Table]:
    format = file_format(Path(source), request) if is_path(source) else None
    if is_path(source) and format is None:
        with open_lines(Path(source), job) as lines:
            yield TextTable(lines, request, job)
    else:
        with open_arrow(Path(source) if is_path(source) else source, format, job) as table:
            yield table


def _write_tape(tape: FieldTape, writer: StoreWriter) -> int:
    tape.finish(writer)
    field = writer.field("node", tape.name, tape.row_shape, tape.dtype)
    for values in tape:
        field.append(values)
    return tape.count
