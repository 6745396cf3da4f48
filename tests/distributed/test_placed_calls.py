"""Calls on placed graphs against eager Torch on the whole graph. The ranks are threads."""

import numpy as np
import pytest
import torch

import tiga as tg
from tests.distributed.support import (
    NODES,
    Sum,
    Weighted,
    edge_lists,
    graph_and_placed,
    on_ranks,
    owned,
)
from tests.messages.support import REDUCERS, call_of, every_role, inputs_for, normal, program

pytestmark = pytest.mark.usefixtures("oracle")

ROLES = ("src", "dst", "edge")
ANY_MESH = tg.DeviceMesh("cpu", 1)


def torch_leaf(value):
    return value.detach().clone().requires_grad_()


def native_leaf(value):
    return tg.from_torch(value.detach().clone(), requires_grad=True)


def gradients(output, inputs, cotangent):
    if isinstance(output, torch.Tensor):
        return torch.autograd.grad(output, inputs, cotangent)
    return tg.autograd.grad(output, inputs, grad_output=tg.from_torch(cotangent))


def in_torch(value):
    return value.detach() if isinstance(value, torch.Tensor) else value.to_torch(copy=True)


def joined(results):
    return [torch.cat([in_torch(part) for part in parts]) for parts in zip(*results, strict=True)]


def check_every_role(reducer, name, world_size, leaf):
    graph, _ = graph_and_placed(name, ANY_MESH)
    inputs, cotangent = inputs_for(graph), normal(graph.num_dst, 3, seed=9).detach()
    expected = every_role(REDUCERS[reducer]()).reference(**call_of(graph, *inputs))
    *of_fields, of_scale = torch.autograd.grad(expected, inputs, cotangent, materialize_grads=True)

    def run(runtime, mesh):
        _, placed = graph_and_placed(name, mesh)
        fields = [owned(placed, x, role) for x, role in zip(inputs, ROLES, strict=False)]
        leaves = [leaf(x) for x in (*fields, inputs[3])]
        result = every_role(REDUCERS[reducer]())(**call_of(placed, *leaves))
        *found, scale = gradients(result, leaves, owned(placed, cotangent))
        return result, *found, placed.all_reduce(scale)

    torch.testing.assert_close(
        joined(on_ranks(world_size, run)), [expected, *of_fields, of_scale.repeat(world_size)]
    )


@pytest.mark.parametrize("reducer", REDUCERS)
def test_every_reducer(reducer):
    check_every_role(reducer, "no rows", 3, torch_leaf)


@pytest.mark.parametrize("leaf", [torch_leaf, native_leaf])
@pytest.mark.parametrize("name", edge_lists())
def test_every_division(name, leaf):
    check_every_role("sum", name, 3, leaf)


def test_the_divisions_are_what_their_names_say():
    def run(runtime, mesh):
        no_rows, no_ghosts = (
            graph_and_placed(x, mesh)[1].local() for x in ("no rows", "no ghosts")
        )
        return no_rows.num_dst, no_ghosts.relation.num_src - no_ghosts.num_src

    for world_size in (2, 3):
        rows, ghosts = zip(*on_ranks(world_size, run), strict=True)
        assert rows[-1] == ghosts[0] == 0 < min(rows[0], ghosts[-1])


@pytest.mark.parametrize("policy", ["auto", "save", "recompute"])
@pytest.mark.parametrize("name", ["no rows", "no ghosts"])
def test_second_derivatives_through_exchanges_and_reductions(name, policy):
    layer, x = program(lambda src, dst, edge: src.x.tanh()), normal(NODES, 2)

    def loss(graph, x, call):
        hidden = call(graph, {"x": x}, {})
        hidden = hidden / graph.all_reduce((hidden * hidden).sum()).sqrt()
        return (call(graph, {"x": hidden}, {}) ** 3).sum()

    whole = loss(graph_and_placed(name, ANY_MESH)[0], x, layer.reference)
    (first,) = torch.autograd.grad(whole, x, create_graph=True)
    (second,) = torch.autograd.grad((first * first).sum(), x)

    def run(runtime, mesh):
        placed = graph_and_placed(name, mesh)[1]
        mine = native_leaf(owned(placed, x))
        slope = tg.autograd.grad(loss(placed, mine, layer), mine, checkpoint=policy)
        return slope, tg.autograd.grad((slope * slope).sum(), mine, checkpoint=policy)

    torch.testing.assert_close(joined(on_ranks(3, run)), [first, second])


def test_a_staged_loop_and_its_gradient_under_unequal_budgets():
    layer, x = program(lambda src, dst, edge: (src.x / 4).tanh()), normal(NODES)
    graph, expected = graph_and_placed("no rows", ANY_MESH)[0], x
    for _ in range(20):
        expected = layer.reference(graph, {"x": expected}, {}) + expected.sum() / 20

    def run(runtime, mesh):
        placed = graph_and_placed("no rows", mesh)[1]
        with tg.execution(memory={"ram": "64MiB" if runtime.transport.rank else "100KiB"}):
            mine = native_leaf(owned(placed, x))
            result = tg.repeat(
                mine,
                lambda x: layer(placed, {"x": x}, {}) + placed.all_reduce(x.sum()) / 20,
                iterations=20,
            )
            return result, tg.autograd.grad(result.sum(), mine)

    slope = torch.autograd.grad(expected.sum(), x)
    torch.testing.assert_close(joined(on_ranks(3, run)), [expected, *slope])


@pytest.mark.parametrize("leaf", [torch_leaf, native_leaf])
@pytest.mark.parametrize("op", ["sum", "min", "max"])
def test_all_reduce_and_its_gradient(op, leaf):
    values, weights = normal(3, 4, 2).detach().round().requires_grad_(), normal(3, 4, 2, seed=1)
    expected = getattr(torch, {"sum": "sum", "min": "amin", "max": "amax"}[op])(values, 0)
    slope = torch.autograd.grad((expected * weights).sum(), values)[0]

    def run(runtime, mesh):
        rank = runtime.transport.rank
        mine = leaf(values[rank])
        result = tg.Graph.regular(3, 1).halo(mesh).all_reduce(mine, op)
        return result, *gradients(result, [mine], weights[rank].detach())

    torch.testing.assert_close(
        joined(on_ranks(3, run)), [expected.repeat(3, 1), slope.flatten(0, 1)]
    )


def test_all_reduce_streams_and_gives_all_ranks_the_same_bits(tmp_path):
    values = np.random.default_rng(0).standard_normal((3, 100_003), np.float32)

    def run(runtime, mesh):
        placed, rank = tg.Graph.regular(3, 1).halo(mesh), runtime.transport.rank
        with tg.execution(memory={"ram": (rank + 1) << 17}):
            path = placed.all_reduce(values[rank]).save(tmp_path / f"{rank}.npy")
        assert runtime.traffic["bytes_sent"] == pytest.approx(values[0].nbytes * 4 / 3, 0.01)
        assert placed.all_reduce(True) == 3 and placed.all_reduce(rank / 2) == 1.5
        assert placed.all_reduce(tg.tensor(2**62 + rank), "max").item() == 2**62 + 2
        assert placed.all_reduce(tg.zeros((0, 2))).tolist() == []
        return np.load(path)

    for result in on_ranks(3, run):
        np.testing.assert_array_equal(result, values.sum(0, np.float64).astype(np.float32))


def test_the_other_axes_of_a_mesh_hold_replicas():
    graph, x = graph_and_placed("random", ANY_MESH)[0], normal(2, NODES).detach()

    def run(runtime, _):
        mesh = tg.DeviceMesh("cpu", (2, 2), names=("graph", "data"))
        placed = graph.halo(mesh, partition=tg.ByDestination("graph"))
        result = Sum()(placed, {"x": owned(placed, x[runtime.transport.rank % 2])}, {})
        return result, placed.all_reduce(result.sum())[None]

    results = on_ranks(4, run)
    for replica in range(2):
        expected = Sum().reference(graph, {"x": x[replica]}, {})
        torch.testing.assert_close(
            joined(results[replica::2]), [expected, expected.sum().repeat(2)]
        )


def test_a_radius_graph_follows_its_positions():
    layer = program(lambda src, dst, edge: edge.displacement * edge.distance[:, None])
    start = normal(20, 2)

    def forces(place, call):
        positions, found = torch_leaf(start), []
        graph = place(tg.Graph.radius(positions, 1.0, periodic=[3.0, 3.0]))
        for _ in range(2):
            result = call(graph, {}, {})
            slope = graph.all_reduce(torch.autograd.grad((result**2).sum(), positions)[0])
            found += [result, owned(graph, slope) if graph.is_distributed else slope]
            positions.data *= 0.7
        return found

    results = on_ranks(2, lambda _, mesh: forces(lambda graph: graph.halo(mesh), layer))
    torch.testing.assert_close(joined(results), forces(lambda graph: graph, layer.reference))


@pytest.mark.parametrize("version", ["v2", "v3-integer-ids"])
def test_stored_fields_degrees_and_the_transpose_are_the_owned_rows(version):
    def everything(graph):
        fields = [x for role in ROLES for x in graph.fields(role).values()]
        return [*fields, graph.in_degree(), graph.out_degree(), graph.transpose().in_degree()]

    path = f"tests/fixtures/{version}.gfg"
    results = on_ranks(3, lambda _, mesh: everything(tg.load(path).halo(mesh, depth=2)))
    torch.testing.assert_close(joined(results), joined([everything(tg.load(path))]))


def test_an_implicit_graph():
    x = torch.arange(7.0)
    results = on_ranks(
        2, lambda _, mesh: [Sum()(g := tg.Graph.triangular(7).halo(mesh), {"x": owned(g, x)}, {})]
    )
    torch.testing.assert_close(joined(results), [x.cumsum(0)])


def test_results_and_gradients_are_computed_at_once_and_outlive_the_runtime():
    def run(runtime, mesh):
        placed = tg.Graph.regular(4, 2).halo(mesh)
        x = tg.ones(2, requires_grad=True)
        result = Weighted()(placed, {"x": x}, {}, {"w": tg.full(4, 3.0)})
        return result, tg.autograd.grad(result.sum(), x)

    assert [[x.tolist() for x in each] for each in on_ranks(2, run)] == [[[6, 6], [6, 6]]] * 2


def test_a_deterministic_call_has_the_same_bits_on_any_number_of_ranks():
    layer, x = (
        program(lambda src, dst, edge: src.x, tg.sum(deterministic=True)),
        normal(NODES).float(),
    )

    def run(runtime, mesh):
        placed = graph_and_placed("no rows", mesh)[1]
        return [layer(placed, {"x": owned(placed, x)}, {})]

    whole = layer(graph_and_placed("no rows", ANY_MESH)[0], {"x": x}, {})
    assert torch.equal(*joined(on_ranks(3, run)), whole)


def test_random_values_are_the_same_on_any_number_of_ranks():
    def noise(x, seed):
        return x * tg.rand(x.shape, seed, dtype=x.dtype)

    def outcome(graph, x):
        layer = program(lambda src, dst, edge: noise(src.x, 1), node=lambda dst, y: noise(y, 2))
        x = torch_leaf(x)
        result = layer(graph, {"x": x}, {})
        by_edge = tg.map_edges(lambda src, dst, edge: noise(src.x, 3), graph, {"x": x})
        return result, by_edge, *torch.autograd.grad(result.sum(), x)

    def run(runtime, mesh):
        _, placed = graph_and_placed(name, mesh)
        return outcome(placed, owned(placed, x, "src"))

    name = next(iter(edge_lists()))
    graph, _ = graph_and_placed(name, ANY_MESH)
    x = normal(graph.num_src, 3)
    torch.testing.assert_close(joined(on_ranks(2, run)), joined([outcome(graph, x)]))
