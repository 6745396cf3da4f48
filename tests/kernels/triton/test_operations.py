"""Each operation of a row gives in Triton what it gives in the oracle."""

import random

import numpy as np
import pytest

from tests.kernels.triton.support import assert_rows_conform
from tests.tensors.support import sample
from tiga.compiler.ir import OPS, argument
from tiga.compiler.kernel import DST, Kernel, LaunchSizes, Total
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops import views
from tiga.compiler.ops.reductions import cumsum, max_, min_, sum_
from tiga.dtypes import DTYPES, category
from tiga.kernels.runner import Layout
from tiga.kernels.triton.render import render

ONE_EACH = LaunchSizes(128, 4)  # a thread has a copy of the code for each of its elements
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 1e-7, 200.0, -200.0, np.inf, -np.inf, np.nan]


def each_operation(a, b):
    for op in OPS.values():
        kinds = op._kinds if type(op) is ew.Elementwise else ""
        if category(a.dtype) in kinds:
            yield op(*(a, b)[: op.arity])
    yield ew.where(
        ew.eq(a, b), a, ew.add(b, {"c": 0.1 - 2j, "f": 0.1, "i": 7}.get(category(a.dtype), b))
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_operations_casts_and_totals(dtype):
    dtype = DTYPES[dtype].dtype
    a, b, finite = (argument((), dtype, DST) for _ in range(3))
    arrays = [sample(150, dtype, seed) for seed in range(3)]
    if category(dtype) == "f":
        arrays[0][:121], arrays[1][:121] = np.repeat(SPECIAL, 11), np.tile(SPECIAL, 11)
    elif dtype.kind == "c":
        arrays[1][:3] = arrays[0][:3] = [1, -4, 2j]
    outputs = [
        *each_operation(a, b),
        *(
            ew.cast(finite, x.dtype)
            for x in DTYPES.values()
            if x.dtype.kind != "u" or category(dtype) in "bi"
        ),
    ]
    totals = [
        Total(sum_, ew.cast(finite, np.dtype(np.int64)) if category(dtype) in "bi" else finite)
    ]
    if dtype.kind != "c":
        totals += [Total(max_, a), Total(min_, finite)]
    kernel = Kernel((a, b, finite), tuple(outputs), totals=tuple(totals), launch_sizes=ONE_EACH)
    assert_rows_conform(kernel, arrays)


def random_step(rng, x):
    axis = rng.randrange(x.ndim)
    length, extreme = x.shape[axis], sum_ if x.dtype.kind == "c" else rng.choice([max_, min_])
    part = slice(*rng.choice([(None, None, -1), (1, None), (None, None, 2), (-1, None), (1, -1)]))
    divisor = rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
    steps = [
        lambda: ew.add(x, x),
        lambda: ew.mul(x, extreme(x, [axis])),
        lambda: ew.add(x, sum_(x, rng.sample(range(x.ndim), rng.randint(1, x.ndim)))),
        lambda: extreme(x, [axis]),
        lambda: cumsum(x, axis, rng.random() < 0.5),
        lambda: views.permute(x, rng.sample(range(x.ndim), x.ndim)),
        lambda: views.reshape(x, (divisor, -1)),
        lambda: views.reshape(x, x.shape[::-1]),
        lambda: views.slice_(x, axis, range(length)[part] or range(length)),
        lambda: views.concat(
            [x, extreme(x, [axis]), views.flip(x, axis)][: rng.randint(2, 3)], axis
        ),
        lambda: views.pad(x, axis, 1, 2),
        lambda: views.broadcast(x, (3, *x.shape)) if x.ndim < 3 else x,
    ]
    return rng.choice(steps)()


CASES = [
    ((3,), "float64"),
    ((2, 5), "float64"),
    ((4, 8), "float64"),
    ((3, 1, 4), "complex128"),
    ((6, 2), "int32"),
    ((2, 3), "bool"),
]


def random_kernel(seed, shape, dtype):
    rng, x = random.Random(seed), argument(shape, np.dtype(dtype), DST)
    values = [x]
    for _ in range(10):
        values.append(random_step(rng, rng.choice([x for x in values[-3:] if x.size < 100] or [x])))
    return Kernel((x,), tuple(values[1:]), launch_sizes=LaunchSizes(2, 4))


@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_random_views_and_reductions(shape, dtype):
    kernel = random_kernel(CASES.index((shape, dtype)), shape, dtype)
    assert_rows_conform(kernel, [sample((5, *shape), dtype)])


def test_a_view_of_a_wide_value_computes_it_again_from_memory():
    x = argument((600,), ew.FLOAT32, DST)
    kernel = Kernel((x,), (views.concat([x, views.flip(ew.mul(x, x), 0)], 0),))
    assert_rows_conform(kernel, [sample((3, 600), "f")])
    assert "tl.gather" not in render(kernel, Layout.ROWS, x.dtype).source


def test_axes_without_elements():
    x, empty = (argument(shape, ew.FLOAT32, DST) for shape in [(2, 3), (2, 0)])
    outputs = ew.exp(empty), sum_(empty, [1]), views.concat([empty, x, empty], 1)
    outputs += views.reshape(ew.neg(empty), (0, 5)), views.slice_(x, 1, range(0))
    assert_rows_conform(
        Kernel((x, empty), outputs), [sample((4, *n.shape), "f") for n in (x, empty)]
    )


def test_a_row_too_wide_for_a_program_is_refused():
    x = argument((1025, 1025), ew.FLOAT32, DST)
    with pytest.raises(ValueError, match="split the features"):
        assert_rows_conform(Kernel((x,), (ew.exp(x),)), [sample((1, *x.shape), "f")])
