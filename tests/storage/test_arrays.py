import json
import os
import pickle
import shutil

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from tests.storage.stores import flip_bit, write_foreign_snapshot
from tiga.dtypes import DTYPES
from tiga.storage.budgets import KiB, MiB
from tiga.storage.formats import snapshots
from tiga.storage.formats.arrays import array_writer, open_array
from tiga.storage.formats.snapshots import open_snapshot
from tiga.storage.memory.scope import execution
from tiga.storage.rows import spans

NAMES = ["x.npy", "x.zarr", "x.tga"]


def save(path, values, step=1 << 30, **options):
    with array_writer(path, values.shape, values.dtype, **options) as sink:
        for begin, end in spans(values.size, step):
            sink.write(begin, values.reshape(-1)[begin:end])
    return path


def attach(path):
    return open_snapshot(path) if path.suffix == ".tga" else open_array(path)[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (37, 11), (2, 3, 700)])
def test_any_shape_in_any_pieces_under_a_small_budget(tmp_path, name, shape):
    values = np.asarray(np.random.default_rng(0).random(shape))
    with execution(memory={"ram": "64KiB"}) as scope:
        path = save(tmp_path / name, values, step=97)
    assert scope.memory.ram.used == 0
    assert scope.traffic.bytes_written > 0
    assert_array_equal(attach(path).whole(), values, strict=True)
    if name != "x.tga":
        assert_array_equal(np.load(path) if name == "x.npy" else zarr.open(path)[...], values)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "bfloat16"])
def test_every_dtype(tmp_path, name, dtype):
    values = np.array([0, 1, -2]).astype(dtype)
    assert_array_equal(attach(save(tmp_path / name, values)).whole(), values, strict=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("start", "count"), [(1, 3), (0, 3), (0, 5)])
def test_pieces_out_of_order_too_few_or_too_many(tmp_path, name, start, count):
    with pytest.raises(ValueError), array_writer(tmp_path / name, (4,), np.float64) as sink:
        sink.write(start, np.ones(count))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_overwriting(tmp_path, name):
    old = attach(path := save(tmp_path / name, np.ones(3)))
    with pytest.raises(FileExistsError):
        save(path, np.zeros(3))
    assert not attach(save(path, np.zeros(3), overwrite=True)).whole().any()
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickle.dumps(old))
    if name == "x.zarr":
        with pytest.raises(ValueError, match="has changed"):
            old.whole()
    else:
        assert old.whole().all()


@pytest.mark.parametrize("name", NAMES)
def test_overwrite_spares_other_folders(tmp_path, name):
    zarr.create_group(tmp_path / name)
    with pytest.raises(FileExistsError, match="not overwritten"):
        save(tmp_path / name, np.ones(3), overwrite=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_file(tmp_path, name):
    with pytest.raises(FileNotFoundError):
        attach(tmp_path / name)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_in_fortran_order_is_its_transpose(tmp_path, version):
    values = np.asfortranarray(np.arange(24, dtype=">u2").reshape(2, 3, 4))
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array(file, values, version)
    rows, transposed = open_array(tmp_path / "x.npy")
    assert transposed
    assert_array_equal(rows.whole().T, values)


@pytest.mark.parametrize("values", [np.array(["a"]), np.array([None]), np.zeros(1, "i4,i4")])
def test_npy_of_anything_but_numbers(tmp_path, values):
    np.save(tmp_path / "x.npy", values)
    with pytest.raises(TypeError, match="numbers"):
        open_array(tmp_path / "x.npy")


@pytest.mark.parametrize("name", ["x.npy", "x.tga"])
def test_truncation_anywhere(tmp_path, name):
    path = save(tmp_path / name, np.ones(3))
    for size in (path.stat().st_size - 1, 100, 11, 5, 0):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=name):
            attach(path)


def test_no_flipped_bit_of_a_snapshot_goes_unnoticed(tmp_path):
    path = save(tmp_path / "x.tga", np.ones(3))
    for offset in [*range(200), *range(4090, 4120)]:
        for bit in range(8):
            flip_bit(path, offset, bit)
            with pytest.raises(ValueError, match=r"x\.tga"):
                attach(path).whole()
            flip_bit(path, offset, bit)


@pytest.mark.parametrize(
    "header",
    [{"shape": [-3]}, {"shape": [1] * 70}, {"shape": 3}, {"dtype": "object"}, {"version": "1"}],
)
def test_ill_formed_snapshot_headers(tmp_path, header):
    with pytest.raises(ValueError, match=next(iter(header))):
        open_snapshot(write_foreign_snapshot(tmp_path / "x", np.ones(3), **header))


def test_the_huge_blocks_of_a_large_snapshot_are_hashed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_BLOCKS", 2)
    values = np.arange(3 * MiB // 8)
    path = save(tmp_path / "x.tga", values)
    assert len(json.loads(path.read_bytes()[13:4096])["checksums"]) == 2
    rows = attach(path)
    with execution() as scope:
        for begin, end in spans(len(values), 10_000):
            assert_array_equal(rows.rows(begin, end), values[begin:end])
    assert scope.traffic.bytes_read <= 2 * values.nbytes
    flip_bit(path, 4096 + 3 * MiB - 1)
    with pytest.raises(ValueError, match="block 1 "):
        attach(path).rows(2 * MiB // 8, 2 * MiB // 8 + 1)


@pytest.mark.parametrize("budget", [16 * MiB, 256 * KiB], ids=["kept in RAM", "kept on disk"])
@pytest.mark.parametrize("chunks", [(1000, 4), (300, 32), (1, 32)])
def test_consecutive_pages_decode_each_zarr_chunk_once(tmp_path, monkeypatch, chunks, budget):
    values = np.random.default_rng(0).random((min(chunks[0] * 20, 2000), 32))
    array = zarr.create_array({}, data=values, chunks=chunks)
    decoded, decode = [], zarr.Array.__getitem__
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda *at: decoded.append(at) or decode(*at))
    flat, page = open_array(array)[0].reshape((values.size,)), values.size // 41
    with execution(memory={"ram": budget}, spill_dir=tmp_path) as scope:
        pages = [flat.rows(begin, end) for begin, end in spans(values.size, page)]
    assert_array_equal(np.concatenate(pages), values.reshape(-1))
    assert len(decoded) == array.nchunks
    assert scope.traffic.bytes_read >= values.nbytes
    assert scope.memory.ram.used == scope.memory.disk.used == 0


def test_zarr_reads_with_no_room_to_keep_a_chunk():
    values = np.arange(1000)
    rows, _ = open_array(zarr.create_array({}, data=values, chunks=(600,)))
    with execution(memory={"ram": 0, "nvme": 0}):
        assert_array_equal(rows.rows(5, 700), values[5:700])


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {}, {"shards": (8,)}])
def test_missing_zarr_chunks_are_the_fill_value(tmp_path, options):
    path = tmp_path / "x.zarr"
    zarr.create_array(path, shape=(12,), chunks=(4,), dtype="i2", fill_value=7, **options)[4:8] = 1
    assert attach(path).whole().tolist() == [7] * 4 + [1] * 4 + [7] * 4


def test_a_damaged_or_removed_zarr_array_gives_no_numbers(tmp_path):
    path = save(tmp_path / "x.zarr", np.random.default_rng(0).random(100))
    flip_bit(path / "c" / "0", 400)
    rows = attach(path)
    with pytest.raises(ValueError, match=r"chunk at \(0,\)"):
        rows.whole()
    shutil.rmtree(path)
    with pytest.raises(ValueError, match="has changed"):
        rows.whole()


def test_a_zarr_group_is_not_an_array(tmp_path):
    group = zarr.create_group(tmp_path / "x.zarr")
    with pytest.raises(ValueError, match="name the array's folder"):
        open_array(tmp_path / "x.zarr")
    with pytest.raises(TypeError, match="Group"):
        open_array(group)
