"""PyG's GraphSAGE and GAT, converted. They take ordinary tensors, and store no message."""

import torch
from torch.nn import functional as F
from torch_geometric.nn import GAT, GraphSAGE

import tiga.pyg


def main(kind, nodes=1000, steps=40):
    """Find four communities, from features that are too noisy without the neighbours'."""
    torch.manual_seed(0)
    labels, dst = torch.arange(nodes) % 4, torch.randint(nodes, (10 * nodes,))
    edge_index = torch.stack([(dst + 4 * torch.randint_like(dst, nodes)) % nodes, dst])
    x = F.one_hot(labels, 8) + torch.randn(nodes, 8)

    model = tiga.pyg.convert(kind(8, 8, num_layers=2, out_channels=4))
    optimizer, half = torch.optim.Adam(model.parameters(), lr=0.05), nodes // 2
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model(x, edge_index)
        F.cross_entropy(logits[:half], labels[:half]).backward()
        optimizer.step()
    accuracy = (logits.argmax(1) == labels)[half:].double().mean().item()
    print(f"{kind.__name__} is right on {accuracy:.1%} of the nodes that were left out")
    return accuracy


if __name__ == "__main__":
    main(GraphSAGE)
    main(GAT)
