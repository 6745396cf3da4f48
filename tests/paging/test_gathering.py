"""`Tensor.gather` from files: what it returns, what it reads, and what it keeps."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tiga as tg
from tiga.storage.budgets import KiB, MiB

VALUES = np.random.default_rng(0).random((16_384, 64), np.float32)  # 4 MiB


def opened(folder, name, values=VALUES):
    if not (path := folder / name).exists():
        tg.from_numpy(values).save(path)
    return tg.load(path) if path.suffix == ".tga" else tg.open_array(path)


def gathered(x, index, scope):
    """The rows, and the bytes read for them."""
    before = scope.traffic.bytes_read
    return x.gather(tg.from_numpy(index)).to_numpy(), scope.traffic.bytes_read - before


@pytest.mark.parametrize("budget", [256 * KiB, 2 * MiB, 64 * MiB])
@pytest.mark.parametrize("width", [1, 64])
@pytest.mark.parametrize("name", ["x.npy", "x.tga"])
def test_any_index_again_and_again(name, width, budget, tmp_path):
    values, rng = VALUES.reshape(-1, width)[:100_000], np.random.default_rng(width)
    with tg.execution(memory={"ram": budget}, eviction="lru", spill_dir=tmp_path) as scope:
        x = opened(tmp_path, name, values)
        for count in (1, 50, 3000, 0, 50):
            index = rng.integers(len(values), size=count)
            assert_array_equal(gathered(x, index, scope)[0], values[index])
        with pytest.raises(IndexError, match="outside the range"):
            gathered(x, np.array([0, len(values)]), scope)


@pytest.mark.parametrize("name", ["x.npy", "x.tga", "x.zarr"])
def test_rows_that_are_asked_for_again_stay_between_calls(name, tmp_path):
    index = np.random.default_rng(0).integers(len(VALUES), size=500)
    opened(tmp_path, name)
    with tg.execution(memory={"ram": "7MiB" if "zarr" in name else "2MiB"}) as scope:
        x = opened(tmp_path, name)
        reads = [gathered(x, index, scope)[1] for _ in range(4)]
        assert reads[0] >= 490 * 256 and reads[-1] <= reads[0] // 10
        assert_array_equal(gathered(x, index, scope)[0], VALUES[index])


def test_one_small_gather_keeps_nothing(tmp_path):
    opened(tmp_path, "x.npy")
    with tg.execution(memory={"ram": "64MiB"}) as scope:
        _, read = gathered(tg.open_array(tmp_path / "x.npy"), np.array([9, 9000]), scope)
    assert read == 2 * 256 and scope.memory.ram.peak < 2 * MiB


def test_what_is_kept_yields_to_values_and_goes_with_its_file_or_scope(tmp_path):
    opened(tmp_path, "x.npy")
    index = np.arange(0, len(VALUES), 20)

    def with_cache():
        x = tg.open_array(tmp_path / "x.npy")
        for _ in range(3):
            gathered(x, index, scope)
        assert scope.memory.ram.used > 512 * KiB
        return x

    gc.disable()
    try:
        with tg.execution(memory={"ram": "2MiB"}) as scope:
            with_cache()
            assert scope.memory.ram.used == 0
            x = with_cache()
            assert tg.arange(450_000.0).realize().tolist()[-1] == 449_999
            assert_array_equal(gathered(x, index, scope)[0], VALUES[index])
        assert scope.memory.ram.used == 0
    finally:
        gc.enable()
