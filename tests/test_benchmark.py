import json
import subprocess
import sys
from pathlib import Path

TOOL = Path(__file__).parents[1] / "tools" / "benchmark"


def test_a_row_is_checked_timed_and_drawn(tmp_path):
    """On a graph too small to mean anything, so the exit status for a missed floor is allowed."""
    results, chart = tmp_path / "results.json", tmp_path / "chart.png"
    options = ["--shrink", "10", "--graph", "rmat", "--repeats", "2", "--json", results]
    run = subprocess.run(
        [sys.executable, TOOL, "pagerank", *options, "--chart", chart],
        capture_output=True,
        text=True,
    )
    assert "| pagerank | rmat | torch.sparse |" in run.stdout, run.stderr
    (result,) = json.loads(results.read_text())
    assert len(result["ratios"]) == 2
    assert result["ours"]["peak_rss"] < result["peer"]["peak_rss"]
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_the_cold_peer_runs_on_columns_that_end_with_a_page():
    run = subprocess.run(
        [sys.executable, TOOL, "pagerank-cold", "--shrink", "10", "--graph", "uniform"],
        capture_output=True,
        text=True,
    )
    assert "| pagerank-cold | uniform | Torch, mapped |" in run.stdout, run.stderr


def test_the_growth_of_an_algorithm_needs_no_peer():
    options = ["--shrink", "10", "--graph", "rmat", "--repeats", "1"]
    run = subprocess.run(
        [sys.executable, TOOL, "--growth", "cores", *options], capture_output=True, text=True
    )
    assert "| cores | rmat |" in run.stdout, run.stderr
