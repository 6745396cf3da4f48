"""The readers of `.npy` and Zarr files, and of chunks that the caller makes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np

from tiga.dtypes import Array, as_dtype
from tiga.graphs.importing.chunks import (
    EDGE_BYTES,
    EXACT_IN_A_FLOAT,
    Chunk,
    Ids,
    Locate,
    Origin,
    checked_strings,
    integer_ids,
    shown,
)
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.tables import direction_line
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.text.cells import Cells
from tiga.storage.formats.arrays import open_array
from tiga.storage.rows import spans

_STRING_ROWS = 1 << 10  # encoded at once; their lengths are not known before


def read_array(path: Path, request: Request, job: Job) -> Iterator[Chunk]:
    request.refuse_table_options(str(path))
    source, transposed = open_array(path)
    shape = source.shape[::-1] if transposed else source.shape
    width = request.id_columns
    if source.dtype.kind not in "iu":
        raise ValueError(f"{path} holds {source.dtype}, and ids in an array are integers")
    if len(shape) != width or (width == 2 and 2 not in shape):
        wanted = "(2, E) or (E, 2)" if width == 2 else "(N,)"
        raise ValueError(f"{path} has shape {shape}, and should have {wanted}")
    # A 2 by 2 array is (2, E), as PyG has it.
    interleaved = width == 2 and (shape[0] != 2) != transposed
    directed, direction = direction_line(request, None)
    count, origin = source.size // width, Origin(str(path), labelled=False, directed=directed)
    role, ends = ("edge", "column" if shape[0] != 2 else "row") if width == 2 else ("node", "")
    reading = [("edges", f"from {ends} 0 to {ends} 1"), direction] if width == 2 else []
    job.account.read(path.name, [("format", f"an array of shape {shape}"), *reading])

    # Reading less than a compressed chunk would decode it again and again.
    step = max(job.chunk_bytes // EDGE_BYTES, source.grain // source.dtype.itemsize)
    step = min(step, job.reader_bytes // (2 * width * source.dtype.itemsize))
    buffer = np.empty(width * min(step, count), source.dtype)
    excess = max(buffer.nbytes + source.read_scratch - job.reader_bytes, 0)
    with (
        job.manager.reserve(excess, f"decoding {path}"),
        job.bar(f"reading {path.name}", count, " rows") as bar,
    ):
        yield Chunk((np.empty(0, np.int64),) * width, {}, origin, str, role)
        for begin, end in spans(count, step):
            block = buffer[: width * (end - begin)]
            if interleaved:
                source.read(width * begin, block)
                columns = block.reshape(-1, width).T
            else:
                columns = block.reshape(width, -1)
                for index, column in enumerate(columns):
                    source.read(index * count + begin, column)
            for low, high in spans(end - begin, job.chunk_bytes // EDGE_BYTES):
                locate = partial(_locate, str(path), begin + low)
                ids = tuple(integer_ids(column[low:high], locate) for column in columns)
                yield Chunk(ids, {}, origin, locate, role)
            bar.update(end - begin)


def read_chunks(items: Iterable[Any], request: Request, job: Job) -> Iterator[Chunk]:
    request.refuse_table_options("the source is chunks of arrays")
    directed, direction = direction_line(request, None)
    job.account.read("chunks of arrays", [direction])
    with job.bar("reading", None, " edges") as bar:
        for number, item in enumerate(items):
            origin = Origin(f"chunk {number}", labelled=False, directed=directed)
            columns, fields = _unpack(item, origin.name)
            count = len(columns[0])
            step = job.chunk_bytes // EDGE_BYTES
            if any(column.dtype.kind not in "iu" for column in columns):
                step = min(step, _STRING_ROWS)
            for begin, end in spans(count, step) if count else [(0, 0)]:
                locate = partial(_locate, origin.name, begin)
                ids = tuple(object_ids(column[begin:end], locate) for column in columns)
                yield Chunk(ids, {n: each[begin:end] for n, each in fields.items()}, origin, locate)
            bar.update(count)


def read_ids(items: Iterable[Any], request: Request, job: Job) -> Iterator[Chunk]:
    """Nodes that the caller lists one by one."""
    origin = Origin("the list of nodes", labelled=True)
    request.refuse_table_options(origin.name)
    rest, first = iter(items), 0
    while some := list(islice(rest, min(job.chunk_bytes // EDGE_BYTES, _STRING_ROWS))):
        locate = partial(_locate, origin.name, first)
        yield Chunk((object_ids(np.fromiter(some, object), locate),), {}, origin, locate, "node")
        first += len(some)


def _locate(name: str, first: int, row: int) -> str:
    return f"{name}, position {first + row}"


def _unpack(item: Any, name: str) -> tuple[list[Array], dict[str, Array]]:
    match tuple(item) if isinstance(item, np.ndarray) and item.shape[:-1] == (2,) else item:
        case [src, dst]:
            given: Mapping[str, Any] = {}
        case [src, dst, Mapping() as given]:
            pass
        case _:
            raise TypeError(
                f"{name} is not (src, dst) or (src, dst, {{name: values}}); "
                "to import two arrays, pass [(src, dst)]"
            )
    # Left to itself, NumPy would turn a list with a large integer into floats.
    columns = [np.asarray(each, object if isinstance(each, list) else None) for each in (src, dst)]
    fields = {field: np.asarray(values) for field, values in given.items()}
    if columns[0].ndim != 1 or columns[0].shape != columns[1].shape:
        shapes = " and ".join(str(each.shape) for each in columns)
        raise ValueError(f"{name}: src and dst should be vectors of one length, not {shapes}")
    for field, values in fields.items():
        as_dtype(values.dtype)
        if values.shape[:1] != columns[0].shape:
            raise ValueError(
                f"{name}: the field {field!r} has shape {values.shape}, "
                f"and needs a row for each of {len(columns[0])} edges"
            )
    return columns, fields


def object_ids(column: Array, locate: Locate) -> Ids:
    """Ids from a vector of any dtype. Among strings, an integer becomes its digits."""
    if column.dtype.kind in "iuf" or not len(column):
        return integer_ids(column, locate)
    items = column.tolist()
    if all(type(item) is str for item in items):
        with suppress(UnicodeError):
            return checked_strings(Strings.of([item.encode() for item in items]), locate)
    encoded = [_spelled(item, partial(locate, index)) for index, item in enumerate(items)]
    strings = checked_strings(Strings.of(encoded), locate)
    if any(isinstance(item, str | bytes) for item in items):
        return strings
    numbers = Cells(strings.text, strings.spans).whole_numbers()
    return strings if numbers is None else numbers


def _spelled(item: object, place: Callable[[], str]) -> bytes:
    if isinstance(item, float) and item.is_integer() and abs(item) < EXACT_IN_A_FLOAT:
        item = int(item)
    if item is None:
        raise ValueError(f"{place()}: an id is missing; fill it in or remove the edge")
    if isinstance(item, bool) or not isinstance(item, str | bytes | Integral | UUID):
        raise ValueError(f"{place()}: {item!r:.60} is not an integer or a string, as an id is")
    try:
        return (item.decode() if isinstance(item, bytes) else str(item)).encode()
    except UnicodeError:
        raise ValueError(f"{place()}: the id {shown(item)} is not UTF-8") from None
