"""A whole training loop keeps to its budget, in a process of its own."""

from tests.storage.processes import python_output

BUDGET = 64 << 20

JOB = f"""
    import sys
    import torch
    import torch.nn.functional as F
    from torch import nn
    import tiga as tg

    class Sum(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return src.x

    def peak_after_training(rows):
        model = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout())
        last = nn.Linear(128, 8)
        optimizer = torch.optim.SGD([*model.parameters(), *last.parameters()], lr=0.1)
        with tg.execution(memory={{"ram": {BUDGET}}}, eviction="lru", spill_dir=sys.argv[1]) as run:
            graph, x = tg.Graph.regular(rows, 2), tg.randn((rows, 128), 0).spill().as_torch()
            y, mask = x[:, :8].argmax(1), x[:, 8] > 0
            for _ in range(2):
                optimizer.zero_grad()
                out = last(Sum()(graph, ndata={{"x": model(x)}}))
                F.cross_entropy(out[mask], y[mask]).backward()
                optimizer.step()
            return run.memory_report()["peak_rss_bytes"]

    print(peak_after_training(10), peak_after_training(140_000))
"""


def test_training_on_features_larger_than_the_budget(tmp_path):
    baseline, peak = map(int, python_output(JOB, tmp_path).split())
    assert peak - baseline <= 1.1 * BUDGET
