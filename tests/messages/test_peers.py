"""Values and gradients against PyG's layers and Torch's attention."""

import pytest
import torch
from torch.nn import functional as F

import tiga as tg
from tests.messages.support import EDGES, SHUFFLE, assert_same, normal, plan_of, program

SQUARE = ["empty rows", "no edges", "duplicates", "split row"]


def graph_of(edge_index, nodes):
    return tg.Graph.from_coo(*edge_index, num_src=nodes, num_dst=nodes)


def with_loops(edge_index, nodes):
    others = edge_index[:, edge_index[0] != edge_index[1]]
    return graph_of(torch.cat([others, torch.arange(nodes).expand(2, -1)], 1), nodes)


def mlp(inputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))


def gcn(conv, x, edge_index):
    graph = with_loops(edge_index, len(x))
    layer = program(
        lambda src, dst, edge: src.h * (src.degree * dst.degree).rsqrt()[:, None],
        node=lambda dst, total: total + conv.bias,
    )
    degree = graph.in_degree().astype(tg.float64)
    return layer, layer(graph=graph, ndata={"h": conv.lin(x), "degree": degree})


def sage(conv, x, edge_index):
    layer = program(
        lambda src, dst, edge: src.x,
        tg.mean(empty=0),
        lambda dst, mean: conv.lin_l(mean) + conv.lin_r(dst.x),
    )
    return layer, layer(graph=graph_of(edge_index, len(x)), ndata={"x": x})


def gat(conv, x, edge_index):
    def edge(src, dst, edge):
        score = (src.h * conv.att_src + dst.h * conv.att_dst).sum(-1)
        return softmax(F.leaky_relu(score, 0.2), src.h)

    softmax = tg.online_softmax()
    layer = program(edge, softmax, lambda dst, heads: heads.flatten(1) + conv.bias)
    h = conv.lin(x).view(-1, 2, 4)
    return layer, layer(graph=with_loops(edge_index, len(x)), ndata={"h": h})


def gin(conv, x, edge_index):
    layer = program(
        lambda src, dst, edge: src.x,
        node=lambda dst, total: conv.nn((1 + conv.eps) * dst.x + total),
    )
    return layer, layer(graph=graph_of(edge_index, len(x)), ndata={"x": x})


def edge_conv(conv, x, edge_index):
    network = tg.nn.trace(conv.nn)
    layer = program(lambda src, dst, edge: network(dst.x, src.x - dst.x), tg.max(empty=0))
    return layer, layer(graph=graph_of(edge_index, len(x)), ndata={"x": x})


LAYERS = {
    gcn: lambda pyg: pyg.GCNConv(3, 2),
    sage: lambda pyg: pyg.SAGEConv(3, 2),
    gat: lambda pyg: pyg.GATConv(3, 4, heads=2),
    gin: lambda pyg: pyg.GINConv(mlp(3), eps=0.3, train_eps=True),
    edge_conv: lambda pyg: pyg.EdgeConv(mlp(6)),
}


@pytest.mark.parametrize("edges", SQUARE)
@pytest.mark.parametrize("ours", LAYERS)
def test_layers_equal_pyg(ours, edges, plan):
    from torch_geometric import nn as pyg  # slow to import, so only the worker that needs it does

    torch.manual_seed(0)
    src, dst, _, nodes = EDGES[edges]
    edge_index = torch.stack([torch.from_numpy(src), torch.from_numpy(dst)])
    conv, x = LAYERS[ours](pyg).double(), normal(nodes, 3)
    layer, result = ours(conv, x, edge_index)
    assert_same(result, conv(x, edge_index), [x, *conv.parameters()])
    assert plan_of(layer) == plan or (plan == SHUFFLE and not len(src))  # nothing to shuffle


def attend(graph, q, k, v, **options):
    softmax = tg.online_softmax(**options)
    layer = program(lambda src, dst, edge: softmax((src.k * dst.q).sum(-1) / 2, src.v), softmax)
    return layer, layer(graph=graph, src={"k": k, "v": v}, dst={"q": q})


def torch_attention(q, k, v, is_causal=False):
    by_head = (each.transpose(0, 1) for each in (q, k, v))
    return F.scaled_dot_product_attention(*by_head, is_causal=is_causal).transpose(0, 1)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_equals_torch(is_causal, plan):
    graph = tg.Graph.triangular(140) if is_causal else tg.Graph.dense(140, 37)
    inputs = [normal(n, 2, 4, seed=seed) for seed, n in enumerate([graph.num_dst, 140, 140])]
    layer, result = attend(graph, *inputs)
    assert_same(result, torch_attention(*inputs, is_causal), inputs)
    assert plan_of(layer) == plan


def test_an_implicit_graph_never_holds_its_pairs():
    inputs = [normal(2000, 2, 4, seed=seed) for seed in range(3)]
    with tg.execution(memory={"ram": "1MiB", "nvme": 0}):
        result = attend(tg.Graph.triangular(2000), *inputs)[1]
        assert_same(result, torch_attention(*inputs, is_causal=True), inputs)


def test_pruning_skips_the_tiles_that_cannot_matter(backend):
    q, k, v = torch.ones(64, 2, 4).double(), normal(512, 2, 4).detach(), normal(512, 2, 4).detach()
    k[128:384] -= 20
    exact, poisoned = torch_attention(q, k, v), v.clone()
    poisoned[128:384] = torch.nan  # so that a tile that is only weighted down shows
    layer, result = attend(tg.Graph.dense(512, 64), q, k, poisoned, block_prune_threshold=1e-6)
    torch.testing.assert_close(result, exact)
    assert "4 tiles pruned" in layer.explain()


def test_the_gradient_of_pruned_attention_is_close():
    q, k, v = (normal(n, 2, 4, seed=seed) for seed, n in enumerate([64, 512, 512]))
    inputs = [q.abs() + 1, k - 20 * (torch.arange(512) >= 128)[:, None, None], v]
    layer, result = attend(tg.Graph.dense(512, 64), *inputs, block_prune_threshold=1e-6)
    assert "6 tiles pruned" in layer.explain()
    assert_same(result, torch_attention(*inputs), [q, k, v])


def test_pruning_says_when_it_does_not_apply(oracle):
    inputs = [normal(9, 2, 4)] * 3
    layer, _ = attend(tg.Graph.regular(9, 2), *inputs, block_prune_threshold=0.5)
    (rejected,) = [each for each in layer.diagnostics if each.disposition == "rejected"]
    assert "the result is exact" in rejected.message
