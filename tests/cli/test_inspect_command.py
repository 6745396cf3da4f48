import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.storage.stores import (
    FIELDS,
    FIXTURES,
    STRING_IDS,
    flip_bit,
    write_old_store,
    write_store,
)
from tiga.cli import inspect_main
from tiga.storage.memory.scope import execution

DEGREES = {"min": 0, "max": 3, "empty_rows": 1, "mean": 1.5}


def test_the_summary_comes_from_the_manifest_alone(tiga):
    write_store("g.gfg", fields=FIELDS, ids=STRING_IDS)
    with execution() as scope:
        report = json.loads(tiga("inspect g.gfg --json --no-scan").out)
    assert scope.traffic.bytes_read == Path("g.gfg/manifest.json").stat().st_size
    assert report["format"] == "tiga.gfg.csr.v4"
    assert (report["num_src"], report["num_dst"], report["num_edges"]) == (4, 4, 6)
    assert (report["in_degree"], report["ids"]) == (DEGREES, "string")
    assert report["fields"][0] == {"role": "src", "name": "x", "shape": [4, 2], "dtype": "float32"}
    assert report["bytes_on_disk"] == sum(f.stat().st_size for f in Path("g.gfg").iterdir())


def test_the_command_of_its_own(capsys):
    assert inspect_main([str(FIXTURES / "v3-integer-ids.gfg"), "--verify"]) == 0
    out = capsys.readouterr().out
    for fact in ("tiga.gfg.csr.v3", "min 0, mean 1.50, max 3", "weight: float64 [6]", "ok"):
        assert fact in out
    assert inspect_main([]) == 2


@pytest.mark.parametrize("flags", ["--verify", "--node 0"])
def test_reading_more_gives_the_statistics_that_old_manifests_lack(tiga, flags):
    write_old_store(Path("g.gfg"))
    assert json.loads(tiga("inspect g.gfg --json --no-scan").out)["in_degree"] is None
    assert json.loads(tiga(f"inspect g.gfg --json {flags}").out)["in_degree"] == DEGREES


def test_a_node(tiga):
    fields = {("src", "x"): np.array([[0, 0], [0, 0], [0.1, np.nan], [0, 0]], np.float32)}
    write_store("g.gfg", fields=fields, ids=["\x1b[2J", "007", "7", "z"])
    assert json.loads(tiga("inspect g.gfg --node 7 --json").out)["node"] == {
        "id": "7",
        "row": 2,
        "in_degree": 3,
        "out_degree": 1,
        "first_in_neighbours": ["\x1b[2J", "007", "7"],
        "fields": [{"role": "src", "name": "x", "size": 2, "first_values": [0.1, "nan"]}],
    }
    assert "\\x1b[2J, 007, 7" in tiga("inspect g.gfg --node 7").out
    assert "no node '07'" in tiga("inspect g.gfg --node 07", 1).err


def test_the_nodes_of_a_rectangular_graph(tiga):
    write_store("g.gfg", [0, 30], np.arange(30), num_src=30)
    assert "18, 19 and 10 more" in tiga("inspect g.gfg --node 0").out
    node = json.loads(tiga("inspect g.gfg --node 29 --json").out)["node"]
    assert (node["in_degree"], node["out_degree"]) == (0, 1)


def test_verify_finds_what_the_summary_does_not_read(tiga):
    write_store("g.gfg", fields=FIELDS)
    flip_bit(Path("g.gfg/field_2.bin"), 3)
    tiga("inspect g.gfg")
    assert "field_2.bin is damaged: block 0" in tiga("inspect g.gfg --verify", 1).err


@pytest.mark.parametrize("arrays", [(), ([0, 0, 0], [])], ids=["edges", "no edges"])
def test_the_plot(tiga, arrays):
    write_store("g$^$.gfg", *arrays)
    assert not tiga("inspect g$^$.gfg --plot degrees.png").err
    assert Path("degrees.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_without_matplotlib(tiga, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in tiga("inspect g.gfg --plot degrees.png", 1).err


def test_a_scan_describes_the_graph(tiga):
    store = FIXTURES / "v4-string-ids.gfg"
    report = json.loads(tiga(f"inspect {store} --json").out)
    assert report["out_degree"] == {"min": 1, "max": 2, "empty_rows": 0, "mean": 1.5}
    assert (report["loops"], report["duplicates"], report["symmetric"]) == (1, 0, False)
    ranges = {
        each["name"]: (each["min"], each["max"], each["missing"]) for each in report["fields"]
    }
    assert (ranges["weight"], ranges["features"]) == ((0.5, 5.5, 0), (0, 2399, 0))
    assert ranges["when"] == ("1970-01-01T00:00:00", "1970-01-06T00:00:00", 0)
    assert ranges["kind"] == (None, None, 1)
    ends = [(each["source"], each["target"]) for each in report["first_edges"]]
    assert ends == [
        (STRING_IDS[s], STRING_IDS[t]) for s, t in [(1, 0), (3, 0), (0, 2), (1, 2), (2, 2)]
    ]
    text = tiga(f"inspect {store}").out
    for fact in ("7 -> 007  weight=0.5  kind=żyje", "codes of 3 texts", "direction    from a to b"):
        assert fact in text


def test_a_large_store_is_scanned_only_on_request(tiga, monkeypatch):
    monkeypatch.setattr("tiga.cli.inspect_command._LARGEST_SCAN", 100)
    write_store("g.gfg", [0, 2, 4], [1, 1, 0, 0])
    assert "--scan adds out-degrees" in tiga("inspect g.gfg").out
    assert "duplicates     2\nsymmetric      yes" in tiga("inspect g.gfg --scan").out


def test_a_damaged_store_still_has_a_summary(tiga):
    flip_bit(write_store(Path("g.gfg")) / "col_idx.bin", 0)
    result = tiga("inspect g.gfg")
    assert "edges          6" in result.out and "col_idx.bin is damaged" in result.err
    tiga("inspect g.gfg --scan", 1)
