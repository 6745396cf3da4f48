import pytest
import torch

import tiga as tg
from tiga.compiler import Dim, ShapeSpecializer, TensorSpec

N = Dim("N", minimum=2, maximum=8, multiple_of=2)


def specializer(compiled):
    def compiler(binding):
        compiled.append(binding)
        return lambda x, y: (binding["N"], binding[N], x.shape)

    return ShapeSpecializer(
        [TensorSpec((N, 3)), TensorSpec([N], dtype=None, device="cpu")], compiler
    )


def test_each_binding_is_compiled_once():
    run = specializer(compiled := [])
    for n in (2, 8, 2):
        assert run(tg.ones((n, 3)), torch.ones(n)) == (n, n, (n, 3))
    run(tg.ones((2, 3)), tg.arange(2))
    assert [dict(each) for each in compiled] == [{"N": 2}, {"N": 8}, {"N": 2}]
    assert compiled[2].dtypes == (tg.float32, tg.int64)
    assert run.cache_info == {"hits": 1, "misses": 3, "variants": 3}


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((tg.ones((0, 3)), tg.ones(0)), ValueError, "at least 2"),
        ((tg.ones((10, 3)), tg.ones(10)), ValueError, "at most 8"),
        ((tg.ones((3, 3)), tg.ones(3)), ValueError, "a multiple of 2"),
        ((tg.ones((2, 3)), tg.ones(4)), ValueError, "argument 1 must be N, which is already 2"),
        ((tg.ones((2, 4)), tg.ones(2)), ValueError, "axis 1 of argument 0 must be 3"),
        ((tg.ones(2), tg.ones(2)), ValueError, "rank 2"),
        ((tg.ones((2, 3)), torch.ones(2, device="meta")), ValueError, "meta"),
        ((tg.ones((2, 3), dtype=tg.int32), tg.ones(2)), TypeError, "dtype"),
        ((tg.ones((2, 3)), [1, 2]), TypeError, "not list"),
        ((tg.ones((2, 3)),), TypeError, "expected 2"),
    ],
)
def test_guards_come_before_compiling(arguments, error, words):
    with pytest.raises(error, match=words):
        specializer(compiled := [])(*arguments)
    assert not compiled


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: Dim(""), ValueError),
        (lambda: Dim("N", minimum=-1), ValueError),
        (lambda: Dim("N", minimum=4, maximum=3), ValueError),
        (lambda: Dim("N", minimum=5, maximum=7, multiple_of=4), ValueError),
        (lambda: Dim("N", multiple_of=0), ValueError),
        (lambda: Dim("N", maximum=2.5), TypeError),
        (lambda: TensorSpec((-1,)), ValueError),
        (lambda: TensorSpec(("N",)), TypeError),
        (lambda: TensorSpec((1,), device="tpu"), ValueError),
        (lambda: ShapeSpecializer([(1,)], print), TypeError),
        (lambda: ShapeSpecializer([], lambda binding: 3)(), TypeError),
    ],
)
def test_impossible_declarations(build, error):
    with pytest.raises(error):
        build()
