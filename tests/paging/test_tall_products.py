"""Products of tall matrices, against NumPy: their values, and the bytes that they move."""

import numpy as np
import pytest

import tiga as tg

ROWS = 20_011


@pytest.fixture
def arrays(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_NUM_THREADS", "3")
    random = np.random.default_rng(0)
    x, w = random.standard_normal((ROWS, 10)), random.standard_normal((10, 7))
    np.save(tmp_path / "x.npy", x)
    with tg.execution(memory={"ram": "1MiB"}, eviction="lru", spill_dir=tmp_path) as scope:
        yield x, w, tg.open_array(tmp_path / "x.npy"), scope.memory_report


def test_a_product_with_one_reader_is_not_stored(arrays):
    x, w, on_disk, report = arrays
    np.testing.assert_allclose((on_disk @ w).relu().sum(0), np.maximum(x @ w, 0).sum(0))
    assert report()["bytes_written"] == 0
    # Element by element, so that pages end inside rows.
    np.testing.assert_allclose(((on_disk @ w) * 2).to_numpy(), x @ w * 2, atol=1e-12)


def test_what_is_made_of_a_product_and_still_held_is_not_multiplied_again(arrays):
    x, w, on_disk, report = arrays
    hidden = (on_disk @ w).tanh()
    hidden.sum().item()
    before = report()["bytes_read"]
    np.testing.assert_allclose(hidden.max(0), np.tanh(x @ w).max(0))
    assert report()["bytes_read"] - before <= hidden.nbytes < x.nbytes


def test_stored_products_and_sums_over_rows(arrays):
    x, w, on_disk, _ = arrays
    product = (on_disk @ w).realize()
    np.testing.assert_allclose(product, x @ w, atol=1e-12)
    np.testing.assert_allclose(on_disk.T @ product, x.T @ x @ w)
    np.testing.assert_allclose(on_disk[:, 2:5].T @ product[::-1], x[:, 2:5].T @ (x @ w)[::-1])
