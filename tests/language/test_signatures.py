from __future__ import annotations

import numpy as np
import pytest
import torch

import tiga as tg
import tiga.language as tl
from examples import tiled_matmul
from tiga.dtypes import DTYPES


@pytest.fixture
def scale():
    rows = tg.compiler.Dim("rows")

    @tg.jit
    def scale(
        x: tl.Tensor[[rows, tl.STATIC], tg.float32],
        out: tl.Tensor([rows, tl.STATIC], tg.float32, tl.Output),
        factor: float = 2.0,
    ):
        tile, compiled = tg.empty((4, x.shape[1])), 0
        for row in range(0, x.shape[0], 4):
            tl.load(tile, x, [row, 0])
            tl.store(out, scaled := (tile * factor).cos(), [row, 0])
            compiled += not scaled.execution["cache_hit"]
        return compiled

    return scale


def test_only_a_static_size_makes_a_variant(scale):
    scale(tg.ones((6, 3)), tg.empty((6, 3)))
    x, out = torch.rand(11, 3), torch.empty(11, 3)
    assert scale(x, out=out, factor=3.0) == 0
    torch.testing.assert_close(out, (x * 3).cos())
    assert scale.cache_info == {"hits": 1, "misses": 1, "variants": 1}
    scale(tg.ones((6, 5)), tg.empty((6, 5)))
    assert scale.variants == ({"x": (3,), "out": (3,)}, {"x": (5,), "out": (5,)})


def test_directions_label_the_profile(scale, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((6, 3), np.float32))
    scale(tg.open_array(tmp_path / "x.npy"), tg.empty((6, 3)))
    assert (scale.profile["inputs"], scale.profile["outputs"]) == ({"x": 72}, {"out": 72})
    assert (scale.profile["bytes_read"], scale.profile["bytes_written"]) == (72, 0)


def test_an_ellipsis_stands_for_static_axes():
    @tg.jit
    def rank(x: tl.Tensor[[2, tl.DYNAMIC, ...], tg.int64]):
        return x.ndim

    for shape in [(2, 1), (2, 0), (2, 1, 3), (2, 9, 3), (2, 1, 3, 4)]:
        assert rank(np.zeros(shape, np.int64)) == len(shape)
    assert [each["x"] for each in rank.variants] == [(), (3,), (3, 4)]
    for shape in [(2,), (3, 1)]:
        with pytest.raises(ValueError, match="x must"):
            rank(np.zeros(shape, np.int64))


def test_a_pointer_parameter_of_a_method():
    class Matrix:
        columns = 3

        @tg.jit
        def row(self, x: tl.Ptr[tg.int64], index):
            return tl.make_tensor(tl.addptr(x, index * self.columns), [self.columns])

    assert Matrix().row(tg.arange(6), 1).tolist() == [3, 4, 5]
    with pytest.raises(TypeError, match=r"x must point to tiga\.int64"):
        Matrix().row(tg.ones(6), 1)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (tg.ones((5, 3)), ValueError, "axis 0 of out must be rows, which is already 5"),
        (tg.ones((6, 3), dtype=tg.float64), TypeError, "x must have dtype"),
        ([1.0], TypeError, "x must be"),
    ],
)
def test_bad_arguments(scale, x, error, words):
    with pytest.raises(error, match=words):
        scale(x, tg.empty((6, 3)))
    assert scale.variants == ()


@pytest.mark.parametrize(
    ("parts", "error"),
    [
        (([..., 3], tg.float32), ValueError),
        (([0], tg.float32), ValueError),
        (([-2], tg.float32), ValueError),
        (([2.5], tg.float32), TypeError),
        (([2], "int4"), TypeError),
        (([2], tg.float32, "NZ"), TypeError),
        ([2], TypeError),
    ],
)
def test_bad_annotations(parts, error):
    with pytest.raises(error):
        tl.Tensor[parts]


def test_tiled_matmul_within_a_budget(tmp_path):
    assert tiled_matmul.main(1 << 18, tmp_path) <= 1 << 18
    a, b, c = (np.load(tmp_path / f"{name}.npy") for name in "abc")
    assert a.nbytes > 4 << 18
    np.testing.assert_allclose(c, a @ b, atol=1e-3)


def test_every_dtype_has_a_dt_name():
    names = {"DT_" + name.replace("bfloat", "bf").replace("float", "fp").upper() for name in DTYPES}
    assert {getattr(tl, name) for name in names} == set(DTYPES.values())
    assert (tg.float16, tg.float64, tg.int32) == (tl.DT_FP16, tl.DT_FP64, tl.DT_INT32)
