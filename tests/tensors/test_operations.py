"""Each operation and its gradient against Torch: compiled, resident or paged, and in the oracle."""

import numpy as np
import pytest
import torch

import tiga as tg
from tests.tensors.support import BUDGET, DTYPES, compare, sample
from tiga.compiler.ops.elementwise import atan2

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize(
        ("backend", "place"),
        [("native", None), ("native", BUDGET), ("python", None)],
        ids=["resident", "paged", "oracle"],
        indirect=True,
    ),
]

TALL = (1500, 6)  # larger than the budget


@pytest.fixture(params=["tall", "wide"])
def shape(request, backend):
    """A wide row exceeds the budget. For the oracle, which is slow on it, only a kernel's row."""
    return TALL if request.param == "tall" else (3, 8500 if backend == "native" else 200)


def segments(reduce, empty):
    def reference(x, index, count):
        spread = index.long().reshape(-1, *[1] * (x.ndim - 1)).expand(x.shape)
        return x.new_full((count, *x.shape[1:]), empty).scatter_reduce(0, spread, x, reduce)

    return reference


segment_sum, segment_max = segments("sum", 0), segments("amax", -np.inf)
segment_min = segments("amin", np.inf)


def same(function):
    return function, function


ELEMENTWISE = {
    "arithmetic": same(lambda x, y: [x + y, x - y, x * y, x / y, -x, 2 - x, 3 / y]),
    "exp and log": same(lambda x, y: [x.exp(), abs(x).log(), y.abs().sqrt()]),
    "activations": same(lambda x, y: [x.tanh(), x.sigmoid(), x.relu(), x.sin(), x.cos()]),
    "powers": same(lambda x, y: [x**2, x**3, x**-1, abs(x) ** 0.5, abs(x) ** y, 2**x, x**0]),
    "comparisons": same(lambda x, y: [x < y, x <= 0, x > y, x >= y, x == x, x != y]),
    "logic": same(lambda x, y: [(x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ ~(y > 0)]),
    "angle": (lambda x, y: tg.Tensor(atan2(x.node, y.node)), torch.atan2),
    "choices": (
        lambda x, y: [tg.where(x > 0, x, y), tg.maximum(x, y), tg.minimum(x, y)],
        lambda x, y: [torch.where(x > 0, x, y), torch.maximum(x, y), torch.minimum(x, y)],
    ),
}

ACROSS_AXES = {
    "sum": same(lambda x: [x.sum(), x.sum(axis=0), x.sum(axis=-1, keepdims=True)]),
    "mean": same(lambda x: [x.mean(), x.mean(axis=0)]),
    "extremes": (
        lambda x: [x.max(), x.max(0), x.min(1)],
        lambda x: [x.amax(), x.amax(0), x.amin(1)],
    ),
    "argmax": same(lambda x: [x.argmax(), x.argmax(0)]),
    "cumsum": (
        lambda x: [x.cumsum(0), x.cumsum(1), x.cumsum(0, reverse=True), x.cumsum(1, reverse=True)],
        lambda x: [x.cumsum(0), x.cumsum(1), *(x.flip(a).cumsum(a).flip(a) for a in (0, 1))],
    ),
    "transpose": same(lambda x: [x.T, x.transpose(0, -1) * 2, x.T.reshape(-1)]),
    "reshape": same(lambda x: x.reshape(3, -1, 2).permute(2, 0, 1).unsqueeze(1).squeeze() + 1),
    "slices": same(lambda x: [x[1:], x[::2, 1::3], x[-1], x[..., None, 2], x[2:2]]),
    "flips": (lambda x: [x[::-1], x[:, ::-2]], lambda x: [x.flip(0), x.flip(1)[:, ::2]]),
    "broadcast": same(lambda x: [x * x[0], x * x[:, :1], x.expand(2, -1, -1)]),
    "concat": (
        lambda x: [tg.concat([x, x[:2]]), tg.concat([x, x[:, :2]], 1), tg.concat([x, x[:, :0]], 1)],
        lambda x: [torch.cat([x, x[:2]]), torch.cat([x, x[:, :2]], 1), torch.cat([x, x[:, :0]], 1)],
    ),
    "topk": (
        lambda x: [*x.topk(2), *x.topk(3, axis=0, largest=False)],
        lambda x: [*x.topk(2), *x.topk(3, 0, largest=False)],
    ),
    "matmul": same(lambda x: [x @ x[:2].T, x[:, :2].T.matmul(x)]),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(place, name):
    function, reference = ELEMENTWISE[name]
    compare(place, function, sample(TALL), sample(TALL, seed=1), reference=reference)


@pytest.mark.parametrize("name", ACROSS_AXES)
def test_across_axes(place, name, shape):
    function, reference = ACROSS_AXES[name]
    compare(place, function, sample(shape), reference=reference)


def test_rows_by_index(place, shape):
    rows = shape[0]
    compare(
        place,
        lambda x, i: [x.gather(i), x.segment_sum(i, rows + 1)],
        *(sample(shape), np.random.default_rng(1).integers(0, rows, rows)),
        reference=lambda x, i: [x[i], segment_sum(x, i, rows + 1)],
    )


def test_ties_share_the_gradient(place):
    x, y, index = (
        sample(TALL).round(),
        sample(TALL, seed=1).round(),
        np.arange(1500, dtype="i4") % 70,
    )
    compare(
        place,
        lambda x, y, i: [
            x.max(0),
            x.argmax(0),
            tg.maximum(x, y),
            x.segment_min(i, 70),
            x.segment_max(i, 71),
        ],
        *(x, y, index),
        reference=lambda x, y, i: [
            *(x.amax(0), x.argmax(0), x.maximum(y)),
            *(segment_min(x, i, 70), segment_max(x, i, 71)),
        ],
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(place, dtype):
    x, y = sample((9000,), dtype), sample((9000,), dtype, seed=1)
    index = np.random.default_rng(2).permutation(9000)[:100].astype("int32")

    def shared(x, y, i):
        return [x + y, x * y.conj(), x == y, x[i], x[:9].sum()]

    compare(
        place,
        lambda x, y, i: [*shared(x, y, i), tg.concat([x, y]), x[:9].cumsum(0)],
        *(x, y, index),
        reference=lambda x, y, i: [*shared(x, y, i), torch.cat([x, y]), x[:9].cumsum(0)],
    )


@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_matmul_of_every_numeric_dtype(place, dtype):
    compare(place, lambda a, b: a @ b, sample((50, 70), dtype), sample((70, 30), dtype, seed=1))


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("dtype", DTYPES)
def test_astype(place, dtype):
    compare(
        place,
        lambda x: [x.astype(getattr(tg, name)) for name in DTYPES],
        sample((9000,), dtype),
        reference=lambda x: [x.to(getattr(torch, name)) for name in DTYPES],
        order=0,
    )


def test_gradients_cross_dtypes(place):
    x, y, z = sample(TALL, "float32"), sample(TALL, "float16"), sample(TALL, "complex64")
    compare(place, lambda x, y, z: (x + y) * z, x, y, z)


def test_integer_arithmetic(place):
    x, y = sample((9000,), "int32"), sample((9000,), "int32", seed=1)
    compare(place, lambda x, y: [x - y, x / y, x ** abs(y), x * 2**30, x.relu(), x.max()], x, y)


def test_complex_functions(place):
    def functions(x, y):
        return [x / y, x.exp(), x.log(), x.sqrt(), x.tanh(), x.sigmoid(), abs(x), x**y, x.sin()]

    compare(place, functions, *(sample((300, 6), "complex128", seed) for seed in (0, 1)))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_second_order(place, dtype):
    x, w = sample((400, 6), dtype) / 4, sample((6, 6), dtype, seed=1) / 4
    index = np.arange(400) * 2 % 400
    compare(place, lambda x, w, i: ((x @ w).exp()[i] * x).cumsum(0), x, w, index, order=2)


@pytest.mark.parametrize("policy", ["save", "recompute"])
def test_checkpoint_policies_agree(place, policy):
    x, w = sample(TALL), sample((6, 6), seed=1)
    compare(place, lambda x, w: ((x @ w).tanh() @ w).sum(), x, w, checkpoint=policy)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (1, 1), ()])
def test_degenerate_shapes(place, shape):
    compare(place, lambda x: [x * x, x.sum(), x.mean(), x.reshape(-1), x[None]], sample(shape))


@pytest.mark.parametrize("shape", [(0, 6), (6, 0)])
def test_empty_operands_across_rows(place, shape):
    def shared(x, i):
        return [x.sum(axis=0), x.sum(axis=1), x.cumsum(0), x.T @ x, x @ x.T, x[i], x[i[:0]]]

    compare(
        place,
        lambda x, i: [*shared(x, i), x.segment_sum(i, 2), x.segment_max(i, 2), *x.topk(0)],
        *(sample(shape), np.zeros(shape[0], "int64")),
        reference=lambda x, i: [
            *shared(x, i),
            *(segment_sum(x, i, 2), segment_max(x, i, 2), *x.topk(0)),
        ],
    )


SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.5])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nan_and_infinity(place, dtype):
    x, y = (each.astype(dtype) for each in np.meshgrid(SPECIAL, SPECIAL))

    def shared(x, y):
        unary = [x.exp(), x.log(), x.sqrt(), x.tanh(), x.sigmoid(), x.relu(), abs(x)]
        return [*unary, x + y, x * y, x / y, x**y, x < y, x != y, x.sum(), x.argmax(), x.max()]

    compare(
        place,
        lambda x, y: [*shared(x, y), tg.maximum(x, y), tg.minimum(x, y), x.topk(3).values],
        *(x, y),
        reference=lambda x, y: [*shared(x, y), x.maximum(y), x.minimum(y), x.topk(3).values],
        order=0,
    )


LAYOUTS = {
    "fortran": np.asfortranarray,
    "stepped": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "big-endian": lambda x: x.astype(">f8"),
    "unaligned": lambda x: np.rec.fromarrays([x > 0, x])["f1"].view(np.ndarray),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layouts(place, layout):
    x, index = LAYOUTS[layout](sample(TALL)), np.arange(1500) * 7 % 1500
    compare(place, lambda x, i: [x * x, x.T @ x, x[i], x.cumsum(0), x.reshape(-1)], x, index)
