"""The way out, read back by pandas, DuckDB, Polars and SciPy."""

import csv
import re
import signal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import scipy.io
import torch
from numpy.testing import assert_array_equal

import tiga as tg
from tests.graphs.tables import KINDS, frame_of, random_edges, write
from tests.storage import stores
from tests.storage.processes import die, in_fork

NODES = 400
EDGES = random_edges(NODES, 2000)
IDS = {
    "long texts": [f"{row:03}" + 'é, "x"\n' * (row * 7 % 300) for row in range(NODES)],
    "unsigned": np.arange(NODES, dtype=np.uint64) * np.uint64(2**55 + 1),
}


def loops(path, **fields):
    """A graph that carries these values, each on an edge."""
    count = len(next(iter(fields.values())))
    tg.export_edges(tg.Graph.dense(count, 1).with_fields(edge=fields), path, overwrite=True)
    with path.open(newline="") as file:
        return [row[2:] for row in csv.reader(file)]


@pytest.mark.parametrize("ram", ["1GiB", "256KiB"])
@pytest.mark.parametrize("ids", IDS)
def test_tables_have_the_ids_fields_and_texts(tmp_path, ram, ids):
    kinds = np.arange(NODES, dtype=np.int32) % 4
    graph = write(tmp_path / "g.gfg", EDGES, IDS[ids], {"kind": kinds})
    named = np.array(IDS[ids], object)
    expected = EDGES.assign(source=named[EDGES.source], target=named[EDGES.target])
    expected["kind"] = pd.Series(np.array([*KINDS, None], object)[EDGES.kind], dtype=object)
    for suffix in ("csv", "parquet"):
        files = tmp_path / f"edges.{suffix}", tmp_path / f"nodes.{suffix}"
        with tg.execution(memory={"ram": ram}, spill_dir=tmp_path):
            tg.export_edges(graph, files[0], nodes=files[1])
        types = dict.fromkeys(
            ["id", "source", "target"], pl.UInt64 if ids == "unsigned" else pl.String
        )
        edges, nodes = (
            pl.read_csv(
                file,
                schema_overrides={
                    k: v for k, v in types.items() if (k == "id") == (file == files[1])
                },
            )
            if suffix == "csv"
            else pl.read_parquet(file)
            for file in files
        )
        assert edges.columns == list(expected)
        for name in expected:
            np.testing.assert_equal(edges[name].to_list(), expected[name].tolist())
        assert nodes.rows() == [(id_, KINDS[kind]) for id_, kind in zip(named, kinds, strict=True)]


def test_integer_ids_that_do_not_fit_the_budget(tmp_path):
    edges, ids = random_edges(50_000)[["source", "target"]], np.arange(50_000) * 3 - 7
    graph = write(tmp_path / "g.gfg", edges, ids)
    with tg.execution(memory={"ram": "512KiB"}, spill_dir=tmp_path):
        tg.export_edges(graph, tmp_path / "e.csv")
    assert_array_equal(pd.read_csv(tmp_path / "e.csv"), ids[edges.to_numpy()])


def test_wide_fields_and_times(tmp_path):
    graph = tg.load(stores.FIXTURES / "v4-unsigned-ids.gfg").with_self_loops()
    wide = np.arange(graph.num_edges * 4, dtype=np.float16).reshape(-1, 2, 2)
    graph = graph.with_fields(edge={"f": wide, "even": np.arange(len(wide)) % 2 == 0})
    times = graph.fields("edge")["when"].to_numpy().view("datetime64[us]").tolist()
    for name in ("e.csv", "e.parquet"):
        tg.export_edges(graph, tmp_path / name, fields=["f", "when", "even"])
        found = duckdb.sql(f"select \"when\", even from '{tmp_path / name}'").fetchall()
        assert found == [(time, row % 2 == 0) for row, time in enumerate(times)]
    assert pq.read_table(tmp_path / "e.parquet")["f"].to_pylist() == wide.tolist()
    assert_array_equal(
        pd.read_csv(tmp_path / "e.csv")[["f0", "f1", "f2", "f3"]], wide.reshape(-1, 4)
    )


def test_numbers_are_written_as_python_writes_them(tmp_path):
    def written(number):
        return repr(number).replace("nan", "NaN")

    bits = np.random.default_rng(0).integers(2**64, size=20_000, dtype=np.uint64)
    round_ones = [each * 10.0**power for power in range(-25, 25) for each in (1, -1.5, 123, 9.999)]
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324, 1e23, 1.7976931348623157e308]
    doubles = np.concatenate([bits.view("f8"), round_ones, special, 2.0 ** np.arange(-1074, 1024)])
    assert loops(tmp_path / "e.csv", x=doubles)[1:] == [[written(x)] for x in doubles.tolist()]
    singles = np.concatenate([bits.view("f4"), np.float32(2.0 ** np.arange(-149, 128))])
    shortest = [[written(float(str(x)))] for x in singles]
    assert loops(tmp_path / "e.csv", x=singles)[1:] == shortest
    integers = np.array([0, -1, 9, 10, 99, -100, 2**63 - 1, -(2**63), *bits.view("i8")[:99]])
    assert loops(tmp_path / "e.csv", x=integers)[1:] == [[str(x)] for x in integers]


def test_formulas_are_escaped_and_counted(tmp_path):
    random, letters = np.random.default_rng(0), list("=+-@ \t\r\n\x1c\xa0\u2003\u3000é日.e1,;\"'a")
    ids = {"".join(random.choice(letters, random.integers(1, 5))) for _ in range(5000)}
    ids = sorted(ids | {"-1.5e-3", "-.5", "-1+1", "-1e", "-."}, key=str.encode)
    graph = write(tmp_path / "g.gfg", pd.DataFrame({"source": [0], "target": [0]}), ids)
    is_formula = re.compile(r"(?!-(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\Z)([\t\r\n]|\s*[=+\-@])").match

    def exported(**options):
        nodes = tmp_path / "n.csv"
        tg.export_edges(graph, tmp_path / "e.parquet", nodes=nodes, overwrite=True, **options)
        with nodes.open(newline="", encoding="utf-8") as file:
            return [cell for (cell,) in csv.reader(file)][1:]

    count = sum(bool(is_formula(each)) for each in ids)
    with pytest.warns(UserWarning, match=f"added to {count:,} of the ids.*Parquet is exact"):
        assert exported() == ["'" * bool(is_formula(each)) + each for each in ids]
    assert exported(escape=False) == ids


@pytest.mark.parametrize("dtype", [None, bool, np.int32, np.float32, np.complex128])
def test_matrices(tmp_path, dtype):
    src, dst = np.array([[0, 4, 4, 2], [1, 1, 1, 0]])
    graph, weights = tg.Graph.from_coo(src, dst, num_dst=3), np.ones(4)
    if dtype:
        weights = np.array([1.5, 2, 0, -3]).astype(dtype) * (1j if dtype is np.complex128 else True)
        graph = graph.with_fields(edge={"w": weights[graph.edge_order.to_numpy()]})
    expected = np.zeros((3, 5), complex)
    np.add.at(expected, (dst, src), weights)
    tg.export_edges(graph, tmp_path / "g.mtx")
    assert_array_equal(scipy.io.mmread(tmp_path / "g.mtx").toarray(), expected)
    matrix = graph.to_scipy(dtype and "w")
    assert isinstance(matrix, scipy.sparse.csr_array)
    assert_array_equal(matrix @ np.arange(5), expected @ np.arange(5))


def test_a_matrix_says_which_fields_it_lacks(tmp_path):
    graph = tg.load(stores.FIXTURES / "v4-string-ids.gfg")
    with pytest.warns(UserWarning, match="lacks the fields 'kind', 'when'"):
        tg.export_edges(graph, tmp_path / "g.mtx")
    again = tg.import_edges(tmp_path / "g.mtx", tmp_path / "g.gfg")
    assert_array_equal(again.to_scipy("weight").toarray(), graph.to_scipy("weight").toarray())


def test_a_scipy_matrix_is_the_callers_own():
    columns = np.array([1, 0], np.int32)
    matrix = tg.Graph.from_csr(np.array([0, 2], np.int32), columns).to_scipy(torch.tensor([3.0, 4]))
    matrix.sort_indices()
    assert (matrix.data.tolist(), columns.tolist()) == ([4, 3], [1, 0])


def test_to_arrow_streams_after_its_scope_has_ended(tmp_path):
    ids = IDS["long texts"]
    graph = write(tmp_path / "g.gfg", EDGES, ids)
    with tg.execution(memory={"ram": "256KiB"}, spill_dir=tmp_path):
        labels = np.array(["a", None] * (NODES // 2), object)
        values = {"degree": graph.in_degree() * 2, "x": torch.ones(NODES, 2), "label": labels}
        reader, again = (tg.to_arrow(graph, **values) for _ in range(2))
    assert len(list(again)) > 10
    degrees = np.bincount(EDGES.target, minlength=NODES) * 2
    expected = list(zip(ids, degrees, [(1, 1)] * NODES, labels, strict=True))
    assert duckdb.from_arrow(reader).fetchall() == expected
    assert tg.to_arrow(tg.Graph.regular(2, 1)).read_all().to_pydict() == {"id": [0, 1]}


def test_a_graph_without_edges_keeps_its_columns(tmp_path):
    graph = tg.load(stores.FIXTURES / "v4-string-ids.gfg").subgraph([False] * 4)
    for name, read in {"e.csv": pd.read_csv, "e.parquet": pd.read_parquet}.items():
        tg.export_edges(graph, tmp_path / name)
        assert list(read(tmp_path / name)) == ["source", "target", "weight", "kind", "when"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: tg.export_edges(g, "e.txt"), ValueError, "must end in"),
        (lambda g: tg.export_edges(g, "e.csv", fields=["w"]), KeyError, "no edge field 'w'"),
        (lambda g: tg.export_edges(g, "e.csv", nodes="e.csv"), ValueError, "cannot both"),
        (
            lambda g: tg.export_edges(g.with_fields(edge={"source": np.ones(2)}), "e.csv"),
            ValueError,
            "two columns",
        ),
        (
            lambda g: tg.export_edges(g.with_fields(edge={"z": np.ones(2, complex)}), "e.csv"),
            TypeError,
            "complex",
        ),
        (lambda g: tg.to_arrow(g, id=np.ones(2)), ValueError, "two columns"),
        (lambda g: tg.to_arrow(g, x=np.ones(3)), ValueError, "each of the 2 nodes"),
        (lambda g: g.to_scipy(np.ones((2, 2))), ValueError, "one number for each edge"),
    ],
)
def test_bad_arguments_leave_no_file(tmp_path, monkeypatch, call, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        call(tg.Graph.regular(2, 1))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["e.csv", "e.parquet", "e.mtx"])
def test_a_killed_export_leaves_the_old_file(tmp_path, name):
    (path := tmp_path / name).write_text("old")
    graph = tg.Graph.regular(50, 3)
    with pytest.raises(FileExistsError):
        tg.export_edges(graph, path)
    killed = in_fork(lambda: tg.export_edges(graph, path, overwrite=True, progress=lambda _: die()))
    assert (killed, path.read_text()) == (-signal.SIGKILL, "old")
    tg.export_edges(graph, path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("ids", IDS)
def test_what_is_exported_imports_as_the_same_graph(tmp_path, suffix, ids):
    edges = EDGES.assign(when=np.arange(len(EDGES)) * 86_400_000_123, weight=EDGES.weight / 3)
    edges = edges[(edges.kind != KINDS.index("")) | (suffix == "parquet")]
    graph = write(tmp_path / "g.gfg", edges, IDS[ids], {"x": np.arange(NODES * 2.0).reshape(-1, 2)})
    files = tmp_path / f"edges.{suffix}", tmp_path / f"nodes.{suffix}"
    tg.export_edges(graph, files[0], nodes=files[1])
    options = {"nodes": files[1], "edge_columns": "all", "node_columns": "all"}
    again = tg.import_edges(files[0], tmp_path / "again.gfg", **options)
    assert_array_equal(again.ids_of(range(NODES)), graph.ids_of(range(NODES)), strict=True)
    assert_array_equal(again.fields("node")["x"], graph.fields("node")["x"])
    assert again.attributes.times == {("edge", "when")}
    ours, theirs = (
        frame_of(each).assign(kind=each.categories("kind", each.fields("edge")["kind"]))
        for each in (graph, again)
    )
    pd.testing.assert_frame_equal(
        ours, theirs, check_dtype=suffix == "parquet", check_exact=True, check_like=True
    )
