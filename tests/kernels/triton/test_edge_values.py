"""Random values, values for each edge and look-up tables, against the oracle."""

import pytest
import torch
import torch.nn.functional as F

import tiga as tg
from tests.kernels.triton.support import assert_conforms, by_triton, graph_of
from tests.messages.support import normal, program

GRAPH = graph_of([3, 0, 11, 2])


def test_dropout_and_noise():
    def noisy(graph, x):
        torch.manual_seed(0)
        return tg.map_edges(
            lambda src, *_: F.dropout(src.x) * torch.randn_like(src.x), graph, {"x": x}
        )

    assert_conforms(noisy, GRAPH, [normal(9, 3)])


@pytest.mark.parametrize("deterministic", [False, True])
def test_tables(deterministic):
    def relational(graph, x, weight, kind):
        layer = program(
            lambda src, dst, edge: torch.bmm(src.x[:, None], weight[edge.kind])[:, 0],
            tg.sum(deterministic=deterministic),
        )
        return layer(graph, {"x": x}, {}, {"kind": kind})

    inputs = [normal(9, 3), normal(5, 3, 2), torch.arange(16) % 5]
    assert_conforms(relational, GRAPH, inputs)
    with pytest.raises(IndexError, match="index 5 is outside"):
        by_triton(relational, GRAPH, [*inputs[:2], inputs[2] + 1])
