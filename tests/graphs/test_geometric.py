import itertools

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import assert_matches_reference, assert_same, normal, program

SKEWED = np.array([[1.0, 0, 0], [1.9, 0.8, 0], [-0.7, 1.1, 0.9]])
CELLS = {"open": None, "box": np.array([1.0, 0.7, 2.0]), "skewed": SKEWED}


def cloud(count, seed=0, dimensions=3):
    return np.random.default_rng(seed).uniform(-1, 1, (count, dimensions))


def grid(side):
    return np.array(list(itertools.product(range(side), repeat=2)), np.float64)


def neighbours(graph):
    offsets, columns = (np.asarray(each) for each in graph.resolve_csr())
    return [columns[begin:end].tolist() for begin, end in itertools.pairwise(offsets)]


def displacements(points, cell=None):
    """Entry (i, j) is from point i to the nearest image of point j."""
    differences = points[None] - points[:, None]
    if cell is None:
        return differences
    lattice = np.diag(cell) if cell.ndim == 1 else cell
    best = differences = differences - np.round(differences @ np.linalg.inv(lattice)) @ lattice
    for shift in itertools.product(range(-3, 4), repeat=len(lattice)):
        moved = differences + shift @ lattice
        best = np.where(((moved**2).sum(-1) < (best**2).sum(-1))[..., None], moved, best)
    return best


def rows_of(adjacency):
    return [np.flatnonzero(row).tolist() for row in adjacency]


def within(points, cutoff, cell=None):
    distances = np.linalg.norm(displacements(points, cell), axis=-1)
    return (distances <= cutoff) & ~np.eye(len(points), dtype=bool)


@pytest.mark.parametrize("cutoff", [0.3, 0.6, 5.0, np.inf])
@pytest.mark.parametrize("cell", CELLS)
def test_radius_edges_and_displacements_equal_brute_force(cell, cutoff):
    points, cell = cloud(40), CELLS[cell]
    graph, expected = tg.Graph.radius(points, cutoff, periodic=cell), within(points, cutoff, cell)
    with tg.execution(memory={"ram": "256KiB"}):
        assert neighbours(graph) == rows_of(expected)
    layer = program(lambda src, dst, edge: edge.displacement * edge.distance[:, None])
    vectors = displacements(points, cell) * expected[..., None]
    np.testing.assert_allclose(
        layer(graph=graph, src={}, dst={}).to_numpy(),
        (vectors * np.linalg.norm(vectors, axis=-1, keepdims=True)).sum(1),
        atol=1e-12,
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("cell", [None, np.array([5.0, 5.0])])
def test_the_cutoff_is_inclusive(cell, dtype):
    graph = tg.Graph.radius(grid(5).astype(dtype), 2, periodic=cell)
    assert neighbours(graph) == rows_of(within(grid(5), 2, cell))


def test_self_loops_and_coinciding_points():
    points = torch.zeros(2, 3, dtype=torch.float64, requires_grad=True)
    assert neighbours(tg.Graph.radius(points, 1)) == [[1], [0]]
    graph = tg.Graph.radius(points, 1, exclude_self=False)
    assert neighbours(graph) == [[0, 1], [0, 1]]
    program(lambda src, dst, edge: edge.distance)(graph=graph, src={}, dst={}).sum().backward()
    assert not points.grad.any()


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("cell", CELLS)
def test_too_few_points_for_an_edge(cell, count):
    graph = tg.Graph.radius(cloud(count), 1.0, periodic=CELLS[cell])
    result = program(lambda src, dst, edge: edge.distance)(graph=graph, src={}, dst={})
    assert result.tolist() == [0] * count


@pytest.mark.parametrize("library", [torch.from_numpy, tg.from_numpy])
def test_metric_and_select(library):
    points, kinds = cloud(50), np.arange(50) % 3
    graph = tg.Graph.radius(
        library(points),
        0.9,
        fields={"kind": library(kinds)},
        metric=lambda src, dst, edge: abs(edge.displacement).sum(-1),
        select=lambda src, dst, edge: (src.kind != dst.kind) & (edge.distance > 0.3),
    )
    manhattan = abs(displacements(points)).sum(-1)
    expected = (manhattan <= 0.9) & (manhattan > 0.3) & (kinds != kinds[:, None])
    assert neighbours(graph) == rows_of(expected)
    result = program(lambda src, dst, edge: edge.distance)(graph=graph, src={}, dst={})
    np.testing.assert_allclose(np.asarray(result), (manhattan * expected).sum(1))


def test_a_metric_in_torch_may_have_parameters_and_native_fields():
    points, scale = normal(30, 3), normal(3, seed=1)

    def cosine(src, dst, edge):
        return 1 - torch.cosine_similarity(src.position * scale, dst.position * scale, dim=-1)

    graph = tg.Graph.radius(points, 0.5, metric=cosine)
    layer = program(lambda src, dst, edge: edge.distance * src.x)
    call = {"graph": graph, "src": {"x": tg.ones(30, dtype=tg.float64)}, "dst": {}}
    assert_matches_reference(layer, [points, scale], **call)


@pytest.mark.parametrize("k", [1, 4, 9, 48])
@pytest.mark.parametrize(
    "points", [cloud(49), grid(7), np.zeros((49, 2))], ids=["cloud", "grid", "dot"]
)
def test_knn_is_nearest_first_with_ties_to_the_lower_index(points, k):
    squares = (displacements(points) ** 2).sum(-1)
    with_self = np.argsort(squares, kind="stable")[:, :k]
    without = np.argsort(squares + np.diag([np.inf] * 49), kind="stable")[:, :k]
    with tg.execution(memory={"ram": "256KiB"}):
        assert neighbours(tg.Graph.knn(points, k)) == without.tolist()
        assert neighbours(tg.Graph.knn(points, k, exclude_self=False)) == with_self.tolist()


def test_knn_among_candidates_is_differentiable_in_both():
    points, candidates = normal(9, 3), normal(20, 3, seed=1)
    graph = tg.Graph.knn(points, 3, candidates=candidates)
    nearest = torch.cdist(points, candidates).topk(3, largest=False)
    assert neighbours(graph) == nearest.indices.tolist()
    result = program(lambda src, dst, edge: edge.distance)(graph=graph, src={}, dst={})
    assert_same(result, nearest.values.sum(1), [points, candidates])


@pytest.mark.parametrize("cell", ["box", "skewed"])
def test_gradcheck_of_positions_and_cell(cell):
    layer = program(lambda src, dst, edge: edge.displacement * edge.distance[:, None])

    def forces(points, periodic):
        return layer(graph=tg.Graph.radius(points, 0.5, periodic=periodic), src={}, dst={})

    inputs = [torch.tensor(each, requires_grad=True) for each in (cloud(12), CELLS[cell])]
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(forces, inputs, fast_mode=True)
    graph = tg.Graph.radius(inputs[0], 0.5, periodic=inputs[1])
    assert_matches_reference(layer, inputs, graph=graph, src={}, dst={})


def test_native_positions_get_a_native_gradient():
    layer, points = program(lambda src, dst, edge: edge.distance), normal(20, 3)
    layer(graph=tg.Graph.radius(points, 1.5), src={}, dst={}).sum().backward()
    native = tg.tensor(points.tolist(), dtype=tg.float64, requires_grad=True)
    energy = layer(graph=tg.Graph.radius(native, 1.5), src={}, dst={}).sum()
    np.testing.assert_allclose(tg.autograd.grad(energy, native).to_numpy(), points.grad)


@pytest.mark.parametrize("library", [torch.from_numpy, np.asarray])
def test_edges_follow_positions_that_change_in_place(library):
    points = library(np.array([[0.0], [1.0], [5.0]]))
    radius, knn = tg.Graph.radius(points, 1.5), tg.Graph.knn(points, 1)
    assert radius.num_edges is None
    assert (neighbours(radius), neighbours(knn)) == ([[1], [0], []], [[1], [0], [1]])
    assert radius.relation is radius.relation
    points[1] = 4.0
    assert (neighbours(radius), neighbours(knn)) == ([[], [2], [1]], [[1], [2], [1]])


def test_edges_follow_changes_that_torch_does_not_count():
    points = torch.tensor([[0.0], [1.0], [5.0]])
    graph = tg.Graph.radius(points, 1.5)
    assert neighbours(graph) == [[1], [0], []]
    points.data[1] = 4.0
    assert neighbours(graph) == [[], [2], [1]]


def test_the_edges_may_exceed_the_budget():
    points = cloud(1500)
    with tg.execution(memory={"ram": "1MiB"}) as run:
        degrees = tg.Graph.radius(points, 0.9).in_degree().to_numpy()
    np.testing.assert_array_equal(degrees, within(points, 0.9).sum(1))
    assert run.memory_report()["peak_bytes"]["ram"] <= 1 << 20 < 4 * degrees.sum()


def searched(**options):
    return neighbours(tg.Graph.radius(cloud(4), 9.0, **options))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: tg.Graph.radius(np.ones((3, 2), np.int64), 1), TypeError, "must be floats"),
        (lambda: tg.Graph.radius(np.ones(3), 1), ValueError, r"\(points, dimensions\), not \(3,\)"),
        (lambda: tg.Graph.radius(cloud(3), 0), ValueError, "cutoff must be a positive"),
        (lambda: neighbours(tg.Graph.radius(cloud(3) * np.nan, 1)), ValueError, "finite"),
        (lambda: searched(metric="cosine"), TypeError, "metric is a function"),
        (lambda: searched(periodic=[1, 1]), ValueError, r"needs \(3,\) or \(3, 3\)"),
        (lambda: searched(periodic=np.ones((3, 3))), ValueError, "independent"),
        (lambda: searched(fields={"kind": np.ones(5)}), ValueError, "'kind' needs one row"),
        (lambda: searched(select=lambda s, d, e: e.distance), TypeError, "must return bool"),
        (lambda: searched(metric=lambda s, d, e: s.position), ValueError, "one value a pair"),
        (lambda: tg.Graph.knn(cloud(3), 3), ValueError, "only 2 candidates"),
        (lambda: tg.Graph.knn(cloud(3), 0), ValueError, "k must be a positive"),
        (lambda: tg.Graph.knn(cloud(3), 1, candidates=grid(2)), ValueError, "do not match"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
