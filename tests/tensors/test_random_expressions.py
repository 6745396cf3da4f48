"""Random expressions and their gradients against Torch."""

import random

import pytest
import torch

import tiga as tg
from tests.tensors.support import compare, sample

SEEDS = range(6)


def random_step(rng, x, earlier):
    """One more operation on `x`. The choices depend only on `rng` and on shapes."""
    is_torch, axis = isinstance(x, torch.Tensor), rng.randrange(x.ndim)
    other = rng.choice([each for each in earlier if each.shape == x.shape])
    order, before = rng.sample(range(x.ndim), x.ndim), (slice(None),) * axis
    rows = [rng.randrange(len(x)) for _ in range(len(x))]
    library, join = (torch, torch.cat) if is_torch else (tg, tg.concat)
    steps = [
        lambda: x.tanh() * other,
        lambda: x - other.sigmoid(),
        lambda: library.where(x > 0.1, other, x * 0.5),
        lambda: x - x.mean(axis=axis, keepdims=True),
        lambda: x / (x * x + 1).sum(axis=axis, keepdims=True).sqrt(),
        lambda: x.cumsum(axis) / x.shape[axis],
        lambda: x.permute(order),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.flip(axis) if is_torch else x[*before, ::-1],
        lambda: x[*before, ::2],
        lambda: join([x, other], axis),
        lambda: x[library.tensor(rows)],
    ]
    return rng.choice(steps)()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_expression(backend, place, seed):
    def expression(*inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(7):
            values.append(random_step(rng, values[-1], values))
        return values[-1]

    shape = [(1500, 6), (300, 5, 6)][seed % 2]
    policy = ["auto", "save", "recompute"][seed % 3]
    compare(place, expression, sample(shape), sample(shape, seed=1), checkpoint=policy)
