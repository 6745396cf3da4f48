"""Whole programs on Torch's own GPU tensors, which the simulated device cannot stand in for.

They run on the GPU under `tools/gpu_check`. Elsewhere, those that can run on the CPU.
"""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tiga as tg
from tests.kernels.triton.support import DEVICE
from tests.messages.support import assert_same, program

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")

NODES, EDGES = 20_000, 300_000


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def skewed(nodes=NODES, edges=EDGES):
    """With hubs of thousands of edges at both ends, and empty rows. The edges are in row order."""
    sources, rows = (torch.rand(2, edges, device=DEVICE) ** 6 * nodes).long()
    rows = rows.sort().values
    return tg.Graph.from_coo(sources, rows, num_src=nodes, num_dst=nodes), sources, rows


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def scattered(messages, rows, how="sum", nodes=NODES):
    index, start = rows[:, None].expand_as(messages), messages.new_zeros(nodes, messages.shape[1])
    return start.scatter_reduce(0, index, messages, how, include_self=False)


def weighted(reducer=None):
    layer = program(lambda src, dst, edge: edge.w[:, None] * src.x, reducer)
    return lambda graph, x, w, **options: layer(graph, {"x": x}, {}, {"w": w}, **options)


@pytest.mark.parametrize(
    ("reducer", "how"), [(tg.sum(), "sum"), (tg.mean(empty=0), "mean"), (tg.max(empty=0), "amax")]
)
def test_hubs_agree_with_torch_call_after_call(reducer, how):
    (graph, sources, rows), layer = skewed(), weighted(reducer)
    for _ in range(5):  # the later calls are bound
        x, w = leaf(NODES, 20, dtype=torch.float64), leaf(EDGES, dtype=torch.float64)
        assert_same(layer(graph, x, w), scattered(w[:, None] * x[sources], rows, how), [x, w])


@pytest.mark.parametrize("width", [24, 64, 128])
def test_the_gradient_of_a_maximum_finds_every_edge_that_an_mlp_chose(width):
    graph, sources, rows = skewed(2000, 30_000)
    mlp = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width)).to(DEVICE)
    x, exact = leaf(2000, width), copy.deepcopy(mlp).double()
    layer = program(lambda src, dst, edge: mlp(torch.cat([dst.x, src.x], -1)), tg.max(empty=0))
    result = layer(graph, ndata={"x": x})
    messages = exact(torch.cat([x[rows], x[sources]], -1).double())
    expected = scattered(messages, rows, "amax", 2000)
    torch.testing.assert_close(result, expected.float(), rtol=1e-5, atol=2e-6)
    ours = torch.autograd.grad(result.sum(), [x, *mlp.parameters()])
    theirs = torch.autograd.grad(expected.sum(), [x, *exact.parameters()])
    # The last bias counts the rows that found theirs. Near ties may move the other gradients.
    torch.testing.assert_close(ours[-1], theirs[-1].float(), rtol=1e-6, atol=0)
    assert all((a - b).norm() < 1e-2 * b.norm() for a, b in zip(ours, theirs, strict=True))


def test_the_bits_do_not_depend_on_the_pages():
    (graph, _, _), x, w, outcomes = skewed(), leaf(NODES, 32), leaf(EDGES), []
    for paging in ({}, {}, {"page_rows": 777}):
        result = weighted(tg.sum(deterministic=True))(graph, x, w, **paging)
        outcomes.append((result, *torch.autograd.grad(result.square().sum(), [x, w])))
    torch.testing.assert_close(outcomes[1:], outcomes[:-1], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_layer_under_autocast_in_the_edge_function(dtype):
    (graph, sources, rows), x = skewed(500, 4000), leaf(500, 32)
    linear = torch.autocast(DEVICE, dtype)(nn.Linear(32, 16).to(DEVICE))
    layer = program(lambda src, dst, edge: linear(src.x * dst.x).tanh(), tg.mean(empty=0))
    expected = scattered(linear(x[sources] * x[rows]).tanh().float(), rows, "mean", 500)
    assert_same(layer(graph, ndata={"x": x}), expected.to(dtype), [x], rtol=0.03, atol=0.03)


def test_forces_between_neighbours_and_their_gradient():
    positions = torch.rand(500, 3, dtype=torch.float64, device=DEVICE, requires_grad=True)
    layer = program(lambda src, dst, edge: edge.displacement * (-edge.distance).exp()[:, None])
    gaps = positions[None] - positions[:, None]
    distances = (gaps.square().sum(-1) + torch.eye(500, device=DEVICE)).sqrt()
    expected = (gaps * ((-distances).exp() * (distances <= 0.2))[..., None]).sum(1)
    assert_same(layer(tg.Graph.radius(positions, 0.2), {}, {}), expected, [positions])


def test_a_solve_with_a_graphs_laplacian():
    (graph, sources, rows), b = skewed(300, 2000), leaf(300, 1, dtype=torch.float64)
    both = torch.cat([sources, rows]), torch.cat([rows, sources])
    graph, layer = tg.Graph.from_coo(*both, num_src=300, num_dst=300), program(_difference)
    matrix = torch.zeros(300, 300, dtype=torch.float64, device=DEVICE)
    matrix.index_put_(both, matrix.new_ones(4000), accumulate=True)
    matrix = (matrix.sum(1) + 1).diag() - matrix
    found = tg.solvers.solve(
        lambda u: u + layer(graph, ndata={"u": u}), tg.from_torch(b), rtol=1e-12
    ).solution
    np.testing.assert_allclose(found, torch.linalg.solve(matrix, b).detach().cpu(), atol=1e-9)


def _difference(src, dst, edge):
    return dst.u - src.u


def test_a_torch_model_on_paged_rows(tmp_path):
    x, y = torch.randn(50_000, 32, device=DEVICE), torch.randint(4, (50_000,), device=DEVICE)
    model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4))
    model.to(DEVICE).double()
    expected = F.cross_entropy(model(x.double()), y)
    with tg.execution(memory={"device": "8MiB"}, eviction="lru", spill_dir=tmp_path):
        x, y = (tg.from_torch(each.cpu()).to(DEVICE).as_torch() for each in (x, y))
        assert_same(F.cross_entropy(model(x.double()), y), expected, [*model.parameters()])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GCN", {"norm": "batch_norm"}),
        ("GraphSAGE", {"aggr": ["mean", "max", "std"]}),
        ("GAT", {"heads": 2}),
        ("GAT", {"heads": 2, "v2": True}),
        ("GIN", {"train_eps": True}),
        ("EdgeCNN", {}),
        ("PNA", {"aggregators": ["min"], "scalers": ["linear"], "deg": torch.arange(5)}),
    ],
)
def test_a_converted_model_trains_as_in_pyg(name, options):
    gnn = pytest.importorskip("torch_geometric.nn")
    from tiga.pyg import convert

    original = getattr(gnn, name)(8, 8, 2, **options).to(DEVICE).double()
    x, edge_index = leaf(300, 8, dtype=torch.float64), torch.stack(skewed(300, 2000)[1:])
    y, outcomes = torch.randint(8, (300,), device=DEVICE), []
    for model in convert(copy.deepcopy(original)), original:
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(5):
            optimizer.zero_grad()
            F.cross_entropy(model(x, edge_index), y).backward()
            optimizer.step()
        outcomes.append(model.state_dict())
    torch.testing.assert_close(*outcomes)


def test_a_loader_takes_features_and_edges_from_the_device():
    data_of = pytest.importorskip("torch_geometric.data").Data
    from tiga.pyg import NeighborLoader

    data = data_of(leaf(300, 8).detach(), torch.stack(skewed(300, 2000)[1:]))
    batch = next(iter(NeighborLoader(data, [3, 2], batch_size=16))).to(DEVICE)
    assert torch.equal(batch.x, data.x[batch.n_id])
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])


@needs_gpu
def test_a_call_is_ordered_on_the_callers_stream():
    (graph, sources, rows), layer, stream = skewed(), weighted(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(5):
            x, w = leaf(NODES, 20, dtype=torch.float64), leaf(EDGES, dtype=torch.float64)
            torch.cuda._sleep(50_000_000)  # cycles, so that no other stream would find `doubled`
            doubled = 2 * x
            result = layer(graph, doubled, w)
            assert_same(result, scattered(w[:, None] * doubled[sources], rows), [x, w])


@needs_gpu
def test_a_repeated_call_does_not_wait_for_the_device():
    graph, layer, x, w = skewed()[0], weighted(), leaf(NODES, 32), leaf(EDGES)
    for _ in range(5):
        torch.autograd.grad(layer(graph, x, w).sum(), [x, w])
    torch.cuda._sleep(1_000_000_000)
    is_awake = torch.cuda.current_stream().record_event()
    torch.autograd.grad(layer(graph, x, w).sum(), [x, w])
    assert not is_awake.query()


@needs_gpu
@pytest.mark.parametrize("width", [2, 256])
def test_the_device_budget_holds_by_torchs_count(width, tmp_path):
    random, budget = np.random.default_rng(0), 16 << 20
    nodes = 4 * budget // (4 * width)
    columns = random.integers(nodes, size=4 * nodes, dtype="i4")
    x = random.integers(100, size=(nodes, width)).astype("f4")
    graph = tg.Graph.from_csr(4 * np.arange(nodes + 1), columns, num_src=nodes).to(DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with tg.execution(device=DEVICE, memory={"device": budget}, eviction="lru", spill_dir=tmp_path):
        field = tg.from_numpy(x).to(DEVICE)
        result = program(lambda src, dst, edge: src.x)(graph, {"x": field}, {}).to_numpy()
    np.testing.assert_array_equal(result, x[columns].reshape(nodes, 4, width).sum(1))
    assert torch.cuda.max_memory_allocated() - before <= 1.05 * budget  # Torch rounds blocks up
