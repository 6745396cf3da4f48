"""The common layers with their options, and the models built of them, against PyG in float64."""

import pytest
import torch
from torch import nn
from torch_geometric import nn as gnn

from tests.pyg.support import EDGES, NODES, WIDTH, check, edges, values, weights

pytestmark = pytest.mark.usefixtures("oracle")

W, X, INDEX, ATTR = WIDTH, values(NODES, WIDTH), edges(), values(EDGES, 2)
PAIR, ACROSS = (X, values(11, WIDTH)), edges(targets=11)
WIDER = (values(11, WIDTH), X), edges(11, targets=NODES)
TYPES = torch.arange(EDGES) % 3
BACK = {"flow": "target_to_source"}


def each(*options):
    return pytest.mark.parametrize("options", options, ids=lambda x: ",".join(x) or "default")


@pytest.mark.parametrize("weight", [None, weights()], ids=["plain", "weighted"])
@each(
    {}, {"improved": True}, {"add_self_loops": False}, {"normalize": False}, BACK, {"aggr": "max"}
)
def test_gcn(options, weight):
    check(gnn.GCNConv(W, 3, **options), X, INDEX, weight)


@each(
    *({"aggr": name} for name in ("sum", "min", "mul", "std", "var", "softmax", "powermean")),
    {"aggr": ["mean", "max", "std"], "project": True},
    {"aggr": gnn.aggr.SoftmaxAggregation(learn=True), "normalize": True},
    {"aggr": gnn.aggr.AttentionalAggregation(nn.Linear(W, 1)), "root_weight": False},
    {"decomposed_layers": 1, **BACK},
)
def test_sage(options):
    check(gnn.SAGEConv(W, 3, **options), X, INDEX)


def test_ties_at_zero_share_their_gradient_as_in_torch():
    x = X.detach().round().clamp(max=0).requires_grad_()
    check(gnn.SAGEConv(W, 3, "max"), x, INDEX)


@pytest.mark.parametrize("layer", [gnn.GATConv, gnn.GATv2Conv])
@each(
    {"concat": False, "residual": True},
    {"add_self_loops": False, "negative_slope": 0.5},
    *({"edge_dim": 2, "fill_value": fill} for fill in ("mean", "max", 0.5, torch.ones(2))),
    {"edge_dim": 2, **BACK},
)
def test_attention(layer, options):
    attr = ATTR if "edge_dim" in options else None
    check(layer(W, 3, 2, **options), X, INDEX, attr, return_attention_weights=True)


@each({}, {"concat": False, "beta": True}, {"edge_dim": 2, "root_weight": False})
def test_transformer(options):
    attr = ATTR if "edge_dim" in options else None
    check(gnn.TransformerConv(W, 3, 2, **options), X, INDEX, attr, return_attention_weights=True)


@pytest.mark.parametrize("args", [(PAIR, ACROSS), WIDER], ids=["fewer targets", "more targets"])
@pytest.mark.parametrize(
    "layer", [gnn.SAGEConv, gnn.GraphConv, gnn.GATConv, gnn.GATv2Conv, gnn.TransformerConv]
)
def test_bipartite(layer, args):
    check(layer((W, W), 3), *args)


def test_sources_alone_with_a_size():
    check(gnn.SAGEConv(W, 3), (X, None), ACROSS, size=(NODES, 12))
    check(gnn.GATConv(W, 3, edge_dim=2), (X, None), ACROSS, ATTR, size=(NODES, 12))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_over_the_edges(training):
    check(gnn.EdgeConv(gnn.MLP([2 * W, 5, 3])).train(training), X, INDEX)


@each({"towers": 2, "divide_input": True}, {"edge_dim": 2, "pre_layers": 2, "train_norm": True})
def test_pna(options):
    scalers = ["identity", "amplification", "attenuation", "linear", "inverse_linear"]
    layer = gnn.PNAConv(W, 4, ["mean", "min", "max", "std"], scalers, torch.arange(5), **options)
    check(layer, X, INDEX, ATTR if "edge_dim" in options else None)


@each({"num_bases": 2}, {"num_blocks": 2, "aggr": "max"}, {"root_weight": False, "aggr": "add"})
def test_rgcn(options):
    check(gnn.RGCNConv(W, 4, 4, **options), X, INDEX, TYPES)  # the fourth relation has no edge


def test_rgcn_without_features():
    check(gnn.RGCNConv(NODES, 3, 3), None, INDEX, TYPES)


def test_a_batch_of_features_on_one_graph():
    check(gnn.GCNConv(W, 3), values(2, NODES, W), INDEX)
    check(gnn.SAGEConv(W, 3, ["mean", "max"]), values(2, NODES, W), INDEX)


@pytest.mark.parametrize("count", [0, 1, W, NODES])
@pytest.mark.parametrize("layer", [gnn.GCNConv, gnn.SAGEConv, gnn.GATConv, gnn.TransformerConv])
def test_a_number_of_edges_that_is_another_length_too(layer, count):
    check(layer(W, W), X, INDEX[:, 6 : 6 + count])


@pytest.mark.parametrize(
    "make",
    [
        lambda: gnn.GCN(W, 4, 2, 3, norm="batch_norm", jk="cat"),
        lambda: gnn.GraphSAGE(W, 4, 2, 3, norm="layer_norm", jk="max"),
        lambda: gnn.GAT(W, 4, 2, 3, v2=True, heads=2, norm="graph_norm"),
        lambda: gnn.GIN(W, 4, 2, norm="batch_norm", train_eps=True),
        lambda: gnn.EdgeCNN(W, 4, 2, 3, norm="batch_norm"),
        lambda: gnn.PNA(W, 4, 2, aggregators=["max"], scalers=["linear"], deg=torch.arange(5)),
        lambda: gnn.Sequential("x, index", [(gnn.SGConv(W, 3, 2), "x, index -> x"), nn.ReLU()]),
        lambda: gnn.DeepGCNLayer(gnn.GENConv(W, W), nn.LayerNorm(W), nn.ReLU(), ckpt_grad=False),
        lambda: gnn.GAE(gnn.GCNConv(W, 3)),
    ],
)
def test_models(make):
    check(make(), X, INDEX)
