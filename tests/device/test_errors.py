"""What is missing, and what does not fit."""

import sys

import numpy as np
import pytest
import torch

import tiga as tg
from tests.device.support import live
from tiga.storage.device import accelerator

MiB = 1 << 20


@pytest.fixture
def no_device(monkeypatch):
    monkeypatch.setattr(accelerator, "attached", {})
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.mark.usefixtures("no_device")
def test_every_way_of_asking_names_the_missing_gpu(tmp_path):
    np.save(tmp_path / "x.npy", [1.0])

    def in_scope():
        with tg.execution(device="cuda"):
            tg.empty(1)

    for ask in (
        lambda: tg.tensor([1.0], device="cuda"),
        lambda: tg.tensor([1.0]).to("cuda"),
        lambda: tg.load(tmp_path / "x.npy", device="cuda"),
        lambda: tg.Graph.dense(2, device="cuda"),
        lambda: tg.Graph.dense(2).to("cuda"),
        in_scope,
    ):
        with pytest.raises(RuntimeError, match="cuda:0 needs an NVIDIA GPU and its driver"):
            ask()


@pytest.mark.usefixtures("no_device")
@pytest.mark.parametrize("absent", ["torch", "triton", "torch and triton"])
def test_missing_packages_are_named(absent, monkeypatch):
    for name in absent.split(" and "):
        monkeypatch.setitem(sys.modules, name, None)
    names = absent.replace(" and", "")
    for error in (RuntimeError, ModuleNotFoundError):
        with pytest.raises(error, match=rf"needs {absent} \(run: pip install {names}\)"):
            tg.zeros(1, device="cuda")


@pytest.mark.usefixtures("no_device")
def test_a_cpu_build_of_torch_and_too_few_gpus_are_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(RuntimeError, match="cuda:2 needs 3 GPUs, but Torch finds only 2"):
        tg.zeros(1, device="cuda:2")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(RuntimeError, match="needs a build of Torch with CUDA"):
        tg.zeros(1, device="cuda")


@pytest.mark.usefixtures("card")
def test_a_failed_allocation_gives_the_figures_and_the_process_goes_on():
    with tg.execution(device="cuda") as scope:
        x = tg.tensor([1.0, 2.0])
        with pytest.raises(
            MemoryError, match=r"4 TiB on cuda:0, which has .*B free; Tiga holds 8 B"
        ):
            tg.empty(1 << 40)
        assert (x.tolist(), live(scope)["device"]) == ([1, 2], 8)


def test_so_does_one_inside_torch(card, monkeypatch):
    def matmul(*args, out):
        raise torch.cuda.OutOfMemoryError("Tried to allocate 2.00 GiB")

    x = tg.tensor([[1.0, 2.0]], device="cuda")
    monkeypatch.setattr(torch, "matmul", matmul)
    with pytest.raises(MemoryError, match=r"matmul on cuda:0: Tried to allocate 2\.00 GiB"):
        (x @ x.T).tolist()
    assert x.tolist() == [[1, 2]]


def test_idle_values_make_room_when_somebody_else_has_filled_the_device(late_card):
    idle = tg.tensor(np.ones(MiB // 2), device="cuda")
    theirs = late_card.empty((9 * MiB,), np.dtype(np.uint8))
    new = tg.tensor(np.ones(MiB // 2), device="cuda")
    assert [x.residency["resident"] for x in (idle, new)] == [False, True]
    del theirs
    assert idle.to_numpy().sum() == MiB // 2


@pytest.mark.usefixtures("late_card")
def test_paging_needs_some_pinned_memory(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(MiB // 8))
    with tg.execution(device="cuda", memory={"device": "64KiB", "host-pinned": 0}) as scope:
        with pytest.raises(MemoryError, match=r"of pinned RAM; 0 B of the 0 B budget"):
            tg.open_array(tmp_path / "x.npy").sum().item()
        assert not any(live(scope).values())
