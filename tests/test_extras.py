"""The error for a missing optional package gives a command that installs it."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

import tiga as tg
from tiga.extras import require

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
SOURCE = "".join(path.read_text() for path in ROOT.glob("tiga/**/*.py"))


@pytest.mark.parametrize("module", sorted(set(re.findall(r'\brequire\(\s*"(\w+)', SOURCE))))
def test_the_command_names_a_package_that_we_depend_on(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError) as caught:
        require(module, "this")
    package = str(caught.value).partition("run: pip install ")[2]
    assert package in {re.match(r"[\w.-]+", each)[0] for extra in EXTRAS.values() for each in extra}


def test_no_message_installs_tiga_by_name():
    assert not re.findall(r"\btiga\[.*", SOURCE)


@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("torch", lambda: tg.ones(1).to_torch(copy=True)),
        ("torch", lambda: tg.nn.trace(None)),
        ("torch", lambda: tg.MessagePassing().reference(tg.Graph.dense(1), {}, {})),
    ],
)
def test_a_missing_package_is_named(module, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"needs {module}.*pip install {module}$"):
        use()
