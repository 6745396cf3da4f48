"""Columns of edges and of nodes as fields, against pandas."""

import gzip
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tiga as tg
from tests.graphs.importing.support import account_of, arrays_of, edges_of, field_of

NAT = np.iinfo(np.int64).min


def attributes(rng, count):
    """A column of each type. The last rows contradict what the first ones suggest."""
    frame = pd.DataFrame(
        {
            "count": rng.integers(-(2**60), 2**60, count),
            "price": rng.normal(size=count),
            "flag": rng.random(count) < 0.5,
            "at": pd.to_datetime(rng.integers(0, 10**15, count), unit="us"),
            "kind": rng.choice(["é", 'say "hi"', "a,b", "two\nlines", "007"], count),
            "gaps": pd.array(rng.integers(0, 9, count), "Int32"),
            **{f"f{k}": rng.random(count) for k in range(3)},
        }
    )
    frame.loc[count - 2, ["price", "at", "kind", "gaps", "f1"]] = None
    return frame


def assert_has_attributes(store, role, frame):
    fields = {name: rows.whole() for name, rows in store.fields[role].items()}
    assert [*fields] == ["count", "price", "flag", "at", "kind", "gaps", "f"]
    for name in ("count", "price", "flag"):
        np.testing.assert_array_equal(fields[name], frame[name].to_numpy(), strict=True)
    np.testing.assert_array_equal(fields["gaps"], frame["gaps"].to_numpy(float), strict=True)
    np.testing.assert_array_equal(fields["at"], frame["at"].to_numpy("M8[us]").view(np.int64))
    np.testing.assert_array_equal(fields["f"], frame[["f0", "f1", "f2"]])
    assert fields["kind"].dtype == np.int32
    assert field_of(store, role, "kind") == [None if pd.isna(k) else k for k in frame["kind"]]


@pytest.fixture(params=["csv", "parquet", "frame"])
def as_source(request, tmp_path):
    def convert(frame, name):
        if request.param == "frame":
            return frame
        getattr(frame, f"to_{request.param}")(path := tmp_path / f"{name}.{request.param}")
        return path

    return convert


def test_edge_and_node_columns(as_source, imported):
    rng = np.random.default_rng(0)
    ids = np.array([f"n{k}" for k in rng.permutation(2500)])
    nodes = attributes(rng, len(ids)).assign(id=ids)
    edges = attributes(rng, 3000).assign(src=rng.choice(ids, 3000), dst=rng.choice(ids, 3000))
    store = imported(
        as_source(edges, "edges"),
        nodes=as_source(nodes, "nodes"),
        edge_columns="all",
        node_columns="all",
        memory="1MiB",
    )
    edges = edges.sort_values("dst", kind="stable")
    assert [each.tolist() for each in arrays_of(store)[:2]] == [[*edges.src], [*edges.dst]]
    assert_has_attributes(store, "edge", edges)
    assert_has_attributes(store, "node", nodes.sort_values("id"))


@pytest.mark.parametrize(
    ("first", "last", "values"),
    [
        ("1", "2.5", [1, 2.5]),
        ("1", "", [1, np.nan]),
        ("1", "NA", [1, np.nan]),
        ("", "-inf", [np.nan, -np.inf]),
        ("1.50", "many", ["1.50", "many"]),
        ("10", "007", ["10", "007"]),
        ("1", str(2**64 - 1), ["1", str(2**64 - 1)]),
        ("NA", "US", ["NA", "US"]),
        ("true", "1", ["true", "1"]),
        ("1970-01-02", "1970-01-01T01:00:00.000001999+01:00", [86_400 * 10**6, 1]),
        ("1970-01-01 00:00:01 UTC", "", [10**6, NAT]),
        ("1970/01/02", "1970/01/01 00:01", [86_400 * 10**6, 60 * 10**6]),
        ("1970-01-02", "soon", ["1970-01-02", "soon"]),
    ],
)
def test_the_last_row_decides_the_type_too(first, last, values, imported, saved):
    text = "src,dst,x\n" + f"1,2,{first}\n" * 2000 + f"1,2,{last}\n"
    store = imported(saved(text), edge_columns=["x"], memory="1MiB")
    np.testing.assert_equal(field_of(store, "edge", "x"), [values[0]] * 2000 + [values[1]])


def test_arrow_s_types(imported):
    columns = {
        "small": (pa.array([1, 2], pa.uint16()), [1, 2]),
        "money": (pa.array([Decimal("0.10"), None]), [0.1, np.nan]),
        "day": (pa.array([date(1970, 1, 2), None]), [86_400 * 10**6, NAT]),
        "zoned": (pa.array([-1, 2000], pa.timestamp("ns", "Europe/Oslo")), [-1, 2]),
        "lasted": (pa.array([1, 2], pa.duration("s")), [10**6, 2 * 10**6]),
        "vector": (pa.array([[1.0, 2.0], None]), [[1, 2], [np.nan, np.nan]]),
        "matrix": (pa.array([[[1], [2]], [[3], [4]]]), [[[1], [2]], [[3], [4]]]),
        "tags": (pa.array([["a", ""], [None, "a"]]), [["a", ""], [None, "a"]]),
        "coded": (pa.array(["x", None]).dictionary_encode(), ["x", None]),
        "nothing": (pa.nulls(2), [np.nan, np.nan]),
    }
    table = pa.table({"src": [1, 2], "dst": [3, 3]} | {k: v[0] for k, v in columns.items()})
    store = imported(table, edge_columns="all")
    for name, (_, expected) in columns.items():
        np.testing.assert_equal(field_of(store, "edge", name), expected, name)


def test_a_weight_may_be_missing_only_on_request(imported, saved):
    path = saved("src,dst,Weight,n\n1,2,0.5,7\n1,2,,8\n")
    with pytest.raises(ValueError, match=r"line 3: the weight is empty; .* edge_columns"):
        imported(path, edge_columns=["n"])
    for wanted in ("all", ["Weight", "n"]):
        found = edges_of(imported(path, edge_columns=wanted))
        np.testing.assert_equal(found, [(1, 2, 0.5, 7), (1, 2, np.nan, 8)])


def test_nodes_without_a_row_and_rows_without_edges(imported, saved):
    nodes = saved("age,name,user\n30,Cy,3.0\n50,Di,9\n", "nodes.csv")
    store = imported(saved("1 3\n"), nodes=nodes, node_columns=["age", "name"])
    assert store.ids.ids_of([0, 1, 2]).tolist() == [1, 3, 9]
    np.testing.assert_equal(field_of(store, "node", "age"), [np.nan, 30, 50])
    assert field_of(store, "node", "name") == [None, "Cy", "Di"]
    assert "1 node has no row" in account_of(store)


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        (pd.DataFrame({"age": [2, 1]}, ["b", "a"]), {}),
        (pd.DataFrame({"age": [2, 1], "login": ["b", "a"]}).set_index("login"), {}),
        (pl.DataFrame({"id": [7, 8], "login": ["b", "a"], "age": [2, 1]}), {}),
        (pl.DataFrame({"id": ["a", "b"], "key": ["b", "a"], "age": [2, 1]}), {"node_id": "key"}),
        (pl.DataFrame({"city": ["x", "y"], "who:ID(P)": ["b", "a"], "age:int": [2, 1]}), {}),
    ],
)
def test_the_column_of_node_ids(nodes, options, imported, saved):
    store = imported(saved("a b\n"), nodes=nodes, node_columns=["age"], **options)
    assert field_of(store, "node", "age") == [1, 2]


def test_a_table_of_nodes_for_each_kind(imported, saved):
    people = saved("id:ID(P),age:int\n1,30\n", "people.csv")
    films = saved("id:ID(F) year:int\n1 1999\n", "films.txt")
    edges = saved(":START_ID(P),:END_ID(F)\n1,1\n")
    store = imported(edges, nodes=[people, films], node_columns="all")
    assert edges_of(store) == [("P:1", "F:1")]
    np.testing.assert_equal(field_of(store, "node", "age"), [np.nan, 30])
    np.testing.assert_equal(field_of(store, "node", "year"), [1999, np.nan])


def test_the_nodes_of_one_side(imported, saved):
    users = saved("user,age\n1,30\n", "users.csv")
    store = imported(saved("user,item\n1,1\n"), bipartite=True, nodes=users, node_columns="all")
    np.testing.assert_equal(field_of(store, "node", "age"), [np.nan, 30])


def test_node_fields_as_ogb_ships_them(imported, saved, tmp_path):
    x = np.random.default_rng(0).random((1500, 40)).round(6)
    np.savetxt(features := tmp_path / "node-feat.csv.gz", x, "%.6f", ",")
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    fields = {
        "x": features,
        "y": saved(gzip.compress(b"0\n1\n2\n" * 500), "node-label.csv.gz"),
        "file": tmp_path / "x.npy",
        "array": x,
        "tensor": tg.from_numpy(x) * 1,
        "frame": pd.DataFrame(x),
        "series": pd.Series(["a", "b", "c"] * 500),
        "texts": np.array(["a", "b", "c"] * 500),
    }
    store = imported(saved("0,7\n7,0\n", "edge.csv"), node_fields=fields, memory="2MiB")
    assert (store.num_dst, store.ids, edges_of(store)) == (1500, None, [(7, 0), (0, 7)])
    for name in ("x", "file", "array", "tensor", "frame"):
        assert field_of(store, "node", name) == x.tolist(), name
    assert field_of(store, "node", "y") == [0, 1, 2] * 500
    assert field_of(store, "node", "series") == field_of(store, "node", "texts") == [*"abc"] * 500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edge_columns": ["z"]}, "has no column 'z'"),
        ({"nodes": "a,1\nb,2\n", "node_columns": "all"}, "has no header"),
        ({"node_columns": "all"}, "pass it as nodes"),
        ({"nodes": "id,x\n1,5\n2,6\n1,7\n", "node_columns": "all"}, "rows 1 and 3 .* same id"),
        ({"nodes": f"id,x\n1,{2**60}\n", "node_columns": "all"}, "too large for a float"),
        ({"nodes": "id,x\n1,5\n,6\n", "node_columns": "all"}, "line 3: an id is empty"),
        ({"node_fields": {"x": [1, 2]}}, "line 2: the id 2 is out of range for 2 nodes"),
        ({"node_fields": {"x": [1, 2, 3], "y": [1]}}, "'x' has 3, 'y' has 1"),
        ({"node_fields": {"x": "1\n\n2\n3\n"}}, "line 4: an empty line"),
        ({"node_fields": {"x": [1, 2, 3]}, "relabel": True}, "cannot be relabelled"),
    ],
)
def test_refuses(options, message, imported, saved):
    def files(given):
        return {k: saved(v, "n.csv") if "\n" in str(v) else v for k, v in given.items()}

    options = {k: files(v) if k == "node_fields" else files({k: v})[k] for k, v in options.items()}
    with pytest.raises(ValueError, match=message):
        imported(saved("src,dst\n1,2\n"), **options)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[1], [1, 2]], "row 2: the list in 'x' has 2 items"),
        ([{"a": 1}, {"a": 2}], "holds struct"),
        (pa.array([1, 2**63], pa.uint64()), "row 2: .* does not fit int64"),
    ],
)
def test_columns_that_no_field_can_hold(values, message, imported):
    with pytest.raises(ValueError, match=message):
        imported(pa.table({"src": [1, 2], "dst": [2, 1], "x": values}), edge_columns="all")


def test_simple_adds_numbers_and_keeps_the_first_text(imported, saved):
    text = "src,dst,weight,kind\n1,2,1,b\n2,2,5,c\n1,2,2,a\n2,1,2,a\n"
    store = imported(saved(text), edge_columns="all", simple=True)
    assert [edge[:3] for edge in edges_of(store)] == [(2, 1, 2), (1, 2, 3)]
    assert field_of(store, "edge", "kind") == ["a", "b"]
    store = imported(saved(text), edge_columns="all", simple=True, undirected=True)
    assert [edge[:3] for edge in edges_of(store)] == [(2, 1, 3), (1, 2, 3)]
