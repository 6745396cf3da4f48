"""Operations that cross rows move each byte a few times, in large transfers."""

import os
from collections import Counter

import numpy as np
import pytest

import tiga as tg
from tests.tensors.support import Place, sample

ROWS, WIDTH, BUDGET = 100_000, 6, 1 << 20


def segment_sum(x, index):
    sums = np.zeros_like(x)
    np.add.at(sums, index, x)
    return sums


# The operation, NumPy's if it is spelled otherwise, and how often it may read the data.
CASES = {
    "sum": (lambda x, i: x.sum(0), None, 1),
    "argmax": (lambda x, i: x.argmax(0), None, 2),
    "cumsum": (lambda x, i: x.cumsum(0), None, 1),
    "reverse cumsum": (
        lambda x, i: x.cumsum(0, reverse=True),
        lambda x, i: x[::-1].cumsum(0)[::-1],
        2,
    ),
    "flip": (lambda x, i: x[::-1], None, 1),
    "column": (lambda x, i: x[:, 2], None, 1),
    "transpose": (lambda x, i: x.T, None, 2),
    "gram matrix": (lambda x, i: x.T @ x, None, 2),
    "projection": (lambda x, i: x @ x[:WIDTH], None, 1),
    "concat rows": (lambda x, i: tg.concat([x, x]), lambda x, i: np.vstack([x, x]), 2),
    "concat columns": (
        lambda x, i: tg.concat([x, x[:, :0], x[:, :1]], 1),
        lambda x, i: np.hstack([x, x[:, :1]]),
        2,
    ),
    "gather": (lambda x, i: x[i], None, 8),
    "segment sum": (lambda x, i: x.segment_sum(i, ROWS), segment_sum, 10),
    "topk": (lambda x, i: x.topk(5, axis=0).values, lambda x, i: -np.sort(-x, 0)[:5], 3),
}


@pytest.fixture
def transfers(monkeypatch):
    counts = Counter()

    def count(name):
        original = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: counts.update([name]) or original(*args))

    count("preadv")
    count("pwrite")
    return counts


@pytest.mark.parametrize("name", CASES)
def test_no_transfer_for_each_row(tmp_path, transfers, name):
    operation, reference, passes = CASES[name]
    arrays = sample((ROWS, WIDTH)), np.random.default_rng(1).integers(0, ROWS, ROWS)
    place = Place(tmp_path, BUDGET)
    with place.scope("error") as run:
        path = operation(*map(place.put, arrays)).save(tmp_path / "result.npy")
    np.testing.assert_allclose(np.load(path), (reference or operation)(*arrays), 1e-9, 1e-9)
    assert 0.99 <= run.memory_report()["bytes_read"] / arrays[0].nbytes <= passes * 1.01
    assert 0 < transfers.total() < ROWS // 10


def test_a_few_rows_are_gathered_without_reading_the_rest(tmp_path):
    array, place = sample((ROWS, WIDTH)), Place(tmp_path, BUDGET)
    with place.scope() as run:
        rows = place.put(array).gather(tg.tensor([ROWS - 1, 5, 70_000, 5])).to_numpy()
    np.testing.assert_array_equal(rows, array[[ROWS - 1, 5, 70_000, 5]])
    assert run.memory_report()["bytes_read"] < array.nbytes // 100
