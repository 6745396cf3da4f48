"""The cache that is told beforehand what will be read."""

import numpy as np
import pytest

import tiga as tg
from tiga.paging.caching.row_cache import RowCache
from tiga.paging.execution.realize import readable

ROWS, ROOM = 20_001, 1 << 19
TABLE = np.arange(ROWS * 32, dtype=np.float32).reshape(ROWS, 4, 8)


@pytest.fixture
def scope():
    with tg.execution(memory={"ram": 4 * ROOM}) as scope:
        yield scope


@pytest.fixture
def cache(tmp_path, scope):
    np.save(tmp_path / "x.npy", TABLE)
    return RowCache(readable(tg.load(tmp_path / "x.npy").node), ROOM)


def bytes_to_take(cache, index, scope):
    before = scope.traffic.bytes_read
    with scope.activated():
        np.testing.assert_array_equal(cache.take(index), TABLE[index])
    return scope.traffic.bytes_read - before


@pytest.mark.parametrize("hub_uses", [9, 256])
def test_the_rows_that_are_used_most_need_no_read(cache, scope, hub_uses):
    order = np.random.default_rng(0).permutation(ROWS)
    hubs, tied, rare = np.append(order[:999], ROWS - 1), order[1000:9000], order[9000:]
    cache.expect([*[hubs] * hub_uses, tied, tied.astype(np.int32), rare], threads=2)
    assert bytes_to_take(cache, hubs, scope) == 0
    assert bytes_to_take(cache, np.sort(tied)[:2000], scope) == 0
    assert bytes_to_take(cache, rare[rare != ROWS - 1][:1], scope) > 0
    assert bytes_to_take(cache, np.tile(order, 2), scope) > 0
    assert scope.memory.ram.peak < 2 * ROOM


def test_without_popular_rows_it_is_an_ordinary_cache(cache, scope):
    cache.expect([np.arange(100)], threads=1)
    assert bytes_to_take(cache, np.arange(100), scope) > 0
    assert bytes_to_take(cache, np.arange(100), scope) == 0


def test_rows_that_do_not_exist(cache):
    with pytest.raises(IndexError):
        cache.expect([np.array([ROWS])], threads=1)
