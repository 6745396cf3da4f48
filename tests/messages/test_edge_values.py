"""`map_edges` and dropout in edge functions, against Torch and PyG under every plan."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tiga as tg
from tests.messages.support import (
    EDGES,
    PLANS,
    assert_same,
    graph_named,
    normal,
    program,
    take_plan,
)


def ends_of(name):
    graph = graph_named(name)
    order = torch.as_tensor(graph.edge_order)
    return graph, *(torch.from_numpy(x)[order] for x in EDGES[name][:2])


def score(src, dst, edge, scale):
    return ((src.x * dst.x * scale).sum(-1) * edge.w).tanh()


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", ["split row", "rectangular", "no edges"])
def test_map_edges(name, plan):
    graph, j, i = ends_of(name)
    shapes = [(graph.num_src, 3), (graph.num_dst, 3), (len(j),), (3,)]
    inputs = x, y, w, scale = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    take_plan(plan)
    actual = tg.map_edges(score, graph, {"x": x}, {"x": y}, {"w": w}, scale=scale)
    assert_same(actual, ((x[j] * y[i] * scale).sum(-1) * w).tanh(), inputs)


def test_map_edges_of_numpy_and_native_values():
    graph, j, i = ends_of("empty rows")
    x = np.arange(14.0)
    both = tg.map_edges(lambda s, d, e: (s.x - d.x, s.x > d.x), graph, ndata={"x": x})
    assert [each.tolist() for each in both] == [(j - i).tolist(), (j > i).tolist()]
    native = tg.tensor(x, requires_grad=True)
    total = tg.map_edges(lambda s, d, e: s.x, graph, src={"x": native}).sum()
    assert tg.autograd.grad(total, [native])[0].tolist() == np.bincount(j, minlength=14).tolist()
    with pytest.raises(TypeError, match="mixes values"):
        tg.map_edges(lambda s, d, e: s.x - s.x.mean(0), graph, src={"x": native})


def mask_of(graph, width, p):
    """What the first dropout after `torch.manual_seed(0)` multiplies each edge by."""
    torch.manual_seed(0)
    ones = torch.ones(graph.num_edges, width, dtype=torch.float64)
    mask = F.dropout(tg.from_torch(ones), p).to_torch(copy=True)
    assert set(mask.unique().tolist()) == {0, 1 / (1 - p)}
    assert abs((mask == 0).double().mean() - p) < 0.06
    torch.manual_seed(0)
    return mask


@pytest.mark.parametrize("plan", PLANS)
def test_dropout_on_messages_and_on_attention_weights(plan):
    softmax = pytest.importorskip("torch_geometric.utils").softmax
    graph, j, i = ends_of("split row")
    x, a, dropout = normal(30, 2, 3), normal(30, 2, seed=1), torch.nn.Dropout(0.25)
    take_plan(plan)

    def total(messages):
        return x.new_zeros(32, *messages.shape[1:]).index_add(0, i, messages)

    mask = mask_of(graph, 2, 0.25)
    layer = program(lambda src, dst, edge: dropout(src.a))
    assert_same(first := layer(graph, {"a": a}, {}), total(a[j] * mask), [a])
    assert not torch.equal(first, layer(graph, {"a": a}, {}))

    def attend(src, dst, edge):
        return reducer(src.a, src.x * dropout(torch.ones_like(src.a))[..., None])

    reducer = tg.online_softmax()
    weights = softmax(a[j], i, num_nodes=32) * mask_of(graph, 2, 0.25)
    actual = program(attend, reducer)(graph, {"a": a, "x": x}, {})
    assert_same(actual, total(weights[..., None] * x[j]), [a, x])


def test_dropout_in_a_node_function_and_at_the_extremes():
    graph, x = graph_named("split row"), normal(32, 40)
    layer = program(lambda *_: tg.ones(()), node=lambda dst, _, p: F.dropout(dst.x, p))
    torch.manual_seed(0)
    mask = F.dropout(tg.ones((32, 40), dtype=tg.float64), 0.5).to_torch(copy=True)
    torch.manual_seed(0)
    for p, expected in [(0.5, x * mask), (1, x * 0), (0, x * 1)]:
        assert_same(layer(graph, {}, {"x": x}, p=p), expected, [x])
    with pytest.raises(ValueError, match="between 0 and 1"):
        layer(graph, {}, {"x": x}, p=1.5)


def relational(weight, table, kind, x, words):
    """A matrix for each type of edge, as in RGCN, and two embeddings that share a table."""
    embedded = F.embedding(words, table, padding_idx=2).sum(1)
    return torch.bmm(x[:, None], weight[kind])[:, 0] * embedded + table[words[:, 0] - 700]


@pytest.mark.parametrize("plan", [*PLANS, "deterministic"])
def test_tables_of_any_length(plan, backend):
    graph, j, i = ends_of("split row")
    inputs = weight, table, x = normal(90, 3, 2), normal(700, 2, seed=1), normal(30, 3, seed=2)
    kind, words = torch.arange(len(j)) % 90, torch.arange(60).reshape(30, 2) ** 2 % 700 + 2
    if plan in PLANS:
        take_plan(plan)
    layer = program(
        lambda src, dst, edge: relational(weight, table, edge.kind, src.x, src.words),
        tg.sum(deterministic=plan not in PLANS),
        lambda dst, total: total + table[dst.word],
    )
    actual = layer(graph, {"x": x, "words": words}, {"word": torch.arange(32)}, {"kind": kind})
    expected = table[:32].index_add(0, i, relational(weight, table, kind, x[j], words[j]))
    assert_same(actual, expected, inputs)


def test_second_derivatives_of_a_table(oracle):
    graph, kind = graph_named("duplicates"), torch.tensor([0, 2, 2, 1, 0, 2])

    def squares(table):
        return tg.map_edges(lambda s, d, e: table[e.kind] ** 2, graph, edge={"kind": kind})

    assert torch.autograd.gradgradcheck(squares, [normal(3, 2)])


@pytest.mark.parametrize(
    ("function", "bad", "error", "text"),
    [
        (lambda k: torch.ones(99, 2)[k], 99, IndexError, r"index 99 is outside .*\[0, 99\)"),
        (lambda k: torch.ones(99, 2)[k], -(2**40), IndexError, f"index {-(2**40)} is outside"),
        (lambda k: F.embedding(k, torch.ones(99, 2)), -1, IndexError, "index -1 is outside"),
        (lambda k: F.one_hot(k, 3), 3, IndexError, "class 3 is outside"),
        (lambda k: 7 // k, 0, ZeroDivisionError, "by zero"),
    ],
)
def test_a_value_that_torch_refuses_is_an_error(function, bad, error, text, backend):
    graph, k = graph_named("duplicates"), torch.tensor([1, 2, 1])
    layers = [
        program(lambda src, dst, edge: function(src.k)),
        program(lambda src, dst, edge: src.k, node=lambda dst, _: function(dst.k)),
    ]
    for layer in layers:
        layer(graph, ndata={"k": k})
        with pytest.raises(error, match=text):
            layer(graph, ndata={"k": torch.tensor([1, bad, 1])})


def test_a_table_larger_than_the_budget(tmp_path):
    graph, j, i = ends_of("empty rows")
    table, words = normal(100_000, 8), torch.arange(14) * 7000
    words[13] = 10**9  # of a node without edges
    layer = program(lambda src, dst, edge: table[src.word] * table[edge.word + 1])
    with tg.execution(memory={"ram": "2MiB"}, eviction="lru", spill_dir=tmp_path):
        np.save(tmp_path / "table.npy", table.detach().numpy())
        theirs, table = table, tg.open_array(tmp_path / "table.npy", requires_grad=True)
        actual = layer(graph, {"word": words.numpy()}, {}, {"word": i.numpy()})
        (gradient,) = tg.autograd.grad(actual.sum(), [table])
        expected = theirs.new_zeros(14, 8).index_add(0, i, theirs[words[j]] * theirs[i + 1])
        np.testing.assert_allclose(actual.to_numpy(), expected.detach())
        np.testing.assert_allclose(
            gradient.to_numpy(), *torch.autograd.grad(expected.sum(), theirs)
        )
        with pytest.raises(IndexError, match="index 100000 is outside"):
            layer(graph, {"word": np.full(14, 100_000)}, {}, {"word": i.numpy()}).realize()


def test_a_prepared_call_refuses_to_repeat_a_mask():
    layer = program(lambda src, dst, edge: F.dropout(src.x))
    with pytest.raises(TypeError, match="same random values every time"):
        layer.prepare(graph_named("duplicates"), {"x": torch.ones(3)}, {})
