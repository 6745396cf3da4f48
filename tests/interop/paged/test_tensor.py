"""A paged tensor as an object: reading it, Torch's modes and hooks, and what it refuses."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tiga as tg
from tests.interop.paged.support import ROWS, WIDTH, assert_same, paged, small_budget
from tiga.interop.paged import PagedTensor

X = torch.randn(ROWS, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def scope(tmp_path, oracle):
    with small_budget(tmp_path) as scope:
        yield scope


def test_it_is_read_only_when_asked(tmp_path, scope):
    np.save(tmp_path / "x.npy", X.numpy())
    x = tg.open_array(tmp_path / "x.npy").as_torch()
    header = scope.memory_report()["bytes_read"]
    y = (x @ torch.ones(WIDTH, 2, dtype=x.dtype)).relu()
    assert isinstance(y, torch.Tensor) and (y.shape, y.dtype) == ((ROWS, 2), torch.float64)
    assert repr(y) == f"{y}" == "PagedTensor(shape=(1500, 2), dtype=torch.float64, lazy where)"
    assert tg.from_torch(y).shape == (ROWS, 2)
    assert scope.memory_report()["bytes_read"] == header
    assert x[5, 3].item() == float(x[5, 3]) == X[5, 3].item()
    assert f"{x[5, 3]:.2f}" == f"{X[5, 3]:.2f}"
    assert x[:2].tolist() == X[:2].tolist()
    assert np.array_equal(x.numpy(), X.numpy()) and np.array_equal(np.asarray(x.T), X.numpy().T)
    assert torch.equal(x, X) and torch.allclose(x, X + 1e-12) and not torch.equal(x, -X)


def test_small_results_are_ordinary_and_rows_stay_paged():
    x = paged(X)
    assert {type(y) for y in (x.sum(), x.mean(0), x.t() @ x, x[torch.tensor([1])])} == {
        torch.Tensor
    }
    assert {type(y) for y in (x * 2, x.sum(1) > 0, x[0], x.detach())} == {PagedTensor}


def test_copies_and_checkpoints():
    x = paged(X)
    other, file = copy.deepcopy(x), io.BytesIO()
    torch.save(x, file)
    x.zero_()
    file.seek(0)
    assert_same(torch.load(file), X)
    assert_same(other, X)
    x.data = other + 1
    assert_same(x, X + 1)


def test_hooks_custom_functions_and_checkpointing():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * x * w

        @staticmethod
        def backward(ctx, gradient):
            x, w = ctx.saved_tensors
            return 2 * x * w * gradient, (x * x * gradient).sum(0)

    def gradients(x):
        w = X[0].clone().requires_grad_()
        hidden = checkpoint(lambda x: (x * w).sin(), x, use_reentrant=False)
        hidden.register_hook(lambda gradient: gradient * 3)
        hidden.retain_grad()
        Square.apply(hidden, w).backward(x)
        return w.grad, hidden.grad

    for actual, expected in zip(gradients(paged(X)), gradients(X), strict=True):
        assert_same(actual, expected)
    assert type(gradients(paged(X))[0]) is torch.Tensor


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout())
    model, x = model.double().eval(), paged(X)
    with mode():
        out = model(x[1:]).reshape(-1, 2, 4).log_softmax(-1)
        assert not out.requires_grad
        assert_same(out, model(X[1:]).reshape(-1, 2, 4).log_softmax(-1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    def outcome(x, model):
        with torch.autocast("cpu", dtype):
            out = model(x)
            loss = F.mse_loss(out, x)
        return out, loss, *torch.autograd.grad(loss * 100, model[0].weight)

    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())
    found, wanted = outcome(paged(X.float()), model), outcome(X.float(), model)
    for actual, expected in zip(found, wanted, strict=True):
        assert_same(actual, expected, 0.05)


def test_a_paged_parameter_is_optimised():
    tables = nn.Parameter(paged(X)), nn.Parameter(X.clone())
    for table in tables:
        optimizer = torch.optim.Adam([table], lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            table[::2].sin().sum().backward()
            torch.nn.utils.clip_grad_norm_([table], 1.0)
            optimizer.step()
    assert_same(*tables)


def test_what_is_not_paged_runs_in_torch_if_it_fits():
    x = paged(X).requires_grad_()
    x[:, 0].kthvalue(10).values.backward()
    assert_same(x.grad[:, 0], (X[:, 0] == X[:, 0].kthvalue(10).values).double())
    with pytest.raises(MemoryError, match=r"cannot page Torch's cummax.*140\.6 KiB.*128 KiB"):
        x.cummax(0)


def test_errors_come_from_the_line_that_is_wrong():
    x = paged(X)
    with pytest.raises(IndexError, match="index 1500 is out of bounds"):
        x[torch.arange(1, ROWS + 1)]
    with pytest.raises(IndexError, match="Target 12 is out of bounds"):
        F.cross_entropy(x, torch.full([ROWS], WIDTH))
    with pytest.raises(RuntimeError, match="cannot be cast"):
        x.long().add_(0.5)
    with pytest.raises(RuntimeError, match="more than one element"):
        x[:, :1].expand(-1, 3).add_(1)
    with pytest.raises(RuntimeError, match="view of a paged tensor is a copy"):
        x[:12].view(torch.int64).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.requires_grad_().exp().add_(1).sum().backward()


def test_a_running_total_does_not_keep_its_terms(scope):
    total = paged(X) * 0
    for _ in range(20):
        total += paged(X).cumsum(0).as_tiga().realize().as_torch()
        assert scope.memory_report()["live_bytes"]["nvme"] <= 6 * X.nbytes
    assert_same(total, 20 * X.cumsum(0))


def test_jumping_knowledge_by_an_lstm():
    pyg = pytest.importorskip("torch_geometric.nn")
    layer, xs = pyg.JumpingKnowledge("lstm", WIDTH, 2), [X[:500].float(), X[500:1000].float()]
    found, wanted = layer(list(map(paged, xs))), layer(xs)
    assert_same(found, wanted, 1e-5)
    gradients = (torch.autograd.grad(y.sum(), layer.lstm.weight_ih_l0)[0] for y in (found, wanted))
    assert_same(*gradients, 1e-3)


def test_a_program_takes_and_gives_paged_tensors():
    class Sum(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return src.x

    graph, x, ordinary = tg.Graph.regular(ROWS, 2), paged(X), X.clone()
    program = tg.program(lambda x: Sum()(graph, ndata={"x": x}).tanh())
    found = program(x.requires_grad_()).materialize()
    wanted = Sum().reference(graph, ndata={"x": ordinary.requires_grad_()}).tanh()
    (found.sum() + wanted.sum()).backward()
    assert type(found) is type(x.grad) is PagedTensor
    assert_same(found, wanted)
    assert_same(x.grad, ordinary.grad)
