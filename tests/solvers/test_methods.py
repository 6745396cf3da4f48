import itertools

import numpy as np
import pytest
import scipy.io
import scipy.sparse.linalg
import torch

import tiga as tg
from tests.solvers.support import (
    FREE,
    N,
    Product,
    dense,
    keep_free,
    matrix,
    operands,
    random,
)
from tiga.solvers import dot, linear_solve, solve, vector_norm

METHODS = ["cg", "bicgstab", "richardson"]


@pytest.mark.parametrize(("method", "dtype"), [("bicgstab", np.complex128), ("cg", np.float64)])
def test_compiled_solves_equal_a_dense_one(method, dtype):
    a, b = matrix(method, dtype), random(N, dtype)
    result = solve(Product(), b, method=method, rtol=1e-10, **operands(a))
    assert result.converged
    np.testing.assert_allclose(result.solution, np.linalg.solve(a, b), atol=1e-8)
    true = np.linalg.norm(b - a @ result.solution.to_numpy())
    assert result.residual_norm.item() == pytest.approx(true, rel=1e-3, abs=1e-14)


@pytest.mark.parametrize("method", ["cg", "bicgstab"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_each_step_is_scipys(oracle, method, dtype):
    a, b, x0 = matrix(method, dtype), random(N, dtype), random(N, dtype, 3)
    scale = np.linspace(1, 2, N).astype(dtype)
    options = {"method": method, "initial": x0, "preconditioner": lambda r: r * scale}
    ours = linear_solve(Product(), b, iterations=3, **options, **operands(a))
    theirs, _ = getattr(scipy.sparse.linalg, method)(a, b, x0, maxiter=3, M=np.diag(scale))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert ours.dtype.dtype == dtype


def test_a_step_of_cg_is_three_passes_and_two_scalar_kernels(oracle):
    x = linear_solve(Product(), random(N), iterations=9, **operands(matrix("cg"))).realize()
    steps = x.execution["steps"]
    assert steps[steps.index("repeat") + 1 :] == ("kernel",) * 5


def test_richardson_with_a_diagonal_is_damped_jacobi(oracle):
    a, b, x = matrix("richardson"), random(N), np.zeros(N)
    for _ in range(4):
        x += 0.7 * (b - a @ x) / a.diagonal()
    options = {"relaxation": 0.7, "preconditioner": lambda r: r / a.diagonal()}
    np.testing.assert_allclose(
        linear_solve(dense(a), b, method="richardson", iterations=4, **options), x
    )


@pytest.mark.parametrize("method", METHODS)
def test_constrained_unknowns_keep_their_values(oracle, method):
    a, b, x0 = matrix(method), random(N), random(N, seed=3)
    expected = x0.copy()
    expected[FREE] = np.linalg.solve(a[FREE][:, FREE], (b - a[:, ~FREE] @ x0[~FREE])[FREE])
    mixing = dense(np.linalg.inv(a + np.eye(N) / 4))
    options = {"method": method, "initial": x0, "projection": keep_free, "preconditioner": mixing}
    result = solve(dense(a), b, **options)
    assert result.converged
    for x in (result.solution, linear_solve(dense(a), b, **options)):
        np.testing.assert_allclose(x, expected, atol=1e-6)
        np.testing.assert_array_equal(x.to_numpy()[~FREE], x0[~FREE])


def test_it_stops_at_the_first_step_within_the_looser_tolerance(oracle):
    b = tg.full(4, 4.0)  # of length 8, and each step halves the residual
    for options, steps in [
        ({"tolerance": 1.0}, 3),
        ({"rtol": 1 / 64}, 6),
        ({"tolerance": 0.3, "rtol": 1 / 64}, 5),
        ({"tolerance": 1.0, "iterations": 7}, 7),
        ({"tolerance": 1.0, "max_iterations": 2}, 2),
    ]:
        result = solve(lambda v: v / 2, b, method="richardson", **options)
        assert (result.iterations.item(), result.residual_norm.item()) == (steps, 8 / 2**steps)
        assert bool(result.converged) == (steps != 2)


@pytest.fixture(scope="module")
def bus(public_data):
    return scipy.io.mmread(public_data / "matrices" / "1138_bus.mtx", spmatrix=False).tocsr()


def test_iteration_counts_on_a_power_network(bus):
    b, diagonal = bus @ np.ones(1138), bus.diagonal()
    for preconditioner, expected in [(None, 2160), (lambda r: r / diagonal, 935)]:
        result = solve(Product(), b, rtol=1e-8, preconditioner=preconditioner, **operands(bus))
        assert result.converged
        assert result.iterations.item() == pytest.approx(expected, rel=0.1)
        np.testing.assert_allclose(result.solution, 1, atol=1e-5)


def test_a_paged_graph_and_vectors_that_do_not_fit(tmp_path):
    rows = 60_000
    a = scipy.sparse.diags_array([-1.0, 9.0, -1.0], offsets=[-1, 0, 1], shape=(rows, rows))
    given, b = operands(a), random(rows)
    tg.save(given["graph"], tmp_path / "a.gfg", fields={"edge": given["edge"]})
    with tg.execution(memory={"ram": "1 MiB"}, spill_dir=tmp_path, eviction="lru") as run:
        graph = tg.load(tmp_path / "a.gfg")
        result = solve(Product(), b, graph=graph, field="u", edge=graph.fields("edge"), rtol=1e-10)
        np.testing.assert_allclose(a @ result.solution.to_numpy(), b, atol=1e-8)
        assert run.memory_report()["peak_bytes"]["nvme"] > 0
        assert run.memory_report()["peak_bytes"]["ram"] <= 1 << 20


@pytest.mark.parametrize("method", METHODS)
def test_a_zero_rhs_gives_zero(oracle, method):
    a, b = dense(matrix(method)), np.zeros(N)
    for initial in (None, random(N)):
        result = solve(a, b, method=method, initial=initial)
        assert result.converged and result.iterations.item() == 0
        assert result.solution.tolist() == [0] * N
    assert linear_solve(a, b, method=method, iterations=3).tolist() == [0] * N


@pytest.mark.parametrize("method", ["cg", "bicgstab"])
def test_steps_after_convergence_do_no_harm(oracle, method):
    b = tg.tensor([1.0, 2.0, 3.0], requires_grad=True)
    x = linear_solve(lambda v: 2 * v, b, method=method, iterations=4)
    assert x.tolist() == [0.5, 1, 1.5]
    np.testing.assert_allclose(tg.autograd.grad(x.sum(), b), 0.5, rtol=1e-6)


@pytest.mark.parametrize("method", ["cg", "bicgstab"])
@pytest.mark.parametrize("a", [np.zeros((2, 2)), np.array([[0.0, 1], [1, 0]])])
def test_a_breakdown_stops_unconverged(oracle, method, a):
    result = solve(dense(a), np.array([1.0, 0]), method=method)
    assert not result.converged
    assert (result.solution.tolist(), result.iterations.item()) == ([0, 0], 1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_stops_unconverged(oracle, method, bad):
    spoilt = np.array([1, bad])
    for scale, b in [(spoilt, np.ones(2)), (np.ones(2), spoilt)]:
        result = solve(lambda v, scale=scale: scale * v, b, method=method)
        assert not result.converged and result.iterations.item() <= 1
        assert not np.isfinite(result.residual_norm.item())


def test_a_solve_inside_a_staged_loop(oracle):
    a, x = matrix("cg"), tg.tensor(random(N), requires_grad=True)
    last = tg.repeat(x, lambda x: solve(dense(a), x, rtol=1e-12).solution, iterations=3)
    inverse = np.linalg.matrix_power(a, -3)
    np.testing.assert_allclose(last, inverse @ x.to_numpy())
    np.testing.assert_allclose(tg.autograd.grad(last.sum(), x), inverse.sum(0))


def test_dot_and_norm(oracle):
    a, b = random((3, 2), np.complex64), random((3, 2), np.complex64, 1)
    product, length = dot(tg.tensor(a), tg.tensor(b)), vector_norm(tg.tensor(a))
    assert (product.dtype, length.dtype) == (tg.complex64, tg.float32)
    assert product.item() == pytest.approx(np.vdot(a, b), rel=1e-6)
    assert length.item() == pytest.approx(np.linalg.norm(a))
    zero = tg.zeros(2, requires_grad=True)
    assert tg.autograd.grad(vector_norm(zero), zero).tolist() == [0, 0]
    with pytest.raises(ValueError, match="one shape"):
        dot(zero, tg.ones(1))
    with pytest.raises(TypeError, match="Tensor"):
        vector_norm(torch.ones(2))


GOOD = {"operator": Product(), "rhs": tg.ones(2, dtype=tg.float64), **operands(np.eye(2))}
CALLABLE = {"field": None, "edge": None}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"method": "gmres"}, ValueError, "cg, bicgstab, richardson"),
        ({"iterations": 3, "max_iterations": 3}, ValueError, "not both"),
        ({"iterations": 3, "tolerance": 1.0}, ValueError, "fixed count"),
        ({"iterations": -1}, ValueError, "at least 0"),
        ({"max_iterations": 2.0}, TypeError, "integer"),
        ({"rtol": -1}, ValueError, "rtol must be at least 0"),
        ({"tolerance": np.nan}, ValueError, "finite"),
        ({"tolerance": "1e-6"}, TypeError, "real number"),
        ({"relaxation": 0.5}, ValueError, "richardson"),
        ({"relaxation": 0, "method": "richardson"}, ValueError, "nothing"),
        ({"rhs": [1.0, 2.0]}, TypeError, "rhs must be"),
        ({"rhs": tg.arange(2)}, TypeError, "float or complex"),
        ({"rhs": tg.ones(3, dtype=tg.float64)}, ValueError, "'u'"),
        ({"rhs": tg.ones(2)}, ValueError, "operator is a float64.*\n.*support.py.*line"),
        ({"initial": tg.ones(2)}, ValueError, "initial is a float32"),
        ({"graph": None}, TypeError, "needs graph"),
        ({"field": None}, TypeError, "field"),
        ({"dst": {"u": np.ones(2)}}, ValueError, "is the unknown"),
        ({"params": {"typo": 1}}, TypeError, "typo"),
        (operands(np.ones((2, 3))), ValueError, "as many sources"),
        ({"operator": lambda v: v}, TypeError, "field, edge can only go with"),
        ({"operator": np.eye(2), **CALLABLE}, TypeError, "function of one tensor"),
        (
            {"operator": lambda v: v[:1], **CALLABLE},
            ValueError,
            r"shape \(1,\).*\n.*test_methods.py.*line",
        ),
        ({"preconditioner": tg.ones(2)}, TypeError, "preconditioner must be a function"),
        ({"projection": lambda v: None}, TypeError, "result of the projection"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        linear_solve(**GOOD | changes)


@pytest.mark.parametrize("steps", [{"iterations": 30}, {"rtol": 1e-10}])
def test_random_draws_elsewhere_in_the_process_do_not_disturb_a_solve(monkeypatch, steps):
    a, b = matrix("cg"), random(N)
    monkeypatch.setattr("random.getstate", itertools.count().__next__)
    found = linear_solve(Product(), b, **steps, **operands(a))
    np.testing.assert_allclose(found, np.linalg.solve(a, b), atol=1e-8)
