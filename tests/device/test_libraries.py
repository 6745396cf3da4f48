import numpy as np

import tiga as tg
import tiga.language as tl


def test_a_solve_and_its_gradient_stay_on_the_device(card):
    diagonal = tg.tensor([1.0, 2.0, 4.0], device="cuda")
    b = tg.tensor([3.0, 2.0, 1.0], device="cuda", requires_grad=True)
    result = tg.solvers.solve(lambda v: diagonal * v, b)
    gradient = tg.autograd.grad(result.solution.sum(), b)
    assert result.converged and result.solution.device == gradient.device == b.device
    np.testing.assert_allclose(result.solution, [3, 1, 0.25], rtol=1e-5)
    np.testing.assert_allclose(gradient, [1, 0.5, 0.25], rtol=1e-5)


def test_tiles_move_between_the_host_and_the_device(card):
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    tile, out = tg.empty((2, 3), device="cuda"), tg.zeros((3, 5), device="cuda")
    before = out + 1
    for position in np.ndindex(2, 2):
        tl.load_tile(tile, x, position)
        tl.store_tile(out, tile + 1, position)
    np.testing.assert_array_equal(out + 1, x + 2)
    np.testing.assert_array_equal(tl.make_tensor(out, [5, 3], [1, 5]) + 1, x.T + 2)
    np.testing.assert_array_equal(before, 1)


def test_pagerank_with_weights_and_preferences_from_the_host(card):
    graph, options = tg.Graph.regular(5, 3), {"personalization": {1: 2, 4: 1}, "iterations": 3}
    ranks = tg.algorithms.pagerank(graph.to("cuda"), weight=np.arange(15.0), **options)
    expected = tg.algorithms.pagerank(graph, weight=np.arange(15.0), **options)
    assert ranks.device != expected.device
    np.testing.assert_allclose(ranks, expected, rtol=1e-6)


def test_algorithms_in_c_leave_their_results_on_the_device(card):
    clique = tg.Graph.dense(5, device="cuda")
    for name, value in [("triangles", 6), ("clustering", 1), ("core_number", 4)]:
        result = getattr(tg.algorithms, name)(clique)
        assert result.device == clique.device and result.tolist() == [value] * 5


def test_searches_and_strong_components(card):
    graph, weights = tg.Graph.regular(12, 2), np.arange(24.0)
    for run in (
        lambda g: tg.algorithms.bfs(g, 3),
        lambda g: tg.algorithms.shortest_paths(g, 3, weight=weights),
        lambda g: tg.traverse(lambda src, *_: src.value, g, np.arange(12), [4, 9], rounds=2),
        tg.algorithms.strongly_connected_components,
    ):
        found, expected = run(graph.to("cuda")), run(graph)
        assert found.device != expected.device
        np.testing.assert_array_equal(found, expected)


def test_communities_and_degrees_of_a_graph_on_the_device(card):
    ring = tg.Graph.from_coo(np.array([3, 0, 1, 2]), np.arange(4)).to("cuda")
    weights = tg.tensor([9.0, 1.0, 9.0, 1.0], device="cuda")
    labels = tg.algorithms.louvain(ring, weight=weights)
    assert (labels.device, labels.tolist()) == (ring.device, [0, 1, 1, 0])
    assert tg.algorithms.label_propagation(ring, iterations=1).tolist() == [1, 0, 1, 0]
    assert tg.algorithms.degree(ring, weight=weights).tolist() == [10] * 4
