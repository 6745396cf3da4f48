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


def test_a_rehearsal_needs_nothing_that_a_gpu_host_may_lack(tmp_path):
    hiding = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    subprocess.run(
        [sys.executable, TOOLS / "gpu_check", "--rehearse"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        check=True,
    )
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
