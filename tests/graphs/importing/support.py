"""What the import tests compare: a store's edges, and the edges that it should have."""

from pathlib import Path

import numpy as np

from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.sources import Stream
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.text.rows import GeneralReader
from tiga.storage.formats.gfg import Store
from tiga.storage.memory.buffers import BufferManager


def arrays_of(store):
    """Sources and destinations under the user's ids, and the edge fields, in stored order."""
    dst = np.repeat(np.arange(store.num_dst), np.diff(store.offsets.whole()))
    src = store.columns.whole()
    if store.ids:
        ids = store.ids.ids_of(np.arange(store.num_dst))
        src, dst = ids[src], ids[dst]
    return src, dst, {name: rows.whole() for name, rows in store.fields["edge"].items()}


def edges_of(store):
    src, dst, fields = arrays_of(store)
    return list(zip(*(each.tolist() for each in (src, dst, *fields.values())), strict=True))


def by_destination(edges):
    return sorted(edges, key=lambda edge: edge[1])


def assert_has_edges(store, src, dst, **fields):
    order = np.argsort(dst, kind="stable")
    found_src, found_dst, found_fields = arrays_of(store)
    np.testing.assert_array_equal(found_src, src[order])
    np.testing.assert_array_equal(found_dst, dst[order])
    assert found_fields.keys() == fields.keys()
    for name, values in fields.items():
        np.testing.assert_array_equal(found_fields[name], values[order], strict=True)


def matrix_of(store: Store):
    from scipy.sparse import csr_array

    csr = store.fields["edge"]["weight"].whole(), store.columns.whole(), store.offsets.whole()
    return csr_array(csr, shape=(store.num_dst, store.num_src))


def bytes_of(store):
    """Without the manifest, whose account tells how the file was written."""
    files = (file for file in Path(store.path).iterdir() if file.name != "manifest.json")
    return {file.name: file.read_bytes() for file in files}


def account_of(store):
    return "\n".join(f"{label}: {text}" for label, text in store.account["lines"])


def field_of(store, role, name):
    """As a list, with texts in place of codes."""
    values = store.fields[role][name].whole()
    if (role, name) not in store.categories:
        return values.tolist()
    column = store.categories[role, name]
    return np.array([*column.take(np.arange(len(column))), None], object)[values].tolist()


def rows_read(path, request, block_bytes=None):
    """The edges that the readers yield, with each value as text. No store is written."""
    with Job(BufferManager({"ram": 1 << 20}), False, path) as job:
        job.reader_bytes = 32 * block_bytes if block_bytes else job.reader_bytes
        return [
            row
            for chunk in Stream(path, request, job)
            for row in zip(*map(_texts, (*chunk.ids, *chunk.fields.values())), strict=True)
        ]


def _texts(column):
    if isinstance(column, Strings):
        return [each.decode() for each in column.tolist()]
    return [*map(repr, column.tolist())]


def assert_scanner_agrees(dialect, selection, block, scanned):
    """On the lines that the scanner took."""
    reader, taken = GeneralReader("block", dialect, selection), block[: scanned.end]
    parts = [reader.parse(taken, 0, 1, is_last=True)]
    while parts[-1].end < len(taken):
        parts.append(reader.parse(taken, parts[-1].end, 1, is_last=True))

    def columns(found):
        cells = [found.cells[at : at + 1].flat for at in range(len(found.cells))]
        return [*map(_texts, (*found.ids, *found.numbers, *cells))]

    by_column = zip(*map(columns, parts), strict=True)
    assert columns(scanned) == [[text for part in each for text in part] for each in by_column]
    assert scanned.lines == len(taken.splitlines()) == sum(part.lines for part in parts)
    assert scanned.skipped == sum(part.skipped for part in parts)
