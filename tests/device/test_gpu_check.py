"""`tools/gpu_check`, as far as it can be run without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"
ABSENT = ("hypothesis", "lmdb", "scipy", "torch_geometric", "tqdm", "xdsl", "zarr")

pytestmark = pytest.mark.skipif("TIGA_CHECK_SHARD" in os.environ, reason="it is what is running")


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    from gpu import cli

    return cli


@pytest.fixture
def bare_host(tmp_path):
    """An environment without the packages that a GPU's host may lack."""
    hiding = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    return os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def test_its_tests_are_collected_on_a_bare_host(cli, bare_host):
    files = [path for pattern in cli.TESTS for path in cli.ROOT.glob(pattern)]
    command = [sys.executable, "-m", "pytest", "-q", "--co", "-p", "no:cacheprovider", *files]
    listed = subprocess.check_output(command, cwd=cli.ROOT, env=bare_host, text=True)
    assert "test_passes.py::" in listed and "test_pyg.py::" not in listed


def test_a_rehearsal_runs_on_a_bare_host(bare_host, tmp_path):
    command = [sys.executable, TOOLS / "gpu_check", "--rehearse"]
    subprocess.run(command, cwd=tmp_path, env=bare_host, check=True)
    report = (tmp_path / "gpu-report.md").read_text()
    assert "no figure here is a GPU's" in report
    assert " passed\n" in report
    works = "Weighted sum", "GAT", "Paged graph", "Features", "EdgeConv"
    assert all(f"\n| {work}" in report for work in works)
    assert "| skipped: torch_geometric is not installed |" in report


def test_the_converted_model_is_checked_and_timed(cli, tmp_path):
    from gpu import timings

    peer, _, seconds = timings.epoch(timings.Bench(tmp_path, "cpu", 6, (8,), 1 << 16, 1), 8)
    assert (peer, len(seconds)) == ("PyG", 2)


FAILING = "from gpu.records import note; note(test='a', outcome='failed', detail='1 != 2'); exit(1)"


@pytest.mark.parametrize(
    ("script", "minutes", "said"),
    [
        (FAILING, 9, ["1 failed", "Problems: 1", "1 != 2"]),
        ("exit('no driver')", 9, ["ended with status 1", "no driver"]),
        ("import time; time.sleep(600)", 0, ["ran out of time"]),
    ],
)
def test_what_goes_wrong_is_reported(cli, script, minutes, said, tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "_test_commands", lambda _: [(["-c", script], {})])
    out = tmp_path / "report.md"
    assert cli.main(["--rehearse", "--only=tests", f"--minutes={minutes}", f"--out={out}"]) == 1
    assert all(part in out.read_text() for part in said)


def test_without_a_gpu_it_says_what_is_missing(cli, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tiga.storage.device.accelerator.attached", {})
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(SystemExit, match="2"):
        cli.main([f"--out={tmp_path / 'report.md'}"])
    assert "device cuda:0 needs triton" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
