from types import SimpleNamespace

import pytest

from tiga.cli import main


@pytest.fixture
def tiga(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder. A failure must be one line with no traceback."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        actual = main(line.split())
        out, err = capsys.readouterr()
        assert actual == status, err
        if status:
            assert (out, len(err.splitlines())) == ("", 1)
        return SimpleNamespace(out=out, err=err, rows=[row.split("\t") for row in out.splitlines()])

    return run
