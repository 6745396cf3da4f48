"""How expressions are cut into kernels."""

import numpy as np
import pytest

import tiga as tg
from tests.tensors.support import BUDGET, Place, compare, sample
from tiga.compiler.expression import Expression
from tiga.compiler.fusion import schedule
from tiga.paging.execution.records import has_value

LENGTH = 5000


def steps_of(*tensors):
    return schedule(Expression([tensor.node for tensor in tensors], has_value), 1 << 14)


def ones(*shape, requires_grad=False):
    return tg.from_numpy(np.ones(shape), requires_grad=requires_grad)


def kernels_of(*tensors):
    return [step.kernel for step in steps_of(*tensors) if step.kernel]


def test_a_chain_and_its_sum_are_one_kernel_with_no_temporary():
    with tg.execution() as run:
        x = ones(1 << 18)
        total = ((x * 2 + 1).sqrt() - x).exp().sum().realize()
        assert total.execution["steps"] == ("kernel",)
        assert total.generated_code("c").count("i64 kernel(") == 1
        assert run.memory_report()["peak_bytes"]["ram"] < x.nbytes // 100
    assert total.item() == pytest.approx(len(x) * np.exp(3**0.5 - 1))


def test_a_softmax_over_rows_is_one_kernel():
    x = ones(100, 8)
    weights = (x - x.max(1, keepdims=True)).exp()
    assert len(steps_of(weights / weights.sum(1, keepdims=True))) == 1


def test_results_that_read_the_same_rows_share_a_kernel():
    x = ones(100, 8, requires_grad=True)
    loss = (x * x).tanh().sum()
    assert len(kernels_of(loss, tg.autograd.grad(loss, x))) == 1


def test_matmul_goes_to_blas():
    product = (ones(100, 8) @ ones(8, 8)).realize()
    assert product.execution["steps"] == ("matmul",)
    assert product.generated_code("c") is None


def test_new_lengths_and_constants_compile_nothing():
    assert len({kernels_of(ones(n, n) * n + 0.5)[0].flattened[0].key for n in (3, 40, 500)}) == 1


def test_a_long_chain_and_its_gradient_are_many_small_kernels():
    x = y = ones(5, requires_grad=True)
    for _ in range(LENGTH // 2):
        y = y * 1.0001 + 0.5
    gradient = tg.autograd.grad(y.sum(), x)
    kernels = kernels_of(y, gradient)
    assert max(len(kernel.nodes) for kernel in kernels) <= 256
    assert len({kernel.key for kernel in kernels}) <= 10
    growth = 1.0001 ** (LENGTH // 2)
    np.testing.assert_allclose(y.to_numpy(), growth + 0.5 * (growth - 1) / 0.0001, 1e-10)
    np.testing.assert_allclose(gradient.to_numpy(), growth, 1e-10)


def test_a_long_chain_whose_gradient_needs_every_value():
    x = y = ones(5, requires_grad=True)
    value, slope = 1.0, 1.0
    for _ in range(LENGTH // 4):
        y, value = y.tanh(), np.tanh(value)
        slope *= 1 - value**2
    gradient = tg.autograd.grad(y.sum(), x)
    np.testing.assert_allclose(gradient.to_numpy(), slope, 1e-9)
    assert gradient.generated_code("c").count("i64 kernel(") <= 10


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, ::-1], lambda x: x[::-1].reshape(x.shape[::-1]), lambda x: x.T.reshape(2, 3)],
    ids=["within rows", "flip and reshape", "transpose and reshape"],
)
def test_a_long_chain_of_views(view):
    expected = np.arange(6.0).reshape(2, 3)
    x = tg.from_numpy(expected)
    for _ in range(1001):
        x, expected = view(x), view(expected)
    np.testing.assert_array_equal((x + 1).to_numpy(), expected + 1)


def test_a_value_used_twice_at_each_level_is_computed_once():
    x = ones(5)
    for _ in range(200):
        x = x + x
    assert x.tolist() == [2.0**200] * 5


def test_concat_of_very_many_parts_and_its_gradient():
    x = tg.from_numpy(np.arange(2000.0), requires_grad=True)
    parts = [tg.from_numpy(np.array([value]), requires_grad=True) for value in x.tolist()]
    joined = tg.concat(parts)
    assert joined.tolist() == x.tolist()
    gradients = tg.autograd.grad(joined, parts, grad_output=x)
    assert [each.item() for each in gradients[::500]] == [0, 500, 1000, 1500]


def test_more_operands_than_fit_in_one_page(tmp_path):
    paged = Place(tmp_path, BUDGET)
    compare(paged, lambda *xs: sum(xs).sum(axis=1), *[sample((4, 120))] * 40, order=0)
    compare(paged, lambda x: sum(x[:, k : k + 900] for k in range(45)), sample((9, 950)), order=0)


def test_more_saved_values_than_fit_in_one_page(tmp_path):
    def layers(x):
        for _ in range(20):
            x = (x - x.mean(axis=1, keepdims=True)).tanh()
        return x

    compare(Place(tmp_path, BUDGET), layers, sample((4, 120)))
