"""`scope.explain()` against the sizes of files, and progress bars on a terminal and off it."""

import io
import sys

import numpy as np
import pytest

import tiga as tg
from tests.messages.support import program
from tiga import progress


@pytest.fixture
def epoch(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((1 << 15, 32), np.float32))  # 4 MiB
    graph, layer = tg.Graph.regular(1 << 15, 2), program(lambda src, dst, edge: dst.x)

    def run():
        x = tg.open_array(tmp_path / "x.npy")
        layer(graph, {}, {"x": x}).save(tmp_path / "y.npy", overwrite=True)
        (x @ tg.ones((32, 1))).realize()

    return run


def lines_of(text):
    return {line[:28].strip(): line[28:].split() for line in text.splitlines()[1:]}


def test_time_and_bytes_by_kind_of_step(epoch):
    with tg.execution(memory={"ram": "2MiB"}) as scope:
        for _ in range(3):
            epoch()
        three = lines_of(scope.explain(reset=True))
        epoch()
    one = lines_of(scope.explain())
    assert three.keys() == one.keys()
    for lines, count in [(three, 3), (one, 1)]:
        steps, _, _, read, written = lines["pass over edges"]
        assert (int(steps), float(read), float(written)) == (count, 4 * count, 4 * count)
        assert float(lines["matmul"][-2]) == 4 * count
        total = lines.pop("total")
        for column in (-4, -2, -1):
            parts = sum(float(cells[column]) for cells in lines.values())
            assert parts == pytest.approx(float(total[column]), abs=0.01 if column == -4 else 0.2)
    assert scope.explain() == scope.explain()  # its clock stopped when it was left


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(epoch, is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "DELAY", 0)
    with tg.execution(memory={"ram": "2MiB"}):
        epoch()
    shown = screen.getvalue()
    assert "pass over edges:" in shown and "matmul:" in shown if is_terminal else not shown
