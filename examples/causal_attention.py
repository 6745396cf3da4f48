"""Causal attention as message passing on a triangular graph, whose pairs are never stored.

python examples/causal_attention.py [POSITIONS]
"""

import sys

import torch

import tiga as tg


class Attention(tg.MessagePassing):
    reducer = tg.online_softmax()

    def edge(self, src, dst, edge):
        score = (src.key * dst.query).sum(-1) * src.key.shape[-1] ** -0.5  # (edges, heads)
        return self.reducer(score, src.value)


def main(positions=2048, heads=4, width=64):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, positions, heads, width).unbind()
    inputs = [each.requires_grad_() for each in (query, key, value)]
    attention, graph = Attention(), tg.Graph.triangular(positions)
    with tg.execution(memory={"ram": "256MiB"}):
        result = attention(graph=graph, src={"key": key, "value": value}, dst={"query": query})
        result.square().sum().backward()
    print(attention.explain())
    return inputs, result


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
