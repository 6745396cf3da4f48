"""Defaults, conversions, reports and the errors for bad input."""

import pickle

import numpy as np
import pytest
import torch

import tiga as tg
from tests.tensors.support import DTYPES, sample


@pytest.fixture
def x():
    return tg.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], requires_grad=True)


@pytest.mark.parametrize(
    ("data", "dtype", "shape"),
    [
        (True, tg.bool, ()),
        ([1, True], tg.int64, (2,)),
        ([[1, 2.5]], tg.float32, (1, 2)),
        ([1j], tg.complex64, (1,)),
        ([], tg.float32, (0,)),
        (np.ones(2), tg.float64, (2,)),
    ],
)
def test_tensor_infers_its_dtype(data, dtype, shape):
    value = tg.tensor(data)
    assert (value.dtype, value.shape, value.requires_grad) == (dtype, shape, False)
    assert (value.device, value.tolist()) == (tg.Device("cpu"), np.asarray(data).tolist())


def test_constructors(x):
    assert (tg.empty(3).shape, tg.empty((2, 0)).dtype) == ((3,), tg.float32)
    assert (tg.zeros(2).tolist(), tg.ones((1, 1)).dtype) == ([0, 0], tg.float32)
    assert (tg.full(2, 7).tolist(), tg.full(2, 7).dtype) == ([7, 7], tg.int64)
    assert (tg.zeros_like(x).tolist(), tg.ones_like(x).tolist()) == ([[0] * 3] * 2, [[1] * 3] * 2)
    assert not tg.zeros_like(x).requires_grad
    assert tg.ones_like(x, requires_grad=True).requires_grad


@pytest.mark.parametrize("bounds", [(5,), (7, -3, -2), (3, 3), (0.5, 2, 0.25)])
def test_arange(bounds):
    assert tg.arange(*bounds).tolist() == np.arange(*bounds).tolist()


def test_type_promotion_is_torchs():
    def operands(convert):
        arrays = [sample(shape, dtype) for shape in [(2,), ()] for dtype in DTYPES]
        return [*map(convert, arrays), True, 2, 2.5, 1j]

    pairs = list(zip(operands(tg.from_numpy), operands(torch.from_numpy), strict=True))
    for a, torch_a in pairs[:-4]:
        for b, torch_b in pairs:
            expected = str(torch.result_type(torch_a, torch_b)).replace("complex32", "complex64")
            assert f"torch.{(a * b).dtype.name}" == expected, (a, b)


BAD_CALLS = {
    TypeError: [
        lambda x: tg.tensor(["a"]),
        lambda x: tg.tensor([1j], dtype=tg.float32),
        lambda x: tg.tensor([1], requires_grad=True),
        lambda x: tg.empty(2, dtype=None),
        lambda x: tg.from_numpy([1.0]),
        lambda x: tg.from_numpy(np.ones(2, np.uint16)),
        lambda x: tg.from_torch(np.ones(2)),
        lambda x: tg.from_torch(torch.eye(2).to_sparse()),
        lambda x: tg.open_array(3),
        lambda x: bool(x),
        lambda x: x + "a",
        lambda x: x * torch.ones(3),
        lambda x: x @ 2,
        lambda x: x & x,
        lambda x: (x > 0) - (x > 0),
        lambda x: x * 1j < 0,
        lambda x: (x * 1j).max(),
        lambda x: x.argmax((0, 1)),
        lambda x: x.gather(tg.tensor([0.0])),
        lambda x: x[[0, 1]],
        lambda x: x.item(),
        lambda x: len(x.sum()),
        lambda x: tg.where(x, x, x),
    ],
    ValueError: [
        lambda x: tg.tensor([[1], [1, 2]]),
        lambda x: tg.tensor([1 << 40], dtype=tg.int32),
        lambda x: tg.tensor(1, device="tpu"),
        lambda x: tg.empty((2, -1)),
        lambda x: tg.arange(0, 5, 0),
        lambda x: x.reshape(4, -1),
        lambda x: x.reshape(-1, -1),
        lambda x: x.permute(0, 0),
        lambda x: x.permute(0),
        lambda x: x.squeeze(0),
        lambda x: x.broadcast_to((3,)),
        lambda x: x.sum((0, 0)),
        lambda x: x[:0].max(),
        lambda x: x.topk(4),
        lambda x: x[0] @ x.T,
        lambda x: x.sum().gather(tg.tensor([0])),
        lambda x: x.gather(tg.tensor([[0]])),
        lambda x: x.segment_sum(tg.tensor([0]), 1),
        lambda x: x.segment_sum(tg.tensor([0, 0]), -1),
        lambda x: tg.concat([]),
        lambda x: tg.tensor([2]) ** -1,
    ],
    IndexError: [
        lambda x: x[2],
        lambda x: x[0, 0, 0],
        lambda x: x.transpose(0, 2),
        lambda x: x.unsqueeze(3),
        lambda x: x.cumsum(2),
        lambda x: x.gather(tg.tensor([-1])),
        lambda x: x.gather(tg.from_numpy(np.arange(5)[::2])),
        lambda x: x.segment_sum(tg.tensor([0, 2]), 2),
    ],
    RuntimeError: [lambda x: x.to_torch(), lambda x: (x + 1).to_torch(copy=False)],
}


@pytest.mark.parametrize(("error", "call"), [(e, c) for e, cs in BAD_CALLS.items() for c in cs])
def test_bad_input_is_refused_when_the_expression_is_built(x, error, call):
    with pytest.raises(error):
        call(x)


@pytest.mark.parametrize("call", [lambda a, b: a + b, lambda a, b: a @ b, lambda *a: tg.concat(a)])
def test_a_mismatch_describes_both_operands(x, call):
    with pytest.raises(ValueError, match=r"float32 tensor of shape \(2, 3\).*int64.*\(4, 2\)"):
        call(x, tg.zeros((4, 2), dtype=tg.int64))


def test_a_computed_index_is_checked_when_it_is_read(place):
    with place.scope():
        rows, index = place.put(np.ones((9000, 2))), tg.arange(1, 9001)
        for lazy in (rows.gather(index), rows.segment_sum(index, 9000)):
            with pytest.raises(IndexError, match="index 9000 is outside"):
                lazy.realize()
        del rows, index, lazy


def test_repr_computes_nothing(x):
    y = x * 2
    assert repr(y) == "Tensor(shape=(2, 3), dtype=float32, lazy mul, requires_grad=True)"
    assert (y.execution, y.generated_code(), y.residency["resident"]) == (None, None, False)
    assert "in memory" in repr(y.realize())


def test_reports_say_what_ran(backend, x):
    y = x * 2
    assert y.realize() is y and y.to("cpu") is y and y.cpu() is y
    assert x.execution is None and x.T.realize().execution is None
    report = y.execution
    assert report["backend"] == {"native": "cpu-c", "python": "python-oracle"}[backend]
    assert {"cache_hit", "compile_ms", "launch_ms", "materialize_ms"} <= set(report)
    assert (report["saved_bytes"], report["checkpoint_plan"]) == (0, None)
    assert report["semantic_hash"] == (x * 2).realize().execution["semantic_hash"]
    assert report["semantic_hash"] != (x * 3).realize().execution["semantic_hash"]
    assert (x * 4).realize().execution["cache_hit"] == (backend == "native")
    assert "gf_tensor.mul" in y.generated_code("gf_tensor")
    assert (y.generated_code("c") is None) == (backend == "python")
    assert y.generated_code() == (y.generated_code("c") or y.generated_code("cpu_loop"))
    assert y.generated_code("ptx") is None


def test_an_unknown_back_end_is_refused(monkeypatch, x):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "llvm")
    with pytest.raises(ValueError, match="TIGA_TENSOR_BACKEND is one of"):
        (x * 2).realize()


def test_numpy_goes_in_shared_and_comes_out_copied():
    array = np.zeros(3)
    value = tg.from_numpy(array)
    array[0] = 1
    value.to_numpy()[1] = 2
    assert np.asarray(value).tolist() == [1, 0, 0]
    assert np.asarray(value, np.int32).dtype == np.int32
    assert isinstance(array * value, tg.Tensor) and isinstance(np.float64(2) * value, tg.Tensor)


def test_torch_memory_is_shared_but_its_history_is_not():
    source = torch.ones(2, 3, requires_grad=True)
    assert tg.from_torch(source).requires_grad
    value = tg.from_torch(source.T, requires_grad=False)
    assert not value.requires_grad and not value.to_torch().requires_grad
    assert value.to_torch().data_ptr() == source.data_ptr()
    assert value.to_torch(copy=True).data_ptr() != source.data_ptr()


def test_a_torch_tensor_that_changed_since_is_an_error():
    source = torch.ones(3)
    value = tg.from_torch(source)
    stale = value * 2
    source += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        stale.realize()
    assert (value * 2).tolist() == [4, 4, 4]


def test_pickling(place):
    array = sample((4, 3))
    value = place.put(array, requires_grad=True)
    for tensor, expected in [(value, array), (value.T[1:], array.T[1:]), (value * 2, array * 2)]:
        copy = pickle.loads(pickle.dumps(tensor))
        assert copy.requires_grad and copy.tolist() == expected.tolist()


def test_an_array_that_only_seems_writable():
    x, _ = np.broadcast_arrays(np.ones(6), np.zeros((1, 6)))
    assert (tg.from_numpy(x) * 2).tolist() == [[2.0] * 6]
