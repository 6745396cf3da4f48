"""A solver claims only what is true, at any scale."""

import math

import numpy as np
import pytest
import torch

import tiga as tg
from tests.solvers.support import N, dense, matrix, random
from tiga.autograd import grad
from tiga.solvers import ConvergenceError, dot, linear_solve, solve, vector_norm

pytestmark = pytest.mark.usefixtures("oracle")

LOPSIDED, B = np.array([[1.0, 5], [-3, 1]]), np.ones(2)  # the answer is [-0.25, 0.25]
FEW = {"tolerance": 1e-8, "max_iterations": 20}


@pytest.mark.parametrize(
    ("a", "options"),
    [
        (LOPSIDED, FEW),
        (LOPSIDED, {"max_iterations": 20}),
        (LOPSIDED, {"method": "richardson", **FEW}),
        (np.diag([1.0, -1]), FEW),
        (np.diag([1.0, 0]), FEW),
        (np.diag([1.0, np.nan]), FEW),
        (np.diag([1.0, 2]), {"max_iterations": 1}),
        (np.diag([1.0, 2]), {"max_iterations": 0}),
    ],
)
def test_a_missed_tolerance_is_an_error(a, options):
    x = linear_solve(dense(a), B, **options)
    with pytest.raises(ConvergenceError, match="true residual"):
        (x + 1).tolist()
    assert not solve(dense(a), B, **options).converged


def test_the_right_method_or_a_fixed_count_gives_a_value():
    np.testing.assert_allclose(linear_solve(dense(LOPSIDED), B, method="bicgstab"), [-0.25, 0.25])
    assert linear_solve(dense(LOPSIDED), B, iterations=1).tolist() == [0.5, 0.5]


def test_no_route_leads_past_the_error(tmp_path):
    def unsolved(b):
        return linear_solve(dense(LOPSIDED), b, **FEW)

    b = tg.tensor(B, requires_grad=True)
    routes = [
        lambda: unsolved(b).save(tmp_path / "x.npy"),
        lambda: unsolved(b).prepare()(),
        lambda: unsolved(torch.from_numpy(B)),
        lambda: tg.repeat(b, unsolved, iterations=2).realize(),
        lambda: grad(unsolved(b).sum(), b).realize(),
        lambda: grad(tg.repeat(b, unsolved, iterations=1).sum(), b).realize(),
    ]
    for route in routes:
        with pytest.raises(ConvergenceError):
            route()
    assert not list(tmp_path.iterdir())


def test_the_true_residual_decides_and_steers():
    """From a guess so far off, single precision's running residual passes far too early."""
    a, b = matrix("cg", np.float32), random(N, np.float32)
    far = {"initial": 1e6 * random(N, np.float32, 3)}
    assert np.linalg.norm(b - a @ linear_solve(dense(a), b, iterations=30, **far).to_numpy()) > 0.01
    x = linear_solve(dense(a), b, tolerance=1e-5, **far).to_numpy()
    assert np.linalg.norm(b - a @ x) < 1.1e-5
    result = solve(dense(a), b, tolerance=1e-12)
    assert not result.converged and result.iterations.item() < 100
    with pytest.raises(ConvergenceError, match="float64"):
        linear_solve(dense(a), b, tolerance=1e-12).realize()


def test_a_breakdown_that_has_made_progress_starts_again():
    """After one step, the residual is orthogonal to BiCGSTAB's shadow."""
    a, b = np.array([[2.0, 0, 1], [1, 2, 0], [0, 1, 2]]), np.array([1.0, 0, 0])
    x = linear_solve(dense(a), b, method="bicgstab")
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-8)


@pytest.mark.parametrize("method", ["cg", "bicgstab"])
@pytest.mark.parametrize(
    ("dtype", "of_a", "of_b"),
    [
        (np.float64, 1, 1e-170),
        (np.complex128, 1, 1e170),
        (np.float64, 1e170, 1e170),
        (np.float64, 1e-170, 1),
        (np.float64, 4, 7e307),
        (np.float32, 1, 1e-34),
        (np.float32, 1e25, 1e37),
        (np.float32, 1e-25, 1e-30),
    ],
)
def test_any_scale_takes_the_same_steps(method, dtype, of_a, of_b):
    a, b = matrix(method, dtype), random(N, dtype)
    result = solve(dense(a * of_a), b * of_b, method=method)
    assert result.converged
    assert result.iterations.item() == solve(dense(a), b, method=method).iterations.item()
    x = result.solution.to_numpy() / (of_b / of_a)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-4)


def test_a_tiny_residual_is_not_taken_for_zero():
    b, diagonal = np.array([1, 1e-200]), np.array([1.0, 4])
    x = linear_solve(lambda v: diagonal * v, b, tolerance=1e-210)
    np.testing.assert_allclose(x, b / diagonal)
    far = linear_solve(lambda v: 2 * v, B, initial=np.array([1e200, 0]))
    assert far.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("of_b", "of_loss"), [(1e-170, 1), (1e170, 1e-170), (1, 1e170)])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_implicit_gradients_at_any_scale(of_b, of_loss, is_absolute):
    a, b = matrix("cg"), tg.tensor(random(N) * of_b, requires_grad=True)
    x = solve(dense(a), b, **{"tolerance": 1e-9 * of_b} if is_absolute else {}).solution
    found = grad(x, b, grad_output=tg.tensor(np.full(N, float(of_loss))))
    np.testing.assert_allclose(found.to_numpy() / of_loss, np.linalg.solve(a, np.ones(N)), 1e-6)


def test_norms_and_products_that_fit(monkeypatch):
    monkeypatch.delenv("TIGA_TENSOR_BACKEND")
    for scale in (1, 1e-170, 1e170, 3e307, 5e-324):
        x = tg.tensor(np.array([3.0, -4]) * scale, requires_grad=True)
        assert vector_norm(x).item() == pytest.approx(5 * scale, rel=1e-15, abs=0)
        if scale > 1e-300:
            np.testing.assert_allclose(grad(vector_norm(x), x), [0.6, -0.8])
    assert vector_norm(tg.tensor(np.array([1, np.inf]))).item() == math.inf
    assert vector_norm(tg.zeros(0)).item() == 0
    for a, b, product in [
        ([1e170, 1e170, 1], [1e170, -1e170, 2], 2),
        ([1e308, 1e308, -1e308], [1, 1, 1], 1e308),
        ([1e200, 1e-200, 0], [1e-200, 1e200, 0], 2),
        ([math.inf, 1, 1], [1, 1, 1], math.inf),
    ]:
        x, y = (tg.tensor(np.array(v, np.float64), requires_grad=True) for v in (a, b))
        assert dot(x, y).item() == pytest.approx(product)
        assert grad(dot(x, y), x).tolist() == b
