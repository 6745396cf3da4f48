"""An open file gives the values that it had when it was opened, or an error."""

import os
import pickle
import shutil

import numpy as np
import pytest
import zarr
from zarr.codecs import ZstdCodec

import tiga as tg
from tests.storage.stores import flip_bit, write_foreign_snapshot, write_old_store, write_store
from tests.storage.test_arrays import attach, save
from tiga.storage.formats import snapshots
from tiga.storage.formats.gfg import Store

SIZE = 1 << 19  # of int64: several chunks, and long reads


def stored_by(write):
    return lambda path, values: write(path, [0, len(values)], values * 0, fields=edges(values))


def edges(values):
    return {("edge", "w"): values}


WRITERS = {
    "x.npy": np.save,
    "x.tga": save,
    "foreign.tga": write_foreign_snapshot,
    "x.zarr": save,
    "g.gfg": stored_by(write_store),
    "v2.gfg": stored_by(write_old_store),
}


def rows_in(path):
    return Store(path).fields["edge"]["w"] if path.suffix == ".gfg" else attach(path)


def copy_in_place(source, target):
    if source.is_dir():
        shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)


@pytest.mark.parametrize("name", WRITERS)
def test_a_rewrite_of_the_same_size_is_noticed_at_once(tmp_path, name):
    WRITERS[name](other := tmp_path / f"other-{name}", np.arange(SIZE) + 1)
    WRITERS[name](path := tmp_path / name, np.arange(SIZE))
    rows = rows_in(path)
    assert rows.rows(0, 2).tolist() == [0, 1]
    copy_in_place(other, path)
    with pytest.raises(ValueError, match=r"has changed|checksum"):
        rows.whole()
    assert rows_in(path).rows(0, 2).tolist() == [1, 2]


def test_a_rewrite_within_one_tick_of_the_clock(tmp_path):
    for _ in range(10):
        np.save(path := tmp_path / "x.npy", [1, 2])
        rows = attach(path)
        np.save(path, [3, 4])
        with pytest.raises(ValueError, match="has changed"):
            rows.whole()


def test_a_huge_block_that_has_passed_its_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_BLOCKS", 1)
    rows = attach(path := save(tmp_path / "x.tga", np.arange(SIZE)))
    rows.rows(0, 1)
    flip_bit(path, 8 * SIZE)
    with pytest.raises(ValueError, match="has changed"):
        rows.whole()


def test_what_leaves_the_bytes_alone_is_no_change(tmp_path):
    rows = attach(path := save(tmp_path / "x.npy", np.arange(3)))
    path.chmod(0o400)
    os.link(path, tmp_path / "link")
    path.rename(tmp_path / "moved").unlink()
    assert rows.whole().tolist() == [0, 1, 2]


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (4,)}], ids=str)
@pytest.mark.parametrize(("where", "value"), [(slice(4), 7), (slice(4), 0), (slice(4, 8), 7)])
def test_a_chunk_that_zarr_rewrites_drops_or_adds(tmp_path, layout, where, value):
    array = zarr.create_array(tmp_path, shape=(8,), chunks=(2,), dtype="i8", **layout)
    array[:4] = 1
    rows = attach(tmp_path)
    pickled = pickle.dumps(rows)
    assert pickle.loads(pickled).whole().tolist() == [1, 1, 1, 1, 0, 0, 0, 0]
    array[where] = value
    for use in (rows.whole, lambda: pickle.loads(pickled)):
        with pytest.raises(ValueError, match="has changed"):
            use()


def test_a_relative_zarr_path_outlasts_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = tg.open_array(zarr.create_array("x.zarr", data=np.ones(2)))
    monkeypatch.chdir("/")
    assert x.tolist() == [1, 1]


def as_the_first_release(path, values):
    options = {"compressors": ZstdCodec(level=1, checksum=True), "chunks": (SIZE // 4,)}
    zarr.create_array(path, data=values, config={"write_empty_chunks": True}, **options)


def in_a_v2_group(path, values):
    zarr.open_group(path.parent, zarr_format=2)
    save(path, values)


@pytest.mark.parametrize("write", [save, as_the_first_release, in_a_v2_group])
@pytest.mark.parametrize(
    "harm", [os.remove, lambda p: os.truncate(p, 0), lambda p: flip_bit(p, 99)]
)
def test_a_lost_or_damaged_chunk_of_ours(tmp_path, write, harm):
    write(path := tmp_path / "x.zarr", np.arange(SIZE))
    harm(next(path.rglob("1")))
    assert attach(path).rows(0, 2).tolist() == [0, 1]
    for source in (path, zarr.open_array(path)):
        with pytest.raises(ValueError, match=r"x\.zarr is damaged"):
            tg.open_array(source).to_numpy()


def test_a_lost_chunk_in_a_store_that_is_no_folder(tmp_path):
    (save(tmp_path / "x.zarr", np.ones(2)) / "c/0").unlink()
    archive = shutil.make_archive(tmp_path / "x", "zip", tmp_path / "x.zarr")
    with zarr.storage.ZipStore(archive) as store, pytest.raises(ValueError, match="c/0 is missing"):
        tg.open_array(zarr.open_array(store, mode="r")).to_numpy()


def test_chunks_that_were_never_written_have_the_fill_value(tmp_path):
    ours = zarr.open_array(save(tmp_path / "x.zarr", np.ones(2)))
    zarr.zeros_like(ours, store=tmp_path / "like.zarr")
    assert attach(tmp_path / "like.zarr").whole().tolist() == [0, 0]
    ours.resize((4,))
    assert attach(tmp_path / "x.zarr").whole().tolist() == [1, 1, 0, 0]
    ours[:] = 0
    ours.attrs["tiga_written_shape"] = None
    assert attach(tmp_path / "x.zarr").whole().tolist() == [0] * 4
