import errno
import fcntl
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.storage.processes import die, in_fork, python_output
from tiga.storage.files import temporary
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


def abandon(root):
    """The folder of a job that is no worker, and was killed."""

    def job():
        temporary._IMPORTED_BY, multiprocessing.process._parent_process = os.getpid(), None
        _ = spill(root), die()

    assert in_fork(job) == -signal.SIGKILL
    (abandoned,) = root.iterdir()
    assert list(abandoned.iterdir())
    return abandoned


def test_the_next_job_clears_what_a_killed_one_left(tmp_path):
    abandon(tmp_path)
    (tmp_path / "tiga-scratch-of-my-own").mkdir()
    spill(tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "tiga-scratch-of-my-own"]


@pytest.mark.parametrize(
    ("host", "file_system", "is_old", "is_swept"),
    [
        ("another", "nfs4", True, False),
        ("another", "ext4", True, False),  # on the file server itself
        ("same", "nfs4", True, False),  # a clone of this machine
        ("same", "ext4", False, False),
        ("same", "ext4", True, True),  # before a restart
    ],
)
def test_a_free_lock_proves_nothing_of_another_system(
    tmp_path, monkeypatch, host, file_system, is_old, is_swept
):
    folder = abandon(tmp_path)
    if is_old:
        os.utime(folder, (0, 0))
    if host == "another":
        monkeypatch.setattr(temporary, "_host", lambda: host)
    monkeypatch.setattr(temporary, "_boot", lambda: "another")
    monkeypatch.setattr(temporary, "file_system", lambda _: file_system)
    spill(tmp_path)
    assert folder.exists() != is_swept


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    file = spill(tmp_path)
    assert in_fork(lambda: spill(tmp_path)) == 0
    assert contents(file) == [0, 1, 2]


def test_a_worker_that_returns_has_cleaned_up_when_it_is_joined(tmp_path, monkeypatch):
    held = []
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: open(tmp_path / "no shell"))  # noqa: PTH123, SIM115
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: held.append(spill(tmp_path))
    )
    worker.start()
    worker.join()
    assert (worker.exitcode, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize("leave", [lambda: os._exit(0), die], ids=["_exit", "killed"])
def test_a_child_that_leaves_suddenly(tmp_path, leave):
    root = tmp_path / "a b'$c*"
    mine = spill(root)
    assert in_fork(lambda: (spill(root), leave())) in (0, -signal.SIGKILL)
    deadline = time.monotonic() + 30
    while len(list(root.iterdir())) > 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert list(root.iterdir()) == [mine.path.parent]


def test_ctrl_c_on_any_line_leaves_nothing(tmp_path):
    source = """
        import os, pathlib, sys
        from tests.storage.test_scratch import spill
        from tiga.storage.files.atomic import staged_file

        def job():
            with staged_file(root / "out", overwrite=True) as new:
                new.touch()
                spill(root)

        def interrupt(frame, event, argument):
            if frame.f_code.co_filename.endswith(("temporary.py", "scratch.py", "shutil.py")):
                if (frame.f_code, frame.f_lineno) == place:
                    raise KeyboardInterrupt
                places[frame.f_code, frame.f_lineno] = None
                return interrupt

        root, places = pathlib.Path(sys.argv[1]), {}
        sys.unraisablehook = lambda _: None
        job()
        place = None
        sys.settrace(interrupt), job(), sys.settrace(None)
        for place in list(places):
            try:
                sys.settrace(interrupt), job()
            except KeyboardInterrupt:
                pass
            sys.settrace(None)
            sys.modules["tiga.storage.files.temporary"]._release_all()  # as at the exit
            assert os.listdir(root) == ["out"], place
            sys.modules["tiga.storage.memory.scratch"]._folders.clear()
        print(len(places))
    """
    assert int(python_output(source, tmp_path)) > 50


def test_a_child_neither_sweeps_nor_deletes_its_parents_files(tmp_path):
    file = spill(tmp_path)
    assert in_fork(lambda: (spill(tmp_path), file.close())) == 0
    assert contents(file) == [0, 1, 2]


def test_a_childs_writes_do_not_reach_its_parent(tmp_path):
    def child():
        file.write(8, np.array([7]))
        assert contents(file) == [0, 7, 2]

    file = spill(tmp_path)
    assert in_fork(child) == 0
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


@pytest.mark.parametrize("inside", ["", "spill"])
def test_a_file_in_the_place_of_the_folder_is_named_and_kept(inside, tmp_path):
    (file := tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match=r"cannot spill to .*notes.*spill_dir"):
        spill(file / inside)
    assert file.read_text() == "mine"
