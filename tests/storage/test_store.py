import os
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.storage.stores import (
    COLUMNS,
    FIELDS,
    INTEGER_IDS,
    OFFSETS,
    STRING_IDS,
    UNSIGNED_IDS,
    edit_manifest,
    flip_bit,
    write_old_store,
    write_store,
    write_v4_store,
)
from tiga.storage.files.checksums import BLOCK_BYTES
from tiga.storage.formats.gfg import Store, StoreWriter, Texts, members
from tiga.storage.memory.scope import execution


@pytest.fixture
def path(tmp_path):
    return tmp_path / "g.gfg"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_bytes_do_not_depend_on_how_the_calls_were_cut(tmp_path, path):
    random = np.random.default_rng(0)
    degrees = random.integers(5, size=40_000)
    columns = random.integers(40_000, size=degrees.sum())
    x, ids = random.random((40_000, 3)), [f"{row:06}" for row in range(40_000)]
    offsets = np.append(0, degrees.cumsum())
    whole = write_store(tmp_path / "whole", offsets, columns, fields={("src", "x"): x}, ids=ids)
    with StoreWriter(path) as writer:
        writer.begin(40_000, 40_000)
        field = writer.field("src", "x", (3,), np.float64)
        for rows in np.split(np.arange(40_000), [0, 1, 777, 30_001]):
            writer.add_degrees(degrees[rows].astype(np.uint8))
            writer.add_ids(Texts.of([ids[row].encode() for row in rows]))
            field.append(np.asfortranarray(x[rows]).astype(">f8"))
        for part in np.array_split(columns.astype(np.uint64), 7):
            writer.add_columns(part)
    assert contents(path) == contents(whole)
    store, counts = Store(path), []
    store.verify(counts.append)
    assert store.degrees == (0, 4, (degrees == 0).sum())
    assert store.bytes_on_disk == sum(map(len, contents(path).values()))
    assert sum(counts) == pytest.approx(store.bytes_on_disk, rel=0.01)


@pytest.mark.parametrize("ids", [np.empty(0, int), Texts.of([])])
def test_an_empty_graph(path, ids):
    with StoreWriter(path) as writer:
        writer.begin(0, 0)
        writer.add_ids(ids)
        writer.field("edge", "w", (2,), np.float32)
    store = Store(path)
    store.verify()
    assert (store.degrees, store.fields["edge"]["w"].whole().shape) == ((0, 0, 0), (0, 2))
    assert store.ids.ids_of([]).size == store.ids.rows_of([]).size == 0
    for unknown in (1, "1"):
        with pytest.raises(KeyError):
            store.ids.rows_of([unknown])


@pytest.mark.parametrize(("num_src", "dtype"), [(2**31, np.int32), (2**31 + 1, np.int64)])
def test_columns_are_int32_wherever_the_sources_fit(path, num_src, dtype):
    store = Store(write_store(path, [0, 1], [num_src - 1], num_src=num_src))
    assert_array_equal(store.columns.whole(), np.array([num_src - 1], dtype), strict=True)


def test_offsets_and_members_past_4_gib(path):
    edges = 2**32 + 2
    write_old_store(path, [0, 2**31 + 1, edges], [])
    edit_manifest(path, num_edges=edges)
    with (path / "col_idx.bin").open("r+b") as sparse:
        sparse.seek((edges - 1) * 8)
        sparse.write(np.int64(1).tobytes())
    store = Store(path)
    assert store.columns.rows(edges - 2, edges).tolist() == [0, 1]
    assert store.scan_degrees() == (2**31 + 1, 2**31 + 1, 0)
    shutil.rmtree(path)


def test_opening_reads_only_the_manifest(path):
    write_store(path, fields=FIELDS, ids=STRING_IDS)
    with execution() as scope:
        Store(path)
    assert scope.traffic.bytes_read == (path / "manifest.json").stat().st_size


def test_a_dropped_store_closes_its_files_at_once(path):
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    Store(write_store(path, fields=FIELDS, ids=STRING_IDS)).verify()
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_a_field_name_is_never_a_path(tmp_path, path):
    name = "../../x\n*/\0"
    store = Store(write_store(path, fields={("edge", name): COLUMNS}))
    assert_array_equal(store.fields["edge"][name].whole(), COLUMNS)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": COLUMNS[:-1]}, "needs 6 values, but was given 5"),
        ({"columns": COLUMNS + 1}, "has 4 at edge 1, outside"),
        ({"columns": COLUMNS - 1}, "has -1 at edge 2, outside"),
        ({"offsets": [0, 3, 2, 5, 6]}, "-1 edges"),
        ({"fields": {("src", "x"): np.ones(3)}}, "src field 'x'"),
        ({"fields": {("vertex", "x"): np.ones(4)}}, "role"),
        ({"fields": {("node", "x"): np.ones(4)}, "num_src": 5}, "cannot be symmetric or have node"),
        ({"ids": [1, 2, 3]}, "3 ids"),
        ({"ids": [1, 2, 2, 3]}, "ascending"),
        ({"ids": ["a", "c", "b", "d"]}, "ascending"),
        ({"ids": ["", "a", "b", "c"]}, "not 0"),
        ({"ids": ["a", "b", "c", "d" * 65_537]}, "65536"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(tmp_path, path, options, message):
    with pytest.raises(ValueError, match=message):
        write_store(path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("make", [write_store, lambda path: path.mkdir(), write_old_store])
def test_overwrite_is_needed_to_replace_a_store_or_an_empty_folder(path, make):
    make(path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        StoreWriter(path).__enter__()
    assert Store(write_store(path, [0, 0], [], overwrite=True)).num_dst == 1


def test_overwrite_replaces_a_store_that_lost_its_manifest(path):
    (write_store(path) / "manifest.json").unlink()
    assert Store(write_store(path, overwrite=True)).num_edges == 6


def test_overwrite_spares_what_is_not_a_store(path):
    path.mkdir()
    (path / "manifest.json").write_text('{"name": "my app"}')
    for target in (path, path / "manifest.json"):
        with pytest.raises(FileExistsError, match=r"not a \.gfg store"):
            write_store(target, overwrite=True)
    assert contents(path) == {"manifest.json": b'{"name": "my app"}'}


def test_an_open_store_survives_an_overwrite_but_its_pickle_does_not(path):
    store = Store(write_store(path, ids=STRING_IDS))
    assert pickle.loads(pickle.dumps(store)).ids.rows_of(["7"]) == [1]
    write_store(path, OFFSETS, COLUMNS[::-1], ids=list("abcd"), overwrite=True)
    assert_array_equal(store.columns.whole(), COLUMNS)
    assert store.ids.rows_of(["7"]) == [1]
    for each in (store, store.columns, store.ids):
        with pytest.raises(ValueError, match="has changed"):
            pickle.loads(pickle.dumps(each))


def test_an_overwrite_in_the_middle_of_opening_gives_the_new_store(path, monkeypatch):
    write_store(path)

    def read_then_overwrite(file):
        monkeypatch.undo()
        write_store(path, [0, 0], [], overwrite=True)
        return members.read_manifest(file)

    monkeypatch.setattr(members, "read_manifest", read_then_overwrite)
    assert Store(path).num_dst == 1


def test_what_is_not_a_store(tmp_path, path):
    with pytest.raises(FileNotFoundError):
        Store(path)
    path.write_text("1 2\n")
    for other in (tmp_path, path):
        with pytest.raises(ValueError, match=r"not a \.gfg store"):
            Store(other)


def test_a_later_format_is_refused_by_name(path):
    edit_manifest(write_store(path), format="tiga.gfg.csr.v5")
    with pytest.raises(ValueError, match=r"tiga\.gfg\.csr\.v5.*Upgrade"):
        Store(path)


def test_a_feature_row_costs_a_few_times_its_size(path):
    x = np.random.default_rng(0).random((5000, 128), np.float32)
    write_store(path, np.zeros(5001, int), [], fields={("node", "x"): x})
    rows = Store(path).fields["node"]["x"]
    assert_array_equal(rows.whole(), x)
    with execution() as scope:
        for row in range(0, 5000, 50):
            assert_array_equal(rows.rows(row, row + 1), x[row : row + 1])
    assert scope.traffic.bytes_read < 5 * 100 * 512


def test_ids_that_need_both_int64_and_uint64_are_refused(path):
    with pytest.raises(ValueError, match="neither int64 nor uint64"), StoreWriter(path) as writer:
        writer.add_ids(np.array([-1]))
        writer.add_ids(np.array([2**63], np.uint64))


@pytest.mark.parametrize("texts", [[b"\xff"], ["é".encode()[:1], "é".encode()[1:]]])
def test_categories_are_utf8_each_by_itself(path, texts):
    with pytest.raises(ValueError, match="must be UTF-8"), StoreWriter(path) as writer:
        writer.add_categories("edge", "kind", Texts.of(texts))


def test_a_flipped_bit_names_its_block_and_spares_the_others(path):
    per_block = BLOCK_BYTES // 4
    write_store(path, [0, 3 * per_block], np.zeros(3 * per_block, int))
    flip_bit(path / "col_idx.bin", BLOCK_BYTES + 1000)
    columns = Store(path).columns
    assert not columns.rows(0, per_block).any()
    for begin, end in [
        (0, 3 * per_block),
        (per_block, per_block + 1),
        (per_block + 900, 2 * per_block),
    ]:
        with pytest.raises(ValueError, match=r"col_idx\.bin is damaged: block 1 "):
            columns.rows(begin, end)


@pytest.mark.parametrize("ids", [UNSIGNED_IDS, STRING_IDS])
@pytest.mark.parametrize(
    "harm",
    [
        lambda file: flip_bit(file, file.stat().st_size // 2),
        lambda file: os.truncate(file, file.stat().st_size // 2),
        lambda file: file.write_bytes(file.read_bytes() + b"x"),
        lambda file: file.unlink(),
        lambda file: (file.unlink(), os.mkfifo(file)),
    ],
    ids=["flipped", "truncated", "extended", "missing", "a pipe"],
)
def test_harm_to_any_file_is_found_and_named(path, ids, harm):
    for name, data in contents(write_v4_store(path, ids)).items():
        harm(path / name)
        with pytest.raises(ValueError, match=name):
            Store(path).verify()
        (path / name).unlink(missing_ok=True)
        (path / name).write_bytes(data)


def test_no_flipped_bit_of_a_manifest_goes_unnoticed(path):
    manifest = write_store(path, ids=INTEGER_IDS) / "manifest.json"
    for offset in range(manifest.stat().st_size):
        for bit in (0, 1, 2 + offset % 6):
            flip_bit(manifest, offset, bit)
            with pytest.raises(ValueError, match=r"manifest\.json"):
                Store(path)
            flip_bit(manifest, offset, bit)


def test_a_member_of_another_store_is_found_though_its_checksums_came_along(tmp_path, path):
    write_store(path)
    for file in write_store(tmp_path / "other", OFFSETS, COLUMNS[::-1]).glob("col_idx.*"):
        shutil.copy(file, path)
    with pytest.raises(ValueError, match=r"col_idx\.bin"):
        Store(path).columns.whole()


@pytest.mark.parametrize(
    ("offsets", "columns", "message"),
    [
        ([1, 2, 2, 5, 6], COLUMNS, "starts at 1"),
        ([0, 3, 2, 5, 6], COLUMNS, "decreases at row 1"),
        ([0, 2, 2, 5, 5], COLUMNS, "runs from 0 to 5"),
        ([0, 2**63 - 1, -2, 5, 6], COLUMNS, "decreases at row 1"),
        (OFFSETS, [1, 3, 0, 4, 2, 0], "has 4 at edge 3"),
        (OFFSETS, [1, 3, -1, 1, 2, 0], "has -1 at edge 2"),
    ],
)
def test_stores_without_checksums_are_verified_by_their_structure(path, offsets, columns, message):
    with pytest.raises(ValueError, match=message):
        Store(write_old_store(path, offsets, columns)).verify()


@pytest.mark.parametrize("file", ["../outside.bin", "{outside}", "link.bin", "up/outside.bin", ""])
def test_a_manifest_cannot_name_a_file_outside(tmp_path, path, file):
    outside = tmp_path / "outside.bin"
    COLUMNS.tofile(outside)
    write_old_store(path)
    (path / "link.bin").symlink_to(outside)
    (path / "up").symlink_to(tmp_path)
    entry = {"role": "edge", "name": "w", "shape": [6], "dtype": "int64"}
    edit_manifest(path, fields=[entry | {"file": file.format(outside=outside)}])
    with pytest.raises(ValueError, match=r"inside the store|symbolic link"):
        Store(path)


@pytest.mark.parametrize("key", ["format", "num_dst", "num_edges", "index_dtype", "fields"])
@pytest.mark.parametrize("value", [None, True, -1, 4.0, 2**70, "4", [[]], {}])
def test_ill_formed_values_in_a_manifest(path, key, value):
    edit_manifest(write_old_store(path), **{key: value})
    with pytest.raises(ValueError, match=r"manifest\.json"):
        Store(path)


def test_manifests_too_deep_or_too_long(path):
    manifest = write_old_store(path) / "manifest.json"
    manifest.write_text("[" * 100_000)
    with pytest.raises(ValueError, match="JSON"):
        Store(path)
    os.truncate(manifest, 2**25)
    with pytest.raises(ValueError, match="may have 16 MiB"):
        Store(path)
