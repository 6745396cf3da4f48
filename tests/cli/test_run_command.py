import csv
import os
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pyarrow.parquet as pq
import pytest

import tiga as tg
from tests.storage.stores import flip_bit, write_named_nodes, write_old_store, write_store
from tiga.cli.rankings import largest_groups
from tiga.storage.memory.scope import ram_budget

UNREACHED = 2**63 - 1


@pytest.fixture
def graph(tiga):
    """A triangle with a long side, -5 -> 20 -> 30, and apart from it 40 -> 50."""
    Path("e.txt").write_text("-5 20 1\n20 30 1.5\n-5 30 9\n40 50 1\n")
    tiga("import e.txt g.gfg")


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "value"]
    return rows


@pytest.mark.usefixtures("graph")
@pytest.mark.parametrize(
    ("job", "top", "values"),
    [
        ("components", [(-5, 3), (40, 2)], [-5, -5, -5, 40, 40]),
        ("bfs --source -5", [(-5, 0), (20, 1), (30, 1)], [0, 1, 1, UNREACHED, UNREACHED]),
        ("sssp --source -5", [(-5, 0.0), (20, 1.0), (30, 2.5)], [0.0, 1.0, 2.5, np.inf, np.inf]),
        ("scc", [(-5, 1), (20, 1), (30, 1), (40, 1), (50, 1)], [-5, 20, 30, 40, 50]),
        ("cdlp --iterations 1", [(-5, 2), (20, 1), (40, 1), (50, 1)], [20, -5, -5, 50, 40]),
        ("louvain --seed 3", [(-5, 3), (40, 2)], [-5, -5, -5, 40, 40]),
        ("triangles", [(-5, 1), (20, 1), (30, 1), (40, 0), (50, 0)], [1, 1, 1, 0, 0]),
        ("lcc", [(-5, 0.5), (20, 0.5), (30, 0.5), (40, 0.0), (50, 0.0)], [0.5] * 3 + [0.0] * 2),
        ("kcore", [(-5, 2), (20, 2), (30, 2), (40, 1), (50, 1)], [2, 2, 2, 1, 1]),
        ("degree --direction in", [(30, 2), (20, 1), (50, 1), (-5, 0), (40, 0)], [0, 1, 2, 0, 1]),
        (
            "degree --weight",
            [(30, 10.5), (-5, 10.0), (20, 2.5), (40, 1.0), (50, 1.0)],
            [10.0, 2.5, 10.5, 1.0, 1.0],
        ),
    ],
)
def test_printed_and_written_results(tiga, job, top, values):
    name, _, flags = job.partition(" ")
    line, ids = f"run {name} g.gfg {flags}", [-5, 20, 30, 40, 50]
    assert tiga(line).rows == [[str(node), str(value)] for node, value in top]
    assert len(tiga(f"{line} --top 1 --out r.csv --memory 16MiB").rows) == 1
    assert read_csv("r.csv") == [list(map(str, pair)) for pair in zip(ids, values, strict=True)]
    assert not tiga(f"{line} --out r.parquet").out
    assert pq.read_table("r.parquet").to_pydict() == {"id": ids, "value": values}
    tiga(f"{line} --out r.npy")
    assert np.load("r.npy").tolist() == values


@pytest.mark.usefixtures("graph")
def test_pagerank(tiga):
    moves = np.full((5, 5), 0.2)
    moves[:, [0, 1, 3]] = np.transpose([[0, 0.5, 0.5, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 0, 1]])
    exact = np.linalg.solve(np.eye(5) - 0.85 * moves, np.full(5, 0.15 / 5))
    top = tiga("run pagerank g.gfg --top 2 --out r.csv").rows
    assert [node for node, _ in top] == ["30", "50"]
    assert [float(rank) for _, rank in top] == pytest.approx(exact[[2, 4]], rel=1e-4)
    assert [float(rank) for _, rank in read_csv("r.csv")] == pytest.approx(exact, rel=1e-4)


@pytest.mark.usefixtures("graph")
def test_the_options_of_pagerank(tiga):
    flags = "--weight weight --damping 0.5 --personalize -5 40 --tolerance 1e-12 --dtype float64"
    found = tiga(f"run pagerank g.gfg {flags}").rows
    peer = nx.read_weighted_edgelist("e.txt", create_using=nx.DiGraph)
    expected = nx.pagerank(peer, 0.5, {"-5": 1, "40": 1}, tol=1e-13)
    assert {node: float(rank) for node, rank in found} == pytest.approx(expected, abs=1e-10)


@pytest.mark.usefixtures("graph")
@pytest.mark.parametrize(
    ("job", "facts"),
    [
        (
            "pagerank g.gfg",
            "unweighted (--weight would use the stored weights), directed, converged",
        ),
        ("pagerank g.gfg --weight --iterations 2", "'weight', directed, exactly 2 iterations"),
        ("pagerank u.gfg --max-iterations 1 --weight", "undirected, NOT converged in 1 iteration;"),
        ("cdlp g.gfg", "unweighted, edges taken as undirected, not converged in 10 iterations"),
        ("sssp u.gfg --source 20", "weighted by 'weight', undirected"),
        ("louvain u.gfg", "2 found, modularity 0.3750"),
        ("scc g.gfg", "directed, 5 found"),
    ],
)
def test_one_line_says_what_was_computed(tiga, job, facts):
    tiga("import e.txt u.gfg --undirected")
    (line,) = tiga(f"run {job}").err.splitlines()
    assert facts in line


@pytest.mark.usefixtures("graph")
def test_an_undirected_edge_counts_once_in_a_degree(tiga):
    tiga("import e.txt u.gfg --undirected")
    assert tiga("run degree u.gfg").rows == tiga("run degree g.gfg").rows


def test_text_stays_text(tiga):
    cells = {
        "\x1b[2J": "\x1b[2J",
        " =1": "' =1",
        "+1+1": "'+1+1",
        "-1+1": "'-1+1",
        "-1.5": "-1.5",
        "007": "007",
        "=1+1": "'=1+1",
        "@x": "'@x",
        'a,"b"\r': 'a,"b"\r',
        "é": "é",
    }
    write_named_nodes("g.gfg", list(cells))
    out = tiga("run components g.gfg --top 99 --out r.csv").out
    assert out.startswith("\\x1b[2J\t1\n")
    assert "\r" not in out
    assert read_csv("r.csv") == [[cell, cell] for cell in cells.values()]
    tiga("run components g.gfg --out r.parquet")
    assert pq.read_table("r.parquet").to_pydict() == {"id": list(cells), "value": list(cells)}
    assert tiga("run bfs g.gfg --source 007").rows == [["007", "0"]]


def test_a_result_of_many_chunks_replaces_the_file(tiga):
    write_named_nodes("g.gfg", ids := np.arange(40_000) * 3)
    Path("r.csv").write_text("old")
    for suffix in ("csv", "npy", "parquet"):
        tiga(f"run components g.gfg --out r.{suffix}")
    assert read_csv("r.csv") == [[str(each)] * 2 for each in ids]
    assert (
        np.load("r.npy").tolist() == pq.read_table("r.parquet")["value"].to_pylist() == ids.tolist()
    )


def test_a_graph_without_nodes(tiga):
    write_store("g.gfg", [0], [])
    assert not tiga("run components g.gfg --top 3 --out r.csv").out
    assert read_csv("r.csv") == []


def test_components_are_counted_in_stripes_under_a_small_budget():
    labels = np.arange(30_000)
    labels[[20_001, 3, 29_999, 5, 15_000]] = 20_000, 20_000, 20_000, 2, 9_000
    with ram_budget("256KiB"):
        rows, sizes = largest_groups(tg.from_numpy(labels), 4)
    assert (rows.tolist(), sizes.tolist()) == ([20_000, 2, 9_000, 0], [4, 2, 2, 1])


@pytest.mark.usefixtures("graph")
@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run bfs g.gfg", 2, "needs --source"),
        ("run pagerank g.gfg --source 20", 2, "is for bfs and sssp"),
        ("run pagerank g.gfg --top -1", 2, "--top"),
        ("run pagerank g.gfg --out r.txt", 2, ".csv"),
        ("run betweenness g.gfg", 2, "pagerank"),
        ("run triangles g.gfg --weight", 2, "--weight is for pagerank, degree, sssp and louvain"),
        ("run cdlp g.gfg --seed 0", 2, "--seed is for louvain, not for cdlp"),
        ("run pagerank g.gfg --damping 2", 2, "from 0 to 1"),
        ("run louvain g.gfg --resolution nan", 2, "not a finite number"),
        ("run pagerank g.gfg --iterations 2 --tolerance 1", 2, "exactly that many"),
        ("run pagerank g.gfg --personalize 20 21", 1, "no node 21"),
        ("run louvain g.gfg --weight cost", 1, "no edge field 'cost'; it has 'weight'"),
        ("run louvain g.gfg --memory 16KiB", 1, "Give it --memory"),
        ("run bfs g.gfg --source 21", 1, "no node 21"),
        ("run bfs g.gfg --source 020", 1, "no node '020'"),
        ("run pagerank absent.gfg", 1, "absent.gfg: No such file"),
        ("run pagerank e.txt", 1, "not a .gfg store"),
        ("run pagerank g.gfg --memory 1", 1, "budget"),
    ],
)
def test_failures(tiga, line, status, message):
    assert message in tiga(line, status).err


def test_a_store_without_ids_or_weights(tiga):
    write_old_store(Path("g.gfg"))
    assert tiga("run bfs g.gfg --source 3 --top 2").rows == [["3", "0"], ["0", "1"]]
    assert "no node 4" in tiga("run bfs g.gfg --source 4", 1).err
    assert "weight" in tiga("run sssp g.gfg --source 0", 1).err


def test_a_distance_beyond_float64(tiga):
    Path("e.txt").write_text("1 2 1e308\n2 3 1e308\n")
    tiga("import e.txt g.gfg")
    assert "float64" in tiga("run sssp g.gfg --source 1", 1).err


def test_a_negative_weight(tiga):
    write_store("g.gfg", fields={("edge", "weight"): np.full(6, -1.0)})
    assert "negative" in tiga("run sssp g.gfg --source 0", 1).err


@pytest.mark.usefixtures("graph")
def test_damage_leaves_the_old_result(tiga):
    Path("r.csv").write_text("old")
    flip_bit(Path("g.gfg/col_idx.bin"), 0)
    assert "col_idx.bin is damaged" in tiga("run pagerank g.gfg --out r.csv", 1).err
    assert Path("r.csv").read_text() == "old"
    assert not list(Path().glob(".*"))


@pytest.mark.usefixtures("graph")
def test_a_machine_without_a_compiler(tmp_path):
    settings = {"CC": str(tmp_path / "absent"), "PATH": "", "TIGA_TENSOR_BACKEND": "native"}
    job = subprocess.run(
        [sys.executable, "-m", "tiga", "run", "pagerank", "g.gfg"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    (message,) = job.stderr.splitlines()
    assert job.returncode == 1
    assert "compiler" in message
