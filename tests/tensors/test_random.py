"""Random values against SplitMix64's published outputs and SciPy's tests of fit."""

import numpy as np
import pytest
import torch
from scipy import stats

import tiga as tg
from tiga.compiler.ops import random
from tiga.dtypes import int64
from tiga.kernels.c import runner


def splitmix64(state, count):
    for _ in range(count):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_values_are_splitmix64(backend):
    assert next(splitmix64(0, 1)) == 0xE220A8397B1DCDAF
    states = tg.tensor([0x9E3779B97F4A7C15 - 2**64], dtype=int64)
    assert tg.Tensor(random.splitmix(states.node)).item() % 2**64 == 0xE220A8397B1DCDAF
    expected = list(splitmix64(next(splitmix64(7, 1)), 2200))
    for shape in [(2200,), (100, 2, 11), (2, 1100)]:
        assert tg.rand(shape, 7).to_numpy().ravel().tolist() == [
            x % 2**24 / 2**24 for x in expected
        ]
    assert tg.rand((), 7, dtype=tg.float64).item() == expected[0] % 2**53 / 2**53
    assert tg.rand((0, 3), 7).to_numpy().shape == (0, 3)


def test_pages_change_nothing_and_a_seed_compiles_nothing(tmp_path):
    whole = tg.rand((20_000, 16), 1).to_numpy()
    with tg.execution(memory={"ram": "256KiB"}, eviction="lru", spill_dir=tmp_path):
        np.testing.assert_array_equal(tg.rand((20_000, 16), 1).to_numpy(), whole)
    compiled = len(runner._compiled)
    assert (tg.rand((20_000, 16), 2).to_numpy() != whole).mean() > 0.999
    assert len(runner._compiled) == compiled


@pytest.mark.parametrize(("draw", "law"), [(tg.rand, "uniform"), (tg.randn, "norm")])
def test_fit_and_independence(draw, law):
    x, next_seed = (draw((20_000, 16), seed).to_numpy() for seed in (3, 4))
    assert stats.kstest(x.ravel(), law).pvalue > 0.001
    columns = np.hstack([x[1:], x[:-1], next_seed[1:]])
    assert abs(np.corrcoef(columns.T) - np.eye(48)).max() < 4.5 / len(x) ** 0.5


def test_seeding():
    torch.manual_seed(5)
    first, second = tg.rand(8).tolist(), tg.rand(8).tolist()
    torch.manual_seed(5)
    assert tg.rand(8).tolist() == first != second
    with pytest.raises(TypeError, match="same random values in every turn"):
        tg.repeat(tg.zeros(2), lambda x: x + tg.rand(2), iterations=3)
    with pytest.raises(TypeError, match="floats"):
        tg.rand(3, dtype=int64)


def test_torch_functions():
    x = tg.full((4000, 2), 0.25, dtype=tg.float64)
    assert abs(torch.bernoulli(x).mean().item() - 0.25) < 0.03
    assert abs(torch.rand_like(x).mean().item() - 0.5) < 0.03
    noise = torch.randn_like(x)
    assert noise.dtype == tg.float64
    assert abs((noise * noise).mean().item() - 1) < 0.1
