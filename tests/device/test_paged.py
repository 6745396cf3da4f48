"""Paged Torch tensors whose passes run on the device."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import tiga as tg
from tests.device.support import on_disk, put

ROWS = 4000


class Sum(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return src.x


def test_a_model_trains_with_its_rows_on_the_device(card, tmp_path):
    torch.manual_seed(0)
    x, y = torch.randn(ROWS, 8, dtype=torch.float64), torch.randint(3, (ROWS,))
    mask, (src, dst) = torch.rand(ROWS) < 0.5, torch.randint(ROWS, (2, 3 * ROWS))
    model = nn.ModuleList([nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)]).double()
    expected = copy.deepcopy(model)

    def step(model, x, y, mask, total):
        hidden = model[1](total(model[0](x))).relu()
        loss = F.cross_entropy(model[2](hidden)[mask], y[mask])
        loss.backward()
        return [loss, *(each.grad for each in model.parameters()), *model.buffers()], hidden

    wanted, _ = step(expected, x, y, mask, lambda x: torch.zeros_like(x).index_add(0, dst, x[src]))
    memory = {"ram": "1MiB", "device": "256KiB"}
    with tg.execution(device="cuda", memory=memory, eviction="lru", spill_dir=tmp_path):
        edges = tg.Graph.from_coo(src, dst, num_src=ROWS, num_dst=ROWS).resolve_csr()
        graph = tg.Graph.from_csr(*map(put, edges), num_src=ROWS)
        fields = [
            on_disk(each, tmp_path / f"{n}.npy").as_torch() for n, each in enumerate([x, y, mask])
        ]
        model.to(fields[0].device)
        found, hidden = step(model, *fields, lambda x: Sum()(graph, ndata={"x": x}))
    assert str(tg.from_torch(hidden).device) == "cuda:0"
    torch.testing.assert_close([each.cpu() for each in found], wanted)
