import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import graph_named, normal, program
from tiga.compiler import fusion


def test_each_call_reads_the_inputs_again_and_schedules_nothing(backend, monkeypatch):
    x, w = np.arange(6.0).reshape(2, 3), torch.ones(3, 2, dtype=torch.float64)
    value = tg.repeat(tg.from_numpy(x) * tg.from_torch(w.T), lambda v: v * 2, iterations=2).T
    submit = value.prepare()
    first = submit()
    assert first.tolist() == (4 * x).T.tolist()
    monkeypatch.delattr(fusion, "schedule")
    x += 1
    w *= 3
    assert submit() is first
    assert first.tolist() == (12 * x).T.tolist()
    assert first.execution["backend"] == value.execution["backend"]


def test_the_result_counts_against_the_budget_once():
    with tg.execution(memory={"ram": "6MiB"}) as scope:
        submit = (tg.from_numpy(np.ones(1 << 20, "f4")) * 2).prepare()
        assert submit().sum().item() == 2 << 20
        assert 4 << 20 <= scope.memory_report()["peak_bytes"]["ram"] < 5 << 20


@pytest.mark.parametrize("wrap", [lambda x: x, tg.from_torch], ids=["torch", "native"])
def test_a_prepared_call_equals_a_plain_one(wrap):
    graph, x = graph_named("split row"), normal(30, 3).detach()
    layer = program(lambda src, dst, edge: src.x * src.x, node=lambda dst, total: (total, -total))
    submit = layer.prepare(graph=graph, src={"x": wrap(x)}, dst={})
    for _ in range(2):
        expected = layer.reference(graph=graph, src={"x": x.mul_(2)}, dst={})
        for ours, theirs in zip(submit(), expected, strict=True):
            assert isinstance(ours, torch.Tensor if wrap(x) is x else tg.Tensor)
            np.testing.assert_allclose(np.asarray(ours), theirs)
    assert "forward: plan" in layer.explain()


def test_lru_eviction_is_refused(tmp_path):
    with tg.execution(eviction="lru", spill_dir=tmp_path), pytest.raises(RuntimeError, match="lru"):
        (tg.ones(2) * 2).prepare()
