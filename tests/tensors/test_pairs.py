"""Reductions of gathered rows against Torch, and what they write."""

import numpy as np
import pytest
import torch

import tiga as tg

NODES, PAIRS, WIDTH = 3000, 40_000, 64


def test_scores_and_their_gradients_write_no_rows(tmp_path):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(NODES, WIDTH), (WIDTH,), (PAIRS, 1)]]
    ends = rng.integers(NODES, size=(2, PAIRS))

    def loss(z, scale, weight, ends):
        scores = (z[ends[0]] * z[ends[1]] * scale.detach() * weight.detach()).sum(-1)
        return scores, scores.tanh().sum()

    theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected, total = loss(*theirs, torch.tensor(ends))
    with tg.execution(memory={"ram": "16MiB"}, eviction="lru", spill_dir=tmp_path) as scope:
        ours = [tg.from_numpy(x, requires_grad=True) for x in arrays]
        scores, ours_total = loss(*ours, tg.from_numpy(ends))
        np.testing.assert_allclose(scores.to_numpy(), expected.detach(), atol=1e-12)
        (gradient,) = tg.autograd.grad(ours_total, [ours[0]])
        (wanted,) = torch.autograd.grad(total, theirs[0])
        np.testing.assert_allclose(gradient.to_numpy(), wanted, atol=1e-11)
    assert scope.memory_report()["bytes_written"] < PAIRS * WIDTH * 8 / 4


def test_segments_of_gathered_rows_and_a_bad_index():
    rng = np.random.default_rng(1)
    x, (a, b) = rng.normal(size=(NODES, WIDTH)), rng.integers(NODES, size=(2, PAIRS))
    expected = np.full((NODES + 1, WIDTH), -np.inf)
    np.maximum.at(expected, b, x[a])
    rows, index = tg.from_numpy(x), tg.from_numpy(a)
    actual = rows[index].segment_max(tg.from_numpy(b), NODES + 1)
    np.testing.assert_array_equal(actual.to_numpy(), expected)
    with pytest.raises(IndexError, match=f"index {NODES} is outside"):
        rows[index + 1].sum(-1).to_numpy()
