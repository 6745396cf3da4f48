"""The functions and conversions that the C prelude implements itself, and long sums."""

import numpy as np
import pytest

import tiga as tg

# Every 4099th bit pattern: all exponents, both signs, subnormals and NaNs.
FLOATS = np.arange(0, 1 << 32, 4099).astype(np.uint32).view(np.float32)
HALVES = np.arange(1 << 16).astype(np.uint16).view(np.float16)


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "native")
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(("name", "ulps"), [("exp", 2), ("log", 2), ("tanh", 6)])
def test_float32_functions_are_within_a_few_units_in_the_last_place(name, ulps):
    actual = getattr(tg.from_numpy(FLOATS), name)().to_numpy()
    exact = getattr(np, name)(FLOATS.astype(np.float64))
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    errors = abs(actual - exact)[finite] / np.spacing(abs(rounded[finite]))
    assert errors.max() <= ulps


def assert_same_numbers(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def test_every_float16_widens_exactly():
    assert_same_numbers(tg.from_numpy(HALVES).astype(tg.float32).to_numpy(), HALVES.astype("f4"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_narrowing_to_float16_rounds_once_and_to_even(dtype):
    halves = np.append(np.sort(HALVES[np.isfinite(HALVES)]).astype(dtype), dtype(65536))
    ties = (halves[1:] + halves[:-1]) / 2
    beside = [np.nextafter(ties, dtype(side)) for side in (-np.inf, np.inf)]
    values = np.concatenate([FLOATS.astype(dtype), ties, *beside, np.array([1e300]).astype(dtype)])
    assert_same_numbers(tg.from_numpy(values).astype(tg.float16).to_numpy(), values.astype("f2"))


def test_long_sums_do_not_stall():
    count = (1 << 24) + (1 << 20)
    assert tg.from_numpy(np.ones(1, "f4")).expand(count).sum().item() == count
    assert tg.from_numpy(np.ones(5000, "f2")).sum().item() == 5000
    assert tg.from_numpy(np.ones(5000, "f2")).cumsum(0)[-1].item() == 5000
    assert tg.from_numpy(np.full(100_000, 2, "f2")).mean().item() == 2
