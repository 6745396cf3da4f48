import numpy as np
import pytest
import torch

import tiga as tg
from tests.tensors.support import sample
from tiga.autograd import grad, joint_plan, value_and_grad

ROWS, WIDTH = 500, 6
LAYER_BYTES = ROWS * WIDTH * 8


@pytest.fixture
def x():
    return tg.tensor([1.0, 2.0], requires_grad=True)


def test_one_input_gives_a_tensor_and_a_sequence_a_tuple(x):
    loss, unused = (x * x).sum(), tg.ones(2, requires_grad=True)
    assert grad(loss, x).tolist() == [2, 4]
    found = grad(loss, [x, unused, x], allow_unused=True)
    assert type(found) is tuple and found[1] is None and found[2].tolist() == [2, 4]
    assert grad(loss, unused, allow_unused=True) is None
    assert not hasattr(x, "grad")


def test_gradient_for_an_intermediate_value_that_was_already_computed(x):
    y = (x * x).realize()
    loss = (y * y).sum().realize()
    assert [each.tolist() for each in grad(loss, (y, x))] == [[2, 8], [4, 32]]


def test_detach_stops_a_gradient(x):
    assert not x.detach().requires_grad
    assert grad((x * x.detach()).sum(), x).tolist() == [1, 2]


def test_third_order(x):
    y = x * x * x
    for _ in range(3):
        y = grad(y.sum(), x)
    assert y.tolist() == [6, 6]


@pytest.mark.parametrize(
    ("error", "advice", "call"),
    [
        (ValueError, "pass grad_output", lambda x: grad(x * x, x)),
        (ValueError, "pass grad_output", lambda x: grad((x * 1j).sum(), x)),
        (ValueError, "grad_output is a", lambda x: grad(x * x, x, grad_output=tg.ones(3))),
        (ValueError, "grad_output is a", lambda x: grad(x * x, x, grad_output=tg.arange(2))),
        (ValueError, "requires_grad=True", lambda x: grad(x.sum(), tg.ones(2))),
        (ValueError, "allow_unused=True", lambda x: grad(x.detach().sum(), x)),
        (ValueError, "checkpoint is one of", lambda x: grad(x.sum(), x, checkpoint="all")),
        (TypeError, "torch.autograd", lambda x: grad(torch.ones(()), x)),
        (TypeError, "torch.autograd", lambda x: grad(x.sum(), torch.ones(2))),
        (IndexError, "argnums", lambda x: value_and_grad(tg.Tensor.sum, argnums=1)(x)),
    ],
)
def test_bad_requests(x, error, advice, call):
    with pytest.raises(error, match=advice):
        call(x)


def test_value_and_grad(x):
    def dot(a, b):
        return (a * b).sum()

    y = tg.tensor([3.0, 4.0], requires_grad=True)
    value, first = value_and_grad(dot)(x, y)
    assert (value.item(), first.tolist()) == (11, [3, 4])
    _, both = value_and_grad(dot, argnums=(1, 0))(x, y)
    assert [each.tolist() for each in both] == [[1, 2], [3, 4]]


def test_value_and_grad_keeps_arguments_apart_that_are_the_same_tensor(x):
    _, first = value_and_grad(lambda a, b: (a * b).sum())(x, x)
    assert first.tolist() == [1, 2]


def test_joint_plan_reads_its_input_once(paged):
    array = sample((20_000,))
    with paged.scope() as run:
        x = paged.put(array, requires_grad=True)
        plan = joint_plan((x * x).sum(), x)
        assert plan.explain().count("kernel") == 1 and "checkpoint=auto" in plan.explain()
        header = run.memory_report()["bytes_read"]
        value, gradient = plan.run()
        assert run.memory_report()["bytes_read"] - header == array.nbytes
        assert value.item() == pytest.approx(array @ array)
        np.testing.assert_array_equal(gradient.to_numpy(), 2 * array)
        del x, plan, value, gradient


def kept_by(policy, mark=lambda value: value):
    """The bytes that a plan says it saves, and those that stay allocated beside its results."""
    with tg.execution() as run:
        x = tg.from_numpy(sample((ROWS, WIDTH)), requires_grad=True)
        w = tg.from_numpy(sample((WIDTH, WIDTH)))
        loss = (mark((x @ w).tanh()) @ w).tanh().sum()
        _, gradient = joint_plan(loss, x, checkpoint=policy).run()
        assert gradient.execution["checkpoint_plan"]["policy"] == policy
        live = run.memory_report()["live_bytes"]["ram"] - loss.nbytes - gradient.nbytes
        return gradient.execution["saved_bytes"], live


def test_the_policy_decides_what_stays_in_memory():
    assert kept_by("recompute") == (0, 0)
    assert kept_by("recompute", tg.Tensor.checkpoint) == (LAYER_BYTES, LAYER_BYTES)
    assert kept_by("auto") == (2 * LAYER_BYTES, 2 * LAYER_BYTES)
    assert kept_by("save") == (2 * LAYER_BYTES, 2 * LAYER_BYTES)


def test_only_save_keeps_elementwise_values(x):
    def saved(policy):
        return grad(x.exp().exp().sum(), x, checkpoint=policy).realize().execution["saved_bytes"]

    assert [saved(policy) for policy in ("auto", "recompute", "save")] == [0, 0, 2 * x.nbytes]
