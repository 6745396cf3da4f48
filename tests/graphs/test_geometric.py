import array
import copy
import itertools
import pickle
import types
from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree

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


def displacements(points):
    """Entry (i, j) is from point i to point j."""
    return points[None] - points[:, None]


def images(points, cell):
    """Entry (i, j, s) is from point i to an image of point j. The middle one is not shifted."""
    differences = displacements(points)[:, :, None]
    if cell is None:
        return differences
    lattice = np.diag(cell) if cell.ndim == 1 else cell
    reach = np.ceil(2 * abs(np.linalg.inv(lattice)).sum(0)).astype(int)  # for lengths up to 2
    shifts = np.array(list(itertools.product(*(range(-n, n + 1) for n in reach))))
    return differences - (np.round(differences @ np.linalg.inv(lattice)) + shifts) @ lattice


def rows_of(adjacency):
    """A source comes once for each of its images."""
    return [np.nonzero(row)[0].tolist() for row in adjacency]


def within(points, cutoff, cell=None, order=2):
    near = np.linalg.norm(images(points, cell), order, axis=-1) <= cutoff
    near[range(len(points)), range(len(points)), near.shape[2] // 2] = False
    return near


def assert_has_images(graph, vectors, expected):
    """The sum of a nonlinear function over each row tells its displacements from any others."""
    assert neighbours(graph) == rows_of(expected)
    layer = program(lambda src, dst, edge: (edge.displacement + edge.distance[:, None]) ** 3)
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    sums = ((vectors + lengths) ** 3 * expected[..., None]).sum((1, 2))
    np.testing.assert_allclose(layer(graph=graph, src={}, dst={}), sums, atol=1e-9)


@pytest.mark.parametrize("cutoff", [0.3, 0.6, 1.3])
@pytest.mark.parametrize("cell", CELLS)
def test_radius_edges_and_displacements_equal_brute_force(cell, cutoff):
    points, cell = cloud(20), CELLS[cell]
    points[0] += 1000 * (cell is not None)
    graph = tg.Graph.radius(points, cutoff, periodic=cell)
    with tg.execution(memory={"ram": "256KiB"}):
        assert graph.relation
    assert_has_images(graph, images(points, cell), within(points, cutoff, cell))


def test_an_infinite_cutoff_joins_all_points_unless_they_repeat():
    assert neighbours(tg.Graph.radius(cloud(3) * 1e308, np.inf)) == [[1, 2], [0, 2], [0, 1]]
    for cutoff in (1e6, np.inf):
        with pytest.raises(ValueError, match="periodic cells, and each image"):
            neighbours(tg.Graph.radius(cloud(3), cutoff, periodic=[1, 1, 1]))


@pytest.mark.parametrize("scale", [1, 1e-170, 1e170])
def test_the_shells_of_a_crystal_are_the_same_in_any_cell(scale):
    faces = np.array([[0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0.5, 0.5]]) * scale
    sheared = np.array([[1, 0, 0], [40, 1, 0], [-7, 300, 1]]) @ faces
    cube = np.vstack([[0, 0, 0], faces]), [scale] * 3
    for points, cell in (cube, (faces[:1] / 3, faces), (faces[:1] * 50, sheared)):
        for cutoff, count in [(0.7, 0), (0.75, 12), (1.1, 18), (1.3, 42), (1.5, 54)]:
            for exclude_self in (True, False):
                options = {"periodic": cell, "exclude_self": exclude_self}
                degrees = tg.Graph.radius(points, cutoff * scale, **options).in_degree()
                assert set(degrees.tolist()) == {count + (not exclude_self)}


@pytest.mark.parametrize("order", [1, np.inf])
@pytest.mark.parametrize("cell", ["box", "skewed"])
def test_a_metric_is_asked_about_every_image(cell, order):
    def metric(src, dst, edge):
        return torch.linalg.vector_norm(edge.displacement, order, dim=-1)

    points, cell = cloud(8), CELLS[cell]
    graph = tg.Graph.radius(torch.from_numpy(points), 1.05, periodic=cell, metric=metric)
    assert neighbours(graph) == rows_of(within(points, 1.05, cell, order))


def test_a_metric_that_cannot_tell_images_apart():
    points = torch.tensor([[0.1], [0.9], [5.0]])
    radius = partial(tg.Graph.radius, points, 1, periodic=[1.0])
    graph = radius(metric=lambda src, dst, edge: (src.position - dst.position).abs().sum(-1))
    assert neighbours(graph) == [[1], [0], []]
    result = program(lambda src, dst, edge: edge.displacement)(graph=graph, src={}, dst={})
    np.testing.assert_allclose(result[:, 0], [-0.2, 0.2, 0], atol=1e-6)
    with pytest.raises(ValueError, match="must grow with the displacement"):
        neighbours(radius(metric=lambda src, dst, edge: edge.displacement[:, 0]))


def awkward(kind, count, dimensions):
    random, points = np.random.default_rng(1), cloud(count, 2, dimensions)
    if kind == "outliers":
        points[::500] *= 1e12
    if kind == "repeated":
        points[::2] = points[random.integers(30, size=len(points[::2]))]
    return points**5 if kind == "clustered" else points


@pytest.mark.parametrize("budget", ["2MiB", "1GiB"])
@pytest.mark.parametrize(
    ("kind", "dimensions", "cutoff"),
    [("even", 1, 0.002), ("clustered", 2, 0.001), ("outliers", 3, 0.15), ("repeated", 5, 0.4)],
)
def test_many_points_on_several_threads_equal_scipy(kind, dimensions, cutoff, budget, monkeypatch):
    monkeypatch.setenv("TIGA_NUM_THREADS", "3")
    points = awkward(kind, 8200, dimensions)
    tree, queries = cKDTree(points), points[:1500] + 0.01
    with tg.execution(memory={"ram": budget}) as run:
        found = neighbours(tg.Graph.radius(points, cutoff, exclude_self=False))
        own = np.array(neighbours(tg.Graph.knn(points, 5, exclude_self=False)))
        others = np.array(neighbours(tg.Graph.knn(queries, 150, candidates=points)))
    assert run.memory_report()["live_bytes"]["ram"] == 0
    assert found == tree.query_ball_point(points, cutoff, return_sorted=True).tolist()
    for asking, chosen in ((points, own), (queries, others)):
        distances = np.linalg.norm(points[chosen] - asking[:, None], axis=-1)
        np.testing.assert_allclose(distances, tree.query(asking, chosen.shape[1])[0], 1e-12)


def test_a_periodic_box_equals_scipy():
    points, box = (cloud(3000) + 1) / 2 * CELLS["box"], CELLS["box"]
    expected = cKDTree(points, boxsize=box).query_ball_point(points, 0.12, return_sorted=True)
    graph = tg.Graph.radius(points - 3 * box, 0.12, periodic=box, exclude_self=False)
    assert neighbours(graph) == expected.tolist()


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f8", 2.0**-600), ("f8", 2.0**600), ("f4", 2.0**-90), ("f4", 2.0**90), ("f2", 2.0**9)],
)
def test_squares_neither_overflow_nor_underflow(dtype, scale):
    points = cloud(40).astype(dtype)
    scaled, layer = points * scale, program(lambda src, dst, edge: edge.distance, tg.max())
    for build in (lambda x, unit: tg.Graph.radius(x, 1.5 * unit), lambda x, _: tg.Graph.knn(x, 3)):
        assert neighbours(build(scaled, scale)) == neighbours(build(points, 1))
    results = []
    for x in (torch.tensor(points, requires_grad=True), torch.tensor(scaled, requires_grad=True)):
        farthest = layer(graph=tg.Graph.knn(x, 3), src={}, dst={})
        results.append((farthest, *torch.autograd.grad(farthest, x, torch.ones_like(farthest))))
    (distance, slope), (scaled_distance, scaled_slope) = results
    tolerance = {"rtol": 0, "atol": 16 * np.finfo(dtype).eps}
    torch.testing.assert_close(scaled_distance / scale, distance, **tolerance)
    torch.testing.assert_close(scaled_slope, slope, **tolerance)


def test_knn_of_points_at_very_different_scales():
    points = np.array([[1e200], [0], [3e-200], [4e-200], [4e200], [1.0]])
    assert neighbours(tg.Graph.knn(points, 1)) == [[1], [2], [3], [2], [0], [1]]


def test_the_points_own_precision_decides_at_the_cutoff():
    points = (grid(12) / 10).astype(np.float32)
    for cutoff in (0.1, 0.1 * 2**0.5, 0.5):
        assert neighbours(tg.Graph.radius(points, cutoff)) == rows_of(within(points, cutoff))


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
    graph = tg.Graph.radius(cloud(count), 0.5, periodic=CELLS[cell])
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
        return layer(graph=tg.Graph.radius(points, 0.9, periodic=periodic), src={}, dst={})

    inputs = [torch.tensor(each, requires_grad=True) for each in (cloud(12), CELLS[cell])]
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(forces, inputs, fast_mode=True)
    graph = tg.Graph.radius(inputs[0], 0.9, periodic=inputs[1])
    assert_matches_reference(layer, inputs, graph=graph, src={}, dst={})


def test_native_positions_get_a_native_gradient():
    layer, points = program(lambda src, dst, edge: edge.distance), normal(20, 3)
    layer(graph=tg.Graph.radius(points, 1.5), src={}, dst={}).sum().backward()
    native = tg.tensor(points.tolist(), dtype=tg.float64, requires_grad=True)
    energy = layer(graph=tg.Graph.radius(native, 1.5), src={}, dst={}).sum()
    np.testing.assert_allclose(tg.autograd.grad(energy, native).to_numpy(), points.grad)


@pytest.mark.parametrize("library", [torch.from_numpy, np.asarray, tg.from_numpy])
def test_edges_follow_positions_that_change_in_place(library):
    points = library(owner := np.array([[0.0], [1.0], [5.0]]))
    radius, knn = tg.Graph.radius(points, 1.5), tg.Graph.knn(points, 1)
    assert radius.num_edges is None
    assert (neighbours(radius), neighbours(knn)) == ([[1], [0], []], [[1], [0], [1]])
    assert radius.relation is radius.relation
    owner[1] = 4.0
    assert (neighbours(radius), neighbours(knn)) == ([[], [2], [1]], [[1], [2], [1]])


def test_edges_follow_changes_that_torch_does_not_count():
    points = torch.tensor([[0.0], [1.0], [5.0]])
    graph = tg.Graph.radius(points, 1.5)
    assert neighbours(graph) == [[1], [0], []]
    points.data[1] = 4.0
    assert neighbours(graph) == [[], [2], [1]]


def test_edges_follow_a_store_into_native_positions():
    points = tg.tensor([[0.0], [1.0], [5.0]])
    graph = tg.Graph.knn(points, 1)
    assert neighbours(graph) == [[1], [0], [1]]
    tg.language.store(points, tg.tensor([[4.0]]), [1, 0])
    assert neighbours(graph) == [[1], [2], [1]]


def test_edges_follow_a_tensor_that_gets_other_memory():
    points = torch.tensor([[0.0], [1.0], [5.0]])
    graph = tg.Graph.knn(points, 1)
    assert neighbours(graph) == [[1], [0], [1]]
    points.data = torch.tensor([[0.0], [4.0], [5.0]])
    assert neighbours(graph) == [[1], [2], [1]]
    points.data = torch.zeros(2, 1)
    with pytest.raises(ValueError, match="number of positions has changed"):
        neighbours(graph)


@pytest.mark.parametrize("library", [torch.tensor, np.array, list])
def test_edges_follow_the_cell(library):
    box, layer = library([9.0]), program(lambda src, dst, edge: edge.distance)
    graph = tg.Graph.radius(torch.tensor([[0.0], [5.0]]), 1.5, periodic=box)
    assert layer(graph=graph, src={}, dst={}).tolist() == [0, 0]
    box[0] = 6.0
    assert layer(graph=graph, src={}, dst={}).tolist() == [1, 1]


class Limit:
    shared = 2.0

    def __call__(self, src, dst, edge):
        return edge.distance < self.shared


@pytest.mark.parametrize(
    ("holder", "read", "write"),
    [
        ({"at": 2.0}, lambda x: x["at"], lambda x: x.update(at=4.5)),
        (np.array([2.0]), lambda x: x[0], lambda x: x.fill(4.5)),
        (torch.tensor(2.0), lambda x: x, lambda x: x.data.fill_(4.5)),
        (
            torch.nn.PReLU(init=-2.0),
            lambda x: x(-torch.ones(1)),
            lambda x: x.weight.data.fill_(-4.5),
        ),
        (
            types.ModuleType("settings"),
            lambda x: getattr(x, "at", 2),
            lambda x: setattr(x, "at", 4.5),
        ),
        (array.array("d", [2]), lambda x: x[0], lambda x: x.__setitem__(0, 4.5)),
        (Limit(), lambda x: x.shared, lambda x: setattr(Limit, "shared", 4.5)),
    ],
)
def test_edges_follow_what_select_closes_over(holder, read, write):
    points = torch.tensor([[0.0], [1.0], [5.0]])
    graph = tg.Graph.radius(points, 9, select=lambda src, dst, edge: edge.distance < read(holder))
    assert neighbours(graph) == [[1], [0], []]
    assert graph.relation is graph.relation
    write(holder)
    assert graph.num_edges in (None, 4)
    assert neighbours(graph) == [[1], [0, 2], [1]]


def test_a_rule_is_asked_again_only_after_a_change():
    limit, calls, layer = 2.0, [], torch.nn.Identity()

    def select(src, dst, edge):
        calls.append(1)
        return layer(edge.distance) < limit * torch.ones(()) + np.float32(0)

    graph = tg.Graph.radius(torch.tensor([[0.0], [1.0], [5.0]]), 9, select=select)
    assert neighbours(graph) == neighbours(graph) == [[1], [0], []] and len(calls) == 1
    limit = 4.5
    assert neighbours(graph) == [[1], [0, 2], [1]] and len(calls) == 2


def test_a_searched_graph_can_be_copied():
    graph = tg.Graph.radius(tg.tensor(cloud(9)), 9, select=Limit(), periodic=[9, 9, 9])
    expected = neighbours(graph)
    assert neighbours(copy.deepcopy(graph)) == expected
    assert neighbours(pickle.loads(pickle.dumps(graph))) == expected


def test_what_is_prepared_never_keeps_old_neighbours():
    points, layer = np.array([[0.0], [1.0], [5.0]]), program(lambda src, dst, edge: edge.distance)
    call = {"graph": tg.Graph.knn(points, 1), "src": {}, "dst": {}}
    of_the_call, of_the_value = layer.prepare(**call), layer(**call).prepare()
    assert of_the_call().tolist() == of_the_value().tolist() == [1, 1, 4]
    points[1] = 4.0
    assert of_the_call().tolist() == [4, 1, 1]
    with pytest.raises(RuntimeError, match="changed"):
        of_the_value()


def test_the_edges_may_exceed_the_budget():
    points = cloud(1500)
    with tg.execution(memory={"ram": "1MiB"}) as run:
        degrees = tg.Graph.radius(points, 0.9).in_degree().to_numpy()
    np.testing.assert_array_equal(degrees, within(points, 0.9).sum((1, 2)))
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
        (lambda: searched(periodic=[1e-12] * 3), ValueError, "cells from the origin"),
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
