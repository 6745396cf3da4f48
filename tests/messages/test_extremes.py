"""Results that fit, although a plain formula would overflow or underflow on the way to them."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tiga as tg
from tests.messages.support import program

SHAPE = np.array([[3.0, -4, 4, 2], [4, 4, 4, 4]])
SOFTMAX = tg.online_softmax()


def sizes(dtype):
    """Powers of two: the largest for which `SHAPE` fits, and one that makes it subnormal."""
    limits = np.finfo(dtype)
    return 2.0 ** (limits.maxexp - 3), float(limits.smallest_subnormal) * 2**8


def send(function, x):
    layer = program(lambda src, dst, edge: function(src.x))
    return layer(graph=tg.Graph.regular(len(x), 1), src={"x": x}, dst={})


def homogeneous(x):
    """Twice the input gives twice each of these."""
    parts = [x.mean(1), x.std(1), x[:, :2].norm(dim=1), x[:, :2].norm(3, 1), x.norm(-2, 1)]
    return torch.stack([*parts, F.pairwise_distance(x[:, 2:3], x[:, 3:], eps=0)], 1)


def scale_free(x):
    cosine = F.cosine_similarity(x, x.flip(1), eps=0)[:, None]
    return torch.cat(
        [F.normalize(x, eps=0), cosine, F.rms_norm(x, [4], eps=0), F.layer_norm(x, [4], eps=0)], 1
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_norms_and_moments_at_both_ends_of_the_range(dtype):
    tolerance, plain = 4 * np.finfo(dtype).eps, torch.tensor(SHAPE)
    for size in sizes(dtype):
        x = torch.tensor((SHAPE * size).astype(dtype))
        actual = send(lambda x: torch.cat([homogeneous(x), scale_free(x)], 1), x).double().numpy()
        np.testing.assert_allclose(actual[:, :6] / size, homogeneous(plain), tolerance, 2**-8)
        np.testing.assert_allclose(actual[:, 6:], scale_free(plain), tolerance)
        assert tg.from_torch(x[1]).mean().item() == 4 * size


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_norm_has_its_gradient_at_both_ends(dtype, oracle):
    for size in sizes(dtype):
        x = torch.tensor((SHAPE[:1, :2] * size).astype(dtype), requires_grad=True)
        send(lambda x: x.norm(dim=1), x).backward()
        np.testing.assert_allclose(x.grad, [[0.6, -0.8]], 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("edge", "reducer"),
    [
        (lambda src, dst, edge: src.x, tg.mean()),
        (lambda src, dst, edge: SOFTMAX(src.x[:, 0] * 0, src.x), SOFTMAX),
    ],
    ids=["mean", "softmax"],
)
def test_reducers_average_at_both_ends_under_every_plan(edge, reducer, dtype, plan, oracle):
    limits, degrees = np.finfo(dtype), np.array([1, 4, 300])
    values = np.array([limits.max * 0.75, limits.tiny * 1.5, 1], dtype)
    columns = np.arange(degrees.sum()) % 5
    graph = tg.Graph.from_csr(np.r_[0, degrees.cumsum()], columns, num_src=5)
    x = torch.tensor(np.tile(values, (5, 1)), requires_grad=True)
    result = program(edge, reducer)(graph=graph, src={"x": x}, dst={})
    np.testing.assert_allclose(result.detach(), np.tile(values, (3, 1)), 200 * limits.eps)
    result[:, 2].sum().backward()
    shares = np.bincount(columns, np.repeat(1 / degrees, degrees))
    np.testing.assert_allclose(x.grad[:, 2], shares, 1e-5)


def test_compiled_reducers_average_the_largest_floats():
    graph, x = tg.Graph.dense(200, 1), np.full(200, 3e38, np.float32)
    layers = [
        program(lambda src, dst, edge: src.x, tg.mean()),
        program(lambda src, dst, edge: SOFTMAX(src.x, src.x), SOFTMAX),
    ]
    for layer in layers:
        assert layer(graph=graph, src={"x": x}, dst={}).item() == pytest.approx(3e38, 1e-5)


def chain(length, step):
    def function(x):
        h = x * 1
        for _ in range(length):
            h = step(h, x)
        return h

    return function


def add_in_place(h, x):
    h += x
    return h


@pytest.mark.parametrize(
    ("length", "step", "value", "slope"),
    [
        (500, lambda h, x: h + 0.5, 251, 1),
        (3100, add_in_place, 3101, 3101),
        (1100, lambda h, x: h[:, None][:, 0], 1, 1),
    ],
)
def test_long_chains(length, step, value, slope):
    x = torch.ones(2, 3, requires_grad=True)
    result = send(chain(length, step), x)
    result.sum().backward()
    assert result.unique().item() == value
    assert x.grad.unique().item() == slope
