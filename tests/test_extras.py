"""A missing optional package names its extra, and that extra brings it."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

import tiga as tg
from tiga.extras import EXTRAS

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(("module", "extra"), EXTRAS.items())
def test_the_extra_brings_the_package(module, extra):
    brought = {re.match(r"\w+", each)[0] for each in PROJECT["optional-dependencies"][extra]}
    assert {"PIL": "pillow"}.get(module, module) in brought


@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("torch", lambda: tg.ones(1).to_torch(copy=True)),
        ("torch", lambda: tg.nn.trace(None)),
        ("torch", lambda: tg.MessagePassing().reference(tg.Graph.dense(1), {}, {})),
        ("pyarrow", lambda: tg.import_edges("edges.parquet", "g.gfg")),
    ],
)
def test_a_missing_package_names_its_extra(module, use, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("edges.parquet").touch()
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "tiga.graphs.importing.parquet", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"needs {module}.*\[{EXTRAS[module]}\]"):
        use()
