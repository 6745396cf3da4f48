"""Data frames, folders of parts, other libraries' graphs, and stores that are added to."""

import uuid

import duckdb
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import tiga as tg
from tests.graphs.importing.support import assert_has_edges, edges_of, field_of, matrix_of

RNG = np.random.default_rng(0)
SRC, DST = np.array([f"n{k}" for k in range(300)], object)[RNG.integers(0, 300, (2, 5000))]
FRAME = pd.DataFrame({"who": SRC, "whom": DST, "n": RNG.random(5000)}, RNG.permutation(5000))


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.set_index(["who", "whom"]),
        lambda frame: frame.astype({"who": "category"}),
        lambda frame: pl.from_pandas(frame).with_row_index(),
        lambda frame: pl.from_pandas(frame).cast({"who": pl.Categorical}),
        lambda frame: duckdb.from_df(frame),
        lambda frame: pa.table(frame).to_reader(7),
        lambda frame: [frame[:10], frame[:0], frame[10:]],
    ],
)
def test_data_frames(convert, imported):
    assert_has_edges(imported(convert(FRAME), memory="1MiB"), SRC, DST, weight=FRAME.n.to_numpy())


@pytest.mark.parametrize("suffix", [".feather", ".jsonl"])
def test_other_files_of_pandas(suffix, imported, tmp_path):
    frame, path = FRAME.round(3), tmp_path / f"e{suffix}"
    frame.to_feather(path) if suffix == ".feather" else frame.to_json(
        path, orient="records", lines=True
    )
    assert_has_edges(imported(path), SRC, DST, weight=frame.n.to_numpy())


def test_types_of_ids(imported):
    first, second = uuid.UUID(int=1), uuid.UUID(int=2**127 + 255)
    for ids, expected in [
        (pa.array([first.bytes, second.bytes], pa.uuid()), (str(first), str(second))),
        (pa.array([2**64 - 1, 5], pa.uint64()), (2**64 - 1, 5)),
        (pa.array([2**60 + 1, 5], pa.decimal128(38)), (2**60 + 1, 5)),
        (pa.array([2.0, 5.0]), (2, 5)),
        (pa.array(["2", "NULL"]), ("2", "NULL")),
    ]:
        assert edges_of(imported(pa.table({"src": ids[:1], "dst": ids[1:]}))) == [expected]


def test_parquet_with_more_columns_than_fit_at_once(imported, tmp_path):
    x = RNG.random((5000, 20), np.float32)
    columns = {"src": SRC, "dst": DST, "x": list(x), **{f"f{k}": x[:, k] for k in range(20)}}
    pq.write_table(pa.table(columns), tmp_path / "e.parquet")
    store = imported(tmp_path / "e.parquet", edge_columns="all", memory="1MiB")
    assert_has_edges(store, SRC, DST, x=x, f=x)


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_partitioned_folder(format, imported, tmp_path):
    query = duckdb.sql("SELECT range AS dst, range + 1 AS src, range % 12 AS day FROM range(30)")
    getattr(query, f"write_{format}")(str(tmp_path / "parts"), partition_by=["day"])
    (tmp_path / "parts/_SUCCESS").touch()
    assert edges_of(imported(tmp_path / "parts")) == [(k + 1, k) for k in range(30)]
    store = imported(tmp_path / "parts", edge_columns="all")
    assert edges_of(store) == [(k + 1, k, k % 12) for k in range(30)]


def test_parts_are_read_alike_and_in_order(imported, saved, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    saved("", "parts/part-0.csv")
    saved("to,from,w\n1,2,5\n", "parts/part-2.csv")
    saved("1,3,1700000000\n", "parts/part-10.csv")
    assert edges_of(imported(folder)) == [(2, 1, 5), (3, 1, 1700000000)]
    saved("id,name,age\n1,a,2\n", "parts/people.csv")
    with pytest.raises(ValueError, match="not parts of one table"):
        imported(folder)
    saved("", "parts/README.md")
    with pytest.raises(ValueError, match="files of several kinds"):
        imported(folder)
    (folder / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="deleted rows"):
        imported(folder)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dok", "npz"])
def test_scipy(format, imported, tmp_path):
    matrix = scipy.sparse.random_array((70, 90), density=0.2, rng=0)
    scipy.sparse.save_npz(path := tmp_path / "a.npz", matrix)
    store = imported(path if format == "npz" else matrix.asformat(format), memory="1MiB")
    np.testing.assert_array_equal(matrix_of(store).toarray(), matrix.toarray())


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiDiGraph])
def test_networkx(kind, imported):
    graph = kind(nx.karate_club_graph())
    graph.add_edge(0, 0)
    graph.add_node(99, club="none")
    store = imported(graph, node_columns="all")
    expected = nx.to_numpy_array(graph, sorted(graph)).T
    np.testing.assert_array_equal(matrix_of(store).toarray(), expected)
    assert field_of(store, "node", "club") == [graph.nodes[k]["club"] for k in sorted(graph)]


def test_networkx_nodes_of_any_type(imported):
    assert edges_of(imported(nx.DiGraph([((0, 1), 2)]))) == [("(0, 1)", "2")]
    assert imported(nx.empty_graph(3)).num_dst == 3
    with pytest.raises(ValueError, match="spelled alike"):
        imported(nx.Graph([(1, "1")]))


@pytest.mark.parametrize(
    ("name", "text", "options", "edges"),
    [
        ("a.adjlist", "1 2 3\n2 3\n4\n", {}, [(1, 2), (1, 3), (2, 3)]),
        ("a.txt", "1 2 3\n2 3\n4\n", {"format": "adjacency"}, [(1, 2), (1, 3), (2, 3)]),
        ("a.graph", "% c\n4 2\n3\n\n1 4\n3\n", {}, [(3, 1), (1, 3), (4, 3), (3, 4)]),
        ("a.graph", "4 1 11\n9 2 7\n9 1 7\n9\n9\n", {}, [(2, 1, 7), (1, 2, 7)]),
        ("a.gr", "c road\np sp 4 2\nc\na 1 2 7\na 3 2 8\n", {}, [(1, 2, 7), (3, 2, 8)]),
    ],
)
def test_formats_that_list_their_nodes(name, text, options, edges, imported, saved):
    store = imported(saved(text, name), **options)
    assert (store.num_dst, edges_of(store)) == (4, edges)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.gr", "p sp 4 3\na 1 2 7\n", "has 1 edges, and declares 3"),
        ("a.gr", "p sp 4 1\na 1 5 7\n", "line 2: the node 5 is not among"),
        ("a.gr", f"p sp {10**17} 1\na 1 5 7\n", "rows need"),
        ("a.metis", "3 2\n2\n1\n", "should list 4"),
        ("a.jsonl", '{"src": 1, "dst": 2}\n{"src": 1}\n', "line 2: an id is missing"),
        ("a.jsonl", '{"src": 1, "dst": 2}\n{"src"\n', "line 2: it is not a JSON record"),
        ("a.xlsx", "", "is a spreadsheet"),
    ],
)
def test_formats_refuse(name, text, message, imported, saved):
    with pytest.raises(ValueError, match=message):
        imported(saved(text, name))


def test_appending_onto_a_store_equals_importing_all(imported, saved, tmp_path):
    header = "src,dst,weight,kind,at\n"
    old, new = "10,9,1,b,2024-01-01\n9,10,2,,\n", "x,10,3,a,2024-01-02\n9,9,4,b,2024-01-03\n"
    nodes = saved("id,age\n9,1.5\n77,2.5\n", "nodes.csv")
    options = {"nodes": nodes, "edge_columns": "all", "node_columns": "all"}
    path = tmp_path / "g.gfg"
    before = tg.import_edges(saved(header + old), path, **options)
    store = tg.import_edges([path, saved(header + new)], path, overwrite=True).store
    whole = imported(saved(header + old + new), **options)
    assert edges_of(store) == edges_of(whole)
    assert field_of(store, "edge", "kind") == field_of(whole, "edge", "kind")
    np.testing.assert_equal(field_of(store, "node", "age"), field_of(whole, "node", "age"))
    assert tg.load(path).attributes.times == {("edge", "at")}
    assert edges_of(imported(before)) == edges_of(before.store)

    newer = imported(path, nodes=saved("id,age\nx,5\n9,6\n", "n.csv"), node_columns="all")
    np.testing.assert_equal(field_of(newer, "node", "age"), [np.nan, 2.5, 6, 5])


def test_appending_to_a_store_larger_than_the_budget(imported):
    src, dst = RNG.integers(0, 10**12, (2, 60_000))
    old = imported([(src[:-9], dst[:-9])], relabel=True)
    store = imported([old.path, pa.table({"src": src[-9:], "dst": dst[-9:]})], memory="1MiB")
    assert_has_edges(store, src, dst)


def test_appending_keeps_rows_and_prefixes(imported, saved):
    graph = tg.Graph.from_coo(np.array([0]), np.array([1]), num_src=5, num_dst=5)
    store = imported([graph, saved("2 1\n")])
    assert (store.num_dst, store.ids, edges_of(store)) == (5, None, [(0, 1), (2, 1)])
    old = imported(saved("user,item\n1,1\n"), bipartite=True)
    assert edges_of(imported([old.path, saved("2 1\n")])) == [
        ("user:1", "item:1"),
        ("user:2", "item:1"),
    ]
