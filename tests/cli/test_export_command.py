from pathlib import Path

import pytest

import tiga as tg
from tests.storage.processes import python_output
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


def test_long_ids_are_written_within_the_budget(tmp_path):
    source = """
        import os, sys
        import numpy as np
        import tiga as tg
        from tiga.cli import main
        from tiga.storage.formats.gfg import StoreWriter, Texts

        def peak_after(count):
            with StoreWriter("g.gfg", overwrite=True) as writer:
                writer.begin(count, count)
                writer.add_degrees(np.ones(count, int))
                writer.add_columns(np.arange(count) // 2)
                for row in range(count):
                    writer.add_ids(Texts.of([b"%020000d" % row]))
            assert main("run components g.gfg --out out.csv --memory 64MiB".split()) == 0
            assert os.path.getsize("out.csv") == len("id,value\\n") + count * 40_002
            os.remove("out.csv")
            return tg.execution().memory_report()["peak_rss_bytes"]

        os.chdir(sys.argv[1])
        baseline = peak_after(10)
        print(peak_after(4000) - baseline)
    """
    assert int(python_output(source, tmp_path)) < 64 << 20
