"""Stores as PyG's `Data`, and training from them under a budget."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric import utils
from torch_geometric.data import Data, HeteroData

import tiga as tg
import tiga.pyg
from tests.pyg.support import (
    EDGES,
    NODES,
    assert_same,
    edges,
    plain,
    problem,
    step,
    twins,
)
from tiga.interop.paged import PagedTensor


@pytest.fixture
def both(tmp_path):
    tiga.pyg.save(data := problem(), tmp_path / "g.gfg")
    return data, tiga.pyg.load(tmp_path / "g.gfg")


def contents(data):
    return {name: plain(x) for name, x in data.items() if name != "num_nodes"}


def test_a_round_trip_keeps_the_order_of_the_edges(both, tmp_path, oracle):
    data, loaded = both
    assert (loaded.num_nodes, loaded.num_edges, loaded.num_features) == (NODES, EDGES, 4)
    assert isinstance(loaded.x, PagedTensor) and isinstance(loaded.edge_attr, PagedTensor)
    assert loaded.validate()
    assert_same(contents(loaded), contents(data))
    with pytest.raises(FileExistsError):
        tiga.pyg.save(data, tmp_path / "g.gfg")
    tiga.pyg.save(loaded.to("cpu"), tmp_path / "again.gfg")
    assert_same(contents(tiga.pyg.load(tmp_path / "again.gfg")), contents(data))


def test_what_cannot_be_saved_is_named(tmp_path):
    with pytest.warns(UserWarning, match="not saved.*: label, title"):
        data = Data(edge_index=edges(), num_nodes=NODES, label=torch.ones(1), title="a graph")
        tiga.pyg.save(data, tmp_path / "g.gfg")
    with pytest.raises(TypeError, match="to_homogeneous"):
        tiga.pyg.save(HeteroData(), tmp_path / "h.gfg")
    with pytest.raises(IndexError, match="has the node 20"):
        tiga.pyg.save(Data(edge_index=edges(), num_nodes=5), tmp_path / "h.gfg")


def test_fields_keep_their_roles_with_as_many_nodes_as_edges(tmp_path, oracle):
    ring = tg.Graph.from_csr(np.arange(5), np.array([3, 0, 1, 2]))
    fields = {"node": {"knowledge": np.arange(4)}, "edge": {"weight": np.arange(4.0) + 10}}
    tg.save(ring, tmp_path / "g.gfg", fields=fields)
    data = copy.copy(tiga.pyg.load(tmp_path / "g.gfg"))
    (batch,) = tiga.pyg.NeighborLoader(data, [1], [2], weight_attr="weight")
    assert batch.knowledge.tolist() == [2, 1] and batch.weight.tolist() == [12]
    tiga.pyg.save(data, tmp_path / "again.gfg")
    again = tg.load(tmp_path / "again.gfg")
    assert all(again.fields(role).keys() == fields[role].keys() for role in fields)


def test_any_store_loads(tmp_path, oracle):
    graph = tg.Graph.from_csr(np.array([0, 2, 3]), np.array([2, 0, 1]))
    fields = {"src": {"x": np.arange(3.0)}, "dst": {"x": np.ones(2)}, "edge": {"w": np.arange(3)}}
    tg.save(graph, tmp_path / "g.gfg", fields=fields)
    data = tiga.pyg.load(tmp_path / "g.gfg")
    assert {name: x.tolist() for name, x in data.items()} == {
        "edge_index": [[2, 0, 1], [0, 0, 1]],
        "src_x": [0, 1, 2],
        "dst_x": [1, 1],
        "w": [0, 1, 2],
    }


@pytest.mark.parametrize(
    "helper",
    [
        lambda d: utils.add_self_loops(d.edge_index, d.edge_attr, "mean", NODES),
        lambda d: utils.add_remaining_self_loops(d.edge_index, d.edge_weight, 2.0),
        lambda d: utils.segregate_self_loops(d.edge_index, d.edge_attr),
        lambda d: gnn.conv.gcn_conv.gcn_norm(d.edge_index, d.edge_weight, NODES),
        lambda d: [utils.degree(row, NODES) for row in d.edge_index],
        lambda d: [d.edge_index.flip(0)[:, d.edge_type == 1], d.edge_index[:, d.edge_type == 7]],
        lambda d: [d.edge_index[:, key] for key in (slice(2, 9, 3), 4, torch.tensor([7, 0, 7]))],
        lambda d: [(d.x[d.edge_index[0]] * d.x[d.edge_index[1]]).sum(-1).sort().values],
    ],
)
def test_pygs_helpers_take_the_handle(both, helper, oracle):
    expected, got = ([plain(x) for x in helper(data)] for data in both)
    assert_same(got, expected)


@pytest.mark.parametrize(
    "unknown",
    [
        utils.to_undirected,
        torch.unique,
        lambda x: x + 1,
        lambda x: x == 1,
        lambda x: x[..., None],
        lambda x: x.zero_(),
    ],
)
def test_the_handle_raises_on_what_it_does_not_know(both, unknown, oracle):
    with pytest.raises(TypeError, match=r"not supported on edge_index.*into memory"):
        unknown(both[1].edge_index)


W, DEGREES = 32, torch.arange(5)
MODELS = {
    "gcn": lambda: (gnn.GCN(W, 8, 2, 3, improved=True), "edge_weight"),
    "sage": lambda: (gnn.GraphSAGE(W, 8, 2, 3, norm="batch_norm", jk="cat"),),
    "gat": lambda: (gnn.GAT(W, 8, 2, 3, heads=2, edge_dim=2), "edge_attr"),
    "gatv2": lambda: (gnn.GATv2Conv(W, 3, 2, False, flow="target_to_source"),),
    "transformer": lambda: (gnn.TransformerConv(W, 3, 2, edge_dim=2, beta=True), "edge_attr"),
    "graph": lambda: (gnn.GraphConv(W, 3, "max"), "edge_weight"),
    "gin": lambda: (gnn.GIN(W, 8, 1, 3, train_eps=True),),
    "gine": lambda: (gnn.GINEConv(nn.Linear(W, 3), edge_dim=2), "edge_attr"),
    "edge": lambda: (gnn.EdgeConv(gnn.MLP([2 * W, 4, 3])),),
    "pna": lambda: (
        gnn.PNAConv(W, 4, ["min", "std"], ["attenuation"], DEGREES, towers=2, divide_input=True),
    ),
    "rgcn": lambda: (gnn.RGCNConv(W, 4, 3, num_blocks=2), "edge_type"),
    "appnp": lambda: (gnn.APPNP(2, 0.1),),
    "sg": lambda: (gnn.SGConv(W, 3, 2),),
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "g.gfg"
    tiga.pyg.save(data := problem(8000, 12_000, W), path)
    return data, path


@pytest.mark.parametrize("name", MODELS)
def test_under_a_budget_far_below_the_features(name, large, tmp_path):
    (model, *extra), (data, path) = MODELS[name](), large
    original, converted = twins(model)
    data, loaded = copy.copy(data), tiga.pyg.load(path)
    if name == "appnp":  # it has no parameters
        data.x = data.x.clone().requires_grad_()
        loaded.x.requires_grad_()
    budget = data.x.nbytes // 4
    with tg.execution(memory={"ram": budget}, eviction="lru", spill_dir=tmp_path) as run:
        got = step(converted, loaded, extra)
    assert_same(got, step(original, data, extra))
    assert_same(plain(loaded.x.grad), data.x.grad)
    assert run.memory_report()["peak_bytes"]["ram"] <= budget
