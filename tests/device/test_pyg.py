import pytest
import torch

import tiga as tg

gnn = pytest.importorskip("torch_geometric.nn")


@pytest.mark.parametrize("kind", [gnn.GCN, gnn.GraphSAGE, gnn.GAT])
def test_a_converted_model_trains_on_the_device(kind, card, tmp_path):
    import tiga.pyg
    from tests.pyg.support import assert_same, problem, step, twins

    torch.manual_seed(0)
    tiga.pyg.save(data := problem(3000, 6000, 8), tmp_path / "g.gfg")
    original, converted = twins(kind(8, 3, 1))
    memory = {"ram": "1MiB", "device": "256KiB"}
    with tg.execution(device="cuda", memory=memory, eviction="lru", spill_dir=tmp_path):
        loaded = tiga.pyg.load(tmp_path / "g.gfg")
        got = step(converted.to(loaded.x.device), loaded, ())
        assert str(tg.from_torch(converted(loaded.x, loaded.edge_index)).device) == "cuda:0"
    assert_same(got, step(original, data, ()))
