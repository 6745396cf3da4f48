"""What `convert` keeps, users' own layers, and what is refused."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex, utils
from torch_geometric import nn as gnn

import tiga.pyg
from tests.pyg.support import (
    EDGES,
    NODES,
    WIDTH,
    assert_same,
    check,
    edges,
    outcome,
    twins,
    values,
    weights,
)
from tiga.pyg import conversion, expressions, scattering
from tiga.pyg import edges as edge_sets

pytestmark = pytest.mark.usefixtures("oracle")

X, INDEX = values(NODES, WIDTH), edges()


class Custom(gnn.MessagePassing):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function, self.linear = function, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, edge_index, weight=None):
        return self.propagate(edge_index, x=x, weight=weight)

    def message(self, x_i, x_j, weight, index):
        return self.function(self.linear(x_i), x_j, weight, index)

    def update(self, inputs, x):
        return inputs.tanh() + x


class Tutorial(gnn.MessagePassing):
    """A GCN, written with PyG's helpers."""

    def forward(self, x, edge_index):
        edge_index, _ = utils.add_self_loops(edge_index)
        row, col = edge_index
        scale = utils.degree(row, x.size(0), dtype=x.dtype).pow(-0.5)
        scale[scale == float("inf")] = 0
        return self.propagate(edge_index, x=x, norm=scale[row] * scale[col])

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


def written_through_a_view(a, b, *_):
    out = b.new_zeros(b.size(0), WIDTH)
    out[:, :2] = a[:, 2:]
    out.view(out.size(0), -1)[:, 3].add_(b[:, 0]).relu_()
    return out


def partly_without_gradients(a, b, *_):
    with torch.no_grad():
        gate = a.sigmoid()
    return gate * b + a


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, w, index: utils.softmax((a * b).sum(-1, keepdim=True), index) * b * w[:, None],
        lambda a, b, w, index: (a - a.mean(0)) * b / b.abs().max(),
        lambda a, b, w, index: a.cumsum(0) * w.flip(0).unsqueeze(1),
        lambda a, b, w, index: a if b.sum() > 0 else b,
        lambda a, b, w, index: utils.softmax(a, index).square() * b,
        lambda a, b, w, index: utils.softmax(a, index).flip(1) * b,
        lambda a, b, w, index: (s := utils.softmax(a, index)) * (b + s),
        written_through_a_view,
        partly_without_gradients,
    ],
)
def test_a_users_message(function):
    check(Custom(function, aggr="mean"), X, INDEX, weights())


def test_pygs_helpers_in_a_users_layer():
    check(Tutorial(), X, INDEX)


def test_it_keeps_parameters_keys_and_classes():
    model = gnn.GAT(WIDTH, 4, 2, norm="batch_norm").double()
    expected = outcome(copy.deepcopy(model), (X, INDEX), {})
    parameters, keys, methods = (
        [*model.parameters()],
        [*model.state_dict()],
        dict(vars(gnn.GATConv)),
    )
    converted = tiga.pyg.convert(tiga.pyg.convert(model))
    assert list(map(id, converted.parameters())) == list(map(id, parameters))
    assert ([*converted.state_dict()], dict(vars(gnn.GATConv))) == (keys, methods)
    for twin in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert_same(outcome(twin, (X, INDEX), {}), expected)


def test_messages_are_never_stored_and_graphs_are_built_once(monkeypatch):
    built, derived = [], edge_sets._derived
    monkeypatch.setattr(edge_sets, "_derived", lambda *args: built.append(1) or derived(*args))
    monkeypatch.setattr(expressions, "in_own_order", None)
    index = edges()
    for layer in (gnn.GCNConv, gnn.GATConv, gnn.GATv2Conv, gnn.TransformerConv, gnn.SAGEConv):
        tiga.pyg.convert(layer(WIDTH, 3).double())(X, index).sum().backward()
    tiga.pyg.convert(gnn.GATConv(WIDTH, 3, edge_dim=1).double())(X, index, weights())
    assert len(built) == 2  # without the loops, and with one on each node


def test_a_changed_edge_index_is_sorted_again_and_a_dropped_one_is_forgotten():
    (original, converted), index = twins(gnn.GCNConv(WIDTH, 3)), edges()
    converted(X, index)
    index.numpy()[1, :20] = 0  # which Torch's version counter does not see
    assert_same(converted(X, index), original(X, index))
    key = id(index)
    del index
    gc.collect()
    assert key not in conversion._sorted


def test_other_forms_of_edge_index():
    check(gnn.GATConv(WIDTH, 3), X, EdgeIndex(INDEX, sparse_size=(NODES, NODES)))
    check(gnn.GCNConv(WIDTH, 3), X, INDEX.T.contiguous().T)


def test_a_cached_normalisation():
    original, converted = twins(gnn.GCNConv(WIDTH, 3, cached=True))
    for index in (INDEX, edges(seed=1)):
        assert_same(outcome(converted, (X, index), {}), outcome(original, (X, index), {}))


def test_dropout_on_attention_has_one_mask_forward_and_backward():
    layer = tiga.pyg.convert(gnn.GATConv(WIDTH, 3, 2, dropout=0.5, bias=False).double())
    out, (index, alpha) = layer(X, INDEX, return_attention_weights=True)
    messages = layer.lin(X).view(-1, 2, 3)[index[0]] * alpha[..., None]
    expected = utils.scatter(messages, index[1], 0, NODES).flatten(1)
    assert 0.3 < (alpha == 0).double().mean() < 0.7
    assert_same(out, expected)
    assert_same(
        *(torch.autograd.grad(x.square().sum(), X, retain_graph=True) for x in (out, expected))
    )


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def changed_too_early(a, b, weight, index):
    scale = torch.ones(NODES, 1)
    out = scale[index] * b
    scale += 1
    return out


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (Custom(lambda a, *_: Doubled.apply(a)), "autograd.Function"),
        (Custom(changed_too_early), "changed in place"),
        (Custom(lambda a, b, w, index: a[index.argsort()]), "argsort"),
        (gnn.SAGEConv(WIDTH, 3, "median"), "not supported on edge_index"),
    ],
)
def test_refusals_name_the_layer(layer, cause):
    with pytest.raises(TypeError, match=f"Tiga cannot run {type(layer).__name__}: .*{cause}"):
        tiga.pyg.convert(layer.double())(X, INDEX)
    assert type(torch.zeros(EDGES)) is torch.Tensor


def test_bad_input():
    layer = tiga.pyg.convert(gnn.SAGEConv(WIDTH, 3).double())
    with pytest.raises(IndexError, match=r"has the node 20, but .* 10 rows"):
        layer((X[:10], X), INDEX)
    with pytest.raises(ValueError, match=r"shape \(2, edges\)"):
        layer(X, INDEX.T)
    with pytest.raises(TypeError, match="SAGEConv: it was given a sparse matrix"):
        layer(X, F.one_hot(torch.arange(NODES)).double().to_sparse())
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        tiga.pyg.convert(gnn.SAGEConv)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    for layer in (gnn.GCNConv(WIDTH, 3), gnn.GATConv(WIDTH, 3)):
        original, converted = twins(layer)
        with mode():
            assert_same(converted(X, edges()), original(X, INDEX))


def test_checkpointing_and_second_derivatives():
    def curvature(layer):
        out = checkpoint(layer, X, INDEX, use_reentrant=False)
        (slope,) = torch.autograd.grad(out.square().sum(), X, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [X, layer.att_src])

    assert_same(*map(curvature, twins(gnn.GATConv(WIDTH, 3))))


@pytest.mark.parametrize("make", [gnn.GCNConv, gnn.GATv2Conv, gnn.ResGatedGraphConv, gnn.CGConv])
def test_autocast(make):
    layer, x = make(WIDTH, WIDTH) if make is not gnn.CGConv else make(WIDTH), X.detach().float()
    with torch.autocast("cpu", torch.bfloat16):
        expected, got = layer(x, INDEX), tiga.pyg.convert(layer)(x, INDEX)
    got.sum().backward()
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.1)


def test_a_heterogeneous_model():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = gnn.SAGEConv((WIDTH, WIDTH), 3)

        def forward(self, x, edge_index):
            return self.layer(x, edge_index).relu()

    x = {"a": X, "b": values(11, WIDTH)}
    index = {("a", "to", "b"): edges(targets=11), ("b", "to", "a"): edges(11, targets=NODES)}
    model = gnn.to_hetero(Two(), ([*x], [*index])).double()
    assert_same(outcome(model, (x, index), {}), outcome(tiga.pyg.convert(model), (x, index), {}))


def test_the_messages_that_an_online_softmax_replaces(monkeypatch):
    reducers, reduced = [], scattering.reduced
    monkeypatch.setattr(
        scattering, "reduced", lambda r, *x: reducers.append(r.name) or reduced(r, *x)
    )
    for layer in (gnn.GATConv, gnn.GATv2Conv, gnn.TransformerConv):
        tiga.pyg.convert(layer(WIDTH, 3, 2, dropout=0.5).double())(X, INDEX)
    assert reducers == ["online_softmax"] * 3
