"""Models on paged tensors against the same models in Torch, in float64."""

import copy
import errno
import gc
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tiga as tg
from tests.interop.paged.support import (
    CLASSES,
    ROWS,
    WIDTH,
    assert_same,
    assert_trains_alike,
    paged,
    small_budget,
)
from tiga.interop.paged import PagedTensor
from tiga.storage.memory.scratch import ScratchFile


@pytest.fixture
def data():
    torch.manual_seed(0)
    x = torch.randn(ROWS, WIDTH, dtype=torch.float64) + 3
    return x, torch.randint(CLASSES, (ROWS,)), torch.rand(ROWS) < 0.6


class Mean(tg.MessagePassing):
    reducer = tg.mean()

    def edge(self, src, dst, edge):
        return src.x


class Sage(nn.Module):
    def __init__(self):
        super().__init__()
        self.src, self.dst = torch.randint(ROWS, (4 * ROWS,)), torch.arange(4 * ROWS) % ROWS
        self.near = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)])
        self.own = nn.ModuleList([nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, CLASSES, False)])
        self.norm = nn.BatchNorm1d(WIDTH)

    def mean(self, x):
        if isinstance(x, PagedTensor):
            graph = tg.Graph.from_coo(self.src, self.dst, num_src=ROWS, num_dst=ROWS)
            return Mean()(graph, ndata={"x": x})
        index = self.dst[:, None].expand(-1, WIDTH)
        return torch.zeros_like(x).scatter_reduce(0, index, x[self.src], "mean", include_self=False)

    def forward(self, x):
        x = self.norm(self.near[0](self.mean(x)) + self.own[0](x)).relu_()
        return self.near[1](self.mean(x)) + self.own[1](x)


def test_graphsage_with_batch_norm(data, tmp_path):
    def loss_of(model, x, y, mask):
        return F.cross_entropy(model(x)[mask], y[mask])

    assert_trains_alike(Sage().double(), loss_of, data, tmp_path)


@pytest.mark.parametrize("name", ["GraphNorm", "InstanceNorm", "LayerNorm", "PairNorm"])
def test_pygs_norms_and_pooling(name, data, tmp_path, oracle):
    pyg = pytest.importorskip("torch_geometric.nn")
    norm = pyg.PairNorm() if name == "PairNorm" else getattr(pyg, name)(WIDTH)

    def loss_of(model, x, batch):
        x = model[1](model[0](x), batch).tanh()
        pooled = [pool(x, batch) for pool in (pyg.global_mean_pool, pyg.global_max_pool)]
        return model[2](torch.cat(pooled, 1)).square().sum()

    model = nn.ModuleList([nn.Linear(WIDTH, WIDTH), norm, nn.Linear(2 * WIDTH, 1)]).double()
    assert_trains_alike(model, loss_of, (data[0], torch.arange(ROWS) // 400), tmp_path, steps=1)


def test_dropout_draws_the_same_mask_in_both_directions(data, tmp_path):
    with small_budget(tmp_path):
        x = paged(data[0]).requires_grad_()
        outputs = []
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            outputs.append(F.dropout(x, 0.25))
        outputs[0].sum().backward()
        first, same, other = (each.whole() for each in outputs)
        assert_same(first, data[0] * x.grad.whole())
        assert F.dropout(x).count_nonzero() / x.numel() == pytest.approx(0.5, abs=0.02)
        assert nn.Dropout().eval()(x) is x
    assert x.grad.whole().unique().tolist() == [0, 4 / 3]
    assert (first == 0).double().mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(first, same) and not torch.equal(first, other)


def test_a_result_keeps_its_values_after_a_step(data, tmp_path):
    model, x = Sage().double(), data[0]
    expected, optimizer = copy.deepcopy(model)(x), torch.optim.Adam(model.parameters(), lr=1)
    with small_budget(tmp_path):
        unread, out = model(paged(x)), model(paged(x))
        out.square().mean().backward()
        optimizer.step()
        assert_same(out, expected)
        tg.from_torch(unread).save(tmp_path / "out.npy")
    assert_same(torch.from_numpy(np.load(tmp_path / "out.npy")), expected)


def scratch(scope):
    return scope.memory_report()["live_bytes"]["nvme"]


def test_scratch_is_less_than_torch_saves_and_backward_releases_it(data, tmp_path):
    model, (x, y, _), saved = Sage().double(), data, {}

    def note(tensor):
        if tensor.shape[:1] == (ROWS,):
            saved[tensor.data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        F.cross_entropy(model(x), y)
    x, y, _ = map(paged, data)
    with small_budget(tmp_path) as scope, no_collector():
        loss = F.cross_entropy(model(x), y)
        assert x.nbytes < scratch(scope) <= sum(each.nbytes for each in saved.values())
        loss.backward()
        assert scratch(scope) == 0


@contextmanager
def no_collector():
    """Scratch must go when its last user does, not at some later collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("in_backward", [False, True])
def test_an_interrupted_epoch_leaves_no_scratch(error, in_backward, data, tmp_path, monkeypatch):
    model, (x, y, _), write, calls = Sage().double(), map(paged, data), ScratchFile.write, []

    def failing(*args):
        calls.append(None)
        if len(calls) == 10:
            raise copy.copy(error)
        write(*args)

    def epoch():
        loss = in_backward and F.cross_entropy(model(x), y)
        monkeypatch.setattr(ScratchFile, "write", failing)
        (loss or F.cross_entropy(model(x), y)).backward()

    with small_budget(tmp_path) as scope:
        with pytest.raises(type(error)):
            epoch()
        gc.collect()
        assert scratch(scope) == 0
        epoch()
    assert not list(tmp_path.iterdir())


class Scaled(tg.MessagePassing):
    def __init__(self):
        self.linear = nn.Linear(WIDTH, WIDTH).double()

    def edge(self, src, dst, edge):
        return src.x * src.x * edge.w[:, None]

    def node(self, dst, aggregate):
        return self.linear(aggregate).tanh() + dst.x


def test_a_large_result_of_ordinary_fields_is_paged(data, tmp_path):
    layer, graph = Scaled(), tg.Graph.regular(ROWS, 2)
    x, w = (
        data[0].div(9).requires_grad_(),
        torch.rand(2 * ROWS, dtype=torch.float64).requires_grad_(),
    )
    inputs = x, w, *layer.parameters()

    def outcome(run):
        out = run(graph, ndata={"x": x}, edge={"w": w})
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return out, *first, *torch.autograd.grad(first[2].square().sum(), inputs)

    with small_budget(tmp_path):
        found = outcome(layer)
    assert [type(each) for each in found[:3]] == [PagedTensor, torch.Tensor, torch.Tensor]
    for actual, expected in zip(found, outcome(layer.reference), strict=True):
        assert_same(actual, expected)
