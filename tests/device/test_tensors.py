"""Tensors on a device: making and moving them, their operations, and their tiers."""

import pickle

import numpy as np
import pytest
import torch

import tiga as tg
from tests.device.support import assert_close, get, live, native, on_disk, put
from tests.messages.support import normal
from tiga.paging.execution.records import value_of

pytestmark = pytest.mark.usefixtures("card")

KiB = 1024
INDEX = np.array([4, 0, 4, 2, 5, 1])


def block(value):
    """64 KiB."""
    return tg.tensor(np.full(8 * KiB, float(value)))


def test_each_constructor_takes_a_device_or_the_scope_s(tmp_path):
    pytest.importorskip("xxhash")
    tg.tensor([1.0, 2.0]).save(tmp_path / "x.tga")
    tg.tensor([1.0, 2.0]).save(tmp_path / "x.npy")

    def made(**device):
        return [
            tg.tensor([1.0, 2.0], **device),
            tg.full(2, 1.5, **device),
            tg.ones(2, requires_grad=True, **device),
            tg.arange(1.0, 3.0, **device),
            tg.open_array(tmp_path / "x.npy", **device),
            tg.zeros_like(tg.empty(2, **device)),
            *(tg.load(tmp_path / x, device=device.get("device")) for x in ("x.tga", "x.npy")),
        ]

    with tg.execution(device="cuda"):
        in_scope, overridden = made(), made(device="cpu")
        assert tg.load(tmp_path / "x.tga").device == tg.Device("cpu")
    for values in (made(device="cuda"), in_scope):
        assert {str(x.device) for x in values} == {"cuda:0"}
        assert [x.tolist() for x in values] == [x.tolist() for x in overridden]
    assert {str(x.device) for x in overridden} == {"cpu"}


@pytest.mark.parametrize("dtype", list(tg.dtypes.DTYPES))
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_a_value_survives_the_round_trip(dtype, shape):
    array = (
        np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(tg.dtypes.DTYPES[dtype].dtype)
    )
    there = tg.from_numpy(array).to("cuda")
    assert there.to("cuda:0") is there
    assert there.residency["resident"]
    np.testing.assert_array_equal(there.cpu().to_numpy(), array, strict=True)
    assert (str(there.device), str(there.cpu().device)) == ("cuda:0", "cpu")


def test_a_copy_is_differentiable_and_each_gradient_is_beside_its_input():
    x = tg.tensor([1.0, 2.0], requires_grad=True)
    y = x.to("cuda")
    for output, wanted in (((y * y).cpu().sum(), [2, 4]), (y.sum(), [1, 1])):
        gradients = tg.autograd.grad(output, [x, y])
        assert [(str(g.device), g.tolist()) for g in gradients] == [
            ("cpu", wanted),
            ("cuda:0", wanted),
        ]


def test_devices_do_not_mix_except_for_a_cpu_scalar():
    x = tg.tensor([1.0, 2.0], device="cuda")
    with pytest.raises(ValueError, match=r"on cuda:0 and on cpu; move one with \.to"):
        x + tg.tensor([1.0, 2.0])
    assert (x * tg.tensor(3.0)).tolist() == [3, 6]


OPERATIONS = {
    "element-wise": (lambda x, y, i: (x * y).tanh().sum(0),) * 2,
    "views": (lambda x, y, i: x.T[1:, ::2] * y[:3, :3].T,) * 2,
    "backwards": (lambda x, y, i: x[::-1], lambda x, y, i: x.flip(0)),
    "matmul": (lambda x, y, i: x.T @ y,) * 2,
    "gather": (lambda x, y, i: x[i],) * 2,
    "concat": (lambda x, y, i: tg.concat([x, y], 1), lambda x, y, i: torch.cat([x, y], 1)),
    "stack": (lambda x, y, i: tg.concat([x, y]), lambda x, y, i: torch.cat([x, y])),
    "cumsum": (lambda x, y, i: x.cumsum(0),) * 2,
    "topk": (lambda x, y, i: x.topk(2).values,) * 2,
    "segment": (
        lambda x, y, i: x.segment_sum(i, 7),
        lambda x, y, i: x.new_zeros(7, 4).index_add(0, i, x),
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("place", ["device", "disk"])
def test_operations_and_their_gradients_match_torch(name, place, tmp_path):
    (ours, theirs), x, y = OPERATIONS[name], normal(6, 4), normal(6, 4, seed=1)
    expected = theirs(x, y, torch.from_numpy(INDEX))
    cotangent = normal(*expected.shape, seed=2).detach()
    leaf = native(x) if place == "device" else on_disk(x, tmp_path / "x.npy")
    result = ours(leaf, native(y), tg.tensor(INDEX, device="cuda"))
    gradient = tg.autograd.grad(result, leaf, grad_output=native(cotangent))
    assert_close([result, gradient], [expected, *torch.autograd.grad(expected, x, cotangent)])


def test_routines_go_through_the_host_for_what_the_device_cannot_hold(tmp_path):
    x, w, index = normal(4000, 16), normal(16, 16, seed=1), torch.arange(4000).flip(0)
    counts = np.arange(12).reshape(3, 4)
    with tg.execution(memory={"device": "128KiB"}, eviction="lru", spill_dir=tmp_path) as scope:
        rows, integers = on_disk(x, tmp_path / "x.npy"), tg.tensor(counts, device="cuda")
        results = [rows @ native(w), rows[native(index)], integers @ integers.T]
        assert_close(results, [x @ w, x[index], torch.from_numpy(counts @ counts.T)])
    assert scope.memory_report()["peak_bytes"]["device"] <= 128 * KiB


def test_a_reduction_of_rows_too_wide_for_a_kernel():
    x = normal(2, 20_000).detach()
    assert_close([native(x).sum(1)], [x.sum(1)])


def test_a_bad_index_is_found_before_the_device_follows_it():
    x = tg.tensor([1.0, 2.0], device="cuda")
    with pytest.raises(IndexError, match=r"index 2 is outside the range \[0, 2\)"):
        x.gather(tg.tensor([0, 2], device="cuda")).realize()
    assert x.tolist() == [1, 2]


def test_a_loop_carries_its_state_on_the_device():
    x = tg.tensor([1.0, 2.0], device="cuda", requires_grad=True)
    result = tg.repeat(x, lambda state: state * x, iterations=3)
    assert result.realize().residency["resident"]
    gradient = tg.autograd.grad(result.sum(), x)
    assert (result.tolist(), gradient.tolist(), str(gradient.device)) == (
        [1, 16],
        [4, 32],
        "cuda:0",
    )


def test_spilling_leaves_the_device_and_a_look_brings_the_value_back(tmp_path):
    with tg.execution(device="cuda", spill_dir=tmp_path) as scope:
        x = tg.tensor(np.arange(8.0 * KiB), requires_grad=True)
        y = (x * x).realize()
        assert live(scope) == {"device": 128 * KiB, "host-pinned": 0, "ram": 0, "nvme": 0}
        assert y.spill() is y
        assert live(scope) == {"device": 64 * KiB, "host-pinned": 0, "ram": 0, "nvme": 64 * KiB}
        place = {"device": "cuda:0", "resident": False, "backing": "temporary-spill"}
        assert place.items() <= y.residency.items()
        with pytest.raises(RuntimeError, match="already spilled"):
            y.spill()
        assert y.tolist()[3] == 9
        assert (y.residency["resident"], live(scope)["nvme"]) == (True, 0)
        assert tg.autograd.grad(y.sum(), x).tolist()[3] == 6
        assert (x + x).spill().tolist()[3] == 6


def test_eviction_goes_from_the_device_to_ram_to_disk(tmp_path):
    budgets = {"device": 160 * KiB, "ram": 160 * KiB}
    with tg.execution(device="cuda", memory=budgets, eviction="lru", spill_dir=tmp_path) as scope:
        values, places = [], []
        for number in range(5):
            values.append(block(number))
            places.append([live(scope)[tier] // (64 * KiB) for tier in ("device", "ram", "nvme")])
        assert places == [[1, 0, 0], [2, 0, 0], [2, 1, 0], [2, 2, 0], [2, 2, 1]]
        assert [x.residency["resident"] for x in values] == [False, False, False, True, True]
        assert [set(x.tolist()) for x in values] == [{number} for number in range(5)]
        report = scope.memory_report()
        assert report["evictions"] > report["restores"] >= 3
        assert all(report["peak_bytes"][tier] <= most for tier, most in budgets.items())
        del values
        assert not any(live(scope).values())


def test_without_lru_what_does_not_fit_is_an_error_that_loses_nothing(tmp_path):
    with tg.execution(device="cuda", memory={"hbm": 100 * KiB}):
        first = block(1).spill()
        second = block(2)
        figures = "64 KiB of memory on cuda:0; 64 KiB of the 100 KiB budget is in use"
        for attempt in (lambda: block(3), first.realize, (second * second).realize):
            with pytest.raises(MemoryError, match=figures):
                attempt()
        (second * second).save(tmp_path / "streamed.npy")
        del second, attempt
        assert set(first.tolist()) == {1}
    assert set(np.load(tmp_path / "streamed.npy")) == {4}


def test_a_snapshot_takes_device_memory_when_it_is_first_looked_at(tmp_path, monkeypatch):
    pytest.importorskip("xxhash")
    monkeypatch.setenv("TIGA_SPILL_DIR", str(tmp_path))
    with tg.execution(device="cuda") as scope:
        block(7).save(tmp_path / "x.tga")
        x = tg.load(tmp_path / "x.tga", device="cuda")
        assert (live(scope)["device"], x.residency["backing"]) == (0, "snapshot")
        assert set(x.tolist()) == {7}
        assert (live(scope)["device"], live(scope)["ram"]) == (64 * KiB, 0)
        x.disk(name="kept")
        assert (live(scope)["device"], str(x.device)) == (0, "cuda:0")
        assert set((tg.from_disk("kept") * x).tolist()) == {49}


def test_writing_to_a_block_changes_the_tensor_and_not_its_file(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(4))
    x = tg.open_array(tmp_path / "x.npy", device="cuda")
    value_of(x.node).write(1, np.ones(2)[::-1])
    assert (x.tolist(), np.load(tmp_path / "x.npy").tolist()) == ([0, 1, 1, 0], [0] * 4)


def test_pickling_keeps_the_device():
    for x in (tg.tensor([1.0, 2.0], device="cuda"), tg.from_torch(put(torch.tensor([1.0, 2.0])))):
        copy = pickle.loads(pickle.dumps(x))
        assert (str(copy.device), copy.tolist()) == ("cuda:0", [1, 2])


def test_torch_memory_is_shared_and_watched(card):
    x = normal(6, 4).detach()
    there = put(x)
    with tg.execution() as scope:
        shared = tg.from_torch(there)
        assert shared.to_torch().data_ptr() == there.data_ptr()
        assert (str(shared.device), live(scope)["device"]) == ("cuda:0", 0)
        assert_close(
            [tg.from_torch(there.t()[1:, ::2]), shared.T.to_torch(copy=True)], [x.T[1:, ::2], x.T]
        )
        stale = shared * shared
        torch.autograd.graph.increment_version(there)
        with pytest.raises(RuntimeError, match="changed in place"):
            stale.realize()
        with pytest.raises(RuntimeError, match="pass copy=True"):
            native(x).to_torch()
    assert torch.equal(get(shared), x)
