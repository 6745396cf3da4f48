"""Models on paged tensors against the same models in Torch, in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tiga as tg
from tests.interop.paged.support import *
from tiga.interop.paged import PagedTensor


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
