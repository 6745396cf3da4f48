"""Parquet, `.npy`, Zarr, and chunks that the caller makes."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from tests.graphs.importing.support import assert_has_edges, edges_of
from tiga.graphs.importing.readers.parquet_pages import pages_of

EDGES = np.random.default_rng(0).integers(0, 300, (2, 30_000))


@pytest.fixture
def parquet(tmp_path):
    def write(**columns):
        pq.write_table(pa.table(columns), tmp_path / "edges.parquet", row_group_size=7000)
        return tmp_path / "edges.parquet"

    return write


@pytest.mark.parametrize(
    "encode",
    [
        lambda ids: pa.array(ids, pa.uint16()),
        lambda ids: pa.array(ids.astype(str)),
        lambda ids: pa.array(ids.astype(str), pa.large_string()),
        lambda ids: pa.array(ids.astype(str)).dictionary_encode(),
    ],
    ids=["integers", "strings", "large strings", "dictionaries"],
)
def test_parquet(encode, imported, parquet):
    src, dst = map(encode, EDGES)
    weight = np.arange(len(src), dtype=np.float32)
    store = imported(parquet(a=src, b=dst, c=weight), memory="1MiB")
    expected = (np.array(each.to_pylist()) for each in (src, dst))
    assert_has_edges(store, *expected, weight=weight.astype(float))


def test_parquet_columns(imported, parquet):
    path = parquet(note=[None], Target=[2**63 - 1], Source=[1], cost=[Decimal("0.1")])
    assert edges_of(imported(path, columns=("Source", 1, "cost"))) == [(1, 2**63 - 1, 0.1)]
    assert edges_of(imported(path, columns=(1, 2))) == [(2**63 - 1, 1)]
    assert edges_of(imported(parquet(dst=[1], src=[2], __index_level_0__=[3]))) == [(2, 1)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1] * 9000 + [None], "b": [2] * 9001}, "row 9001: 'a' is null"),
        ({"a": [1, 1], "b": pa.array(["x", None]).dictionary_encode()}, "row 2: 'b' is null"),
        ({"a": [1, 1], "b": [2, 2], "w": [0.5, None]}, "row 2: 'w' is null"),
        ({"a": [1, 1], "b": [2, 2], "w": [0.5, np.nan]}, "row 2: the weight is not a number"),
        ({"a": ["x", ""], "b": ["y", "y"]}, "row 2: an id is empty"),
        ({"a": [1.0, 1.5], "b": [2, 2]}, "row 2: the id 1.5 is not a whole number"),
        ({"a": [2.0**53], "b": [2]}, "row 1: .* that float64 holds exactly"),
        ({"a": [1.0, np.nan], "b": [2, 2]}, "row 2: an id is missing"),
        ({"a": [[1]], "b": [2]}, "column 'a' holds list"),
        ({"a": [1], "b": [2], "weight": ["3 kg"]}, "column 'weight' holds string"),
        ({"a": [1]}, "has one column"),
    ],
)
def test_parquet_refuses(columns, message, imported, parquet):
    with pytest.raises(ValueError, match=rf"edges\.parquet.*{message}"):
        imported(parquet(**columns))


@pytest.mark.parametrize("checksums", [False, True])
def test_the_sizes_of_parquet_s_pages(checksums, tmp_path):
    table = pa.table({"a": [f"{k:01000}" for k in range(300)]})
    pq.write_table(table, path := tmp_path / "a.parquet", write_page_checksum=checksums)
    with pa.OSFile(str(path)) as file:
        dictionary, first = pages_of(file, pq.read_metadata(path).row_group(0).column(0))
    assert (dictionary.size, dictionary.values, first.values) == (300 * 1004, 300, 300)
    assert 0 < dictionary.packed < dictionary.size


def test_a_truncated_parquet_file(imported, parquet):
    path = parquet(a=[1], b=[2])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"edges\.parquet is damaged"):
        imported(path)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<i8", ">i4", "<u2"])
@pytest.mark.parametrize("array", [EDGES, EDGES.T], ids=["(2, E)", "(E, 2)"])
def test_npy(array, dtype, order, imported, tmp_path):
    np.save(tmp_path / "edges.npy", np.array(array, dtype, order=order))
    store = imported(tmp_path / "edges.npy", memory="1MiB")
    assert store.ids is None
    assert_has_edges(store, *EDGES)


@pytest.mark.parametrize(
    ("array", "layout"),
    [
        (EDGES, {"chunks": (1, 7000), "zarr_format": 2}),
        (EDGES.T, {"chunks": (5000, 2), "shards": (10_000, 2)}),
    ],
)
def test_zarr(array, layout, imported, tmp_path):
    zarr.create_array(tmp_path / "edges.zarr", data=array, **layout)
    assert_has_edges(imported(tmp_path / "edges.zarr", memory="8MiB"), *EDGES)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((2, 3)), "holds float64"),
        (np.zeros((3, 3), int), r"has shape \(3, 3\)"),
        (np.array([[0, 1, 2], [1, -1, 0]]), "position 1: the id -1 is negative"),
    ],
)
def test_npy_refuses(array, message, imported, tmp_path):
    np.save(tmp_path / "edges.npy", array)
    with pytest.raises(ValueError, match=rf"edges\.npy.*{message}"):
        imported(tmp_path / "edges.npy")


@pytest.mark.parametrize("relabel", [False, True])
def test_chunks_with_fields(relabel, imported):
    rng = np.random.default_rng(1)
    x, flag = rng.random((30_000, 2, 3), np.float32), rng.random(30_000) < 0.5
    parts = [slice(0, 0), slice(0, 1), slice(1, 20_000), slice(20_000, None)]
    chunks = ((*EDGES[:, part], {"x": x[part], "flag": flag[part]}) for part in parts)
    assert_has_edges(imported(chunks, relabel=relabel, memory="1MiB"), *EDGES, x=x, flag=flag)


@pytest.mark.parametrize("dtype", [str, bytes, object, np.dtypes.StringDType()])
def test_chunks_of_strings(dtype, imported):
    chunk = np.array(["7", "b"], dtype), np.array([7, 8])
    assert edges_of(imported([chunk], relabel=True)) == [("7", "7"), ("b", "8")]


@pytest.mark.parametrize(
    ("chunks", "error", "message"),
    [
        ((np.arange(3), np.arange(3)), TypeError, r"pass \[\(src, dst\)\]"),
        ({"src": [0], "dst": [1]}, TypeError, "make a data frame of it"),
        ([([0, 1], [0])], ValueError, "chunk 0: .* one length"),
        ([([0], [0]), ([0, 0.5], [0, 0])], ValueError, "chunk 1, position 1: 0.5 is not"),
        ([([0], [0], {"w": [1, 2]})], ValueError, "chunk 0: the field 'w' has shape"),
        ([([0], [0], {"w": ["a"]})], TypeError, "is not supported"),
        ([([0], [0], {"w": [1]}), ([0], [0], {"w": [0.5]})], ValueError, "chunk 1 has .*float64"),
    ],
)
def test_chunks_refused(chunks, error, message, imported):
    with pytest.raises(error, match=message):
        imported(chunks)


def test_nodes_in_an_array_and_a_field_without_columns(imported):
    store = imported([([1], [2], {"x": np.zeros((1, 0))})], relabel=True, nodes=np.array([9, 0]))
    assert store.ids.ids_of(range(4)).tolist() == [0, 1, 2, 9]
    assert edges_of(store) == [(1, 2, [])]
