"""The order of copies and kernels, as the test device sees it; and that it does see mistakes."""

import threading

import numpy as np
import pytest
import torch

import tiga as tg
from tests.device.backends import late_triton
from tests.device.card import Race
from tests.device.support import assert_close, get, gradients, live, native, put
from tests.messages.support import (
    BLOCKS,
    REDUCERS,
    call_of,
    every_role,
    graph_named,
    inputs_for,
    normal,
    program,
    take_plan,
)
from tiga.paging.passes.transfers import Departures
from tiga.storage.device.memory import DeviceMemory, DeviceWorkspace
from tiga.storage.rows import InMemory
from tiga.tensors.creation import from_source

KiB = 1024
BUDGETS = {"device": 64 * KiB, "host-pinned": 16 * KiB}
NODES, DEGREE = 8192, 8
WEIGHTED = program(lambda src, dst, edge: edge.w * dst.y)


def paged_job(card, weights=InMemory, **options):
    """Ten times the device budget, in and out. It raises unless all was in order and in budget."""
    w, y = np.random.default_rng(0).random(NODES * DEGREE), np.arange(float(NODES))
    with tg.execution(memory=BUDGETS) as scope:
        graph, device = tg.Graph.regular(NODES, DEGREE, device="cuda"), tg.Device("cuda")
        fields = {"y": from_source(InMemory(y), device=device)}
        edge = {"w": from_source(weights(w), device=device)}
        try:
            result = WEIGHTED(graph, {}, fields, edge, **options).to_numpy()
        finally:
            assert live(scope)["host-pinned"] == live(scope)["device"] == 0
    assert card.peak <= BUDGETS["device"], "the device tier passed its budget"
    assert card.pinned_peak <= BUDGETS["host-pinned"], "the pinned tier passed its budget"
    np.testing.assert_allclose(result, w.reshape(NODES, -1).sum(1) * y)


@pytest.mark.parametrize("options", [{"prefetch": False}, {"prefetch_depth": 5}])
def test_a_paged_pass_is_in_order_and_in_budget(late_card, options):
    paged_job(late_card, **options)
    assert late_card.log.count("kernel") > 10


def test_reading_copying_and_computing_overlap(late_card):
    """A page is read and sent while a kernel is waiting to run, as is another's result fetched."""
    seen, queue = set(), late_card.queue

    def watch(name, *args):
        stream = late_card._stream
        seen.update((name, work.name) for work in late_card._pending if work.stream != stream)
        queue(name, *args)

    late_card.queue = watch
    paged_job(late_card)
    assert {("upload", "kernel"), ("download", "kernel")} <= seen


def without_waiting(card, is_skipped):
    after = card.after
    card.after = lambda event: None if is_skipped() else after(event)


def on_reader():
    return threading.current_thread().name.startswith("tiga-reader")


def test_it_sees_a_kernel_that_starts_before_its_page_arrives(late_card):
    without_waiting(late_card, lambda: late_card._stream == "default")
    with pytest.raises(Race, match="kernel may run before an earlier upload"):
        paged_job(late_card, prefetch=False)
    late_card.races.clear()


def test_it_sees_a_page_that_is_overwritten_under_its_kernel(late_card, monkeypatch):
    monkeypatch.setattr(Departures, "add", lambda *_: None)  # which would wait for the kernel
    without_waiting(late_card, on_reader)
    with pytest.raises(Race, match="upload may run before an earlier kernel"):
        paged_job(late_card)
    late_card.races.clear()


def test_it_sees_a_result_that_is_fetched_before_its_kernel_ends(late_card):
    without_waiting(late_card, lambda: late_card._stream != "default" and not on_reader())
    with pytest.raises(Race, match="download may run before an earlier kernel"):
        paged_job(late_card)
    late_card.races.clear()


def test_it_sees_a_pinned_slot_that_is_reused_early(late_card, monkeypatch):
    monkeypatch.setattr(DeviceWorkspace, "_idle_slot", lambda self: self._slots.get())
    with pytest.raises(Race, match=r"slot was reused|download may run before an earlier upload"):
        paged_job(late_card, prefetch=False)
    late_card.races.clear()


@pytest.mark.parametrize("tier", ["device", "pinned"])
def test_it_sees_a_tier_that_passes_its_budget(late_card, tier, monkeypatch):
    allocate, pinned = DeviceMemory.allocate, late_card.pinned

    def twice(self, shape, dtype, what):
        return allocate(self, (2, *shape), dtype, what)[0]

    if tier == "device":
        monkeypatch.setattr(DeviceMemory, "allocate", twice)
    else:
        late_card.pinned = lambda nbytes: pinned(2 * nbytes)[:nbytes]
    with pytest.raises(AssertionError, match=f"the {tier} tier passed its budget"):
        paged_job(late_card)


def test_a_failed_read_reaches_the_caller_and_leaves_nothing_behind(late_card):
    class Failing(InMemory):
        resident = False

        def read(self, start, out):
            if start > NODES:
                raise OSError("the disk is gone")
            super().read(start, out)

    with pytest.raises(OSError, match="the disk is gone"):
        paged_job(late_card, Failing)
    assert not [work for work in late_card._pending if work.name != "kernel"]
    paged_job(late_card)


@pytest.mark.parametrize("name", ["sum", "softmax"])
def test_a_warm_call_only_queues_work_on_the_caller_s_stream(late_card, name):
    layer, graph = every_role(REDUCERS[name]()), graph_named("split row")
    inputs = inputs_for(graph)
    inputs[-1] = inputs[-1].detach()  # a parameter's gradient is summed on the host
    expected = layer.reference(**call_of(graph, *inputs))
    expected = [expected, *torch.autograd.grad(expected.sum(), inputs[:-1])]
    graph = tg.Graph.from_csr(*(put(x.int()) for x in graph.resolve_csr()), num_src=graph.num_src)
    leaves, one = list(map(put, inputs)), put(torch.ones((), dtype=torch.float64))
    with late_card.using(stream := late_card.new_stream()):
        for _ in range(2):
            late_card.log.clear()
            result = layer(**call_of(graph, *leaves))
            forward = list(late_card.log)
            found = gradients(result, leaves[:-1], one.expand(result.shape))
        assert forward == ["kernel"]
        assert {"upload", "download", "wait"}.isdisjoint(late_card.log)
        assert {work.stream for work in late_card._pending} == {stream}
        assert_close([result, *found], expected)


@pytest.mark.parametrize("plan", [None, BLOCKS], ids=["resident", "paged"])
def test_the_triton_runner_takes_the_device_s_pages(late_card, plan, monkeypatch):
    late_card.backend, graph = late_triton(late_card), graph_named("rectangular")
    layer, x = program(lambda src, dst, edge: src.x), normal(19).detach()
    if plan:
        take_plan(plan)
    result = layer(graph.to("cuda"), {"x": native(x)}, {})
    expected = layer.reference(graph, {"x": x}, {})
    assert_close([result.sum(), result], [expected.sum(), expected])
    assert result.execution["backend"] == "cuda-triton"


def test_resident_routines_stay_on_the_device(late_card):
    x = tg.tensor(np.ones((4, 4)), device="cuda")
    late_card.log.clear()
    result = tg.concat([x @ x.T, tg.zeros((1, 4), dtype=tg.float64)]).realize()
    assert {"matmul", "copy"} <= set(late_card.log)
    assert {"upload", "download", "wait"}.isdisjoint(late_card.log)
    assert get(result).tolist() == [[4] * 4] * 4 + [[0] * 4]
