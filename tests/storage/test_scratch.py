import signal
from pathlib import Path

import numpy as np
import pytest

from tests.storage.processes import die, in_fork
from tiga.storage.memory import scratch
from tiga.storage.memory.buffers import BufferManager


def spill(root, limits=None):
    file = BufferManager(limits or {}, spill_dir=root).scratch_file("a test")
    file.append(np.arange(3))
    return file


def contents(file):
    out = np.empty(3, int)
    file.read(0, out)
    return out.tolist()


def test_the_folder_goes_with_its_last_file(tmp_path):
    first, second = spill(tmp_path), spill(tmp_path)
    first.close()
    assert contents(second) == [0, 1, 2]
    del second
    assert not list(tmp_path.iterdir())


def test_the_next_job_clears_what_a_killed_one_left(tmp_path):
    assert in_fork(lambda: (spill(tmp_path), die())) == -signal.SIGKILL
    (abandoned,) = tmp_path.iterdir()
    assert list(abandoned.iterdir())
    (tmp_path / "mine.txt").touch()
    spill(tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "mine.txt"]


def test_a_child_neither_sweeps_nor_deletes_its_parents_files(tmp_path):
    file = spill(tmp_path)
    assert in_fork(lambda: (spill(tmp_path), file.close())) == 0
    assert contents(file) == [0, 1, 2]


def test_a_full_disk_budget_says_how_full(tmp_path):
    file = spill(tmp_path, {"nvme": 30})
    with pytest.raises(MemoryError, match="needs 24 B of disk; 24 B of the 30 B budget"):
        file.append(np.arange(3))
    assert (file.size, contents(file)) == (24, [0, 1, 2])


def test_a_folder_in_ram_is_avoided_or_warned_of(tmp_path, monkeypatch):
    monkeypatch.delenv("TIGA_SPILL_DIR", raising=False)
    monkeypatch.setattr(scratch.tempfile, "gettempdir", lambda: str(tmp_path))
    monkeypatch.setattr(scratch, "is_in_ram", lambda folder: folder == tmp_path)
    assert scratch.default_root() in (Path("/var/tmp"), Path.home())
    with pytest.warns(RuntimeWarning, match="held in RAM"):
        spill(tmp_path)
