"""What the import tests compare: a store's edges, and the edges that it should have."""

from pathlib import Path

import numpy as np

from tiga.graphs.importing.lines import numbered_lines
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.text import parse_rows
from tiga.storage.formats.gfg import Store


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
    return {file.name: file.read_bytes() for file in Path(store.path).iterdir()}


def _values(columns):
    """Floats by their bits, which also tells the two zeros apart."""
    return [each.tolist() if isinstance(each, Strings) else each.tobytes() for each in columns]


def general(dialect, block):
    content = [each for each in numbered_lines(block, 1) if dialect.holds_a_row(each[1])]
    return parse_rows("block", dialect, content)


def assert_scanner_agrees(dialect, block, scanned):
    expected = general(dialect, block)
    assert _values(scanned.ids + scanned.numbers) == _values(expected.ids + expected.numbers)
    assert scanned.lines == len(block.splitlines())
