"""Whatever fails, and whenever, the target is the old one or the new one."""

import errno
import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.storage.processes import die, in_fork
from tests.storage.stores import write_store
from tiga.storage import atomic
from tiga.storage.arrays import array_writer, open_array
from tiga.storage.gfg import Store, StoreWriter
from tiga.storage.scope import execution
from tiga.storage.snapshots import open_snapshot

NAMES = ["g.gfg", "x.npy", "x.zarr", "x.tga"]


def write(path, value, overwrite=True):
    values = np.full(4, value)
    if path.suffix == ".gfg":
        write_store(path, [0, 4, 4, 4], values, ids=["a", "b", "c"], overwrite=overwrite)
    else:
        with array_writer(path, (4,), values.dtype, overwrite) as sink:
            sink.write(0, values)


def read(path):
    if path.suffix == ".gfg":
        Store(path).verify()
        rows = Store(path).columns
    else:
        rows = open_snapshot(path) if path.suffix == ".tga" else open_array(path)[0]
    (value,) = set(rows.whole().tolist())
    return value


def intercept(patch, before):
    """Call `before(name, *arguments)` ahead of each write, sync and rename."""
    for module, name in [(os, "pwrite"), (os, "fsync"), (atomic, "rename")]:

        def wrapper(*arguments, name=name, original=getattr(module, name)):  # noqa: B008
            before(name, *arguments)
            return original(*arguments)

        patch.setattr(module, name, wrapper)


def fail_at(patch, step, fault):
    steps = itertools.count()
    intercept(patch, lambda *_: fault() if next(steps) == step else None)


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(params=["atomic exchange", "plain renames only"])
def file_system(request, monkeypatch):
    rename = atomic.rename

    def plain_rename(source, target, mode):
        if mode != "replace":
            raise OSError(errno.EINVAL, "Invalid argument")
        rename(source, target, mode)

    if request.param == "plain renames only":
        monkeypatch.setattr(atomic, "rename", plain_rename)


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("name", NAMES)
def test_an_error_at_any_step(tmp_path, name):
    path, seen = tmp_path / name, []
    write(path, 1, overwrite=False)
    for step in itertools.count():
        with execution() as scope, pytest.MonkeyPatch.context() as patch:
            fail_at(patch, step, disk_full)
            try:
                write(path, 2)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
                assert scope.memory.ram.used == 0
        seen.append(read(path))
        assert list(tmp_path.iterdir()) == [path]
    assert seen == [1] * (step - 1) + [2]  # only the last sync comes after the rename


@pytest.mark.usefixtures("file_system")
@pytest.mark.parametrize("name", ["g.gfg", "x.tga"])
def test_a_kill_at_any_step(tmp_path, name):
    path, neighbour, seen = tmp_path / name, tmp_path / "neighbour.npy", []
    write(path, 1)
    for step in itertools.count():
        code = in_fork(lambda step=step: (fail_at(pytest.MonkeyPatch(), step, die), write(path, 2)))
        if code == 0:
            break
        assert code == -signal.SIGKILL
        write(neighbour, 0)
        assert set(tmp_path.iterdir()) == {path, neighbour}
        seen.append(read(path))
    assert seen == [1] * (step - 1) + [2]


@pytest.mark.parametrize("name", NAMES)
def test_short_transfers_are_completed(tmp_path, name, monkeypatch):
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:7], at))
    monkeypatch.setattr(os, "preadv", lambda file, into, at: preadv(file, [into[0][:7]], at))
    write(tmp_path / name, 2)
    assert read(tmp_path / name) == 2


@pytest.mark.parametrize("name", NAMES)
def test_everything_is_synced_before_the_rename_and_the_parent_after(tmp_path, name, monkeypatch):
    events = []
    intercept(monkeypatch, lambda name, file, *_: events.append((name, os.stat(file).st_ino)))  # noqa: PTH116
    write(path := tmp_path / name, 1)
    assert events[-3:] == [
        ("fsync", path.stat().st_ino),
        ("rename", path.stat().st_ino),
        ("fsync", tmp_path.stat().st_ino),
    ]
    for inner in (path, *path.rglob("*")):
        assert [name for name, inode in events[:-2] if inode == inner.stat().st_ino][-1] == "fsync"


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_writers_do_not_mix(tmp_path, overwrite):
    path = tmp_path / "g.gfg"
    slow = StoreWriter(path, overwrite).__enter__()
    slow.begin(0, 0)
    write(path, 1)
    if overwrite:
        slow.__exit__(None, None, None)
    else:
        with pytest.raises(FileExistsError):
            slow.__exit__(None, None, None)
    assert Store(path).num_edges == (0 if overwrite else 4)
    assert list(tmp_path.iterdir()) == [path]


def test_a_forked_child_that_unwinds_leaves_the_parents_work_alone(tmp_path):
    with StoreWriter(tmp_path / "g.gfg") as writer:
        writer.begin(0, 0)
        assert in_fork(lambda: writer.__exit__(SystemExit, SystemExit(), None)) == 0
    assert Store(tmp_path / "g.gfg").num_dst == 0


def test_a_link_is_written_through_and_missing_folders_are_made(tmp_path):
    real, link = tmp_path / "a" / "b" / "g.gfg", tmp_path / "link.gfg"
    write(real, 1)
    link.symlink_to(real)
    write(link, 2)
    assert link.is_symlink()
    assert read(real) == 2


@pytest.mark.parametrize("name", NAMES)
def test_results_get_the_usual_permissions(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    write(path := tmp_path / name, 1)
    for each in (path, *path.rglob("*")):
        usual = Path(tmp_path, "folder" if each.is_dir() else "file")
        assert each.stat().st_mode == usual.stat().st_mode
