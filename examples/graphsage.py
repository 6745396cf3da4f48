"""GraphSAGE: each node joins its own features with the mean of its neighbours'."""

import torch
from torch.nn import functional as F

import tiga as tg


class NeighbourMean(tg.MessagePassing):
    reducer = tg.mean(empty=0)

    def edge(self, src, dst, edge):
        return src.x


class Layer(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.mean, self.linear = NeighbourMean(), torch.nn.Linear(2 * inputs, outputs)

    def forward(self, graph, x):
        return self.linear(torch.cat([x, self.mean(graph=graph, ndata={"x": x})], dim=1))


def main(nodes=1000, steps=40):
    """Find four communities, from features that are too noisy without the neighbours'."""
    torch.manual_seed(0)
    labels, dst = torch.arange(nodes) % 4, torch.randint(nodes, (10 * nodes,))
    src = (dst + 4 * torch.randint_like(dst, nodes)) % nodes
    graph = tg.Graph.from_coo(src, dst, num_src=nodes, num_dst=nodes)
    x = F.one_hot(labels, 8) + torch.randn(nodes, 8)

    first, second = layers = torch.nn.ModuleList([Layer(8, 8), Layer(8, 4)])
    optimizer, half = torch.optim.Adam(layers.parameters(), lr=0.05), nodes // 2
    for _ in range(steps):
        optimizer.zero_grad()
        logits = second(graph, F.elu(first(graph, x)))
        F.cross_entropy(logits[:half], labels[:half]).backward()
        optimizer.step()
    accuracy = (logits.argmax(1) == labels)[half:].double().mean().item()
    print(f"accuracy on the nodes that were left out: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
