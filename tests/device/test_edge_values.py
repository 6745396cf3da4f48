"""Random values, values for each edge and look-up tables on a device, against the CPU's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tiga as tg
from tests.messages.support import graph_named

pytestmark = pytest.mark.usefixtures("card")


def assert_same_on_both(function, *arrays):
    def outcome(device):
        torch.manual_seed(0)
        leaves = [tg.tensor(x, device=device, requires_grad=x.dtype.kind == "f") for x in arrays]
        result = function(graph_named("split row").to(device), *leaves)
        assert result.device.type == device
        found = tg.autograd.grad((result * result).sum(), [x for x in leaves if x.requires_grad])
        return [x.to_numpy() for x in (result, *found)]

    for ours, theirs in zip(outcome("cuda"), outcome("cpu"), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-9, 1e-9)


def test_random_values():
    def noisy(graph, x):
        x = F.dropout(x) + tg.randn(x.shape, dtype=x.dtype, device=x.device)
        return tg.map_edges(lambda src, *_: F.dropout(src.x), graph, {"x": x})

    assert_same_on_both(noisy, np.random.default_rng(0).normal(size=(30, 3)))


def test_scores_of_pairs():
    rng = np.random.default_rng(0)
    z, ends = rng.normal(size=(100, 64)), rng.integers(100, size=(2, 20_000))
    assert_same_on_both(lambda _, z, a, b: (z[a] * z[b]).sum(-1), z, *ends)


def test_tables():
    def look_up(graph, table, word):
        return tg.map_edges(lambda src, *_: table[src.word], graph, {"word": word})

    table = np.random.default_rng(0).normal(size=(200, 3))
    assert_same_on_both(look_up, table, np.arange(30) * 6)
    with pytest.raises(IndexError, match="index 203 is outside"):
        assert_same_on_both(look_up, table, np.arange(30) * 7)
