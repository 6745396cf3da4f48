import numpy as np
import pytest
from scipy.spatial.distance import cdist

import tiga as tg
from examples import fem_poisson, fem_poisson_2d, recover_coefficient, solvers
from examples import meshfree_linear_solve as meshfree

pytestmark = pytest.mark.usefixtures("oracle")


def test_poisson_in_one_dimension_meets_its_closed_form():
    assert fem_poisson.main(40) < 1e-4


def test_the_error_in_two_dimensions_falls_at_second_order():
    assert fem_poisson_2d.main((8, 16, 32)) == pytest.approx([2, 2], abs=0.05)


def test_the_gradient_for_each_triangle_equals_a_finite_difference():
    points, triangles = fem_poisson_2d.mesh(4)
    start, step = np.random.default_rng(0).random((2, len(triangles))) * [[1], [1e-5]] + [[1], [0]]

    def energy(conductivity):
        return (fem_poisson_2d.solution(points, triangles, conductivity) ** 2).sum()

    _, slope = tg.autograd.value_and_grad(energy)(tg.tensor(start, requires_grad=True))
    change = (energy(tg.tensor(start + step)) - energy(tg.tensor(start - step))).item() / 2
    assert slope.to_numpy() @ step == pytest.approx(change, rel=1e-4)


def test_the_meshfree_solve_equals_a_dense_one():
    random = np.random.default_rng(0)
    points, values = random.random((200, 2)), random.random(200)
    weights = np.maximum(1 - cdist(points, points) / meshfree.RADIUS, 0)
    a = np.eye(200) + meshfree.STRENGTH * (np.diag(weights.sum(1)) - weights)
    found = meshfree.smoothed(tg.tensor(points), tg.tensor(values))
    np.testing.assert_allclose(found, np.linalg.solve(a, values), atol=1e-7)
    before, after = meshfree.main(300)
    assert after < 0.7 * before


def test_gradient_descent_recovers_the_conductivities():
    np.testing.assert_allclose(recover_coefficient.main(13), recover_coefficient.TRUTH, rtol=0.03)


def test_cg_written_by_hand_is_one_staged_loop():
    assert solvers.main(8) < 1e-9
    x = solvers.conjugate_gradients(lambda v: 2 * v, tg.ones(3), 1e-6, 10_000)
    assert x.mlir().count('"gf_control.while"') == 1
    assert x.tolist() == [0.5] * 3


def test_the_solvers_that_the_example_offers():
    diagonal, b = tg.tensor([1.0, 2.0]), tg.tensor([3.0, 4.0])
    assert (solvers.dot(diagonal, b).item(), solvers.vector_norm(b).item()) == (11, 5)
    for stop in ({"iterations": 2}, {"tolerance": 1e-5, "max_iterations": 9}):
        assert solvers.cg(lambda v: diagonal * v, b, **stop).tolist() == pytest.approx([3, 2])
    x = solvers.richardson(lambda v: diagonal * v, b, iterations=2, relaxation=0.5)
    assert x.tolist() == pytest.approx([2.25, 2])
