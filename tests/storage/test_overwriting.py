"""An overwrite replaces the store or the array that it names, and nothing else."""

import errno
import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import zarr

import tiga as tg
from tests.robustness.faults import fault_at, kill
from tests.storage.processes import in_fork
from tests.storage.stores import FIELDS, STRING_IDS, write_old_store, write_store
from tests.storage.test_atomic import read, write
from tiga.storage.files import atomic

MINE = {"notes.txt": "a", ".hidden": "b", "c/readme": "c", "2024": "d", "deep/er/field_0.bin": "e"}


def add_mine(folder):
    for name, text in MINE.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def mine_in(folder):
    return {name: (folder / name).read_text() for name in MINE}


def refuse(code):
    def refused(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return refused


@pytest.mark.parametrize("name", ["g.gfg", "x.zarr"])
@pytest.mark.parametrize("has_links", [True, False])
def test_the_users_files_stay(tmp_path, monkeypatch, name, has_links):
    write(path := tmp_path / name, 1)
    add_mine(path)
    (path / "empty").mkdir(0o700)
    (path / "dangling").symlink_to("nowhere")
    (path / "up").symlink_to(tmp_path)
    (path / "deep").chmod(0o700)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    write(path, 2)
    assert (read(path), mine_in(path)) == (2, MINE)
    assert [(path / link).readlink() for link in ("dangling", "up")] == [Path("nowhere"), tmp_path]
    assert (path / "empty").is_dir() and (path / "deep").stat().st_mode & 0o77 == 0
    assert list(tmp_path.iterdir()) == [path]


def test_they_are_in_place_whenever_the_writer_is_killed(tmp_path):
    path = write_store(tmp_path / "g.gfg")
    add_mine(path)

    def doomed():
        with fault_at(step, kill):
            write_store(path, overwrite=True)

    for step in itertools.count():  # noqa: B007
        code = in_fork(doomed)
        assert mine_in(path) == MINE
        if code != -signal.SIGKILL:
            break
    assert code == 0 < step


def test_a_file_of_the_last_moment_stays(tmp_path, monkeypatch):
    path, rename = write_store(tmp_path / "g.gfg"), atomic.rename
    monkeypatch.setattr(atomic, "rename", lambda *names: (add_mine(path), rename(*names)))
    write(path, 2)
    assert mine_in(path) == MINE


@pytest.mark.parametrize("old", ["sound", "bad manifest", "no manifest", "v2"])
def test_no_member_of_the_old_store_stays(tmp_path, old):
    path = tmp_path / "g.gfg"
    if old == "v2":
        write_old_store(path, fields=FIELDS)
    else:
        write_store(path, fields=FIELDS, ids=STRING_IDS)
    if old == "bad manifest":
        os.truncate(path / "manifest.json", 90)
    elif old == "no manifest":
        (path / "manifest.json").unlink()
    (path / "mine.bin").touch()
    write_store(path, overwrite=True)
    fresh = {each.name for each in write_store(tmp_path / "fresh.gfg").iterdir()}
    assert {each.name for each in path.iterdir()} == fresh | {"mine.bin"}


def test_a_name_that_the_new_store_needs_is_refused(tmp_path):
    path = write_store(tmp_path / "g.gfg")
    (path / "field_0.bin").write_text("mine")
    with pytest.raises(FileExistsError, match=r"field_0\.bin was not written by Tiga"):
        write_store(path, fields=FIELDS, overwrite=True)
    assert (path / "field_0.bin").read_text() == "mine"
    assert tg.load(path).fields("src") == {}


def test_an_import_keeps_its_source_and_results_inside_the_store(tmp_path):
    path = write_store(tmp_path / "g.gfg")
    (path / "edges.txt").write_text("0 1\n")
    ranks = tg.open_array(tg.ones(2).save(path / "ranks.npy"))
    assert tg.import_edges(path / "edges.txt", path, overwrite=True).num_edges == 1
    assert (path / "edges.txt").read_text() == "0 1\n"
    assert ranks.tolist() == np.load(path / "ranks.npy").tolist() == [1, 1]


@pytest.mark.parametrize("name", ["g.gfg", "x.npy"])
def test_what_was_private_stays_private(tmp_path, name):
    write(path := tmp_path / name, 1)
    path.chmod(0o700)
    write(path, 2)
    assert path.stat().st_mode & 0o77 == 0


@pytest.mark.parametrize("version", [2, 3])
def test_an_array_stays_in_its_group_or_joins_it(tmp_path, version):
    group = zarr.open_group(tmp_path, mode="w", zarr_format=version)
    names = {"dimension_names": ["node", "k"]} if version == 3 else {}
    old = {"data": np.ones((12, 2)), "chunks": (1, 1), "attributes": {"unit": "m"}}
    group.create_array("x.zarr", **old, **names)
    (tmp_path / "x.zarr" / "5").touch()
    for name in ("x.zarr", "y.zarr"):
        tg.tensor([[2.0, 0.0]]).save(tmp_path / name, overwrite=True)
    arrays = dict(zarr.open_group(tmp_path, mode="r").arrays())
    assert [arrays[name][:].tolist() for name in ("x.zarr", "y.zarr")] == [[[2, 0]]] * 2
    assert arrays["x.zarr"].attrs["unit"] == "m"
    assert version == 2 or arrays["x.zarr"].metadata.dimension_names == ("node", "k")
    x, y = ({p.name for p in (tmp_path / name).rglob("*")} for name in ("x.zarr", "y.zarr"))
    assert x == y | {"5"}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_is_not_made_false(tmp_path, version):
    group = zarr.open_group(tmp_path, mode="w", zarr_format=version)
    group.create_group("inner").create_array("x.zarr", data=np.ones(3))
    zarr.consolidate_metadata(tmp_path)
    with pytest.raises(FileExistsError, match="consolidated"):
        tg.zeros(5).save(tmp_path / "inner/x.zarr", overwrite=True)
    tg.zeros(5).save(tmp_path / "inner/y.zarr")
    assert zarr.open_group(tmp_path, mode="r")["inner/x.zarr"][:].tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["x.csv", "x.PARQUET", "x.npz", "x.pt", "x.npy.gz", "x.gfg"])
def test_no_snapshot_takes_the_name_of_another_format(tmp_path, name):
    with pytest.raises(ValueError, match=r"\.npy, \.zarr"):
        tg.ones(2).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
