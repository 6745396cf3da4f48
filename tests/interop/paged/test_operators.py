"""Torch's functions on paged tensors, against Torch: values, dtypes and gradients."""

import pytest
import torch
import torch.nn.functional as F

from tests.interop.paged.support import (
    CLASSES,
    ROWS,
    WIDTH,
    assert_same,
    paged,
    small_budget,
)

torch.manual_seed(1)
X = torch.randn(ROWS, WIDTH, dtype=torch.float64)
W = torch.randn(WIDTH, WIDTH, dtype=torch.float64)
LABELS = torch.randint(CLASSES, (ROWS,))
MASK = torch.rand(ROWS) < 0.5
INDEX = torch.randint(-ROWS, ROWS, (ROWS // 2,))
GRAPHS = torch.arange(ROWS) // 500
WEIGHTS = torch.rand(CLASSES, dtype=torch.float64)


def scattered(x, how, index, **options):
    index = index[:, None].expand_as(x)
    return x.new_zeros(7, WIDTH).scatter_reduce_(0, index, x, how, **options)


def written(x, write):
    x = x * 2
    write(x)
    return x


def views_follow_their_base(x, w, on):
    base = x * 1
    column, before = base[:, 1], base + 0
    base.mul_(3)
    base.t()[2].zero_()
    base.t().reshape(-1).add_(5)  # a copy
    base[5:].diagonal().neg_()
    base[::2, 3:5] += w[0, :2]
    return base + before, column * 1


def assigned(x, w, on):
    y = x * 1
    y[on(MASK)] = 0
    y[on(torch.arange(0, ROWS, 3))] = x[::3] * w[0]
    y[on(~MASK)] += w[1]
    return y


def logits(x):
    return x[:, :CLASSES]


CASES = {
    "linear": lambda x, w, on: (F.linear(x, w, w[0]), x @ w[0], x.view(-1, 3, 4) @ w[:4]),
    "products of rows": lambda x, w, on: (
        x.t() @ x,
        torch.einsum("abc,bcd->abd", x.view(-1, 3, 4), w.view(3, 4, -1)),
    ),
    "activations": lambda x, w, on: torch.stack(
        [F.elu(x), F.gelu(x), F.silu(x), F.leaky_relu(x), F.softplus(x), x.tanh(), x.sigmoid()]
    ).sum(0),
    "more activations": lambda x, w, on: (
        F.prelu(x, w[0]),
        F.selu(x) + F.mish(x) + F.logsigmoid(x) + F.relu6(x),
        F.glu(x),
    ),
    "softmax": lambda x, w, on: (x.softmax(1), x.log_softmax(-1), x.softmax(0)),
    "layer norm": lambda x, w, on: (
        F.layer_norm(x, [WIDTH], w[0], w[1]),
        F.rms_norm(x, [WIDTH], w[2]),
    ),
    "other norms": lambda x, w, on: (F.normalize(x), F.group_norm(x, 3, w[0], w[1])),
    "batch norm": lambda x, w, on: (
        F.batch_norm(x.view(-1, 3, 4), None, None, w[0, :3], training=True),
        F.batch_norm(x, W[2], W[3].abs(), w[0], w[1]),
    ),
    "statistics": lambda x, w, on: (
        (x - x.mean()) / x.std(unbiased=False),
        x.var(0),
        x.max(0).values,
        x.norm(),
    ),
    "jumping knowledge": lambda x, w, on: (
        torch.cat([x, x @ w], -1),
        torch.stack([x, x @ w], -1).max(-1)[0],
    ),
    "rows": lambda x, w, on: (x[on(MASK)], x[MASK], x[on(INDEX)], x[INDEX[:5]], x[10:-7:2], x[3]),
    "elements": lambda x, w, on: (
        x[x > 1],
        x[:, [3, 0]],
        x[on(torch.arange(ROWS)), on(LABELS)],
        x.gather(1, on(LABELS)[:, None]),
        w[on(LABELS)],
        F.embedding(on(LABELS), w, padding_idx=1),
    ),
    "cross entropy": lambda x, w, on: (
        F.cross_entropy(logits(x), on(LABELS)),
        F.cross_entropy(logits(x), LABELS, WEIGHTS, ignore_index=2, label_smoothing=0.1),
        F.cross_entropy(logits(x), on(LABELS), reduction="none", ignore_index=0),
        F.cross_entropy(x, on(X.softmax(1)), reduction="sum"),
        F.nll_loss(logits(x), on(LABELS), WEIGHTS, reduction="sum"),
    ),
    "other losses": lambda x, w, on: (
        F.mse_loss(x, on(X.flip(0))),
        F.l1_loss(x, on(X.flip(0)), reduction="sum") + F.huber_loss(x, on(X.flip(0))),
        F.binary_cross_entropy_with_logits(x, on(X.sigmoid()), W[0].abs(), pos_weight=W[1].abs()),
        F.binary_cross_entropy_with_logits(x[:, 0], on(MASK).double(), reduction="none"),
    ),
    "accuracy": lambda x, w, on: (
        (logits(x).argmax(1) == on(LABELS))[on(MASK)].double().mean() * x.sum()
    ),
    "pooling": lambda x, w, on: (
        x.new_zeros(7, WIDTH).scatter_add_(0, on(GRAPHS)[:, None].expand_as(x), x),
        torch.zeros(7, WIDTH, dtype=x.dtype).index_add(0, GRAPHS, x, alpha=2),
        scattered(x, "amax", GRAPHS, include_self=False),
        scattered(x, "mean", on(GRAPHS)),
    ),
    "order": lambda x, w, on: (*x.topk(2), *x[:, 0].sort(descending=True)),
    "shape in place": lambda x, w, on: written(x, lambda y: y.unsqueeze_(1).transpose_(1, 2)) * 2,
    "views": views_follow_their_base,
    "assignment": assigned,
    "in place": lambda x, w, on: written(
        x, lambda y: y.add_(w[0]).clamp_(min=0.1).pow_(-0.5).masked_fill_(x > 1, 0)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_torchs(name, tmp_path, oracle):
    def outcome(on):
        x, w = on(X.clone()).requires_grad_(), W.clone().requires_grad_()
        results = CASES[name](x, w, on)
        results = results if isinstance(results, tuple) else [results]
        sum((y * y.detach().cos()).sum() for y in results).backward()
        return *results, x.grad, torch.zeros(()) if w.grad is None else w.grad

    with small_budget(tmp_path, "400KiB"):  # X is over a third of it, so Torch cannot step in
        for actual, expected in zip(outcome(paged), outcome(lambda x: x), strict=True):
            assert_same(actual, expected)
