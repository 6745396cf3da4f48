"""Budgets, eviction, spilling and files."""

import json
import struct

import numpy as np
import pytest
import zarr

import tiga as tg
from tests.tensors.support import BUDGET, DTYPES, sample, scratch_files

QUARTER = BUDGET // 4 // 8  # float64 elements


def filled(value, length=QUARTER):
    return tg.tensor(np.full(length, float(value)))


@pytest.mark.parametrize(
    "options",
    [
        *({"memory": {"ram": size}} for size in (-1, 1.5, True, "1.5 MiB", "many")),
        {"memory": {"ram": 1, "host": 1}},
        {"memory": {"tape": 1}},
        *({name: bad} for name in ("page_rows", "prefetch_depth") for bad in (0, -1, True, 2.0)),
        {"eviction": "fifo"},
        {"eviction": "lru"},
    ],
    ids=str,
)
def test_bad_settings(options):
    with pytest.raises(ValueError):
        tg.execution(**options)


def test_scopes_do_not_nest():
    with tg.execution(), pytest.raises(RuntimeError, match="do not nest"), tg.execution():
        pass


def test_the_report_counts_what_the_scope_created_for_as_long_as_it_lives():
    outside = filled(1)
    with tg.execution(memory={"host": "1 MiB", "ssd": 4096}) as run:
        inside = outside * 2
    assert inside.tolist() == [2] * QUARTER
    report = run.memory_report()
    assert {"scope", "excludes", "peak_rss_bytes", "bytes_read", "bytes_written"} <= set(report)
    assert report["budget_bytes"] == {"ram": 1 << 20, "nvme": 4096}
    assert report["peak_bytes"]["ram"] >= report["live_bytes"]["ram"] == inside.nbytes
    assert (report["eviction_policy"], report["automatic_tensor_eviction"]) == ("error", False)
    assert (report["evictions"], report["restores"]) == (0, 0)
    del inside
    assert run.memory_report()["live_bytes"]["ram"] == 0


def test_the_error_policy_streams_but_holds_nothing_too_large(paged, tmp_path):
    array = sample((8 * QUARTER,))
    with paged.scope("error") as run:
        doubled = paged.put(array) * 2
        with pytest.raises(MemoryError, match=r"needs 128 KiB.* of the 64 KiB budget.*lru"):
            doubled.realize()
        with pytest.raises(MemoryError):
            tg.tensor(array)
        assert doubled.max().item() == 2 * array.max()
        np.testing.assert_array_equal(np.load(doubled.save(tmp_path / "out.npy")), 2 * array)
        np.testing.assert_array_equal(doubled.to_numpy(), 2 * array)
        assert run.memory_report()["peak_bytes"]["nvme"] == 0


def test_lru_evicts_the_least_recently_used(paged):
    with paged.scope() as run:
        values = [filled(n, QUARTER // 2) for n in range(8)]
        values[0].tolist()
        values.append(filled(8, QUARTER // 2))
        assert [n for n, x in enumerate(values) if not x.residency["resident"]] == [1]
        assert values[1].residency["backing"] == "temporary-spill"
        assert [x.tolist()[-1] for x in values] == list(range(9))
        report = run.memory_report()
        assert report["evictions"] >= report["restores"] >= 1
        del values


def test_a_full_disk_budget_leaves_every_tensor_readable(paged):
    values = []
    with paged.scope(nvme=BUDGET // 2):
        with pytest.raises(MemoryError, match=r"needs 16 KiB of disk; 32 KiB of the 32 KiB"):
            values.extend(map(filled, range(9)))
        with pytest.raises(MemoryError, match="disk"):
            values[-1].spill()
        assert [x.tolist() for x in values] == [[n] * QUARTER for n in range(6)]
        values.clear()


def test_spill_keeps_the_value_and_its_history(paged):
    with paged.scope("error") as run:
        x = tg.tensor([1.0, 2.0], requires_grad=True)
        y = x * x
        assert y.spill() is y and x.disk() is x
        place = {"device": "cpu", "bytes": 8, "version": 0}
        assert y.residency == place | {"resident": False, "backing": "temporary-spill"}
        assert run.memory_report()["live_bytes"]["ram"] == 0
        with pytest.raises(RuntimeError, match="already spilled"):
            y.spill()
        assert (x.tolist(), y.tolist()) == ([1, 2], [1, 4])
        assert y.residency == place | {"resident": True, "backing": None}
        assert not scratch_files(paged.folder / "spill")
        assert tg.autograd.grad(y.spill().sum(), x).tolist() == [2, 4]
        del x, y


def test_restoring_without_room_is_an_error_that_loses_nothing(paged):
    with paged.scope("error"):
        first = filled(1, 3 * QUARTER).spill()
        second = filled(2, 3 * QUARTER)
        with pytest.raises(MemoryError):
            first.realize()
        del second
        assert first.tolist() == [1] * 3 * QUARTER
        del first


def test_a_result_larger_than_the_budget_can_be_spilled_under_the_error_policy(paged):
    array = sample((8 * QUARTER,))
    with paged.scope("error"):
        doubled = (paged.put(array) * 2).spill()
        assert doubled.execution["pages"] > 1
        assert doubled.max().item() == 2 * array.max()
        np.testing.assert_array_equal(np.load(doubled.save(paged.folder / "out.npy")), 2 * array)
        del doubled


@pytest.mark.parametrize("suffix", [".tga", ".npy", ".zarr"])
def test_files_keep_every_dtype_and_shape(tmp_path, suffix):
    cases = [sample((3, 2), dtype) for dtype in DTYPES] + [sample(()), sample((0, 2))]
    for number, array in enumerate(cases):
        path = tmp_path / f"{number}{suffix}"
        assert tg.from_numpy(array).T.save(str(path)) == path
        loaded = tg.load(path)
        assert not loaded.requires_grad
        assert (loaded.residency["resident"], loaded.residency["backing"]) == (False, "snapshot")
        np.testing.assert_array_equal(loaded.to_numpy(), array.T, strict=True)


@pytest.mark.parametrize("suffix", [".tga", ".npy", ".zarr"])
def test_overwriting_is_asked_for_and_atomic(tmp_path, suffix):
    path = tmp_path / f"value{suffix}"
    assert tg.save(filled(1), path) is None
    with pytest.raises(FileExistsError):
        filled(2).save(path)
    with pytest.raises(IndexError):
        filled(2).gather(tg.arange(QUARTER + 1)).save(path, overwrite=True)
    (tg.load(path) * 2).save(path, overwrite=True)
    assert tg.load(path).tolist() == [2] * QUARTER
    assert list(tmp_path.iterdir()) == [path]


def test_zarr_in_and_out_under_a_budget(paged, tmp_path):
    array = sample((1500, 6))
    source = zarr.create_array(tmp_path / "in.zarr", data=array, chunks=(64, 4))
    with paged.scope():
        (tg.open_array(source).T * 2).save(tmp_path / "out.zarr")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out.zarr")[...], 2 * array.T)


def test_a_foreign_snapshot_keeps_its_version(tmp_path):
    header = json.dumps({"shape": [2], "dtype": "int32", "version": 7}).encode()
    path = tmp_path / "foreign"
    path.write_bytes(
        b"GFSPILL1\n" + struct.pack("<I", len(header)) + header + struct.pack("2i", 4, 5)
    )
    again = tg.load(tg.load(path).save(tmp_path / "ours"))
    assert (again.tolist(), again.residency["version"]) == ([4, 5], 7)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-1], lambda b: b + b"\0", lambda b: b"x" + b[1:], lambda b: b[:-1] + b"x"],
)
def test_a_damaged_snapshot(tmp_path, damage):
    path = filled(1).save(tmp_path / "value.tga")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"value\.tga"):
        tg.load(path).tolist()


def test_missing_files(tmp_path):
    for opener in (tg.load, tg.open_array, tg.Graph.open):
        with pytest.raises(FileNotFoundError):
            opener(tmp_path / "absent")


def test_named_snapshots(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_SPILL_DIR", str(tmp_path))
    x = tg.tensor([1.0, 2.0])
    assert x.disk(name="kept") is x
    assert (x.residency["resident"], x.residency["backing"]) == (False, "snapshot")
    assert x.tolist() == tg.from_disk("kept").tolist() == tg.from_disk("kept").tolist() == [1, 2]
    with pytest.raises(FileExistsError):
        x.disk(name="kept")
    with pytest.raises(FileNotFoundError):
        tg.from_disk("absent")
    for name in ("", ".hidden", "a/b"):
        with pytest.raises(ValueError):
            x.disk(name=name)
        with pytest.raises(ValueError):
            tg.from_disk(name)
