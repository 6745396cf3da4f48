"""Graph attention. Scores, softmax and weighted sum are one kernel, with no value for each edge."""

import torch
from torch.nn import functional as F

import tiga as tg


class Attend(tg.MessagePassing):
    reducer = tg.online_softmax()

    def edge(self, src, dst, edge, sender, receiver):
        score = (src.h * sender).sum(-1) + (dst.h * receiver).sum(-1)  # (edges, heads)
        return self.reducer(F.leaky_relu(score, 0.2), src.h)


class Layer(torch.nn.Module):
    def __init__(self, inputs, heads=2, width=4):
        super().__init__()
        self.attend, self.linear = Attend(), torch.nn.Linear(inputs, heads * width)
        self.sender = torch.nn.Parameter(torch.randn(heads, width) / width)
        self.receiver = torch.nn.Parameter(torch.randn(heads, width) / width)

    def forward(self, graph, x):
        h = self.linear(x).unflatten(1, self.sender.shape)
        heads = self.attend(graph=graph, ndata={"h": h}, sender=self.sender, receiver=self.receiver)
        return heads.mean(1)


def main(nodes=1000, steps=40):
    """Find four communities, from features that are too noisy without the neighbours'."""
    torch.manual_seed(0)
    labels, dst = torch.arange(nodes) % 4, torch.randint(nodes, (10 * nodes,))
    src = (dst + 4 * torch.randint_like(dst, nodes)) % nodes
    graph = tg.Graph.from_coo(src, dst, num_src=nodes, num_dst=nodes)
    x = F.one_hot(labels, 8) + torch.randn(nodes, 8)

    first, second = layers = torch.nn.ModuleList([Layer(8), Layer(4)])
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
