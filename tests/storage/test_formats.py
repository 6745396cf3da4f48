"""The frozen fixtures open, both in Tiga and in a reader written from docs/format.md alone."""

import json
import struct

import lmdb
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tests.storage.processes import python_output
from tests.storage.stores import (
    ACCOUNT,
    COLUMNS,
    EDGE_ORDER,
    FIELDS,
    FIXTURES,
    INTEGER_IDS,
    KINDS,
    OFFSETS,
    STRING_IDS,
    UNSIGNED_IDS,
    V4_FIELDS,
    write_store,
)
from tiga.storage.formats.arrays import array_writer
from tiga.storage.formats.gfg import Store
from tiga.storage.formats.snapshots import open_snapshot

STORES = [
    ("v1.gfg", {}, None),
    ("v2.gfg", FIELDS, None),
    ("v3-integer-ids.gfg", FIELDS, INTEGER_IDS),
    ("v3-string-ids.gfg", FIELDS, STRING_IDS),
    ("v4-unsigned-ids.gfg", V4_FIELDS, UNSIGNED_IDS),
    ("v4-string-ids.gfg", V4_FIELDS, STRING_IDS),
]


def check_seal(document):
    rest = {key: value for key, value in document.items() if key != "checksum"}
    text = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    assert document["checksum"] == xxh3_64_hexdigest(text.encode())


def block_checksums(data, size):
    return [xxh3_64_intdigest(data[at : at + size]) for at in range(0, len(data), size)]


def read_store(folder):
    manifest = json.loads((folder / "manifest.json").read_bytes())
    is_sealed = manifest["format"] >= "tiga.gfg.csr.v3"

    def array(name, dtype):
        return np.fromfile(folder / name, np.dtype(dtype).newbyteorder("<"))

    if is_sealed:
        check_seal(manifest)
        for name, member in manifest["members"].items():
            data, table = (folder / name).read_bytes(), array(f"{name}.xxh3", "uint64")
            block_bytes = member.pop("block_bytes", None) or manifest["block_bytes"]
            assert member == {"bytes": len(data), "checksum": xxh3_64_hexdigest(table.tobytes())}
            assert table.tolist() == block_checksums(data, block_bytes)
    ids = None
    if manifest.get("ids") in ("integer", "unsigned"):
        ids = array("ids.bin", "int64" if manifest["ids"] == "integer" else "uint64").tolist()
    elif manifest.get("ids") == "string":
        text, bounds = (folder / "id_text.bin").read_bytes(), array("id_ptr.bin", "int64")
        raw = [text[bounds[row] : bounds[row + 1]] for row in range(manifest["num_dst"])]
        index = lmdb.open(str(folder / "ids.lmdb"), subdir=False, readonly=True, lock=False)
        with index, index.begin() as transaction:
            first_rows = {key: struct.unpack("<Q", row)[0] for key, row in transaction.cursor()}
        assert first_rows == {each[:511]: row for row, each in reversed(list(enumerate(raw)))}
        ids = [each.decode() for each in raw]
    fields = {
        (each["role"], each["name"]): array(each["file"], each["dtype"]).reshape(each["shape"])
        for each in manifest.get("fields", [])
    }
    offsets = array("row_ptr.bin", "int64" if is_sealed else manifest["index_dtype"])
    return offsets, array("col_idx.bin", manifest["index_dtype"]), fields, ids


def read_snapshot(path):
    data = path.read_bytes()
    magic, length = struct.unpack_from("<9sI", data)
    assert magic == b"GFSPILL1\n"
    header, payload = json.loads(data[13 : 13 + length]), data[13 + length :]
    if "checksums" in header:
        check_seal(header)
        assert (13 + length) % 4096 == 0
        checksums = [int(each, 16) for each in header["checksums"]]
        assert checksums == block_checksums(payload, header["block_bytes"])
    return np.frombuffer(payload, header["dtype"]).reshape(header["shape"]), header["version"]


@pytest.mark.parametrize(("name", "fields", "ids"), STORES)
def test_fixture_stores_open(name, fields, ids):
    store = Store(FIXTURES / name)
    store.verify()
    assert store.format == f"tiga.gfg.csr.{name[:2]}"
    assert (store.num_src, store.num_dst, store.num_edges, store.sorted_by_dst) == (4, 4, 6, True)
    assert store.degrees == ((0, 3, 1) if ids else None)
    assert store.scan_degrees() == (0, 3, 1)
    assert_array_equal(store.offsets.whole(), OFFSETS)
    assert_array_equal(store.columns.whole(), COLUMNS)
    assert sum(map(len, store.fields.values())) == len(fields)
    for (role, field), values in fields.items():
        assert_array_equal(store.fields[role][field].whole(), values, strict=True)
    if ids:
        assert store.ids.ids_of(range(4)).tolist() == ids
        assert store.ids.rows_of(ids).tolist() == [0, 1, 2, 3]
    else:
        assert store.ids is None


@pytest.mark.parametrize("name", ["foreign.tga", "checksummed.tga"])
def test_fixture_snapshots_open(name):
    snapshot = open_snapshot(FIXTURES / name)
    for values, version in [(snapshot.whole(), snapshot.version), read_snapshot(FIXTURES / name)]:
        assert_array_equal(values, FIELDS["src", "x"], strict=True)
        assert version == 3


@pytest.mark.parametrize(("name", "fields", "ids"), STORES)
def test_the_documented_reader_reads_the_fixtures(name, fields, ids):
    np.testing.assert_equal(read_store(FIXTURES / name), (OFFSETS, COLUMNS, fields, ids))


@pytest.mark.parametrize("name", ["v4-unsigned-ids.gfg", "v4-string-ids.gfg"])
def test_what_v4_added_is_where_the_format_says(name):
    folder, store = FIXTURES / name, Store(FIXTURES / name)
    by_source = np.argsort(COLUMNS, kind="stable")
    expected = {
        "edge_order.bin": (store.edge_order, EDGE_ORDER),
        "transpose_row_ptr.bin": (store.transpose.offsets, [0, *np.bincount(COLUMNS).cumsum()]),
        "transpose_col_idx.bin": (store.transpose.columns, np.array([0, 0, 2, 2, 2, 3])[by_source]),
        "transpose_edge_order.bin": (store.transpose.order, by_source),
    }
    for file, (rows, values) in expected.items():
        assert_array_equal(np.fromfile(folder / file, "<i8" if "ptr" in file else "<i4"), values)
        assert_array_equal(rows.whole(), values)
    assert (folder / "categories_0_text.bin").read_text("utf-8") == "".join(KINDS)
    assert store.categories["edge", "kind"].take(np.arange(3)).tolist() == KINDS
    assert (store.account, store.symmetric, store.times) == (ACCOUNT, False, {("edge", "when")})


def test_the_documented_reader_reads_what_is_written_today(tmp_path):
    random = np.random.default_rng(0)
    offsets, columns = np.arange(0, 100_001, 10), random.integers(10_000, size=100_000)
    fields = {("edge", "wäge"): random.random((100_000, 2))}
    ids = [f"{row:05}" for row in range(9_998)] + ["z" * 600, "z" * 700]
    store = write_store(tmp_path / "g.gfg", offsets, columns, fields=fields, ids=ids)
    np.testing.assert_equal(read_store(store), (offsets, columns, fields, ids))

    values = fields["edge", "wäge"]
    with array_writer(tmp_path / "x", values.shape, values.dtype, version=9) as sink:
        sink.write(0, values)
    np.testing.assert_equal(read_snapshot(tmp_path / "x"), (values, 9))


def test_libraries_are_imported_on_first_use():
    source = (
        "import sys, tiga.storage.formats.arrays, tiga.storage.formats.gfg; print(*sys.modules)"
    )
    loaded = set(python_output(source).split())
    assert not loaded & {"lmdb", "zarr", "xxhash", "scipy", "psutil", "tqdm"}
