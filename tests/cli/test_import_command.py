import gzip
import inspect
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tiga as tg
from tiga.cli.arguments import Parser, add_memory
from tiga.storage.formats.gfg import Store


def edges(path):
    store = Store(path)
    offsets, columns = store.offsets.whole(), store.columns.whole()
    name = store.ids.ids_of(range(store.num_dst)).tolist() if store.ids else range(2**31)
    return sorted(
        (name[source], name[row])
        for row in range(store.num_dst)
        for source in columns[offsets[row] : offsets[row + 1]]
    )


@pytest.mark.parametrize(
    ("flags", "nodes", "expected"),
    [
        ("", 3, [(1, 2), (2, 5)]),
        ("--memory 16MiB --no-progress --no-header", 3, [(1, 2), (2, 5)]),
        ("--reverse", 3, [(2, 1), (5, 2)]),
        ("--undirected", 3, [(1, 2), (2, 1), (2, 5), (5, 2)]),
        ("--no-relabel --num-nodes 9", 9, [(1, 2), (2, 5)]),
        ("--nodes nodes.txt", 4, [(1, 2), (2, 5)]),
        ("--header", 2, [(2, 5)]),
        ("--undirected --simple --format edges --memory 1G", 3, [(1, 2), (2, 1), (2, 5), (5, 2)]),
        ("--bipartite --memory 1.5gb", 4, [("src:1", "dst:2"), ("src:2", "dst:5")]),
        ("--columns 2,0", 4, [(7, 1), (8, 2)]),
    ],
)
def test_flags(tiga, flags, nodes, expected):
    Path("e.txt").write_text("1 2 7\n2 5 8\n")
    Path("nodes.txt").write_text("1\n99\n")
    assert f"{nodes} nodes, {len(expected)} edges" in tiga(f"import e.txt g.gfg {flags}").out
    assert edges("g.gfg") == expected


def test_several_sources_with_named_columns(tiga):
    Path("a.csv").write_text("cost,to,from\n0.5,b,a\n")
    Path("b.csv").write_text("cost,to,from\n1.5,c,b\n")
    tiga("import a.csv b.csv g.gfg --columns from,to,cost --weight-dtype float32")
    assert edges("g.gfg") == [("a", "b"), ("b", "c")]
    assert Store("g.gfg").fields["edge"]["weight"].dtype == "float32"


def test_fields(tiga):
    Path("e.csv").write_text('src,dst,"a, b",c\n0,1,5,NA\n')
    Path("n.csv").write_text("age,key\n30,1\n40,0\n")
    Path("x.csv").write_text("0.5\n1.5\n")
    flags = "--nodes n.csv --node-id key --node-columns all --node-fields x=x.csv --missing x"
    out = tiga(f"import e.csv g.gfg --edge-columns all {flags}").out
    graph = tg.load("g.gfg")
    assert {name: each.tolist() for name, each in graph.fields("node").items()} == {
        "age": [40, 30],
        "x": [0.5, 1.5],
    }
    assert graph.categories("c").tolist() == ["NA"]
    assert "'a, b': int64" in out


def test_the_account_of_standard_input(tiga, monkeypatch):
    text = b",user,friend\n0,a,b\n1,a,b\n2,b,b\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    lines = [" ".join(line.split()) for line in tiga("import - g.gfg").out.splitlines()]
    assert edges("g.gfg") == [("a", "b"), ("a", "b"), ("b", "b")]
    assert {"read standard input", "left out column 0 (an index)", "loops 1", "duplicates 1"} < {
        *lines
    }


def test_advice_is_given_as_flags(tiga):
    Path("e.csv").write_text("src,dst,From Node,To Node\n1,2,3,4\n")
    assert "--columns src,dst or --columns 'From Node,To Node'" in tiga("import e.csv g.gfg", 1).err


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1GB", 10**9),
        ("1G", 2**30),
        ("1GiB", 2**30),
        ("1.5m", 3 << 19),
        ("500 kB", 500_000),
        ("9", 9),
    ],
)
def test_sizes(text, size):
    add_memory(parser := Parser())
    assert parser.parse_args(["--memory", text]).memory == size


def test_every_option_of_import_edges_has_a_flag(tiga, capsys):
    with pytest.raises(SystemExit, match="0"):
        tiga("import --help")
    usage = capsys.readouterr().out
    for name in list(inspect.signature(tg.import_edges).parameters)[2:]:
        assert f"--{name.replace('_', '-')}" in usage


@pytest.mark.parametrize("name", ["a.mtx", "a.txt", "a.gz"])
def test_the_direction_of_a_matrix_is_printed(tiga, name):
    text = b"%%MatrixMarket matrix coordinate real general\n2 3 1\n1 3 0.5\n"
    Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    out = tiga(f"import {name} g.gfg").out
    assert "3 sources, 2 destinations" in out
    assert "from j to i" in out
    assert "from i to j" in tiga(f"import {name} r.gfg --reverse").out


def test_a_failed_import_leaves_the_old_store_and_nothing_else(tiga):
    Path("good.txt").write_text("1 2\n")
    Path("bad.txt").write_text("1 2 1\n2 3 1\n3 4 heavy\n")
    tiga("import good.txt g.gfg")
    assert "--overwrite" in tiga("import good.txt g.gfg", 1).err
    assert "bad.txt, line 3" in tiga("import bad.txt g.gfg --overwrite", 1).err
    assert "absent.txt: No such file" in tiga("import absent.txt g.gfg --overwrite", 1).err
    assert "budget" in tiga("import good.txt g.gfg --overwrite --memory 10", 1).err
    assert "not a .gfg store" in tiga("import good.txt bad.txt --overwrite", 1).err
    assert edges("g.gfg") == [(1, 2)]
    assert {path.name for path in Path().iterdir()} == {"good.txt", "bad.txt", "g.gfg"}


@pytest.mark.parametrize(
    "line",
    [
        "",
        "export",
        "import e.txt",
        "import e g --memory 1XB",
        "import e g --columns a",
        "import e g --num-nodes -1",
    ],
)
def test_bad_usage(tiga, line):
    assert "--help" in tiga(line, 2).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_an_import_and_cleans_up(tmp_path, number):
    os.mkfifo(pipe := tmp_path / "edges.txt")
    job = subprocess.Popen(
        [sys.executable, "-m", "tiga", "import", pipe, tmp_path / "g.gfg"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # background jobs ignore it
    )
    with pipe.open("w"):  # returns once the import has begun to read
        job.send_signal(number)
    assert "Traceback" not in job.communicate(timeout=60)[1]
    assert job.returncode == 128 + number
    assert list(tmp_path.iterdir()) == [pipe]


def test_both_directions(tiga):
    Path("e.txt").write_text("1 2\n3 2\n1 3\n")
    assert "in both directions" in tiga("import e.txt g.gfg --both-directions --memory 2MiB").out
    offsets, columns, order = (each.whole().tolist() for each in Store("g.gfg").transpose)
    assert (offsets, columns, order) == ([0, 2, 2, 3], [1, 2, 1], [0, 2, 1])
    assert "stored" in tiga("inspect g.gfg --verify").out.partition("transpose")[2]
    tiga("import g.gfg e.txt more.gfg")
    assert Store("more.gfg").transpose
    tiga("import g.gfg less.gfg --no-both-directions")
    assert not Store("less.gfg").transpose
    assert "none is needed" in tiga("import e.txt u.gfg --both-directions --undirected").out
    assert not Store("u.gfg").transpose
