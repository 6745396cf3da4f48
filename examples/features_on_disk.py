"""Full-batch training on features that are several times the memory budget, and stay on disk."""

import tempfile

import numpy as np
import torch
from torch.nn import functional as F

import tiga as tg


class Classify(tg.MessagePassing):
    reducer = tg.mean(empty=0)

    def edge(self, src, dst, edge):
        return src.x

    def node(self, dst, mean, linear):
        return linear(dst.x + mean)


def write_problem(folder, nodes, width):
    """Four communities. One feature in each node hints at its community."""
    generator, labels = np.random.default_rng(0), np.arange(nodes) % 4
    dst = np.arange(nodes).repeat(8)
    src = (dst + 4 * generator.integers(nodes, size=len(dst))) % nodes
    x = generator.standard_normal((nodes, width), np.float32)
    x[np.arange(nodes), labels] += 2
    tg.save(tg.Graph.from_coo(src, dst), f"{folder}/graph.gfg")
    np.save(f"{folder}/x.npy", x)
    return torch.from_numpy(labels)


def main(nodes=100_000, width=64, budget="8MiB", steps=10):
    torch.manual_seed(0)
    classify, linear = Classify(), torch.nn.Linear(width, 4)
    optimizer = torch.optim.Adam(linear.parameters(), lr=0.1)
    with tempfile.TemporaryDirectory() as folder:
        labels = write_problem(folder, nodes, width)
        with tg.execution(memory={"ram": budget}, eviction="lru", spill_dir=folder) as run:
            graph, x = tg.load(f"{folder}/graph.gfg"), tg.open_array(f"{folder}/x.npy")
            for _ in range(steps):
                optimizer.zero_grad()
                logits = classify(graph=graph, ndata={"x": x}, linear=linear)
                F.cross_entropy(logits, labels).backward()
                optimizer.step()
    accuracy = (logits.argmax(1) == labels).double().mean().item()
    peak = run.memory_report()["peak_bytes"]["ram"]
    print(classify.explain())
    print(f"accuracy {accuracy:.1%}, from {x.nbytes:,} bytes of features in {peak:,} bytes of RAM")
    return accuracy, x.nbytes / peak


if __name__ == "__main__":
    main()
