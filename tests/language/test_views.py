import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tiga as tg
import tiga.language as tl


@pytest.fixture(params=["numpy", "ram", "disk"])
def place(request):
    """Makes a tensor of an array's values, in one tier."""
    if request.param == "numpy":
        return lambda array: tg.from_numpy(array.copy())
    return tg.tensor if request.param == "ram" else lambda array: tg.tensor(array).spill()


@pytest.mark.parametrize(
    ("start", "shape", "stride"),
    [
        (0, (4, 6), None),
        (2, (3, 4), (8, 1)),
        (0, (6, 4), (1, 6)),
        (1, (2, 3, 2), (12, 4, 2)),
        (23, (4, 3), (-6, -2)),
        (5, (), None),
    ],
)
def test_a_view_reads_and_writes_what_numpy_strides_do(place, start, shape, stride):
    expected = np.arange(24.0)
    memory = place(expected)
    view = tl.make_tensor(tl.addptr(tl.make_ptr(memory), start), shape, stride)
    theirs = as_strided(expected[start:], shape, stride and [8 * step for step in stride])
    tile = tg.empty(shape, dtype=tg.float64)
    tl.load(tile, view, [0] * len(shape))
    np.testing.assert_array_equal(tile, theirs)
    tl.store(view, tg.tensor(-theirs - 1), [0] * len(shape))
    theirs[...] = -theirs - 1
    np.testing.assert_array_equal(memory, expected)
    np.testing.assert_array_equal(view, theirs)


@pytest.mark.parametrize("dtype", [tg.float16, tg.int32, tg.int64, tg.complex128])
def test_another_dtype_reinterprets_the_bytes(place, dtype):
    expected = np.arange(1, 17, dtype=np.float32)
    memory, theirs = place(expected), expected.view(dtype)[1:4]
    view = tl.make_tensor(tl.addptr(tl.make_ptr(memory, dtype), 1), [3])
    tl.load(tile := tg.empty(3, dtype=dtype), view, [0])
    np.testing.assert_array_equal(tile, theirs)
    tl.store(view, tg.tensor([7, 8, 9], dtype=dtype), [0])
    theirs[...] = [7, 8, 9]
    assert memory.to_numpy().tobytes() == expected.tobytes()
    assert view.tolist() == [7, 8, 9]
    assert view.residency["backing"] != "snapshot"


def test_a_view_takes_no_memory_and_reads_nothing(tmp_path):
    np.save(tmp_path / "x.npy", x := np.arange(1 << 16))
    with tg.execution(memory={"ram": "256 KiB"}) as run:
        stored = tg.open_array(tmp_path / "x.npy")
        before = run.memory_report()["bytes_read"]
        view = tl.make_tensor(stored, [256, 256], [1, 256])
        report = run.memory_report()
        assert (report["bytes_read"], report["peak_bytes"]["ram"]) == (before, 0)
        np.testing.assert_array_equal(view[3], x[3::256])


def test_a_view_of_a_view_starts_at_the_same_address():
    transposed = tl.make_tensor(tg.arange(6), [3, 2], [1, 3])
    assert tl.make_tensor(transposed, [6]).tolist() == [0, 1, 2, 3, 4, 5]


POINTER = tl.make_ptr(np.zeros(12, np.float32))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: tl.make_tensor(POINTER, [13]), "out of bounds"),
        (lambda: tl.make_tensor(POINTER, [3, 4], [5, 1]), "out of bounds"),
        (lambda: tl.make_tensor(POINTER, [2], [-1]), "out of bounds"),
        (lambda: tl.make_tensor(POINTER, [7], dtype=tg.float64), "out of bounds"),
        (lambda: tl.make_tensor(tl.addptr(POINTER, 12), [1]), "out of bounds"),
        (lambda: tl.make_tensor(tg.empty(12)[2:6], [5]), "out of bounds"),
        (lambda: tl.addptr(POINTER, 13), "out of bounds"),
        (lambda: tl.addptr(POINTER, -1), "out of bounds"),
        (lambda: tl.make_tensor(POINTER, [3, 4], [1]), "needs 2 strides"),
        (lambda: tl.make_tensor(POINTER, [-1]), "negative"),
        (lambda: tl.make_ptr(tl.addptr(POINTER, 1), tg.float64), "not aligned"),
        (lambda: tl.make_ptr(np.zeros((2, 3), order="F")), "not row-major"),
    ],
)
def test_bad_views(build, words):
    with pytest.raises(ValueError, match=words):
        build()
