"""Random values, values for each edge and look-up tables, against the oracle."""

import torch
import torch.nn.functional as F

import tiga as tg
from tests.kernels.triton.support import assert_conforms, graph_of
from tests.messages.support import normal

GRAPH = graph_of([3, 0, 11, 2])


def test_dropout_and_noise():
    def noisy(graph, x):
        torch.manual_seed(0)
        return tg.map_edges(
            lambda src, *_: F.dropout(src.x) * torch.randn_like(src.x), graph, {"x": x}
        )

    assert_conforms(noisy, GRAPH, [normal(9, 3)])
