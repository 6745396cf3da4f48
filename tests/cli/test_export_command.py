from pathlib import Path

import pytest

import tiga as tg
from tests.storage.stores import write_store
from tiga.cli import main


def test_export(tiga):
    write_store("g.gfg", [0, 1, 1], [1], ids=["=a", "b"])
    result = tiga("export g.gfg e.csv --nodes n.parquet --memory 1MiB")
    assert Path("e.csv").read_text() == "source,target\nb,'=a\n"
    assert result.out == "e.csv: 1 edges\n" and "Parquet is exact" in result.err
    assert "--overwrite" in tiga("export g.gfg e.csv", 1).err
    assert not tiga("export g.gfg e.csv --overwrite --no-escape").err
    assert Path("e.csv").read_text() == "source,target\nb,=a\n"
    assert "numbered from 1" in tiga("export g.gfg e.mtx").out
    assert "no edge field 'w'" in tiga("export g.gfg w.csv --fields w", 1).err
    tiga("export g.gfg e.txt", 2)
    assert "Parquet is exact" in tiga("run pagerank g.gfg --out r.csv").err


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tiga {tg.__version__}\n"
