"""Publishing a file or a folder. `tests/robustness/test_faults.py` fails whole jobs."""

import errno
import itertools
import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.robustness.faults import ERRORS, fault_at, intercepted, kill
from tests.storage.processes import die, in_fork
from tests.storage.stores import write_store
from tiga.storage.files import atomic, temporary
from tiga.storage.formats.arrays import array_writer, open_array
from tiga.storage.formats.gfg import Store, StoreWriter
from tiga.storage.formats.snapshots import open_snapshot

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


@pytest.fixture
def plain_renames_only(monkeypatch):
    rename = atomic.rename

    def plain_rename(source, target, mode):
        if mode != "replace":
            raise OSError(errno.EINVAL, "Invalid argument")
        rename(source, target, mode)

    monkeypatch.setattr(atomic, "rename", plain_rename)


@pytest.mark.usefixtures("plain_renames_only")
@pytest.mark.parametrize("fault", [ERRORS["ENOSPC"], kill], ids=["error", "kill"])
def test_a_file_system_that_cannot_exchange_folders(tmp_path, fault):
    path, neighbour, seen = tmp_path / "g.gfg", tmp_path / "neighbour.npy", []
    write_store(path, [0, 1, 1], [0])

    def overwrite():
        with fault_at(step, fault) as struck, suppress(OSError):
            write_store(path, [0, 1, 1], [1], overwrite=True)
        os._exit(len(struck))

    for step in itertools.count():  # noqa: B007
        if in_fork(overwrite) == 0:
            break
        write(neighbour, 0)  # which puts back an old store that had stepped aside
        assert set(tmp_path.iterdir()) == {path, neighbour}
        seen.append(read(path))
    assert seen == sorted(seen) and seen[:2] == [0, 0] and seen[-1] == 1


@pytest.mark.usefixtures("plain_renames_only")
def test_another_host_leaves_a_writer_alone_but_brings_back_a_lost_store(tmp_path, monkeypatch):
    write(path := tmp_path / "g.gfg", 1)
    rename = atomic.rename

    def die_between_the_renames():
        atomic.rename = lambda *names: (rename(*names), die())
        write(path, 2)

    assert in_fork(die_between_the_renames) == -signal.SIGKILL
    (aside,) = tmp_path.glob(".tiga-partial-*/previous")
    monkeypatch.setattr(temporary, "_boot", lambda: "another host")
    write(tmp_path / "x.npy", 0)
    assert not path.exists()  # the writer might be about to finish
    os.utime(aside, (0, 0))
    write(tmp_path / "x.npy", 0)
    assert read(path) == 1 and aside.exists()


@pytest.mark.parametrize("name", NAMES)
def test_transfers_of_a_few_bytes_are_completed(tmp_path, name):
    with intercepted(lambda kind, file, perform: perform(1 if kind == "rename" else 0.3)):
        write(tmp_path / name, 2)
        assert read(tmp_path / name) == 2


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
