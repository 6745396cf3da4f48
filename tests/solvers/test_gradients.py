import numpy as np
import pytest
import torch

import tiga as tg
from tests.solvers.support import FREE, N, Product, dense, graph_of, keep_free, matrix, random
from tiga.autograd import grad
from tiga.solvers import ConvergenceError, linear_solve, solve

pytestmark = pytest.mark.usefixtures("oracle")


def learned(array):
    return tg.tensor(array, requires_grad=True)


class Problem:
    """A constrained system in which everything has a gradient."""

    def __init__(self, method, dtype=np.float64):
        self.method, self.pattern = method, torch.from_numpy(matrix(method, dtype) != 0)
        self.graph, values = graph_of(matrix(method, dtype))
        diagonal = np.linspace(0, 1, N).astype(dtype) * (1 if method == "cg" else values[1] + 1)
        self.inputs = [
            random(N, dtype),
            random(N, dtype, 3),
            values,
            diagonal,
            np.array(0.2, dtype),
        ]
        self.cotangent = random(N, dtype, 4)

    def ours(self, b, initial, values, diagonal, shift, function=solve, **options):
        return function(
            Product(),
            b,
            method=self.method,
            graph=self.graph,
            field="u",
            dst={"diagonal": diagonal},
            edge={"value": values},
            params={"shift": shift},
            initial=initial,
            projection=keep_free,
            **options or {"rtol": 1e-12},
        )

    def by_elimination(self, b, initial, values, diagonal, shift):
        a = torch.zeros(N, N, dtype=b.dtype).masked_scatter(self.pattern, values)
        free = torch.from_numpy(FREE)
        a = torch.where(free[:, None], a + torch.diag(shift * diagonal), torch.eye(N))
        return torch.linalg.solve(a, torch.where(free, b, initial))

    def expected(self):
        inputs = [torch.tensor(each, requires_grad=True) for each in self.inputs]
        x = self.by_elimination(*inputs)
        return torch.autograd.grad(x, inputs, torch.from_numpy(self.cotangent))


@pytest.mark.parametrize("method", ["cg", "bicgstab", "richardson"])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_implicit_gradients_equal_a_dense_solves(method, dtype):
    problem = Problem(method, dtype)
    inputs = list(map(learned, problem.inputs))
    found = grad(problem.ours(*inputs).solution, inputs, grad_output=tg.tensor(problem.cotangent))
    for ours, theirs in zip(found, problem.expected(), strict=True):
        np.testing.assert_allclose(ours, theirs.resolve_conj(), atol=1e-9)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("bicgstab", {}),
        ("bicgstab", {"function": linear_solve, "iterations": 2}),
        ("cg", {"function": linear_solve, "rtol": 0.05}),
    ],
)
def test_gradients_equal_finite_differences(method, options):
    problem = Problem(method)

    def loss(*inputs):
        result = problem.ours(*inputs, **options)
        return (getattr(result, "solution", result) * problem.cotangent).sum()

    inputs = list(map(learned, problem.inputs))
    steps = [1e-6 * random(x.size, seed=5).reshape(x.shape) for x in problem.inputs]
    ends = [
        loss(*(tg.tensor(x + sign * h) for x, h in zip(problem.inputs, steps, strict=True))).item()
        for sign in (1, -1)
    ]
    change = sum(np.vdot(g, h) for g, h in zip(grad(loss(*inputs), inputs), steps, strict=True))
    assert change == pytest.approx((ends[0] - ends[1]) / 2, rel=1e-5)


def test_torch_tensors_get_torch_results_and_gradients():
    problem = Problem("bicgstab")
    inputs = [torch.tensor(each, requires_grad=True) for each in problem.inputs]
    result = problem.ours(*inputs)
    assert result.converged and not result.residual_norm.requires_grad
    torch.testing.assert_close(result.solution, problem.by_elimination(*inputs))
    found = torch.autograd.grad(result.solution, inputs, torch.from_numpy(problem.cotangent))
    torch.testing.assert_close(found, problem.expected())


def test_functions_may_be_written_in_torch_if_the_rhs_is_torchs():
    a, b = (torch.tensor(each, requires_grad=True) for each in (matrix("bicgstab"), random(N)))
    diagonal = a.diagonal()
    x = solve(lambda v: a @ v, b, method="bicgstab", preconditioner=lambda r: r.div(diagonal))[0]
    ours, theirs = (torch.autograd.grad(y.sum(), (a, b)) for y in (x, torch.linalg.solve(a, b)))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("form", ["closure", "jit", "program's result"])
def test_torch_gradients_pass_through_calls_and_programs(form):
    (graph, values), product = graph_of(matrix("cg")), Product()
    b, w = (torch.tensor(each, requires_grad=True) for each in (random(N), values))

    def apply(v):
        return product(graph, {"u": v}, {}, {"value": w})

    def solved(v):
        return solve(product, v, graph=graph, field="u", edge={"value": w}).solution

    @tg.jit
    def in_a_loop():
        x = apply(apply(b))
        for _ in range(1):
            x = solved(x)
        return solved(x)

    forms = {
        "closure": lambda: solve(apply, apply(b)).solution,
        "jit": lambda: in_a_loop().materialize(),
        "program's result": lambda: solved(tg.program(apply)(b)),
    }
    db, dw = torch.autograd.grad(forms[form]().sum(), (b, w))  # each form is the identity
    np.testing.assert_allclose(db, 1, atol=1e-6)
    np.testing.assert_allclose(dw, 0, atol=1e-6)


def test_second_derivatives():
    a, b, t = matrix("bicgstab"), random(N), learned(np.array(0.3))
    x = solve(lambda v: dense(a)(v) + t * v, b, method="bicgstab", tolerance=1e-12).solution
    cube = np.linalg.matrix_power(a + 0.3 * np.eye(N), -3)
    assert grad(grad(x.sum(), t), t).item() == pytest.approx(2 * (cube @ b).sum())


def test_a_small_cotangent_is_not_lost_under_an_absolute_tolerance():
    a, b = matrix("cg"), learned(random(N))
    x = solve(dense(a), b, tolerance=1e-9).solution
    expected = np.linalg.solve(a, np.full(N, 1e-12))
    np.testing.assert_allclose(grad(1e-12 * x.sum(), b), expected, rtol=1e-6)


def test_the_adjoint_transposes_the_preconditioner_or_takes_its_own():
    a, b = matrix("bicgstab"), learned(random(N))
    inverse, options = np.linalg.inv(a), {"method": "richardson", "max_iterations": 1}

    def gradient(**more):
        x = solve(dense(a), b, preconditioner=dense(inverse), **options, **more).solution
        return grad(x.sum(), b).to_numpy()

    np.testing.assert_allclose(gradient(), inverse.sum(0))
    with pytest.raises(ConvergenceError, match="the adjoint solve did not converge"):
        gradient(adjoint_preconditioner=lambda r: r)
    assert gradient(adjoint_preconditioner=lambda r: r, adjoint_rtol=0.9).tolist() == [1] * N


def test_an_unconverged_solve_has_no_gradient():
    b = learned(random(N))
    result = solve(dense(matrix("cg")), b, max_iterations=1)
    with pytest.raises(ConvergenceError, match="the solve did not converge"):
        grad(result.solution.sum(), b).realize()
    assert not result.converged
    with pytest.raises(ConvergenceError, match="the solve did not converge"):
        grad(result.solution.sum(), b)


def test_an_operator_without_an_adjoint_is_refused():
    b = learned(random(N))
    with pytest.raises(ValueError, match="no adjoint"):
        grad(solve(lambda v: 2 * v.detach(), b).solution.sum(), b)


def test_the_ir_has_one_operation_with_its_operator_and_contract():
    problem = Problem("cg")
    inputs = list(map(learned, problem.inputs))
    x = problem.ours(*inputs, rtol=0.25, max_iterations=77, adjoint_rtol=0.125).solution
    text = x.mlir(verify=True)
    assert text.count('"gf_linalg.solve"') == 1 and "gf_control" not in text
    retained = text.partition('"gf_linalg.solve"')[2]
    for part in ('"gf.message"', 'method = "cg"', "max_iterations = 77", "rtol = ", "adjoint_rtol"):
        assert part in retained
    assert grad(x.sum(), inputs[0]).mlir(verify=True).count('"gf_linalg.solve"') == 2
