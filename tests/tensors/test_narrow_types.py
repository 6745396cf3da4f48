"""bfloat16 and the narrow integers, against Torch: kernels, promotion, files and shared memory."""

import itertools

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import assert_same, graph_named, normal, program
from tiga.compiler.dialects import verify
from tiga.dtypes import DTYPES

NARROW = ["bfloat16", "int8", "uint8", "int16", "uint32"]


def sample(name, seed=0):
    values = torch.randn(300, generator=torch.Generator().manual_seed(seed)) * 40_000
    return (values if name == "bfloat16" else values.long()).to(getattr(torch, name))


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours.to_torch(copy=True), theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", NARROW)
def test_arithmetic_wraps_and_rounds_as_in_torch(name, backend):
    def results(x, y):
        y = torch.where(y == 0, 1, y)
        quotient = x / y if name == "bfloat16" else x // y + x % y
        return torch.stack([x * y + x, torch.maximum(x - y, y), quotient, abs(-x), x * 3], 1)

    x, y = sample(name), sample(name, 1)
    wide = (x.long(), y.long()) if name == "uint32" else (x, y)  # Torch has no arithmetic on it
    expected = results(*wide).to(x.dtype)
    if name == "uint32":
        expected[:, 1] = torch.maximum((wide[0] - wide[1]) % 2**32, wide[1]).to(x.dtype)
        expected[:, 3] = (-wide[0]).to(x.dtype)
    graph = tg.Graph.regular(300, 1)
    actual = tg.map_edges(lambda s, d, e: results(e.x, e.y), graph, edge={"x": x, "y": y})
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    native = tg.from_torch(x)
    assert_equal(native.astype(tg.float64), x.double())
    assert_equal(native.max(), wide[0].max().to(x.dtype))
    assert_equal(native.sum(), wide[0].sum())


def test_rounding_to_bfloat16(backend):
    ties = (torch.arange(2**16, dtype=torch.int32) << 16)[:, None] + torch.tensor([0, 2**15]).int()
    x = torch.cat([ties - 1, ties, ties + 1], 1).view(torch.float32)
    assert_equal(tg.from_torch(x).astype(tg.bfloat16), x.bfloat16())


def test_promotion_is_torchs():
    for a, b in itertools.product(DTYPES.keys() - {"uint32"}, repeat=2):
        actual = tg.zeros(2, dtype=DTYPES[a]) * tg.zeros(2, dtype=DTYPES[b])
        assert f"torch.{actual.dtype.name}" == str(
            torch.promote_types(getattr(torch, a), getattr(torch, b))
        )
    with pytest.raises(ValueError, match="300 does not fit in uint8"):
        tg.zeros(2, dtype=tg.uint8) + 300


def test_messages_in_bfloat16_have_gradients_and_int8_sums_do_not_wrap():
    graph, x = graph_named("empty rows"), normal(14, 3, dtype=torch.bfloat16)
    layer = program(lambda src, dst, edge: src.x * 2)
    actual, expected = (call(graph, {"x": x}, {}) for call in (layer, layer.reference))
    assert_same(actual, expected, [x], atol=0.05, rtol=0.02)
    verify(layer.ir("domain"))
    counts = program(lambda src, *_: src.x)(graph, {"x": np.full(14, 127, np.int8)}, {})
    assert counts.tolist() == [127 * n for n in graph.in_degree().tolist()]


@pytest.mark.parametrize("name", NARROW)
def test_shared_memory_files_and_text(name, tmp_path):
    x = sample(name)
    native = tg.from_torch(x)
    native.save(tmp_path / "x.tga")
    assert_equal(tg.load(tmp_path / "x.tga"), x)
    tg.save(tg.Graph.regular(300, 1), tmp_path / "g.gfg", fields={"node": {"x": native}})
    assert_equal(tg.load(tmp_path / "g.gfg").fields("node")["x"], x)
    assert (
        tg.to_arrow(tg.load(tmp_path / "g.gfg"), x=native).read_all()["x"].to_pylist() == x.tolist()
    )
    verify((native * 3).mlir())
    if name == "bfloat16":
        with pytest.raises(TypeError, match="npy has no bfloat16"):
            native.save(tmp_path / "x.npy")
    else:
        native.save(tmp_path / "x.npy")
        np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), x.numpy(), strict=True)
    x[0] = 5
    assert native[0].item() == 5


@pytest.mark.parametrize("dtype", [tg.float16, tg.bfloat16, tg.int8])
def test_features_are_widened_a_page_at_a_time(dtype, tmp_path):
    x = np.random.default_rng(0).integers(-100, 100, (40_000, 32))
    tg.tensor(x, dtype=dtype).save(tmp_path / "x.tga")
    with tg.execution(memory={"ram": "1MiB"}) as scope:
        sums = (tg.load(tmp_path / "x.tga").astype(tg.float32) * 0.5).sum(0)
        assert sums.tolist() == (x.sum(0) / 2).tolist()
    assert scope.memory_report()["bytes_written"] == 0


def test_imported_weights_and_random_values_in_bfloat16(tmp_path):
    (tmp_path / "edges.txt").write_text("0 1 3\n1 2 257\n")
    tg.import_edges(tmp_path / "edges.txt", tmp_path / "g.gfg", weight_dtype=tg.bfloat16)
    graph = tg.load(tmp_path / "g.gfg")
    assert graph.fields("edge")["weight"].tolist() == [3, 256]
    assert graph.to_scipy(weight="weight").sum() == 259
    for suffix in ("csv", "mtx"):
        tg.export_edges(graph, path := tmp_path / f"out.{suffix}")
        assert "256" in path.read_text()
    drawn = tg.rand(5000, 1, dtype=tg.bfloat16).tolist()
    assert set(drawn) == {n / 256 for n in range(256)}
