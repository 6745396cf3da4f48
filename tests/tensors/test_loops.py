import math

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import graph_named
from tests.storage.processes import python_output
from tiga.paging.execution import loops


def both(*shape, seed=0):
    array = np.random.default_rng(seed).normal(size=shape)
    return tg.from_numpy(array, requires_grad=True), torch.tensor(array, requires_grad=True)


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.to_numpy(), b.detach().numpy(), 1e-9, 1e-12)


class Diffuse(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return edge.w * (src.x - dst.x).tanh()

    def node(self, dst, aggregate, rate):
        return dst.x + rate * aggregate


def test_the_body_is_traced_once_and_each_form_agrees(backend):
    calls = []

    class Halve(tg.control.Repeat):
        def body(self, x):
            calls.append(x.shape)
            return x * 0.5

    class Count(tg.control.While):
        def condition(self, x, n):
            return x.max() > 1.0

        def body(self, x, n):
            return x * 0.5, n + 1

    assert Halve()(tg.tensor([8.0, 16.0]), iterations=3).tolist() == [1.0, 2.0]
    assert calls == [(2,)]
    x, n = Count()([tg.tensor([8.0, 16.0]), tg.tensor(0)], max_iterations=50)
    assert (x.tolist(), n.item()) == ([0.5, 1.0], 4)
    assert Count()((tg.tensor([8.0]), tg.tensor(0)), max_iterations=2)[0].tolist() == [2.0]


@pytest.mark.parametrize("limit", [0, 5])
def test_a_loop_that_takes_no_step_is_the_identity(limit):
    x = tg.tensor([1.0, 2.0], requires_grad=True)
    y = tg.while_loop(x, lambda x: x.sum() > limit, lambda x: x * x, max_iterations=limit)
    assert y.tolist() == [1.0, 2.0]
    assert tg.autograd.grad(y.sum(), x).tolist() == [1.0, 1.0]


def test_values_may_swap_stay_or_become_constants():
    a, b, other = tg.tensor([[1.0, 2.0], [3.0, 4.0]]), tg.zeros((2, 2)), tg.tensor([5.0])
    results = tg.repeat(
        (a, b, a, tg.ones(1), tg.ones(2)),
        lambda a, b, c, d, e: (b, a.T, c, other, tg.zeros(2)),
        iterations=1001,
    )
    expected = [b.tolist(), a.T.tolist(), a.tolist(), [5.0], [0.0, 0.0]]
    assert [each.tolist() for each in results] == expected


def test_two_results_that_are_one_value_can_be_spilled_apart():
    a, b = tg.repeat((tg.ones(3), tg.ones(3)), lambda a, b: (a + b,) * 2, iterations=2)
    for each in (a.realize(), b.realize()):
        each.spill()
    assert a.tolist() == b.tolist() == [4.0] * 3


@pytest.mark.parametrize("slots", [1, 2, 3, 100])
def test_gradients_through_message_passing_equal_torchs(slots, monkeypatch):
    monkeypatch.setattr(loops, "_checkpoint_slots", lambda *_: slots)
    graph, layer = graph_named("empty rows"), Diffuse()
    ours, theirs = zip(both(14), both(30, seed=1), both(seed=2), strict=True)

    def step(run, x, total, w, rate):
        x = run(graph=graph, ndata={"x": x}, edge={"w": w * w}, rate=rate / 8)
        return x, total + (x * x).sum()

    x, total = tg.repeat(
        (ours[0], tg.zeros((), dtype=tg.float64)),
        lambda x, total: step(layer, x, total, *ours[1:]),
        iterations=11,
    )
    state = theirs[0], 0
    for _ in range(11):
        state = step(layer.reference, *state, *theirs[1:])
    assert_close((x, total), state)
    expected = torch.autograd.grad(state[0].sum() + state[1], theirs)
    assert_close(tg.autograd.grad(x.sum() + total, ours), expected)


def test_a_carried_value_that_the_loss_ignores_gets_no_cotangent():
    (x, _), (change, _) = both(3), both()
    y, _ = tg.repeat((x, change), lambda x, _: (2 * x, (x - x).sum().sqrt()), iterations=2)
    dx, unused = tg.autograd.grad(y.sum(), (x, change), allow_unused=True)
    assert dx.tolist() == [4, 4, 4] and unused is None


def test_a_view_that_the_body_reads_has_its_whole_gradient():
    w = tg.ones((2, 2), requires_grad=True).reshape(4)
    y = tg.repeat(w, lambda x: x * w, iterations=3)
    assert tg.autograd.grad(y.sum(), w).tolist() == [4] * 4


@pytest.mark.parametrize("policy", ["auto", "recompute"])
def test_nested_loops_have_first_and_second_derivatives(policy):
    (x, torch_x), (w, torch_w) = both(3), both(3, seed=1)

    def outer(x, n):
        return tg.repeat(x, lambda y: (y * w + x).sin(), iterations=2), n + 1

    y, _ = tg.while_loop((x, tg.tensor(0)), lambda x, n: n < 3, outer, max_iterations=9)
    expected = torch_x
    for _ in range(3):
        expected = ((expected * torch_w + expected).sin() * torch_w + expected).sin()
    first = tg.autograd.grad(y.sum(), (x, w), checkpoint=policy)
    torch_first = torch.autograd.grad(expected.sum(), (torch_x, torch_w), create_graph=True)
    assert_close(first, torch_first)
    assert_close(
        tg.autograd.grad((first[0] * first[1]).sum(), (x, w), checkpoint=policy),
        torch.autograd.grad((torch_first[0] * torch_first[1]).sum(), (torch_x, torch_w)),
    )


def test_a_body_may_take_gradients_itself():
    target = tg.tensor([1.0, -2.0])
    start = tg.tensor([0.0, 0.0], requires_grad=True)

    def descend(x):
        return x - 0.25 * tg.autograd.grad(((x - target) ** 2).sum(), x)

    assert tg.repeat(start, descend, iterations=40).tolist() == pytest.approx([1.0, -2.0])


def test_neither_the_ir_nor_the_kernels_depend_on_the_count():
    def run(count):
        x = tg.tensor([0.5, 0.25], requires_grad=True)
        gradient = tg.autograd.grad(tg.repeat(x, tg.Tensor.sin, iterations=count).sum(), x)
        text = gradient.mlir().replace(f"{count}", "N")
        return text, gradient.realize().execution

    (short, first), (long, second) = run(77), run(7777)
    assert short == long
    assert first["steps"] == second["steps"]
    assert second["compile_ms"] == 0


def test_a_loop_runs_once_for_all_its_results_and_computes_a_shared_value_once():
    graph, layer, w = graph_named("empty rows"), Diffuse(), tg.ones(30)

    def body(x, total):
        y = layer(graph=graph, ndata={"x": x}, edge={"w": w}, rate=0.5)
        return y * 2 - y.sin(), total + y.sum()

    x, total = tg.repeat((tg.arange(14.0), tg.zeros(())), body, iterations=6)
    assert x.realize().execution["steps"][1:] == ("repeat", "kernel", "kernel")
    assert x.execution["pages"] == 1 + 2 * 6
    assert total.realize().execution is None


def test_carried_values_may_be_larger_than_the_budget(tmp_path):
    start = np.linspace(0, 1, 1 << 18)
    with tg.execution(memory={"ram": "1MiB"}) as scope:
        x = tg.from_numpy(start, requires_grad=True)
        y = tg.repeat(x, tg.Tensor.sin, iterations=5)
        tg.autograd.grad(y.sum(), x).save(tmp_path / "gradient.npy")
        with pytest.raises(MemoryError, match="the result"):
            tg.repeat(x, tg.Tensor.sin, iterations=1).realize()
    slope = 1
    for _ in range(5):
        slope, start = slope * np.cos(start), np.sin(start)
    np.testing.assert_allclose(np.load(tmp_path / "gradient.npy"), slope)
    assert scope.memory_report()["peak_bytes"]["ram"] <= 1 << 20


@pytest.mark.parametrize(("steps", "slots"), [(10, 3), (30, 2), (100, 4), (1000, 10), (7, 1)])
def test_checkpoints_repeat_the_fewest_steps(steps, slots):
    def cost(steps, slots):
        if steps == 1:
            return 0
        distance = loops.next_checkpoint(steps, slots)
        return distance + cost(steps - distance, slots - 1) + cost(distance, slots)

    repeats = next(r for r in range(steps) if math.comb(slots + r, r) >= steps)
    assert cost(steps, slots) == repeats * steps - math.comb(slots + repeats, slots + 1)


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        (lambda x: x.sum(), ValueError, "must keep its shape"),
        (lambda x: x.astype(tg.float64), ValueError, "must keep its shape"),
        (lambda x: (x, x), ValueError, "returns 2"),
        (lambda x: 1.0, TypeError, "must return tg.Tensor"),
    ],
)
def test_a_wrong_body_is_named_by_file_and_line(body, error, cause):
    with pytest.raises(error, match=rf'(?s){cause}.*test_loops.py", line \d+'):
        tg.repeat(tg.ones(2), body, iterations=1)


def test_other_bad_input():
    x = tg.ones(2)
    for count, error in ((True, TypeError), (1.0, TypeError), (-1, ValueError)):
        with pytest.raises(error, match="iterations"):
            tg.repeat(x, lambda x: x, iterations=count)
    with pytest.raises(TypeError, match="Tensor without axes"):
        tg.while_loop(x, lambda x: x > 0, lambda x: x, max_iterations=1)
    with pytest.raises(TypeError, match="from_torch"):
        tg.repeat(torch.ones(2), lambda x: x, iterations=1)
    with pytest.raises(TypeError, match="no elements yet"):
        tg.repeat(x, lambda x: x * x.sum().item(), iterations=1)
    weights = {"w": torch.ones(30, requires_grad=True)}
    with pytest.raises(TypeError, match="no gradient to a Torch tensor"):
        tg.repeat(
            tg.ones(14),
            lambda x: Diffuse()(graph_named("empty rows"), ndata={"x": x}, edge=weights, rate=1),
            iterations=1,
        )


LOOP_JOB = """
    import sys
    import tiga as tg

    with tg.execution(memory={"ram": "64MiB"}) as scope:
        x = tg.full((int(sys.argv[1]),), 0.5, requires_grad=True)
        y = tg.repeat(x, lambda x: x - x * x / 1000, iterations=1000)
        gradient = tg.autograd.grad(y.sum(), x)
        print(gradient.min().item(), gradient.max().item(), scope.memory_report()["peak_rss_bytes"])
"""


def test_the_gradient_of_a_long_loop_keeps_the_rss_rule():
    x, slope = 0.5, 1.0
    for _ in range(1000):
        x, slope = x - x * x / 1000, slope * (1 - x / 500)
    (*_, baseline), (low, high, peak) = (
        map(float, python_output(LOOP_JOB, str(length)).split()) for length in (10, 2 << 20)
    )
    assert (low, high) == pytest.approx((slope, slope), rel=1e-4)
    assert peak - baseline <= 1.1 * (64 << 20)
